"""Every CUDA kernel compiles for every target, with no GPU."""

import re

import pytest

from surgery import resources
from surgery.ops import attention_hopper, gemm_hopper, jit, targets
from surgery.ops.store import NVFP4


def test_every_source_has_a_variant():
    sources = {path.name for path in resources.folder("kernels").glob("*.cu")}
    assert {kernel.source for kernel in targets.cuda_kernels()} == sources


@pytest.mark.parametrize("arch", jit.ARCHITECTURES)
def test_compiles_fits_and_converts_in_hardware(arch):
    capability, quantizers = targets.capability_of(arch), 0
    for kernel in targets.cuda_kernels():
        if kernel.supports(arch):
            ptx = targets.build_cuda(kernel, capability).ptx
            assert f".target {arch}" in ptx
            if kernel.defines.get("FORMAT") == NVFP4:
                quantizers += 1
                assert ("cvt.rn.satfinite.e2m1x2.f32" in ptx) == (capability >= 100), kernel
                assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == (capability >= 89), kernel
    assert quantizers >= 2  # the norm and the activation at least


def test_the_assembler_keeps_hoppers_mmas_asynchronous():
    """Where it cannot, ptxas serializes them or adds waits, and says so only in its log."""
    for kernel in (*attention_hopper.variants(), *gemm_hopper.variants()):
        log = kernel.compile("sm_90a").log
        assert not re.search(r"C75\d\d", log), log
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 16, log
