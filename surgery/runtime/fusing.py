"""Gives a stock model's blocks their family's functions, and the tensors that their sites name."""

from collections import defaultdict
from collections.abc import Collection

from torch import nn

from surgery import formats
from surgery.checkpoint.descriptors import Layer, Plan, Site
from surgery.engine.weights import unloaded
from surgery.families import Family
from surgery.ops.qk import takes_heads
from surgery.runtime.adopt import Bound, BoundBlock, adopt
from surgery.runtime.binding import head_dim_of, qk_norms_of
from surgery.runtime.diffusers_private import KeepsMergedLayers
from surgery.runtime.fused import FusedBinding
from surgery.runtime.generic_attention import GenericAttention
from surgery.runtime.layout import Layout, find, layout_of, norms_of

_DRIFT = "it no longer computes what the fused block does"


def fuse_blocks(model: nn.Module, plan: Plan, family: Family, drifted: Collection[type]) -> None:
    """Modules of the `drifted` classes keep to their stock `forward`."""
    sites: dict[str, list[Site]] = defaultdict(list)
    for site in plan.sites:
        sites[site.block].append(site)
        if site.scale is not None:
            _register(model, site.scale, 1)
    for norm in norms_of(plan.sites):
        find(model, str(norm.module)).eps = norm.eps  # so that the stock forward agrees
    classes = {name: type(find(model, name)) for name in plan.blocks}
    for module in model.modules():
        kind = type(module)  # a block that has drifted still needs its mixin, for its folded table
        if kind in family.mixins and (kind in family.blocks or kind not in drifted):
            adopt(module, family.mixins[kind])
    for table in {site.producer.table for site in plan.sites if site.producer.table}:
        _register(model, table, *find(model, table.rpartition(".")[0]).drop_folded())
    for name, stock in classes.items():
        layers = [layer for layer in plan.layers if layer.name.startswith(f"{name}.")]
        _fuse(find(model, name), name, family, stock, sites[name], layers, stock in drifted)


def _fuse(
    block: nn.Module,
    name: str,
    family: Family,
    stock: type,
    sites: list[Site],
    layers: list[Layer],
    drifted: bool,
) -> None:
    kind, standalone = family.blocks[stock], []
    for path, function in kind.attentions.items():
        module = find(block, path)
        if function is None or drifted:
            adopt(module, Bound, KeepsMergedLayers, binding=GenericAttention(module, name, path))
            continue
        own = layout_of(module, f"{name}.{path}", sites, layers, {path: ""}, (), family.processors)
        own = own._replace(unfit=_unfit(module, own))
        adopt(module, Bound, KeepsMergedLayers, binding=FusedBinding(function, own, name))
        standalone.append(path)
    attentions = {path: path for path in kind.attentions}
    layout = layout_of(block, name, sites, layers, attentions, tuple(standalone), family.processors)
    layout = layout._replace(drift=_DRIFT * drifted, unfit=_unfit(block, layout))
    adopt(block, BoundBlock, binding=FusedBinding(kind.function, layout, name, kind))


def _unfit(root: nn.Module, layout: Layout) -> str:
    """Sizes that the fused kernels do not take. Published models have none."""
    for site in layout.sites:
        width = layout.widths[site.role]
        if width % formats.BLOCK and site.producer.kind != "swiglu":
            return f"{site.role} is {width} wide, which is no multiple of {formats.BLOCK}"
    for module in (find(root, path) for path in layout.attentions.values()):
        head_dim = head_dim_of(module)
        for group in (norm.weight.numel() for norm in qk_norms_of(module).values()):
            if not takes_heads(group if group > head_dim else 2 * head_dim, group, head_dim):
                return f"the QK kernel takes no heads of {head_dim}"
    return ""


def _register(model: nn.Module, path: str, *shape: int) -> None:
    owner, _, name = path.rpartition(".")
    find(model, owner).register_parameter(name, unloaded(*shape))
