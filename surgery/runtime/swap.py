"""Rebuilds a stock transformer, still on the meta device, around a checkpoint's descriptors."""

import dataclasses
from collections import defaultdict
from typing import Any

from diffusers.hooks._helpers import TransformerBlockRegistry
from torch import nn

from surgery.checkpoint.descriptors import Plan
from surgery.errors import CheckpointError
from surgery.options import Options
from surgery.runtime import embedders, flux, wan
from surgery.runtime.linear import PackedLinear, Port, unloaded
from surgery.runtime.state import Runtime
from surgery.runtime.weight import refuse_merging

BLOCKS: dict[type, Any] = {**wan.BLOCKS, **flux.BLOCKS}

# Step caches look a block's exact class up here.
for _stock, _fused in BLOCKS.items():
    TransformerBlockRegistry.register(_fused, dataclasses.replace(TransformerBlockRegistry.get(_stock)))


def swap_modules(model: Any, plan: Plan, options: Options) -> None:
    runtime = model._surgery = Runtime(plan, options, model.config.attention_head_dim)
    sites = defaultdict(list)
    for site in plan.sites:
        sites[site.block].append(site)
    blocks = {name: module for name, module in model.named_modules() if type(module) in BLOCKS}
    if odd := sorted(blocks.keys() ^ sites.keys()):
        raise CheckpointError(
            f"The checkpoint and this {type(model).__name__} disagree on the block {odd[0]!r}. "
            "Load it with the class and the settings in its config.json."
        )

    modulating = {name for site in plan.sites if site.producer.kind == "silu" for name in site.consumers}
    dtype = model.proj_out.weight.dtype
    for layer in plan.layers:
        _place(model, PackedLinear(layer, runtime, dtype, modulates=layer.name in modulating))
    for attention in plan.attention:
        model.get_submodule(attention.name).qkv_scale_bits = unloaded(3)
    for name, block in blocks.items():
        BLOCKS[type(block)].adopt(block, runtime, sites[name])
    embedders.adopt(model)
    model.fuse_lora = refuse_merging  # before PEFT rescales or merges any layer


def _place(model: nn.Module, packed: PackedLinear) -> None:
    layer = packed.layer
    for index, segment in enumerate(layer.segments):
        if segment.name != layer.name:
            model.set_submodule(segment.name, Port(packed, index))
    parent, _, name = layer.name.rpartition(".")
    model.get_submodule(parent).add_module(name, packed)
