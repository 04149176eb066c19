"""Compares a transformer with the one that a base pipeline was made for."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.files.documents import brief, read_json
from surgery.checkpoint.files.folders import CONFIG, Transformer
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import Findings, UnsoundCheckpoint, fault
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.recipe import Recipe
from surgery.checkpoint.source import inferring, naming
from surgery.checkpoint.source.configs import describe_config
from surgery.checkpoint.source.dialect import read_dialect

ANOTHER_BASE = "Give the pipeline that this model was made for as --base (base= in Python)."
Difference = tuple[str, Any, Any]  # a config key, its value in the transformer, and in the base


def fit_to_base(
    transformer: Transformer, folder: Path, listed_class: object, recipe: Recipe | None, findings: Findings
) -> Transformer:
    """`transformer`, with the config in the base's `folder` if it has none. A misfit is refused."""
    own, file = describe_config(transformer, recipe), folder / CONFIG
    config = read_json(file) if os.path.lexists(file) else {}
    wanted = describe_config(Transformer("", folder, config, file), recipe) if config else None
    if wanted is None:
        found = own or naming.recognize(_tensors(transformer), recipe, transformer.path)[0]
        _refuse(_between_classes(found.model_class, listed_class), transformer.path, folder)
        cause = "The base has no diffusers config for this transformer, so only its class is compared."
        findings.add("warning", file, None, cause, "Restore the config; the weights are not needed.")
        return transformer
    if own:
        _refuse(_between_models(own, wanted), transformer.path, folder)
        return transformer
    _refuse(_from_tensors(_tensors(transformer), wanted, transformer.path), transformer.path, folder)
    config.pop("quantization_config", None)
    return replace(transformer, config=config, config_file=file, borrowed_config=True)


def _tensors(transformer: Transformer) -> dict[str, Stored]:
    """Reading the source gives the findings again, so they are dropped here."""
    return read_dialect(transformer, transformer.read_weights(), Findings()).tensors


def _refuse(differences: list[Difference], path: Path, base: Path) -> None:
    if differences:
        parts = (
            f"`{key}` is {brief(own)} here and {brief(theirs)} there" for key, own, theirs in differences
        )
        raise fault(path, None, f"It does not fit {base}: {'; '.join(parts)}.", ANOTHER_BASE)


def _between_classes(own: str, wanted: object) -> list[Difference]:
    return [] if own == wanted else [("_class_name", own, wanted)]


def _between_models(own: Architecture, wanted: Architecture) -> list[Difference]:
    """Values that shape no tensor may differ, and the transformer keeps its own."""
    if own.model_class != wanted.model_class:
        return _between_classes(own.model_class, wanted.model_class)
    if own.shapes() == wanted.shapes():
        return []
    pairs = ((key, value, wanted.settings.get(key)) for key, value in own.settings.items())
    return [(key, value, theirs) for key, value, theirs in pairs if value != theirs]


def _from_tensors(tensors: dict[str, Stored], wanted: Architecture, path: Path) -> list[Difference]:
    """Without a recipe only the names are compared here. Reading names each tensor of another shape."""
    try:
        names = naming.find_naming(tensors, wanted, path)
    except UnsoundCheckpoint:
        cause = f"The tensor names are not those of {wanted.model_class}, which the base has."
        raise fault(path, None, cause, ANOTHER_BASE) from None
    return inferring.differences(wanted, names, tensors) if wanted.recipe else []
