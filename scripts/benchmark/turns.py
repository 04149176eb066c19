"""Times whole steps as a pipeline runs them, and lets two contestants take turns on one GPU.

A scheduler reads each step's result before the next step starts. So the host cannot run ahead, and
what it does before a step's first launch counts.
"""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .results import Record
from .timing import HEAT_SECONDS, LONG_SECONDS, TIMED_SECONDS, synchronize

TURN_SECONDS = 0.1
# The most that a row may take of the baseline's time.
MAX_AGAINST_BASELINE = 1.02
# A ratio this near to that bound, on either side, is measured for longer. So is one that lies within two
# standard errors of it, as a step that waits for a noisy host can. All its samples count.
DOUBT = 0.01
# Nor do two samples suffice if they are further apart than this.
MAX_SPREAD_OF_TWO = 0.03
MAX_EXTENSIONS, MAX_LONG_EXTENSIONS = 4, 2

Sample = tuple[float, float]  # seconds until the call returned, and until the device was done
Timer = Callable[[int], list[Sample]]  # runs that many steps


def time_steps(call: Callable[[], Any], count: int, device: torch.device) -> tuple[list[Sample], Any]:
    """`count` steps with a synchronization after each, and the last one's output."""
    samples = []
    synchronize(device)
    with _on_one_core() if device.type == "cuda" else contextlib.nullcontext():
        for _ in range(count):
            start = time.perf_counter()
            output = call()
            returned = time.perf_counter()
            synchronize(device)
            samples.append((returned - start, time.perf_counter() - start))
    return samples, output


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    """The same core in every process. On a shared host, one core can be twice as slow as another."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def heat(device: torch.device) -> None:
    """Brings an idle chip to its power limit, where that costs less than throwing a step away."""
    if device.type != "cuda":
        return
    a, b = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device=device)
    end = time.perf_counter() + HEAT_SECONDS
    while time.perf_counter() < end:
        for _ in range(50):
            torch.mm(a, b)
        synchronize(device)


def take_turns(timers: Sequence[Timer], *, once: bool = False, length: float = TIMED_SECONDS) -> list[Record]:
    """Each timer's median step over `length` seconds. Two go A B B A, which cancels a steady drift.

    With `once`, as on a CPU, each runs a single step.
    """
    samples = [timer(1) for timer in timers]
    if once:
        return [_summary(own) for own in samples]
    seconds = min(map(_median, samples))
    count = math.ceil(TURN_SECONDS / seconds)
    rounds = 2 * math.ceil(length / (2 * count * seconds))

    def run(numbers: range) -> None:
        for number in numbers:
            order = list(zip(timers, samples, strict=True))
            for timer, own in reversed(order) if number % 2 else order:
                own += timer(count)

    if seconds >= LONG_SECONDS:  # the first step counts, as the first round
        run(range(1, rounds))
    else:
        if heating := math.ceil(HEAT_SECONDS / seconds / len(timers)) - 1:
            for timer in timers:
                timer(heating)
        samples = [[] for _ in timers]
        run(range(rounds))
    for _ in range(MAX_LONG_EXTENSIONS if seconds >= LONG_SECONDS else MAX_EXTENSIONS):
        if _in_doubt(samples):
            run(range(rounds))
    return [_summary(own) for own in samples]


def _in_doubt(samples: list[list[Sample]]) -> bool:
    if any(len(own) == 2 and _summary(own)["spread"] > MAX_SPREAD_OF_TWO for own in samples):
        return True
    ratio = _median(samples[0]) / _median(samples[-1])
    doubt = max(DOUBT, 2 * math.hypot(*map(_standard_error, samples)))
    return len(samples) == 2 and abs(ratio - MAX_AGAINST_BASELINE) < doubt


def _standard_error(samples: list[Sample]) -> float:
    """Of the median, as a share of it. That is a quarter more than the mean's."""
    return 1.25 * statistics.stdev(whole for _, whole in samples) / len(samples) ** 0.5 / _median(samples)


def _median(samples: list[Sample]) -> float:
    return statistics.median(whole for _, whole in samples)


def _summary(samples: list[Sample]) -> Record:
    """A step that fills the launch queue also keeps the host, which then waits for the GPU."""
    host, whole = zip(*samples, strict=True)
    median = statistics.median(whole)
    return {
        "ms": 1e3 * median,
        "host_ms": 1e3 * statistics.median(host),
        "spread": (max(whole) - min(whole)) / median,
        "repeats": len(whole),
    }
