# mypy: ignore-errors
"""The matrix product of the Triton kernels."""

import triton
import triton.language as tl

# On these GPUs a plain FP8 product runs at half rate, and a block-scaled one at the full rate.
UNIT_SCALED_FP8 = (120, 121)


@triton.jit
def dot(a, b, acc, UNIT_SCALES: tl.constexpr):
    """`a @ b + acc`. UNIT_SCALES takes E4M3 operands through the block-scaled instruction."""
    if UNIT_SCALES and a.dtype.is_fp8():
        one: tl.constexpr = 127  # in E8M0
        a_scales = tl.full((a.shape[0], a.shape[1] // 32), one, tl.uint8)
        b_scales = tl.full((b.shape[1], b.shape[0] // 32), one, tl.uint8)
        acc = tl.dot_scaled(a, a_scales, "e4m3", b, b_scales, "e4m3", acc)
    else:
        acc = tl.dot(a, b, acc)
    return acc
