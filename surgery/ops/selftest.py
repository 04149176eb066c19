"""Compares the kernels that a model is about to use with their references, on small inputs.

The kernels have been run on few kinds of GPU. On the others, this is what stands between a
miscompiled kernel and a black picture.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda import background, driver, rehearsal
from surgery.errors import KernelError, OptionError
from surgery.ops.activation import activation
from surgery.ops.attention import attention
from surgery.ops.attention.problem import Problem
from surgery.ops.expand import expand
from surgery.ops.gemm import Gemm, hopper
from surgery.ops.gemm.problem import Call, checked, route_of
from surgery.ops.gemv import gemv
from surgery.ops.norm import Norm, norm
from surgery.ops.qk import QKNorm, qk_norm
from surgery.ops.quantize_tokens import quantize_tokens
from surgery.ops.records import (
    DENSE,
    PLAIN,
    Destination,
    Epilogue,
    Modulation,
    Operand,
    Residual,
    Store,
    Weight,
)
from surgery.ops.store import dequantize
from surgery.torch_private import tree_map_only

# Several tiles each way with a ragged last one, and more steps than any kernel has stages. A GEMM gets two
# blocks for them, so its barriers wrap and its accumulators are used again, as at a model's sizes.
TOKENS, WIDTH, COLUMNS, KEYS, BLOCKS = 300, 1280, 768, 1100, 2
SEGMENT_GAINS = (1.0, 1.5, 0.625)
FIRST_COLUMN = 128  # of an activation's result, which a fused block may store beside another
AMAX = 5.0
# Relative errors. A dense result differs by rounding. A quantized one differs by whole steps in the
# few places where that crosses a boundary, and attention by the rounding of P, which is 2.7%.
DENSE_LIMIT, CODES_LIMIT, ATTENTION_LIMIT = 0.01, 0.03, 0.06
_NO_REMEDY = 'No option avoids it; device="cpu" runs the references'


# A layer's format, whether it has a scale for each row, and whether its input scale is calibrated.
LayerKind = tuple[str, bool, bool]
CALIBRATED_NVFP4: LayerKind = ("nvfp4", False, True)
UNCALIBRATED_FP8: LayerKind = ("fp8", True, False)


class Check(NamedTuple):
    name: str
    remedy: str
    limit: float
    reference: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    kernel: Callable[..., Tensor] | None = None  # None: `reference`, with the arguments on the GPU


@rehearsal.self_test
def layers(
    device: torch.device, dtype: torch.dtype, activations: str, backend: str, fuse: bool, kind: LayerKind
) -> None:
    """Raises `KernelError`, naming the option that avoids the kernel at fault. `activations` is no "auto"."""
    with _plainly(device):
        verify_all(layer_checks(torch.cuda.current_device(), dtype, activations, backend, fuse, kind), device)


@rehearsal.self_test
def attention_kernel(
    device: torch.device, dtype: torch.dtype, kind: str, head_dim: int, lengths: bool = False
) -> None:
    with _plainly(device):
        verify(attention_check(dtype, kind, head_dim, lengths), device)


@contextlib.contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    """A loader may have made "meta" the default device, and a caller may have enabled autocast."""
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.cuda.device(device),
        torch.autocast("cuda", enabled=False),
        background.sharing_cores(),
    ):
        yield


def verify_all(checks: Iterable[Check], device: torch.device) -> None:
    """A generator makes its inputs as it is asked, and so on the CPU."""
    with _plainly(device):
        for check in checks:
            verify(check, device)


def verify(check: Check, device: torch.device) -> None:
    if rehearsal.current.testing:
        return rehearsal.launch(check.kernel or check.reference, *check.arguments)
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


def noise(dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def _weight(normal: Callable[..., Tensor], format: str, row_scales: bool) -> Weight:
    """Scaled so that unit normal input gives about unit normal output."""
    scale = torch.tensor([AMAX]).float() / formats.LARGEST["nvfp4" if format == "nvfp4" else "e4m3"]
    if format == "nvfp4":
        codes, linear = formats.quantize_nvfp4(normal(COLUMNS, WIDTH), scale)
        block_scales = formats.swizzle(linear)
    else:
        codes, block_scales = formats.encode_e4m3(normal(COLUMNS, WIDTH).float() / scale), None
    gains = (normal(COLUMNS).float() / 3).exp() if row_scales else torch.tensor(SEGMENT_GAINS).float()
    return Weight(
        codes, block_scales, formats.to_bits(gains * scale / WIDTH**0.5), normal(COLUMNS) / 4, False
    )


def _input_store(activations: str, format: str, calibrated: bool) -> Store:
    if activations == "bf16":
        return DENSE
    codes = "nvfp4" if activations == format == "nvfp4" else "e4m3"
    if not calibrated:
        return Store(codes, dense=False)
    factor = formats.E2M1_MAX if (codes, format) == ("e4m3", "nvfp4") else 1.0
    return Store(
        codes, formats.to_bits(torch.tensor([AMAX]) / (formats.LARGEST[codes] * factor)), factor, False
    )


def layer_checks(
    index: int,
    dtype: torch.dtype,
    activations: str,
    backend: str,
    fuse: bool,
    kind: LayerKind = CALIBRATED_NVFP4,
) -> Iterator[Check]:
    """For the CUDA device `index`. The GEMM's checks come after those of the kernels that it uses."""
    normal, (format, row_scales, calibrated) = noise(dtype), kind
    weight, to = _weight(normal, format, row_scales), _input_store(activations, format, calibrated)
    limit = DENSE_LIMIT if to.format is None else CODES_LIMIT
    x = normal(1, TOKENS, WIDTH)
    rows = Modulation(normal(1, 3, WIDTH).float() / 2, formats.to_bits(normal(3, WIDTH) / 2))
    gates = Modulation(rows.values[..., :COLUMNS].contiguous(), formats.to_bits(normal(3, COLUMNS) / 2))
    gelu, residual = Epilogue("gelu"), Epilogue(residual=Residual(normal(1, TOKENS, COLUMNS), gates, 2))

    other_mode = 'Use activations="bf16"'
    if format == "nvfp4":
        if activations == "fp8":
            yield Check("the weight expansion to FP8", other_mode, 0.0, _expand, (weight, torch.uint8))
        yield Check("the weight expansion", _NO_REMEDY, 0.0, _expand, (weight, dtype))
    yield Check(
        "the GEMV", _NO_REMEDY, limit, _gemv, (x[0, :2], weight, to.scale if to.format == "nvfp4" else None)
    )
    stored = to if calibrated else DENSE  # by kernels that see no whole rows
    yield Check(
        "the activation kernel",
        other_mode if stored.format else _NO_REMEDY,
        limit,
        activated,
        (x, stored, gelu),
    )
    if to.format is not None and not calibrated:
        x = x * (normal(1, TOKENS, 1) / 3).exp()
        yield Check("the token scales' kernel", other_mode, limit, _quantized_tokens, (x, to.format))
        operand = quantize_tokens(x, to.format)._replace(dense=None)
    else:
        operand = activation(x, to)
    epilogues = [("", DENSE_LIMIT, PLAIN, DENSE)]
    if fuse:
        unfused, angles = "Use fuse=False", normal(TOKENS, 64).float().repeat_interleave(2, -1)
        yield Check(
            "the residual kernel", unfused, DENSE_LIMIT, activated, (x[..., :COLUMNS], DENSE, residual)
        )
        yield Check(
            "the norm kernel",
            unfused,
            limit,
            normed,
            (x, Norm("layer_norm", 1e-6, None, None, rows, 0, 1), to),
        )
        yield Check(
            "the QK kernel",
            unfused,
            DENSE_LIMIT,
            qk_normed,
            (x, QKNorm(normal(128), 1e-6, 128, angles.cos(), angles.sin())),
        )
        epilogues += [(" with a residual", DENSE_LIMIT, residual, DENSE), (" with GELU", limit, gelu, stored)]

    yield from _gemm_checks(index, operand, weight, dtype, backend, epilogues)


