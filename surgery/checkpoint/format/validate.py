"""Compares a re-packed transformer's descriptors with its architecture and its tensors."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from surgery.checkpoint.descriptors import Plan
from surgery.checkpoint.files import hashing, tensors, values
from surgery.checkpoint.files.documents import brief, parse_json, read_json, require_plain_utf8
from surgery.checkpoint.files.folders import CONFIG
from surgery.checkpoint.files.index import is_pipeline
from surgery.checkpoint.files.manifest import read_manifest
from surgery.checkpoint.files.tensors import FLOATS, Stored, Weights
from surgery.checkpoint.findings import CONVERT_AGAIN, Findings, fault
from surgery.checkpoint.format import checksums
from surgery.checkpoint.format.config import read_config
from surgery.checkpoint.format.consistency import descriptor_faults
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.format.records import Config
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.from_class import describe_class
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.recipe import built_in


def validate_for_load(quantization_config: dict[str, Any], files: Iterable[str | Path]) -> None:
    """Raises `CheckpointError` unless `files` are the safetensors that the descriptors were made for.

    It reads the headers, the small tensors and a sample of each large one. `scan` reads everything.
    """
    paths = [Path(file) for file in files]
    if not paths:
        raise fault(CONFIG, None, "The checkpoint has no safetensors files.", CONVERT_AGAIN)
    file = paths[0].parent / CONFIG
    config = read_config(quantization_config, file)
    validate(config, tensors.read_files(paths), read_json(file) if os.path.exists(file) else None, file)


def validate(config: Config, weights: Weights, model_config: dict[str, Any] | None, file: Path) -> None:
    """Each stage relies on those before it, so the first that finds faults is the last."""
    model = _describe(config, config.architecture, file)
    plan, findings = config.plan(), Findings()
    with findings.collect():
        _check_documents(file)
    for cause in _edits(config, model, model_config, file) if model_config is not None else ():
        findings.add("fault", file, None, cause, "Undo the edit, or convert the source with --config.")
    for name, cause in descriptor_faults(plan, model):
        findings.add("fault", file, name, cause, CONVERT_AGAIN)
    findings.raise_faults()
    _check_shapes(plan, model, weights, file, findings)
    findings.raise_faults()
    for name, cause in _scale_faults(plan, weights.tensors):
        findings.add("fault", weights.tensors[name].file, name, cause, CONVERT_AGAIN)
    findings.raise_faults()
    _check_identity(config, weights, file, findings)
    _check_dtypes(weights, findings)
    findings.raise_faults()


def _check_documents(file: Path) -> None:
    """diffusers reads the config and the index of shards itself, and is stricter about them."""
    index = file.with_name(tensors.SHARD_INDEX)
    for path in filter(Path.is_file, (file, index)):
        require_plain_utf8(path)
    if index.is_file() and not isinstance(read_json(index).get("metadata"), dict):
        raise fault(index, None, "The index has no table `metadata`, which diffusers needs.", CONVERT_AGAIN)


def _describe(config: Config, model_config: dict[str, Any], file: Path) -> Architecture:
    """A checkpoint keeps the level that it was converted at, even once its class has a recipe."""
    if config.family is None:
        return describe_class(config.model_class, model_config, file)
    family = built_in().get(config.family)
    if (recipe := family and family.for_class(config.model_class)) is None:
        cause = f"The family {brief(config.family)} is unknown, or has no class {brief(config.model_class)}."
        raise fault(file, None, cause, "Install the latest dit-surgery.")
    return describe_recipe(recipe, model_config, file)


def _edits(config: Config, model: Architecture, model_config: dict[str, Any], file: Path) -> Iterator[str]:
    """How the config.json beside the weights differs from the one that they were converted with."""
    if model_config.get("_use_default_values", []) != []:
        yield "`_use_default_values` would make diffusers ignore settings."
    found = {key: model_config.get(key, ...) for key in model.settings}
    # They may differ only in spelling, or in leaving out a default. A recipe also judges the other keys.
    if config.family is not None or repr(found) != repr(model.settings):
        found = _describe(config, model_config, file).settings
    found["_class_name"] = model_config.get("_class_name")
    for key, value in (model.settings | {"_class_name": model.model_class}).items():
        if repr(found.get(key)) != repr(value) and found.get(key) != value:  # NaN equals itself in `repr`
            yield f"`{key}` is {brief(found.get(key))}, but the model was converted with {brief(value)}."


def _check_shapes(plan: Plan, model: Architecture, weights: Weights, file: Path, findings: Findings) -> None:
    specs = contents(plan, model)
    for name, spec in specs.items():
        tensor = weights.tensors.get(name)
        if tensor is None:
            findings.add("fault", file.parent, name, "The tensor is missing.", CONVERT_AGAIN)
        elif tensor.shape != spec.shape or tensor.dtype not in ((spec.dtype,) if spec.dtype else FLOATS):
            expected = f"{spec.dtype or 'floating'} {list(spec.shape)}"
            cause = f"Expected {expected}, found {tensor.dtype} {list(tensor.shape)}."
            findings.add("fault", tensor.file, name, cause, CONVERT_AGAIN)
    for name, tensor in weights.tensors.items():
        if name not in specs and tensor.nbytes:
            findings.add("fault", tensor.file, name, "No descriptor accounts for this tensor.", CONVERT_AGAIN)


def _scale_faults(plan: Plan, stored: dict[str, Stored]) -> list[tuple[str, str]]:
    vectors = (t for t in stored.values() if t.dtype == "I32" and len(t.shape) == 1 and t.nbytes)
    bits = {tensor.name: tensor.floats() for tensor in vectors if tensor.name.endswith("_bits")}
    faults = [
        (name, "A scale must be positive and finite.") for name in bits if not values.usable_scale(bits[name])
    ]
    if faults:
        return faults

    def expect(name: str, value: np.ndarray, meaning: str) -> None:
        if not np.array_equal(bits[name], value):
            faults.append(
                (name, f"Expected {brief(value.tolist())}, {meaning}; found {brief(bits[name].tolist())}.")
            )

    with np.errstate(all="ignore"):
        for layer in plan.layers:
            scales = bits[name := f"{layer.name}.weight_scale_bits"]
            if layer.uniform != bool((scales == scales[0]).all()):
                faults.append(
                    (name, f"The descriptor says uniform is {layer.uniform}, found {brief(scales.tolist())}.")
                )
            if layer.calibrated:
                alpha = bits[f"{layer.name}.input_scale_bits"] * scales
                expect(f"{layer.name}.alpha_bits", alpha, "the input scale times the weight scales")
        for site in plan.sites:
            for name in site.fused if site.scale else ():
                expect(str(site.scale), bits[f"{name}.input_scale_bits"], f"the input scale of {name}")
        for attention in plan.attention:
            scales = np.array(attention.amax, np.float32) / np.float32(448)
            expect(f"{attention.name}.qkv_scale_bits", scales, "the descriptor's amax / 448")
    return faults


def _check_identity(config: Config, weights: Weights, file: Path, findings: Findings) -> None:
    sums = config.checksums
    if config.descriptors_checksum() != sums.descriptors:
        findings.add(
            "fault", file, None, "The descriptors were edited: their checksum differs.", CONVERT_AGAIN
        )
    for shard, metadata in weights.metadata.items():
        if metadata.get(hashing.IDENTITY_KEY, sums.identity) != sums.identity:
            cause = f"The shard belongs to another model than {CONFIG} does, such as the other expert."
            findings.add("fault", shard, None, cause, CONVERT_AGAIN)
    findings.raise_faults()
    samples = {name: checksums.sample(t) for name, t in weights.tensors.items() if checksums.is_integer(t)}
    _compare_blocks(checksums.by_block(samples, config.blocks), sums.quick, file, findings)
    folder = file.absolute().parent
    if is_pipeline(folder.parent) and (manifest := read_manifest(folder.parent)):
        homes = [name for name, identity in manifest.transformers.items() if identity == sums.identity]
        if homes and folder.name not in homes and folder.name in manifest.transformers:
            cause = f"This folder holds the expert that was converted as {brief(homes[0])}."
            findings.add("fault", folder, None, cause, "Put each expert back in its own folder.")


def _check_dtypes(weights: Weights, findings: Findings) -> None:
    recorded = _recorded(weights, hashing.DTYPES_KEY)
    for name, tensor in weights.tensors.items():
        if (expected := recorded.get(tensor.file, {}).get(name, tensor.dtype)) != tensor.dtype:
            cause = f"It was written as {brief(expected)}, but the header says {tensor.dtype}."
            findings.add("fault", tensor.file, name, cause, CONVERT_AGAIN)


def _recorded(weights: Weights, key: str) -> dict[Path, dict[str, Any]]:
    """The table under `key` in each shard's header that has one."""
    return {
        shard: parse_json(metadata[key], shard, f"The header's entry {key}")
        for shard, metadata in weights.metadata.items()
        if key in metadata
    }


