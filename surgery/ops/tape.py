"""Records what a function asks of the GPU, and asks for the same again without running its Python.

Choosing a kernel and checking its tensors takes the host several times as long as launching it. A
tape keeps the finished parameters, with every address as an offset into a region of memory: an input,
or a tensor allocated on the way. Unlike a CUDA graph it owns no device memory, takes inputs where they
are, and calls PyTorch for whatever is not one of our kernels.

Seeing the whole sequence, it can also move work forward: a kernel with spare warps takes over a later
launch that reads only weights.

The caller answers for the rest: the inputs have the recorded layout, and the weights have not moved.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# Both are indexed by region. Region 0 lies at address 0, and so serves for addresses that do not change.
Bases = list[int]
Held = list[Any]
Step = Callable[[Bases, Held], None]
Place = tuple[int, int]  # a region, and an offset in it

_ALIGNMENT = 512
_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like}


class _Current(threading.local):
    recorder: "Recorder | None" = None


current = _Current()


def live(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function`, and has a tape call it too. It returns None or one new tensor."""
    if torch.compiler.is_compiling() or current.recorder is None:
        return function(*args)
    with _disable_current_modes():
        return current.recorder.call(function, args, {})


def abandon() -> None:
    """For work that must not be repeated."""
    if current.recorder is not None:
        current.recorder.sound = False


@dataclass(eq=False)
class _Region:
    index: int
    tensor: Tensor  # kept until the recording ends, so that no address is used twice
    fetch: Callable[[], Tensor] | None = None  # for a weight
    scratch: bool = False  # so far only our kernels have used it, so it needs no tensor of its own
    steps: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        storage = self.tensor.untyped_storage()
        self.start, self.size = storage.data_ptr(), storage.nbytes()


class Launch:
    """A step that starts one of our CUDA kernels."""

    role: str | None  # as in `jit.Kernel`
    pointers: list[tuple[int, int, int]]  # the word, region and offset of each that is not to a weight

    def seat(self, guest: Self) -> None:
        """From now on this launch does the guest's work too."""
        raise NotImplementedError

    def __call__(self, bases: Bases, held: Held) -> None:
        raise NotImplementedError


class Tape:
    def __init__(self, steps: list[Step], result: Callable[[Held], Any], regions: int) -> None:
        self.steps, self.result, self.regions = steps, result, regions
        self.lock = threading.Lock()  # the steps write addresses into their parameters

    def __call__(self, inputs: Sequence[Tensor], starts: Sequence[int]) -> Any:
        """`starts` are the addresses of the inputs' storages."""
        rest = self.regions - len(inputs)
        bases, held = [0, *starts] + [0] * rest, [None, *inputs] + [None] * rest
        with self.lock:
            for step in self.steps:
                step(bases, held)
        return self.result(held)


def record(
    function: Callable[[], Any], inputs: Sequence[Tensor], weights: Sequence[Callable[[], Any]]
) -> tuple[Any, Tape | None]:
    """Runs `function`. There is no tape if it used other memory, or read a tensor's values on the host."""
    recorder = current.recorder = Recorder(inputs, weights)
    try:
        with recorder:
            result = function()
    finally:
        current.recorder = None
    return result, recorder.finish(result)


