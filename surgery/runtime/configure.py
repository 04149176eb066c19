"""Applies options to a loaded transformer: each of its modules is given its `Precision`."""

import warnings
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from surgery import torch_private
from surgery.checkpoint.descriptors import Plan
from surgery.cuda import driver
from surgery.engine.precision import Precision, resolve, why_slower
from surgery.errors import OptionError
from surgery.ops.attention import MIN_TOKENS
from surgery.ops.selftest import CALIBRATED_NVFP4
from surgery.options import Options
from surgery.runtime import graphed_forward, sparse
from surgery.runtime.adopt import Bound, BoundBlock, binding_of
from surgery.runtime.binding import bind_attention
from surgery.runtime.decoder import checked_decoder, choose_decoder, vaes_of
from surgery.runtime.diffusers_private import KeepsMergedLayers
from surgery.runtime.linear import PackedLinear
from surgery.runtime.loaded import (
    execution_device,
    ignored_blocks,
    is_loaded,
    loaded,
    model_dtype,
    transformers_of,
)
from surgery.runtime.offload import is_offloaded


def configure(model: Any, *, decoder: str | None = None, **changes: Any) -> None:
    """Changes any of `load_transformer`'s options in place. If one is refused, nothing changes.

    `model` is a transformer, or a pipeline, which stands for every re-packed transformer in it.
    `decoder` is for a VAE, or a pipeline that has one.
    """
    decoder = checked_decoder(decoder, model)
    parts = [] if isinstance(model, nn.Module) else list(filter(is_loaded, transformers_of(model).values()))
    if not parts and (changes or decoder is None or not vaes_of(model)):
        parts = [model]
    for part, options in [(part, checked_options(part, changes)) for part in parts]:
        apply_options(part, options)
    if decoder is not None:
        choose_decoder(model, decoder)


def checked_options(model: nn.Module, changes: dict[str, Any]) -> Options:
    model = torch_private.uncompiled(model)
    options = loaded(model).options.changed(**changes)
    check_model(model, options, execution_device(model), model_dtype(model))
    return options


def check_model(model: nn.Module, options: Options, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses what this model cannot serve there. Needs its modules, but no weights."""
    state = loaded(model)
    check_options(state.plan, options, device, dtype)
    precision = precision_of(options, state.plan).on(device, dtype)
    for module in model.modules():  # refuses a kind of attention that the GPU lacks, or computes wrongly
        if isinstance(module, KeepsMergedLayers):
            binding = binding_of(module)
            chosen = sparse.sparse_of(options, state.plan, binding.block_name, *binding.attention_names)
            bind_attention(module, precision, options.attention, chosen)
    if options.weights != state.options.weights and is_offloaded(model):
        raise OptionError(
            "Choose weights= before enabling offloading, which keeps its own list of the tensors."
        )
    _warn_of_slow_modes(options, device)
    if options.cuda_graph:
        graphed_forward.GraphedForward(model).refuse_obstacles()


def apply_options(model: nn.Module, options: Options) -> None:
    """`options` have passed `check_model`."""
    model = torch_private.uncompiled(model)
    if options.cuda_graph:
        graphed_forward.enable(model)
    else:
        graphed_forward.disable(model)
    _apply(model, options)


def _warn_of_slow_modes(options: Options, device: torch.device) -> None:
    """Only of those that people choose for speed. `explain` also names those chosen for accuracy."""
    for option, value in (("activations", "nvfp4"), ("attention", "int8")):
        chosen = device.type == "cuda" and getattr(options, option) == value
        if chosen and (reason := why_slower(driver.capability(device.index or 0), option, value)):
            warnings.warn(f"{option}={value!r} is slower than the default: {reason}.", stacklevel=2)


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
    sparse.check_class(plan, options)
    for pattern in options.attention_exempt:
        if not any(fnmatchcase(block, pattern) for block in plan.blocks):
            span = " ... ".join(plan.blocks[:1] + plan.blocks[1:][-1:]) or "the model's blocks"
            raise OptionError(f"attention_exempt: {pattern!r} matches none of {span}.")


def precision_of(options: Options, plan: Plan, mlp_gelu: str | None = None) -> Precision:
    """`mlp_gelu` is the value of that option which selects a block of this kind alone."""
    threshold = options.attention_min_tokens
    selected = options.mlp_gelu in ("full", "1", mlp_gelu) or (mlp_gelu is None and options.mlp_gelu != "0")
    # A layer whose input stays unquantized needs no kernel that a calibrated one does not.
    kinds = {
        (each.format, each.row_scales, each.calibrated or not each.quantize_input) for each in plan.layers
    }
    return Precision(
        activations=options.activations,
        gemm=options.gemm,
        fuse=options.fuse,
        share_quantization=options.share_quantization,
        activation_in_gemm=options.fuse and selected and options.gemm != "cublas",
        attention=(),
        attention_min_tokens=MIN_TOKENS[options.attention] if threshold is None else threshold,
        stock_attention=options.stock_attention,
        layer_kinds=tuple(sorted(kinds)) or (CALIBRATED_NVFP4,),
    )


def exemption(options: Options, block: str, ignored: set[str], attention: nn.Module) -> str | None:
    """Why this module keeps 16-bit attention although the options ask for 8 bits."""
    if options.attention == "bf16":
        return None
    if options.exempts(block):
        return "listed in attention_exempt"
    if block in ignored:
        return "the block is ignored"
    if options.attention == "fp8" and "qkv_scale_bits" not in torch_private.parameters(attention):
        return "the checkpoint has no Q/K/V scales for it"
    return None


def _apply(model: nn.Module, options: Options) -> None:
    state = loaded(model)
    common, ignored = precision_of(options, state.plan), ignored_blocks(state.plan)

    def attending(precision: Precision, binding: Any, modules: list[nn.Module]) -> Precision:
        block = binding.block_name
        kinds = tuple("bf16" if exemption(options, block, ignored, m) else options.attention for m in modules)
        chosen = tuple(sparse.sparse_of(options, state.plan, block, name) for name in binding.attention_names)
        if not any(chosen):
            return precision._replace(attention=kinds)
        steps = sparse.dense_steps_of(options, state.plan, block)
        return precision._replace(attention=kinds, sparse=chosen, dense_steps=steps)

    for module in model.modules():
        binding = binding_of(module)
        if isinstance(module, PackedLinear):
            module.hold_expansion(options.weights == "expanded")
            binding.precision = common
        elif isinstance(module, BoundBlock):
            binding.replays = options.replay_launches and options.fuse
            attentions = [binding.layout.skipped[path] for path in binding.layout.attentions]
            own = precision_of(options, state.plan, binding.block.mlp_gelu)
            binding.precision = attending(own, binding, attentions)
        elif isinstance(module, Bound):
            binding.precision = attending(common, binding, [module])
    if options.is_sparse:
        sparse.follow_calls(model)
    state.options = options