def has_checksums(metadata: dict[str, str]) -> bool:
    """Whether a shard's header covers its floating tensors too."""
    return hashing.TENSORS_KEY in metadata or hashing.BLOCKS_KEY in metadata


def _compare_blocks(found: dict[str, str], expected: dict[str, str], file: Path, findings: Findings) -> None:
    for block in expected | found:
        if found.get(block) != expected.get(block):
            cause = f"Its codes or scales do not match the checksum in {CONFIG}: edited, or another model's."
            findings.add("fault", file.parent, block, cause, CONVERT_AGAIN)


def scan(
    config: Config, weights: Weights, file: Path, findings: Findings, advance: Callable[[int], object]
) -> None:
    """Reads every byte of a re-packed transformer: checksums, and values that must be finite."""
    found = {}
    for shard, metadata in weights.metadata.items():
        if not has_checksums(metadata):
            cause = "The shard was saved again, so only its codes and scales have checksums."
            findings.add("note", shard, None, cause, "The other tensors are checked for NaN and infinity.")
    for name, tensor in weights.tensors.items():
        with findings.collect():
            checksum = hashing.new()
            for position, data in tensor.chunks():
                if tensor.dtype in FLOATS:
                    values.require_finite(tensor, position, data, tensor.dtype)
                checksum.update(data.data)
                advance(data.size)
            found[name] = checksum.hexdigest()
    compare_checksums(config, weights, found, file, findings)


