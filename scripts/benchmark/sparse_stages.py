"""Sparse attention alone: each stage's time, the extra memory, and other ways to build its kernels."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.ops import attention as ours
from surgery.ops.attention import selftest
from surgery.ops.attention.problem import TILE, Problem, Sparsity
from surgery.ops.attention.sparse_layout import Layout
from surgery.ops.records import DENSE

from . import models, timing
from .attention import CHECKED_QUERIES, HEAD, MAX_ERROR
from .results import Record, Results, checked
from .settings import Settings

# Heads, and tokens of text and of the picture.
SIZES = {"flux_2048": (24, 512, 16384), "wan_32760": (40, 0, 32760), "wan_75600": (40, 0, 75600)}
TUNED_CASE = "wan_32760"
DENSITY = 0.25
SECONDS = 0.3
MIN_COHERENCE = 0.4  # clusters that were found give about 0.6, and a random order 1 / 64
# For some of `sparse_builds.BUILDS`: other warps and chunks.
VARIANTS = {
    "moments": [(8, 128)],
    "project": [(4, 64), (8, 256)],
    "split_large": [(32, 4096), (8, 1024)],
    "split_medium": [(4, 1024), (2, 256)],
    "split_small": [(1, 64), (2, 128)],
    "gather_queries": [(8, 128), (2, 32)],
    "gather_keys": [(8, 0)],
}


class Case:
    """Clustered tokens, on which sparse attention gives nearly the dense result."""

    def __init__(self, settings: Settings, name: str) -> None:
        heads, text, picture = (1, 64, 2048) if settings.tiny else SIZES[name]
        self.device, self.picture = settings.device, (text, text + picture)
        self.tensors = selftest.clustered(1, text + picture, heads, heads, device=self.device)
        self.rows = torch.linspace(0, text + picture - 1, CHECKED_QUERIES, device=self.device).long()
        q, k, v = (x.unflatten(2, (-1, HEAD)).transpose(1, 2).float() for x in self.tensors)
        self.expected = ((q[:, :, self.rows] @ k.mT / HEAD**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)

    def problem(self, kind: str, density: float = DENSITY) -> Problem:
        q, k, v = self.tensors
        return selftest.problem_of(kind, q, k, v, HEAD, Sparsity(density, "regroup", *self.picture))

    def time(self, call: Callable[[], Any], seconds: float = 0.02) -> float:
        return timing.time_kernel(call, self.device, seconds)[0]

    def record(self, output: Tensor, **figures: float) -> Record:
        error = timing.relative_error(output[:, self.rows], self.expected)
        return checked(figures | {"relative_error": error}, (error <= MAX_ERROR, "wrong output"))

    def with_order(self, record: Record, stages: Any) -> Record:
        """Over so many keys, even a random order gives a small error."""
        least = selftest.coherence(stages.problem, stages.layout, stages.order()).min().item()
        return checked(record | {"coherence": least}, (least >= MIN_COHERENCE, "wrong order"))


def sparse_stages(settings: Settings, results: Results) -> None:
    for name in [TUNED_CASE] if settings.tiny else SIZES:
        if name in settings.cases or (name not in models.CASES and TUNED_CASE in settings.cases):
            case = Case(settings, name)
            for row, *measure in _rows(case, name == TUNED_CASE and not settings.tiny):
                results.attempt(("sparse_stages", name, row), *measure)


def _rows(case: Case, tuned: bool) -> Iterator[tuple[Any, ...]]:
    for kind in ("int8", "fp8"):
        for density in (1, 0.5, DENSITY, 0.125) if tuned and kind == "int8" else (1, DENSITY):
            yield f"{kind} at {density}", _whole, case, case.problem(kind, density)
    if case.device.type != "cuda":
        return
    backend = ours.backend("int8", case.device, HEAD, False, True)
    for kind in ("int8", "fp8"):
        for tile in (TILE, 2 * TILE):
            yield f"{kind} stages, tiles of {tile}", _stages, case, case.problem(kind), backend, tile
    yield "kernels", _kernels, case, backend
    if tuned:
        if backend != "triton":
            yield "int8 stages in Triton", _stages, case, case.problem("int8"), "triton", TILE
        for stage, choices in VARIANTS.items():
            for warps, chunk in choices:
                yield f"{stage}, {warps} warps, chunk {chunk}", _kernels, case, backend, stage, warps, chunk


def _whole(case: Case, problem: Problem) -> Record:
    """`extra_gb` is the peak beside the inputs and the result. A density of 1 is the dense op."""
    figures = {}
    if case.device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        before += ours.attention(problem, DENSE).values.nbytes
        figures["extra_gb"] = (torch.cuda.max_memory_allocated() - before) / 1e9
    us, output = timing.time_kernel(lambda: ours.attention(problem, DENSE).values, case.device, SECONDS)
    return case.record(output, us=us, **figures)


def _stages(case: Case, problem: Problem, backend: str, tile: int) -> Record:
    from surgery.ops.attention.sparse import Stages  # a CPU build of torch has no Triton

    stages = Stages(problem, Layout.of(problem, tile), backend)
    out = DENSE.allocate(problem.q, problem.q.shape, problem.v.dtype)
    order = stages.order()
    blocks, pools = stages.gather(order)
    routes = stages.route(blocks, stages.rank(blocks, pools))
    record = case.record(
        order_us=case.time(stages.order),
        gather_us=case.time(lambda: stages.gather(order)),
        route_us=case.time(lambda: stages.route(blocks, stages.rank(blocks, pools))),
        attend_us=case.time(lambda: stages.attend(order, blocks, routes, out), SECONDS),
        us=case.time(lambda: stages.run(out), SECONDS),
        output=out.operand.values,
    )
    return case.with_order(record, stages)


def _kernels(case: Case, backend: str, stage: str = "", warps: int = 0, chunk: int = 0) -> Record:
    """Each Triton kernel by itself. With `stage`, only that stage's kernel, in another build."""
    from surgery.ops.attention.sparse import BUILDS, Stages

    launches = []

    class Noted(Stages):
        def start(self, name: str, x: int, y: int, /, **given: Any) -> None:
            launches.append((name, functools.partial(Stages.start, self, name, x, y, **given)))
            super().start(name, x, y, **given)

    problem = case.problem("int8")
    builds = BUILDS | ({stage: BUILDS[stage]._replace(warps=warps, chunk=chunk)} if stage else {})
    out = DENSE.allocate(problem.q, problem.q.shape, problem.v.dtype)
    Noted(problem, Layout.of(problem), backend, builds).run(out)
    output = out.operand.values.clone()  # launches out of their turn leave another order behind
    times: dict[str, float] = defaultdict(float)
    for name, launch in launches:
        if not stage or builds[name].kernel is builds[stage].kernel:
            times[f"{name}_us"] += case.time(launch)
    record = case.record(output, us=sum(times.values()), **times)
    return case.with_order(record, Stages(problem, Layout.of(problem), backend, builds))
