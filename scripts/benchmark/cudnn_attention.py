"""cuDNN's FP8 attention in a stock model: the peer of our 8-bit attention. It uses none of our code."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
# Fixed scales spare the peer every search for a maximum. This one serves Q, K, V and the result: it
# reaches 28, and the benchmark's models stay below that.
SCALE = 1 / 16
PROBABILITY_GAIN = 256.0
SCALARS = {
    "descale_q": SCALE,
    "descale_k": SCALE,
    "descale_v": SCALE,
    "descale_s": 1 / PROBABILITY_GAIN,
    "scale_s": PROBABILITY_GAIN,
    "scale_o": 1 / SCALE,
}
UIDS = {name: uid for uid, name in enumerate(("q", "k", "v", "o", *SCALARS, "amax_s", "amax_o"), 1)}
# cuDNN may assume that each tensor, a scalar too, starts on 16 bytes.
SCALAR_BYTES = 16
MAXIMA_BYTES = 256  # before the workspace, for the two maxima that nothing reads

calls = 0  # of the op, so that a caller can tell which attention a compiled model runs


def describe(q_shape: tuple[int, ...], k_shape: tuple[int, ...], **target: Any) -> Any:
    """The unbuilt graph for contiguous `[B, S, H, D]` tensors of E4M3."""
    import cudnn

    def heads_first(batch: int, tokens: int, heads: int, width: int) -> tuple[list[int], list[int]]:
        return [batch, heads, tokens, width], [tokens * heads * width, width, heads * width, 1]

    fp8, fp32 = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT
    queries, keys, scalar = heads_first(*q_shape), heads_first(*k_shape), ([1] * 4, [1] * 4)
    graph = cudnn.pygraph(io_data_type=fp8, intermediate_data_type=fp32, compute_data_type=fp32, **target)
    inputs = {name: graph.tensor(*scalar, fp32, name=name, uid=UIDS[name]) for name in SCALARS}
    for name, layout in (("q", queries), ("k", keys), ("v", keys)):
        inputs[name] = graph.tensor(*layout, fp8, name=name, uid=UIDS[name])
    o, _, amax_s, amax_o = graph.sdpa_fp8(**inputs, generate_stats=False, attn_scale=q_shape[3] ** -0.5)
    outputs = (("o", o, queries, fp8), ("amax_s", amax_s, scalar, fp32), ("amax_o", amax_o, scalar, fp32))
    for name, tensor, (shape, strides), kind in outputs:
        tensor.set_output(True).set_dim(shape).set_stride(strides).set_data_type(kind).set_uid(UIDS[name])
    return graph


@functools.cache
def _plan(device: torch.device, q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> tuple:
    """Made by a shape's first call, which no graph captures, and kept for the graphs that use it."""
    import cudnn

    handle = cudnn.create_handle()
    graph = describe(q_shape, k_shape, handle=handle)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    rows = [[value] * (SCALAR_BYTES // 4) for value in SCALARS.values()]
    return handle, graph, torch.tensor(rows, dtype=torch.float32, device=device)


def _on_gpu(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    import cudnn

    handle, graph, scalars = _plan(q.device, tuple(q.shape), tuple(k.shape))
    out = torch.empty_like(q)
    scratch = torch.empty(MAXIMA_BYTES + graph.get_workspace_size(), dtype=torch.uint8, device=q.device)
    addresses = [x.data_ptr() for x in (q, k, v, out)]
    addresses += [scalars.data_ptr() + SCALAR_BYTES * index for index in range(len(SCALARS))]
    addresses += [scratch.data_ptr(), scratch.data_ptr() + SCALAR_BYTES]
    cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
    graph.execute(dict(zip(UIDS.values(), addresses, strict=True)), scratch.data_ptr() + MAXIMA_BYTES, handle)
    return out


def _on_cpu(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = (SCALE * x.float().transpose(1, 2) for x in (q, k, v))
    return _quantized(F.scaled_dot_product_attention(*heads).transpose(1, 2))


# Named after the module, which the script and the tests import under different names.
@torch.library.custom_op(f"{__name__.replace('.', '_')}::fp8_attention", mutates_args=())
def fp8_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """E4M3 `[B, S, H, D]` in and out, all with the scale `SCALE`."""
    global calls
    calls += 1
    return (_on_gpu if q.is_cuda else _on_cpu)(q.contiguous(), k.contiguous(), v.contiguous())


@fp8_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape)


def _quantized(x: Tensor) -> Tensor:
    return (x.float() / SCALE).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).contiguous()


def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Stands in for diffusers' attention call. The compiler fuses the casts into their neighbours."""
    # Cross-attention has too few keys for FP8 to repay the casts.
    if key.shape[1] != query.shape[1] or options.get("attn_mask") is not None:
        return dispatch_attention_fn(query, key, value, **options)
    codes = fp8_attention(_quantized(query), _quantized(key), _quantized(value))
    return (codes.float() * SCALE).to(query.dtype)


@contextmanager
def in_use(model: Any) -> Iterator[None]:
    """Every block of `model` takes part, even one whose linears stay in BF16."""
    with mock.patch.object(sys.modules[type(model).__module__], "dispatch_attention_fn", attend):
        yield
