"""Runs a block from a recording of its launches, once it has seen the same call twice.

Short steps would otherwise wait for the host. A new recording is replayed once, into memory full of NaNs,
and is trusted only if that gives the bits of the real run. In any doubt, the block runs its Python.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surgery import torch_private
from surgery.cuda import recording
from surgery.engine.guard import Guard

# Recording keeps all of a block's intermediate tensors at once. With more values than this in the
# hidden states that would cost memory, and the GPU is the slower side anyway.
MAX_VALUES = 2**25
# For each block. As many calls that were seen only once are remembered besides.
MAX_RECORDINGS = 32
_CONSTANTS = (type(None), bool, int, float, str)
_clock = itertools.count()


def pays(x: Tensor) -> bool:
    return x.is_cuda and x.numel() <= MAX_VALUES


def is_observed() -> bool:
    """Whether something outside the model expects to see, or to change, each operator."""
    return (
        torch_private.in_dispatch_mode()
        or bool(torch_private.function_modes())
        or torch.is_autocast_enabled("cuda")
    )


class _Trial:
    """Whether a replay gave the real run's bits. The answer comes without waiting for the GPU."""

    def __init__(self, candidate: recording.LaunchRecording, expected: Any, found: Any) -> None:
        pairs = zip(torch_private.tree_leaves(expected), torch_private.tree_leaves(found), strict=True)
        differs = torch.stack([(_bits(a) != _bits(b)).any() for a, b in pairs if isinstance(a, Tensor)]).any()
        self.candidate, self.differs = candidate, differs.to("cpu", non_blocking=True)
        self.done = torch.cuda.current_stream(differs.device).record_event() if differs.is_cuda else None


def _bits(x: Tensor) -> Tensor:
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


@dataclass
class _Call:
    """One kind of call. Once `tried`, it has a recording, one on trial, or cannot be recorded."""

    used: int
    tried: bool = False
    trial: _Trial | None = None
    trusted: recording.LaunchRecording | None = None

    def judge(self, wait: bool) -> None:
        if (trial := self.trial) is None:
            return
        if trial.done is not None and wait:
            trial.done.synchronize()
        if trial.done is None or trial.done.query():
            self.trusted, self.trial = None if trial.differs else trial.candidate, None


class Replayer:
    """One block's recordings, for as long as `guard` sees its modules unchanged."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._calls: dict[Hashable, _Call] = {}

    def __call__(self, setting: Hashable, compute: Callable[[], Any], arguments: tuple) -> Any:
        """`compute()` reads only the block and `arguments`, and `setting` is all else that it depends on."""
        inputs: list[Tensor] = []
        try:
            shape = _shape_of(arguments, inputs)
        except TypeError:
            return compute()
        if self._guard.tensors_changed():
            self._calls = {}
            self._guard.watch_tensors()
        starts: list[Any] = [x.data_ptr() - x.storage_offset() * x.itemsize for x in inputs]
        # Also which inputs share a storage, and how each is aligned.
        key = setting, shape, *map(starts.index, starts), *[start % 16 for start in starts]
        call = self._calls.get(key)
        if call is None:
            result = compute()  # it counts as seen only once it has compiled and tuned all that it needs
            self._make_room(tried=False)
            self._calls.setdefault(key, _Call(next(_clock)))
            return result

        call.used = next(_clock)
        if call.trusted is None and not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            with recording.ONE_AT_A_TIME:
                if not call.tried:
                    return self._record(call, compute, inputs, starts)
                call.judge(wait=False)
        return compute() if call.trusted is None else call.trusted(inputs, starts)

    def _record(
        self, call: _Call, compute: Callable[[], Any], inputs: list[Tensor], starts: list[int]
    ) -> Any:
        if not self._guard.places.are_all_plain:
            call.tried = True
            return compute()
        result, candidate = recording.record(compute, inputs, self._guard.fetchers())
        if candidate is not None:
            call.trial = _Trial(candidate, result, candidate(inputs, starts, poisoned=True))
        self._make_room(tried=True)
        call.tried = True
        return result

    def _make_room(self, tried: bool) -> None:
        """Forgets the least recently used. Calls that come only once do not push recordings out."""
        alike = {key: call.used for key, call in self._calls.copy().items() if call.tried == tried}
        if len(alike) >= MAX_RECORDINGS:
            self._calls.pop(min(alike, key=alike.__getitem__), None)

    def awaits_recording(self) -> bool:
        """Whether some call has been seen once, and would be recorded the next time."""
        return not all(call.tried for call in list(self._calls.values()))

    def settle(self) -> int:
        """Waits for the recordings on trial, and returns how many are trusted."""
        calls = list(self._calls.values())
        for call in calls:
            call.judge(wait=True)
        return sum(call.trusted is not None for call in calls)


def _shape_of(value: Any, tensors: list[Tensor]) -> Any:
    """All of `value` but its tensors' addresses. A pytree would take longer than the block's launches."""
    kind = type(value)
    if kind is Tensor:
        tensors.append(value)
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.get_device()
    if kind is tuple or kind is list:
        return kind, *[_shape_of(item, tensors) for item in value]
    if kind is dict:
        return *value, *[_shape_of(item, tensors) for item in value.values()]
    if kind in _CONSTANTS:
        return kind, value
    raise TypeError(kind)
