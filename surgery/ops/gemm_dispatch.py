"""The packed linear on a GPU. The first call of a kind is checked and planned; the rest only launch."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError, OptionError
from surgery.ops import gemm, gemm_routes, gemm_triton, gemm_tuning, tape, triton_jit
from surgery.ops.expand import expand
from surgery.ops.gemm_problem import Epilogue
from surgery.ops.gemm_routes import Call, Tiling, execute
from surgery.ops.launch import aligned, require
from surgery.ops.operand import Weight

# `auto` leaves out tilings whose estimated cost is this far above the best.
PLAUSIBLE = 1.2
MAX_PLANS = 1024


class Plan(NamedTuple):
    route: str
    tiling: Tiling | None  # None: the library
    # Our kernel, if it can read the caller's tensors as they are, and what the weight is expanded to.
    launch: Callable[..., None] | None = None
    expansion: torch.dtype | None = None


_plans: dict[tuple[Any, ...], Plan] = {}


def run(
    x: Tensor, x_scales: Tensor | None, w: Tensor, w_scales: Tensor | None, weight_scale: Tensor,
    input_scale: Tensor | None, alpha: Tensor | None, bias: Tensor | None, uniform: bool,
    expanded: Tensor | None, dtype: torch.dtype, backend: str,
    gelu: bool, residual: Tensor | None, gates: Tensor | None, table: Tensor | None, gate: int | None,
    low: Tensor | None, up: Tensor | None,
    dense: Tensor | None, codes: Tensor | None, block_scales: Tensor | None, scale: Tensor | None,
    factor: float, column: int,
) -> None:  # fmt: skip
    """`surgery::gemm`. A model calls it hundreds of times a step, so it makes no views and few calls."""
    key = (
        x.shape, x.stride(), x.dtype, x.get_device(), x_scales is None or x_scales.shape,
        w.shape, w.stride(), w.get_device(), w_scales is None, uniform or weight_scale.shape, alpha is None,
        bias is None or bias.dtype, expanded is None, dtype, backend, gelu, gate, factor, column,
        residual is None or _layout(residual), gates is None or _layout(gates),
        table is None or _layout(table), dense is None or _layout(dense), codes is None or _layout(codes),
        block_scales is None, scale is None or scale.get_device(),
        low is None or _layout(low), up is None or _layout(up),
    )  # fmt: skip
    x_at = x.data_ptr()
    bias_at = 0 if bias is None else bias.data_ptr()
    residual_at = 0 if residual is None else residual.data_ptr()
    gates_at = 0 if gates is None else gates.data_ptr()
    table_at = 0 if table is None else table.data_ptr()
    factors = () if low is None or up is None else (low.data_ptr(), up.data_ptr())
    misaligned = (
        functools.reduce(operator.or_, factors, x_at | bias_at | residual_at | gates_at | table_at) & 15
    )

    plan = _plans.get(key)
    if plan is None or plan.launch is None or misaligned:
        weight = Weight(w, w_scales, weight_scale, input_scale, alpha, bias, uniform, expanded)
        out = (dense, codes, block_scales, scale, factor, column, low, up)
        route = plan.route if plan else gemm_routes.route_of(x, x_scales)
        call = Call(route, x, x_scales, weight, dtype, Epilogue(gelu, residual, gates, table, gate, *out))
        if plan is None:
            gemm.check(x, x_scales, weight, backend)
            _check(call)
            if not x.numel():
                return
            with torch.cuda.device_of(x):
                plan = _plan(call, backend, key)
        if plan.launch is None or misaligned:
            execute(call, plan.tiling)
            return

    route, _, launch, expansion = plan
    if expansion is not None:
        assert w_scales is not None
        w = expand(w, w_scales, expansion)
    elif route == "fp8" and w_scales is not None and expanded is not None:
        w = expanded
    multiplier = weight_scale if route == "dense" else alpha
    assert launch is not None and multiplier is not None
    launch(
        x_at,
        w.data_ptr(),
        0 if x_scales is None else x_scales.data_ptr(),
        0 if x_scales is None or w_scales is None else w_scales.data_ptr(),
        0 if dense is None else dense.data_ptr(),
        0 if codes is None else codes.data_ptr(),
        0 if block_scales is None else block_scales.data_ptr(),
        multiplier.data_ptr(),
        bias_at,
        0 if scale is None else scale.data_ptr(),
        residual_at,
        gates_at,
        table_at,
        *factors,
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


def _check(call: Call) -> None:
    """The kernels see only addresses."""
    route, x, x_scales, weight, dtype, epilogue = call
    (batch, tokens, depth), columns = x.shape, weight.codes.shape[0]
    if dtype not in (torch.bfloat16, torch.float16):
        raise OptionError(f"On a GPU the dtype is bfloat16 or float16, not {dtype}")
    if route == "fp8" and (capability := triton_jit.capability(x.get_device())) < 89:
        raise OptionError(f'sm_{capability} has no FP8 GEMM; use activations="bf16"')
    for name, tensor in (*weight._asdict().items(), *epilogue._asdict().items()):
        if isinstance(tensor, Tensor) and tensor.device != x.device:
            raise KernelError(f"A linear's `{name}` is on {tensor.device}, but its input on {x.device}")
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
    if epilogue.low is not None and epilogue.up is not None:
        require(x, "The low-rank input", epilogue.low, (batch, tokens, epilogue.parts * epilogue.rank), dtype)
        require(x, "The low-rank weight", epilogue.up, (columns, epilogue.rank), dtype)
        if columns % epilogue.parts or not (epilogue.low.is_contiguous() and epilogue.up.is_contiguous()):
            raise KernelError(f"Low-rank factors must be contiguous, and divide {columns} columns evenly")
    if (gates := epilogue.modulation) is not None:
        samples, *per_token, count, width = gates.shape
        if samples not in (1, batch) or per_token not in ([], [1], [tokens]) or width != columns:
            raise KernelError(f"Modulation {list(gates.shape)} does not fit {[batch, tokens, columns]}")
        if epilogue.gate not in range(count):
            raise KernelError(f"Modulation {list(gates.shape)} has no row {epilogue.gate}")
        if epilogue.table is not None:
            require(x, "The modulation table", epilogue.table, (count, columns), torch.int32)


def _plan(call: Call, backend: str, key: tuple[Any, ...]) -> Plan:
    tape.abandon()  # the candidates are about to be timed
    device, epilogue = call.x.get_device(), call.epilogue
    rows, columns = call.x.shape[0] * call.x.shape[1], call.weight.codes.shape[0]
    gpu = triton_jit.capability(device), triton_jit.processors(device)
    ranking = gemm_triton.ranked(*gpu, rows, columns, epilogue.gelu, epilogue.residual is not None)
    default: Tiling
    lowest, default = ranking[0]
    options: dict[str, Tiling | None] = {t.name: t for cost, t in ranking if cost <= PLAUSIBLE * lowest}
    if backend in ("auto", "fixed") and (hopper := gemm_routes.hopper_tiling(call)) is not None:
        options = {hopper.name: hopper, default.name: default}  # rarely beaten: one rival will do
        default = hopper
    choice: Tiling | None = None if backend == "cublas" else default
    if backend == "auto":
        if call.route != "decoded":  # there the library needs a second pass, over an FP32 result
            options["cublas"] = None
        candidates = {name: functools.partial(execute, call, tiling) for name, tiling in options.items()}
        name = gemm_tuning.choose(_shape(call), candidates)
        if name is None:
            return Plan(call.route, default)
        choice = options[name]
    if len(_plans) >= MAX_PLANS:
        _plans.clear()
    plan = _plans[key] = _prepared(call, choice)
    return plan


def _prepared(call: Call, tiling: Tiling | None) -> Plan:
    route, x, _, weight, dtype, epilogue = call
    packed = weight.block_scales is not None
    direct = route in ("fp8", "nvfp4") or (route == "dense" and packed)
    if tiling is None or not direct or not gemm_routes.is_one_kernel(call, tiling):
        return Plan(route, tiling)
    product = gemm_routes.product_of(call, library=False)
    inputs = (getattr(epilogue, name) for name in gemm_routes.EPILOGUE_INPUTS)
    copied = product.x.data_ptr() != x.data_ptr() or product.bias is not weight.bias
    if copied or any(tensor is not None and aligned(tensor) is not tensor for tensor in inputs):
        return Plan(route, tiling)
    expansion = None if product.w is weight.codes or product.w is weight.expanded else product.w.dtype
    return Plan(route, tiling, gemm_routes.prepare(product, epilogue, dtype, tiling), expansion)


def _shape(call: Call) -> gemm_tuning.Shape:
    epilogue, weight = call.epilogue, call.weight
    steps = (
        epilogue.rank > 0 and f"rank {epilogue.rank}",
        epilogue.gelu and "gelu",
        epilogue.residual is not None and "residual",
        epilogue.dense is not None and "dense",
        epilogue.format,
    )
    return gemm_tuning.Shape(
        gpu=torch.cuda.get_device_name(call.x.device),
        route=call.route,
        dtype=str(call.dtype).removeprefix("torch."),
        rows=call.x.shape[0] * call.x.shape[1],
        columns=weight.codes.shape[0],
        depth=call.x.shape[2] * (1 if call.x_scales is None else 2),
        segments=gemm_routes.segments_of(weight),
        epilogue=" + ".join(step for step in steps if step),
    )
