"""Whether a plan's descriptors fit each other and the model that they describe."""

from collections import Counter
from collections.abc import Iterator

from surgery.checkpoint.descriptors import Layer, Plan, Site
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.format.contents import site_scale
from surgery.checkpoint.format.tiles import BLOCK
from surgery.checkpoint.model.architecture import Architecture, Merge
from surgery.checkpoint.model.names import block_of, full_name

Faults = Iterator[tuple[str, str]]  # a name, and what is wrong with it


def descriptor_faults(plan: Plan, model: Architecture) -> Faults:
    blocks = set(plan.blocks)
    for block in sorted(blocks - {block_of(name, blocks) for name in model.shapes()}):
        yield block, "The model has no such block."
    yield from _layer_faults(plan, model)
    yield from _site_faults(plan, model)
    for attention in plan.attention:
        if attention.name not in model.attention:
            yield attention.name, "The model has no such attention module."


def _layer_faults(plan: Plan, model: Architecture) -> Faults:
    taken: Counter[str] = Counter()
    for layer in plan.layers:
        rows = Merge(layer.segments, layer.interleave)
        alone = model.alone(layer.name) if layer.name in model.linears else None
        if rows not in (alone, model.merges.get(layer.name)) or not rows.has_whole_runs:
            parts = [(segment.name, segment.start, segment.rows) for segment in layer.segments]
            yield (
                layer.name,
                f"The layer cannot be made of {brief(parts)}, interleaved by {layer.interleave}.",
            )
            continue
        for segment in layer.segments:
            taken[segment.name] += segment.rows
        if any(model.linears[linear][1] != layer.in_features for linear in rows.linears):
            yield layer.name, f"The model's linear does not have {layer.in_features} inputs."
        if any(model.keeps_bias(linear) != layer.bias for linear in rows.linears):
            yield layer.name, "A layer has a bias if its linears do, unless that is folded into a table."
        if rows.needs_row_scales and not layer.row_scales:
            yield layer.name, "Segments that are unequal or take turns need a scale for each row."
        if layer.rank < 0 or (layer.rank and rows != alone):
            yield layer.name, f"The layer cannot have rank {layer.rank}."
    for linear, count in taken.items():
        if count != model.linears[linear][0]:
            yield linear, "The linear is described twice, or only in part."
    for name, count in Counter(layer.name for layer in plan.layers).items():
        if count > 1:
            yield name, "The layer is described twice."


def _site_faults(plan: Plan, model: Architecture) -> Faults:
    layers, consumers = {layer.name: layer for layer in plan.layers}, model.consumers(plan.layers)
    remaining = {(site.block, site.role): site for site in model.sites}
    for site in plan.sites:
        name = full_name(site.block, site.role)
        if (expected := remaining.pop((site.block, site.role), None)) is None:
            yield name, "The model has no such site, or it is described twice."
        elif site.producer != expected.producer:
            yield name, f"Expected {expected.producer}, found {site.producer}."
        elif site.branch != expected.branch:
            yield name, f"Expected {expected.branch}, found {site.branch}."
        elif site.consumers != consumers[site.block, site.role]:
            yield name, f"The site cannot feed {brief(site.consumers)}."
        elif cause := _against_fusing(site, layers):
            yield name, cause
    for block, role in remaining:
        yield full_name(block, role), "The site has no descriptor."


def _against_fusing(site: Site, layers: dict[str, Layer]) -> str:
    for name in site.fused:
        layer = layers.get(name)
        if name not in site.consumers or layer is None or site.fused.count(name) > 1:
            return f"It is fused with {name}, which is not one of its packed consumers."
        if not layer.quantize_input or layer.smoothing or layer.rank:
            return f"It is fused with {name}, which needs unquantized input."
        if layer.in_features % BLOCK:
            return f"It is fused with {name}, whose width is no multiple of {BLOCK}."
        if layer.format != layers[site.fused[0]].format:
            return "It shares one quantized input between two formats."
        if layer.calibrated != layers[site.fused[0]].calibrated:
            return "It shares one quantized input between a static scale and a computed one."
    scale = site_scale(site.block, site.role, site.producer, [layers[name] for name in site.fused])
    return "" if site.scale == scale else f"Its scale should be {scale}, found {brief(site.scale)}."
