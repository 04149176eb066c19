"""The parameters of a Triton kernel as they reach the driver, read back from a stand-in for it."""

import ctypes
import struct

import pytest
import torch

from surgery.cuda import builds, recording
from surgery.errors import KernelError
from surgery.ops.gemm.problem import Call, Product
from surgery.ops.records import PLAIN, Destination
from tests.cuda.stand_in import DEVICE

gemm_triton = pytest.importorskip("surgery.ops.gemm.triton")
compiler = pytest.importorskip("surgery.cuda.triton")
BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def kernel():
    return gemm_triton.compile_for(90, gemm_triton.Features("e4m3", BF16), gemm_triton.tilings(90)[0])


def test_parameters_follow_the_entry_point_in_a_launch_and_in_its_replay(stand_in, kernel):
    function = compiler.TritonFunction(kernel, DEVICE)
    w, w_scale = torch.empty(512, 384, dtype=torch.uint8), torch.empty(2, dtype=torch.int32)

    def new_inputs():
        return [torch.empty(77, 400, dtype=torch.uint8)[:, :384], torch.empty(1, dtype=torch.int32)]

    def multiply(x, x_scale):
        out = Destination(x.new_empty((1, 77, 640), dtype=BF16), column=128)
        product = Product("e4m3", x, w, w_scale, 2, None, x_scale, 48.0)
        call = Call(None, None, None, PLAIN, out, BF16)
        function((5, 1, 1), **gemm_triton.fields_of(product, call, function.matrix))
        return out.dense

    def read(index, code):
        return struct.unpack(
            code, ctypes.string_at(stand_in.launches[-1].parameter(index), struct.calcsize(code))
        )

    def check(x, x_scale, dense):
        launch = stand_in.launches[-1]
        assert (launch.grid, launch.threads, launch.overlaps) == ((5, 1, 1), 256, True)
        # x, w: a map, the shape and the strides each; two unused pointers; the result; nine pointers.
        assert read(0, "7q") == (x.data_ptr(), 0, 384, 77, 400, 128, 128)
        assert [read(1 + i, code)[0] for i, code in enumerate("iiqq")] == [77, 384, 400, 1]
        assert read(5, "7q") == (w.data_ptr(), 0, 384, 512, 384, 128, 256)
        assert read(12, "7q") == (dense.data_ptr(), 0, 640, 77, 1280, 64, 128)
        pointers = [read(i, "Q")[0] for i in (10, 11, *range(17, 26))]
        assert pointers == [0, 0, 0, 0, w_scale.data_ptr(), x_scale.data_ptr(), 0, 0, 0, 0, 0]
        assert [read(i, "i")[0] for i in range(26, 35)] == [77, 512, 384, 256, 1, 0, 0, 1, 128]
        assert [read(i, "q")[0] for i in range(35, 38)] == [400, 384, 640]
        assert [read(43 + i, code)[0] for i, code in enumerate("ffQQ")] == [48.0, 1.0, 0, 0]

    first, second = new_inputs(), new_inputs()
    dense, recorded = recording.record(lambda: multiply(*first), first, [lambda: w, lambda: w_scale])
    check(*first, dense)
    check(*second, recorded(second, [x.data_ptr() for x in second]))


def test_an_unknown_calling_convention_is_refused(kernel):
    ptx = kernel.ptx.replace(".param .u32 gemm_param_1,", ".param .u64 gemm_param_1,")
    with pytest.raises(KernelError, match="parameters that we cannot pass"):
        compiler.binary_of(kernel._replace(ptx=ptx))


def test_kernels_go_to_our_cache_and_need_no_home_folder(tmp_path, monkeypatch):
    import triton

    (tmp_path / "home").touch()  # nothing can be made under a file
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    request = 80, gemm_triton.Features("dense", BF16), gemm_triton.Tiling(128, 64, 64, 4, 2, 16)
    first = gemm_triton.compile_for(*request)
    assert triton.knobs.cache.dir.startswith(str(tmp_path / "home"))
    monkeypatch.setattr(builds, "_builds", {})  # as in a new process
    monkeypatch.setattr(compiler, "_compile", None)
    assert gemm_triton.compile_for(*request) == first


def test_products_and_sums_are_fused_whatever_tritons_default(tmp_path, monkeypatch, kernel):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path))
    again = gemm_triton.compile_for(90, gemm_triton.Features("e4m3", BF16), gemm_triton.tilings(90)[0])
    assert again.ptx == kernel.ptx
