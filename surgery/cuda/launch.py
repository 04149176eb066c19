"""Launches a compiled kernel, from NVRTC or from Triton, on torch's current stream."""

import contextlib
import copy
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
            recorder.add_launch(MovableLaunch(launched, recorder.locate))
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
    """A launch that can be repeated elsewhere in memory. `locate` says which region an address lies in."""

    def __init__(self, launched: Launched, locate: Callable[[int], recording.Place]) -> None:
        self.function, self.grid, self.rows, fields = launched
        binary, self.device = self.function.binary, self.function.device
        self.prefetch, self.carried, self.arguments = binary.prefetch, 0, _Arguments(binary)
        self.arguments.values.__init__(**fields)
        self.pointers, self.maps = [], []
        for name, at, kind in _fields(binary.parameters):
            if kind is POINTER and (place := locate(self.arguments.words[at // 8])).region:
                self.pointers.append((at // 8, *place))
            elif kind is tensor_map.TensorMap and (place := locate(fields[name].address)).region:
                self.maps.append(
                    (slice(at, at + ctypes.sizeof(kind)), tensor_map.mover(fields[name].view), *place)
                )
        self.stream, self.config = -1, None

    def relocated(self, bases: Sequence[int], locate: Callable[[int], recording.Place]) -> "MovableLaunch":
        """A copy of what has just started at `bases`, with other regions."""

        def anew(addresses: list[Any]) -> list[Any]:
            places = [(what, locate(bases[region] + offset)) for *what, region, offset in addresses]
            return [(*what, *place) for what, place in places if place.region]

        twin = copy.copy(self)
        twin.pointers, twin.maps = anew(self.pointers), anew(self.maps)
        twin.arguments = _Arguments(self.function.binary)
        twin.arguments.bytes[:] = self.arguments.bytes
        return twin

    def take_over(self, expansion: "MovableLaunch") -> None:
        words = expansion.arguments.words
        first, self.carried = self.carried * len(words), self.carried + 1
        self.arguments.words[first : first + len(words)] = words
        self.pointers += [(first + word, region, offset) for word, region, offset in expansion.pointers]

    def start(self, bases: Sequence[int] | None, stream: int) -> None:
        """Without `bases`, the regions are where they were the last time."""
        if bases is not None:
            words = self.arguments.words
            for word, region, offset in self.pointers:
                words[word] = bases[region] + offset
            for span, map_at, region, offset in self.maps:
                self.arguments.bytes[span] = map_at(bases[region] + offset)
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
