"""Timers for kernels, a launch counter, and the two measures of agreement. turns.py times steps."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .results import Record

# A power-limited chip starts fast from idle, so calls that begin this early are not counted...
HEAT_SECONDS = 0.25
# ...unless they are so long that the start hardly matters.
LONG_SECONDS = 1.0
TIMED_SECONDS = 0.5


def _back_to_back(call: Callable[[], Any], count: int, device: torch.device) -> tuple[list[float], Any]:
    """The seconds that each call takes when the host may run ahead, as it does within a step."""
    if device.type != "cuda":
        start = time.perf_counter()
        output = [call() for _ in range(count)][-1]
        return [(time.perf_counter() - start) / count] * count, output
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    torch.cuda.synchronize()
    events[0].record()
    for event in events[1:]:
        output = call()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)], output


def time_calls(
    call: Callable[[], Any], device: torch.device, seconds: float = TIMED_SECONDS
) -> tuple[Record, Any]:
    """The median time of a call that has run before, and its last output."""
    times, output = _back_to_back(call, 1, device)
    if device.type == "cuda" and times[0] >= LONG_SECONDS:
        times += _back_to_back(call, 1, device)[0]
    elif device.type == "cuda":
        heat = math.ceil(HEAT_SECONDS * seconds / TIMED_SECONDS / times[0]) - 1
        times, output = _back_to_back(call, heat + max(2, math.ceil(seconds / times[0])), device)
        times = times[heat:]
    median = statistics.median(times)
    return {"ms": 1e3 * median, "spread": (max(times) - min(times)) / median, "repeats": len(times)}, output


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def captured(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """`call`, which has run before, as a bare CUDA graph with fixed inputs."""
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    # The outer context puts the stream back even if the capture fails.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        output = call()

    def replay(_owner_of_the_inputs: object = call) -> Any:
        graph.replay()
        return output

    return replay


def time_kernel(call: Callable[[], Any], device: torch.device, seconds: float = 0.05) -> tuple[float, Any]:
    """Microseconds a call, from a graph of several so that launching does not count, and its output."""
    call()
    once = _back_to_back(call, 1, device)[0][0]
    count = max(1, min(16, round(0.004 / once))) if device.type == "cuda" else 1

    def several() -> Any:
        for _ in range(count - 1):
            call()
        return call()

    replay = captured(several, device)
    replay()
    record, output = time_calls(replay, device, seconds)
    return 1e3 * record["ms"] / count, output


def trace(call: Callable[[], Any], device: torch.device) -> dict[str, tuple[int, float]]:
    """For each kernel or copy in one call, its launches and milliseconds. On a CPU, for each operator."""
    on_gpu = device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    synchronize(device)
    with torch.profiler.profile(activities=[activity]) as profiler:
        call()
        synchronize(device)
    spans, busy_until = defaultdict(list), -math.inf
    events = (event for event in profiler.events() if event.device_type == kind)
    for event in sorted(events, key=lambda event: event.time_range.end):
        # A kernel may start early and wait for its predecessor, which has counted that time already.
        start, end = event.time_range.start, event.time_range.end
        spans[event.name].append((end - max(start, busy_until)) / 1e3)
        busy_until = end
    if not spans:
        raise RuntimeError("the profiler saw no kernels: CUPTI cannot trace this device")
    return {name: (len(times), sum(times)) for name, times in spans.items()}


def cosine(a: Tensor, b: Tensor) -> float:
    a, b = a.double().flatten(), b.double().flatten()
    return (a @ b / (a.norm() * b.norm())).item()


def relative_error(values: Tensor, reference: Tensor) -> float:
    return ((values.double() - reference.double()).norm() / reference.double().norm()).item()
