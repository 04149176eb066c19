"""Attention on E4M3 Q, K and V with static scales, through cuDNN (the `cudnn` extra)."""

import functools
import math
import os
import threading
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda import driver
from surgery.cuda.constants import constant
from surgery.errors import KernelError, OptionError
from surgery.ops.checks import aligned, require

# Probabilities are at most 1. Scaled up before their cast to E4M3, fewer of them vanish.
P_SCALE = 256.0
_SCALARS = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
# A tensor's uid in the graph is its place here, from 1.
_TENSORS = ("q", "k", "v", "o", *_SCALARS, "amax_s", "amax_o")
_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides of [B, S, H, D]
_TWO_RUNTIMES = "Since 1.25 it works beside both CUDA 12 and 13: install the `cudnn` extra again"

# A handle carries its stream, so setting that and launching must not interleave.
_lock = threading.Lock()
# A CUDA graph goes on using its plan's kernel, so those plans outlive the cache.
_captured: set[Any] = set()


@functools.cache
def _frontend() -> ModuleType:
    if torch.version.cuda:  # where the system has another runtime too, it would take the oldest
        os.environ.setdefault(
            "CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{torch.version.cuda.split('.')[0]}"
        )
    try:
        import cudnn
    except (ImportError, OSError) as error:
        raise OptionError(
            f'attention="fp8" runs through cuDNN on this GPU, which did not load ({error}): install '
            'the `cudnn` extra (nvidia-cudnn-frontend), or use "int8" or "bf16"'
        ) from error
    return cudnn


@functools.cache
def _handle(device: int) -> int:
    return _frontend().create_handle()


@functools.cache
def writes_16_bits(device: int) -> bool:
    return driver.capability(device) >= 100 and _frontend().backend_version() >= 91300


def describe(layouts: tuple[_Layout, ...], out_dtype: torch.dtype, **target: Any) -> Any:
    """The unbuilt graph for the layouts of Q, K, V and the result."""
    cudnn = _frontend()
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        **target,
    )
    uid = {name: index for index, name in enumerate(_TENSORS, 1)}
    heads_first = [[[sizes[axis] for axis in (0, 2, 1, 3)] for sizes in layout] for layout in layouts]
    one = [1, 1, 1, 1]
    inputs = {name: graph.tensor(one, one, types.FLOAT, name=name, uid=uid[name]) for name in _SCALARS}
    for name, (shape, strides) in zip("qkv", heads_first, strict=False):
        inputs[name] = graph.tensor(shape, strides, types.FP8_E4M3, name=name, uid=uid[name])
    o, _, amax_s, amax_o = graph.sdpa_fp8(**inputs, generate_stats=False, attn_scale=layouts[0][0][3] ** -0.5)

    out_type = {torch.uint8: types.FP8_E4M3, torch.bfloat16: types.BFLOAT16, torch.float16: types.HALF}
    for name, tensor, (shape, strides), kind in (
        ("o", o, heads_first[3], out_type[out_dtype]),
        ("amax_s", amax_s, (one, one), types.FLOAT),
        ("amax_o", amax_o, (one, one), types.FLOAT),
    ):
        tensor.set_output(True).set_dim(shape).set_stride(strides).set_data_type(kind).set_uid(uid[name])
    return graph


@functools.lru_cache(maxsize=64)
def _plan(device: int, layouts: tuple[_Layout, ...], out_dtype: torch.dtype) -> tuple[Any, int]:
    cudnn = _frontend()
    try:
        graph = describe(layouts, out_dtype, handle=_handle(device))
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        raise KernelError(
            f"cuDNN {cudnn.backend_version_string()} has no FP8 attention for Q {list(layouts[0][0])} and "
            f"K {list(layouts[1][0])} on {torch.cuda.get_device_name(device)} ({error}); "
            'use attention="int8" or "bf16"'
        ) from error
    except (RuntimeError, ValueError) as error:
        remedy = _TWO_RUNTIMES if "Multiple libcudart" in str(error) else 'Use attention="int8" or "bf16"'
        raise KernelError(f"cuDNN's frontend failed: {error}. {remedy}.") from error
    return graph, graph.get_workspace_size()


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: Tensor,
    out: Tensor,
    out_scale: Tensor | None = None,
) -> None:
    """`q`, `k` and `v` are E4M3 bytes `[B, S, H, D]`, and `scales` the bits `[3]` of their scales.
    K and V may have fewer heads than Q, by a whole factor.

    `out` has `q`'s shape and 16-byte-aligned strides. It takes 16-bit values, or E4M3 bytes with
    the scale `out_scale` (bits `[1]`). Before Blackwell cuDNN writes only E4M3, so there
    16-bit values pass through E4M3 at V's scale.
    """
    batch, _, heads, width = q.shape
    require(q, "Q", q, q.shape, torch.uint8)
    require(q, "K", k, (batch, k.shape[1], math.gcd(heads, k.shape[2]), width), torch.uint8)
    require(q, "V", v, k.shape, torch.uint8)
    require(q, "The attention scales", scales, (3,), torch.int32)
    require(q, "The result", out, q.shape, torch.uint8 if out_scale is not None else out.dtype)
    if aligned(out) is not out or (out.dtype == torch.uint8 and out_scale is None):
        raise KernelError("The result needs 16-byte-aligned rows, and a scale if it is E4M3")

    device = q.get_device()
    if out_scale is None and not writes_16_bits(device):
        codes = torch.empty_like(q, memory_format=torch.contiguous_format)
        run(q, k, v, scales, codes, scales[2:])
        torch.mul(formats.decode_e4m3(codes), formats.from_bits(scales)[2], out=out)
        return

    tensors = (aligned(q), aligned(k), aligned(v), out)
    with torch.cuda.device(device), _lock:
        graph, size = _plan(device, tuple((tuple(x.shape), x.stride()) for x in tensors), out.dtype)
        if torch.cuda.is_current_stream_capturing():
            _captured.add(graph)
        # cuDNN may assume that every tensor, a scalar too, starts on 16 bytes.
        descales = scales[:, None].expand(3, 4).contiguous()
        scale_o = constant(q.device, 1.0) if out_scale is None else formats.from_bits(out_scale).reciprocal()
        others = (constant(q.device, 1 / P_SCALE), constant(q.device, P_SCALE), scale_o)
        scratch = q.new_empty(256 + size)  # the two maxima, which nothing reads; then the workspace
        addresses = (
            *(x.data_ptr() for x in tensors),
            *(descales.data_ptr() + 16 * index for index in range(3)),
            *(x.data_ptr() for x in others),
            *(scratch.data_ptr() + 16 * index for index in range(2)),
        )
        handle = _handle(device)
        _frontend().set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(dict(enumerate(addresses, 1)), scratch.data_ptr() + 256, handle)
