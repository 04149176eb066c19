"""Applies a recipe to a model's config. It imports no torch, which is why recipes list their tensors."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.descriptors import SWIGLU_RUN, Branch, Producer, Segment
from surgery.checkpoint.findings import fault
from surgery.checkpoint.model.architecture import Architecture, Merge, RowMap, UnplannedSite
from surgery.checkpoint.model.config_values import OWN_CONFIG
from surgery.checkpoint.model.expressions import Terms
from surgery.checkpoint.model.names import full_name
from surgery.checkpoint.model.recipe import BranchRule, PartRule, ProducerRule, Recipe, Scope
from surgery.checkpoint.model.settings import read_settings


@dataclass(frozen=True)
class _Place:
    """One member of a stack, or the model outside its stacks."""

    rules: Scope
    name: str
    original: str
    terms: Terms


def describe_recipe(recipe: Recipe, config: dict[str, Any], file: Path | str) -> Architecture:
    """The model that `config` describes. `file` is where the config came from."""
    settings = read_settings(recipe, config, file)
    try:
        model = build(recipe, settings)
    except KeyError as error:
        raise fault(file, None, f"A table in the config lacks the entry {error}.", OWN_CONFIG) from None
    if cause := _against_merges(model):
        raise fault(file, None, cause, f"The {recipe.family} recipe does not fit a model of these sizes.")
    return model


def build(recipe: Recipe, settings: dict[str, Any], count: int | None = None) -> Architecture:
    """`count` replaces the length of every stack."""
    model, terms = Architecture(recipe.model_class, recipe, settings), Terms(settings, recipe.sizes)
    places = [_Place(recipe, "", "", terms)]
    for name, stack in recipe.stacks.items():
        for index in range(count or terms.size(stack.count)):
            original = f"{stack.original or name}.{index + stack.original_start}"
            places.append(_Place(stack, f"{name}.{index}", original, terms.with_values(index=index)))
    for place in places:
        _add_tensors(model, place)
        _add_linears(model, place)
        _add_sites(model, place)
        if place.name and place.rules.sites:
            model.blocks.append(place.name)
            _add_merges(model, recipe, place)
    return model


def _add_tensors(model: Architecture, place: _Place) -> None:
    for leaf, rule in place.rules.tensors.items():
        if place.terms.size(rule.when):
            name = full_name(place.name, leaf)
            model.tensors[name] = place.terms.shape(rule.shape)
            model.original_tensors[name] = full_name(place.original, rule.original or leaf)
            if rule.original_shape:
                model.original_shapes[name] = place.terms.shape(rule.original_shape)
    for leaf, table in place.rules.tables.items():
        source = full_name(place.name, table.source)
        model.tables[full_name(place.name, leaf)] = replace(table, source=source)
        model.folded.add(source)


def _add_linears(model: Architecture, place: _Place) -> None:
    totals: Counter[str] = Counter()
    found = []
    for leaf, rule in place.rules.linears.items():
        if place.terms.size(rule.when):
            name, home = full_name(place.name, leaf), full_name(place.original, rule.original or leaf)
            model.linears[name] = shape = place.terms.shape(rule.shape)
            if not (place.rules.bias if rule.bias is None else rule.bias):
                model.without_bias.add(name)
            rows, half = range(totals[home], totals[home] + shape[0]), shape[0] // 2
            found.append((name, home, (rows[half:], rows[:half]) if rule.swap_halves else (rows,)))
            totals[home] += shape[0]
    model.original_linears |= {name: RowMap(home, totals[home], rows) for name, home, rows in found}


def _add_merges(model: Architecture, recipe: Recipe, place: _Place) -> None:
    """A merge holds in each block that has all its members."""
    for name, members in recipe.merge.items():
        segments = [_segment(model, member, place) for member in members]
        if all(segments):
            run = SWIGLU_RUN if name in recipe.interleave else 0
            model.merges[full_name(place.name, name)] = Merge(tuple(filter(None, segments)), run)


def _segment(model: Architecture, member: str | PartRule, place: _Place) -> Segment | None:
    name = full_name(place.name, member if isinstance(member, str) else member.linear)
    if name not in model.linears:
        return None
    if isinstance(member, str):
        return Segment(name, model.linears[name][0])
    return Segment(name, place.terms.size(member.rows), place.terms.size(member.start))


def _against_merges(model: Architecture) -> str:
    parts: dict[str, list[Segment]] = {}
    for name, merge in model.merges.items():
        if merge.interleave and (merge.is_unequal or name in model.linears):
            return f"{name} is interleaved, so it needs equal members and a name of its own."
        if len({model.linears[linear][1] for linear in merge.linears}) > 1:
            return f"The members of {name} have inputs of different widths."
        for segment in merge.segments:
            # The parts of a linear are planned together, so another linear must not be able to stop one.
            if len(merge.linears) > 1 and segment.rows != model.linears[segment.name][0]:
                return f"{name} mixes a part of {segment.name} with another linear."
            parts.setdefault(segment.name, []).append(segment)
    for name, segments in parts.items():
        starts, stops = sorted(s.start for s in segments), sorted(s.start + s.rows for s in segments)
        if [*starts, model.linears[name][0]] != [0, *stops]:
            return f"The merges do not take each row of {name} once."
    return ""


def _add_sites(model: Architecture, place: _Place) -> None:
    model.attention += [full_name(place.name, name) for name in place.rules.attention]
    for role, rule in place.rules.sites.items():
        if place.terms.size(rule.when):
            linears = tuple(full_name(place.name, name) for name in rule.consumers)
            branch = _branch(rule.branch, place) if rule.branch else None
            model.sites.append(UnplannedSite(place.name, role, _producer(rule, place), linears, branch))


def _producer(rule: ProducerRule, place: _Place) -> Producer:
    if not place.terms.size(rule.identity_unless):
        return Producer("identity")
    eps = place.terms.value(rule.eps) if isinstance(rule.eps, str) else rule.eps
    module, table = (name and full_name(place.name, name) for name in (rule.module, rule.table))
    return Producer(rule.kind, eps, rule.affine, module, table, rule.shift, rule.scale, rule.silu_second)


def _branch(rule: BranchRule, place: _Place) -> Branch:
    return Branch(rule.gate, rule.squash, _producer(rule.norm, place) if rule.norm else None)
