"""The arguments of one forward call, as a safetensors file.

A tensor is stored under its path: `timestep`, `x.0` in a list, `added_cond_kwargs.resolution` in a dict.
What holds no tensor is in the metadata `arguments`, a JSON object with such paths as its keys. JSON has no
tuples, and some models tell them from lists, so the metadata `tuples` lists their paths.
"""

import inspect
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from surgery.errors import OptionError
from surgery.torch_private import tree_leaves, uncompiled


def save_call(path: str | os.PathLike[str], model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """Writes the arguments of `model(*args, **kwargs)`. The model may be a stock one."""
    names = list(inspect.signature(type(uncompiled(model)).forward).parameters)[1:]
    tensors: dict[str, Tensor] = {}
    others: dict[str, Any] = {}
    tuples: list[str] = []

    def store(name: str, value: Any) -> None:
        if isinstance(value, Tensor):  # a copy, since the format refuses tensors that share memory
            tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            _each_entry(name, value, store, tuples)
        else:
            others[name] = _as_json(name, value, tuples)

    for name, value in (dict(zip(names, args, strict=False)) | kwargs).items():
        store(name, value)
    save_file(tensors, path, {"arguments": json.dumps(others), "tuples": json.dumps(tuples)})


def _as_json(name: str, value: Any, tuples: list[str]) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return _each_entry(name, value, lambda inner, entry: _as_json(inner, entry, tuples), tuples)


def _each_entry(name: str, value: Any, function: Callable[[str, Any], Any], tuples: list[str]) -> Any:
    """Maps `function(path, entry)` over a container, and notes in `tuples` if it is one."""
    if isinstance(value, tuple):
        tuples.append(name)
    if isinstance(value, list | tuple):
        return [function(f"{name}.{index}", entry) for index, entry in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) and key.isidentifier() for key in value):
        return {key: function(f"{name}.{key}", entry) for key, entry in value.items()}
    raise OptionError(
        f"Cannot save {name}, a {type(value).__name__}. A file holds tensors, numbers, strings and None, "
        "also in lists, tuples, and dicts whose keys are names. Run the pipeline without this argument; "
        "if it is a cache, turn caching off."
    )


def read_entries(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
    """The file's tensors and other values, by their paths, and the paths of its tuples."""
    try:
        with safe_open(path, "pt") as file:
            tensors, metadata = file.get_tensors(), file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise OptionError(f"--inputs: cannot read {path} as a safetensors file ({error}).") from error

    def parsed(key: str, kind: type, described: str) -> Any:
        try:
            value = json.loads(metadata[key]) if key in metadata else kind()
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, kind):
            raise OptionError(f"--inputs: the metadata {key!r} of {path} is not {described}.")
        return value

    others = parsed("arguments", dict, "a JSON object")
    if twice := tensors.keys() & others.keys():
        raise OptionError(f"--inputs: {path} holds {min(twice)} both as a tensor and in its metadata.")
    return tensors, others, parsed("tuples", list, "a JSON list")


def nested(entries: dict[str, Any], tuples: list[str], prefix: str = "") -> dict[str, Any]:
    """Gathers the values by the first part of their paths, into the containers that the other parts spell."""
    groups: dict[str, dict[str, Any]] = {}
    for path, value in entries.items():
        head, _, rest = path.partition(".")
        groups.setdefault(head, {})[rest] = value
    return {head: _gathered(prefix + head, group, tuples) for head, group in groups.items()}


def _gathered(name: str, group: dict[str, Any], tuples: list[str]) -> Any:
    if "" in group:
        if len(group) > 1:
            raise OptionError(f"--inputs: the file holds both {name} and {name}.{max(group)}.")
        return _with_tuples(name, group[""], tuples)
    inner = nested(group, tuples, f"{name}.")
    if not any(key.isdigit() for key in inner):
        return inner
    places = [str(index) for index in range(len(inner))]
    if missing := [place for place in places if place not in inner]:
        raise OptionError(f"--inputs: the list {name} lacks {name}.{missing[0]}.")
    return (tuple if name in tuples else list)(inner[place] for place in places)


def _with_tuples(name: str, value: Any, tuples: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(f"{name}.{key}", entry, tuples) for key, entry in value.items()}
    if not isinstance(value, list):
        return value
    entries = (_with_tuples(f"{name}.{index}", entry, tuples) for index, entry in enumerate(value))
    return tuple(entries) if name in tuples else list(entries)
