"""Launches a compiled kernel on torch's current stream, in a few microseconds of host time."""

import ctypes
import functools
import re
import struct
import threading
from typing import Any

import torch
from torch import Tensor

from surgery.errors import KernelError
from surgery.ops import tape
from surgery.ops.jit import Kernel, architecture

ROWS = "P2q"  # the layout of `Rows` in common.cuh
NO_ROWS = (0, 0, 0)
MAX_BATCH = 65535  # samples are the grid's second dimension
_MAX_CONFIGS = 256


def is_half(dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        raise KernelError(f"The CUDA kernels take bfloat16 or float16, not {dtype}")
    return dtype == torch.float16


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its rows cannot be read 16 bytes at a time."""
    *outer, inner = tensor.stride()
    low_bits = tensor.data_ptr()
    size = tensor.element_size()
    for stride in outer:
        low_bits |= stride * size
    return tensor if inner == 1 and not low_bits & 15 else tensor.clone(memory_format=torch.contiguous_format)


def rows(tensor: Tensor) -> tuple[int, int, int]:
    """The fields of `Rows` for an aligned `[B, S, K]`."""
    batch, token, _ = tensor.stride()
    return tensor.data_ptr(), batch, token


def require(like: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """A kernel sees only addresses, so a wrong tensor has to be caught here."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.get_device() != like.get_device():
        raise KernelError(
            f"{name} should be {dtype} {list(shape)} on {like.device}, "
            f"but is {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def checked(result: tuple[Any, ...], action: object) -> Any:
    """The value of a driver call."""
    if result[0]:
        raise KernelError(f"CUDA failed on {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _fields(layout: str) -> list[tuple[str, int]]:
    """The code and the offset of each field. Our layouts spell out their padding."""
    fields, at = [], 0
    for digits, code in re.findall(r"(\d*)(\D)", layout):
        for item in [digits + code] if code in "sx" else [code] * int(digits or 1):
            fields.append((code, at))
            at += struct.calcsize(item)
    return [(code, at) for code, at in fields if code != "x"]


class _Parameters:
    """A parameter struct, and the list of one pointer that the driver reads it through."""

    def __init__(self, size: int) -> None:
        self.buffer = ctypes.create_string_buffer(size)
        self.pointer = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.pointer)


class Function:
    """A kernel loaded on one device."""

    def __init__(self, kernel: Kernel, device: int) -> None:
        from cuda.bindings import driver

        self.driver, self.kernel, self.device = driver, kernel, device
        arch = architecture(device)
        cubin = kernel.cubin(arch)
        self.overlaps = arch.endswith("a")
        self.params = struct.Struct(kernel.layout)
        self.local = threading.local()
        self.configs: dict[tuple[int, int, int], Any] = {}
        gpu = checked(driver.cuDeviceGet(device), kernel)
        self.context = checked(driver.cuDevicePrimaryCtxRetain(gpu), kernel)
        self.context_id = int(self.context)
        checked(driver.cuCtxPushCurrent(self.context), kernel)
        try:
            module = checked(driver.cuModuleLoadData(cubin), kernel)
            self.handle = checked(driver.cuModuleGetFunction(module, kernel.entry.encode()), kernel)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.handle, limit, kernel.shared_bytes), kernel)
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            per_sm = checked(occupancy(self.handle, kernel.threads, kernel.shared_bytes), kernel)
        finally:
            driver.cuCtxPopCurrent()
        # The grid of a persistent kernel.
        self.resident_blocks: int = per_sm * torch.cuda.get_device_properties(device).multi_processor_count

    def __call__(self, blocks: int, batch: int, *fields: float | bytes) -> None:
        """Launches a `blocks` x `batch` grid with `fields` as its parameter struct."""
        if not blocks or not batch:
            return
        try:
            parameters = self.local.parameters
        except AttributeError:
            parameters = self.local.parameters = _Parameters(self.params.size)
        self.params.pack_into(parameters.buffer, 0, *fields)
        self._start(blocks, batch, parameters)
        if (recorder := tape.current.recorder) is not None:
            recorder.steps.append(_Repeat(self, recorder, blocks, batch, fields))

    def _start(self, blocks: int, batch: int, parameters: _Parameters) -> None:
        driver = self.driver
        key = (blocks, batch, torch._C._cuda_getCurrentRawStream(self.device))
        config = self.configs.get(key) or self._configure(key)
        # The tensors' device need not be the current one, and a new thread has no context at all.
        foreign = int(driver.cuCtxGetCurrent()[1]) != self.context_id
        if foreign:
            driver.cuCtxPushCurrent(self.context)
        result = driver.cuLaunchKernelEx(config, self.handle, parameters.address, 0)
        if foreign:
            driver.cuCtxPopCurrent()
        if result[0]:
            checked(result, self.kernel)

    def _configure(self, key: tuple[int, int, int]) -> Any:
        driver = self.driver
        blocks, batch, stream = key
        if batch > MAX_BATCH:
            raise KernelError(f"A batch of {batch} is over the kernels' limit of {MAX_BATCH}")
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, batch, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.kernel.threads, 1, 1
        config.sharedMemBytes = self.kernel.shared_bytes
        config.hStream = driver.CUstream(stream)
        if self.overlaps:  # see await_predecessor in common.cuh
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        if len(self.configs) >= _MAX_CONFIGS:
            self.configs = {}
        self.configs[key] = config
        return config


class _Repeat(tape.Launch):
    """The same launch, with its addresses moved to wherever the tape's regions lie."""

    def __init__(
        self, function: Function, recorder: tape.Recorder, blocks: int, batch: int, fields: tuple[Any, ...]
    ) -> None:
        parameters = _Parameters(function.params.size)
        function.params.pack_into(parameters.buffer, 0, *fields)
        self.function, self.blocks, self.batch, self.parameters = function, blocks, batch, parameters
        self.role = function.kernel.role
        self.raw = memoryview(parameters.buffer).cast("B")
        self.words, self.pointers, self.maps = self.raw.cast("Q"), [], []
        for (code, at), value in zip(_fields(function.kernel.layout), fields, strict=True):
            if code == "P" and (place := recorder.locate(value))[0]:
                self.pointers.append((at // 8, *place))
            elif code == "s" and (place := recorder.locate(value.address))[0]:
                self.maps.append((slice(at, at + len(value)), value.moved, *place))

    def seat(self, guest: "_Repeat") -> None:
        self.raw[: len(guest.raw)] = guest.raw
        self.pointers += guest.pointers

    def __call__(self, bases: tape.Bases, _: tape.Held) -> None:
        for word, region, offset in self.pointers:
            self.words[word] = bases[region] + offset
        for span, moved, region, offset in self.maps:
            self.raw[span] = moved(bases[region] + offset)
        self.function._start(self.blocks, self.batch, self.parameters)


@functools.cache
def load(kernel: Kernel, device: int) -> Function:
    """Kernels are told apart by identity, so each op caches the function that makes its own."""
    return Function(kernel, device)
