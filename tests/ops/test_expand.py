import pytest
import torch

from surgery import formats
from surgery.ops.expand import expand
from tests.ops.compare import both


def every_code_and_scale(rows, width):
    codes = torch.randint(
        256, (rows, width // 2), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    scales = (torch.arange(rows * width // 16) % 127).to(torch.uint8).view(rows, -1)
    return codes, formats.swizzle(scales)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_hold_every_product_exactly(device, dtype):
    codes = formats.pack_nibbles(torch.arange(16, dtype=torch.uint8).repeat(127, 4))
    scales = torch.arange(127, dtype=torch.uint8)[:, None].expand(127, 4)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    expected = torch.cat([sizes, -sizes]).repeat(4) * scales[:, :1].view(torch.float8_e4m3fn).double()
    found = expand(codes.to(device), formats.swizzle(scales).to(device), dtype)
    assert torch.equal(found.cpu().double(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (336, 384), (129, 576), (1560, 3072)])
def test_is_bit_exact(dtype, rows, width):
    codes, scales = every_code_and_scale(rows, width)
    assert torch.equal(*both(expand, codes, scales, dtype))
    if dtype != torch.uint8 and rows % 3 == 0:
        scale = formats.to_bits(torch.tensor([1e-3, 0.7, 3e-2]))
        assert torch.equal(*both(expand, codes, scales, dtype, scale=scale))
