import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.gemv import gemv
from surgery.ops.records import Weight
from tests.ops.compare import DTYPES, both, error, moved, normal

INPUT_SCALE = formats.to_bits(torch.tensor([4 / 2688]))


def packed(rows, width, dtype):
    """Two segments with different scales, and rows whose block scales reach E4M3's subnormals."""
    dense = normal(rows, width, dtype=torch.float32) * torch.logspace(0, -5, rows)[:, None]
    codes, scales = formats.quantize_nvfp4(F.pad(dense, (0, -width % 64)), dense.abs().max() / 2688)
    scale = formats.to_bits(torch.tensor([1e-4, 3e-1]))
    return Weight(codes, formats.swizzle(scales), scale, normal(rows, dtype=dtype), uniform=False)


def test_it_is_a_linear_layer(device):
    x, weight, offset = normal(2, 336), packed(96, 336, torch.bfloat16), normal(6, 16, dtype=torch.float32)
    dense = formats.decode_nvfp4(weight.codes, weight.block_scales)[:, :336].double()
    dense *= formats.from_bits(weight.scale).repeat_interleave(48)[:, None]
    expected = F.silu(x).double() @ dense.T + weight.bias + offset.flatten()
    x, weight, offset, scale = moved((x, weight, formats.to_bits(offset), INPUT_SCALE), device)
    assert error(gemv(x, weight, silu=True, offset=offset).cpu(), expected) < 1e-4
    assert 0.01 < error(gemv(x, weight, silu=True, input_scale=scale, offset=offset).cpu(), expected) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "rows", "width"), [(1, 768, 3072), (3, 200, 336), (11, 48, 5120)])
def test_matches_the_reference(batch, rows, width, dtype):
    x, weight = normal(batch, width, dtype=dtype), packed(rows, width, dtype)
    assert error(*both(gemv, x, weight._replace(bias=None), silu=False, input_scale=INPUT_SCALE)) < 1e-5
    assert error(*both(gemv, x, weight, silu=True)) < 2e-4


def test_a_uniform_weight_has_its_first_scale_in_all_rows(device):
    x, weight = moved((normal(2, 336), packed(96, 336, torch.bfloat16)), device)
    expected = gemv(x, weight._replace(scale=weight.scale[:1].repeat(2)), silu=True)
    assert torch.equal(gemv(x, weight._replace(uniform=True), silu=True), expected)
    assert not torch.equal(gemv(x, weight, silu=True), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["codes", "block_scales", "scale", "bias"])
def test_a_half_moved_weight_is_refused(part):
    on_cpu = packed(96, 336, torch.bfloat16)
    x, weight = moved((normal(2, 336), on_cpu), "cuda")
    expected = gemv(x, weight, silu=True)
    with pytest.raises(KernelError, match="on cpu"):
        gemv(x, weight._replace(**{part: getattr(on_cpu, part)}), silu=True)
    assert torch.equal(gemv(x, weight, silu=True), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "rows", "width"), [(1, 768, 3072), (11, 200, 336)])
def test_fp8_weights_with_a_scale_for_each_row(device, batch, rows, width, dtype):
    codes = torch.randint(
        256, (rows, formats.padded_width(width)), generator=torch.Generator().manual_seed(0)
    )
    codes[0] &= 0x87  # only subnormals
    codes = torch.where(codes & 0x7F == 0x7F, 0, codes).to(torch.uint8)
    x, scales = normal(batch, width, dtype=dtype), torch.logspace(0, -3, rows)
    exact = x.double() @ formats.decode_e4m3(codes)[:, :width].double().T
    found = gemv(*moved((x, Weight(codes, None, formats.to_bits(scales), uniform=False)), device), silu=False)
    assert error(found.cpu() / scales, exact) < 1e-5 and error(found[:, 0].cpu(), exact[:, 0]) < 1e-4
