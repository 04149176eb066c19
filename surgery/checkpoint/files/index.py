"""Reads and writes a pipeline's index, standard or modular. Imports neither torch nor diffusers.

A modular index also names a repository for each component, often the one that the pipeline was copied or
quantized from. Reading drops that name, so a component only ever comes from the folder beside the index.
"""

import os
from pathlib import Path
from typing import Any

from surgery.checkpoint.files.components import listed_components
from surgery.checkpoint.files.documents import brief, read_json, write_json
from surgery.checkpoint.findings import fault

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
BLOCKS = "_blocks_class_name"  # the steps of a modular pipeline
_REPOSITORY = "pretrained_model_name_or_path"


def is_modular(index: dict[str, Any]) -> bool:
    return str(index.get("_class_name")).endswith("ModularPipeline")


def is_pipeline(folder: Path) -> bool:
    return (folder / INDEX).is_file() or (folder / MODULAR_INDEX).is_file()


def index_file(folder: Path) -> Path:
    """Of the two, the one that describes a standard pipeline if there is one."""
    standard, modular = folder / INDEX, folder / MODULAR_INDEX
    if os.path.lexists(modular) and (not os.path.lexists(standard) or is_modular(read_json(standard))):
        return modular
    return standard


def read_index(folder: Path) -> dict[str, Any]:
    """With `[library, class]` for each component."""
    index = read_json(file := index_file(folder))
    for name, (*_, place) in _placed(index).items():
        for key, expected in (("subfolder", name), ("variant", None)):
            if (place.get(key) or expected) != expected:
                cause = f"{brief(name)} has the {key} {brief(place[key])}, which is not supported."
                remedy = (
                    "Put its files, without a variant, in a folder of its own name, and correct the entry."
                )
                raise fault(file, None, cause, remedy)
    return without_places(index)


def write_index(folder: Path, index: dict[str, Any]) -> None:
    if is_modular(index):
        write_json(folder / MODULAR_INDEX, with_own_folders(index))
    else:
        write_json(folder / INDEX, index)


def without_places(index: dict[str, Any]) -> dict[str, Any]:
    """A component that was not loaded when the index was saved has its class only beside its repository."""
    index = dict(index)
    for name, (*pair, place) in _placed(index).items():
        only_placed = pair == [None, None] and (place.get(_REPOSITORY) or place.get("repo"))
        index[name] = place.get("type_hint") or [] if only_placed else pair
    return index


def with_own_folders(index: dict[str, Any]) -> dict[str, Any]:
    """As diffusers wants a modular index. With no repository, it too looks only in the pipeline's folder."""
    return index | {
        name: [*pair, {"type_hint": pair, _REPOSITORY: None, "subfolder": name}]
        for name, pair in listed_components(index).items()
    }


def _placed(index: dict[str, Any]) -> dict[str, list[Any]]:
    """The entries of the form `[library, class, place]`."""
    entries = listed_components(index) if is_modular(index) else {}
    return {name: entry for name, entry in entries.items() if len(entry) == 3 and isinstance(entry[2], dict)}
