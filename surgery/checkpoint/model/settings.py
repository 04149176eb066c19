"""Reads a model's config as its recipe prescribes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.model.config_values import OWN_CONFIG
from surgery.checkpoint.model.expressions import Terms
from surgery.checkpoint.model.recipe import Recipe

_LARGEST_NUMBER = 1e12


def read_settings(recipe: Recipe, config: dict[str, Any], file: Path | str) -> dict[str, Any]:
    """The config values that the model depends on, with diffusers' defaults filled in."""
    findings, settings = Findings(), _filled_in(recipe, config)
    for cause in misfits(recipe, config) or _against_running(recipe, settings):
        findings.add("fault", file, None, cause, OWN_CONFIG)
    findings.raise_faults()
    return settings


def misfits(recipe: Recipe, config: dict[str, Any]) -> list[str]:
    """Why the recipe does not describe this config. The class may still accept it."""
    settings = _filled_in(recipe, config)
    if causes := list(_against_types(recipe, settings, config)):
        return causes
    return _unmet(recipe.requires, Terms(settings, recipe.sizes))


def _unmet(conditions: tuple[str, ...], terms: Terms) -> list[str]:
    return [
        f"`{condition}` should hold, and does not." for condition in conditions if not terms.value(condition)
    ]


def _filled_in(recipe: Recipe, config: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, default in recipe.all_defaults().items():
        value = config.get(key, default)
        if value is None and isinstance(default, dict):
            value = default
        settings[key] = list(value) if isinstance(value, tuple) else value
    return settings


def _against_types(recipe: Recipe, settings: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    counts = {stack.count for stack in recipe.stacks.values()}
    for key, value in settings.items():
        counts_blocks = key in counts or f"len({key})" in counts
        expected = _expectation(value, recipe.defaults.get(key), counts_blocks)
        if expected and not (value is None and key in recipe.optional):
            yield f"`{key}` should be {expected}, found {brief(value)}."
    for key, (low, high) in recipe.bounds.items():
        if type(value := config.get(key, low)) is not int or not low <= value <= high:
            yield f"`{key}` should be an integer from {low} to {high:,}, found {brief(value)}."


def _expectation(value: Any, default: Any, counts_blocks: bool = False) -> str:
    """What `value` should have been, or nothing if it is fine."""
    match default:
        case bool():
            fine, expected = isinstance(value, bool), "true or false"
        case float() if default < 1:
            fine, expected = type(value) is float and 0 < value < 1, "a number between 0 and 1"
        case float():
            fine, expected = type(value) in (int, float) and 0 < value < _LARGEST_NUMBER, "a positive number"
        case dict():
            fine = isinstance(value, dict) and not any(_expectation(item, 1) for item in value.values())
            expected = "a table of positive integers"
        case list() if counts_blocks:
            fine = isinstance(value, list) and 0 < len(value) <= limits.BLOCKS
            fine = fine and not any(_expectation(item, 1, counts_blocks) for item in value)
            expected = "a list of block numbers"
        case list():
            fine = isinstance(value, list) and len(value) == len(default)
            fine = fine and not any(_expectation(item, 1) for item in value)
            expected = f"a list of {len(default)} positive integers"
        case _:
            low, high = (0, limits.BLOCKS) if counts_blocks else (1, limits.DIMENSION)
            fine = type(value) is int and low <= value <= high
            expected = f"an integer from {low} to the limit of {high:,}"
    return "" if fine else expected


def _against_running(recipe: Recipe, settings: dict[str, Any]) -> Iterator[str]:
    """No class can run with these values, though it may be built."""
    terms = Terms(settings, recipe.sizes)
    yield from _unmet(recipe.asserts, terms)
    for key in recipe.even:
        value = settings[key]
        if any(item % 2 for item in (value if isinstance(value, list) else [value])):
            yield f"`{key}` should be even, found {brief(value)}."
    for key, total in recipe.sums.items():
        if sum(settings[key]) != (size := terms.size(total)):
            yield f"`{key}` {settings[key]} does not add up to `{total}` {size}."
