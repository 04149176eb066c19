"""Records what a function asks of the GPU, and asks for the same again without running its Python.

Checking tensors and filling in parameters takes the host several times as long as a launch. A recording
keeps the finished parameters, with every address as an offset into a region of memory: an input, or a
tensor allocated on the way. Unlike a CUDA graph it owns no device memory, takes inputs where they are,
and calls PyTorch for whatever is not one of our kernels.

Seeing the whole sequence, it also moves work forward: a GEMM's spare warps expand later ones' weights.

The caller answers for the rest: the inputs have the recorded layout, and the weights have not moved.
"""

import bisect
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surgery import torch_private
from surgery.cuda import driver, rehearsal
from surgery.torch_private import TorchDispatchMode, tree_leaves

_ALIGNMENT = 512
_CARRIED = 2  # expansions that fit in a carrier's parameters
# For all who enter a dispatch mode. Those belong to a thread, but each saves and restores flags of the whole
# process. Two that overlap can leave those set, and `torch.compile` then compiles nothing.
ONE_AT_A_TIME = threading.RLock()
_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like}
# These hand values to Python without passing the dispatcher.
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}


class Prefetch(enum.Enum):
    """A kernel's part in prefetching a weight's expansion."""

    EXPANSION = enum.auto()  # it reads only weights, and writes the whole of one new tensor
    CARRIER = enum.auto()  # its parameters begin with room for expansions', which its spare warps run


class Place(NamedTuple):
    region: int  # region 0 lies at address 0, and so serves for addresses that do not change
    offset: int


class Replay:
    """Where one replay's regions lie. `moved`: one of them so far is not where it was the last time."""

    __slots__ = ("bases", "moved", "poisoned", "stream", "tensors")

    def __init__(self, bases: list[int], stream: int, poisoned: bool) -> None:
        self.bases, self.stream, self.poisoned = bases, stream, poisoned
        self.tensors: list[Any] = [None] * len(bases)
        self.moved = False

    def hold(self, region: int, tensor: Tensor, start: int) -> None:
        self.tensors[region] = tensor
        if self.bases[region] != start:
            self.bases[region], self.moved = start, True


Step = Callable[[Replay], Any]


class Launch:
    """A step that starts one of our kernels."""

    device: int
    prefetch: Prefetch | None
    rows: int  # a carrier's, as a measure of its length
    carried: int  # the expansions that it has taken over
    pointers: tuple[tuple[int, int, int], ...]  # the word, region and offset of each not to a weight

    def take_over(self, expansion: Self) -> None:
        """From now on this launch does the expansion's work too."""
        raise NotImplementedError

    def __call__(self, replay: Replay) -> None:
        raise NotImplementedError


class LaunchRecording:
    def __init__(self, steps: list[Step], result: Step, regions: int, device: int | None) -> None:
        self._steps, self._result, self._regions, self._device = steps, result, regions, device
        self._lock = threading.Lock()  # the steps write addresses into their parameters
        self._bases: list[int] | None = None  # those that the parameters hold

    def __call__(self, inputs: Sequence[Tensor], starts: Sequence[int], poisoned: bool = False) -> Any:
        """`starts` are the addresses of the inputs' storages. `poisoned` fills new memory with NaNs first."""
        device = self._device
        if device is not None and not driver.is_current(device):
            with driver.made_current(device):
                return self(inputs, starts, poisoned)
        with self._lock:
            bases, self._bases = self._bases or [0] * self._regions, None  # an error leaves them half written
            replay = Replay(bases, 0 if device is None else torch_private.stream_handle(device), poisoned)
            for region, tensor in enumerate(inputs):
                replay.hold(region + 1, tensor, starts[region])
            for step in self._steps:
                step(replay)
            self._bases = bases
        return self._result(replay)


class _Current(threading.local):
    recorder: "Recorder | None" = None


current = _Current()


def record(
    function: Callable[[], Any], inputs: Sequence[Tensor], weights: Sequence[Callable[[], Any]]
) -> tuple[Any, LaunchRecording | None]:
    """Runs `function`. `weights` fetch the other tensors that it may read.

    There is no recording if it used any other memory, wrote to an input or a weight, or read a tensor's
    values on the host. Kernels that are neither ours nor PyTorch's go unseen, so check before trusting.
    """
    recorder = Recorder(inputs, weights)
    try:
        current.recorder = recorder
        with ONE_AT_A_TIME, recorder, _BeforeDispatch():
            result = function()
    finally:
        current.recorder = None
    return result, recorder.finish(result)


