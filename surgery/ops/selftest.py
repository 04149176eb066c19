"""Compares the kernels that a model is about to use with their references, on small inputs.

The kernels have been run on few kinds of GPU. On the others, this is what stands between a
miscompiled kernel and a black picture.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError, OptionError
from surgery.ops import attention_wide, gemm, gemm_hopper
from surgery.ops.activation import activation
from surgery.ops.attention import attention_fp8, attention_int8
from surgery.ops.expand import expand
from surgery.ops.gemm_problem import Epilogue
from surgery.ops.gemv import gemv
from surgery.ops.norm import norm
from surgery.ops.operand import DENSE, Modulation, Operand, Store, Weight
from surgery.ops.qk import qk_norm
from surgery.ops.store import dequantize

# More than one tile each way, and a ragged last one.
TOKENS, WIDTH, COLUMNS = 150, 512, 512
AMAX = 5.0
# Relative errors. A dense result differs by rounding. A quantized one differs by whole steps in the
# few places where that crosses a boundary, and attention by the rounding of P, which is 2.7%.
DENSE_LIMIT, CODES_LIMIT, ATTENTION_LIMIT = 0.01, 0.03, 0.06
_NO_REMEDY = 'No option avoids it; device="cpu" runs the references'


class Check(NamedTuple):
    name: str
    remedy: str
    limit: float
    reference: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    kernel: Callable[..., Tensor] | None = None  # None: `reference`, with the arguments on the GPU


@functools.cache
def run(
    device: torch.device,
    dtype: torch.dtype,
    activations: str,
    attention: str,
    gemm: str,
    fuse: bool = True,
    head_dim: int = 128,
    stock_attention: bool = False,
) -> None:
    """Raises `KernelError`, naming the option that avoids the kernel at fault. `activations` is no "auto"."""
    if torch.device(device).type != "cuda":
        return
    # A loader may have made "meta" the default device.
    with torch.device("cpu"), torch.no_grad(), torch.cuda.device(device):
        for check in checks(torch.cuda.current_device(), dtype, activations, attention, gemm, fuse, head_dim):
            verify(check, device)
        if not stock_attention and attention_wide.available(torch.device(device), head_dim):
            verify(wide_attention_check(dtype), device)


def verify(check: Check, device: torch.device) -> None:
    expected = check.reference(*check.arguments).float()
    try:
        actual = (check.kernel or check.reference)(*_move(check.arguments, device)).cpu().float()
    except (RuntimeError, ImportError, OptionError) as error:
        raise KernelError(
            f"Self-test: {check.name} does not run on {device}: {error}\n{check.remedy}."
        ) from error
    difference = ((actual - expected).norm() / expected.norm()).item()
    if not difference <= check.limit:
        raise KernelError(
            f"Self-test: {check.name} differs from its reference by {difference:.1%} on {device}, where "
            f"{check.limit:.0%} is allowed. {check.remedy}. Please report this with `surgery doctor`."
        )


def checks(
    index: int, dtype: torch.dtype, activations: str, attention: str, backend: str, fuse: bool, head_dim: int
) -> Iterator[Check]:
    """For the CUDA device `index`. The GEMM's checks come after those of the kernels that it uses."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)

    weight = _weight(normal(COLUMNS, WIDTH), normal(COLUMNS))
    store = {
        "bf16": DENSE,
        "fp8": Store("e4m3", weight.input_scale, formats.E2M1_MAX, dense=False),
        "nvfp4": Store("nvfp4", weight.input_scale, dense=False),
    }[activations]
    limit = DENSE_LIMIT if store.format is None else CODES_LIMIT
    x = normal(1, TOKENS, WIDTH)

    other_mode = 'Use activations="bf16"'
    if activations == "fp8":
        yield Check("the weight expansion to FP8", other_mode, 0.0, _expand, (weight, torch.uint8))
    yield Check("the weight expansion", _NO_REMEDY, 0.0, _expand, (weight, dtype))
    yield Check("the GEMV", _NO_REMEDY, limit, _gemv, (x[0, :2], weight, activations == "nvfp4"))
    remedy = _NO_REMEDY if store.format is None else other_mode
    yield Check("the activation kernel", remedy, limit, _activation, (x, store))
    if fuse:
        arguments = (x, normal(1, TOKENS, WIDTH), _modulation(normal(2, 3, WIDTH)), store)
        yield Check("the norm kernel", "Use fuse=False", limit, _norm, arguments)
        angles = normal(TOKENS, 64).float().repeat_interleave(2, -1)
        yield Check("the QK kernel", "Use fuse=False", DENSE_LIMIT, _qk, (x, normal(128), angles))

    operand = activation(x, store)
    epilogues: list[tuple[str, float, tuple[Any, ...]]] = [("", DENSE_LIMIT, (False, DENSE, None, None))]
    if fuse:
        stream = (normal(1, TOKENS, COLUMNS), _modulation(normal(2, 3, COLUMNS)))
        epilogues.append((" with a residual", DENSE_LIMIT, (False, DENSE, *stream)))
        epilogues.append((" with GELU", limit, (True, store, None, None)))
    for name, remedy, execute, whole in _backends(index, activations, backend):
        for suffix, allowed, options in epilogues if whole else epilogues[-1:]:
            kernel = functools.partial(_gemm, execute)
            yield Check(name + suffix, remedy, allowed, _linear, (operand, weight, dtype, *options), kernel)

    if attention != "bf16":
        q, k, v = (normal(1, tokens, 2 * head_dim) for tokens in (TOKENS, 300, 300))
        scales = formats.to_bits(torch.tensor([AMAX, 1.2 * AMAX, 1.4 * AMAX]).float() / formats.E4M3_MAX)
        if attention == "fp8":
            q, k = (
                formats.encode_e4m3(t.float() / s)
                for t, s in zip((q, k), formats.from_bits(scales), strict=False)
            )
        inputs = (q, k, v, scales if attention == "fp8" else None, head_dim)
        yield Check(f"{attention} attention", 'Use attention="bf16"', ATTENTION_LIMIT, _attention, inputs)


