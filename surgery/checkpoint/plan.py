"""Decides, layer by layer, what merges and what is fused, and records why the rest is not."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from surgery.checkpoint.choice import Choice, Format
from surgery.checkpoint.descriptors import Attention, Layer, Plan, Site
from surgery.checkpoint.format.contents import site_scale
from surgery.checkpoint.format.tiles import BLOCK
from surgery.checkpoint.model.architecture import Architecture, Merge, UnplannedSite
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.source.linears import Packed
from surgery.checkpoint.source.transformer import Source


@dataclass(frozen=True)
class _Traits:
    """What planning must know of a linear that is quantized, or is about to be."""

    format: Format
    row_scales: bool
    input_scale: np.float32 | None = None
    smoothing: bytes | None = None
    rank: int = 0

    @classmethod
    def of(cls, linear: Packed) -> "_Traits":
        smoothing = None if linear.smoothing is None else linear.smoothing.tobytes()
        rank = linear.low_rank[0].shape[0] if linear.low_rank else 0
        return cls(linear.format, linear.weight_scale.size > 1, linear.input_scale, smoothing, rank)


@dataclass(frozen=True)
class _Subject:
    model: Architecture
    packed: dict[str, _Traits]
    ignored: Collection[str]


def make_plan(source: Source) -> Plan:
    if source.choice:
        return plan_choice(source.model, source.choice)

    def is_uniform(layer: Layer) -> bool:
        scales = [source.packed[segment.name].weight_scales(segment) for segment in layer.segments]
        return all((part == scales[0][0]).all() for part in scales)

    packed = {name: _Traits.of(linear) for name, linear in source.packed.items()}
    return with_uniform(_plan(_Subject(source.model, packed, source.ignored), source.amax), is_uniform)


def plan_choice(model: Architecture, choice: Choice) -> Plan:
    """For linears that are yet to be quantized. Their row scales may turn out equal: see `with_uniform`."""
    packed = dict.fromkeys(choice.linears, _Traits(choice.format, row_scales=choice.format == "fp8"))
    return _plan(_Subject(model, packed, choice.ignored), {})


def with_uniform(plan: Plan, is_uniform: Callable[[Layer], bool]) -> Plan:
    return replace(plan, layers=tuple(replace(layer, uniform=is_uniform(layer)) for layer in plan.layers))


def _plan(subject: _Subject, amax: Mapping[str, np.ndarray]) -> Plan:
    model = subject.model
    merged: dict[str, dict[str, Merge]] = {}  # the layers that take a linear's rows
    notes: dict[str, str] = {}  # an obstacle is reported at the site that the would-be members read
    # The layers that share a linear are made together or not at all.
    uneven = {merge.linears: merge for merge in model.merges.values() if not merge.has_whole_runs}
    for name, merge in model.merges.items():
        if not (obstacle := _against_merging(subject, uneven.get(merge.linears, merge))):
            for linear in merge.linears:
                merged.setdefault(linear, {})[name] = merge
        elif any(linear in subject.packed for linear in merge.linears):
            members = ", ".join(linear.rpartition(".")[2] for linear in merge.linears)
            outcome = "are not merged" if len(merge.linears) > 1 else "is not rearranged"
            notes[merge.linears[0]] = f"{members} {outcome}: {obstacle}"
    order = {block: position for position, block in enumerate(model.blocks)}
    layers: dict[str, Layer] = {}
    for linear in sorted(subject.packed, key=lambda name: order.get(block_of(name, order), -1)):
        for name, merge in merged.get(linear, {linear: model.alone(linear)}).items():
            layers[name] = _layer(subject, name, merge)
    consumers = model.consumers(layers.values())
    sites = tuple(
        _site(subject, site, consumers[site.block, site.role], layers, notes) for site in model.sites
    )
    modules = sorted(amax, key=lambda name: (order.get(block_of(name, order), -1), name))
    attention = tuple(Attention(name, tuple(amax[name].tolist())) for name in modules)
    return Plan(
        model.model_class, model.family, tuple(model.blocks), tuple(layers.values()), sites, attention
    )


def _against_merging(subject: _Subject, merge: Merge) -> str:
    members = merge.linears
    if not all(name in subject.packed for name in members):
        return "only some are quantized"
    if not merge.has_whole_runs:
        return f"SwiGLU's {merge.segments[0].rows} rows are no multiple of {merge.interleave}"
    linears = [subject.packed[name] for name in members]
    if len({name in subject.ignored for name in members}) > 1:
        return "only some are ignored"
    if len({subject.model.keeps_bias(name) for name in members}) > 1:
        return "only some have a bias"
    if len({linear.format for linear in linears}) > 1:
        return "their formats differ"
    if any(linear.rank for linear in linears):
        return "they have low-rank branches" if len(members) > 1 else "it has a low-rank branch"
    if len({linear.smoothing for linear in linears}) > 1:
        return "their pre_quant_scale differs"
    if len({linear.input_scale for linear in linears}) > 1:
        return "their input scales differ"
    return ""


def _layer(subject: _Subject, name: str, merge: Merge) -> Layer:
    member = merge.linears[0]
    first = subject.packed[member]
    reason = "ignored" if member in subject.ignored else ""
    row_scales = merge.needs_row_scales or any(subject.packed[linear].row_scales for linear in merge.linears)
    return Layer(
        name=name,
        format=first.format,
        in_features=subject.model.linears[member][1],
        segments=merge.segments,
        bias=subject.model.keeps_bias(member),
        calibrated=first.input_scale is not None,
        quantize_input=not reason,
        uniform=not row_scales,
        smoothing=first.smoothing is not None,
        rank=first.rank,
        row_scales=row_scales,
        interleave=merge.interleave,
        reason=reason,
    )


def _site(
    subject: _Subject,
    site: UnplannedSite,
    consumers: tuple[str, ...],
    layers: dict[str, Layer],
    notes: dict[str, str],
) -> Site:
    fused: list[Layer] = []
    refused: dict[str, list[str]] = {}
    for name in consumers:
        if reason := _against_fusing(subject, name, layers.get(name), fused[0] if fused else None):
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


def _against_fusing(subject: _Subject, name: str, layer: Layer | None, first: Layer | None) -> str:
    if layer is None:
        return "ignored" if name in subject.ignored else "not quantized"
    if not layer.quantize_input:
        return layer.reason
    if layer.in_features % BLOCK:
        return f"its {layer.in_features} inputs are no multiple of {BLOCK}"
    if layer.rank:
        return "a low-rank branch needs the unquantized input"
    if layer.smoothing:
        return "pre_quant_scale comes before quantizing"
    if first and first.format != layer.format:
        return "another format than the fused layer"
    if first and _input_scale(subject, first) != _input_scale(subject, layer):
        return "another input scale than the fused layer"
    return ""


def _input_scale(subject: _Subject, layer: Layer) -> np.float32 | None:
    return subject.packed[layer.segments[0].name].input_scale
