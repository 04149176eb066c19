"""Launches a compiled Triton kernel through the CUDA driver.

Triton's own launcher rebuilds every argument on each call, and needs a C compiler. Here sizes and
strides are packed once, and a call fills in only addresses.
"""

import contextlib
import ctypes
import re
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from triton.compiler import CompiledKernel

from surgery.errors import KernelError
from surgery.ops import tape, tensor_map
from surgery.ops.launch import checked

_MAP_BYTES = 128
_CODES = {"i32": "i", "i64": "q", "fp32": "f"}
_SCRATCH = "QQ"  # Triton appends two pointers, null for kernels that ask for no scratch memory


class Matrix(NamedTuple):
    """The extent of a tensor descriptor, in elements. Its type and its box come from the kernel."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


def parameters(kernel: CompiledKernel) -> dict[str, str]:
    """Each run-time argument as `struct` codes, checked against the entry point that Triton wrote."""
    codes = {}
    for name, kind in kernel.src.signature.items():
        if kind.startswith("tensordesc"):
            rank = kind.count(",") + 1
            codes[name] = "s" + "i" * rank + "q" * rank  # the tensor map, shape and strides
        elif kind != "constexpr":
            codes[name] = "Q" if kind.startswith("*") else _CODES[kind]
    ours = [
        _MAP_BYTES if code == "s" else struct.calcsize(code) for code in "".join(codes.values()) + _SCRATCH
    ]
    declared = re.findall(rf"\.param ([^,\n]*){kernel.name}_param_\d+(\[128\])?,?\n", kernel.asm["ptx"])
    theirs = [_MAP_BYTES if array else 8 if "64" in kind else 4 for kind, array in declared]
    meta = kernel.metadata
    padded = any(box["fp4_padded"] for box in meta.tensordesc_meta or ())
    if ours != theirs or padded or meta.global_scratch_size or meta.profile_scratch_size:
        raise KernelError(f"Triton {meta.triton_version} gave {kernel.name} parameters that we cannot pass")
    return codes


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(context), "entering a context")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class Function:
    """A kernel loaded on one device, for the life of the process."""

    def __init__(self, kernel: CompiledKernel, device: int) -> None:
        self.name, self.meta, self.device = kernel.name, kernel.metadata, device
        self.codes = parameters(kernel)
        gpu = checked(driver.cuDeviceGet(device), self.name)
        self.context = checked(driver.cuDevicePrimaryCtxRetain(gpu), self.name)
        with _current(self.context):
            module = checked(driver.cuModuleLoadData(kernel.asm["cubin"]), self.name)
            self.handle = checked(driver.cuModuleGetFunction(module, self.name.encode()), self.name)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.handle, limit, self.meta.shared), self.name)
            if self.meta.shared > 48 * 1024:
                preference = driver.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED
                checked(driver.cuFuncSetCacheConfig(self.handle, preference), self.name)


class _TensorMap:
    """One descriptor among a launch's parameters."""

    def __init__(self, index: int, at: int, matrix: Matrix, box: Mapping[str, Any]) -> None:
        self.index, self.at, self.matrix, self.box = index, at, matrix, box
        self.view = driver.CUtensorMap(_ptr=at)
        self.address = 0
        span = box["elem_size"] * (1 + sum((size - 1) * step for size, step in zip(*matrix, strict=True)))
        self.movable = span >= tensor_map.SMALL_BYTES

    def point_at(self, address: int) -> None:
        if self.address and self.movable:
            checked(driver.cuTensorMapReplaceAddress(self.view, address), "moving a tensor map")
        else:
            box = self.box
            encoded = tensor_map.encode(
                address, *self.matrix, tuple(box["block_size"]), box["elem_size"], box["swizzle"]
            )
            ctypes.memmove(self.at, encoded, _MAP_BYTES)
        self.address = address


class Launch:
    """A grid, with the `values` of the scalars and the `Matrix` of each descriptor, by name.

    Call it with the address (0 for none) of every pointer and descriptor, in the kernel's order.
    """

    def __init__(self, function: Function, grid: tuple[int, int, int], values: Mapping[str, Any]) -> None:
        self.function, self.context_id = function, int(function.context)
        self.lock = threading.Lock()  # the driver reads the parameters without the GIL

        # The addresses come first, so that one write fills them. Every other parameter has 128 bytes.
        addressed = [name for name, codes in function.codes.items() if codes[0] in "sQ"]
        self.addresses = struct.Struct(f"{len(addressed)}Q")
        count = sum(map(len, function.codes.values())) + len(_SCRATCH)
        self.buffer = ctypes.create_string_buffer(self.addresses.size + _MAP_BYTES * (count + 1))
        base = ctypes.addressof(self.buffer)
        first = -(-(base + self.addresses.size) // _MAP_BYTES) * _MAP_BYTES
        places = [first + _MAP_BYTES * index for index in range(count)]

        self.maps: list[_TensorMap] = []
        index = 0
        for name, codes in function.codes.items():
            if codes == "Q":
                places[index] = base + 8 * addressed.index(name)
            elif codes[0] == "s":
                matrix, box = values[name], function.meta.tensordesc_meta[len(self.maps)]
                self.maps.append(_TensorMap(addressed.index(name), places[index], matrix, box))
                for at, (code, value) in enumerate(zip(codes[1:], sum(matrix, ()), strict=True), index + 1):
                    struct.pack_into(code, self.buffer, places[at] - base, value)
            else:
                struct.pack_into(codes, self.buffer, places[index] - base, values[name])
            index += len(codes)
        self.places = (ctypes.c_void_p * count)(*places)
        self.places_at = ctypes.addressof(self.places)

        self.stream = 0
        self.config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * function.meta.num_warps, 1, 1
        config.sharedMemBytes = function.meta.shared
        config.hStream = driver.CUstream(self.stream)
        if function.meta.launch_pdl:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

    def __call__(self, *addresses: int) -> None:
        self._start(addresses)
        if (recorder := tape.current.recorder) is not None:
            places = [recorder.locate(address) for address in addresses]
            recorder.steps.append(lambda bases, _: self._start([bases[region] + at for region, at in places]))

    def _start(self, addresses: Sequence[int]) -> None:
        function = self.function
        # The tensors' device need not be the current one, and a new thread has no context at all.
        if int(driver.cuCtxGetCurrent()[1]) != self.context_id:
            with _current(function.context):
                return self._start(addresses)
        stream = torch._C._cuda_getCurrentRawStream(function.device)
        with self.lock:
            if stream != self.stream:
                self.stream, self.config.hStream = stream, driver.CUstream(stream)
            for view in self.maps:
                if addresses[view.index] != view.address:
                    view.point_at(addresses[view.index])
            self.addresses.pack_into(self.buffer, 0, *addresses)
            result = driver.cuLaunchKernelEx(self.config, function.handle, self.places_at, 0)
        if result[0]:
            checked(result, function.name)
        return None
