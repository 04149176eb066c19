"""The library's GEMMs, through torch: product and bias, with no epilogue."""

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from surgery import formats, torch_private
from surgery.cuda.constants import constant
from surgery.ops.checks import aligned
from surgery.ops.gemm.problem import Product

_E4M3, _E2M1 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
_NVFP4_RECIPE = [ScalingType.BlockWise1x16.value, ScalingType.TensorWise.value]
_NVFP4_SWIZZLE = [SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value]
# Before 2.14, torch keeps the tensor scales of an NVFP4 product in one buffer for the whole process,
# where two streams or GPUs can swap them.
_SHARES_NVFP4_SCALES = torch.__version__ < "2.14"


def applies_scales(operands: str, vectors: bool) -> bool:
    """If not, the sums leave as FP32 and are scaled in another pass. `vectors`: token or row scales."""
    return not vectors and (operands == "e4m3" or (operands == "nvfp4" and not _SHARES_NVFP4_SCALES))


def run(product: Product, out: Tensor) -> None:
    """Writes `out` `[M, N]`, whose rows may be strided."""
    if product.w_scale is None:
        x, w, bias = product.x, _matching(product), product.bias
        torch.mm(x, w, out=out) if bias is None else torch.addmm(bias, x, w, out=out)
    elif not applies_scales(product.operands, product.token_scales or product.row_scales):
        _scale_sums(product, _sums(product), out)
    elif product.segments == 1:
        _scaled(product, out)
    else:
        for index, columns in enumerate(out.chunk(product.segments, 1)):
            _scaled(product.segment(index), columns)


def _matching(product: Product) -> Tensor:
    """`w.T`, without the padding that a 16-bit `x` lacks."""
    depth = product.x.shape[1]
    return (product.w if product.w.shape[1] == depth else product.w[:, :depth]).t()


def _sums(product: Product) -> Tensor:
    x, w = product.x, product.w
    if product.operands == "dense":
        return torch.mm(x, _matching(product), out_dtype=torch.float32)
    sums = x.new_empty((len(x), len(w)), dtype=torch.float32)
    if product.x_block_scales is None or product.w_block_scales is None:
        one = constant(x.device, 1.0)
        torch_private.scaled_mm(
            x.view(_E4M3), w.view(_E4M3).t(), one, one, None, None, sums.dtype, True, out=sums
        )
    else:
        torch_private.block_scaled_mm(
            x.view(_E2M1), w.view(_E2M1).t(),
            [product.x_block_scales.view(_E4M3)], _NVFP4_RECIPE[:1], _NVFP4_SWIZZLE[:1],
            [product.w_block_scales.view(_E4M3)], _NVFP4_RECIPE[:1], _NVFP4_SWIZZLE[:1],
            None, sums.dtype, out=sums,
        )  # fmt: skip
    return sums


def _scale_sums(product: Product, sums: Tensor, out: Tensor) -> None:
    assert product.w_scale is not None
    shape, alpha = (product.segments, -1), formats.from_bits(product.w_scale)
    alpha = alpha if product.row_scales else alpha[: product.segments, None]
    if product.x_scale is not None and product.token_scales:
        sums *= formats.from_bits(product.x_scale).view(-1, 1)
        alpha = alpha * product.factor
    elif product.x_scale is not None:
        alpha = alpha * formats.from_bits(product.x_scale) * product.factor
    sums, out = sums.unflatten(1, shape), out.unflatten(1, shape)
    if product.bias is None:
        torch.mul(sums, alpha, out=out)
    else:
        torch.addcmul(product.bias.view(shape), sums, alpha, out=out)


def _scaled(product: Product, out: Tensor) -> None:
    assert product.x_scale is not None and product.w_scale is not None
    # cuBLASLt wants the pointer to a scale aligned to 16 bytes.
    x_scale, w_scale = (formats.from_bits(aligned(scale[:1])) for scale in (product.x_scale, product.w_scale))
    if product.factor != 1:
        x_scale = x_scale * product.factor
    if product.x_block_scales is None or product.w_block_scales is None:
        x, w = product.x.view(_E4M3), product.w.view(_E4M3).t()
        torch_private.scaled_mm(x, w, x_scale, w_scale, product.bias, None, out.dtype, True, out=out)
    else:
        torch_private.block_scaled_mm(
            product.x.view(_E2M1), product.w.view(_E2M1).t(),
            [product.x_block_scales.view(_E4M3), x_scale], _NVFP4_RECIPE, _NVFP4_SWIZZLE,
            [product.w_block_scales.view(_E4M3), w_scale], _NVFP4_RECIPE, _NVFP4_SWIZZLE,
            product.bias, out.dtype, out=out,
        )  # fmt: skip
