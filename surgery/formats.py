"""The number formats, in plain PyTorch: the specification that packer and kernels share.

Every scale multiplies:

    NVFP4   value = E2M1 code x E4M3 block scale x FP32 tensor scale, in blocks of 16 along K
    E4M3    value = E4M3 code x FP32 tensor scale

Codes and block scales are held as uint8 and tensor scales as int32, which no dtype cast touches.
Quantizing divides and rounds to nearest even, as ModelOpt's fake quantization does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 16
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Blackwell's GEMMs read block scales in tiles of 128 rows by 4 blocks, so K is padded to 64.
TILE_ROWS = 128
TILE_COLUMNS = 4 * BLOCK
# code x block scale reaches 2688. The next power of two that brings it inside E4M3:
EXPANSION_DIVISOR = 8.0
LARGEST = {"e4m3": E4M3_MAX, "nvfp4": E2M1_MAX * E4M3_MAX}  # in units of the tensor scale
SMALLEST_RANGE = 2.0**-64  # so that a token of zeros has a scale to divide by


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def padded_width(width: int) -> int:
    return round_up(width, TILE_COLUMNS)


def block_scale_shape(rows: int, width: int) -> tuple[int, int]:
    """The shape of the swizzled block scales of a `[rows, width]` matrix."""
    return round_up(rows, TILE_ROWS), padded_width(width) // BLOCK


def to_bits(values: Tensor) -> Tensor:
    return values.float().contiguous().view(torch.int32)


def from_bits(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def swizzle(scales: Tensor) -> Tensor:
    """Row-major uint8 `[rows, blocks]` to the zero-padded 128x4 tile order of CUTLASS and cuBLASLt."""
    rows, blocks = block_scale_shape(scales.shape[0], scales.shape[1] * BLOCK)
    padded = F.pad(scales, (0, blocks - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.reshape(rows // TILE_ROWS, 4, 32, blocks // 4, 4).transpose(1, 3).reshape(rows, blocks)


def unswizzle(scales: Tensor) -> Tensor:
    """The inverse of `swizzle`; the padding stays."""
    rows, blocks = scales.shape
    return scales.reshape(rows // TILE_ROWS, blocks // 4, 32, 4, 4).transpose(1, 3).reshape(rows, blocks)


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 `[..., K]` to `[..., K/2]`, the even column in the low nibble."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def encode_e2m1(values: Tensor) -> Tensor:
    """FP32 to codes 0-15, saturating at 6. The code is a concave function of the magnitude."""
    size = values.abs().nan_to_num(E2M1_MAX).clamp(max=E2M1_MAX)
    code = torch.minimum(torch.minimum((2 * size).round(), size.round() + 2), (size / 2).round() + 4)
    return code.to(torch.uint8) | (values.signbit().to(torch.uint8) << 3)


def decode_e2m1(codes: Tensor) -> Tensor:
    code = (codes & 7).float()
    size = torch.maximum(torch.maximum(code / 2, code - 2), 2 * code - 8)
    return torch.where(codes > 7, -size, size)


def encode_e4m3(values: Tensor) -> Tensor:
    """FP32 to E4M3 bytes, saturating at 448 (older torch casts larger values to NaN)."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def token_scales(values: Tensor, format: str) -> Tensor:
    """FP32 `[...]` for `[..., K]`: the scale that takes each row's largest magnitude to the format's."""
    return values.abs().amax(-1).float().clamp(min=SMALLEST_RANGE) * (1 / LARGEST[format])


def quantize_nvfp4(values: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """`[..., K]` to packed codes `[..., K/2]` and row-major block scales `[..., K/16]`, unpadded.

    `tensor_scale` is one value, or `[..., 1]`. A block whose scale rounds to zero gets zero codes; a NaN
    makes its block's scale NaN.
    """
    blocks = values.float().unflatten(-1, (-1, BLOCK))
    scales = encode_e4m3(blocks.abs().amax(-1) / (E2M1_MAX * tensor_scale))
    step = (decode_e4m3(scales) * tensor_scale).unsqueeze(-1)
    codes = encode_e2m1(blocks / torch.where(step > 0, step, torch.inf))
    return pack_nibbles(codes.flatten(-2)), scales


def decode_nvfp4(packed: Tensor, swizzled_scales: Tensor) -> Tensor:
    """Packed `[rows, K/2]` to FP32 `[rows, K]` holding code x block scale, without the tensor scale."""
    every_byte = torch.arange(256, dtype=torch.uint8, device=packed.device).unsqueeze(-1)
    pairs = F.embedding(packed.int(), decode_e2m1(unpack_nibbles(every_byte)))
    blocks = pairs.flatten(-2).unflatten(-1, (-1, BLOCK))
    scales = decode_e4m3(unswizzle(swizzled_scales)[: blocks.shape[0], : blocks.shape[1]])
    return (blocks * scales.unsqueeze(-1)).flatten(-2)
