"""Infers the config of a file that came without one, from its tensors."""

import re
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import limits
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.expressions import Terms
from surgery.checkpoint.model.recipe import InferRule, Recipe
from surgery.checkpoint.source.naming import GIVE_CONFIG, Naming, fullest


def infer_config(recipe: Recipe, naming: Naming, tensors: dict[str, Stored], file: Path) -> dict[str, Any]:
    """Sizes come from the tensors. What they cannot show keeps the value of the published models."""
    config, model = {"_class_name": recipe.model_class, **recipe.all_defaults()}, fullest(recipe)
    for key, rule in _rules(recipe).items():
        found = _found(rule, model, naming, tensors)
        value = _value(rule, found, Terms(config, recipe.sizes))
        tensor = naming.find(model, rule.tensor, tensors)
        if (value is None and (tensor or key not in recipe.optional)) or (found or 0) % rule.per:
            cause = f"`{key}` cannot be inferred: this tensor is missing or has an unusual shape."
            raise fault(file, tensor.name if tensor else rule.tensor or rule.stack, cause, GIVE_CONFIG)
        config[key] = value
    return config


def differences(
    wanted: Architecture, naming: Naming, tensors: dict[str, Stored]
) -> list[tuple[str, Any, Any]]:
    """The config keys in which the tensors differ from `wanted`, each with their value and its own."""
    assert wanted.recipe is not None
    model, shapes, terms = (
        fullest(wanted.recipe),
        wanted.shapes(),
        Terms(wanted.settings, wanted.recipe.sizes),
    )
    pairs = []
    for key, rule in _rules(wanted.recipe).items():
        own = _found(rule, model, naming, tensors)
        if rule.stack:
            theirs: int | None = terms.size(wanted.recipe.stacks[rule.stack].count)
        elif rule.tensor in wanted.recipe.stray:  # a mark, which a file may also lack
            theirs = own and wanted.settings[key]
        else:
            theirs = rule.size(shapes.get(rule.tensor))
        if own != theirs:
            pairs.append((key, _value(rule, own, terms), wanted.settings[key]))
    return pairs


def _rules(recipe: Recipe) -> dict[str, InferRule]:
    """A stack whose length is a config value needs no rule in the recipe."""
    stacks = recipe.stacks.items()
    return {s.count: InferRule(stack=name) for name, s in stacks if s.count in recipe.defaults} | recipe.infer


def _found(rule: InferRule, model: Architecture, naming: Naming, tensors: dict[str, Stored]) -> int | None:
    if not rule.stack:
        tensor = naming.find(model, rule.tensor, tensors)
        return rule.size(_unpacked_shape(tensor) if tensor else None)
    assert model.recipe is not None
    original = model.recipe.stacks[rule.stack].original if naming.original else None
    member = re.compile(re.escape(naming.prefix + (original or rule.stack)) + r"\.([0-9]{1,9})\.")
    return max((int(match[1]) + 1 for name in tensors if (match := member.match(name))), default=0)


def _value(rule: InferRule, found: int | None, terms: Terms) -> Any:
    if found is None or (rule.per == 1 and rule.value == "found"):
        return found
    if found % rule.per:
        return found / rule.per
    if any(type(size) is int and size > limits.DIMENSION for size in terms.values.values()):
        return None  # `range` would take too long
    try:
        return terms.with_values(found=found // rule.per).value(rule.value)
    except (ZeroDivisionError, ValueError):
        return None


def _unpacked_shape(tensor: Stored) -> tuple[int, ...]:
    return tuple(size * (1 + (tensor.dtype == "U8" and axis == 1)) for axis, size in enumerate(tensor.shape))
