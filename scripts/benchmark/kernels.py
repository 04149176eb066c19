"""This GPU's ceilings, and each memory-bound kernel against a device copy."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surgery import formats
from surgery.ops import pixels
from surgery.ops.activation import activation
from surgery.ops.expand import expand
from surgery.ops.gemv import gemv
from surgery.ops.norm import Norm, norm
from surgery.ops.pixels.records import GroupNorm, Sum, Transform
from surgery.ops.qk import QKNorm, qk_norm
from surgery.ops.records import Epilogue, Modulation, Operand, Residual, Store, Weight
from surgery.ops.store import dequantize
from surgery.torch_private import tree_leaves, tree_map_only

from . import timing
from .family import Settings
from .results import Record, Results, checked

HEAD = 128
CHECKED_ROWS = 128
# Inputs are rotated until this many bytes have passed, several times any L2 cache.
ROTATED_BYTES = 300 * 10**6
# Only rounding ties may differ from the reference, though in NVFP4 one is worth a third of a value.
MAX_ERROR = 0.01


def ceilings(settings: Settings, results: Results) -> None:
    size = 256 if settings.tiny else 8192
    results.attempt(("ceilings", "copy", "read + write"), _copy, 8 * size**2, settings.device)
    results.attempt(("ceilings", "gemm", "bf16"), _matmul, size, torch.bfloat16, settings.device)
    results.attempt(("ceilings", "gemm", "fp8"), _matmul, size, torch.float8_e4m3fn, settings.device)


def _copy(count: int, device: torch.device) -> Record:
    """The faster of two ways: in a graph, the driver may give a large copy to its slower copy engines."""
    source = torch.randn(count, dtype=torch.bfloat16, device=device)
    call = functools.partial(torch.empty_like(source).copy_, source)
    us = min(timing.time_kernel(call, device)[0], 1e3 * timing.time_calls(call, device, 0.05)[0]["ms"])
    return {"tb_s": 2 * source.nbytes / us / 1e6}


def _matmul(size: int, dtype: torch.dtype, device: torch.device) -> Record:
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    call = functools.partial(torch.mm, a, b.t())
    if dtype != torch.bfloat16:
        one = torch.ones((), device=device)
        call = functools.partial(torch._scaled_mm, a, b.t(), one, one, None, None, torch.bfloat16, True)
    return {"tflop_s": 2 * size**3 / timing.time_kernel(call, device, seconds=0.3)[0] / 1e6}


@dataclass(frozen=True)
class Problem:
    """`run(*make(rows))` gives tensors, and `decode(outputs, inputs)` the FP32 values to check."""

    name: str
    rows: int
    width: int
    make: Callable[[int], tuple]
    run: Callable[..., Any]
    decode: Callable[[Any, tuple], Tensor]


def kernels(settings: Settings, results: Results) -> None:
    for problem in (*_problems(settings), *_decoder_problems(settings)):
        key = ("kernels", problem.name, f"{problem.rows} x {problem.width}")
        results.attempt(key, _measure, problem, settings.device, results)


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _measure(problem: Problem, device: torch.device, results: Results) -> Record:
    inputs = problem.make(problem.rows)
    moved = _bytes(inputs) + _bytes(problem.run(*inputs))
    extra = min(15, ROTATED_BYTES // _bytes(inputs)) if device.type == "cuda" else 0
    turns = itertools.cycle([inputs, *(tree_map_only(Tensor, torch.clone, inputs) for _ in range(extra))])
    us, output = timing.time_kernel(lambda: problem.run(*next(turns)), device)

    # `make` draws the same first rows whatever their number, so the CPU can check those.
    few = tree_map_only(Tensor, Tensor.cpu, problem.make(min(CHECKED_ROWS, problem.rows)))
    expected = problem.decode(problem.run(*few), few)
    found = problem.decode(output, inputs)
    error = timing.relative_error(found[: len(expected)].cpu(), expected)
    copy = results.value("ceilings", "copy", "read + write", "tb_s")
    record = {"us": us, "tb_s": moved / us / 1e6, "of_copy": moved / us / 1e6 / copy, "difference": error}
    sound = error <= MAX_ERROR and bool(found.isfinite().all())
    return checked(record, (sound, "the output differs from the reference"))


def _problems(settings: Settings) -> Iterator[Problem]:
    device = settings.device
    wan_tokens, flux_tokens = (settings.case(name).tokens for name in ("wan_32760", "flux_2048"))
    small, flux, wan, hidden = (128, 256, 384, 512) if settings.tiny else (1536, 3072, 5120, 13824)

    def normal(rows: int, width: int, seed: int = 0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        values = torch.randn(1, rows, width, dtype=dtype, device=device)
        first = torch.randn(CHECKED_ROWS, width, generator=torch.Generator().manual_seed(seed))
        values[0, :CHECKED_ROWS] = first[:rows]
        return values

    def bits(*values: float) -> Tensor:
        return formats.to_bits(torch.tensor(values, device=device))

    def store(form: str) -> Store:
        return Store() if form == "bf16" else Store(form, bits(8 / 2688), 6 if form == "e4m3" else 1, False)

    def modulation(width: int) -> Modulation:
        table = formats.to_bits(1 + 0.1 * normal(6, width, 1, torch.float32)[0])
        return Modulation(0.1 * normal(6, width, 2), table)

    def packed(rows: int, width: int) -> tuple[Tensor, Tensor]:
        codes, scales = formats.quantize_nvfp4(normal(rows, width)[0], torch.tensor(6 / 2688, device=device))
        return codes, formats.swizzle(scales)

    def as_values(output: Tensor, _: tuple) -> Tensor:
        values = formats.decode_e4m3(output) if output.dtype == torch.uint8 else output.float()
        return values.flatten(0, -2)

    def producer(name: str, form: str, rows: int, width: int, run: Callable, extra: Callable) -> Problem:
        return Problem(
            f"{name} to {form}",
            rows,
            width,
            lambda rows: (normal(rows, width), store(form), *extra(rows)),
            run,
            lambda output, _: dequantize(output, width)[0],
        )

    def layer_norm(form: str, rows: int, width: int) -> Problem:
        def run(x: Tensor, to: Store, rows: Modulation) -> Operand:
            return norm(x, Norm("layer_norm", 1e-6, modulation=rows, shift=0, scale=1), to)

        return producer("norm", form, rows, width, run, lambda _: (modulation(width),))

    def gated(rows: int) -> tuple:
        return (Epilogue(residual=Residual(normal(rows, wan, 5), modulation(wan), 2)),)

    def qk(name: str, rows: int, width: int, group: int, fp8: bool) -> Problem:
        def make(rows: int) -> tuple:
            angles = normal(rows, HEAD // 2, 3, torch.float32)[0].repeat_interleave(2, -1)
            scale = bits(0.02, 0.02, 0.02) if fp8 else None
            weight = normal(1, group, 4)[0, 0]
            return normal(rows, width), QKNorm(weight, 1e-6, HEAD, angles.cos(), angles.sin(), scale)

        def run(x: Tensor, how: QKNorm) -> Tensor:
            out = torch.empty_like(x, dtype=torch.uint8 if fp8 else x.dtype)
            qk_norm(x, how, out)
            return out

        return Problem(f"qk {name} to {'e4m3' if fp8 else 'bf16'}", rows, width, make, run, as_values)

    for form in ("e4m3", "nvfp4", "bf16"):
        yield layer_norm(form, wan_tokens, wan)
    for form in ("e4m3", "nvfp4"):
        yield layer_norm(form, flux_tokens, flux)
        yield layer_norm(form, wan_tokens, small)
        yield producer("gelu", form, wan_tokens, hidden, activation, lambda _: (Epilogue("gelu"),))
        yield producer("quantize", form, wan_tokens, wan, activation, lambda _: ())
    yield producer("residual", "bf16", wan_tokens, wan, activation, gated)
    for fp8 in (False, True):
        yield qk("across heads", wan_tokens, wan, wan, fp8)
        yield qk("per head", flux_tokens, flux, HEAD, fp8)
    for form, dtype in (("e4m3", torch.uint8), ("bf16", torch.bfloat16)):
        run = functools.partial(expand, dtype=dtype)
        yield Problem(f"expand to {form}", hidden, wan, lambda rows: packed(rows, wan), run, as_values)
    yield Problem(
        "gemv",
        6 * flux,
        flux,
        lambda rows: (normal(1, flux, 6)[0], Weight(*packed(rows, flux), bits(1e-3))),
        functools.partial(gemv, silu=True),
        lambda output, _: output.t(),
    )


def _decoder_problems(settings: Settings) -> Iterator[Problem]:
    """A picture of 1024 x 1024 pixels, at the fewest channels that a decoder has."""
    pixel_count, device = (256 if settings.tiny else 1024**2), settings.device

    def problem(name: str, width: int, terms: int, run: Callable[..., tuple]) -> Problem:
        def make(rows: int) -> tuple:
            tensors = torch.randn(terms, rows, width, dtype=torch.float16, device=device)
            first = torch.randn(terms, CHECKED_ROWS, width, generator=torch.Generator().manual_seed(0))
            tensors[:, :CHECKED_ROWS] = first
            values, *residual = tensors.view(terms, 1, 1, -1, min(rows, 1024), width)
            gain = torch.linspace(0.5, 1.5, width, device=device)
            return Sum(values, gain - 1, *residual), gain

        return Problem(name, pixel_count, width, make, run, first_output)

    def first_output(outputs: tuple, _: tuple) -> Tensor:
        return outputs[0].flatten(0, 3).float()

    def normalize(x: Sum, gain: Tensor) -> tuple:
        total = None if x.residual is None else torch.empty_like(x.values)
        return pixels.transform(x, Transform(rms=True, scale=gain, silu=True), total), total

    def statistics(x: Sum, gain: Tensor) -> tuple:
        total = torch.empty_like(x.values)
        return total, pixels.group_statistics(x, GroupNorm(32, 1e-6, gain, gain), total)

    yield problem("decoder's norm", 96, 1, normalize)
    yield problem("decoder's residual and norm", 96, 2, normalize)
    yield problem("decoder's residual and statistics", 128, 2, statistics)
