"""The GPU tests of the GEMM, on the CPU: Hopper's descriptors and Ada's pointers. See interpreter.py."""

import pytest
import torch

from surgery.ops import gemm
from tests.ops import interpreter, test_gemm, test_selftest
from tests.ops.gemm_cases import GELU, check, make_case, make_store, make_uncalibrated_case

seed = test_gemm.seed
SAME_ON_ADA = ("cublas", "768", "a_library_that_refuses", "unswizzled_scales_in_the_gemm")


@pytest.fixture(autouse=True, params=[90, 89])
def pretend(request, monkeypatch):
    if request.param == 89 and any(word in request.node.name for word in SAME_ON_ADA):
        pytest.skip("nothing that the other cases do not cover")
    interpreter.install(monkeypatch, request.param)
    if request.cls is TestFaults:  # the self-test needs `Gemm` as its reference
        monkeypatch.setattr(gemm._op, "on", lambda x: gemm._op.dispatch)

    # On the CPU, torch has no FP32 result for a 16-bit product.
    def mm(a, b, out_dtype=None, *, out=None, mm=torch.mm):
        return mm(a, b, out=out) if out_dtype is None else mm(a.to(out_dtype), b.to(out_dtype))

    monkeypatch.setattr(torch, "mm", mm)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def dtype():
    return torch.float16  # the interpreter cannot multiply BF16


@pytest.fixture(params=["cublas", "triton"])
def backend(request):
    return request.param


@pytest.mark.parametrize("route", test_gemm.ROUTES[:2], ids=str)
def test_ampere_decodes_e4m3(route, dtype, backend, monkeypatch):
    monkeypatch.setattr("surgery.cuda.driver.capability", lambda device: 80)
    for make in (make_case, make_uncalibrated_case):
        x, weight = make(route, (2, 40, 336), 144, dtype)
        check("cpu", x, weight, dtype, backend, epilogue=GELU, to=make_store("e4m3"))


TestBackends = interpreter.without_gpu(test_gemm.TestBackends)
TestKernel = interpreter.without_gpu(test_gemm.TestKernel)
TestFaults = interpreter.without_gpu(test_selftest.TestFaults)
