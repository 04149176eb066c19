"""Rebuilds a stock transformer around its descriptors. The new modules' tensors are on the meta device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from surgery import families
from surgery.checkpoint.descriptors import Layer, Plan, Site
from surgery.engine.decoded import refuse_merging
from surgery.engine.sites import unsupported
from surgery.engine.weights import unloaded
from surgery.errors import CheckpointError
from surgery.options import Options
from surgery.runtime.adopt import Bound, BoundBlock, adopt
from surgery.runtime.diffusers_private import KeepsMergedLayers
from surgery.runtime.from_pipe import keep_dtypes
from surgery.runtime.fused import FusedBinding
from surgery.runtime.generic_attention import GenericAttention, is_attention
from surgery.runtime.layout import find, layout_of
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

    block_classes = {name: type(find(model, name)) for name in plan.blocks}
    modulating = {name for site in plan.sites if site.producer.kind == "silu" for name in site.consumers}
    for layer in plan.layers:
        fp32 = family is None and not set(kept_in_fp32).isdisjoint(layer.name.split("."))
        _place(model, layer, layer.name in modulating, fp32)
    for attention in plan.attention:
        find(model, attention.name).qkv_scale_bits = unloaded(3)
    if family is None:
        _intercept_attention(model, plan)
    else:
        _fuse_blocks(model, plan, family)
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


def _place(model: nn.Module, layer: Layer, modulates: bool, fp32: bool) -> None:
    if (
        layer.interleave
        or len({segment.rows for segment in layer.segments}) > 1
        or any(s.start for s in layer.segments)
    ):
        raise _too_new(layer.name, "interleaved, unequal or partial segments")
    dtype = find(model, layer.segments[0].name).weight.dtype
    exact = "the model keeps it in FP32" if fp32 and dtype != torch.float32 else ""
    packed = PackedLinear(layer, torch.float32 if exact else dtype, modulates=modulates, exact=exact)
    for index, segment in enumerate(layer.segments):
        if segment.name != layer.name:
            model.set_submodule(segment.name, MergedSlice(packed, index))
    parent, _, name = layer.name.rpartition(".")
    find(model, parent).add_module(name, packed)


def _intercept_attention(model: nn.Module, plan: Plan) -> None:
    for name in plan.blocks:
        for path, module in find(model, name).named_modules():
            if is_attention(module) and sum(map(is_attention, module.modules())) == 1:
                adopt(module, Bound, binding=GenericAttention(module, name, path))


def _fuse_blocks(model: nn.Module, plan: Plan, family: families.Family) -> None:
    sites: dict[str, list[Site]] = defaultdict(list)
    for site in plan.sites:
        if missing := unsupported(site):
            raise _too_new(f"{site.block}.{site.role}", missing)
        sites[site.block].append(site)
        if site.scale is not None:
            _register(model, site.scale, 1)
        if site.producer.module is not None:
            find(model, site.producer.module).eps = site.producer.eps  # so that the stock forward agrees
    kinds = {name: family.blocks[type(find(model, name))] for name in plan.blocks}
    for module in model.modules():
        if type(module) in family.mixins:
            adopt(module, family.mixins[type(module)])
    for table in {site.producer.table for site in plan.sites if site.producer.table}:
        owner = find(model, table.rpartition(".")[0])
        _register(model, table, *owner.drop_folded())

    for name, kind in kinds.items():
        block, layers = (
            find(model, name),
            [layer for layer in plan.layers if layer.name.startswith(f"{name}.")],
        )
        for path, function in kind.attentions.items():
            layout = layout_of(find(block, path), f"{name}.{path}", sites[name], layers, {path: ""})
            adopt(find(block, path), Bound, KeepsMergedLayers, binding=FusedBinding(function, layout, name))
        layout = layout_of(block, name, sites[name], layers, {path: path for path in kind.attentions})
        adopt(block, BoundBlock, binding=FusedBinding(kind.function, layout, name, kind))


def _register(model: nn.Module, path: str, *shape: int) -> None:
    owner, _, name = path.rpartition(".")
    find(model, owner).register_parameter(name, unloaded(*shape))


def _too_new(name: str, feature: str) -> CheckpointError:
    return CheckpointError(f"{name} uses {feature}, which this version cannot run. Upgrade dit-surgery.")
