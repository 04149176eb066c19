"""The library's GEMMs, through torch: product and bias, with no epilogue."""

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from surgery import formats, torch_private
from surgery.ops.checks import aligned
from surgery.ops.gemm.problem import Product

_NVFP4_RECIPE = [ScalingType.BlockWise1x16.value, ScalingType.TensorWise.value]
_NVFP4_SWIZZLE = [SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value]


def run(product: Product, out: Tensor) -> None:
    """Writes `out` `[M, N]`, whose rows may be strided."""
    if product.operands == "dense":
        _dense(product, out)
    elif product.segments == 1:
        _scaled(product, out)
    else:
        for index, columns in enumerate(out.chunk(product.segments, 1)):
            _scaled(product.segment(index), columns)


def _dense(product: Product, out: Tensor) -> None:
    x, bias = product.x, product.bias
    w = (product.w if product.w.shape[1] == x.shape[1] else product.w[:, : x.shape[1]]).t()
    if product.w_scale is None:
        torch.mm(x, w, out=out) if bias is None else torch.addmm(bias, x, w, out=out)
        return
    # torch takes a 16-bit GEMM's alpha from the host only, so the accumulator leaves as FP32.
    shape = (product.segments, -1)
    sums = torch.mm(x, w, out_dtype=torch.float32).unflatten(1, shape)
    alpha = formats.from_bits(product.w_scale)[: product.segments, None]
    if product.x_scale is not None:
        alpha = alpha * formats.from_bits(product.x_scale) * product.factor
    if bias is None:
        torch.mul(sums, alpha, out=out.unflatten(1, shape))
    else:
        torch.addcmul(bias.view(shape), sums, alpha, out=out.unflatten(1, shape))


def _scaled(product: Product, out: Tensor) -> None:
    assert product.x_scale is not None and product.w_scale is not None
    # cuBLASLt wants the pointer to a scale aligned to 16 bytes.
    x_scale, w_scale = (formats.from_bits(aligned(scale[:1])) for scale in (product.x_scale, product.w_scale))
    if product.factor != 1:
        x_scale = x_scale * product.factor
    e4m3, e2m1 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
    if product.x_block_scales is None or product.w_block_scales is None:
        x, w = product.x.view(e4m3), product.w.view(e4m3).t()
        torch_private.scaled_mm(x, w, x_scale, w_scale, product.bias, None, out.dtype, True, out=out)
    else:
        torch_private.block_scaled_mm(
            product.x.view(e2m1), product.w.view(e2m1).t(),
            [product.x_block_scales.view(e4m3), x_scale], _NVFP4_RECIPE, _NVFP4_SWIZZLE,
            [product.w_block_scales.view(e4m3), w_scale], _NVFP4_RECIPE, _NVFP4_SWIZZLE,
            product.bias, out.dtype, out=out,
        )  # fmt: skip
