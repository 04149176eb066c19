"""Makes `save_pretrained` write a checkpoint that loads, or refuse before it touches the folder.

diffusers writes the config, and a pipeline's other components, before it consults a quantizer. So its
methods are wrapped. For anything without a re-packed model, the wrappers only call the original.
"""

import functools
import inspect
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from surgery import resources, torch_private
from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.folders import CONFIG
from surgery.checkpoint.files.staging import DestinationError
from surgery.checkpoint.files.tensors import SHARD_INDEX, Stored, Weights, read_files
from surgery.checkpoint.findings import Findings, UnsoundCheckpoint, printable
from surgery.checkpoint.format import checksums
from surgery.checkpoint.format.config import read_config
from surgery.checkpoint.format.validate import scan, validate
from surgery.errors import OptionError
from surgery.options import keywords, refuse_unknown
from surgery.runtime.loaded import is_loaded

DTYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.bool: "BOOL",
}
_PUSH_ARGUMENTS = ("repo_id", "token", "private", "commit_message", "create_pr")
_MODULAR_ARGUMENTS = ("overwrite_modular_index", "update_model_card")
_MODEL = Path("the model")


@dataclass(frozen=True)
class _InMemory(Stored):
    """Lets the checks of a file read a tensor that is not written yet."""

    tensor: torch.Tensor = field(compare=False)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self.tensor.detach().contiguous().view(-1).view(torch.uint8)[start:stop].cpu().numpy()


@functools.cache
def guard_saving() -> None:
    """Wraps the methods, once in a process."""
    owner: Any
    for owner in (diffusers.ModelMixin, diffusers.DiffusionPipeline, diffusers.ModularPipeline):
        save = _save_model if owner is diffusers.ModelMixin else _save_pipeline
        owner.save_pretrained = _wrap(owner.save_pretrained, save)


def _wrap(stock: Callable[..., Any], save: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)  # a pipeline reads the signatures of its components' methods
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [self] if isinstance(self, torch.nn.Module) else vars(self).values()
        models = [part for part in parts if isinstance(part, torch.nn.Module) and is_loaded(part)]
        if not models:
            return stock(self, *args, **kwargs)
        arguments = dict(signature.bind(self, *args, **kwargs).arguments)
        arguments |= arguments.pop("kwargs", {})
        del arguments["self"]
        own = _MODULAR_ARGUMENTS if isinstance(self, diffusers.ModularPipeline) else ()
        refuse_unknown(arguments, (*keywords(stock), *_PUSH_ARGUMENTS, *own))
        folder = resources.user_path(arguments.pop("save_directory"))
        if not arguments.get("safe_serialization", True) or arguments.get("use_flashpack"):
            raise OptionError(
                "A re-packed checkpoint is always safetensors: drop safe_serialization or use_flashpack."
            )
        if folder.is_file():
            raise DestinationError(f"{folder} is a file. Name a folder to save into.")
        return save(functools.partial(stock, self), models, folder, arguments)

    return save_pretrained


def _save_pipeline(stock: Callable[..., Any], models: list[Any], folder: Path, options: dict) -> None:
    for model in models:
        _require_loadable(torch_private.uncompiled(model))
    stock(str(folder), **options)


def _save_model(stock: Callable[..., Any], models: list[Any], folder: Path, options: dict) -> None:
    _require_loadable(models[0])
    if options.get("push_to_hub") or not options.get("is_main_process", True):
        stock(str(folder), **options)  # these work on the folder itself
        return
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    with tempfile.TemporaryDirectory(prefix=".surgery-", dir=nearest) as draft:
        stock(draft, **options)
        written = sorted(Path(draft).iterdir(), key=lambda path: (path.suffix == ".json", path.name))
        read_files(path for path in written if path.suffix == ".safetensors")
        folder.mkdir(parents=True, exist_ok=True)
        for path in written:
            os.replace(path, folder / path.name)
    _remove_stale(folder, {path.name for path in written}, options.get("variant"))


