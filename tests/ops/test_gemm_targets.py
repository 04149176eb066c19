"""The GEMM on GPUs that are not here: what compiles, and what the library accepts."""

import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from surgery import formats, torch_private
from surgery.ops.gemm import cublas
from surgery.ops.gemm.problem import Call, Product, product_of
from surgery.ops.records import DENSE, PLAIN
from tests.ops import ptx_order
from tests.ops.gemm_cases import assert_agree, make_case, make_uncalibrated_case, move, reference

gemm_triton = pytest.importorskip("surgery.ops.gemm.triton")
binary_of = pytest.importorskip("surgery.cuda.triton").binary_of

# Bytes of shared memory that one block may use, from the CUDA programming guide.
SHARED = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 103: 232_448, 120: 101_376, 121: 101_376}
MULTIPLY = {
    "dense": {8: r"mma\.sync\S*bf16", 9: r"wgmma\S*bf16", 10: r"tcgen05\.mma\S*f16", 12: r"mma\.sync\S*bf16"},
    "e4m3": {
        8: r"mma\.sync\S*e4m3",
        9: r"wgmma\S*e4m3",
        10: r"tcgen05\.mma\S*f8f6f4",
        12: r"mma\.sync\S*block_scale\S*e4m3",  # the plain instruction has half the rate
    },
    "nvfp4": {10: r"tcgen05\.mma\S*mxf4nvf4", 12: r"mma\.sync\S*mxf4nvf4"},
}


@pytest.mark.parametrize("capability", SHARED)
def test_compiles_to_native_instructions_and_fits(capability):
    for features, tiling in gemm_triton.variants(capability):
        kernel = gemm_triton.compile_for(capability, features, tiling)
        ptx = kernel.ptx
        assert f".target sm_{capability}" in ptx
        assert re.search(MULTIPLY[features.operands][capability // 10], ptx), features
        assert ("cp.async.bulk.tensor" if capability >= 90 else "cp.async.cg") in ptx, features
        assert ("cvt.rn.satfinite.e2m1x2.f32" in ptx) == (features.format == "nvfp4" and capability >= 100)
        if features.format:  # straight from FP32: going through FP16 would round twice
            assert "cvt.rn.satfinite.e4m3x2.f32" in ptx, features
        assert tiling.blocks_per_sm * (kernel.shared_bytes + 1024) <= SHARED[capability] + 1024, features
        assert binary_of(kernel).overlaps == (capability >= 90)
        assert capability < 90 or not ptx_order.accesses_before_the_wait(ptx), features
        assert kernel.tensor_memory <= 512, features


def test_hopper_neither_spills_nor_serializes(tmp_path):
    from triton.backends.nvidia.compiler import get_ptxas

    for features, tiling in gemm_triton.variants(90):
        (tmp_path / "gemm.ptx").write_text(gemm_triton.compile_for(90, features, tiling).ptx)
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "gemm.ptx"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in report and "serialized" not in report, (features, report)


@pytest.mark.parametrize(("rows", "expected"), [(512, (128, 128)), (4096, (128, 256))])
def test_fixed_rule_fills_the_gpu(rows, expected):
    assert gemm_triton.ranked(90, 132, rows, 3072, None, False)[0][1][:2] == expected


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (77, 336), (4608, 3072)])
@pytest.mark.parametrize(("columns", "segments"), [(336, 1), (768, 3), (144, 3)])
def test_nvfp4_library_call_passes_torch_meta_checks(rows, depth, columns, segments, monkeypatch):
    x, weight = make_case(("nvfp4", "nvfp4"), (1, 1, depth), columns, torch.bfloat16, gains=(1.0,) * segments)
    codes = torch.empty(rows, x.codes.shape[2], dtype=torch.uint8, device="meta")
    scales = codes.new_empty(formats.block_scale_shape(rows, depth))
    x_scale, weight = move((x.scale, weight), "meta")
    product = Product(
        "nvfp4", codes, weight.codes, weight.scale, segments, weight.bias, x_scale, 1.0, scales, weight[1]
    )
    calls = []

    def through_public_function(
        a, b, a_scales, a_recipe, a_swizzle, b_scales, b_recipe, b_swizzle, *rest, out
    ):
        result = F.scaled_mm(
            a, b, a_scales, [*map(F.ScalingType, a_recipe)], b_scales, [*map(F.ScalingType, b_recipe)],
            [*map(F.SwizzleType, a_swizzle)], [*map(F.SwizzleType, b_swizzle)], *rest,
        )  # fmt: skip
        calls.append((result.shape, result.dtype) == (out.shape, out.dtype))

    monkeypatch.setattr(cublas, "_SHARES_NVFP4_SCALES", False)
    monkeypatch.setattr(torch_private, "block_scaled_mm", through_public_function)
    out = codes.new_empty((rows, columns), dtype=torch.bfloat16)
    cublas.run(product, out)
    assert calls == [True] * segments
    with pytest.raises(RuntimeError):  # the checks do run on this device
        cublas.run(product._replace(x=codes[:, :24]), out)


@pytest.mark.parametrize(("old_torch", "token_scales"), [(True, False), (False, True)])
def test_nvfp4_tensor_scales_stay_away_from_a_library_that_cannot_take_them(
    old_torch, token_scales, monkeypatch
):
    make = make_uncalibrated_case if token_scales else make_case
    x, weight = make(("nvfp4", "nvfp4"), (1, 77, 336), 144, torch.bfloat16)

    def library(a, b, a_scales, a_recipe, a_swizzle, b_scales, b_recipe, b_swizzle, bias, dtype, out):
        F.scaled_mm(
            *(each.to("meta") for each in (a, b)), [a_scales[0].to("meta")], [*map(F.ScalingType, a_recipe)],
            [b_scales[0].to("meta")], [*map(F.ScalingType, b_recipe)],
            [*map(F.SwizzleType, a_swizzle)], [*map(F.SwizzleType, b_swizzle)], bias, dtype,
        )  # fmt: skip
        pairs = (a, *a_scales), (b.t(), *b_scales)
        first, second = (formats.decode_nvfp4(*(t.view(torch.uint8) for t in pair)) for pair in pairs)
        out.copy_(first @ second.T)

    monkeypatch.setattr(cublas, "_SHARES_NVFP4_SCALES", old_torch)
    monkeypatch.setattr(torch_private, "block_scaled_mm", library)
    out = DENSE.allocate(x.codes, (1, 77, 144), torch.bfloat16)
    cublas.run(product_of(Call(x, weight, None, PLAIN, out, torch.bfloat16), "nvfp4"), out.dense[0])
    assert_agree(out.operand, reference(x, weight, torch.bfloat16))


def test_scale_layout_is_modelopts_swizzled_export(export):
    plain, swizzled = (
        load_file(export(name) / "diffusion_pytorch_model.safetensors")
        for name in ("wan_small_nvfp4", "wan_small_swizzled")
    )
    names = [name for name in plain if name.endswith(".weight_scale")]
    assert any(plain[name].shape == (plain[name].shape[0], 21) for name in names)  # K = 336 needs padding
    for name in names:
        assert torch.equal(formats.swizzle(plain[name].view(torch.uint8)), swizzled[name].view(torch.uint8))
