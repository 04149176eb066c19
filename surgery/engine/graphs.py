"""Captures a model's step as a CUDA graph, once for each shape and setting, and replays it.

A graph holds addresses and constants, not modules. So every call checks that the model is still the one
that was captured, and any change starts the captures afresh.
"""

import gc
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from surgery import progress
from surgery.cuda import recording
from surgery.engine.guard import Guard
from surgery.errors import KernelError, OptionError
from surgery.torch_private import TorchDispatchMode, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

# Per model. The graphs share one memory pool, so each adds only its inputs and its output.
MAX_GRAPHS = 8
# A first run may fill a module's caches, and a LoRA's scale may take one more to settle on its last bit.
_WARM_UPS = 5
# A capture begins by synchronizing the device, which would break another model's that is under way.
_ONE_CAPTURE = threading.RLock()
# Those of graphs that are gone. torch keeps a cuBLAS workspace for good for each stream that it has seen.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Host(Protocol):
    model: nn.Module

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """One step, kernel by kernel."""

    def refuse_obstacles(self) -> None:
        """Raises if something needs Python to run in every step."""

    def setting(self) -> Hashable:
        """What a step depends on, besides its arguments and the modules."""

    def is_settled(self) -> bool:
        """Whether another run would record nothing more. It waits for the GPU, as a capture cannot."""

    def may_cache_tensors(self) -> bool:
        """Whether the model's code may keep tensors where no guard sees them, as `lru_cache` does."""


def can_capture(device: torch.device) -> bool:
    """Inside the caller's own capture, the step simply becomes a part of that graph."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True)
class _Step:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any
    cached: list[Any]  # storages that it reads, and that nothing else need keep alive


class StepGraphs:
    """One model's graphs, the least recently used first."""

    def __init__(self) -> None:
        self.steps: OrderedDict[Hashable, _Step] = OrderedDict()
        self._lock = threading.RLock()
        self._guard: Guard | None = None
        self._stream: torch.cuda.Stream | None = None  # where captures are made
        self._last_stream: torch.cuda.Stream | None = None  # where the last step ran

    def __reduce__(self) -> tuple:
        return StepGraphs, ()

    def clear(self) -> None:
        with self._lock:
            self._drop(len(self.steps))
            self._guard = None

    def _drop(self, count: int) -> None:
        """A step may still be running, on a stream that its buffers' allocator knows nothing of."""
        if count > 0 and self._last_stream is not None:
            self._last_stream.synchronize()
        for _ in range(count):
            self.steps.popitem(last=False)

    def __call__(self, host: Host, args: tuple, kwargs: dict[str, Any]) -> Any:
        model = host.model
        device = next(model.parameters()).device
        with self._lock:
            if not can_capture(device):
                self._watch(host)
                return host.run(args, kwargs)
            leaves, structure = tree_flatten((args, kwargs))
            key = structure, *map(_baked_in, leaves), host.setting()
            with torch.cuda.device(device), torch.no_grad():
                self._follow_last_step()
                step, guard = self.steps.get(key), self._guard
                if step is not None and guard is not None and not guard.places.freed:
                    self.steps.move_to_end(key)
                    given = (x for x in leaves if isinstance(x, Tensor))
                    for static, tensor in zip(step.inputs, given, strict=True):
                        static.copy_(tensor)
                    step.graph.replay()
                    # Nothing that it reads has been freed, so the replay can start before the checks.
                    if not (guard.modules_changed(model) or guard.tensors_changed()):
                        # The next step overwrites the graph's output, and guidance needs two at once.
                        return tree_map_only(Tensor, torch.clone, step.output)
                host.refuse_obstacles()
                self._watch(host)
                leaves = [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in leaves]
                return self._capture(key, host, lambda: host.run(*tree_unflatten(leaves, structure)), leaves)

    def _watch(self, host: Host) -> bool:
        """Starts afresh if the model has changed, and says whether it had."""
        if self._guard is not None and not (
            self._guard.modules_changed(host.model) or self._guard.tensors_changed()
        ):
            return False
        self.clear()
        host.refuse_obstacles()
        guard = Guard(host.model)
        # Moving the model off the GPU should free the graphs' memory then, not at the next call.
        guard.watch_tensors(on_freed=self.clear)
        self._guard = guard
        return True

    def _follow_last_step(self) -> None:
        """Steps share their buffers, so one that runs on another stream waits for the one before."""
        stream = torch.cuda.current_stream()
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def _capture(self, key: Hashable, host: Host, run: Callable[[], Any], leaves: list[Any]) -> Any:
        """Returns the result of an ordinary run, which also does all compiling, tuning and recording."""
        current = torch.cuda.current_stream()
        if self._stream is None or self._stream.device != current.device:
            self._stream = _borrow_stream(self, current.device)
        self._stream.wait_stream(current)
        graph = torch.cuda.CUDAGraph()
        with progress.task("Capturing a CUDA graph"), _ONE_CAPTURE, ExitStack() as undo:
            undo.callback(current.wait_stream, self._stream)
            undo.enter_context(torch.cuda.stream(self._stream))
            # Autocast's cached casts would be freed while the graph still points to them.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            result = self._warm_up(host, run)
            cached = _cached_storages(host.model, run) if host.may_cache_tensors() else []
            if gc.isenabled():  # collecting some other graph in the middle of a capture would break it
                undo.callback(gc.enable)
                gc.disable()
            pool = next(iter(self.steps.values())).graph.pool() if self.steps else None
            try:
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    output = run()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise KernelError(
                    f"The step could not be captured as a CUDA graph; load with cuda_graph=False. {error}"
                ) from error
        self.steps[key] = _Step(graph, [x for x in leaves if isinstance(x, Tensor)], output, cached)
        self._drop(len(self.steps) - MAX_GRAPHS)
        return tree_map_only(Tensor, torch.clone, result)

    def _warm_up(self, host: Host, run: Callable[[], Any]) -> Any:
        """Runs until a step leaves the model as it found it, and its blocks are recorded."""
        result = run()
        for count in range(1, _WARM_UPS):
            if not self._watch(host) and (host.is_settled() or count > 1):
                return result
            run()
        raise OptionError(
            "cuda_graph=True cannot work with a step that changes its modules' attributes each time: "
            "a replayed step runs no Python. Load with cuda_graph=False."
        )


def _borrow_stream(owner: StepGraphs, device: torch.device) -> torch.cuda.Stream:
    idle = _idle_streams[device]
    with _ONE_CAPTURE:
        stream = idle.pop() if idle else torch.cuda.Stream()
    weakref.finalize(owner, idle.append, stream)
    return stream


class _NotingStorages(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.read: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read.update(x.untyped_storage() for x in tree_leaves((args, kwargs)) if type(x) is Tensor)
        return func(*args, **kwargs or {})


def _cached_storages(model: nn.Module, run: Callable[[], Any]) -> list[Any]:
    """Those that a step reads and that outlive it, the model's own aside."""
    with recording.ONE_AT_A_TIME, _NotingStorages() as noted:
        run()
    own = {id(x.untyped_storage()) for x in (*model.parameters(), *model.buffers())}
    return [storage for storage in noted.read if id(storage) not in own]


def _baked_in(value: Any) -> tuple:
    """The part of an argument that a capture holds on to."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if value is None or isinstance(value, bool | int | float | str):
        return type(value), value
    raise OptionError(
        f"cuda_graph=True cannot tell when an argument of type {type(value).__name__} has changed. "
        "Pass tensors, numbers, strings, lists and dicts, or load with cuda_graph=False."
    )