class Recorder(TorchDispatchMode):
    """Sees PyTorch's operators by itself. Our launchers report to it."""

    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Callable[[], Any]]) -> None:
        super().__init__()
        self.sound = True
        self.steps: list[Step] = []
        self.inputs = [_Region(index, tensor) for index, tensor in enumerate(inputs, 1)]
        self.made: list[_Region] = []
        fixed = [_Region(0, fetch(), fetch) for fetch in weights]
        self.regions = {region.start: region for region in (*fixed, *reversed(self.inputs))}

    def locate(self, address: int) -> Place:
        """For a launch that is about to be appended to `steps`."""
        found = [r for r in self.regions.values() if address and r.start <= address < r.start + r.size]
        if len(found) != 1:
            self.sound &= not address
            return 0, address
        (region,) = found
        region.steps.append(len(self.steps))
        return region.index, address - (region.start if region.index else 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        current.recorder = None  # whatever it launches, it will launch again by itself
        try:
            result = function(*args, **kwargs)
        finally:
            current.recorder = self
        if self.sound:
            self._note(function, args, kwargs, result)
        return result

    def _note(self, function: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        operator = isinstance(function, torch._ops.OpOverload)
        if not all(map(_is_plain, outputs)):
            self.sound = False
        elif not outputs or (operator and function._schema.is_mutable):
            self.steps.append(functools.partial(_call, *self._bind(function, args, kwargs)))
        elif operator and all(self._region_of(output) for output in outputs):
            pass  # views, which are made anew where a step needs one
        elif not isinstance(result, Tensor) or self._region_of(result) or result.storage_offset():
            self.sound = False
        else:
            region = _Region(len(self.inputs) + len(self.made) + 1, result, steps=[len(self.steps)])
            layout = result.shape, result.stride(), result.dtype
            if operator and function.overloadpacket in _ALLOCATIONS:
                region.scratch = True
                self.steps.append(functools.partial(_allocate, *layout, result.device, region.index))
            else:
                call = self._bind(function, args, kwargs)
                self.steps.append(functools.partial(_produce, *call, layout, region.index))
            self.made.append(region)
            self.regions[region.start] = region

    def _region_of(self, tensor: Tensor) -> _Region | None:
        return self.regions.get(tensor.untyped_storage().data_ptr())

    def _bind(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        return function, self._maker(args), {name: self._maker(value) for name, value in kwargs.items()}

    def _maker(self, value: Any) -> Callable[[Held], Any]:
        """A function that rebuilds `value` around a replay's tensors."""
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            return lambda held: value
        if isinstance(value, tuple | list):
            parts, build = [self._maker(item) for item in value], getattr(type(value), "_make", type(value))
            return lambda held: build([part(held) for part in parts])
        region = self._region_of(value) if _is_plain(value) else None
        if region is None:
            self.sound = False
            return lambda held: None
        region.scratch = False
        region.steps.append(len(self.steps))
        index, fetch, dtype = region.index, region.fetch, value.dtype
        whole = (lambda held: held[index]) if fetch is None else (lambda held: fetch())
        view = value.shape, value.stride(), value.storage_offset()
        if dtype != region.tensor.dtype:
            return lambda held: _retyped(whole(held), dtype, *view)
        if view == (region.tensor.shape, region.tensor.stride(), region.tensor.storage_offset()):
            return whole
        return lambda held: whole(held).as_strided(*view)

    def finish(self, result: Any) -> Tape | None:
        rebuild = self._maker(result)
        if not self.sound:
            return None
        scratch = [region for region in self.made if region.scratch]
        unneeded = {region.steps[0] for region in scratch}  # their allocations
        unneeded |= self._seat_guests(scratch)
        steps: list[Step] = []
        if scratch:
            offsets, size = _arrange(scratch)
            steps.append(functools.partial(_allocate_scratch, size, scratch[0].tensor.device, offsets))
        for number, step in enumerate(self.steps):
            if number not in unneeded:
                steps.append(step)
            if done := [r.index for r in self.made if not r.scratch and r.steps[-1] == number]:
                steps.append(functools.partial(_release, done))
        return Tape(steps, rebuild, len(self.inputs) + len(self.made))

    def _seat_guests(self, scratch: list[_Region]) -> set[int]:
        """Hands each guest to the last host before it, if that is free. Returns the steps that this saves."""
        regions, seated = {region.index: region for region in scratch}, set()
        host: tuple[int, Launch] | None = None
        for number, step in enumerate(self.steps):
            if not isinstance(step, Launch):
                continue
            if step.role == "host":
                host = number, step
            elif step.role == "guest" and host is not None and len(step.pointers) == 1:
                result = regions.get(step.pointers[0][1])
                if result is not None and result.steps[1] == number:
                    result.steps[0] = min(host[0], result.steps[0])  # it is in use from then on
                    host[1].seat(step)
                    seated.add(number)
                    host = None
        return seated


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.numel() > 0 and not value.is_meta


def _arrange(regions: list[_Region]) -> tuple[list[tuple[int, int]], int]:
    """Offsets in one allocation, and its size. Regions that are in use at the same time do not overlap."""
    placed: list[tuple[int, int, _Region]] = []
    for region in sorted(regions, key=lambda region: -region.size):
        offset = 0
        for start, end, other in sorted(placed, key=lambda entry: entry[0]):
            together = other.steps[0] <= region.steps[-1] and region.steps[0] <= other.steps[-1]
            if together and start < offset + region.size:
                offset = max(offset, end)
        placed.append((offset, -(-(offset + region.size) // _ALIGNMENT) * _ALIGNMENT, region))
    return [(region.index, start) for start, _, region in placed], max(end for _, end, _ in placed)


def _retyped(tensor: Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, shape, strides)


def _allocate_scratch(size: int, device: torch.device, offsets: Any, bases: Bases, held: Held) -> None:
    held[0] = torch.empty(size, dtype=torch.uint8, device=device)
    start = held[0].data_ptr()
    for index, offset in offsets:
        bases[index] = start + offset


def _allocate(
    shape: Any, strides: Any, dtype: Any, device: Any, index: int, bases: Bases, held: Held
) -> None:
    held[index] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    bases[index] = held[index].data_ptr()


def _release(indices: list[int], bases: Bases, held: Held) -> None:
    for index in indices:
        held[index] = None


def _call(function: Any, args: Any, kwargs: Any, bases: Bases, held: Held) -> Any:
    return function(*args(held), **{name: value(held) for name, value in kwargs.items()})


def _produce(
    function: Any, args: Any, kwargs: Any, layout: Any, index: int, bases: Bases, held: Held
) -> None:
    result = _call(function, args, kwargs, bases, held)
    if (result.shape, result.stride(), result.dtype) != layout or result.storage_offset():
        # Another attention back end, say, has laid it out otherwise.
        result = result.new_empty_strided(*layout[:2], dtype=layout[2]).copy_(result)
    held[index], bases[index] = result, result.data_ptr()
