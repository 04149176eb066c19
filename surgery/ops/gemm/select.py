"""Binds a layer to the methods that can run it on its GPU, and picks one for each size of input."""

import functools
from typing import NamedTuple

import torch

from surgery import formats
from surgery.cuda import driver
from surgery.cuda.launch import Launched
from surgery.errors import OptionError
from surgery.ops.gemm import hopper, triton, tuning
from surgery.ops.gemm.methods import Method
from surgery.ops.gemm.problem import Call, check_weight, checked, route_of
from surgery.ops.records import Weight
from surgery.options import CHOICES

# `auto` does not time tilings whose estimated cost is this far above the best.
_PLAUSIBLE = 1.2
# Nor does it time this few rows, where launches cost more than the choice. So prompts of any length are free.
_UNTIMED_ROWS = 512


class _Request(NamedTuple):
    """All that decides which methods can serve a call."""

    route: str
    rows: int
    activation: str | None
    residual: bool
    rank: int
    rank_parts: int
    dense: bool
    format: str | None
    column: int
    code_bytes: int  # in a row of the result's codes


class _Choice(NamedTuple):
    methods: dict[str, Method]  # by name; that of the fixed rule is `tuning.DEFAULT`
    contenders: tuple[str, ...]
    shape: tuning.Shape | None  # None: the rule decides


class BoundLayer(NamedTuple):
    """Layers that are alike are equal, and so share their choices."""

    device: int
    capability: int
    dtype: torch.dtype
    backend: str
    columns: int
    depth: int
    segments: int

    def run(self, call: Call) -> Launched | None:
        call = checked(call)
        x, _, low_rank, epilogue, out, _ = call
        batch, tokens, _ = x.data.shape
        if not batch * tokens:
            return None
        methods, contenders, shape = _choice(
            self,
            route_of(x, self.capability),
            batch * tokens,
            epilogue.activation,
            epilogue.residual is not None,
            *((0, 1) if low_rank is None else (low_rank.rank, low_rank.parts)),
            out.dense is not None,
            out.format,
            out.column,
            0 if out.codes is None else out.codes.shape[2],
        )
        name = tuning.DEFAULT if shape is None else tuning.known(shape)
        if shape is not None and name not in methods:
            with torch.cuda.device(self.device):
                name = tuning.choose(
                    shape, {each: functools.partial(methods[each].run, call) for each in contenders}
                )
            methods[name].run(call)
            return None  # a choice made during a capture is not final
        return methods[name or tuning.DEFAULT].run(call)


def bind(weight: Weight, dtype: torch.dtype, backend: str) -> BoundLayer:
    if backend not in CHOICES["gemm"]:
        raise OptionError(f"gemm={backend!r} is not one of {', '.join(CHOICES['gemm'])}")
    if dtype not in (torch.bfloat16, torch.float16):
        raise OptionError(f"On a GPU the dtype is bfloat16 or float16, not {dtype}")
    check_weight(weight)
    device, sizes = weight.codes.get_device(), (weight.codes.shape[0], weight.depth, weight.segments)
    return BoundLayer(device, driver.capability(device), dtype, backend, *sizes)


@functools.lru_cache(maxsize=4096)
def _choice(layer: BoundLayer, *fields: object) -> _Choice:
    request = _Request._make(fields)
    route, rows = request.route, request.rows
    if route == "fp8" and layer.capability < 89:
        raise OptionError(f'sm_{layer.capability} has no FP8 GEMM; use activations="bf16"')
    library = Method(route, None, False)
    if layer.backend == "cublas":
        return _Choice({tuning.DEFAULT: library}, (), None)

    processors = driver.processors(layer.device)
    ranking = triton.ranked(layer.capability, processors, rows, layer.columns, *request[2:4])
    portable = [Method(route, tiling, _triton_fuses(layer, request)) for _, tiling in ranking]
    default = portable[0]
    rivals = [
        m for m, (cost, _) in zip(portable, ranking, strict=True) if cost <= _PLAUSIBLE * ranking[0][0]
    ][1:]
    if layer.backend != "triton" and _hopper_serves(layer, request):
        # It is rarely beaten, so one rival will do.
        default, rivals = Method(route, hopper.tiling_for(processors, rows, layer.columns), True), [default]
    # On 16-bit operands the library either rounds the scaled weights or needs a pass over an FP32 result.
    # A timing must not pick the numerics, so there it runs only when asked for.
    others = [library] if route in ("fp8", "nvfp4") else []
    methods = {tuning.DEFAULT: default} | {method.name: method for method in (*portable, *others)}
    contenders = (tuning.DEFAULT, *(method.name for method in (*rivals, *others)))
    timed = layer.backend == "auto" and rows > _UNTIMED_ROWS and len(contenders) > 1
    return _Choice(methods, contenders, _shape(layer, request) if timed else None)


def _hopper_serves(layer: BoundLayer, request: _Request) -> bool:
    whole_tiles = layer.columns % (hopper.CHANNELS * request.rank_parts) == 0
    aligned = (layer.columns // layer.segments | request.column) % 16 == 0 and request.rank % 8 == 0
    return request.route == "fp8" and layer.capability == 90 and whole_tiles and aligned


def _triton_fuses(layer: BoundLayer, request: _Request) -> bool:
    """That kernel has no low-rank term, and writes codes in whole tiles of 64 columns."""
    if request.rank or layer.columns // layer.segments % 16 or request.column % formats.TILE_COLUMNS:
        return False
    if request.format is None:
        return True
    rest = request.code_bytes * (2 if request.format == "nvfp4" else 1) - request.column - layer.columns
    owns_last_tile = layer.columns % formats.TILE_COLUMNS == 0 or rest < formats.TILE_COLUMNS
    return owns_last_tile and layer.capability >= 89  # Triton has no E4M3 before Ada


def _shape(layer: BoundLayer, request: _Request) -> tuning.Shape:
    steps = (
        request.rank and f"rank {request.rank}",
        request.activation,
        request.residual and "residual",
        request.dense and "dense",
        request.format,
    )
    return tuning.Shape(
        gpu=torch.cuda.get_device_name(layer.device),
        route=request.route,
        dtype=str(layer.dtype).removeprefix("torch."),
        most_rows=1 << (request.rows - 1).bit_length(),
        columns=layer.columns,
        depth=layer.depth,
        segments=layer.segments,
        epilogue=" + ".join(step for step in steps if step),
    )
