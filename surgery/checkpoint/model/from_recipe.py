"""Applies a recipe to a model's config. It imports no torch, which is why recipes list their tensors."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.descriptors import Branch, Producer, Segment
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.model.architecture import Architecture, Merge, RowMap, UnplannedSite
from surgery.checkpoint.model.names import full_name
from surgery.checkpoint.model.recipe import BranchRule, PartRule, ProducerRule, Recipe, Scope


def describe_recipe(recipe: Recipe, config: dict[str, Any], file: Path | str) -> Architecture:
    """The model that `config` describes. `file` is where the config came from."""
    model = build(recipe, read_settings(recipe, config, file))
    if cause := _against_merges(model):
        raise fault(file, None, cause, f"The {recipe.family} recipe does not fit a model of these sizes.")
    return model


def read_settings(recipe: Recipe, config: dict[str, Any], file: Path | str) -> dict[str, Any]:
    """The config values that shape the model, with diffusers' defaults filled in."""
    findings = Findings()
    defaults = recipe.defaults | dict.fromkeys(recipe.optional)
    settings: dict[str, Any] = {key: config.get(key, default) for key, default in defaults.items()}
    counts = {stack.count for stack in recipe.stacks.values()}
    remedy = "Use the config that came with these weights."
    for key, value in settings.items():
        if expected := _expectation(value, defaults[key], key in counts):
            findings.add("fault", file, None, f"`{key}` should be {expected}, found {brief(value)}.", remedy)
    for key, (low, high) in recipe.bounds.items():
        if type(value := config.get(key, low)) is not int or not low <= value <= high:
            cause = f"`{key}` should be an integer from {low} to {high:,}, found {brief(value)}."
            findings.add("fault", file, None, cause, remedy)
    findings.raise_faults()
    for key in recipe.even:
        value = settings[key]
        if any(item % 2 for item in (value if isinstance(value, list | tuple) else [value])):
            findings.add("fault", file, None, f"`{key}` should be even, found {brief(value)}.", remedy)
    for key, total in recipe.sums.items():
        if sum(settings[key]) != settings[total]:
            cause = f"`{key}` {settings[key]} does not add up to `{total}` {settings[total]}."
            findings.add("fault", file, None, cause, remedy)
    findings.raise_faults()
    return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}


def _expectation(value: Any, default: Any, counts_blocks: bool) -> str:
    """What `value` should have been, or nothing if it is fine."""
    if isinstance(default, bool):
        return "" if isinstance(value, bool) else "true or false"
    if isinstance(default, float):
        return "" if type(value) is float and 0 < value < 1 else "a number between 0 and 1"
    if isinstance(default, list):
        fine = isinstance(value, list | tuple) and len(value) == len(default)
        fine = fine and not any(_expectation(item, 1, False) for item in value)
        return "" if fine else f"a list of {len(default)} positive integers"
    if value is None and default is None:
        return ""
    low, high = (0, limits.BLOCKS) if counts_blocks else (1, limits.DIMENSION)
    return (
        ""
        if type(value) is int and low <= value <= high
        else f"an integer from {low} to the limit of {high:,}"
    )


def size(model: Architecture, expression: str) -> int:
    """Evaluates a product such as `4 * dim`, or a sum of them.

    `a | b` is the first that is set, and `a.0` indexes a list.
    """
    if "|" in expression:
        return next(filter(None, (size(model, part) for part in expression.split("|"))), 0)
    for sign, combine in (("+", sum), ("*", math.prod)):
        if sign in expression:
            return combine(size(model, part) for part in expression.split(sign))
    name, _, index = expression.strip().partition(".")
    if name.isdigit():
        return int(name)
    if model.recipe and name in model.recipe.sizes:
        return size(model, model.recipe.sizes[name])
    return int((model.settings[name][int(index)] if index else model.settings[name]) or 0)


