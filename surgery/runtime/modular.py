"""Builds diffusers' modular pipelines from a folder, and offloads them.

Their own `from_pretrained` and `load_components` are not used: those look for code, follow the index to
other repositories, and only log a component that fails to load.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

from surgery.calls import is_modular_class
from surgery.checkpoint.files.components import convertible_components, listed_components
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.index import BLOCKS, is_modular, with_own_folders
from surgery.errors import CheckpointError, OptionError
from surgery.families import component_dtypes

_PRUNED = "SequentialPipelineBlocks"  # what a pipeline of one workflow saves as its blocks


def empty_pipeline(index: dict[str, Any], workflow: str | None = None) -> Any:
    """The pipeline's steps, without any model. Nothing else of the index is read."""
    kind = getattr(diffusers, name := index["_class_name"], None)
    if (own := getattr(kind, "default_blocks_name", None)) is None or kind is None:
        raise CheckpointError(f"diffusers {diffusers.__version__} has no ready pipeline {brief(name)}.")
    if index.get(BLOCKS) not in (None, own, _PRUNED):
        raise CheckpointError(f"{name} is only loaded with its own {own}, not with {brief(index[BLOCKS])}.")
    try:
        return kind(workflow=workflow)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise OptionError(f"workflow={workflow!r} cannot be used. {error}") from error


def keywords_of(index: dict[str, Any]) -> list[str]:
    blocks = empty_pipeline(index).blocks
    return ["workflow", *(spec.name for spec in (*blocks.expected_components, *blocks.expected_configs))]


def left_out(index: dict[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The transformers that `given` sets to None, or that its workflow has no use for."""
    if not is_modular(index):
        return []
    used = empty_pipeline(index, given.get("workflow")).component_names
    return [
        name for name in convertible_components(index) if name not in used or given.get(name, ...) is None
    ]


def idle_transformers(index: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, None]:
    """None for each transformer that a call with a prompt and these arguments would not reach."""
    if not is_modular(index):
        return {}
    steps = empty_pipeline(index).blocks.get_execution_blocks(prompt="", **arguments)
    used, listed = [spec.name for spec in steps.expected_components], convertible_components(index)
    for name in used:
        if name.startswith("transformer") and name not in listed:
            raise CheckpointError(f"This request needs `{name}`, and the pipeline was saved without it.")
    return dict.fromkeys(name for name in listed if name not in used)


def require_folders(
    folder: Path, index: dict[str, Any], given: Mapping[str, Any], others: Collection[str] = ()
) -> None:
    """Each component must be in `folder`, in `given` or among `others`."""
    used = empty_pipeline(index, given.get("workflow")).component_names
    for name in listed_components(index):
        if name in used and name not in (*given, *others) and not (folder / name).is_dir():
            raise CheckpointError(
                f"{folder} has no folder `{name}`, and nothing is fetched from the repositories that a "
                f"modular index names. Download it there, pass {name}= (None to do without), or choose a "
                "workflow= that does not use it."
            )


def assemble(folder: Path, index: dict[str, Any], dtype: torch.dtype, given: Mapping[str, Any]) -> Any:
    """For an index that has been checked. `given` has components, settings and perhaps a `workflow`."""
    parts = dict(given)
    kind, dtypes = type(empty_pipeline(index)), component_dtypes(index, dtype)
    settings = with_own_folders(index) | {BLOCKS: kind.default_blocks_name}
    pipe = kind(modular_config_dict=settings, workflow=parts.pop("workflow", None))
    for name, (library, class_name) in listed_components(index).items():
        if name in pipe.component_names and name not in parts:
            component = simple_get_class_obj(library, class_name)
            options: dict[str, Any] = {"trust_remote_code": False} if library == "transformers" else {}
            if issubclass(component, torch.nn.Module) or class_name.startswith("AutoModel"):
                options |= {"dtype": dtypes.get(name, dtype), "use_safetensors": True}
            parts[name] = component.from_pretrained(folder / name, **options)
    pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
    pipe.name_or_path = str(folder)  # as a standard pipeline has
    return pipe


def enable_model_offload(pipe: Any, device: torch.device) -> None:
    """For a pipeline of either kind. In a modular one, a model leaves the GPU when another needs the room."""
    if not is_modular_class(type(pipe)):
        pipe.enable_model_cpu_offload(device=device)
    elif device.type != "cpu":
        manager: Any = diffusers.ComponentsManager()
        for name, part in pipe.components.items():
            if isinstance(part, torch.nn.Module):
                manager.add(name, part)
        manager.enable_auto_cpu_offload(device)
