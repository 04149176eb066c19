"""Attention, in 16 or 8 bits, with a store: what it computes, and which kernel runs it on each GPU."""

import functools
import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda import driver
from surgery.cuda.launch import Launched
from surgery.cuda.recording import call_on_replay
from surgery.errors import KernelError, OptionError
from surgery.ops import store
from surgery.ops.activation import activation
from surgery.ops.attention import cudnn, hopper
from surgery.ops.attention.problem import TILE, Problem
from surgery.ops.records import Destination, Operand, Store
from surgery.ops.registry import Op

# With fewer keys than this, converting the inputs costs more than 8 bits save.
MIN_TOKENS = {"bf16": 0, "fp8": 512, "int8": 2048}
_SMALLEST_RANGE = 1e-12


def attention(problem: Problem, to: Store) -> Operand:
    out = to.allocate(problem.q, problem.q.shape, problem.v.dtype)
    _op.on(problem.q)(problem, out)
    return out.operand


@functools.cache
def backend(kind: str, device: torch.device, head_dim: int, key_lengths: bool = False) -> str:
    """What runs `kind`: "hopper", "cudnn", "triton" or "reference". `OptionError` if nothing does."""
    if device.type != "cuda":
        return "reference"
    capability = driver.capability(device.index or 0)
    if capability == 90 and head_dim == TILE:
        return "hopper"
    if kind == "bf16":
        raise OptionError(f"our 16-bit attention needs Hopper and heads of {TILE}")
    if kind == "fp8" and capability < 89:
        raise OptionError('attention="fp8" needs an Ada, Hopper or Blackwell GPU; use "int8" or "bf16"')
    if kind == "fp8" and capability // 10 in (9, 10) and not key_lengths and head_dim in range(16, 129, 16):
        if importlib.util.find_spec("cudnn") is None:
            raise OptionError(
                'attention="fp8" runs through cuDNN on this GPU: install the `cudnn` extra '
                '(nvidia-cudnn-frontend), or use "int8" or "bf16"'
            )
        return "cudnn"
    if head_dim not in (64, 128):
        raise OptionError(f'attention="{kind}" needs heads of 64 or 128, not {head_dim}; use "bf16"')
    return "triton"


def _through_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return formats.decode_e4m3(formats.encode_e4m3(x / scale)) * scale


def _through_int8(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    step = x.abs().amax(dims, keepdim=True).clamp(min=_SMALLEST_RANGE) / 127
    return (x / step).round() * step


def _attend(problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In FP32, over all of `k`. Rounds Q, K and V as the kernels do, and P not at all."""
    head_dim, v = problem.head_dim, v.float()
    if problem.kind == "fp8":
        assert problem.scales is not None
        q_scale, k_scale, v_scale = formats.from_bits(problem.scales).split(1)
        q, k, v = (
            formats.decode_e4m3(q) * q_scale,
            formats.decode_e4m3(k) * k_scale,
            _through_e4m3(v, v_scale),
        )
    elif problem.kind == "int8":
        batch, keys, width = k.shape
        v = _through_e4m3(v, v.abs().amax(1, keepdim=True).clamp(min=_SMALLEST_RANGE) / formats.E4M3_MAX)
        q = _through_int8(q.float().unflatten(-1, (-1, head_dim)), (3,)).flatten(2)
        k = F.pad(k.float() - k.float().mean(1, keepdim=True), (0, 0, 0, -keys % TILE))
        # In each tile of 128 keys, those with equal `key % 8 // 2` share a scale.
        groups = k.reshape(batch, -1, 16, 4, 2, width // head_dim, head_dim)
        k = _through_int8(groups, (2, 4, 6)).reshape(batch, -1, width)[:, :keys]
    heads = (x.float().unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def _reference(problem: Problem, out: Destination) -> None:
    q, k, v = problem.q, problem.k, problem.whole_v()
    if problem.key_lengths is None:
        y = _attend(problem, q, k, v)
    else:
        y = v.new_zeros(q.shape)
        for sample, keys in enumerate(problem.key_lengths.tolist()):
            if keys > 0:
                y[sample] = _attend(problem, q[sample, None], k[sample, None, :keys], v[sample, None, :keys])[
                    0
                ]
    store.write_reference(y.to(v.dtype), out)


def _launch(problem: Problem, out: Destination) -> Launched | None:
    problem.check()
    q = problem.q
    store.check(q, out, q.shape, problem.v.dtype)
    if not q.numel():
        return None
    try:
        kernel = backend(problem.kind, q.device, problem.head_dim, problem.key_lengths is not None)
    except OptionError as error:
        raise KernelError(f"No kernel runs this attention: {error}") from error
    if kernel == "hopper":
        return hopper.run(problem, out)
    run_portable(kernel, problem, out)
    return None


def run_portable(kernel: str, problem: Problem, out: Destination) -> None:
    """8-bit attention by "cudnn" or "triton", then the store as a kernel of its own."""
    q, k, v, scales = problem.q, problem.k, problem.whole_v(), problem.scales
    width = q.shape[2]
    y = v.new_empty(q.shape) if out.dense is None else out.dense[..., out.column : out.column + width]

    def heads(*tensors: Tensor) -> list[Tensor]:
        return [x.unflatten(-1, (-1, problem.head_dim)) for x in tensors]

    if kernel == "cudnn":
        assert scales is not None
        v = activation(v, Store("e4m3", scales[2:], dense=False)).data[..., :width]
        call_on_replay(cudnn.run, *heads(q, k, v), scales, *heads(y))
    else:
        from surgery.ops.attention import triton  # a CPU build of torch has no Triton

        q, k, v, result = heads(q, k, v, y)
        triton.run(q, k, v, result, scales, problem.key_lengths)
    if out.codes is not None:
        activation(y, Store(into=out.operand._replace(dense=None), column=out.column))


_op = Op("attention", _reference, _launch, store.WRITTEN)