def _remove_stale(folder: Path, written: set[str], variant: str | None) -> None:
    """An earlier save's shards and index, which a loader would prefer to the new weights."""
    stem, tag = SHARD_INDEX.partition(".")[0], re.escape(f".{variant}") if variant else ""
    earlier = re.compile(rf"{stem}({tag}(-\d+-of-\d+)?\.safetensors|\.safetensors\.index{tag}\.json)")
    for path in folder.iterdir():
        if earlier.fullmatch(path.name) and path.name not in written:
            path.unlink()


def _require_loadable(model: Any) -> None:
    """Runs the checks of `surgery check` on what would be written."""
    quantizer = model.hf_quantizer
    weights = _as_weights(stored_tensors(model.state_dict(), quantizer.stored))
    for name, _ in model.named_parameters():
        # A new child of the model itself was lent by another model, as some pipelines do to a ControlNet.
        lent, derived = name.partition(".")[0] not in quantizer.children, name.endswith(".expanded")
        if not (name in quantizer.parameters or lent or derived):
            raise OptionError(
                f"The model has gained {name!r}, for which a re-packed checkpoint has no place. "
                "Put back the module that was replaced or wrapped before save_pretrained()."
            )
    if quantizer.from_memory:
        _record_checksums(quantizer.quantization_config.content, weights.tensors)
    settings, findings, file = json.loads(model.to_json_string()), Findings(), _MODEL / CONFIG
    try:
        config = read_config(settings.get("quantization_config"), file)
        validate(config, weights, settings, file)
        scan(config, weights, file, findings, lambda size: None)
        findings.raise_faults()
    except UnsoundCheckpoint as error:
        first = next(finding for finding in error.findings if finding.severity == "fault")
        raise OptionError(
            f"Nothing was saved, because it could not be loaded again. {printable(first.tensor or CONFIG)}: "
            f"{printable(first.cause)} Undo the change, or load the model again."
        ) from None


def _record_checksums(content: dict[str, Any], tensors: dict[str, Stored]) -> None:
    """Into the `quantization_config` of a model that `optimize` packed."""
    config = read_config(content)
    sums = checksums.for_config(tensors, _checksums(tensors), config.blocks)
    content.update(replace(config, checksums=sums).sealed().to_dict())


def _checksums(tensors: dict[str, Stored]) -> dict[str, str]:
    return {name: hashing.new(tensor.read().data).hexdigest() for name, tensor in tensors.items()}


def stored_tensors(state_dict: dict[str, Any], stored: frozenset[str]) -> dict[str, torch.Tensor]:
    """The part of a state dict that a checkpoint holds. The rest is derived from it."""
    if any(".base_layer." in key or "_ip." in key for key in state_dict):
        raise OptionError(
            "A re-packed checkpoint holds no adapters. Call unload_lora_weights() and "
            "unload_ip_adapter() before save_pretrained(), and save a LoRA with save_lora_adapter()."
        )
    if missing := stored - state_dict.keys():
        raise OptionError(
            f"The model no longer has {min(missing)!r}, so its checkpoint could not be loaded. "
            "Put back the module that was replaced or wrapped before save_pretrained()."
        )
    return {key: tensor for key, tensor in state_dict.items() if key in stored}


def header_entries(tensors: dict[str, torch.Tensor], blocks: tuple[str, ...]) -> dict[str, str]:
    """The checksums that diffusers copies into the header of every shard."""
    stored = _as_weights(tensors).tensors
    return {hashing.BLOCKS_KEY: json.dumps(checksums.with_dtypes(_checksums(stored), stored, blocks))}


def _as_weights(tensors: dict[str, torch.Tensor]) -> Weights:
    stored: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise OptionError(f"{name!r} is offloaded and has no data. Save before enabling offloading.")
        if tensor.dtype not in DTYPES:
            raise OptionError(f"{name!r} is {tensor.dtype}, which cannot be loaded. Save before casting it.")
        stored[name] = _InMemory(_MODEL, name, DTYPES[tensor.dtype], tuple(tensor.shape), 0, tensor)
    return Weights(stored, {_MODEL: {}})
