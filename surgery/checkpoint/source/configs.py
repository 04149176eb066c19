"""Finds the model that a source holds: by its diffusers config, or else by its tensors."""

from pathlib import Path
from typing import Any

from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.folders import NO_CODE, Transformer
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.config_values import check_bookkeeping
from surgery.checkpoint.model.from_class import GIVE_TRANSFORMER
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.model.recipe import Recipe, built_in
from surgery.checkpoint.source import naming
from surgery.checkpoint.source.inferring import infer_config
from surgery.checkpoint.source.naming import Naming


def describe_config(transformer: Transformer, given: Recipe | None) -> Architecture | None:
    """By the recipe of the config's class, or else by the class itself. None without a diffusers config."""
    config, file = transformer.config, transformer.config_file
    if config is None or file is None or _recipe_of_authors(config, given):
        return None
    name = config.get("_class_name")
    if config.get("auto_map") or config.get("trust_remote_code") or isinstance(name, list):
        raise fault(file, None, "The config asks for custom code.", NO_CODE)
    if name is None:
        found = config.get("architectures") or config.get("model_type")
        cause = f"It configures {brief(found)}, not a diffusers transformer." if found else ""
        raise fault(file, None, cause or "The config has no `_class_name`.", GIVE_TRANSFORMER)
    if given is None:
        return describe_model(name, config, file)
    if (recipe := given.for_class(name)) is None:
        raise fault(file, None, f"The {given.family} recipe does not fit {brief(name)}.", "Drop --recipe.")
    return describe_recipe(recipe, config, file)


def match_model(
    transformer: Transformer,
    model: Architecture | None,
    given: Recipe | None,
    tensors: dict[str, Stored],
    weights_file: Path,
    findings: Findings,
) -> tuple[dict[str, Any], Architecture, Naming]:
    """The diffusers config, its model, and how `tensors` are named. `model` is `describe_config`'s."""
    config, file = transformer.config or {}, transformer.config_file or weights_file
    if model:
        if model.misfit:
            findings.add("note", file, None, model.misfit, "It runs at the generic level.")
        names = naming.find_naming(tensors, model, weights_file)
    else:
        recipe, names = naming.recognize(tensors, _recipe_of_authors(config, given) or given, weights_file)
        config = infer_config(recipe, names, tensors, weights_file) | _translated(config, recipe)
        lacking = "The config is not diffusers'" if transformer.config else "There is no config"
        cause = f"{lacking}, so the architecture is inferred from the tensors."
        findings.add("note", file, None, cause, f"{recipe.unseen} --config gives another.".lstrip())
        model = describe_recipe(recipe, config, file)
    sharded = len({tensor.file for tensor in tensors.values()}) > 1
    if sharded and names.original and model.recipe and (cause := model.recipe.original_shards):
        raise fault(transformer.path, None, cause, "Use the model's diffusers folder, or a single file.")
    check_bookkeeping(config, file, findings)
    known = (*model.settings, *(model.recipe.unused if model.recipe else ()), "quantization_config")
    for key in config:
        if key not in known and not key.startswith("_"):
            cause = f"The key {brief(key)} means nothing to {model.model_class}."
            findings.add("warning", file, None, cause, "Check that this is a model of that class.")
    return config, model, names


def _recipe_of_authors(config: dict[str, Any], given: Recipe | None) -> Recipe | None:
    """The recipe of the model whose authors' own code wrote `config`."""
    for recipe in [given] if given else built_in().values():
        if recipe.original_config and recipe.original_config.model_class == config.get("_class_name"):
            return recipe
    return None


def _translated(config: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """What the authors' config states, under diffusers' keys."""
    keys = recipe.original_config.keys if recipe.original_config else {}
    return {ours: config[theirs] for theirs, ours in keys.items() if theirs in config}
