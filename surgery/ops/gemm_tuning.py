"""`gemm="auto"`: times a problem's candidates once, and remembers the fastest here and on disk."""

import contextlib
import functools
import hashlib
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from surgery.resources import cache_folder, folder

ROUNDS = 5
# The first candidate is the fixed rule's. Another must beat it by more than the timing's noise, and
# than what overlapping with the kernels before and after is worth, which this timing does not see.
MARGIN = 0.96
# About 100 us: more than the host needs to queue one candidate.
SLEEP_CYCLES = 200_000


class Shape(NamedTuple):
    """What a choice is remembered by."""

    gpu: str
    route: str
    dtype: str
    rows: int
    columns: int
    depth: int
    segments: int
    epilogue: str


_choices: dict[Shape, str] = {}


def choices() -> dict[Shape, str]:
    """The choices that this process has made or read from disk."""
    return dict(_choices)


def choose(shape: Shape, candidates: Mapping[str, Callable[[], None]]) -> str | None:
    """The fastest candidate's name; None if that needs timing while a graph is being captured."""
    name = _choices.get(shape) or _read(shape)
    if name is None or name not in candidates:
        if torch.cuda.is_current_stream_capturing():
            return None
        name = next(iter(candidates))
        if len(candidates) > 1:
            times = measure(candidates)
            times[name] *= MARGIN
            name = min(times, key=times.__getitem__)
            _write(shape, name)
    _choices[shape] = name
    return name


def measure(candidates: Mapping[str, Callable[[], None]], rounds: int = ROUNDS) -> dict[str, float]:
    """Median milliseconds on the device. Candidates take turns, so that all meet the same clocks."""
    for run in candidates.values():
        run()  # compiles
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in candidates}
    # The device spins while the host queues everything, so no launch waits for the host.
    torch.cuda._sleep(2 * SLEEP_CYCLES * rounds * len(candidates))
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

    kernels = folder("kernels")
    sources = sorted([*Path(__file__).parent.glob("gemm_*.py"), kernels / "gemm.cu", *kernels.glob("*.cuh")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return f"{torch.__version__} {triton.__version__} {digest}"


def _path(shape: Shape) -> Path:
    return cache_folder("gemm") / hashlib.sha256(f"{_software()} {shape}".encode()).hexdigest()[:32]


def _read(shape: Shape) -> str | None:
    try:
        return _path(shape).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


def _write(shape: Shape, name: str) -> None:
    """One file per shape, renamed into place: racing ranks lose nothing. A read-only cache costs a timing."""
    path = _path(shape)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            file.write(name)
        os.replace(file.name, path)
