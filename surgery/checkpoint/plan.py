"""Decides, layer by layer, what merges and what is fused, and records why the rest is not."""

import numpy as np

from surgery.checkpoint.descriptors import Attention, Layer, Plan, Segment, Site
from surgery.checkpoint.model.architecture import Activation
from surgery.checkpoint.source.reading import Source


def make_plan(source: Source) -> Plan:
    model = source.model
    obstacles = {name: _against_merging(source, members) for name, members in model.merges.items()}
    merged = {
        member: name for name, members in model.merges.items() if not obstacles[name] for member in members
    }
    layers: dict[str, Layer] = {}
    for linear in source.packed:
        name = merged.get(linear, linear)
        layers[name] = _layer(source, name, model.merges[name] if linear in merged else (linear,))
    # An obstacle is reported at the site that the would-be members read.
    notes = {
        members[
            0
        ]: f"{', '.join(member.rpartition('.')[2] for member in members)} are not merged: {obstacles[name]}"
        for name, members in model.merges.items()
        if obstacles[name] and any(member in source.packed for member in members)
    }
    sites = tuple(_site(source, activation, layers, merged, notes) for activation in model.activations)
    attention = tuple(Attention(name, tuple(amax.tolist())) for name, amax in source.amax.items())
    return Plan(
        model.recipe.model_class,
        model.recipe.family,
        tuple(model.blocks),
        tuple(layers.values()),
        sites,
        attention,
    )


def _against_merging(source: Source, members: tuple[str, ...]) -> str:
    if not all(name in source.packed for name in members):
        return "only some are quantized"
    linears = [source.packed[name] for name in members]
    if len({name in source.ignored for name in members}) > 1:
        return "only some are ignored"
    if len({linear.format for linear in linears}) > 1:
        return "their formats differ"
    if any(linear.low_rank for linear in linears):
        return "they have low-rank branches"
    if len({None if linear.smoothing is None else linear.smoothing.tobytes() for linear in linears}) > 1:
        return "their pre_quant_scale differs"
    if len({linear.input_scale for linear in linears}) > 1:
        return "their input scales differ"
    return ""


def _layer(source: Source, name: str, members: tuple[str, ...]) -> Layer:
    first = source.packed[members[0]]
    calibrated = first.input_scale is not None
    reason = "ignored" if members[0] in source.ignored else "" if calibrated else "no calibrated input_scale"
    return Layer(
        name=name,
        format=first.format,
        in_features=source.model.linears[members[0]][1],
        segments=tuple(Segment(member, source.model.linears[member][0]) for member in members),
        bias=f"{name}.bias" not in source.model.folded,
        calibrated=calibrated,
        quantize_input=not reason,
        uniform=len({source.packed[member].weight_scale for member in members}) == 1,
        smoothing=first.smoothing is not None,
        rank=first.low_rank[0].shape[0] if first.low_rank else 0,
        reason=reason,
    )


def _site(
    source: Source,
    activation: Activation,
    layers: dict[str, Layer],
    merged: dict[str, str],
    notes: dict[str, str],
) -> Site:
    block = activation.block
    consumers = tuple(dict.fromkeys(merged.get(name, name) for name in activation.consumers))
    fused: list[Layer] = []
    refused: dict[str, list[str]] = {}
    for name in consumers:
        if reason := _against_fusing(source, name, layers.get(name), fused[0] if fused else None):
            refused.setdefault(reason, []).append(name.removeprefix(f"{block}."))
        else:
            fused.append(layers[name])
    reasons = [
        reason if len(names) == len(consumers) else f"{', '.join(names)}: {reason}"
        for reason, names in refused.items()
    ]
    reasons += [notes[name] for name in activation.consumers if name in notes]
    scale = f"{block}.{activation.role}_scale_bits" if fused and activation.producer.kind != "silu" else None
    names = tuple(layer.name for layer in fused)
    return Site(
        block,
        activation.role,
        activation.producer,
        consumers,
        names,
        scale,
        activation.branch,
        "; ".join(reasons),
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
