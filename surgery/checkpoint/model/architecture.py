"""Applies a recipe to a model's config: every tensor and site that the model must have."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surgery.checkpoint.descriptors import Branch, Producer
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.model.names import full_name
from surgery.checkpoint.model.recipe import BranchRule, ProducerRule, Recipe, Stack, TableRule, TensorRule


@dataclass(frozen=True)
class Place:
    """Where a linear's rows lie in the module `name` of a file, which has `total` rows."""

    name: str
    total: int
    rows: tuple[range, ...]


@dataclass(frozen=True)
class Activation:
    """A site before planning: its consumers are still the model's own linears."""

    block: str
    role: str
    producer: Producer
    consumers: tuple[str, ...]
    branch: Branch | None


@dataclass
class Architecture:
    """All names are diffusers' own, from the transformer's root."""

    recipe: Recipe
    settings: dict[str, Any]
    blocks: list[str] = field(default_factory=list)
    linears: dict[str, tuple[int, ...]] = field(default_factory=dict)  # [N, K]; each has a bias
    tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)  # all the others
    tables: dict[str, TableRule] = field(default_factory=dict)
    folded: set[str] = field(default_factory=set)  # the tensors that `tables` replace
    merges: dict[str, tuple[str, ...]] = field(default_factory=dict)
    activations: list[Activation] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)
    original: dict[str, Place] = field(default_factory=dict)  # in the model authors' own files

    def size(self, expression: str) -> int:
        """Evaluates a product such as `4 * dim`. `a | b` is the first that is set; `a.0` indexes a list."""
        if "|" in expression:
            return next(filter(None, map(self.size, expression.split("|"))), 0)
        if "*" in expression:
            return math.prod(map(self.size, expression.split("*")))
        name, _, index = expression.strip().partition(".")
        if name.isdigit():
            return int(name)
        if name in self.recipe.sizes:
            return self.size(self.recipe.sizes[name])
        return int((self.settings[name][int(index)] if index else self.settings[name]) or 0)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The unquantized model's state dict."""
        shapes = dict(self.tensors)
        for name, shape in self.linears.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes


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
    findings.raise_faults()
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


def build(recipe: Recipe, settings: dict[str, Any]) -> Architecture:
    model = Architecture(recipe, settings)
    _add_tensors(model, recipe, "", "")
    for name, stack in recipe.stacks.items():
        for index in range(settings[stack.count]):
            _add_block(model, stack, f"{name}.{index}", f"{stack.original}.{index}")
    return model


def _add_tensors(model: Architecture, owner: Recipe | Stack, prefix: str, original: str) -> None:
    def present(rules: dict[str, TensorRule]) -> list[tuple[str, str, tuple[int, ...], bool]]:
        return [
            (
                prefix + name,
                original + (rule.original or name),
                tuple(map(model.size, rule.shape)),
                rule.swap_halves,
            )
            for name, rule in rules.items()
            if model.size(rule.when)
        ]

    for name, home, shape, _ in present(owner.tensors):
        model.tensors[name] = shape
        model.original[name] = Place(home, shape[0], (range(shape[0]),))
    linears = present(owner.linears)
    totals: Counter[str] = Counter()
    starts = {}
    for name, home, shape, _ in linears:
        starts[name] = totals[home]
        totals[home] += shape[0]
    for name, home, shape, swap_halves in linears:
        rows, half = range(starts[name], starts[name] + shape[0]), shape[0] // 2
        model.linears[name] = shape
        model.original[name] = Place(
            home, totals[home], (rows[half:], rows[:half]) if swap_halves else (rows,)
        )


def _add_block(model: Architecture, stack: Stack, block: str, original: str) -> None:
    model.blocks.append(block)
    _add_tensors(model, stack, f"{block}.", f"{original}.")
    model.attention += [f"{block}.{name}" for name in stack.attention]
    for name, table in stack.tables.items():
        model.tables[f"{block}.{name}"] = TableRule(f"{block}.{table.source}", table.rows, table.scale_rows)
        model.folded.add(f"{block}.{table.source}")
    for name, members in model.recipe.merge.items():
        if all(f"{block}.{member}" in model.linears for member in members):
            model.merges[f"{block}.{name}"] = tuple(f"{block}.{member}" for member in members)
    for role, rule in stack.sites.items():
        if model.size(rule.when):
            consumers = tuple(f"{block}.{name}" for name in rule.consumers)
            branch = _branch(model, rule.branch, block) if rule.branch else None
            model.activations.append(
                Activation(block, role, _producer(model, rule, block), consumers, branch)
            )


def _producer(model: Architecture, rule: ProducerRule, block: str) -> Producer:
    if not model.size(rule.identity_unless):
        return Producer("identity")
    eps = model.settings[rule.eps] if isinstance(rule.eps, str) else rule.eps
    module, table = (name and full_name(block, name) for name in (rule.module, rule.table))
    return Producer(rule.kind, eps, rule.affine, module, table, rule.shift, rule.scale)


def _branch(model: Architecture, rule: BranchRule, block: str) -> Branch:
    return Branch(rule.gate, rule.squash, _producer(model, rule.norm, block) if rule.norm else None)
