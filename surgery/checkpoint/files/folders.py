"""Finds the transformers in a pipeline folder, a transformer folder or a single file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.descriptors import QUANT_METHOD
from surgery.checkpoint.files import limits, signatures, tensors
from surgery.checkpoint.files.components import (
    TRANSFORMERS,
    convertible_components,
    is_stock_library,
    listed_components,
)
from surgery.checkpoint.files.documents import FETCH_LFS, LFS_POINTER, brief, open_file, read_json
from surgery.checkpoint.files.experts import check_experts
from surgery.checkpoint.files.index import BLOCKS, INDEX, index_file, is_modular, read_index
from surgery.checkpoint.files.needs import lacking
from surgery.checkpoint.files.pipeline_index import check_classes
from surgery.checkpoint.files.tensors import NO_PICKLES, PICKLES, Stored, Weights
from surgery.checkpoint.files.zeros import probe_for_holes
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, Findings, UnsoundCheckpoint, fault

CONFIG = "config.json"
BLOCKS_CONFIG = "modular_config.json"  # points to the code of a modular pipeline that brings its own
NO_CODE = "Code that comes with a checkpoint is never run; use a stock diffusers class."


@dataclass(frozen=True)
class Transformer:
    """A model to convert, or one that has been. A ControlNet counts as a transformer."""

    name: str  # its folder in a pipeline; empty for a bare transformer
    path: Path  # a folder or a file
    config: dict[str, Any] | None
    config_file: Path | None
    beside_quantized: bool = False  # another model of the pipeline is quantized, so this one need not be
    borrowed_config: bool = False  # from a base pipeline, so it says nothing about this one's quantization

    @property
    def repacked(self) -> bool:
        entries = (self.config or {}).get("quantization_config")
        return isinstance(entries, dict) and entries.get("quant_method") == QUANT_METHOD

    def read_weights(self) -> Weights:
        if self.path.is_dir():
            return tensors.read_folder(self.path)
        if self.path.name.endswith(".safetensors.index.json"):
            return tensors.read_indexed(self.path)
        return tensors.read_files([self.path])

    def files(self) -> list[Path]:
        """Its config, its weights and their index, for one that has diffusers' file names."""
        weights = self.read_weights().files
        named = (weights[0].with_name(name) for name in (CONFIG, tensors.SHARD_INDEX))
        return [*filter(Path.is_file, named), *weights]


Given = Mapping[str, Transformer | None]


@dataclass
class Checkpoint:
    path: Path
    index: dict[str, Any] | None = None  # a pipeline's, as `read_index` gives it
    transformers: list[Transformer] = field(default_factory=list)
    components: list[str] = field(default_factory=list)  # the pipeline's other folders

    @property
    def repacked(self) -> bool:
        return bool(self.transformers) and all(transformer.repacked for transformer in self.transformers)


def open_checkpoint(
    path: Path, config: Path | None, findings: Findings, quantizing: bool = False, given: Given | None = None
) -> Checkpoint:
    """Reads the JSON files, and no bulk data. `config` replaces each transformer's own.

    `quantizing` counts a pipeline's unquantized ControlNet among its transformers.
    `given` stand in for a pipeline's own, and None among them leaves one out.
    """
    checkpoint = Checkpoint(path)
    with findings.collect():
        if not os.path.exists(path):
            raise fault(path, None, "There is no such file or folder.", "Check the path.")
        if path.is_dir() and os.path.lexists(index_file(path)):
            _open_pipeline(checkpoint, config, findings, quantizing, given or {})
        else:
            checkpoint.transformers.append(open_transformer("", path, config))
    return checkpoint