def wide_attention_check(dtype: torch.dtype) -> Check:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _values(attention_wide.attention_wide(q, k, v, DENSE), DENSE, WIDTH)

    q, k, v = torch.randn(3, 1, 2 * TOKENS, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)
    return Check("16-bit attention", "Use stock_attention=True", DENSE_LIMIT, attend, (q[:, :TOKENS], k, v))


def _backends(
    index: int, activations: str, backend: str
) -> Iterator[tuple[str, str, Callable[[Any], None], bool]]:
    """Name, remedy, what runs a `gemm_routes.Call`, and whether every epilogue needs a check."""
    from surgery.ops import gemm_routes, gemm_triton, triton_jit

    def on_hopper(call: gemm_routes.Call) -> None:
        tiling = gemm_hopper.tiling_for(triton_jit.processors(index), TOKENS, COLUMNS)
        gemm_hopper.run(gemm_routes.product_of(call, library=False), call.epilogue, call.dtype, tiling)

    if backend != "cublas":
        # The tilings share their code, so after the first one epilogue is enough.
        for place, tiling in enumerate(gemm_triton.tilings(triton_jit.capability(index))):
            execute = functools.partial(gemm_routes.execute, tiling=tiling)
            yield f"the GEMM ({tiling.name})", 'Use gemm="cublas"', execute, place == 0
    if backend in ("auto", "cublas"):
        yield (
            "the GEMM (cublas)",
            'Use gemm="triton"',
            functools.partial(gemm_routes.execute, tiling=None),
            True,
        )
    if backend in ("auto", "fixed") and activations == "fp8" and triton_jit.capability(index) == 90:
        yield "the GEMM (hopper)", 'Use gemm="triton" or "cublas"', on_hopper, True


def _weight(values: Tensor, bias: Tensor) -> Weight:
    """Scaled so that unit normal input gives unit normal output."""
    scale = torch.tensor([AMAX]).float() / (formats.E2M1_MAX * formats.E4M3_MAX)
    codes, block_scales = formats.quantize_nvfp4(values, scale)
    weight_scale = scale / WIDTH**0.5
    bits = (formats.to_bits(value) for value in (weight_scale, scale, scale * weight_scale))
    return Weight(codes, formats.swizzle(block_scales), next(bits), next(bits), next(bits), bias / 4)


def _modulation(rows: Tensor) -> Modulation:
    return Modulation(rows[:1].float() / 2, formats.to_bits(rows[1] / 2))


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_move(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def _values(operand: Operand, store: Store, width: int) -> Tensor:
    """Decoded on the CPU, by the same code for kernel and reference."""
    cpu = torch.device("cpu")
    return dequantize(_move(operand, cpu), _move(store, cpu), width)


def _expand(weight: Weight, dtype: torch.dtype) -> Tensor:
    assert weight.block_scales is not None
    values = expand(weight.codes, weight.block_scales, dtype).cpu()
    return formats.decode_e4m3(values) if dtype == torch.uint8 else values


def _gemv(x: Tensor, weight: Weight, quantize: bool) -> Tensor:
    return gemv(x, weight, silu=True, quantize=quantize)


def _activation(x: Tensor, store: Store) -> Tensor:
    return _values(activation(x, store, gelu=True), store, WIDTH)


def _norm(x: Tensor, branch: Tensor, rows: Modulation, store: Store) -> Tensor:
    total, out = norm(x, store, eps=1e-6, modulation=rows, shift=0, scale=1, branch=branch, gate=2)
    return torch.cat([total.cpu().float(), _values(out, store, WIDTH)])


def _qk(x: Tensor, weight: Tensor, angles: Tensor) -> Tensor:
    return qk_norm(x, weight, 1e-6, 128, rope=(angles.cos(), angles.sin()))


def _attention(q: Tensor, k: Tensor, v: Tensor, scales: Tensor | None, head_dim: int) -> Tensor:
    if scales is None:
        return _values(attention_int8(q, k, (v,), head_dim, DENSE), DENSE, q.shape[2])
    return _values(attention_fp8(q, k, (v,), scales, head_dim, DENSE), DENSE, q.shape[2])


def _linear(
    x: Operand, weight: Weight, dtype: torch.dtype, gelu: bool, store: Store, residual: Any, rows: Any
) -> Tensor:
    gate = None if rows is None else 2
    out = gemm.linear(x, weight, dtype, gelu=gelu, store=store, residual=residual, modulation=rows, gate=gate)
    return _values(out, store, COLUMNS)


def _gemm(
    execute: Callable[[Any], None],
    x: Operand,
    weight: Weight,
    dtype: torch.dtype,
    gelu: bool,
    store: Store,
    residual: Any,
    rows: Any,
) -> Tensor:
    """`_linear` on one given back end: at this size a model's tiling would never be chosen."""
    from surgery.ops import gemm_routes

    data = x.dense if x.codes is None else x.codes
    assert data is not None
    out = store.allocate(data, (1, TOKENS, COLUMNS), dtype)
    epilogue = Epilogue(gelu, residual, scale=store.scale, factor=store.factor, **out._asdict())
    if rows is not None:
        epilogue = epilogue._replace(modulation=rows.values, table=rows.table, gate=2)
    route = gemm_routes.route_of(data, x.block_scales)
    execute(gemm_routes.Call(route, data, x.block_scales, weight, dtype, epilogue))
    return _values(out, store, COLUMNS)