def build(recipe: Recipe, settings: dict[str, Any]) -> Architecture:
    model = Architecture(recipe.model_class, recipe, settings)
    scopes: list[tuple[Scope, str, str]] = [(recipe, "", "")]
    for name, stack in recipe.stacks.items():
        for index in range(settings[stack.count]):
            model.blocks.append(f"{name}.{index}")
            scopes.append((stack, f"{name}.{index}", f"{stack.original or name}.{index}"))
    for scope, block, original in scopes:
        _add_tensors(model, scope, block, original)
        _add_linears(model, scope, block, original)
        _add_merges(model, recipe, block)
        _add_sites(model, scope, block)
    return model


def _add_tensors(model: Architecture, scope: Scope, block: str, original: str) -> None:
    for leaf, rule in scope.tensors.items():
        if size(model, rule.when):
            name, shape = full_name(block, leaf), tuple(size(model, part) for part in rule.shape)
            model.tensors[name] = shape
            model.original_tensors[name] = full_name(original, rule.original or leaf)
    for leaf, table in scope.tables.items():
        model.tables[full_name(block, leaf)] = replace(table, source=full_name(block, table.source))
        model.folded.add(full_name(block, table.source))


def _add_linears(model: Architecture, scope: Scope, block: str, original: str) -> None:
    totals: Counter[str] = Counter()
    found = []
    for leaf, rule in scope.linears.items():
        if size(model, rule.when):
            name, home = full_name(block, leaf), full_name(original, rule.original or leaf)
            model.linears[name] = shape = tuple(size(model, part) for part in rule.shape)
            if not (size(model, rule.bias) if isinstance(rule.bias, str) else rule.bias):
                model.without_bias.add(name)
            rows, half = range(totals[home], totals[home] + shape[0]), shape[0] // 2
            found.append((name, home, (rows[half:], rows[:half]) if rule.swap_halves else (rows,)))
            totals[home] += shape[0]
    model.original_linears |= {name: RowMap(home, totals[home], rows) for name, home, rows in found}


def _add_merges(model: Architecture, recipe: Recipe, block: str) -> None:
    """A merge holds wherever all its members are."""
    for name, members in recipe.merge.items():
        segments = [_segment(model, member, block) for member in members]
        if all(segments):
            merge = Merge(tuple(filter(None, segments)), recipe.interleave.get(name, 0))
            model.merges[full_name(block, name)] = merge


def _segment(model: Architecture, member: str | PartRule, block: str) -> Segment | None:
    name = full_name(block, member if isinstance(member, str) else member.linear)
    if name not in model.linears:
        return None
    if isinstance(member, str):
        return Segment(name, model.linears[name][0])
    return Segment(name, size(model, member.rows), size(model, member.start))


def _against_merges(model: Architecture) -> str:
    parts: dict[str, list[Segment]] = {}
    for name, merge in model.merges.items():
        rows = {segment.rows for segment in merge.segments}
        if merge.interleave and (len(rows) > 1 or min(rows) % merge.interleave):
            return f"The rows of {name}, {sorted(rows)}, cannot take turns in runs of {merge.interleave}."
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


def _add_sites(model: Architecture, scope: Scope, block: str) -> None:
    model.attention += [full_name(block, name) for name in scope.attention]
    for role, rule in scope.sites.items():
        if size(model, rule.when):
            linears = tuple(full_name(block, name) for name in rule.consumers)
            branch = _branch(model, rule.branch, block) if rule.branch else None
            model.sites.append(UnplannedSite(block, role, _producer(model, rule, block), linears, branch))


def _producer(model: Architecture, rule: ProducerRule, block: str) -> Producer:
    if not size(model, rule.identity_unless):
        return Producer("identity")
    eps = model.settings[rule.eps] if isinstance(rule.eps, str) else rule.eps
    module, table = (name and full_name(block, name) for name in (rule.module, rule.table))
    return Producer(rule.kind, eps, rule.affine, module, table, rule.shift, rule.scale)


def _branch(model: Architecture, rule: BranchRule, block: str) -> Branch:
    return Branch(rule.gate, rule.squash, _producer(model, rule.norm, block) if rule.norm else None)
