"""Picks the tiling of a layer's kernel for one size of input, and with `gemm="auto"` times its rivals."""

import functools
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from surgery import formats, progress
from surgery.cuda import driver, recording, rehearsal
from surgery.cuda.launch import Launched
from surgery.ops import expand
from surgery.ops.gemm import agreement, cublas, hopper, triton, tuning
from surgery.ops.gemm.methods import Method
from surgery.ops.gemm.problem import Call, check_weight, checked, route_of

# `auto` does not time tilings whose estimated cost is this far above the best.
_PLAUSIBLE = 1.2
# Nor does it time this few rows, where launches cost more than the choice. So prompts of any length are free.
_UNTIMED_ROWS = 512

_TUNING = threading.Lock()
_expected: set[tuple] = set()


class _Request(NamedTuple):
    """All that decides which methods can serve a call."""

    device: int
    dtype: torch.dtype
    route: str
    rows: int
    columns: int
    depth: int
    segments: int
    vectors: bool  # token scales, row scales or both
    activation: str | None
    residual: bool
    rank: int
    rank_parts: int
    dense: bool
    format: str | None
    column: int
    code_bytes: int  # in a row of the result's codes
    packed: bool  # the weight is NVFP4, and has to be expanded


class _Choice(NamedTuple):
    methods: dict[str, Method]  # by name; that of the fixed rule is `tuning.DEFAULT`
    contenders: tuple[str, ...]
    shape: tuning.Shape | None  # None: the rule decides


def run(call: Call, room: Tensor | None, kernel: str, timed: bool) -> list[Launched] | None:
    """`room` takes the weight's expansion."""
    weight = call.weight
    if not rehearsal.current.launching:
        check_weight(weight)
    call = checked(call)
    request, expansion = _request(call, room is not None), []
    if not request.rows:
        return None
    left_packed = _choice(request, kernel, timed).methods[tuning.DEFAULT].packed
    if room is not None and weight.block_scales is not None and not left_packed:
        expansion = [expand.launch(weight.codes, weight.block_scales, None, room)]
        call = call._replace(weight=weight._replace(expanded=room))
    product = _multiply(call, request, kernel, timed)
    return None if product is None else [*filter(None, expansion), product]


def _multiply(call: Call, request: _Request, kernel: str, timed: bool) -> Launched | None:
    methods, contenders, shape = _choice(request, kernel, timed)
    _expect_other_sizes(call, request, kernel, timed)
    if rehearsal.current.launching:
        _rehearse(call, [methods[name] for name in (contenders if shape else [tuning.DEFAULT])])
        return None
    name = tuning.DEFAULT if shape is None else tuning.known(shape)
    if name in methods or shape is None:
        return methods[name or tuning.DEFAULT].run(call)
    with torch.cuda.device(request.device):
        name = (
            tuning.DEFAULT
            if torch.cuda.is_current_stream_capturing()
            else _tune(call, shape, methods, contenders)
        )
    methods[name].run(call)
    return None  # a choice made during a capture is not final


def _tune(call: Call, shape: tuning.Shape, methods: dict[str, Method], contenders: tuple[str, ...]) -> str:
    """One thread at a time, and only the first for each shape: all must come to the same choice."""
    recording.abandon()
    with _TUNING, progress.task("Timing GEMMs"):
        if (name := tuning.known(shape)) is not None and name in methods:
            return name
        agreement.require(call, *(methods[each] for each in contenders))
        return tuning.choose(shape, {each: functools.partial(methods[each].run, call) for each in contenders})


def _expect_other_sizes(call: Call, request: _Request, kernel: str, timed: bool) -> None:
    """Has every kernel compiled in the background that this call could need with other numbers of rows."""
    gates = call.epilogue.residual and call.epilogue.residual.modulation
    gating = gates and (gates.values.dtype, gates.values.ndim)
    kind = request._replace(rows=0), len(call.x.data) > 1, gating, kernel, timed
    if kind not in _expected:
        _expected.add(kind)
        rehearsal.later(request.device, functools.partial(_rehearse_all, request, kernel, timed), call)


def _rehearse_all(request: _Request, kernel: str, timed: bool, call: Call) -> None:
    methods = _choice(request, kernel, timed).methods
    default = methods[tuning.DEFAULT]
    if isinstance(default.tiling, hopper.Tiling):
        sizes = [(tokens, True) for tokens in _packed_tokens(request)]
        for tokens, packed in (*sizes, *((tokens, False) for tokens in reversed(hopper.TILE_TOKENS))):
            default._replace(tiling=default.tiling._replace(tokens=tokens), packed=packed).run(call)
    if timed or not isinstance(default.tiling, hopper.Tiling):
        _rehearse(call, list(methods.values()))


