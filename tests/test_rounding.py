"""Rounding weights without data, against a search in FP64 that shares no code with it."""

import pytest
import torch

from surgery import formats, rounding

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(1, 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def heavy_tailed(rows=96, columns=208):
    """With outliers, rows of every size down to subnormal block scales, and a row and a block of zeros."""
    rng = torch.Generator().manual_seed(0)
    weight = torch.randn(rows, columns, generator=rng) * torch.randn(rows, columns, generator=rng).exp()
    weight *= torch.logspace(0, -6, rows)[:, None]
    weight[3], weight[4, :16] = 0, 0
    return weight


def nvfp4(weight):
    scale = rounding.nvfp4_scale(rounding.row_maxima(weight))
    return *rounding.to_nvfp4(weight, scale), scale


def fp8(weight):
    scales = rounding.fp8_scales(rounding.row_maxima(weight))
    return rounding.to_fp8(weight, scales), scales


def test_no_block_scale_at_all_does_much_better():
    weight = heavy_tailed()
    codes, block_scales, scale = nvfp4(weight)
    decoded = formats.decode_nvfp4(codes, formats.swizzle(block_scales))[:, : weight.shape[1]] * scale
    ours = (decoded - weight).double().view(-1, 16).square().sum(1)
    grid = (E4M3[:, None] * E2M1 * scale.double())[:, None, None]
    errors = (weight.double().abs().view(1, -1, 16, 1) - grid).abs().amin(3).square().sum(2)
    assert (ours <= errors.gather(0, block_scales.view(1, -1).long() - 1)[0] * 1.0001).all()  # nearest codes
    assert (ours <= errors.amin(0) * 1.0001).double().mean() > 0.99


def test_fp8_fills_each_rows_range_and_never_saturates():
    weight = heavy_tailed()
    codes, scales = fp8(weight)
    values = formats.decode_e4m3(codes)
    assert values.abs().amax(1).tolist() == [448 * (row != 3) for row in range(len(weight))]
    slack = torch.maximum(weight.abs() / 16, scales[:, None] / 1024)  # half a step, normal or subnormal
    assert ((values[:, : weight.shape[1]] * scales[:, None] - weight).abs() <= slack * 1.0001).all()


@pytest.mark.parametrize("encode", [fp8, nvfp4])
@pytest.mark.parametrize("largest", [0, 1e-44, 3e38])
def test_scales_are_normal_numbers_whatever_the_weights(encode, largest):
    weight = heavy_tailed()
    weight = weight / weight.abs().max() * largest
    given = weight.clone()
    scales = encode(weight)[-1]
    assert scales.isfinite().all() and (scales >= torch.finfo().tiny).all() and torch.equal(weight, given)


@pytest.mark.gpu
@pytest.mark.parametrize("encode", [fp8, nvfp4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gpu_gives_the_same_bytes(encode, dtype):
    weight = heavy_tailed(1000, 2064).to(dtype)
    for on_gpu, on_cpu in zip(encode(weight.cuda()), encode(weight), strict=True):
        assert torch.equal(on_gpu.cpu(), on_cpu)