def epilogue_checks(
    dtype: torch.dtype, activations: str, backend: str, kind: LayerKind, epilogues: dict[str, Epilogue]
) -> Iterator[Check]:
    """For more `epilogues`, by the ends of their names, on the current device."""
    normal, (format, row_scales, calibrated) = noise(dtype), kind
    weight, to = _weight(normal, format, row_scales), _input_store(activations, format, calibrated)
    x = normal(1, TOKENS, WIDTH)
    operand = activation(x, to) if calibrated or not to.format else quantize_tokens(x, to.format)
    steps = []
    for suffix, epilogue in epilogues.items():
        store = to if calibrated and epilogue.activation else DENSE
        steps.append((suffix, CODES_LIMIT if store.format else DENSE_LIMIT, epilogue, store))
    yield from _gemm_checks(torch.cuda.current_device(), operand, weight, dtype, backend, steps)


def _gemm_checks(
    index: int, x: Operand, weight: Weight, dtype: torch.dtype, backend: str, epilogues: list[Any]
) -> Iterator[Check]:
    route, vectors = (
        route_of(x, driver.capability(index)),
        weight.has_row_scales or x.token_scales is not None,
    )
    for method, remedy, whole in _gemm_methods(
        index, route, vectors, weight.block_scales is not None, backend
    ):
        for suffix, allowed, epilogue, store in epilogues if whole else epilogues[-1:]:
            name, arguments = f"the GEMM ({method.name}){suffix}", (x, weight, epilogue, store, dtype)
            yield Check(name, remedy, allowed, _linear, arguments, functools.partial(_linear_by, method))


