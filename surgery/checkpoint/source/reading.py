"""Reads one quantized transformer and compares its config, its tensors and its architecture."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from surgery.checkpoint.choice import Patterns, Request
from surgery.checkpoint.files.documents import brief, read_json
from surgery.checkpoint.files.folders import CONFIG, NO_CODE, Transformer
from surgery.checkpoint.files.tensors import Weights
from surgery.checkpoint.files.values import usable_scale
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.config_values import check_bookkeeping
from surgery.checkpoint.model.from_class import GIVE_TRANSFORMER, describe_class
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.recipe import Recipe, load_recipe, recipe_for_class
from surgery.checkpoint.source import layout, naming
from surgery.checkpoint.source.comparing import apply_ignore_list, compare_declared
from surgery.checkpoint.source.declared import Declared, Header, read_declared, read_metadata
from surgery.checkpoint.source.ignore import Names
from surgery.checkpoint.source.kinds import refuse_other_kinds
from surgery.checkpoint.source.layout import Layout
from surgery.checkpoint.source.linears import MATCH_CONFIG, RECALIBRATE, Reader
from surgery.checkpoint.source.magnitudes import report_magnitudes
from surgery.checkpoint.source.naming import Naming
from surgery.checkpoint.source.transformer import Source
from surgery.checkpoint.source.unquantized import compare_formats, read_unquantized
from surgery.errors import OptionError

# Ranges of quantizers that no consumer reads, and the other models of an all-in-one ComfyUI file.
STRAY = ("*_quantizer._amax", "vae.*", "text_encoders.*")


@dataclass(frozen=True)
class Overrides:
    """What the user says about a source."""

    recipe: Recipe | None = None
    nibbles: str | None = None
    scales: str | None = None
    repair: bool = False
    request: Request | None = None

    @classmethod
    def parse(
        cls,
        recipe: str | Path | None,
        nibbles: str | None,
        scales: str | None,
        repair: bool,
        format: str | None = None,
        ignore: Patterns = None,
    ) -> "Overrides":
        for name, value, choices in (("nibbles", nibbles, layout.NIBBLES), ("scales", scales, layout.SCALES)):
            if value not in (None, *choices):
                raise OptionError(f"{name} must be {' or '.join(choices)}, not {brief(value)}.")
        request = Request.parse(format, ignore) if format is not None or ignore else None
        return cls(None if recipe is None else load_recipe(recipe), nibbles, scales, repair, request)


def read_source(transformer: Transformer, overrides: Overrides, findings: Findings) -> Source:
    """Reads headers, scalars and a sample of each layer; `Source.scan` reads the rest."""
    if transformer.config is not None and (file := transformer.config_file):
        config = transformer.config
        model = _describe(config, overrides.recipe, file)  # first, since other models have other files
        weights = transformer.read_weights()
        refuse_other_kinds(weights.tensors)
        names = naming.find_naming(weights.tensors, model, weights.files[0])
    else:
        weights = transformer.read_weights()
        refuse_other_kinds(weights.tensors)
        file = weights.files[0]
        recipe, names = naming.recognize(weights.tensors, overrides.recipe, file)
        config = naming.infer_config(recipe, names, weights.tensors, file)
        cause = "There is no config, so the architecture is inferred from the tensors."
        findings.add("note", file, None, cause, "--config gives another.")
        model = describe_recipe(recipe, config, file)
    check_bookkeeping(config, file, findings)
    known = (*model.settings, *(model.recipe.unused if model.recipe else ()), "quantization_config")
    for key in config:
        if key not in known and not key.startswith("_"):
            cause = f"The key {brief(key)} means nothing to {model.model_class}."
            findings.add("warning", file, None, cause, "Check that this is a model of that class.")

    header = read_metadata(weights)
    declared = _find_declared(config, file, header, weights)
    found = layout.identify(weights.tensors, names, model.recipe, header, declared, transformer.path.is_dir())
    source = Source(config, model, weights, declared, found, overrides.repair)
    reader = Reader(weights.tensors, transformer.path, findings)
    _read_tensors(source, reader, names, header)
    _read_attention(source, reader, names)
    _report_unused(reader, model, names)
    if not any(reader.is_packed(names.linear(model, name).name) for name in model.linears):
        read_unquantized(source, transformer, overrides.request, findings)
        return source
    formats = (linear.format for linear in source.packed.values())
    compare_formats(formats, overrides.request, transformer.path, findings)
    _resolve_layout(source, overrides, file, findings)
    apply_ignore_list(source, findings)
    compare_declared(source, findings)
    report_magnitudes(source, findings)
    return source


def _resolve_layout(source: Source, overrides: Overrides, file: Path, findings: Findings) -> None:
    found, declared = source.layout, source.declared
    if matrices := list(dict.fromkeys(p.matrix for p in source.quantized.values() if p.matrix)):
        found, source.orders = layout.resolve_scales(found, matrices, overrides.scales, findings)
        source.layout = layout.resolve_nibbles(found, overrides.nibbles, source.weights.files[0], findings)
    else:
        source.layout = Layout(found.name, None, None, (*found.evidence, "no NVFP4 layer was read"))
    if declared is None and found.name in ("ModelOpt", "unknown"):
        cause = "There is no quantization_config, so the quantized layers are inferred from the tensors."
        findings.add("warning", file, None, cause, "Restore the exported config if you have it.")
    if declared and declared.swap_nibbles and found.name == "SGLang" and not overrides.nibbles:
        cause = "swap_weight_nibbles is not followed: an early builder set it without swapping anything."
        findings.add("warning", declared.file, None, cause, "Pass --nibbles high if the output is static.")


def _describe(config: dict[str, Any], given: Recipe | None, file: Path) -> Architecture:
    """By the recipe of the config's class, or else by the class itself."""
    name = config.get("_class_name")
    if config.get("auto_map") or config.get("trust_remote_code") or isinstance(name, list):
        raise fault(file, None, "The config asks for custom code.", NO_CODE)
    if name is None:
        found = config.get("architectures") or config.get("model_type")
        cause = f"It configures {brief(found)}, not a diffusers transformer." if found else ""
        raise fault(file, None, cause or "The config has no `_class_name`.", GIVE_TRANSFORMER)
    recipe = given.for_class(name) if given else recipe_for_class(name)
    if given and recipe is None:
        raise fault(file, None, f"The {given.family} recipe does not fit {brief(name)}.", "Drop --recipe.")
    return describe_recipe(recipe, config, file) if recipe else describe_class(name, config, file)