def _rehearse(call: Call, methods: list[Method]) -> None:
    for method in methods:
        method.run(call)


def _request(call: Call, packed: bool) -> _Request:
    x, weight, low_rank, epilogue, out, dtype, _ = call
    device, (rank, parts) = (
        rehearsal.gpu_for(weight.codes.get_device()),
        (low_rank.rank, low_rank.parts) if low_rank else (0, 1),
    )
    sizes = x.data.shape[:2].numel(), weight.codes.shape[0], weight.depth, weight.segments
    vectors = x.token_scales is not None or weight.has_row_scales
    steps = epilogue.activation, epilogue.residual is not None, rank, parts
    store = out.dense is not None, out.format, out.column, 0 if out.codes is None else out.codes.shape[2]
    return _Request(
        device, dtype, route_of(x, driver.capability(device)), *sizes, vectors, *steps, *store, packed
    )


@functools.lru_cache(maxsize=4096)
def _choice(request: _Request, kernel: str, timed: bool) -> _Choice:
    route, rows, columns = request.route, request.rows, request.columns
    library = Method(route, None, False)
    if kernel == "cublas":
        return _Choice({tuning.DEFAULT: library}, (), None)

    capability, processors = driver.capability(request.device), driver.processors(request.device)
    ranking = triton.ranked(capability, processors, rows, columns, request.activation, request.residual)
    portable = [Method(route, tiling, _triton_fuses(request, capability)) for _, tiling in ranking]
    default, *rivals = portable[: sum(cost <= _PLAUSIBLE * ranking[0][0] for cost, _ in ranking)]
    if kernel == "hopper" and _hopper_takes(request):
        # It is rarely beaten, so one rival will do.
        own = hopper.tiling_for(processors, rows, columns)
        whole = [own._replace(tokens=tokens) for tokens in _packed_tokens(request) if tokens >= rows]
        default, rivals = Method(route, (*whole, own)[0], True, packed=bool(whole)), [default]
    others = [library] if library_competes(route, request.vectors) else []
    methods = {tuning.DEFAULT: default} | {method.name: method for method in (*portable, *others)}
    contenders = (tuning.DEFAULT, *(method.name for method in (*rivals, *others)))
    timed = timed and rows > _UNTIMED_ROWS and len(contenders) > 1
    return _Choice(methods, contenders, _shape(request) if timed else None)


def library_competes(route: str, vectors: bool) -> bool:
    """Elsewhere it needs a pass over an FP32 result, or rounds the weights, so it has to be asked for."""
    return cublas.applies_scales({"fp8": "e4m3", "nvfp4": "nvfp4"}.get(route, "dense"), vectors)


def _hopper_takes(request: _Request) -> bool:
    """The layer fits that kernel, but a LoRA of an odd rank or a store at an odd column may not."""
    whole_parts = request.columns % (hopper.CHANNELS * request.rank_parts) == 0
    return request.route == "fp8" and whole_parts and request.column % 16 == 0 and request.rank % 8 == 0


def _packed_tokens(request: _Request) -> tuple[int, ...]:
    if not request.packed or request.rank:
        return ()
    return hopper.packed_tokens(driver.processors(request.device), request.columns)


def _triton_fuses(request: _Request, capability: int) -> bool:
    """That kernel has no low-rank term, and writes codes in whole tiles of 64 columns."""
    if request.rank or request.columns // request.segments % 16 or request.column % formats.TILE_COLUMNS:
        return False
    if request.format is None:
        return True
    rest = request.code_bytes * (2 if request.format == "nvfp4" else 1) - request.column - request.columns
    owns_last_tile = request.columns % formats.TILE_COLUMNS == 0 or rest < formats.TILE_COLUMNS
    return owns_last_tile and capability >= 89  # Triton has no E4M3 before Ada


def _shape(request: _Request) -> tuning.Shape:
    steps = (
        request.vectors and "scale vectors",
        request.rank and f"rank {request.rank}",
        request.activation,
        request.residual and "residual",
        request.dense and "dense",
        request.format,
    )
    return tuning.Shape(
        gpu=torch.cuda.get_device_name(request.device),
        route=request.route,
        dtype=str(request.dtype).removeprefix("torch."),
        most_rows=1 << (request.rows - 1).bit_length(),
        columns=request.columns,
        depth=request.depth,
        segments=request.segments,
        epilogue=" + ".join(step for step in steps if step),
    )
