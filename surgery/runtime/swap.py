"""Rebuilds a stock transformer around its descriptors. The new modules' tensors are on the meta device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from surgery import families
from surgery.checkpoint.descriptors import CONDITIONING, Plan
from surgery.engine.decoded import refuse_merging
from surgery.engine.weights import unloaded
from surgery.errors import CheckpointError
from surgery.options import Options
from surgery.runtime import drift
from surgery.runtime.adopt import Bound, adopt
from surgery.runtime.from_pipe import keep_dtypes
from surgery.runtime.fusing import fuse_blocks
from surgery.runtime.generic_attention import GenericAttention, is_attention
from surgery.runtime.layout import find
from surgery.runtime.linear import MergedSlice, PackedLinear
from surgery.runtime.loaded import Loaded
from surgery.runtime.offload import LeavesToPinnedMemory


def swap_modules(model: Any, plan: Plan, options: Options, kept_in_fp32: Sequence[str]) -> None:
    linears = [segment.name for layer in plan.layers for segment in layer.segments]
    family = None if plan.family is None else families.family(plan.family)
    odd = {name for name in (*plan.blocks, *linears) if find(model, name) is None}
    if family is not None:
        odd |= {name for name, module in model.named_modules() if type(module) in family.blocks} ^ set(
            plan.blocks
        )
    if odd:
        raise CheckpointError(
            f"The checkpoint and this {type(model).__name__} disagree on the block or layer {min(odd)!r}. "
            "Load it with the class and the settings in its config.json."
        )

    drifted = frozenset() if family is None else drift.drifted_blocks(model, plan)
    block_classes = {name: type(find(model, name)) for name in plan.blocks}
    _place_layers(model, plan, set() if family else set(kept_in_fp32))
    for attention in plan.attention:
        find(model, attention.name).qkv_scale_bits = unloaded(3)
    if family is None:
        _intercept_attention(model, plan)
    else:
        fuse_blocks(model, plan, family, drifted)
    for child in model.children():
        if (
            list(child.children())
            and list(child.parameters())
            and not isinstance(child, nn.ModuleList | nn.Sequential | nn.ModuleDict | LeavesToPinnedMemory)
        ):
            adopt(child, LeavesToPinnedMemory)
    model._surgery = Loaded(plan, options, block_classes)
    keep_dtypes()
    model.fuse_lora = refuse_merging  # before PEFT rescales or merges any layer


def _place_layers(model: nn.Module, plan: Plan, kept_in_fp32: set[str]) -> None:
    modulating = {
        name for site in plan.sites if site.producer.kind in CONDITIONING for name in site.consumers
    }
    pieces: dict[str, dict[int, tuple[PackedLinear, int]]] = defaultdict(dict)  # by linear and first row
    for layer in plan.layers:
        dtype = find(model, layer.segments[0].name).weight.dtype
        in_fp32 = dtype != torch.float32 and not kept_in_fp32.isdisjoint(layer.name.split("."))
        dtype, exact = (torch.float32, "the model keeps it in FP32") if in_fp32 else (dtype, "")
        packed = PackedLinear(layer, dtype, modulates=layer.name in modulating, exact=exact)
        for index, segment in enumerate(layer.segments):
            if segment.name != layer.name:
                pieces[segment.name][segment.start] = packed, index
        parent, _, name = layer.name.rpartition(".")
        find(model, parent).add_module(name, packed)
    for name, runs in pieces.items():
        model.set_submodule(name, MergedSlice([runs[start] for start in sorted(runs)]))


def _intercept_attention(model: nn.Module, plan: Plan) -> None:
    for name in plan.blocks:
        for path, module in find(model, name).named_modules():
            if is_attention(module) and sum(map(is_attention, module.modules())) == 1:
                adopt(module, Bound, binding=GenericAttention(module, name, path))
