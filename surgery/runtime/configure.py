"""Applies options to a loaded transformer. All that does not depend on the input is decided here."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from surgery.checkpoint.descriptors import Plan
from surgery.errors import OptionError
from surgery.ops.attention import MIN_TOKENS
from surgery.ops.expand import expand
from surgery.options import Options
from surgery.runtime import graphs
from surgery.runtime.attention import FusedAttention
from surgery.runtime.hooks import diffusers_hooks
from surgery.runtime.linear import PackedLinear
from surgery.runtime.sites import FusedBlock
from surgery.runtime.state import execution_device, prepare, resolve, runtime_of


def configure(model: nn.Module, **changes: Any) -> None:
    """Changes any of `load_transformer`'s options in place. If one is refused, nothing changes."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    runtime = runtime_of(model)
    options = runtime.options.changed(**changes)
    device, dtype = execution_device(model), model_dtype(model)
    check_options(runtime.plan, options, device, dtype)
    prepare(device, dtype, *runtime.choices(options))
    if options.weights != runtime.options.weights and _is_offloaded(model):
        raise OptionError(
            "Choose weights= before enabling offloading, which keeps its own list of the tensors."
        )
    if options.cuda_graph:
        graphs.enable(model)
    else:
        graphs.disable(model)
    apply_options(model, options)


def model_dtype(model: nn.Module) -> torch.dtype:
    return next(module.weight.dtype for module in model.modules() if isinstance(module, nn.RMSNorm))


def check_options(plan: Plan, options: Options, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses what this checkpoint or device cannot serve. Needs no weights."""
    mode = resolve(device, dtype, options.activations)
    if options.weights == "expanded" and device.type == "cuda" and mode != "fp8":
        raise OptionError(
            f"weights='expanded' serves only 'fp8' mode, and this GPU runs {mode!r}. Choose weights='packed'."
        )
    if options.attention == "fp8" and not plan.attention:
        raise OptionError(
            "attention='fp8' needs static Q/K/V scales, and this checkpoint has none. Calibrate them with "
            "`surgery quantize`, or with ModelOpt's attention quantizers (--quantize-mha). "
            "attention='int8' and attention='bf16' need no scales."
        )
    blocks = list(dict.fromkeys(site.block for site in plan.sites))
    for pattern in options.attention_exempt:
        if not any(fnmatchcase(block, pattern) for block in blocks):
            raise OptionError(f"attention_exempt: {pattern!r} matches none of {blocks[0]} ... {blocks[-1]}.")


def ignored_blocks(plan: Plan) -> set[str]:
    """The blocks that calibration left alone: no layer is packed, or those that are were ignored."""
    packed = {layer.name for layer in plan.layers if layer.quantize_input or not layer.calibrated}
    quantized: dict[str, bool] = defaultdict(bool)
    for site in plan.sites:
        quantized[site.block] |= not packed.isdisjoint(site.consumers)
    return {block for block, found in quantized.items() if not found}


def exemption(options: Options, block: str, ignored: bool, attention: nn.Module) -> str | None:
    """Why this module keeps BF16 attention although the options ask for 8 bits."""
    if ignored:
        return "the block is ignored"
    if any(fnmatchcase(block, pattern) for pattern in options.attention_exempt):
        return "listed in attention_exempt"
    if options.attention == "fp8" and "qkv_scale_bits" not in attention._parameters:
        return "the checkpoint has no Q/K/V scales for it"
    return None


def apply_options(model: nn.Module, options: Options) -> None:
    runtime = runtime_of(model)
    for linear in model.modules():
        if isinstance(linear, PackedLinear):
            _hold_expansion(linear, options.weights == "expanded")
    runtime.options = options
    ignored = ignored_blocks(runtime.plan)
    threshold = options.attention_min_tokens
    if threshold is None:
        threshold = 0 if options.attention == "bf16" else MIN_TOKENS[options.attention]

    for name, block in model.named_modules():
        if not isinstance(block, FusedBlock):
            continue
        apply_fusion(block, options)
        for attention in block.modules():
            if isinstance(attention, FusedAttention):
                exempt = exemption(options, name, name in ignored, attention)
                attention.kind, attention.min_tokens = "bf16" if exempt else options.attention, threshold


def apply_fusion(block: FusedBlock, options: Options) -> None:
    """The part of `apply_options` that `fuse` affects, for one block."""
    for site in block.sites.values():
        site.configure(options)
    for module in block.modules():
        if isinstance(module, PackedLinear):
            module.fuses_gelu = options.fuses_gelu(block.stream)


def _hold_expansion(linear: PackedLinear, wanted: bool) -> None:
    own: Any = linear._parameters
    if not wanted or linear.layer.format != "nvfp4" or linear.input_format("fp8")[0] is None:
        own["expanded"] = None
    elif own["expanded"] is None:
        own["expanded"] = nn.Parameter(
            expand(own["codes"], own["block_scales"], torch.uint8), requires_grad=False
        )


def _is_offloaded(model: nn.Module) -> bool:
    return any(
        getattr(getattr(module, "_hf_hook", None), "offload", False)
        or "group_offloading" in diffusers_hooks(module)
        for module in model.modules()
    )
