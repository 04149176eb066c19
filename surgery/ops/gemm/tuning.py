"""`gemm="auto"`: times a problem's candidates once, and remembers the fastest here and on disk."""

import functools
import hashlib
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from surgery import resources, torch_private
from surgery.cuda import disk_cache
from surgery.progress import log

DEFAULT = "default"  # the name of the fixed rule's method, whose tiling follows the exact number of rows
ROUNDS = 5
# Another method must beat that one by more than the timing's noise, and than
# what overlapping with the kernels before and after is worth, which this timing does not see.
MARGIN = 0.96
# Nor does it see that the library's kernel neither starts early nor prefetches the next weight's expansion.
LIBRARY_EXTRA_MS = 0.01
# About 100 us: more than the host needs to queue one candidate.
SLEEP_CYCLES = 200_000


class Shape(NamedTuple):
    """What a choice is remembered by. Rows count in powers of two, so a model has few of these."""

    gpu: str
    route: str
    dtype: str
    most_rows: int
    columns: int
    depth: int
    segments: int
    epilogue: str


_choices: dict[Shape, str] = {}


def choices() -> dict[Shape, str]:
    """The choices that this process has made or read from disk."""
    return dict(_choices)


def known(shape: Shape) -> str | None:
    if shape not in _choices and (stored := disk_cache.read("gemm", (_software(), shape))) is not None:
        _choices.setdefault(shape, stored.decode())
    return _choices.get(shape)


def choose(shape: Shape, candidates: Mapping[str, Callable[[], object]]) -> str:
    """The fastest candidate's name."""
    times = measure(candidates)
    times[DEFAULT] *= MARGIN
    if "cublas" in times:
        times["cublas"] += LIBRARY_EXTRA_MS
    name = _choices[shape] = min(times, key=times.__getitem__)
    disk_cache.write("gemm", (_software(), shape), name.encode())
    log.debug("Chose %r for %s", name, shape)
    return name


def measure(candidates: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Median milliseconds on the device. Candidates take turns, so that all meet the same clocks."""
    for run in candidates.values():
        run()  # compiles
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in candidates}
    # The device spins while the host queues everything, so no launch waits for the host.
    torch_private.spin(2 * SLEEP_CYCLES * rounds * len(candidates))
    for _ in range(rounds):
        for name, run in candidates.items():
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            run()
            stop.record()
            events[name].append((start, stop))
    torch.cuda.current_stream().synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()}


@functools.cache
def _software() -> str:
    import triton  # `choices` is also called where there is none

    kernels = resources.folder("kernels")
    sources = sorted([*Path(__file__).parent.glob("*.py"), kernels / "gemm.cu", *kernels.glob("*.cuh")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return f"{torch.__version__} {triton.__version__} {digest}"
