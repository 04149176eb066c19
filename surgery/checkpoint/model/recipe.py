"""A model family as data: its tensors, sites, merges and original names, read from `recipes/`.

docs/checkpoints.md explains the keys. A string that stands for a number is computed by `expressions.py`.
"""

import functools
import itertools
import os
import tomllib
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from surgery import resources
from surgery.checkpoint.descriptors import ProducerKind
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief, parse, read_limited
from surgery.checkpoint.findings import UnsoundCheckpoint, fault, printable
from surgery.checkpoint.model.version1 import upgrade_recipe
from surgery.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class WeightRule:
    shape: tuple[str, ...]
    when: str = "1"
    original: str | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class TensorRule(WeightRule):
    original_shape: tuple[str, ...] = ()  # if the authors store the same values in another


@dataclass(frozen=True, kw_only=True)
class LinearRule(WeightRule):
    """`shape` is `[N, K]`. Linears with one `original` are stacked there in this order."""

    bias: bool | None = None  # if not as its scope says
    swap_halves: bool = False


@dataclass(frozen=True)
class PartRule:
    """Some rows of a linear, such as one of SwiGLU's halves."""

    linear: str
    start: str
    rows: str


@dataclass(frozen=True)
class TableRule:
    source: str
    rows: int
    scale_rows: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ProducerRule:
    """The fields of a `Producer`."""

    kind: ProducerKind
    eps: float | str | None = None  # a value, or the config key that holds it
    affine: bool = False
    module: str | None = None
    table: str | None = None
    shift: int | None = None
    scale: int | None = None
    silu_second: bool = False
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


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a block holds, or the model outside its blocks. Names are relative to it."""

    bias: bool = True  # whether its linears have one
    linears: dict[str, LinearRule] = field(default_factory=dict)
    tensors: dict[str, TensorRule] = field(default_factory=dict)
    tables: dict[str, TableRule] = field(default_factory=dict)
    sites: dict[str, SiteRule] = field(default_factory=dict)
    attention: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stack(Scope):
    """A list of like modules. They are blocks if they have sites."""

    count: str
    original: str | None = field(default=None, compare=False)
    original_start: int = 0  # the authors' number for the first


@dataclass(frozen=True)
class InferRule:
    """A config value is `tensor.shape[axis] / per`; with no axis, whether the tensor exists.

    `stack` takes that stack's length instead. `value` computes the config value from what was `found`.
    """

    tensor: str = ""
    axis: int | None = None
    per: int = 1
    stack: str = ""
    value: str = "found"

    def size(self, shape: tuple[int, ...] | None) -> int | None:
        """What a tensor of this shape shows, before `per` divides it. None stands for a missing tensor."""
        if self.axis is None:
            return shape is not None
        return shape[self.axis] if shape and self.axis < len(shape) else None


@dataclass(frozen=True)
class LayoutRule:
    """How a file under the authors' names stores NVFP4, if nothing in it says otherwise."""

    name: str
    nibbles: Literal["low", "high"]
    scales: Literal["linear", "swizzled"]
    evidence: str


@dataclass(frozen=True)
class ConfigRule:
    """The `config.json` that the authors' own code writes."""

    model_class: str
    keys: dict[str, str]  # diffusers' key for each of theirs that has one


@dataclass(frozen=True, kw_only=True)
class Recipe(Scope):
    """Recipes compare equal if the runtime can serve them alike."""

    family: str
    model_class: str
    defaults: dict[str, Any]
    sizes: dict[str, str]
    stacks: dict[str, Stack]
    infer: dict[str, InferRule] = field(default_factory=dict)
    sums: dict[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # config keys that may be null, as they are unless `defaults` has them
    unused: tuple[str, ...] = ()  # config keys that shape no tensor
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)  # of the integers among those
    even: tuple[str, ...] = ()  # config keys whose values RoPE splits into pairs
    requires: tuple[str, ...] = ()  # conditions without which it does not describe a config
    asserts: tuple[str, ...] = ()  # those without which the class, though it is built, cannot run
    or_generic: bool = False  # a config that it does not describe is left to the class, instead of refused
    interleave: tuple[str, ...] = ()  # the merged layers that hold SwiGLU's halves
    unseen: str = ""  # what the tensors of a file without a config cannot show
    original_shards: str = ""  # why shards under the authors' names are refused
    variants: "dict[str, Recipe]" = field(default_factory=dict)  # the family's other classes
    merge: dict[str, tuple[str | PartRule, ...]] = field(default_factory=dict, compare=False)
    ignore: tuple[str, ...] = field(default=(), compare=False)
    stray: tuple[str, ...] = field(default=(), compare=False)
    original_endings: dict[str, str] = field(default_factory=dict, compare=False)  # second spellings
    original_layout: LayoutRule | None = field(default=None, compare=False)
    original_config: ConfigRule | None = field(default=None, compare=False)

    def all_defaults(self) -> dict[str, Any]:
        return {key: self.defaults.get(key) for key in (*self.defaults, *self.optional)}

    def for_class(self, model_class: object) -> "Recipe | None":
        return next((r for r in (self, *self.variants.values()) if r.model_class == model_class), None)


