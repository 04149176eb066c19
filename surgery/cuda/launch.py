"""Launches a compiled kernel, from NVRTC or from Triton, on torch's current stream."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from surgery import torch_private
from surgery.cuda import driver, recording, tensor_map
from surgery.cuda.driver import checked
from surgery.cuda.parameters import POINTER, walk
from surgery.errors import KernelError

Grid = tuple[int, int, int]
Locate = Callable[[int], recording.Place]  # says which region an address lies in
_MAP_BYTES = ctypes.sizeof(tensor_map.TensorMap)
_MAX_OUTER_BLOCKS = 65535  # in the grid's second and third dimension


class Binary(NamedTuple):
    """A kernel compiled for one architecture, and how to call it."""

    name: str
    cubin: bytes
    threads: int
    shared_bytes: int  # dynamic
    parameters: Any  # a `structure` that holds them all
    offsets: tuple[int, ...]  # where in that each parameter of the entry point starts
    overlaps: bool  # it may start while its predecessor drains: see `await_predecessor` in common.cuh
    prefetch: recording.Prefetch | None = None


class _Arguments:
    """The values of a kernel's parameters, and the list of pointers that the driver reads them through."""

    def __init__(self, binary: Binary) -> None:
        self.values = binary.parameters()
        self.bytes = memoryview(self.values).cast("B")
        self.words = self.bytes.cast("Q")
        start = ctypes.addressof(self.values)
        self._pointers = (POINTER * len(binary.offsets))(*(start + offset for offset in binary.offsets))
        self.address = ctypes.addressof(self._pointers)


class Launched(NamedTuple):
    function: "Function"
    grid: Grid
    rows: int
    fields: dict[str, Any]


class Function:
    """A kernel loaded on one device, for the life of the process."""

    def __init__(self, binary: Binary, device: int) -> None:
        self.binary, self.device = binary, device
        self._zeros = bytes(ctypes.sizeof(binary.parameters))
        self._local = threading.local()  # the driver reads the arguments without the GIL
        api, name = driver.api(), binary.name
        with driver.made_current(device):
            module = checked(api.cuModuleLoadData(binary.cubin), name)
            self.handle = checked(api.cuModuleGetFunction(module, name.encode()), name)
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(api.cuFuncSetAttribute(self.handle, limit, binary.shared_bytes), name)
            occupancy = api.cuOccupancyMaxActiveBlocksPerMultiprocessor
            per_processor = checked(occupancy(self.handle, binary.threads, binary.shared_bytes), name)
        self.resident_blocks: int = per_processor * driver.processors(device)  # a persistent kernel's grid
        self.launch_kernel = api.cuLaunchKernelEx

    def __call__(self, grid: Grid, rows: int = 0, /, **fields: Any) -> Launched | None:
        """`fields` name the members of the kernel's parameters. A carrier also gives its `rows`."""
        if 0 in grid:
            return None
        try:
            arguments = self._local.arguments
        except AttributeError:
            arguments = self._local.arguments = _Arguments(self.binary)
        arguments.bytes[:] = self._zeros
        arguments.values.__init__(**fields)
        config = _config(self, grid, torch_private.stream_handle(self.device))
        with contextlib.nullcontext() if driver.is_current(self.device) else driver.made_current(self.device):
            checked(self.launch_kernel(config, self.handle, arguments.address, 0), self.binary.name)
        launched = Launched(self, grid, rows, fields)
        if (recorder := recording.current.recorder) is not None:
            recorder.add_launch(MovableLaunch.of(launched, recorder.locate))
        return launched


class Understudy(Function):
    """Takes a kernel's place in a rehearsal. It is not loaded, and launches nothing."""

    def __init__(self) -> None:
        self.resident_blocks = 2

    def __call__(self, grid: Grid, rows: int = 0, /, **fields: Any) -> None:
        pass


@functools.lru_cache(maxsize=4096)
def _config(function: Function, grid: Grid, stream: int) -> Any:
    if (outer := max(grid[1:])) > _MAX_OUTER_BLOCKS:
        raise KernelError(f"A batch of {outer} is over the kernels' limit of {_MAX_OUTER_BLOCKS}")
    api, binary = driver.api(), function.binary
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
    config.sharedMemBytes = binary.shared_bytes
    config.hStream = api.CUstream(stream)
    if binary.overlaps:
        attribute = api.CUlaunchAttribute()
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class MovableLaunch(recording.Launch):
    """A launch that can be repeated elsewhere in memory."""

    def __init__(self, function: Function, grid: Grid, rows: int) -> None:
        self.function, self.grid, self.rows, self.device = function, grid, rows, function.device
        self.prefetch, self.carried, self.arguments = function.binary.prefetch, 0, _Arguments(function.binary)
        self.pointers = ()
        self.maps: tuple[Any, ...] = ()  # the byte, mover, region and offset of each tensor map
        self.stream, self.config = -1, None

    @classmethod
    def of(cls, launched: Launched, locate: Locate) -> "MovableLaunch":
        function, grid, rows, fields = launched
        launch, pointers, maps = cls(function, grid, rows), [], []
        launch.arguments.values.__init__(**fields)
        for name, at, kind in _fields(function.binary.parameters):
            if kind is POINTER:
                pointers.append((at // 8, *locate(launch.arguments.words[at // 8])))
            elif kind is tensor_map.TensorMap:
                maps.append((at, tensor_map.mover(fields[name].view), *locate(fields[name].address)))
        launch.pointers, launch.maps = _moving(*pointers), _moving(*maps)
        return launch

    def relocated(self, bases: Sequence[int], locate: Locate) -> "MovableLaunch":
        """A copy of what has just started at `bases`, with other regions."""
        twin = MovableLaunch(self.function, self.grid, self.rows)
        twin.arguments.bytes[:] = self.arguments.bytes
        twin.pointers = _moving(*[(word, *locate(bases[i] + offset)) for word, i, offset in self.pointers])
        twin.maps = _moving(
            *[(at, map_at, *locate(bases[i] + offset)) for at, map_at, i, offset in self.maps]
        )
        return twin

    def take_over(self, expansion: "MovableLaunch") -> None:
        words = expansion.arguments.words
        first, self.carried = self.carried * len(words), self.carried + 1
        self.arguments.words[first : first + len(words)] = words
        taken = [(first + word, region, offset) for word, region, offset in expansion.pointers]
        self.pointers = _moving(*self.pointers, *taken)

    def start(self, bases: Sequence[int] | None, stream: int) -> None:
        """Without `bases`, the regions are where they were the last time."""
        if bases is not None:
            words = self.arguments.words
            for word, region, offset in self.pointers:
                words[word] = bases[region] + offset
            for at, map_at, region, offset in self.maps:
                self.arguments.bytes[at : at + _MAP_BYTES] = map_at(bases[region] + offset)
        if stream != self.stream:
            self.stream, self.config = stream, _config(self.function, self.grid, stream)
        result = self.function.launch_kernel(self.config, self.function.handle, self.arguments.address, 0)
        if result[0]:
            checked(result, self.function.binary.name)

    def __call__(self, replay: recording.Replay) -> None:
        self.start(replay.bases if replay.moved else None, replay.stream)


@functools.cache
def _fields(parameters: Any) -> list[tuple[str, int, Any]]:
    return list(walk(parameters))


def _moving(*addresses: Any) -> tuple[Any, ...]:
    """Those whose region, the last item but one, may move."""
    return _shared(tuple([address for address in addresses if address[-2]]))


@functools.lru_cache(maxsize=4096)
def _shared(value: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal blocks then keep one copy, and bring on fewer full garbage collections."""
    return value
