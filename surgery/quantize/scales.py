"""Settles the NVFP4 scales of calibrated linears: shared among q, k and v, then searched block by block.

The search is ModelOpt's, which tries all 126 E4M3 scales on each block. Its `mse` and `local_hessian`
algorithms are not used to run it: they search before q, k and v share a tensor scale, so the export rounds
the results again; they need the weights on a GPU; and the second runs every prompt twice.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surgery.formats import BLOCK, E2M1_MAX

# Of a block's mean input energy. Without it, weights whose inputs were idle in calibration could be wiped.
DAMPING = 0.01


def share_scales(readers: list[list[nn.Module]], names: Mapping[nn.Module, str]) -> None:
    """Gives one scale to the projections in `names` that read one tensor for one attention."""
    from modelopt.torch.export.diffusers_utils import get_qkv_group_key, is_qkv_projection
    from modelopt.torch.export.quant_utils import preprocess_linear_fusion

    groups = defaultdict(list)
    for tensor, layers in enumerate(readers):
        for layer in layers:
            if layer in names and is_qkv_projection(names[layer]):
                groups[tensor, get_qkv_group_key(names[layer])].append(layer)
    for group in groups.values():
        preprocess_linear_fusion(group)


@torch.no_grad()
def search_block_scales(layer: Any, hessians: Tensor | None, device: torch.device) -> None:
    """Fixes each block's scale at the one with the least error: in the output if `hessians` are given."""
    from modelopt.torch.quantization.calib import NVFP4MSECalibrator
    from modelopt.torch.quantization.nn import NVFP4StaticQuantizer

    quantizer = layer.weight_quantizer
    blocks, tensor_range = layer.weight.to(device).reshape(-1, BLOCK), quantizer.amax.float().to(device)
    metric = None if hessians is None else _damped(hessians)
    # On a GPU its Triton kernel reads `hessian`; elsewhere it calls the two functions.
    search = NVFP4MSECalibrator(
        amax=blocks.abs().amax(1, keepdim=True),
        global_amax=tensor_range,
        axis=0,
        hessian=metric,
        quant_func=_rounded,
        error_func=None if metric is None else functools.partial(_output_error, metric),
    )
    search.collect(blocks)

    quantizer.reset_amax()
    quantizer.block_sizes = quantizer.block_sizes | {"type": "static"}
    NVFP4StaticQuantizer.from_tensor_quantizer(quantizer, tensor_range.to(layer.weight.device))
    quantizer.amax = search.compute_amax().to(layer.weight.device)


def _damped(hessians: Tensor) -> Tensor:
    energy = hessians.diagonal(dim1=1, dim2=2).mean(1).clamp(min=torch.finfo(torch.float32).tiny)
    return hessians / energy.view(-1, 1, 1) + DAMPING * torch.eye(BLOCK, device=hessians.device)


def _rounded(blocks: Tensor, ranges: Tensor) -> Tensor:
    """To the nearest E2M1 value, whose spacing is 0.5 below 2, 1 below 4, and 2 above."""
    scales = ranges / E2M1_MAX
    values = (blocks / scales).clamp_(-E2M1_MAX, E2M1_MAX)
    spacing = values.abs().div_(2).floor_().clamp_(0.5, 2)
    return values.div_(spacing).round_().mul_(spacing).mul_(scales)


def _output_error(hessians: Tensor, blocks: Tensor, rounded: Tensor) -> Tensor:
    """Terms that sum, along each block, to dᵀHd for its error d."""
    error = (blocks - rounded).view(-1, len(hessians), BLOCK)
    return (error * torch.einsum("rbi,bij->rbj", error, hessians)).reshape_as(blocks)
