"""The packed linear: `y = round(scales x (x @ W.T) + low-rank term + bias)`, then an epilogue and a store.

This file holds the signature and the PyTorch reference. On a GPU, `select` binds a layer to its kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.ops import store
from surgery.ops.activation import epilogue_reference
from surgery.ops.expand import expand
from surgery.ops.gemm.problem import Call, check_forms
from surgery.ops.records import DENSE, PLAIN, Destination, Epilogue, LowRank, Operand, Store, Weight
from surgery.ops.registry import Op, launches_directly


class Gemm:
    """One layer's GEMM. The first call with tensors of some layout checks them all, and picks the kernel."""

    def __init__(self, dtype: torch.dtype, backend: str = "auto") -> None:
        self.dtype, self.backend = dtype, backend

    def __call__(
        self,
        x: Operand,
        weight: Weight,
        epilogue: Epilogue = PLAIN,
        to: Store = DENSE,
        low_rank: LowRank | None = None,
    ) -> Operand:
        """`[B, S, K]` to `[B, S, N]`. Reads `x.codes` if there are any, else `x.dense`."""
        data, (codes, block_scales, scale, bias, uniform, expanded) = x.data, weight
        batch, tokens, _ = data.shape
        out = to.allocate(data, (batch, tokens, codes.shape[0]), self.dtype)
        if not launches_directly(data):
            _op.dispatch(x, weight, low_rank, epilogue, out, self.dtype, self.backend)
            return out.operand
        if expanded is None and block_scales is not None and x.codes is not None and x.block_scales is None:
            # Apart from the GEMM, so that each of the two is a single launch.
            weight = Weight(
                codes, block_scales, scale, bias, uniform, expand(codes, block_scales, torch.uint8)
            )
        _op.launch(x, weight, low_rank, epilogue, out, self.dtype, self.backend)
        return out.operand


def product_reference(x: Operand, weight: Weight) -> Tensor:
    """`scales x (x @ W.T) + bias` as FP32 `[B, S, N]`, unrounded."""
    scales = weight.row_scales()
    expands = x.codes is not None and x.block_scales is None and weight.block_scales is not None
    if weight.block_scales is None:
        matrix = formats.decode_e4m3(weight.codes)
    elif expands and weight.expanded is not None:
        matrix = formats.decode_e4m3(weight.expanded)
    else:
        matrix = formats.decode_nvfp4(weight.codes, weight.block_scales)
        if expands:
            matrix = formats.decode_e4m3(formats.encode_e4m3(matrix / formats.EXPANSION_DIVISOR))

    if x.codes is None or x.scale is None:
        values = x.values.float()
    else:
        values = store.decode(x)
        scales = (
            scales * formats.from_bits(x.scale) * (x.factor * (formats.EXPANSION_DIVISOR if expands else 1))
        )
    product = F.linear(values, matrix[:, : values.shape[-1]]) * scales
    return product if weight.bias is None else product + weight.bias.float()


def _reference(
    x: Operand,
    weight: Weight,
    low_rank: LowRank | None,
    epilogue: Epilogue,
    out: Destination,
    dtype: torch.dtype,
    backend: str,
) -> None:
    check_forms(x, weight, epilogue, out)
    y = product_reference(x, weight)
    if low_rank is not None:
        low_rank.add_to(y)
    store.write_reference(epilogue_reference(y.to(dtype), epilogue), out)


def _launch(
    x: Operand,
    weight: Weight,
    low_rank: Any,
    epilogue: Any,
    out: Destination,
    dtype: torch.dtype,
    backend: str,
) -> Launched | None:
    return _binder()(weight, dtype, backend).run(Call(x, weight, low_rank, epilogue, out, dtype))


@functools.cache
def _binder() -> Callable[..., Any]:
    from surgery.ops.gemm.select import bind  # imports Triton, which a CPU build of torch lacks

    return bind


_op = Op("gemm", _reference, _launch, store.WRITTEN)