def _find_declared(config: dict[str, Any], file: Path, header: Header, weights: Weights) -> Declared | None:
    if config.get("quantization_config"):
        return read_declared(config["quantization_config"], file)
    if file.name == CONFIG and (beside := file.with_name("hf_quant_config.json")).is_file():
        return read_declared(read_json(beside), beside)
    entries = header.config or header.flat
    return read_declared(entries, weights.files[0]) if entries else None


def _read_tensors(source: Source, reader: Reader, names: Naming, header: Header) -> None:
    model, findings, reciprocal = source.model, reader.findings, source.layout.name == "LightX2V"

    def mark_of(module: str) -> Any:
        return header.layers.get(module, header.layers.get(module.removeprefix(names.prefix)))

    for name, shape in model.tensors.items():
        with findings.collect():
            stored = names.tensor(model, name, reader.tensors)
            module = stored.removesuffix(".weight")
            if not reader.has_scale(stored):
                source.dense[name] = reader.plain(stored, shape, model.dtypes.get(name))
            elif weight := reader.as_matrix(module, shape, name in model.tied, mark_of(module), reciprocal):
                source.decoded[name.removesuffix(".weight")] = weight
                cause = "It is quantized and no plain nn.Linear's, so it is decoded to FP32."
                findings.add("note", weight.codes.tensor.file, stored, cause, "It runs on unquantized input.")
    for name, (_, columns) in model.linears.items():
        home = names.linear(model, name)
        if name not in model.without_bias:
            with findings.collect():
                source.dense[f"{name}.bias"] = reader.dense(f"{home.name}.bias", home, ())
        if not reader.is_packed(home.name):
            with findings.collect():
                source.dense[f"{name}.weight"] = reader.dense(f"{home.name}.weight", home, (columns,))
            continue
        if linear := reader.packed(home, columns, mark_of(home.name), reciprocal):
            source.packed[name] = linear
            if model.recipe and columns % tiles.BLOCK:  # fused producers write whole blocks
                codes, cause = linear.codes.tensor, f"Its {columns} columns are no multiple of 16."
                findings.add("fault", codes.file, codes.name, cause, "Leave this layer unquantized.")


def _read_attention(source: Source, reader: Reader, names: Naming) -> None:
    if source.declared and source.declared.leaks_attention:
        return
    for module in source.model.attention:
        keys = [f"{names.prefix}{module}.{part}_bmm_quantizer._amax" for part in "qkv"]
        if any(key in reader.tensors for key in keys):
            ranges = []
            for key in keys:
                with reader.findings.collect():
                    amax = reader.scale(key)
                    if not usable_scale(amax / np.float32(448)):
                        raise fault(
                            reader.tensors[key].file, key, f"The range {amax!s} is too small.", RECALIBRATE
                        )
                    ranges.append(amax)
            source.amax[module] = np.array(ranges, np.float32)


def _report_unused(reader: Reader, model: Architecture, names: Naming) -> None:
    borrowed = [pattern for part in model.borrowed for pattern in (part, f"{part}.*")]
    stray = (*STRAY, *(model.recipe.stray if model.recipe else ()), *borrowed)
    known, _ = Names(name.removeprefix(names.prefix) for name in reader.unused).match(stray)
    for name, tensor in reader.unused.items():
        if name.removeprefix(names.prefix) in known:
            reader.findings.add(
                "note", tensor.file, name, "This known stray tensor is left out.", "Nothing reads it."
            )
        else:
            cause = f"{model.model_class} has no such tensor; it may be renamed, or belong to another model."
            reader.findings.add("fault", tensor.file, name, cause, MATCH_CONFIG)
