"""The self-test passes on sound kernels, and names the way around a faulty one.

`interpreted_gemm.py` runs `TestFaults` again without a GPU.
"""

import pytest
import torch

from surgery import formats
from surgery.errors import KernelError
from surgery.ops import selftest

pytest.importorskip("triton")
MODES = ["nvfp4", "fp8", "bf16"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "activations", "attention"),
    [
        (torch.bfloat16, "fp8", "fp8"),
        (torch.bfloat16, "nvfp4", "int8"),
        (torch.bfloat16, "bf16", "bf16"),
        (torch.float16, "fp8", "int8"),
    ],
)
def test_passes_and_leaves_the_random_state(dtype, activations, attention):
    if activations == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    state = torch.get_rng_state()
    with torch.device("meta"):
        selftest.run(torch.device("cuda"), dtype, activations, attention, "auto")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("attention", ["fp8", "int8"])
@pytest.mark.parametrize("spoil", [lambda y: y.roll(1, -1), lambda y: y * 1.1, lambda y: y * torch.nan])
def test_every_check_notices_a_wrong_result(activations, attention, spoil):
    for check in selftest.checks(0, torch.bfloat16, activations, attention, "cublas", True, 128):
        faulty = check._replace(kernel=lambda *arguments, check=check: spoil(check.reference(*arguments)))
        with pytest.raises(KernelError, match="differs from its reference") as caught:
            selftest.verify(faulty, torch.device("cpu"))
        assert check.name in str(caught.value) and check.remedy in str(caught.value)


def test_each_remedy_leaves_its_kernel_out():
    names = [check.name for check in selftest.checks(0, torch.bfloat16, "bf16", "bf16", "cublas", False, 128)]
    assert not [
        name for name in names if any(word in name for word in ("FP8", "norm", "QK", "triton", "attention"))
    ]


@pytest.mark.gpu
class TestFaults:
    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def dtype(self):
        return torch.bfloat16

    @staticmethod
    def run(device, dtype, activations, backend):
        for check in selftest.checks(0, dtype, activations, "bf16", backend, True, 128):
            selftest.verify(check, torch.device(device))

    def test_unswizzled_scales_in_the_gemm(self, device, dtype, monkeypatch):
        from surgery.ops import gemm_routes

        self.run(device, dtype, "bf16", "auto")
        expand = gemm_routes.expand
        monkeypatch.setattr(
            gemm_routes,
            "expand",
            lambda w, scales, *rest, **options: expand(w, formats.swizzle(scales), *rest, **options),
        )
        with pytest.raises(KernelError, match=r'triton .* differs .* Use gemm="cublas"'):
            self.run(device, dtype, "bf16", "auto")

    def test_a_library_that_refuses(self, device, dtype, monkeypatch):
        from surgery.ops import gemm_cublas

        def refuse(*arguments):
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

        monkeypatch.setattr(gemm_cublas, "run", refuse)
        with pytest.raises(KernelError, match='NOT_SUPPORTED\nUse gemm="triton"'):
            self.run(device, dtype, "nvfp4", "auto")
        self.run(device, dtype, "nvfp4", "triton")