def open_transformer(name: str, path: Path, config: Path | None) -> Transformer:
    if path.suffix in PICKLES and not path.is_dir():
        raise fault(path, None, "This is a pickle file.", NO_PICKLES)
    if config is not None:
        config = Path(os.path.expanduser(config))
        config = config / CONFIG if config.is_dir() else config
    elif path.is_dir() or path.name in (tensors.WEIGHTS, tensors.SHARD_INDEX):
        own = (path if path.is_dir() else path.parent) / CONFIG
        if os.path.lexists(own):
            config = own
        elif path.is_dir() and any(os.path.lexists(path / part / CONFIG) for part in TRANSFORMERS):
            remedy = "Restore it, or name the transformer's own folder."
            raise fault(path / INDEX, None, "The file is missing.", remedy)
    settings = read_json(config) if config else None
    # A quantizing exporter names its weights as diffusers does, so there they have gone missing.
    if path.is_dir() and not name and "quantization_config" not in (settings or {}):
        path = tensors.lone_file(path) or path
    return Transformer(name, path, settings, config)


def _open_pipeline(
    checkpoint: Checkpoint, config: Path | None, findings: Findings, quantizing: bool, given: Given
) -> None:
    file = index_file(checkpoint.path)
    checkpoint.index = index = read_index(checkpoint.path)
    if not isinstance(name := index.get("_class_name"), str) or not name.isidentifier():
        raise fault(file, None, f"The pipeline class {brief(name)} is not one of diffusers'.", NO_CODE)
    before = findings.fault_count
    convertible = convertible_components(index)
    if is_modular(index):
        _check_blocks(index, file)
        # Each workflow may have a transformer of its own, and people download those that they need.
        present = [name for name in convertible if given.get(name, os.path.isdir(checkpoint.path / name))]
        convertible = present or convertible
    main = [name for name in convertible if name in TRANSFORMERS] or convertible
    # The others join in if they are quantized, or, in a pipeline that is re-packed, if they are too.
    repacked = any(_quant_method(checkpoint.path, name) == QUANT_METHOD for name in main)
    methods = (QUANT_METHOD,) if repacked else (QUANT_METHOD, "modelopt")
    others = [name for name in convertible if _quant_method(checkpoint.path, name).startswith(methods)]
    others = convertible if quantizing and not repacked else others
    for name, entry in listed_components(index).items():
        with findings.collect():
            if not (name.isidentifier() and tensors.is_plain_name(name)):
                cause = f"The component {brief(name)} is not a folder of the pipeline."
                raise fault(file, None, cause, "Get the checkpoint from a source that you trust.")
            if len(entry) != 2 or not is_stock_library(entry[0]) or not str(entry[1]).isidentifier():
                raise fault(file, None, f"`{name}` is {brief(entry)}, not a stock class.", NO_CODE)
            folder = checkpoint.path / name
            if os.path.lexists(folder / f"{entry[0]}.py"):
                raise fault(folder / f"{entry[0]}.py", None, "diffusers would import this file.", NO_CODE)
            if name in given:
                checkpoint.transformers += filter(None, [given[name]])
            elif name not in (*main, *others):
                checkpoint.components.append(name)
            elif folder.is_dir():
                checkpoint.transformers.append(
                    open_transformer(name, folder, config if name in main else None)
                )
            else:
                raise fault(folder, None, _missing(checkpoint), DOWNLOAD_AGAIN)
    quantized = {
        part.name for part in checkpoint.transformers if (part.config or {}).get("quantization_config")
    }
    checkpoint.transformers = [
        replace(part, beside_quantized=bool(quantized - {part.name})) for part in checkpoint.transformers
    ]
    if not checkpoint.transformers and findings.fault_count == before:
        cause = f"The pipeline has no transformer or ControlNet, only {brief(checkpoint.components)}."
        raise fault(file, None, cause, "Give a pipeline that has one; a UNet cannot be converted.")
    if findings.fault_count == before:
        check_classes(index, file, findings)
        check_experts(index, file, {part.name: part for part in checkpoint.transformers}, findings)
    index |= {name: [None, None] for name, part in given.items() if part is None and name in index}


def _check_blocks(index: dict[str, Any], file: Path) -> None:
    known, blocks = signatures.exported_names(), index.get(BLOCKS)
    if blocks is not None and known and str(blocks) not in known:
        raise fault(file, None, f"The pipeline's blocks, {brief(blocks)}, are not diffusers'.", NO_CODE)
    if os.path.lexists(own := file.with_name(BLOCKS_CONFIG)) and "auto_map" in read_json(own):
        raise fault(own, None, "The pipeline's blocks are code of its own.", NO_CODE)


