"""Every CUDA kernel compiles for every target, with no GPU."""

import functools
import re
import sys

import pytest
import torch

from surgery import resources
from surgery.cuda import nvrtc
from surgery.cuda.driver import architecture
from surgery.errors import KernelError
from surgery.ops import store, targets
from tests.ops import ptx_order

NVFP4 = store.Form(torch.bfloat16, format="nvfp4").macros()["FORMAT"]
# Bytes of registers that the assembler may keep in memory on Hopper. The other kernels spill none.
SPILLS = {"attention.cu": 8, "attention_sparse.cu": 8, "norm.cu": 4}


@functools.cache
def compiled(capability):
    return [
        (kernel, kernel.compile(capability))
        for kernel in targets.cuda_kernels()
        if kernel.supports(capability)
    ]


def test_every_source_has_a_variant():
    sources = {path.name for path in resources.folder("kernels").glob("*.cu")}
    assert {kernel.source for kernel in targets.cuda_kernels()} == sources


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 103, 120, 121])
def test_compiles_fits_and_converts_in_hardware(capability):
    quantizers = 0
    for kernel, (_, ptx, _) in compiled(capability):
        assert f".target {architecture(capability)}" in ptx
        assert kernel.shared_bytes <= 1024 * targets.SHARED_KB[capability], kernel
        assert capability < 90 or not ptx_order.accesses_before_the_wait(ptx), kernel
        if kernel.defines.get("FORMAT") == NVFP4:
            quantizers += 1
            assert ("cvt.rn.satfinite.e2m1x2.f32" in ptx) == (capability >= 100), kernel
            assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == (capability >= 89), kernel
    assert quantizers >= 2  # the norm and the activation at least


def test_the_assembler_keeps_hoppers_mmas_asynchronous_and_values_in_registers():
    """Where it cannot, ptxas serializes them, adds waits or spills, and says so only in its log."""
    for kernel, (_, _, log) in compiled(90):
        assert not re.search(r"C75\d\d", log), log
        spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        assert spilled <= SPILLS.get(kernel.source, 0), (kernel, log)


@pytest.mark.parametrize(
    ("body", "early"),
    [
        (
            "ld.param.u64 %rd1, [p]; st.shared.u32 [%r1], 0; griddepcontrol.wait; ld.global.u32 %r1, [%rd1];",
            0,
        ),
        ("ld.global.nc.u32 %r1, [%rd1]; griddepcontrol.wait;", 1),
        ("@%p1 st.u32 [%rd1], %r1; griddepcontrol.wait;", 1),
        ("@%p1 bra $L__BB0_2; griddepcontrol.wait; $L__BB0_2: st.global.u32 [%rd1], %r1;", 1),
        ("bra.uni $L__BB0_2; $L__BB0_1: st.global.u32 [%rd1], 0; ret; $L__BB0_2: griddepcontrol.wait;", 0),
        ("cp.async.cg.shared.global [%r1], [%rd1], 16;", 1),
    ],
)
def test_the_search_for_early_accesses_follows_branches(body, early):
    assert len(ptx_order.accesses_before_the_wait(f".visible .entry kernel()\n{{\n{body}\n}}")) == early


def test_a_compiler_that_is_older_than_the_gpu_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc._api(), "nvrtcGetSupportedArchs", lambda: (0, [80, 90, 100, 120]))
    with pytest.raises(KernelError, match=r"too old for sm_103a.* torch for a newer CUDA"):
        next(targets.cuda_kernels()).compile(103)


def test_compiling_needs_only_what_torch_brings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    assert next(targets.cuda_kernels()).compile(80).cubin.startswith(b"\x7fELF")
