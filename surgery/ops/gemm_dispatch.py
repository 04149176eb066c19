"""The packed linear on a GPU: brings the operands to one format, then runs a back end.

route      input    weight        multiplied as
fp8        E4M3     either        E4M3; an NVFP4 weight is expanded first
nvfp4      NVFP4    NVFP4         NVFP4, on Blackwell
decoded    NVFP4    NVFP4         16 bits, which hold code x block scale exactly
dense      16 bits  either        16 bits
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError, OptionError
from surgery.ops import gemm_cublas, gemm_triton, gemm_tuning, norm, triton_jit
from surgery.ops.activation import activation
from surgery.ops.expand import expand
from surgery.ops.gemm import FP8_MODE_FACTOR
from surgery.ops.gemm_problem import Epilogue, Product
from surgery.ops.gemm_triton import Tiling
from surgery.ops.launch import aligned, require
from surgery.ops.operand import Modulation, Operand, Store, Weight

# `auto` leaves out tilings whose estimated cost is this far above the best.
PLAUSIBLE = 1.3

# A tiling, or None for the library.
_plans: dict[tuple[Any, ...], Tiling | None] = {}


class Call(NamedTuple):
    route: str
    x: Tensor  # [B, S, K]
    x_scales: Tensor | None
    weight: Weight
    dtype: torch.dtype
    epilogue: Epilogue
    device: int


def run(x: Tensor, x_scales: Tensor | None, *rest: Any) -> None:
    """Takes the arguments of `surgery::gemm`."""
    device = x.get_device()
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(x, x_scales, *rest)
    if x.numel() == 0:
        return None
    weight, dtype, backend, epilogue = Weight(*rest[:8]), rest[8], rest[9], Epilogue(*rest[10:])
    _check(x, x_scales, weight, dtype, epilogue)
    route = _route(x, x_scales, device)
    call = Call(route, x, x_scales, weight, dtype, epilogue, device)
    key = (
        device, backend, route, dtype, x.shape, weight.codes.shape[0], weight.uniform,
        epilogue.gelu, epilogue.residual is None, epilogue.dense is None, epilogue.format,
    )  # fmt: skip
    return execute(call, _plans[key] if key in _plans else _plan(call, backend, key))


def _check(
    x: Tensor, x_scales: Tensor | None, weight: Weight, dtype: torch.dtype, epilogue: Epilogue
) -> None:
    """The kernels see only addresses."""
    (batch, tokens, depth), columns = x.shape, weight.codes.shape[0]
    if weight.codes.get_device() != x.get_device():
        raise KernelError(f"The weight is on {weight.codes.device}, but its input on {x.device}")
    if x_scales is not None:
        shape = formats.block_scale_shape(batch * tokens, 2 * depth)
        require(x, "The input's block scales", x_scales, shape, torch.uint8)
    end = epilogue.column + columns
    codes_end = end if epilogue.block_scales is None else end // 2
    for out, kind, needed in ((epilogue.dense, dtype, end), (epilogue.codes, torch.uint8, codes_end)):
        if out is not None:
            require(x, "The result", out, (batch, tokens, max(needed, out.shape[2])), kind)
            if not out.is_contiguous():
                raise KernelError("The result must be contiguous")
    if epilogue.codes is not None and epilogue.scale is None:
        raise KernelError("Quantizing the result needs the next layer's input scale")
    if epilogue.residual is not None:
        require(x, "The residual", epilogue.residual, (batch, tokens, columns), dtype)
    if (gates := epilogue.modulation) is not None:
        samples, *per_token, count, width = gates.shape
        if samples not in (1, batch) or per_token not in ([], [1], [tokens]) or width != columns:
            raise KernelError(f"Modulation {list(gates.shape)} does not fit {[batch, tokens, columns]}")
        if epilogue.gate not in range(count):
            raise KernelError(f"Modulation {list(gates.shape)} has no row {epilogue.gate}")
        if epilogue.table is not None:
            require(x, "The modulation table", epilogue.table, (count, columns), torch.int32)


def _route(x: Tensor, x_scales: Tensor | None, device: int) -> str:
    if x_scales is not None:
        return "nvfp4" if triton_jit.capability(device) in gemm_triton.NATIVE_NVFP4 else "decoded"
    return "fp8" if x.dtype == torch.uint8 else "dense"


def _plan(call: Call, backend: str, key: tuple[Any, ...]) -> Tiling | None:
    capability = triton_jit.capability(call.device)
    if call.dtype not in (torch.bfloat16, torch.float16):
        raise OptionError(f"on a GPU the dtype is bfloat16 or float16, not {call.dtype}")
    if call.route == "fp8" and capability < 89:
        raise OptionError(f'sm_{capability} has no FP8 GEMM; use activations="bf16"')

    rows, columns = call.x.shape[0] * call.x.shape[1], call.weight.codes.shape[0]
    ranking = gemm_triton.ranked(capability, triton_jit.processors(call.device), rows, columns)
    lowest, default = ranking[0]
    choice = None if backend == "cublas" else default
    if backend == "auto":
        options: dict[str, Tiling | None] = {t.name: t for cost, t in ranking if cost <= PLAUSIBLE * lowest}
        if call.route != "decoded":  # there the library needs a second pass, over an FP32 result
            options["cublas"] = None
        candidates: dict[str, Callable[[], None]] = {
            name: functools.partial(execute, call, tiling) for name, tiling in options.items()
        }
        name = gemm_tuning.choose(_shape(call), candidates)
        if name is None:
            return default
        choice = options[name]
    _plans[key] = choice
    return choice


def _shape(call: Call) -> gemm_tuning.Shape:
    epilogue, weight = call.epilogue, call.weight
    steps = (
        epilogue.gelu and "gelu",
        epilogue.residual is not None and "residual",
        epilogue.dense is not None and "dense",
        epilogue.format,
    )
    return gemm_tuning.Shape(
        gpu=torch.cuda.get_device_name(call.device),
        route=call.route,
        dtype=str(call.dtype).removeprefix("torch."),
        rows=call.x.shape[0] * call.x.shape[1],
        columns=weight.codes.shape[0],
        depth=call.x.shape[2] * (1 if call.x_scales is None else 2),
        segments=1 if weight.uniform else weight.weight_scale.numel(),
        epilogue=" + ".join(step for step in steps if step),
    )


def execute(call: Call, tiling: Tiling | None) -> None:
    """Runs `call` on the Triton kernel with `tiling`, or on the library if that is None."""
    product, epilogue = _product(call, library=tiling is None), call.epilogue
    columns = product.w.shape[0]
    if columns // product.segments % 16:
        _finish(_padded(call, product, tiling), epilogue)
    elif tiling is not None and gemm_triton.fuses(epilogue, columns, triton_jit.capability(call.device)):
        gemm_triton.run(product, epilogue, call.dtype, tiling, call.device)
    elif epilogue.plain and epilogue.dense is not None and epilogue.dense.shape[2] == columns:
        _plain(call, product, tiling, epilogue.dense)
    else:
        _finish(_plain(call, product, tiling), epilogue)


def _product(call: Call, library: bool) -> Product:
    route, x, x_scales, weight, dtype = call[:5]
    x, w, w_scales = aligned(x.flatten(0, 1)), weight.codes, weight.block_scales
    segments = 1 if weight.uniform else weight.weight_scale.numel()
    bias = weight.bias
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
        gemm_cublas.run(product, out.view(-1, out.shape[2]))
    else:
        gemm_triton.run(product, Epilogue(dense=out), call.dtype, tiling, call.device)
    return out


def _padded(call: Call, product: Product, tiling: Tiling | None) -> Tensor:
    """For segments whose rows are no multiple of 16, which neither back end takes."""
    rows = product.w.shape[0] // product.segments
    parts = [_plain(call, product.segment(index), tiling)[..., :rows] for index in range(product.segments)]
    return torch.cat(parts, 2)


def _finish(y: Tensor, epilogue: Epilogue) -> None:
    """The epilogue as a kernel of its own."""
    gelu, residual, values, table, gate, dense, codes, block_scales, scale, factor, column = epilogue
    if residual is not None:
        norm.residual(residual, y, None if values is None else Modulation(values, table), gate, out=dense)
    elif epilogue.plain and dense is not None:
        dense[..., column : column + y.shape[2]].copy_(y)
    else:
        into = Operand(dense, codes, block_scales)
        activation(y, Store(epilogue.format, scale, factor, dense is not None, into, column), gelu=gelu)
