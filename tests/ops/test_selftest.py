"""The self-test passes on sound kernels, and names the way around a faulty one.

`interpreted_gemm.py` runs `TestFaults` again without a GPU.
"""

import pytest
import torch

from surgery import formats
from surgery.cuda import driver
from surgery.errors import KernelError
from surgery.ops import selftest

pytest.importorskip("triton")


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(driver, "capability", lambda device: 90)
    monkeypatch.setattr(driver, "processors", lambda device: 132)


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
        selftest.layers.__wrapped__(torch.device("cuda"), dtype, activations, "auto", True)
        if attention != "bf16" or torch.cuda.get_device_capability() == (9, 0):
            for lengths in (False, True):
                selftest.attention_kernel.__wrapped__(torch.device("cuda"), dtype, attention, 128, lengths)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("activations", "attention"), [("nvfp4", "int8"), ("fp8", "fp8"), ("bf16", "bf16")])
@pytest.mark.parametrize("spoil", [lambda y: y.roll(1, -1), lambda y: y * 1.1, lambda y: y * torch.nan])
def test_every_check_notices_a_wrong_result(hopper, activations, attention, spoil):
    attentions = (
        selftest.attention_check(torch.bfloat16, attention, 128, lengths) for lengths in (False, True)
    )
    for check in (*selftest.layer_checks(0, torch.bfloat16, activations, "cublas", True), *attentions):
        faulty = check._replace(kernel=lambda *arguments, check=check: spoil(check.reference(*arguments)))
        with pytest.raises(KernelError, match="differs from its reference") as caught:
            selftest.verify(faulty, torch.device("cpu"))
        assert check.name in str(caught.value) and check.remedy in str(caught.value)


@pytest.mark.parametrize(
    ("activations", "backend", "fuse", "left_out"),
    [
        ("bf16", "auto", True, {"FP8", "hopper", "cublas"}),
        ("fp8", "cublas", True, {"hopper", "triton"}),
        ("fp8", "triton", True, {"hopper", "cublas"}),
        ("fp8", "auto", False, {"norm", "QK", "residual"}),
        ("fp8", "auto", True, set()),
    ],
)
def test_each_remedy_leaves_its_kernel_out(hopper, activations, backend, fuse, left_out):
    names = " ".join(
        check.name for check in selftest.layer_checks(0, torch.bfloat16, activations, backend, fuse)
    )
    words = ("FP8", "norm", "QK", "residual", "triton", "hopper", "cublas")
    assert {word for word in words if word not in names} == left_out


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
        for check in selftest.layer_checks(0, dtype, activations, backend, True):
            selftest.verify(check, torch.device(device))

    def test_unswizzled_scales_in_the_gemm(self, device, dtype, monkeypatch):
        from surgery.ops.gemm import problem

        self.run(device, dtype, "bf16", "auto")
        expand = problem.expand
        monkeypatch.setattr(
            problem,
            "expand",
            lambda w, scales, *rest, **options: expand(w, formats.swizzle(scales), *rest, **options),
        )
        with pytest.raises(KernelError, match=r'triton .* differs .* Use gemm="cublas"'):
            self.run(device, dtype, "bf16", "auto")

    def test_a_library_that_refuses(self, device, dtype, monkeypatch):
        from surgery.ops.gemm import cublas

        def refuse(*arguments):
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

        monkeypatch.setattr(cublas, "run", refuse)
        with pytest.raises(KernelError, match='NOT_SUPPORTED\nUse gemm="triton"'):
            self.run(device, dtype, "nvfp4", "cublas")
        self.run(device, dtype, "nvfp4", "triton")
