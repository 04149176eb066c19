"""Compares a re-packed transformer's descriptors with its architecture and its tensors."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from surgery.checkpoint.descriptors import Layer, Plan, Site
from surgery.checkpoint.files import tensors
from surgery.checkpoint.files.documents import brief, parse_json, read_json
from surgery.checkpoint.files.folders import CONFIG, TRANSFORMERS
from surgery.checkpoint.files.tensors import FLOATS, Stored, Weights
from surgery.checkpoint.findings import CONVERT_AGAIN, Findings, fault
from surgery.checkpoint.format import checksums
from surgery.checkpoint.format.config import read_config
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.format.manifest import read_manifest
from surgery.checkpoint.format.records import Config
from surgery.checkpoint.model import architecture
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.recipe import built_in
from surgery.checkpoint.source import values


def validate_for_load(quantization_config: dict[str, Any], files: Iterable[str | Path]) -> None:
    """Raises `CheckpointError` unless `files` are the safetensors that the descriptors were made for.

    It reads the headers, the small tensors and a sample of each large one; `check` reads everything.
    """
    paths = [Path(file) for file in files]
    if not paths:
        raise fault(CONFIG, None, "The checkpoint has no safetensors files.", CONVERT_AGAIN)
    file = paths[0].parent / CONFIG
    config = read_config(quantization_config, file)
    validate(config, tensors.read_files(paths), read_json(file) if os.path.exists(file) else None, file)


def validate(config: Config, weights: Weights, model_config: dict[str, Any] | None, file: Path) -> None:
    """Each stage relies on those before it, so the first that finds faults is the last."""
    if (recipe := built_in().get(config.family or "")) is None:
        raise fault(
            file, None, f"The family {brief(config.family)} is unknown.", "Install the latest dit-surgery."
        )
    model = architecture.build(recipe, architecture.read_settings(recipe, config.architecture, file))
    plan, findings = config.plan(), Findings()
    if model_config is not None:
        found = architecture.read_settings(recipe, model_config, file) | {
            "_class_name": model_config.get("_class_name")
        }
        for key, value in (model.settings | {"_class_name": recipe.model_class}).items():
            if found[key] != value:
                cause = f"`{key}` is {brief(found[key])}, but the model was converted with {value}."
                findings.add(
                    "fault", file, None, cause, "Undo the edit, or convert the source with --config."
                )
    for name, cause in _descriptor_faults(plan, model):
        findings.add("fault", file, name, cause, CONVERT_AGAIN)
    findings.raise_faults()
    _check_shapes(plan, model, weights, file, findings)
    findings.raise_faults()
    for name, cause in _scale_faults(plan, weights.tensors):
        findings.add("fault", weights.tensors[name].file, name, cause, CONVERT_AGAIN)
    findings.raise_faults()
    _check_identity(config, weights, file, findings)
    findings.raise_faults()


def _descriptor_faults(plan: Plan, model: Architecture) -> Iterable[tuple[str, str]]:
    owner: dict[str, str] = {}
    for layer in plan.layers:
        members = tuple(segment.name for segment in layer.segments)
        if members != model.merges.get(layer.name, (layer.name,)):
            yield layer.name, f"The layer cannot be made of {brief(members)}."
        for segment in layer.segments:
            if model.linears.get(segment.name) != (segment.rows, layer.in_features):
                yield (
                    segment.name,
                    f"The model has no such linear of shape {[segment.rows, layer.in_features]}.",
                )
            if segment.name in owner:
                yield segment.name, "The linear is described twice."
            owner[segment.name] = layer.name
        if layer.quantize_input and not layer.calibrated:
            yield layer.name, "The layer quantizes its input, but has no input scale."
        if layer.bias == (f"{layer.name}.bias" in model.folded):
            yield layer.name, "A layer has a bias unless that is folded into a modulation table."
        if layer.rank < 0 or (layer.rank and len(members) > 1):
            yield layer.name, f"The layer cannot have rank {layer.rank}."
    layers = {layer.name: layer for layer in plan.layers}
    expected = {(activation.block, activation.role): activation for activation in model.activations}
    for site in plan.sites:
        name = f"{site.block}.{site.role}"
        if (activation := expected.pop((site.block, site.role), None)) is None:
            yield name, "The model has no such site, or it is described twice."
        elif site.producer != activation.producer:
            yield name, f"Expected {activation.producer}, found {site.producer}."
        elif site.branch != activation.branch:
            yield name, f"Expected {activation.branch}, found {site.branch}."
        elif site.consumers != tuple(
            dict.fromkeys(owner.get(linear, linear) for linear in activation.consumers)
        ):
            yield name, f"The site cannot feed {brief(site.consumers)}."
        elif cause := _gate_fault(site, layers):
            yield name, cause
    for block, role in expected:
        yield f"{block}.{role}", "The site has no descriptor."
    for attention in plan.attention:
        if attention.name not in model.attention:
            yield attention.name, "The model has no such attention module."


def _gate_fault(site: Site, layers: dict[str, Layer]) -> str:
    for name in site.fused:
        layer = layers.get(name)
        if name not in site.consumers or layer is None or site.fused.count(name) > 1:
            return f"It is fused with {name}, which is not one of its packed consumers."
        if not layer.quantize_input or layer.smoothing or layer.rank:
            return f"It is fused with {name}, which needs unquantized input."
        if layer.format != layers[site.fused[0]].format:
            return "It shares one quantized input between two formats."
    scale = f"{site.block}.{site.role}_scale_bits" if site.fused and site.producer.kind != "silu" else None
    return "" if site.scale == scale else f"Its scale should be {scale}, found {brief(site.scale)}."


def _check_shapes(plan: Plan, model: Architecture, weights: Weights, file: Path, findings: Findings) -> None:
    slots = contents(plan, model)
    for name, slot in slots.items():
        tensor = weights.tensors.get(name)
        if tensor is None:
            findings.add("fault", file.parent, name, "The tensor is missing.", CONVERT_AGAIN)
        elif tensor.shape != slot.shape or tensor.dtype not in ((slot.dtype,) if slot.dtype else FLOATS):
            expected = f"{slot.dtype or 'floating'} {list(slot.shape)}"
            cause = f"Expected {expected}, found {tensor.dtype} {list(tensor.shape)}."
            findings.add("fault", tensor.file, name, cause, CONVERT_AGAIN)
    for name, tensor in weights.tensors.items():
        if name not in slots and tensor.nbytes:
            findings.add("fault", tensor.file, name, "No descriptor accounts for this tensor.", CONVERT_AGAIN)


def _scale_faults(plan: Plan, stored: dict[str, Stored]) -> list[tuple[str, str]]:
    bits = {
        name: t.floats() for name, t in stored.items() if t.dtype == "I32" and len(t.shape) == 1 and t.nbytes
    }
    faults = [
        (name, "A scale must be positive and finite.") for name in bits if not values.usable_scale(bits[name])
    ]
    if faults:
        return faults

    def expect(name: str, value: np.ndarray, meaning: str) -> None:
        if not np.array_equal(bits[name], value):
            faults.append((name, f"Expected {value.tolist()}, {meaning}; found {bits[name].tolist()}."))

    with np.errstate(all="ignore"):
        for layer in plan.layers:
            scales = bits[name := f"{layer.name}.weight_scale_bits"]
            if layer.uniform != bool((scales == scales[0]).all()):
                faults.append(
                    (name, f"The descriptor says uniform is {layer.uniform}, found {scales.tolist()}.")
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
        if metadata.get(checksums.IDENTITY_KEY, sums.identity) != sums.identity:
            cause = f"The shard belongs to another model than {CONFIG} does, such as the other expert."
            findings.add("fault", shard, None, cause, CONVERT_AGAIN)
    findings.raise_faults()
    samples = {name: checksums.sample(t) for name, t in weights.tensors.items() if checksums.is_integer(t)}
    _compare_blocks(checksums.by_block(samples, config.blocks), sums.quick, file, findings)
    folder = file.absolute().parent
    if folder.name in TRANSFORMERS and (manifest := read_manifest(folder.parent)):
        homes = [name for name, identity in manifest.transformers.items() if identity == sums.identity]
        if homes and folder.name not in homes:
            cause = f"This folder holds the expert that was converted as {brief(homes[0])}."
            findings.add("fault", folder, None, cause, "Put each expert back in its own folder.")


def _compare_blocks(found: dict[str, str], expected: dict[str, str], file: Path, findings: Findings) -> None:
    for block in expected | found:
        if found.get(block) != expected.get(block):
            cause = f"Its codes or scales do not match the checksum in {CONFIG}: edited, or another model's."
            findings.add("fault", file.parent, block, cause, CONVERT_AGAIN)


def scan(
    config: Config, weights: Weights, file: Path, findings: Findings, advance: Callable[[int], object]
) -> None:
    """Reads every byte of a re-packed transformer: checksums, and values that must be finite."""
    before, found = findings.fault_count, {}
    recorded: dict[Path, dict[str, Any]] = {}
    for shard, metadata in weights.metadata.items():
        if checksums.TENSORS_KEY in metadata:
            recorded[shard] = parse_json(metadata[checksums.TENSORS_KEY], shard, "The list of checksums")
        else:
            cause = "The shard was saved again, so only its codes and scales have checksums."
            findings.add("note", shard, None, cause, "The other tensors are checked for NaN and infinity.")
    for name, tensor in weights.tensors.items():
        with findings.collect():
            checksum = checksums.new()
            for position, data in tensor.chunks():
                if tensor.dtype in FLOATS:
                    values.require_finite(tensor, position, data, tensor.dtype)
                checksum.update(data.data)
                advance(data.size)
            if tensor.file in recorded and recorded[tensor.file].get(name) != checksum.hexdigest():
                raise fault(tensor.file, name, "The data does not match its checksum.", CONVERT_AGAIN)
            if checksums.is_integer(tensor):
                found[name] = checksum.hexdigest()
    if findings.fault_count == before:
        _compare_blocks(checksums.by_block(found, config.blocks), config.checksums.full, file, findings)
