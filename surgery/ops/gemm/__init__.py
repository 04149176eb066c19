"""The packed linear: `y = round(scales x (x @ W.T) + low-rank term + bias)`, then an epilogue and a store.

This file holds the signature and the PyTorch reference. `bind` picks a layer's kernel, and
`select` that kernel's tiling for each size of input.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda import driver
from surgery.cuda.launch import Launched
from surgery.errors import OptionError
from surgery.ops import store
from surgery.ops.activation import epilogue_reference
from surgery.ops.gemm import hopper
from surgery.ops.gemm.problem import Call, check_forms
from surgery.ops.records import DENSE, PLAIN, Destination, Epilogue, LowRank, Operand, Store, Weight
from surgery.ops.registry import Op
from surgery.options import CHOICES


def bind(
    device: torch.device, dtype: torch.dtype, backend: str, input_format: str | None, widths: tuple[int, ...]
) -> "Gemm":
    """The GEMM of a layer that reads codes of `input_format`, and whose segments have `widths` rows."""
    if backend not in CHOICES["gemm"]:
        raise OptionError(f"gemm={backend!r} is not one of {', '.join(CHOICES['gemm'])}")
    capability = capability_of(device)
    if not capability:
        return Gemm(dtype, "reference")
    if dtype not in (torch.bfloat16, torch.float16):
        raise OptionError(f"On a GPU the dtype is bfloat16 or float16, not {dtype}")
    if backend in ("cublas", "triton"):
        return Gemm(dtype, backend)
    whole_tiles = sum(widths) % hopper.CHANNELS == 0 and widths[0] % 16 == 0
    fits_hopper = input_format == "e4m3" and capability == 90 and whole_tiles
    return Gemm(dtype, "hopper" if fits_hopper else "triton", timed=backend == "auto")


@torch.compiler.assume_constant_result
def capability_of(device: torch.device) -> int:
    return driver.capability(device.index or 0) if device.type == "cuda" else 0


class Gemm:
    """`kernel` is "hopper", "triton", "cublas" or "reference". If `timed`, a faster rival takes over."""

    def __init__(self, dtype: torch.dtype, kernel: str, timed: bool = False) -> None:
        self.dtype, self.kernel, self.timed = dtype, kernel, timed

    def __call__(
        self,
        x: Operand,
        weight: Weight,
        epilogue: Epilogue = PLAIN,
        to: Store = DENSE,
        low_rank: LowRank | None = None,
    ) -> Operand:
        """`[B, S, K]` to `[B, S, N]`. Reads `x.codes` if there are any, else `x.dense`."""
        data, codes, room = x.data, weight.codes, None
        (batch, tokens, depth), columns = data.shape, codes.shape[0]
        out = to.allocate(data, (batch, tokens, epilogue.width(columns)), self.dtype)
        if self.kernel != "reference" and weight.expanded is None and _expands(x, weight):
            room = data.new_empty(columns, depth)
        _op.on(data)(x, weight, low_rank, epilogue, out, room, self.dtype, self.kernel, self.timed)
        return out.operand


def _expands(x: Operand, weight: Weight) -> bool:
    """Whether E4M3 input meets NVFP4 weights, which the op then expands into its `room`."""
    return weight.block_scales is not None and x.codes is not None and x.block_scales is None


def product_reference(x: Operand, weight: Weight) -> Tensor:
    """`scales x (x @ W.T) + bias` as FP32 `[B, S, N]`, unrounded."""
    scales, expands = weight.row_scales(), _expands(x, weight)
    if expands and weight.expanded is not None:
        matrix = formats.decode_e4m3(weight.expanded)
    elif expands:
        matrix = formats.decode_e4m3(formats.encode_e4m3(weight.decode() / formats.EXPANSION_DIVISOR))
    else:
        matrix = weight.decode()

    values = x.values.float() if x.codes is None else store.decode(x)
    product = F.linear(values, matrix[:, : values.shape[-1]])
    if x.token_scales is not None:
        product = product * x.scales()
    elif x.codes is not None and x.scale is not None:
        scales = scales * formats.from_bits(x.scale)
    product = product * (scales * (x.factor * (formats.EXPANSION_DIVISOR if expands else 1)))
    return product if weight.bias is None else product + weight.bias.float()


def _reference(
    x: Operand,
    weight: Weight,
    low_rank: LowRank | None,
    epilogue: Epilogue,
    out: Destination,
    room: Tensor | None,
    dtype: torch.dtype,
    kernel: str,
    timed: bool,
) -> None:
    check_forms(x, weight, epilogue, out)
    y = product_reference(x, weight)
    if low_rank is not None:
        low_rank.add_to(y)
    store.write_reference(epilogue_reference(y.to(dtype), epilogue), out)


def _launch(*arguments: Any) -> list[Launched] | None:
    from surgery.ops.gemm import select  # imports Triton, which a CPU build of torch lacks

    x, weight, low_rank, epilogue, out, room, dtype, kernel, timed = arguments
    return select.run(Call(x, weight, low_rank, epilogue, out, dtype), room, kernel, timed)


_op = Op("gemm", _reference, _launch, (*store.WRITTEN, "room"))