def _missing(checkpoint: Checkpoint) -> str:
    elsewhere = " It is never fetched from the repository named there." * is_modular(checkpoint.index or {})
    return f"{index_file(checkpoint.path).name} lists this folder, but it is missing.{elsewhere}"


def _quant_method(pipeline: Path, component: str) -> str:
    """What a component's config says, or else its tensors' names, as far as they can be read."""
    if not tensors.is_plain_name(component):
        return ""
    try:
        entries = read_json(pipeline / component / CONFIG).get("quantization_config")
        if entries and isinstance(entries, dict):
            return str(entries.get("quant_method", "modelopt"))
        names = tensors.read_folder(pipeline / component).tensors
    except UnsoundCheckpoint:
        return ""
    # diffusers would take such a model's codes for its weights.
    return "modelopt" if any(name.endswith(".weight_scale") for name in names) else ""


def carried_files(checkpoint: Checkpoint, findings: Findings) -> list[Path]:
    """The files of a pipeline's other components, checked as far as their headers and for holes."""
    files, entries = [], listed_components(checkpoint.index or {})
    for name in checkpoint.components:
        folder, remedy = checkpoint.path / name, f"Download it, or pass `{name}` when loading the pipeline."
        if not folder.is_dir():
            findings.add("warning", folder, None, _missing(checkpoint), remedy)
            continue
        if _quant_method(checkpoint.path, name).startswith("modelopt"):
            cause = "ModelOpt quantized this component, and it is carried over without being re-packed."
            findings.add("warning", folder, None, cause, f"Pass an unquantized `{name}` when loading.")
        with findings.collect():
            found = _list_files(folder)
            pickles = [path for path in found if path.suffix in PICKLES]
            if pickles and not any(path.suffix == ".safetensors" for path in found):
                raise fault(pickles[0], None, "The weights are in a pickle file.", NO_PICKLES)
            if part := lacking(folder, entries[name]):
                findings.add("warning", folder, None, f"The folder has no {part}.", remedy)
            for path in found:
                if path.suffix in (*PICKLES, ".py", ".pyc") or path.name.endswith(".bin.index.json"):
                    findings.add(
                        "note", path, None, "Pickles and code are not carried over.", "Nothing needs them."
                    )
                    continue
                with findings.collect():
                    _check_file(path, findings)
                    files.append(path)
    return files


def _list_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    pending, seen = [folder], 0
    while pending:
        for path in sorted(pending.pop().iterdir()):
            seen += 1
            if seen > limits.COMPONENT_FILES or len(path.parts) > len(folder.parts) + limits.NESTING:
                cause = (
                    f"It is over the limit of {limits.COMPONENT_FILES:,} files or {limits.NESTING} levels."
                )
                raise fault(
                    folder, None, cause, "Remove what the component does not need, and any link loop."
                )
            if not path.name.startswith("."):
                (pending if path.is_dir() else files).append(path)
    return files


def check_weights(path: Path, findings: Findings) -> list[Stored]:
    """The tensors of a file that another library will load. It prints the names that it does not know."""
    found = list(tensors.read_header(path)[0].values())
    for tensor in found:
        if not tensor.name.isprintable():
            cause = "Its name holds control characters."
            raise fault(path, tensor.name, cause, "Get the file from a source that you trust.")
    probe_for_holes(path, found, findings)
    return found


def _check_file(path: Path, findings: Findings) -> None:
    if path.suffix == ".safetensors":
        check_weights(path, findings)
    elif ".safetensors.index." in path.name and path.suffix == ".json":
        tensors.read_indexed(path)
    elif path.name in (CONFIG, "scheduler_config.json"):
        read_json(path)
    else:
        with open_file(path) as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise fault(path, None, "This is a Git LFS pointer, not the file itself.", FETCH_LFS)