def compare_checksums(
    config: Config, weights: Weights, found: dict[str, str], file: Path, findings: Findings
) -> None:
    """`found` has the checksum of each tensor that could be read."""
    before, recorded = findings.fault_count, _recorded(weights, hashing.TENSORS_KEY)
    for name, checksum in found.items():
        shard = weights.tensors[name].file
        if shard in recorded and recorded[shard].get(name) != checksum:
            findings.add("fault", shard, name, "The data does not match its checksum.", CONVERT_AGAIN)
    if findings.fault_count > before or len(found) < len(weights.tensors):
        return
    integers = {name: value for name, value in found.items() if checksums.is_integer(weights.tensors[name])}
    _compare_blocks(checksums.by_block(integers, config.blocks), config.checksums.full, file, findings)
    if findings.fault_count > before:
        return
    for expected in _recorded(weights, hashing.BLOCKS_KEY).values():
        for block, value in checksums.with_dtypes(found, weights.tensors, config.blocks).items():
            if expected.get(block) != value:
                cause = "The data or the dtype of one of its tensors does not match the checksum."
                findings.add("fault", file.parent, block, cause, CONVERT_AGAIN)
    if recorded and not _same_conversion(config, weights, found):
        cause = f"The shards are not all those that {CONFIG} was written with: one was saved again."
        findings.add("fault", file.parent, None, cause, CONVERT_AGAIN)


def _same_conversion(config: Config, weights: Weights, found: dict[str, str]) -> bool:
    """A shard that has lost its checksums is still covered by the identity, which is over all of them."""
    intact = all(hashing.TENSORS_KEY in metadata for metadata in weights.metadata.values())
    return intact or hashing.of_json(found) == config.checksums.identity
