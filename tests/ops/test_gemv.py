import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.ops.gemv import gemv
from surgery.ops.operand import Weight
from tests.ops.compare import DTYPES, both, error, moved, normal


def packed(rows, width, dtype):
    """Two segments with different scales, and rows whose block scales reach E4M3's subnormals."""
    dense = normal(rows, width, dtype=torch.float32) * torch.logspace(0, -5, rows)[:, None]
    codes, scales = formats.quantize_nvfp4(F.pad(dense, (0, -width % 64)), dense.abs().max() / 2688)
    weight_scale, input_scale = torch.tensor([1e-4, 3e-1]), torch.tensor([4 / 2688])
    bits = map(formats.to_bits, (weight_scale, input_scale, weight_scale * input_scale))
    return Weight(codes, formats.swizzle(scales), *bits, normal(rows, dtype=dtype), uniform=False)


def test_it_is_a_linear_layer(device):
    x, weight, offset = normal(2, 336), packed(96, 336, torch.bfloat16), normal(6, 16, dtype=torch.float32)
    dense = formats.decode_nvfp4(weight.codes, weight.block_scales)[:, :336].double()
    dense *= formats.from_bits(weight.weight_scale).repeat_interleave(48)[:, None]
    expected = F.silu(x).double() @ dense.T + weight.bias + offset.flatten()
    x, weight, offset = moved((x, weight, formats.to_bits(offset)), device)
    assert error(gemv(x, weight, silu=True, quantize=False, offset=offset).cpu(), expected) < 1e-4
    assert 0.01 < error(gemv(x, weight, silu=True, quantize=True, offset=offset).cpu(), expected) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "rows", "width"), [(1, 768, 3072), (3, 200, 336), (11, 48, 5120)])
def test_matches_the_reference(batch, rows, width, dtype):
    x, weight = normal(batch, width, dtype=dtype), packed(rows, width, dtype)
    assert error(*both(gemv, x, weight._replace(bias=None), silu=False, quantize=True)) < 1e-5
    assert error(*both(gemv, x, weight, silu=True, quantize=False)) < 2e-4
