"""Attention, in 16 or 8 bits, with a store: what it computes, and which kernel runs it on each GPU."""

import functools
import importlib.util

import torch
from torch import Tensor

from surgery.cuda import driver, rehearsal
from surgery.cuda.launch import Launched
from surgery.cuda.recording import call_on_replay
from surgery.errors import KernelError, OptionError
from surgery.ops import store
from surgery.ops.activation import activation
from surgery.ops.attention import cudnn, hopper, reference, sparse_reference, unfused_store
from surgery.ops.attention.problem import TILE, Problem
from surgery.ops.attention.sparse_layout import Layout
from surgery.ops.records import Destination, Operand, Store
from surgery.ops.registry import Op

# With fewer keys than this, converting the inputs costs more than 8 bits save.
MIN_TOKENS = {"bf16": 0, "fp8": 512, "int8": 2048}


def attention(problem: Problem, to: Store) -> Operand:
    out = to.allocate(problem.q, problem.q.shape, problem.v.dtype)
    _op.on(problem.q)(problem, out)
    return out.operand


@functools.cache
def backend(
    kind: str, device: torch.device, head_dim: int, key_lengths: bool = False, sparse: bool = False
) -> str:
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
    plain = not (key_lengths or sparse)
    if kind == "fp8" and capability // 10 in (9, 10) and plain and head_dim in range(16, 129, 16):
        if importlib.util.find_spec("cudnn") is None:
            raise OptionError(
                'attention="fp8" runs through cuDNN on this GPU: install the `cudnn` extra '
                '(nvidia-cudnn-frontend), or use "int8" or "bf16"'
            )
        return "cudnn"
    if head_dim not in (64, 128):
        raise OptionError(f'attention="{kind}" needs heads of 64 or 128, not {head_dim}; use "bf16"')
    return "triton"


def _reference(problem: Problem, out: Destination) -> None:
    if problem.sparsity is not None:
        problem.check()
    layout = _sparse_layout(problem)
    y = reference.attend(problem) if layout is None else sparse_reference.run(problem, layout)
    store.write_reference(y.to(problem.v.dtype), out)


def _sparse_layout(problem: Problem) -> Layout | None:
    """None if no block would be left out."""
    layout = None if problem.sparsity is None else Layout.of(problem)
    return None if layout is None or layout.is_dense else layout


def _launch(problem: Problem, out: Destination) -> Launched | None:
    problem.check()
    q = problem.q
    store.check(q, out, q.shape, problem.v.dtype)
    if not q.numel():
        return None
    layout = _sparse_layout(problem)
    try:
        kernel = backend(
            problem.kind,
            rehearsal.device_of(q),
            problem.head_dim,
            problem.key_lengths is not None,
            layout is not None,
        )
    except OptionError as error:
        raise KernelError(f"No kernel runs this attention: {error}") from error
    if layout is not None:
        from surgery.ops.attention import sparse  # a CPU build of torch has no Triton

        sparse.Stages(problem, layout, kernel).run(out)
        return None
    if kernel == "hopper":
        return hopper.run(problem, out)
    run_portable(kernel, problem, out)
    return None


def run_portable(kernel: str, problem: Problem, out: Destination) -> None:
    """8-bit attention by "cudnn" or "triton", then the store as a kernel of its own."""
    q, k, v, scales = problem.q, problem.k, problem.whole_v(), problem.scales

    def heads(*tensors: Tensor) -> list[Tensor]:
        return [x.unflatten(-1, (-1, problem.head_dim)) for x in tensors]

    with unfused_store.values_for(problem, out) as y:
        if kernel == "cudnn":
            assert scales is not None
            v = activation(v, Store("e4m3", scales[2:], dense=False)).data[..., : k.shape[2]]
            call_on_replay(cudnn.run, *heads(q, k, v), scales, *heads(y))
        else:
            from surgery.ops.attention import triton  # a CPU build of torch has no Triton

            q, k, v, result = heads(q, k, v, y)
            triton.run(q, k, v, result, scales, problem.key_lengths)


_op = Op("attention", _reference, _launch, store.WRITTEN)
