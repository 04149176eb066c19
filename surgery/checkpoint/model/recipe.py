"""A model family as data: its tensors, sites, merges and original names, read from `recipes/`."""

import functools
import os
import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from surgery import resources
from surgery.checkpoint.descriptors import ProducerKind
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief, parse, read_limited
from surgery.checkpoint.findings import UnsoundCheckpoint, fault, printable
from surgery.checkpoint.model.version1 import upgrade_recipe
from surgery.errors import OptionError


@dataclass(frozen=True)
class TensorRule:
    """A tensor, or a linear's `[N, K]`. Linears with one `original` are stacked there in this order."""

    shape: tuple[str, ...]
    when: str = "1"
    original: str | None = field(default=None, compare=False)
    swap_halves: bool = False


@dataclass(frozen=True)
class TableRule:
    source: str
    rows: int
    scale_rows: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ProducerRule:
    """The fields of a `Producer`. Its names are relative to the block, unless they start with `/`."""

    kind: ProducerKind
    eps: float | str | None = None  # a value, or the config key that holds it
    affine: bool = False
    module: str | None = None
    table: str | None = None
    shift: int | None = None
    scale: int | None = None
    identity_unless: str = "1"


@dataclass(frozen=True)
class BranchRule:
    gate: int | None = None
    squash: Literal["tanh", "sigmoid"] | None = None
    norm: ProducerRule | None = None


@dataclass(frozen=True, kw_only=True)
class SiteRule(ProducerRule):
    consumers: tuple[str, ...]
    branch: BranchRule | None = None
    when: str = "1"


@dataclass(frozen=True)
class Stack:
    """A list of like blocks. Its names are relative to a block."""

    count: str
    original: str = field(compare=False)
    attention: tuple[str, ...]
    linears: dict[str, TensorRule]
    tensors: dict[str, TensorRule]
    tables: dict[str, TableRule]
    sites: dict[str, SiteRule]


@dataclass(frozen=True)
class InferRule:
    """A config value is `tensor.shape[axis] / per`; with no axis, whether the tensor exists."""

    tensor: str
    axis: int | None = None
    per: int = 1


@dataclass(frozen=True)
class Recipe:
    """Recipes compare equal if the runtime can serve them alike."""

    family: str
    model_class: str
    defaults: dict[str, Any]
    sizes: dict[str, str]
    infer: dict[str, InferRule]
    linears: dict[str, TensorRule]
    stacks: dict[str, Stack]
    tensors: dict[str, TensorRule] = field(default_factory=dict)
    sums: dict[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # config keys whose default is null
    unused: tuple[str, ...] = ()  # config keys that shape no tensor
    merge: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    ignore: tuple[str, ...] = field(default=(), compare=False)
    stray: tuple[str, ...] = field(default=(), compare=False)


@functools.cache
def _tables() -> dict[str, dict[str, Any]]:
    paths = sorted(resources.folder("recipes").glob("*.toml"))
    return {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in paths}


@functools.cache
def built_in() -> dict[str, Recipe]:
    return {name: parse(Recipe, table, name) for name, table in _tables().items()}


def recipe_for_class(model_class: object) -> Recipe | None:
    return next((recipe for recipe in built_in().values() if recipe.model_class == model_class), None)


def load_recipe(name_or_file: str | os.PathLike[str]) -> Recipe:
    """A built-in recipe, or a file whose keys replace those of its `family`'s built-in recipe."""
    if isinstance(name_or_file, str) and name_or_file in built_in():
        return built_in()[name_or_file]
    path = Path(name_or_file)
    if not os.path.lexists(path):
        choices = ", ".join(built_in())
        raise OptionError(f"There is no recipe '{printable(path)}'. Choose {choices}, or a TOML file.")
    remedy = "A recipe file may change `ignore`, `stray` and the `original` names, and drop merges."
    try:
        table = tomllib.loads(read_limited(path, limits.RECIPE_BYTES).decode("utf-8-sig"))
        family = table.get("family")
        if not isinstance(family, str) or family not in built_in():
            raise ValueError(f"family should be one of {', '.join(built_in())}, found {brief(family)}")
        upgrade_recipe(table)
        recipe = parse(Recipe, _tables()[family] | table, "recipe")
    except UnsoundCheckpoint:
        raise
    except (ValueError, RecursionError) as error:
        raise fault(path, None, f"The recipe is not valid: {error}.", remedy) from None
    base = built_in()[family]
    changed = [
        f.name for f in fields(Recipe) if f.compare and getattr(recipe, f.name) != getattr(base, f.name)
    ]
    changed += [f"merge.{name}" for name, members in recipe.merge.items() if base.merge.get(name) != members]
    if changed:
        raise fault(path, None, f"The {family} runtime cannot serve a changed `{changed[0]}`.", remedy)
    if len(recipe.ignore) + len(recipe.stray) > limits.IGNORE_PATTERNS:
        raise fault(path, None, f"The patterns are over the limit of {limits.IGNORE_PATTERNS:,}.", remedy)
    # Defaults that only compare equal, as 16.0 does to 16, must not reach the shapes.
    return replace(recipe, defaults=base.defaults)
