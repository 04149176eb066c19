"""The parameters that reach the driver, read back from a stand-in for it."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

from surgery.errors import KernelError
from surgery.ops import tensor_map
from surgery.ops.gemm_problem import Epilogue, Product

gemm_triton = pytest.importorskip("surgery.ops.gemm_triton")
triton_launch = pytest.importorskip("surgery.ops.triton_launch")
driver = triton_launch.driver
BF16 = torch.bfloat16


@pytest.fixture
def launches(monkeypatch):
    """A driver that records each launch. Its tensor map is the address, then the sizes it was given."""
    launches, contexts = [], [0]

    def encode(kind, rank, address, shape, strides, box, steps, interleave, swizzle, *rest):
        encoded = driver.CUtensorMap()
        sizes = (address, 0, *map(int, (*shape, *strides, *box)))
        ctypes.memmove(encoded.getPtr(), struct.pack("16q", *sizes, *[0] * (16 - len(sizes))), 128)
        return 0, encoded

    def replace(view, address):
        assert view.getPtr() % 64 == 0
        ctypes.c_uint64.from_address(view.getPtr()).value = address
        return (0,)

    def launch(config, handle, places, extra):
        launches.append((int(config.hStream), config.gridDimX, config.blockDimX, config.numAttrs, places))
        return (0,)

    for name in (
        "DeviceGet",
        "ModuleLoadData",
        "ModuleGetFunction",
        "FuncSetAttribute",
        "FuncSetCacheConfig",
    ):
        monkeypatch.setattr(driver, f"cu{name}", lambda *arguments: (0, 1))
    monkeypatch.setattr(driver, "cuDevicePrimaryCtxRetain", lambda gpu: (0, 7))
    monkeypatch.setattr(driver, "cuCtxPushCurrent", lambda context: (contexts.append(context),))
    monkeypatch.setattr(driver, "cuCtxPopCurrent", contexts.pop)
    monkeypatch.setattr(driver, "cuCtxGetCurrent", lambda: (0, contexts[-1]))
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(driver, "cuTensorMapReplaceAddress", replace)
    monkeypatch.setattr(driver, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, 13000))
    monkeypatch.setattr("surgery.ops.tensor_map.encode", tensor_map.encode.__wrapped__)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda device: 40 + len(launches), raising=False
    )
    yield launches
    assert contexts == [0]


@pytest.fixture(scope="module")
def kernel():
    return gemm_triton.compile_for(90, gemm_triton.Features("e4m3", BF16), gemm_triton.tilings(90)[0])


def read(places, index, code):
    at = ctypes.c_uint64.from_address(places + 8 * index).value
    return struct.unpack(code, ctypes.string_at(at, struct.calcsize(code)))


def test_parameters_follow_the_entry_point(launches, kernel):
    x, w = torch.empty(77, 400, dtype=torch.uint8)[:, :384], torch.empty(512, 384, dtype=torch.uint8)
    product = Product("e4m3", x, w, None, 2, None, 48.0)
    values = gemm_triton._values(product, Epilogue(dense=torch.empty(1, 77, 640, dtype=BF16), column=128))
    launch = triton_launch.Launch(triton_launch.Function(kernel, 0), (5, 1, 1), values)
    for count, base in enumerate((1 << 40, 1 << 41)):
        addresses = [base + 256 * index for index in range(13)]
        launch(*addresses)
        *configuration, places = launches[count]
        assert configuration == [40 + count, 5, 256, int(gemm_triton.OVERLAP)]
        # x, w: a map, the shape and the strides each; two unused pointers; the result; eight pointers.
        assert read(places, 0, "7q") == (addresses[0], 0, 384, 77, 400, 128, 128)
        assert [read(places, 1 + i, code)[0] for i, code in enumerate("iiqq")] == [77, 384, 400, 1]
        assert read(places, 5, "7q") == (addresses[1], 0, 384, 512, 384, 128, 256)
        assert read(places, 12, "7q") == (addresses[4], 0, 640, 77, 1280, 64, 128)
        assert [read(places, i, "Q")[0] for i in (10, 11, *range(17, 25))] == addresses[2:4] + addresses[5:]
        assert [read(places, i, "i")[0] for i in range(25, 33)] == [77, 512, 384, 256, 0, 0, 1, 128]
        assert [read(places, i, "q")[0] for i in range(33, 36)] == [400, 384, 640]
        assert [read(places, 43 + i, code)[0] for i, code in enumerate("ffQQ")] == [48.0, 1.0, 0, 0]


def test_an_unknown_calling_convention_is_refused(kernel):
    ptx = kernel.asm["ptx"].replace(".param .u32 gemm_param_1,", ".param .u64 gemm_param_1,")
    changed = SimpleNamespace(name=kernel.name, src=kernel.src, metadata=kernel.metadata, asm={"ptx": ptx})
    with pytest.raises(KernelError, match="parameters that we cannot pass"):
        triton_launch.parameters(changed)
