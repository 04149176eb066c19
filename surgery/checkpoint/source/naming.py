"""Recognizes a file's family and naming, and infers the config of a file that came without one."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.model.architecture import Architecture, RowMap
from surgery.checkpoint.model.from_recipe import build
from surgery.checkpoint.model.recipe import Recipe, built_in

PREFIXES = ("", "model.diffusion_model.", "diffusion_model.")
SHARED_NAMES = 5  # unrelated models have a few names in common, such as `proj_out`
GIVE_CONFIG = "Pass the transformer's diffusers config.json with --config."


@dataclass(frozen=True)
class Naming:
    """`original` names are the model authors' own, as opposed to diffusers'."""

    prefix: str
    original: bool

    def linear(self, model: Architecture, name: str) -> RowMap:
        """Where the linear that diffusers calls `name` is stored."""
        rows = model.linears[name][0]
        home = model.original_linears[name] if self.original else RowMap(name, rows, (range(rows),))
        return replace(home, name=self.prefix + home.name)

    def tensor(self, model: Architecture, name: str, tensors: dict[str, Stored]) -> str:
        """The stored name of any other tensor: the first of its spellings that the file has."""
        spellings = [name, *model.tied.get(name, ())]  # a file may hold a tied tensor only once
        if self.original and model.recipe:
            home, endings = model.original_tensors[name], model.recipe.original_endings
            spellings = [home, *(home.removesuffix(a) + b for a, b in endings.items() if home.endswith(a))]
        return self.prefix + next((key for key in spellings if self.prefix + key in tensors), spellings[0])

    def find(self, model: Architecture, name: str, tensors: dict[str, Stored]) -> Stored | None:
        """The stored tensor behind the state-dict key `name`."""
        if name in model.tensors:
            return tensors.get(self.tensor(model, name, tensors))
        module, _, leaf = name.rpartition(".")
        return tensors.get(f"{self.linear(model, module).name}.{leaf}")


def _fullest(recipe: Recipe) -> Architecture:
    """One block of each kind and every optional part: enough to look names up."""
    settings = {key: value is False or value for key, value in recipe.defaults.items()}
    ones = [*recipe.optional, *(stack.count for stack in recipe.stacks.values())]
    return build(recipe, settings | dict.fromkeys(ones, 1))


def _best_naming(tensors: dict[str, Stored], model: Architecture) -> tuple[int, Naming]:
    """The naming under which the file has the most of the model's tensors, and how many."""
    names, kinds = model.shapes(), (False, True) if model.recipe else (False,)
    namings = [Naming(prefix, original) for prefix in PREFIXES for original in kinds]
    counts = [sum(naming.find(model, name, tensors) is not None for name in names) for naming in namings]
    return max(counts), namings[counts.index(max(counts))]


def find_naming(tensors: dict[str, Stored], model: Architecture, file: Path) -> Naming:
    """How a file names the tensors of a known model."""
    count, naming = _best_naming(tensors, _fullest(model.recipe) if model.recipe else model)
    if count <= min(SHARED_NAMES, len(model.shapes()) // 2):
        cause = f"The tensor names are not those of {model.model_class}."
        remedy = (
            "Use the config that came with these weights. A class without a recipe needs diffusers' names."
        )
        raise fault(file, next(iter(tensors), None), cause, remedy)
    return naming


def recognize(tensors: dict[str, Stored], recipe: Recipe | None, file: Path) -> tuple[Recipe, Naming]:
    """The recipe and naming that account for the most tensors of a file without a config."""
    families = [recipe] if recipe else list(built_in().values())
    candidates = [candidate for family in families for candidate in (family, *family.variants.values())]
    found = [(*_best_naming(tensors, _fullest(candidate)), candidate) for candidate in candidates]
    count, naming, best = max(found, key=lambda entry: entry[0])
    if count <= SHARED_NAMES:
        cause = f"The tensor names are not those of a {' or '.join(r.family for r in families)} transformer."
        raise fault(file, next(iter(tensors), None), cause, f"Any other needs its config. {GIVE_CONFIG}")
    return best, naming


def infer_config(recipe: Recipe, naming: Naming, tensors: dict[str, Stored], file: Path) -> dict[str, Any]:
    """Sizes come from the tensors. What they cannot show keeps the value of the published models."""
    config = {"_class_name": recipe.model_class, **recipe.defaults, **dict.fromkeys(recipe.optional)}
    for key, shape in revealing_shapes(recipe, naming, tensors).items():
        rule = recipe.infer[key]
        size = rule.size(shape)
        if size is not None and size % rule.per == 0:
            config[key] = size if rule.axis is None else size // rule.per
        elif shape is not None or key not in recipe.optional:
            tensor = naming.find(_fullest(recipe), rule.tensor, tensors)
            cause = f"`{key}` cannot be inferred: this tensor is missing or has an unusual shape."
            raise fault(file, tensor.name if tensor else rule.tensor, cause, GIVE_CONFIG)
    return config | count_blocks(recipe, naming, tensors)


def revealing_shapes(
    recipe: Recipe, naming: Naming, tensors: dict[str, Stored]
) -> dict[str, tuple[int, ...] | None]:
    """For each config key that can be inferred, the unpacked shape of the tensor that shows it."""
    model = _fullest(recipe)
    found = {key: naming.find(model, rule.tensor, tensors) for key, rule in recipe.infer.items()}
    return {key: _unpacked_shape(tensor) if tensor else None for key, tensor in found.items()}


def _unpacked_shape(tensor: Stored) -> tuple[int, ...]:
    return tuple(size * (1 + (tensor.dtype == "U8" and axis == 1)) for axis, size in enumerate(tensor.shape))


def count_blocks(recipe: Recipe, naming: Naming, tensors: dict[str, Stored]) -> dict[str, int]:
    """The length of each stack, by its config key."""
    counts = {}
    for name, stack in recipe.stacks.items():
        stored = stack.original if naming.original and stack.original else name
        block = re.compile(re.escape(naming.prefix + stored) + r"\.([0-9]{1,9})\.")
        counts[stack.count] = max((int(m[1]) + 1 for key in tensors if (m := block.match(key))), default=0)
    return counts
