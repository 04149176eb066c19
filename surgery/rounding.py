"""Rounds weights to FP8 or NVFP4 with no data, on the device that holds them.

Rows are independent, so a matrix may come in bands of any height. A CPU and a GPU give the same bytes:
every step is one correctly rounded FP32 operation, and sums are taken in a fixed order. Nothing here waits
for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.formats import BLOCK, E2M1_MAX, E4M3_MAX

# Rows and layers of zeros get the scale of this maximum, whose product with an input scale is still normal.
SMALLEST_MAXIMUM = 2.0**-40
# The block scales that are tried, in E4M3 codes from the one that maps the block's maximum to 6.
SEARCHED = range(-4, 8)
HEADROOM = 1.75  # the largest block starts at 256, and can still try scales up to 448
_LARGEST_E4M3 = 0x7E
_EXPONENT_BITS = 0x7F80_0000


def row_maxima(weight: Tensor) -> Tensor:
    """The largest magnitude in each row, FP32 `[N]`. It is not finite if any of the row is not."""
    return torch.maximum(weight.amax(1), -weight.amin(1)).float()


def fp8_scales(maxima: Tensor) -> Tensor:
    # Not a division: a GPU would multiply by the reciprocal where a CPU divides.
    return maxima.clamp(min=SMALLEST_MAXIMUM) * (1 / E4M3_MAX)


def nvfp4_scale(maxima: Tensor) -> Tensor:
    """The tensor scale `[1]` of the rows that have these maxima."""
    return maxima.amax(0, keepdim=True).clamp(min=SMALLEST_MAXIMUM) * (HEADROOM / (E2M1_MAX * E4M3_MAX))


def to_fp8(weight: Tensor, scales: Tensor) -> Tensor:
    """`[N, K]` to the codes `[N, K padded]`, with its rows' `fp8_scales`, under which none saturates."""
    codes = weight.to(torch.float32, copy=True).div_(scales[:, None]).to(torch.float8_e4m3fn)
    return _padded(codes.view(torch.uint8), formats.padded_width(weight.shape[1]))


def to_nvfp4(weight: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """`[N, K]` to the codes `[N, K padded / 2]` and the row-major block scales `[N, K / 16]`."""
    rows, columns = weight.shape
    blocks = weight.to(torch.float32, copy=True).div_(tensor_scale).reshape(-1, BLOCK)
    scales = _least_error_scales(blocks.T.contiguous().abs())
    codes = formats.encode_e2m1(blocks.div_(formats.decode_e4m3(scales)[:, None])).view(rows, columns)
    return _padded(formats.pack_nibbles(codes), formats.padded_width(columns) // 2), scales.view(rows, -1)


def _least_error_scales(sizes: Tensor) -> Tensor:
    """For each column of the magnitudes `[16, blocks]`, the E4M3 scale with the least squared error."""
    start = formats.encode_e4m3(sizes.amax(0) * (1 / E2M1_MAX)).to(torch.int16)
    offsets = torch.arange(SEARCHED.start, SEARCHED.stop, dtype=torch.int16, device=sizes.device)
    candidates = (start + offsets[:, None]).clamp_(1, _LARGEST_E4M3).to(torch.uint8)
    steps = formats.decode_e4m3(candidates)
    errors = torch.empty_like(steps)
    exact, rounded, binade = (torch.empty_like(sizes) for _ in range(3))
    for step, error in zip(steps, errors, strict=True):
        torch.div(sizes, step, out=exact)
        torch.clamp(exact, max=E2M1_MAX, out=rounded)
        torch.bitwise_and(rounded.view(torch.int32), _EXPONENT_BITS, out=binade.view(torch.int32))
        # Adding 2^22 times the binade pushes out all but one bit of the mantissa, as E2M1 has.
        rounded.add_(binade.clamp_(min=1), alpha=2**22).sub_(binade, alpha=2**22)
        squares = rounded.sub_(exact).square_()
        for half in (8, 4, 2):
            squares[:half].add_(squares[half : 2 * half])
        torch.add(squares[0], squares[1], out=error)
    best = errors.mul_(steps.square_()).min(0, keepdim=True).indices  # the first, among equals
    return candidates.gather(0, best)[0]


def _padded(codes: Tensor, width: int) -> Tensor:
    return codes.contiguous() if codes.shape[1] == width else F.pad(codes, (0, width - codes.shape[1]))
