"""The workload of compute-sanitizer, against a stand-in for the driver. This runs every op's launch code."""

import pytest
import torch

from surgery.cuda.nvrtc import Kernel
from surgery.ops import registry, targets
from surgery.ops.attention import sparse_builds
from surgery.ops.expand import Expansion
from tests.cuda.stand_in import stand_in
from tests.ops import interpreter, sanitize, test_pixels
from tests.ops.gemm_cases import linear, make_case, make_low_rank, move, recorded_products

pytest.importorskip("triton")
__all__ = ["stand_in"]
# Macros that only size a kernel or pick its 16-bit type. Every other one switches code on and off.
SIZES = {
    "WIDTH",
    "THREADS",
    "GROUP",
    "HEAD_DIM",
    "TURNED",
    "STAGES",
    "MIN_BLOCKS",
    "SAMPLES",
    "TOKENS",
    "MMA_TOKENS",
    "HALF",
}


def switches(kernels):
    return {
        (k.source, name) for k in kernels for name, value in k.defines.items() if value and name not in SIZES
    }


@pytest.fixture(autouse=True)
def ops_launch_their_kernels(stand_in, monkeypatch):
    interpreter.bind_on_the_cpu(monkeypatch, 90, 132)
    monkeypatch.setattr(registry, "launches_directly", lambda x: True)
    monkeypatch.setattr("surgery.ops.attention.backend", lambda *_: "hopper")
    monkeypatch.setattr("surgery.ops.gemv._room", lambda *_: 0)


def test_it_launches_every_kernel_with_every_switch(stand_in, monkeypatch):
    loaded, triton_launches, load = [], set(), Kernel.on

    class Checked(interpreter.Interpreted):
        def start(self, grid, arguments):
            triton_launches.add((self.kernel.__name__, self.constants.get("LENGTHS")))

    interpreter.skip_the_compiler(monkeypatch, Checked)
    test_pixels.skip_the_cache(monkeypatch)
    monkeypatch.setattr(Kernel, "on", lambda kernel, device: (loaded.append(kernel), load(kernel, device))[1])
    for workload in sanitize.WORKLOADS.values():
        workload("cpu")

    entries = {kernel.entry for kernel in targets.cuda_kernels()}
    assert {launch.name for launch in stand_in.launches} == entries | {"attention_statistics"}
    assert not switches(targets.cuda_kernels()) - switches(loaded)
    attention = {(name, lengths) for name in ("statistics", "prepare", "attend") for lengths in (False, True)}
    sparse = {build.kernel.__name__ for build in sparse_builds.BUILDS.values()} - {"statistics"}
    others = ("gemm", "transform_pixels", "pixel_moments", "group_affine", *sparse)
    assert triton_launches == attention | {(name, None) for name in others}


def test_in_its_replay_a_long_product_is_handed_two_later_weights_expansions(stand_in):
    _, replay, _ = recorded_products(300, 384, 336, "cpu")
    expansions = []
    stand_in.kernels["gemm_fp8"] = lambda at: expansions.append(
        [e.rows for e in (Expansion * 2).from_address(at)]
    )
    stand_in.launches.clear()
    replay()
    assert [launch.name for launch in stand_in.launches] == ["expand", *["gemm_fp8"] * 3]
    assert expansions == [[384, 256], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("rows", "channels", "rank", "kernels"),
    [
        (256, 8448, 0, ["gemm_fp8"]),
        (257, 8448, 0, ["expand", "gemm_fp8"]),
        (77, 8320, 0, ["expand", "gemm_fp8"]),
        (77, 8448, 8, ["expand", "gemm_fp8"]),
    ],
)
def test_a_prompts_wide_product_needs_no_expansion(stand_in, rows, channels, rank, kernels):
    x, weight = make_case(("e4m3", "nvfp4"), (1, rows, 64), channels, torch.bfloat16)
    low_rank = make_low_rank(1, rows, channels, rank, 1, torch.bfloat16) if rank else None
    stand_in.launches.clear()
    linear(*move((x, weight), "cpu"), torch.bfloat16, "fixed", low_rank=low_rank)
    assert [launch.name for launch in stand_in.launches] == kernels
