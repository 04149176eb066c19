"""The self-test passes on sound kernels, and names the way around a faulty one.

`interpreted_gemm.py` runs `TestFaults` again without a GPU.
"""

import itertools

import pytest
import torch

from surgery import formats
from surgery.cuda import driver
from surgery.errors import KernelError
from surgery.ops import selftest
from tests.support.gpu import CAPABILITY, needs_fp8

pytest.importorskip("triton")
KINDS = (selftest.CALIBRATED_NVFP4, selftest.UNCALIBRATED_FP8, ("nvfp4", False, False), ("fp8", False, True))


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
    if activations == "fp8":
        needs_fp8()
    state = torch.get_rng_state()
    with torch.device("meta"):
        for kind in KINDS if dtype == torch.bfloat16 else KINDS[:1]:
            selftest.layers.__wrapped__(torch.device("cuda"), dtype, activations, "auto", True, kind)
        if attention != "bf16" or CAPABILITY == 90:
            for lengths in (False, True):
                selftest.attention_kernel.__wrapped__(torch.device("cuda"), dtype, attention, 128, lengths)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("activations", "attention"), [("nvfp4", "int8"), ("fp8", "fp8"), ("bf16", "bf16")])
def test_every_check_notices_a_wrong_result(hopper, activations, attention):
    attentions = (
        selftest.attention_check(torch.bfloat16, attention, 128, lengths) for lengths in (False, True)
    )
    layers = (
        selftest.layer_checks(0, torch.bfloat16, activations, "cublas", True, kind) for kind in KINDS[:2]
    )
    for check in itertools.chain(*layers, attentions):
        sound = check.reference(*check.arguments)
        for spoiled in (sound.roll(1, -1), sound * 1.1, sound * torch.nan):
            faulty = check._replace(reference=lambda *_, y=sound: y, kernel=lambda *_, y=spoiled: y)
            with pytest.raises(KernelError, match="differs from its reference") as caught:
                selftest.verify(faulty, torch.device("cpu"))
            assert check.name in str(caught.value) and check.remedy in str(caught.value)


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_every_block_of_the_gemm_wraps_its_ring_and_takes_several_tiles(capability):
    from surgery.ops.gemm import hopper, triton

    for tiling in triton.tilings(capability):
        tiles = -(-selftest.TOKENS // tiling.block_m) * (selftest.COLUMNS // tiling.block_n)
        assert tiles >= 3 * selftest.BLOCKS  # Blackwell has two accumulators
        assert selftest.WIDTH // 2 // tiling.depth >= tiling.stages  # NVFP4 takes the fewest steps
    assert max(kernel.defines["STAGES"] for kernel in hopper.variants()) < selftest.WIDTH // hopper.DEPTH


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

    def test_a_fault_in_a_blocks_later_tiles(self, device, dtype, monkeypatch):
        from surgery.ops.gemm import triton

        def launch(tiling, product, call, launch=triton.Tiling.launch):
            launch(tiling, product, call)
            if call.most_blocks <= 2:
                call.out.dense[:, 2 * tiling.block_m :] = 0

        monkeypatch.setattr(triton.Tiling, "launch", launch)
        with pytest.raises(KernelError, match=r"triton .* differs"):
            self.run(device, dtype, "bf16", "triton")

    def test_a_library_that_refuses(self, device, dtype, monkeypatch):
        from surgery.ops.gemm import cublas

        def refuse(*arguments):
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

        monkeypatch.setattr(cublas, "run", refuse)
        with pytest.raises(KernelError, match='NOT_SUPPORTED\nUse gemm="triton"'):
            self.run(device, dtype, "nvfp4", "cublas")
        self.run(device, dtype, "nvfp4", "triton")