def parse_recipe(table: dict[str, Any], where: str) -> Recipe:
    """A variant lists only what it adds or changes; here each becomes a whole recipe."""
    common = {key: value for key, value in table.items() if key != "variants"}
    variants = table.get("variants", {})
    if isinstance(variants, dict):
        variants = {
            name: _with_whole_stacks(_overlay(common | {"model_class": name}, own))
            for name, own in variants.items()
        }
    return parse(Recipe, _with_whole_stacks(common) | {"variants": variants}, where)


def _with_whole_stacks(table: Any) -> Any:
    """Likewise, a stack lists only how it differs from the one that it is `like`."""
    stacks = table.get("stacks") if isinstance(table, dict) else None
    if not isinstance(stacks, dict):
        return table

    def whole(stack: Any) -> Any:
        like = stack.get("like") if isinstance(stack, dict) else None
        if not isinstance(like, str) or like not in stacks:
            return stack
        return _overlay(whole(stacks[like]), {key: value for key, value in stack.items() if key != "like"})

    return table | {"stacks": {name: whole(stack) for name, stack in stacks.items()}}


def _overlay(below: Any, above: Any) -> Any:
    """New entries go last, except those that `above` lists ahead of one of `below`'s, which go first."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    first = itertools.takewhile(lambda key: key not in below, above) if above.keys() & below.keys() else ()
    return dict.fromkeys(first) | below | {key: _overlay(below.get(key), item) for key, item in above.items()}


@functools.cache
def _tables() -> dict[str, dict[str, Any]]:
    paths = sorted(resources.folder("recipes").glob("*.toml"))
    return {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in paths}


@functools.cache
def built_in() -> dict[str, Recipe]:
    return {name: parse_recipe(table, name) for name, table in _tables().items()}


def recipe_for_class(model_class: object) -> Recipe | None:
    return next(filter(None, (recipe.for_class(model_class) for recipe in built_in().values())), None)


def load_recipe(name_or_file: str | os.PathLike[str]) -> Recipe:
    """A built-in recipe, or a file whose keys replace those of its `family`'s built-in recipe."""
    if isinstance(name_or_file, str) and name_or_file in built_in():
        return built_in()[name_or_file]
    path = resources.user_path(name_or_file)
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
        recipe = parse_recipe(_tables()[family] | table, "recipe")
    except UnsoundCheckpoint:
        raise
    except (ValueError, RecursionError) as error:
        raise fault(path, None, f"The recipe is not valid: {error}.", remedy) from None
    try:
        return _servable(recipe, built_in()[family])
    except ValueError as error:
        raise fault(path, None, str(error), remedy) from None


def _servable(recipe: Recipe, base: Recipe) -> Recipe:
    """`recipe`, once it is known to differ from the built-in `base` only where a file may."""
    changed = [
        f.name for f in fields(Recipe) if f.compare and getattr(recipe, f.name) != getattr(base, f.name)
    ]
    changed += [f"merge.{name}" for name, members in recipe.merge.items() if base.merge.get(name) != members]
    if changed:
        raise ValueError(f"The {base.family} runtime cannot serve a changed `{changed[0]}`.")
    if len(recipe.ignore) + len(recipe.stray) > limits.IGNORE_PATTERNS:
        raise ValueError(f"The patterns are over the limit of {limits.IGNORE_PATTERNS:,}.")
    variants = {name: _servable(variant, base.variants[name]) for name, variant in recipe.variants.items()}
    # Defaults that only compare equal, as 16.0 does to 16, must not reach the shapes.
    return replace(recipe, defaults=base.defaults, variants=variants)
