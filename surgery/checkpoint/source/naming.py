"""Recognizes a file's family and naming, and infers the config of a file that came without one."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.model import architecture
from surgery.checkpoint.model.architecture import Architecture, Place
from surgery.checkpoint.model.recipe import Recipe, built_in

PREFIXES = ("", "model.diffusion_model.", "diffusion_model.")
GIVE_CONFIG = "Pass the transformer's diffusers config.json with --config."


@dataclass(frozen=True)
class Naming:
    """`original` names are the model authors' own, as opposed to diffusers'."""

    prefix: str
    original: bool

    def place(self, model: Architecture, name: str) -> Place:
        """Where the linear or tensor that diffusers calls `name` is stored."""
        if self.original:
            place = model.original[name]
            return Place(self.prefix + place.name, place.total, place.rows)
        rows = (model.linears.get(name) or model.tensors[name])[0]
        return Place(self.prefix + name, rows, (range(rows),))

    def find(self, model: Architecture, name: str, tensors: dict[str, Stored]) -> Stored | None:
        """The stored tensor behind the state-dict key `name`."""
        if name in model.tensors:
            return tensors.get(self.place(model, name).name)
        module, _, leaf = name.rpartition(".")
        return tensors.get(f"{self.place(model, module).name}.{leaf}")


def _fullest(recipe: Recipe) -> Architecture:
    """One block of each kind and every optional part: enough to look names up."""
    settings = {key: value is False or value for key, value in recipe.defaults.items()}
    ones = [*recipe.optional, *(stack.count for stack in recipe.stacks.values())]
    return architecture.build(recipe, settings | dict.fromkeys(ones, 1))


def recognize(tensors: dict[str, Stored], recipe: Recipe | None, file: Path) -> tuple[Recipe, Naming]:
    """The family and naming that account for the most tensors."""
    recipes = [recipe] if recipe else list(built_in().values())
    best, most = None, 5  # unrelated models share a few names, such as `proj_out`
    for candidate in recipes:
        model = _fullest(candidate)
        names = model.shapes()
        for naming in (Naming(prefix, original) for prefix in PREFIXES for original in (False, True)):
            count = sum(naming.find(model, name, tensors) is not None for name in names)
            if count > most:
                best, most = (candidate, naming), count
    if best is None:
        cause = f"The tensor names are not those of a {' or '.join(r.family for r in recipes)} transformer."
        raise fault(file, next(iter(tensors), None), cause, "Give a Wan 2.x or FLUX.1 transformer.")
    return best


def infer_config(recipe: Recipe, naming: Naming, tensors: dict[str, Stored], file: Path) -> dict[str, Any]:
    """Sizes come from the tensors. What they cannot show keeps the value of the published models."""
    model = _fullest(recipe)
    config = {"_class_name": recipe.model_class, **recipe.defaults, **dict.fromkeys(recipe.optional)}
    for key, rule in recipe.infer.items():
        tensor = naming.find(model, rule.tensor, tensors)
        if rule.axis is None:
            config[key] = tensor is not None
        elif tensor is not None and rule.axis < len(tensor.shape) and tensor.shape[rule.axis] % rule.per == 0:
            two_per_byte = tensor.dtype == "U8" and rule.axis == 1
            config[key] = tensor.shape[rule.axis] * (1 + two_per_byte) // rule.per
        elif tensor is not None or key not in recipe.optional:
            cause = f"`{key}` cannot be inferred: this tensor is missing or has an unusual shape."
            raise fault(file, tensor.name if tensor else rule.tensor, cause, GIVE_CONFIG)
    for name, stack in recipe.stacks.items():
        block = re.compile(
            re.escape(naming.prefix + (stack.original if naming.original else name)) + r"\.([0-9]{1,9})\."
        )
        config[stack.count] = max((int(m[1]) + 1 for key in tensors if (m := block.match(key))), default=0)
    return config