def call_on_replay(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function`, and has a recording call it too. It returns None or one new tensor."""
    if torch.compiler.is_compiling():
        return function(*args)
    if rehearsal.current.launching:  # a library would take the addresses for real
        return None
    if current.recorder is None:
        return function(*args)
    with torch_private.outside_dispatch_modes(), torch_private.outside_function_modes():
        return current.recorder.call(function, args, {}, is_operator=False)


def abandon() -> None:
    """For work that must not be repeated."""
    if current.recorder is not None:
        current.recorder.sound = False


class _BeforeDispatch(TorchFunctionMode):
    """Notices host reads. It also takes our allocations, most of a block's operators, by a shorter way."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            abandon()
        elif func is Tensor.new_empty and type(args[0]) is Tensor and current.recorder is not None:
            with torch_private.without_python_dispatch():
                return current.recorder.allocated(func(*args, **kwargs or {}))
        return func(*args, **kwargs or {})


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


class Recorder(TorchDispatchMode):
    """Sees PyTorch's operators by itself. Our launcher reports to it."""

    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Callable[[], Any]]) -> None:
        super().__init__()
        self.sound = True
        self.steps: list[Step] = []
        self.devices: set[int] = set()
        self.inputs = [_Region(index, tensor) for index, tensor in enumerate(inputs, 1)]
        self.made: list[_Region] = []
        self._device = inputs[0].device
        fixed = [_Region(0, fetch(), fetch) for fetch in weights]
        self.regions: dict[int, _Region] = {}  # by their starts
        self._starts: list[int] = []  # in order
        for region in (*fixed, *reversed(self.inputs)):
            self._add(region)

    def _add(self, region: _Region) -> None:
        if region.start not in self.regions:
            bisect.insort(self._starts, region.start)
        self.regions[region.start] = region

    def locate(self, address: int) -> Place:
        """For the launch that is about to be added."""
        if not address:
            return Place(0, 0)
        region = self.regions[self._starts[bisect.bisect(self._starts, address) - 1]]
        if not region.start <= address < region.start + region.size:
            self.sound = False
            return Place(0, address)
        region.steps.append(len(self.steps))
        return Place(region.index, address - (region.start if region.index else 0))

    def add_launch(self, launch: Launch) -> None:
        self.devices.add(launch.device)
        self.steps.append(launch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {}, is_operator=True)

    def call(self, function: Any, args: tuple, kwargs: dict[str, Any], *, is_operator: bool) -> Any:
        current.recorder = None  # whatever it launches, it will launch again by itself
        try:
            result = function(*args, **kwargs)
        finally:
            current.recorder = self
        if self.sound:
            self._note(function, args, kwargs, result, is_operator)
        return result

    def _note(
        self, function: Any, args: tuple, kwargs: dict[str, Any], result: Any, is_operator: bool
    ) -> None:
        outputs = [result] if type(result) is Tensor else [x for x in tree_leaves(result) if x is not None]
        written = torch_private.written_arguments(function, args, kwargs) if is_operator else []
        stays = all(_is_plain(tensor) and tensor.device == self._device for tensor in (*outputs, *written))
        if not stays or (is_operator and _size_depends_on_values(function, args)):
            self.sound = False
        elif written or not outputs:
            self.sound &= all(self._region_of(tensor) in self.made for tensor in written)
            self.steps.append(self._call_again(function, args, kwargs))
        elif is_operator and all(self._region_of(output) for output in outputs):
            pass  # views, which are made anew where a step needs one
        elif not isinstance(result, Tensor) or self._region_of(result) or result.storage_offset():
            self.sound = False
        elif is_operator and function.overloadpacket in _ALLOCATIONS:
            self.allocated(result)
        else:
            self._add_made(result, _produce, self._call_again(function, args, kwargs))

    def allocated(self, tensor: Tensor) -> Tensor:
        self.sound &= _is_plain(tensor) and tensor.device == self._device
        if self.sound:
            self._add_made(tensor, _allocate, self._device).scratch = True
        return tensor

    def _add_made(self, tensor: Tensor, make: Callable[..., None], source: Any) -> _Region:
        """A new region, and the step that makes it."""
        region = _Region(len(self.inputs) + len(self.made) + 1, tensor, steps=[len(self.steps)])
        self.steps.append(
            functools.partial(make, source, (tensor.shape, tensor.stride(), tensor.dtype), region.index)
        )
        self.made.append(region)
        self._add(region)
        return region

    def _region_of(self, tensor: Tensor) -> _Region | None:
        return self.regions.get(tensor.untyped_storage().data_ptr())

    def _call_again(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Step:
        positional = [self._maker(value) for value in args]
        if not kwargs:
            return lambda replay: function(*[make(replay) for make in positional])
        named = [(name, self._maker(value)) for name, value in kwargs.items()]
        return lambda replay: function(
            *[make(replay) for make in positional], **{name: make(replay) for name, make in named}
        )

    def _maker(self, value: Any) -> Step:
        """A function that rebuilds `value` around a replay's tensors."""
        if not (isinstance(value, Tensor) or any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))):
            return lambda replay: value
        if isinstance(value, tuple | list):
            parts, build = [self._maker(item) for item in value], getattr(type(value), "_make", type(value))
            return lambda replay: build([part(replay) for part in parts])
        region = self._region_of(value) if _is_plain(value) else None
        if region is None:
            self.sound = False
            return lambda replay: None
        region.scratch = False
        region.steps.append(len(self.steps))
        index, fetch, dtype = region.index, region.fetch, value.dtype
        whole = (lambda replay: replay.tensors[index]) if fetch is None else (lambda replay: fetch())
        view = value.shape, value.stride(), value.storage_offset()
        if dtype != region.tensor.dtype:
            return lambda replay: _retyped(whole(replay), dtype, *view)
        if view == (region.tensor.shape, region.tensor.stride(), region.tensor.storage_offset()):
            return whole
        return lambda replay: whole(replay).as_strided(*view)

    def finish(self, result: Any) -> LaunchRecording | None:
        rebuild = self._maker(result)
        # An address in two storages, as DLPack can make them, could be meant for either.
        overlap = any(a + self.regions[a].size > b for a, b in itertools.pairwise(self._starts))
        if not self.sound or overlap or len(self.devices) > 1:
            return None
        scratch = [region for region in self.made if region.scratch]
        unneeded = {region.steps[0] for region in scratch}  # their allocations
        unneeded |= self._prefetch_expansions(scratch)
        steps: list[Step] = []
        if scratch:
            steps.append(functools.partial(_allocate_scratch, *_arrange(scratch), scratch[0].tensor.device))
        for number, step in enumerate(self.steps):
            if number not in unneeded:
                steps.append(step)
            if done := [r.index for r in self.made if not r.scratch and r.steps[-1] == number]:
                steps.append(functools.partial(_release, done))
        regions = 1 + len(self.inputs) + len(self.made)
        return LaunchRecording(steps, rebuild, regions, min(self.devices, default=None))

    def _prefetch_expansions(self, scratch: list[_Region]) -> set[int]:
        """Hands each expansion to the last carrier before it, if that has room. Returns the steps saved.

        A carrier of few rows, such as a prompt's, hides nothing. So a long one before it goes first.
        """
        regions, saved = {region.index: region for region in scratch}, set()
        carrier: tuple[int, Launch] | None = None
        for number, step in enumerate(self.steps):
            if not isinstance(step, Launch):
                continue
            if step.prefetch is Prefetch.CARRIER:
                if carrier is None or 4 * step.rows > carrier[1].rows:
                    carrier = number, step
            elif step.prefetch is Prefetch.EXPANSION and carrier is not None and len(step.pointers) == 1:
                result = regions.get(step.pointers[0][1])
                if result is not None and result.steps[1] == number:
                    result.steps[0] = min(carrier[0], result.steps[0])  # it is in use from then on
                    carrier[1].take_over(step)
                    saved.add(number)
                    carrier = None if carrier[1].carried == _CARRIED else carrier
        return saved


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.numel() > 0 and not value.is_meta


def _size_depends_on_values(operator: Any, args: tuple) -> bool:
    """As for `nonzero`. Such a size is a value read on the host."""
    if operator is torch.ops.aten.index.Tensor:  # which has the tag whatever its indices are
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return _has_dynamic_shape(operator)


@functools.cache
def _has_dynamic_shape(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in operator.tags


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


def _allocate_scratch(offsets: list[tuple[int, int]], size: int, device: Any, replay: Replay) -> None:
    scratch = torch.empty(size, dtype=torch.uint8, device=device)
    if replay.poisoned:
        scratch.fill_(0xFF)
    start, (largest, _) = scratch.data_ptr(), offsets[0]  # which lies at the start
    replay.tensors[largest] = scratch
    if replay.bases[largest] != start:
        replay.moved = True
        for region, offset in offsets:
            replay.bases[region] = start + offset


def _allocate(device: Any, layout: Any, region: int, replay: Replay) -> None:
    shape, strides, dtype = layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if replay.poisoned:
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0xFF)
    replay.hold(region, tensor, tensor.data_ptr())


def _produce(call: Step, layout: Any, region: int, replay: Replay) -> None:
    result = call(replay)
    if (result.shape, result.stride(), result.dtype) != layout or result.storage_offset():
        # Another attention back end, say, has laid it out otherwise.
        result = result.new_empty_strided(*layout[:2], dtype=layout[2]).copy_(result)
    replay.hold(region, result, result.data_ptr())


def _release(regions: list[int], replay: Replay) -> None:
    for region in regions:
        replay.tensors[region] = None
