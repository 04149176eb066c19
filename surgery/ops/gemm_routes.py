"""Brings a GEMM's operands to one format, and runs a back end on them.

    route      input    weight        multiplied as
    fp8        E4M3     either        E4M3; an NVFP4 weight is expanded first
    nvfp4      NVFP4    NVFP4         NVFP4, on Blackwell
    decoded    NVFP4    NVFP4         16 bits, which hold code x block scale exactly
    dense      16 bits  either        16 bits

A back end is a tiling of the Hopper or the Triton kernel, or None for the library.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.ops import gemm_cublas, gemm_hopper, gemm_triton, norm, tape, triton_jit
from surgery.ops.activation import activation
from surgery.ops.expand import expand
from surgery.ops.gemm import FP8_MODE_FACTOR
from surgery.ops.gemm_problem import Epilogue, Product
from surgery.ops.launch import aligned
from surgery.ops.operand import LowRank, Modulation, Operand, Store, Weight

Tiling = gemm_hopper.Tiling | gemm_triton.Tiling
EPILOGUE_INPUTS = ("residual", "modulation", "table", "low", "up")


class Call(NamedTuple):
    route: str
    x: Tensor  # [B, S, K]
    x_scales: Tensor | None
    weight: Weight
    dtype: torch.dtype
    epilogue: Epilogue


def route_of(x: Tensor, x_scales: Tensor | None) -> str:
    if x_scales is not None:
        return "nvfp4" if triton_jit.capability(x.get_device()) in gemm_triton.NATIVE_NVFP4 else "decoded"
    return "fp8" if x.dtype == torch.uint8 else "dense"


def is_one_kernel(call: Call, tiling: Tiling | None) -> bool:
    """Whether one kernel of ours does product and epilogue."""
    if isinstance(tiling, gemm_hopper.Tiling):
        return True
    columns, capability = call.weight.codes.shape[0], triton_jit.capability(call.x.get_device())
    whole = columns // segments_of(call.weight) % 16 == 0
    if tiling is None or not whole or call.epilogue.rank:
        return False
    return gemm_triton.fuses(call.epilogue, columns, capability)


def hopper_tiling(call: Call) -> gemm_hopper.Tiling | None:
    """The Hopper kernel's tiling for `call`, if it can serve it."""
    device, (batch, tokens, _), columns = call.x.get_device(), call.x.shape, call.weight.codes.shape[0]
    gates = call.epilogue.modulation
    if call.route != "fp8" or triton_jit.capability(device) != 90:
        return None
    if (
        columns % gemm_hopper.CHANNELS
        or columns // segments_of(call.weight) % 16
        or call.epilogue.column % 16
    ):
        return None
    if call.epilogue.rank % 8 or columns // call.epilogue.parts % gemm_hopper.CHANNELS:
        return None
    if gates is not None and gates.dtype not in (call.dtype, torch.float32):
        return None
    return gemm_hopper.tiling_for(triton_jit.processors(device), batch * tokens, columns)


def prepare(product: Product, epilogue: Epilogue, dtype: torch.dtype, tiling: Tiling) -> Callable[..., None]:
    if isinstance(tiling, gemm_hopper.Tiling):
        return gemm_hopper.prepare(product, epilogue, dtype, tiling)
    return gemm_triton.prepare(product, epilogue, dtype, tiling)


def execute(call: Call, tiling: Tiling | None) -> None:
    product, epilogue = product_of(call, library=tiling is None), call.epilogue
    columns = product.w.shape[0]
    if tiling is not None and is_one_kernel(call, tiling):
        inputs = ((name, getattr(epilogue, name)) for name in EPILOGUE_INPUTS)
        readable: dict[str, Any] = {name: aligned(x) for name, x in inputs if x is not None}
        epilogue = epilogue._replace(**readable)
        prepare(product, epilogue, call.dtype, tiling)(*product.addresses(epilogue))
    elif columns // product.segments % 16:
        _finish(_padded(call, product, tiling), epilogue)
    elif epilogue.plain and epilogue.dense is not None and epilogue.dense.shape[2] == columns:
        _plain(call, product, tiling, epilogue.dense)
        if epilogue.low is not None and epilogue.up is not None:
            LowRank(epilogue.low, epilogue.up).add_to(epilogue.dense)
    else:
        _finish(_plain(call, product, tiling), epilogue)


def segments_of(weight: Weight) -> int:
    return 1 if weight.uniform else weight.weight_scale.numel()


def product_of(call: Call, library: bool) -> Product:
    route, x, x_scales, weight, dtype = call[:5]
    x, w, w_scales = aligned(x.flatten(0, 1)), weight.codes, weight.block_scales
    segments, bias = segments_of(weight), weight.bias
    if bias is not None and (bias.dtype != dtype or bias.data_ptr() % 16):
        bias = bias.to(dtype, copy=True)

    if route == "fp8":
        if w_scales is None:
            return Product("e4m3", x, w, weight.alpha, segments, bias)
        w = expand(w, w_scales, torch.uint8) if weight.expanded is None else weight.expanded
        return Product("e4m3", x, w, weight.alpha, segments, bias, FP8_MODE_FACTOR)
    if route == "nvfp4":
        return Product("nvfp4", x, w, weight.alpha, segments, bias, 1.0, x_scales, w_scales)
    if route == "decoded":
        assert x_scales is not None and w_scales is not None
        x, w = expand(x, x_scales, dtype), expand(w, w_scales, dtype)
        return Product("dense", x, w, weight.alpha, segments, bias)

    x = x if x.dtype == dtype else x.to(dtype)
    if library:
        return Product("dense", x, _dense_weight(weight, dtype, weight.weight_scale), None, 1, bias)
    return Product("dense", x, _dense_weight(weight, dtype, None), weight.weight_scale, segments, bias)


def _dense_weight(weight: Weight, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if weight.block_scales is not None:
        return expand(weight.codes, weight.block_scales, dtype, scale=scale)
    values = weight.codes.view(torch.float8_e4m3fn).to(dtype)
    if scale is not None:
        values.view(scale.numel(), -1).mul_(formats.from_bits(scale)[:, None])
    return values


def _plain(call: Call, product: Product, tiling: Tiling | None, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = call.x.new_empty((*call.x.shape[:2], product.w.shape[0]), dtype=call.dtype)
    if tiling is None:
        tape.live(gemm_cublas.run, product, out.view(-1, out.shape[2]))
    else:
        epilogue = Epilogue(dense=out)
        prepare(product, epilogue, call.dtype, tiling)(*product.addresses(epilogue))
    return out


def _padded(call: Call, product: Product, tiling: Tiling | None) -> Tensor:
    """For segments whose rows are no multiple of 16, which neither back end takes."""
    rows = product.w.shape[0] // product.segments
    parts = [_plain(call, product.segment(index), tiling)[..., :rows] for index in range(product.segments)]
    return torch.cat(parts, 2)


def _finish(y: Tensor, epilogue: Epilogue) -> None:
    """The epilogue as a kernel of its own."""
    gelu, residual, values, table, gate, dense, codes, block_scales, scale, factor, column, low, up = epilogue
    if low is not None and up is not None:
        LowRank(low, up).add_to(y)
    if residual is not None:
        norm.residual(residual, y, None if values is None else Modulation(values, table), gate, out=dense)
    elif epilogue.plain and dense is not None:
        dense[..., column : column + y.shape[2]].copy_(y)
    else:
        into = Operand(dense, codes, block_scales)
        activation(y, Store(epilogue.format, scale, factor, dense is not None, into, column), gelu=gelu)
