"""Recognizes a file's family and naming."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.model.architecture import Architecture, RowMap
from surgery.checkpoint.model.from_recipe import build
from surgery.checkpoint.model.recipe import Recipe, built_in

PREFIXES = ("", "model.diffusion_model.", "diffusion_model.")
SHARED_NAMES = 5  # unrelated models have a few names in common, such as `proj_out`
OWN_NAMES = 2  # a file of the class may have a few stray or renamed tensors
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
        if module not in model.linears:
            return tensors.get(self.prefix + name)
        return tensors.get(f"{self.linear(model, module).name}.{leaf}")


def fullest(recipe: Recipe) -> Architecture:
    """One member of each stack and every optional part: enough to look names up."""
    return build(recipe, {key: value or True for key, value in recipe.all_defaults().items()}, count=1)


def _best_naming(tensors: dict[str, Stored], model: Architecture) -> tuple[int, Naming]:
    """The naming under which the file has the most of the model's tensors, and how many."""
    names, kinds = model.shapes(), (False, True) if model.recipe else (False,)
    namings = [Naming(prefix, original) for prefix in PREFIXES for original in kinds]
    found = ([naming.find(model, name, tensors) for name in names] for naming in namings)
    counts = [len({tensor.name for tensor in each if tensor}) for each in found]
    return max(counts), namings[counts.index(max(counts))]


def find_naming(tensors: dict[str, Stored], model: Architecture, file: Path) -> Naming:
    """How a file names the tensors of a known model."""
    count, naming = _best_naming(tensors, fullest(model.recipe) if model.recipe else model)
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
    found = [(*_best_naming(tensors, fullest(candidate)), candidate) for candidate in candidates]
    # A variant has all its family's tensors, so it needs more than a few of its own.
    count, naming, best = max(found, key=lambda entry: entry[0] - OWN_NAMES * (entry[2] not in families))
    if count <= SHARED_NAMES:
        cause = f"The tensor names are not those of a known family: {', '.join(r.family for r in families)}."
        raise fault(file, next(iter(tensors), None), cause, f"Any other needs its config. {GIVE_CONFIG}")
    if len(strangers := _strangers(tensors, naming, best)) > OWN_NAMES:
        cause = f"The file resembles a {best.model_class}, but has {len(strangers)} other kinds of module."
        raise fault(file, strangers[0], cause, f"Another class needs its config. {GIVE_CONFIG}")
    return best, naming


def _strangers(tensors: dict[str, Stored], naming: Naming, recipe: Recipe) -> list[str]:
    """A tensor of each kind of module that the recipe has no place for."""

    def kind(name: str) -> str:
        return re.sub(r"[0-9]+", "0", name.rpartition(".")[0])

    model = fullest(recipe)
    known = {kind(naming.tensor(model, name, tensors)) for name in model.tensors}
    known |= {kind(f"{naming.linear(model, name).name}.weight") for name in model.linears}
    weights = {kind(name): tensor.name for name, tensor in tensors.items() if name.endswith(".weight")}
    return [name for module, name in weights.items() if module not in known]