def attention_check(dtype: torch.dtype, kind: str, head_dim: int, lengths: bool) -> Check:
    normal = noise(dtype)
    q, k, v = (normal(1, tokens, 2 * head_dim) for tokens in (TOKENS, KEYS, KEYS))
    problem = Problem(
        q,
        k,
        v,
        head_dim,
        kind,
        key_lengths=torch.tensor([KEYS - 130], dtype=torch.int32) if lengths else None,
    )
    if kind == "bf16":
        return Check("16-bit attention", "Use stock_attention=True", DENSE_LIMIT, _attention, (problem,))
    if kind == "fp8":
        scales = torch.tensor([AMAX, 1.2 * AMAX, 1.4 * AMAX]).float() / formats.E4M3_MAX
        q, k = formats.encode_e4m3(q.float() / scales[0]), formats.encode_e4m3(k.float() / scales[1])
        problem = problem._replace(q=q, k=k, scales=formats.to_bits(scales))
    return Check(f"{kind} attention", 'Use attention="bf16"', ATTENTION_LIMIT, _attention, (problem,))


def _gemm_methods(
    index: int, route: str, vectors: bool, nvfp4: bool, backend: str
) -> Iterator[tuple[Any, str, bool]]:
    """Each `Method` that `backend` may pick, its remedy, and whether every epilogue needs a check."""
    from surgery.ops.gemm import select, triton  # a CPU build of torch has no Triton
    from surgery.ops.gemm.methods import Method

    capability = driver.capability(index)
    if backend != "cublas":
        # The tilings share their code, so after the first one epilogue is enough.
        for place, tiling in enumerate(triton.tilings(capability)):
            yield Method(route, tiling, capability >= 89 or route == "dense"), 'Use gemm="cublas"', place == 0
    if backend == "cublas" or (backend == "auto" and select.library_competes(route, vectors)):
        yield Method(route, None, False), 'Use gemm="triton"', True
    if backend in ("auto", "fixed") and route == "fp8" and capability == 90:
        own, remedy = Method(route, hopper.Tiling(256, 2), True), 'Use gemm="triton" or "cublas"'
        yield own, remedy, True
        if nvfp4:
            yield own._replace(packed=True), remedy, False


def _move(value: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def _values(operand: Operand, width: int) -> Tensor:
    """Decoded on the CPU, by the same code for kernel and reference."""
    return dequantize(_move(operand, "cpu"), width)


def _expand(weight: Weight, dtype: torch.dtype) -> Tensor:
    assert weight.block_scales is not None
    values = expand(weight.codes, weight.block_scales, dtype).cpu()
    return formats.decode_e4m3(values) if dtype == torch.uint8 else values


def _gemv(x: Tensor, weight: Weight, input_scale: Tensor | None) -> Tensor:
    return gemv(x, weight, silu=True, input_scale=input_scale)


def activated(x: Tensor, to: Store, epilogue: Epilogue) -> Tensor:
    return _values(activation(x, to, epilogue), x.shape[2])


def _quantized_tokens(x: Tensor, format: str) -> Tensor:
    return _values(quantize_tokens(x, format), WIDTH)


def normed(x: Tensor, how: Norm, to: Store) -> Tensor:
    return _values(norm(x, how, to), WIDTH)


def qk_normed(x: Tensor, how: QKNorm) -> Tensor:
    qk_norm(x, how, out := torch.empty_like(x))
    return out


def _attention(problem: Problem) -> Tensor:
    return attention(problem, DENSE).values


def _linear(x: Operand, weight: Weight, epilogue: Epilogue, to: Store, dtype: torch.dtype) -> Tensor:
    out = _room(x, epilogue, to, dtype)
    Gemm(dtype, "reference")(x, weight, epilogue, Store(into=out.operand, column=out.column))
    return _values(out.operand, out.column + epilogue.width(COLUMNS))[..., out.column :]


def _linear_by(
    method: Any, x: Operand, weight: Weight, epilogue: Epilogue, to: Store, dtype: torch.dtype
) -> Tensor:
    """`_linear` by one given method: at this size a model's tiling would never be chosen."""
    out = _room(x, epilogue, to, dtype)
    method.run(checked(Call(x, weight, None, epilogue, out, dtype, BLOCKS)))
    return _values(out.operand, out.column + epilogue.width(COLUMNS))[..., out.column :]


def _room(x: Operand, epilogue: Epilogue, to: Store, dtype: torch.dtype) -> Destination:
    column = 0 if epilogue.activation is None else FIRST_COLUMN
    return to.allocate(x.data, (1, TOKENS, column + epilogue.width(COLUMNS)), dtype)._replace(column=column)
