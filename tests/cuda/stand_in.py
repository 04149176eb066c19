"""A stand-in for the CUDA driver, so that the launcher's own code runs on CPU tensors."""

import ctypes
import struct
import threading
from types import SimpleNamespace

import pytest

from surgery import torch_private
from surgery.cuda import driver, tensor_map
from surgery.cuda.nvrtc import Kernel

# What `get_device()` gives for a CPU tensor. The package caches by device, so no real one is disturbed.
DEVICE = -1
CONTEXT = 7


class _Contexts(threading.local):
    def __init__(self):
        self.stack = [0]


class StandIn:
    """It keeps each launch, and calls the Python function that `kernels` has under the kernel's name.

    Its tensor map holds the address, a zero, and then the sizes, strides and box that it was given.
    """

    def reset(self):
        self.launches, self.kernels, self.contexts = [], {}, _Contexts()
        self.stream, self.status, self.version = 0, 0, 13020

    def __getattr__(self, name):
        if not name.startswith(("CU", "cuuint")):  # only the types are the real ones
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(pytest.importorskip("cuda.bindings.driver"), name))

    def _succeed(self, *arguments):
        return 0, 1

    cuDeviceGet = cuModuleLoadData = cuFuncSetAttribute = _succeed
    cuOccupancyMaxActiveBlocksPerMultiprocessor = _succeed

    def cuDriverGetVersion(self):
        return 0, self.version

    def cuDevicePrimaryCtxRetain(self, gpu):
        return 0, CONTEXT

    def cuCtxPushCurrent(self, context):
        return 0, self.contexts.stack.append(context)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.stack.pop()

    def cuCtxGetCurrent(self):
        return 0, self.contexts.stack[-1]

    def cuModuleGetFunction(self, module, name):
        return 0, name.decode()

    def cuTensorMapEncodeTiled(self, kind, rank, address, shape, strides, box, *rest):
        assert address % 16 == 0 and all(int(stride) % 16 == 0 for stride in strides)
        encoded = self.CUtensorMap()
        words = (address, 0, *map(int, (*shape, *strides, *box)))
        ctypes.memmove(encoded.getPtr(), struct.pack("16q", *words, *[0] * (16 - len(words))), 128)
        return 0, encoded

    def cuLaunchKernelEx(self, config, name, pointers, extra):
        assert self.contexts.stack[-1] == CONTEXT
        if self.status:
            return (self.status,)
        launch = SimpleNamespace(
            name=name,
            grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
            threads=config.blockDimX,
            shared_bytes=config.sharedMemBytes,
            stream=int(config.hStream),
            overlaps=bool(config.numAttrs),
            parameter=lambda index: ctypes.c_uint64.from_address(pointers + 8 * index).value,
        )
        self.launches.append(launch)
        if name in self.kernels:
            self.kernels[name](launch.parameter(0))
        return (0,)


# A loaded kernel keeps the driver's launch function for good, so all tests share one stand-in.
_STAND_IN = StandIn()


@pytest.fixture
def stand_in(monkeypatch):
    """The driver of a Hopper with 132 SMs. No CUDA source is compiled."""
    _STAND_IN.reset()
    for module in (driver, tensor_map):
        monkeypatch.setattr(module, "api", lambda: _STAND_IN)
    monkeypatch.setattr(driver, "capability", lambda device: 90)
    monkeypatch.setattr(driver, "processors", lambda device: 132)
    monkeypatch.setattr(torch_private, "stream_handle", lambda device: _STAND_IN.stream)
    monkeypatch.setattr(Kernel, "cubin", lambda kernel, capability: b"")
    yield _STAND_IN
    tensor_map.encode.cache_clear()
    assert _STAND_IN.contexts.stack == [0]
