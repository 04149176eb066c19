"""Decides, layer by layer, what merges and what is fused, and records why the rest is not."""

import numpy as np

from surgery.checkpoint.descriptors import Attention, Layer, Plan, Site
from surgery.checkpoint.format.contents import site_scale
from surgery.checkpoint.model.architecture import Merge, UnplannedSite
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.source.transformer import Source


def make_plan(source: Source) -> Plan:
    model = source.model
    merged: dict[str, dict[str, Merge]] = {}  # the layers that take a linear's rows
    notes: dict[str, str] = {}  # an obstacle is reported at the site that the would-be members read
    for name, merge in model.merges.items():
        if not (obstacle := _against_merging(source, merge)):
            for linear in merge.linears:
                merged.setdefault(linear, {})[name] = merge
        elif any(linear in source.packed for linear in merge.linears):
            members = ", ".join(linear.rpartition(".")[2] for linear in merge.linears)
            outcome = "are not merged" if len(merge.linears) > 1 else "is not rearranged"
            notes[merge.linears[0]] = f"{members} {outcome}: {obstacle}"
    order = {block: position for position, block in enumerate(model.blocks)}
    layers: dict[str, Layer] = {}
    for linear in sorted(source.packed, key=lambda name: order.get(block_of(name, order), -1)):
        for name, merge in merged.get(linear, {linear: model.alone(linear)}).items():
            layers[name] = _layer(source, name, merge)
    consumers = model.consumers(layers.values())
    sites = tuple(
        _site(source, site, consumers[site.block, site.role], layers, notes) for site in model.sites
    )
    modules = sorted(source.amax, key=lambda name: (order.get(block_of(name, order), -1), name))
    attention = tuple(Attention(name, tuple(source.amax[name].tolist())) for name in modules)
    return Plan(
        model.model_class, model.family, tuple(model.blocks), tuple(layers.values()), sites, attention
    )


def _against_merging(source: Source, merge: Merge) -> str:
    members = merge.linears
    if not all(name in source.packed for name in members):
        return "only some are quantized"
    linears = [source.packed[name] for name in members]
    if len({name in source.ignored for name in members}) > 1:
        return "only some are ignored"
    if len({source.model.keeps_bias(name) for name in members}) > 1:
        return "only some have a bias"
    if len({linear.format for linear in linears}) > 1:
        return "their formats differ"
    if any(linear.low_rank for linear in linears):
        return "they have low-rank branches" if len(members) > 1 else "it has a low-rank branch"
    if len({None if linear.smoothing is None else linear.smoothing.tobytes() for linear in linears}) > 1:
        return "their pre_quant_scale differs"
    if len({linear.input_scale for linear in linears}) > 1:
        return "their input scales differ"
    return ""


def _layer(source: Source, name: str, merge: Merge) -> Layer:
    member = merge.linears[0]
    first = source.packed[member]
    reason = "ignored" if member in source.ignored else ""
    scales = [source.packed[segment.name].weight_scales(segment) for segment in merge.segments]
    return Layer(
        name=name,
        format=first.format,
        in_features=source.model.linears[member][1],
        segments=merge.segments,
        bias=source.model.keeps_bias(member),
        calibrated=first.input_scale is not None,
        quantize_input=not reason,
        uniform=all((part == scales[0][0]).all() for part in scales),
        smoothing=first.smoothing is not None,
        rank=first.low_rank[0].shape[0] if first.low_rank else 0,
        row_scales=any(source.packed[linear].weight_scale.size > 1 for linear in merge.linears),
        interleave=merge.interleave,
        reason=reason,
    )


def _site(
    source: Source,
    site: UnplannedSite,
    consumers: tuple[str, ...],
    layers: dict[str, Layer],
    notes: dict[str, str],
) -> Site:
    fused: list[Layer] = []
    refused: dict[str, list[str]] = {}
    for name in consumers:
        if reason := _against_fusing(source, name, layers.get(name), fused[0] if fused else None):
            refused.setdefault(reason, []).append(name.removeprefix(f"{site.block}."))
        else:
            fused.append(layers[name])
    reasons = [
        reason if len(names) == len(consumers) else f"{', '.join(names)}: {reason}"
        for reason, names in refused.items()
    ]
    reasons += [notes[name] for name in site.linears if name in notes]
    return Site(
        block=site.block,
        role=site.role,
        producer=site.producer,
        consumers=consumers,
        fused=tuple(layer.name for layer in fused),
        scale=site_scale(site.block, site.role, site.producer, fused),
        branch=site.branch,
        reason="; ".join(reasons),
    )


def _against_fusing(source: Source, name: str, layer: Layer | None, first: Layer | None) -> str:
    if layer is None:
        return "ignored" if name in source.ignored else "not quantized"
    if not layer.quantize_input:
        return layer.reason
    if layer.rank:
        return "a low-rank branch needs the unquantized input"
    if layer.smoothing:
        return "pre_quant_scale comes before quantizing"
    if first and first.format != layer.format:
        return "another format than the fused layer"
    if first and input_scale(source, first) != input_scale(source, layer):
        return "another input scale than the fused layer"
    return ""


def input_scale(source: Source, layer: Layer) -> np.float32 | None:
    return source.packed[layer.segments[0].name].input_scale
