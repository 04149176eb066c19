"""Decides whether a model is described by a recipe, and so fused, or by its class."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.from_class import describe_class
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.recipe import recipe_for_class
from surgery.checkpoint.model.settings import misfits


def describe_model(name: object, config: dict[str, Any], file: Path | str) -> Architecture:
    """The model that the class `name` builds from `config`, at the highest level that it can have."""
    recipe = recipe_for_class(name)
    if recipe is None:
        return describe_class(name, config, file)
    if recipe.or_generic and (causes := misfits(recipe, config)):
        misfit = f"The {recipe.family} recipe does not describe this {name}: {causes[0]}"
        return replace(describe_class(name, config, file), misfit=misfit)
    return describe_recipe(recipe, config, file)
