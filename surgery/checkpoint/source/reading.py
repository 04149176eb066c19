"""Reads one quantized transformer and compares its config, its tensors and its architecture."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from surgery.checkpoint.files.documents import brief, read_json
from surgery.checkpoint.files.folders import CONFIG, Transformer
from surgery.checkpoint.files.tensors import Weights
from surgery.checkpoint.findings import Findings, Severity, fault
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model import architecture
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.recipe import Recipe, built_in, load_recipe, recipe_for_class
from surgery.checkpoint.source import layout, naming, values
from surgery.checkpoint.source.declared import ALGORITHMS, Declared, Header, read_declared, read_metadata
from surgery.checkpoint.source.ignore import matches
from surgery.checkpoint.source.layout import Layout, Matrix
from surgery.checkpoint.source.linears import MATCH_CONFIG, RECALIBRATE, Packed, Reader, Rows
from surgery.checkpoint.source.naming import Naming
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

    @classmethod
    def parse(
        cls, recipe: str | Path | None, nibbles: str | None, scales: str | None, repair: bool
    ) -> "Overrides":
        for name, value, choices in (("nibbles", nibbles, layout.NIBBLES), ("scales", scales, layout.SCALES)):
            if value not in (None, *choices):
                raise OptionError(f"{name} must be {' or '.join(choices)}, not {brief(value)}.")
        return cls(None if recipe is None else load_recipe(recipe), nibbles, scales, repair)


@dataclass
class Source:
    """A transformer under diffusers' names. It is complete if reading it found no fault."""

    config: dict[str, Any]
    model: Architecture
    weights: Weights
    declared: Declared | None
    layout: Layout
    repair: bool
    dense: dict[str, Rows] = field(default_factory=dict)  # by state-dict key; every bias is here
    packed: dict[str, Packed] = field(default_factory=dict)  # by module
    ignored: set[str] = field(default_factory=set)
    orders: dict[Matrix, str] = field(default_factory=dict)
    amax: dict[str, np.ndarray] = field(default_factory=dict)  # Q, K and V, by attention module
    repaired: dict[str, int] = field(default_factory=dict)  # NaN block scales, by module

    def block_scales(self, name: str) -> Iterator[np.ndarray]:
        """An NVFP4 linear's block scales, some rows at a time: checked, row-major and without padding."""
        linear, repaired = self.packed[name], 0
        matrix = linear.matrix
        assert matrix is not None
        swizzled, blocks = self.orders.get(matrix) == "swizzled", matrix.columns // tiles.BLOCK
        for rows in linear.codes.rows:
            for band, count in values.block_scale_bands(matrix.scales, swizzled, rows, blocks, self.repair):
                repaired += count
                yield band
        if repaired:
            self.repaired[name] = repaired

    def report_repairs(self, findings: Findings) -> None:
        for name, linear in self.packed.items():
            if linear.matrix and name in self.repaired:
                scales = linear.matrix.scales
                cause = f"--repair replaces its NaN block scales ({self.repaired[name]:,}) by 448."
                findings.add("warning", scales.file, scales.name, cause, "The source stays as it is.")

    def scan(self, findings: Findings, advance: Callable[[int], object]) -> None:
        """Reads every value that can be wrong. Any byte is a valid pair of NVFP4 codes."""
        parts = list(self.dense.values())
        for name, linear in self.packed.items():
            parts += linear.low_rank or ()
            if linear.matrix is None:
                parts.append(linear.codes)
                continue
            with findings.collect():
                for band in self.block_scales(name):
                    advance(band.size * (1 + tiles.BLOCK // 2))
        for part in parts:
            with findings.collect():
                for chunk in values.finite_chunks(part.tensor, part.rows):
                    advance(chunk.size)
        self.report_repairs(findings)


def read_source(transformer: Transformer, overrides: Overrides, findings: Findings) -> Source:
    """Reads headers, scalars and a sample of each layer; `Source.scan` reads the rest."""
    weights = transformer.read_weights()
    file = transformer.config_file or weights.files[0]
    recipe = _choose_recipe(transformer.config, overrides.recipe, file)
    recipe, names = naming.recognize(weights.tensors, recipe, weights.files[0])
    config = transformer.config
    if config is None:
        config = naming.infer_config(recipe, names, weights.tensors, file)
        cause = "There is no config, so the architecture is inferred from the tensors."
        findings.add("note", file, None, cause, "--config gives another.")
    model = architecture.build(recipe, architecture.read_settings(recipe, config, file))
    for key in config:
        if key not in (*model.settings, *recipe.unused, "quantization_config") and not key.startswith("_"):
            cause = f"The key {brief(key)} means nothing to {recipe.model_class}."
            findings.add("warning", file, None, cause, "Check that this is a model of that class.")

    header = read_metadata(weights)
    declared = _find_declared(config, file, header, weights)
    found = layout.identify(
        weights.tensors, names, recipe.family, header, declared, transformer.path.is_dir()
    )
    source = Source(config, model, weights, declared, found, overrides.repair)
    reader = Reader(weights.tensors, transformer.path, findings)
    _read_tensors(source, reader, names, header)
    _read_attention(source, reader, names)
    _report_unused(reader, recipe, names)
    if not any(reader.is_packed(names.place(model, name).name) for name in model.linears):
        severity: Severity = "warning" if transformer.beside_quantized else "fault"
        remedy = "`surgery quantize` calibrates a BF16 model."
        findings.add(severity, transformer.path, None, "No layer is quantized.", remedy)
        source.layout = Layout("unquantized", None, None, ("every weight is a floating tensor",))
        return source
    _resolve_layout(source, overrides, file, findings)
    _apply_ignore_list(source, findings)
    _compare_declared(source, findings)
    return source


def _resolve_layout(source: Source, overrides: Overrides, file: Path, findings: Findings) -> None:
    found, declared = source.layout, source.declared
    if matrices := list(dict.fromkeys(p.matrix for p in source.packed.values() if p.matrix)):
        found = layout.resolve_nibbles(found, overrides.nibbles, source.weights.files[0], findings)
        source.layout, source.orders = layout.resolve_scales(found, matrices, overrides.scales, findings)
    else:
        source.layout = Layout(found.name, None, None, (*found.evidence, "no NVFP4 layer was read"))
    if declared is None and found.name in ("ModelOpt", "unknown"):
        cause = "There is no quantization_config, so the quantized layers are inferred from the tensors."
        findings.add("warning", file, None, cause, "Restore the exported config if you have it.")
    if declared and declared.swap_nibbles and found.name == "SGLang" and not overrides.nibbles:
        cause = "swap_weight_nibbles is not followed: an early builder set it without swapping anything."
        findings.add("warning", declared.file, None, cause, "Pass --nibbles high if the output is static.")


def _choose_recipe(config: dict[str, Any] | None, given: Recipe | None, file: Path) -> Recipe | None:
    if config is None:
        return given
    name = config.get("_class_name")
    if (recipe := recipe_for_class(name)) is None:
        classes = " or ".join(recipe.model_class for recipe in built_in().values())
        raise fault(file, None, f"The model class {brief(name)} is not supported.", f"Give a {classes}.")
    if given and given.family != recipe.family:
        raise fault(file, None, f"The {given.family} recipe does not fit a {name}.", "Drop --recipe.")
    return given or recipe


def _find_declared(config: dict[str, Any], file: Path, header: Header, weights: Weights) -> Declared | None:
    if config.get("quantization_config"):
        return read_declared(config["quantization_config"], file)
    if file.name == CONFIG and (beside := file.with_name("hf_quant_config.json")).is_file():
        return read_declared(read_json(beside), beside)
    entries = header.config or header.flat
    return read_declared(entries, weights.files[0]) if entries else None


def _read_tensors(source: Source, reader: Reader, names: Naming, header: Header) -> None:
    model, findings = source.model, reader.findings
    for name, shape in model.tensors.items():
        place = names.place(model, name)
        stored = place.name
        if stored not in reader.tensors and names.original and stored.endswith("_norm.scale"):
            renamed = stored.removesuffix("scale") + "weight"  # as ComfyUI saves FLUX's QK norms
            stored = renamed if renamed in reader.tensors else stored
        with findings.collect():
            source.dense[name] = reader.dense(stored, place, shape[1:])
    for name, (_, columns) in model.linears.items():
        place = names.place(model, name)
        with findings.collect():
            source.dense[f"{name}.bias"] = reader.dense(f"{place.name}.bias", place, ())
        if not reader.is_packed(place.name):
            with findings.collect():
                source.dense[f"{name}.weight"] = reader.dense(f"{place.name}.weight", place, (columns,))
            continue
        mark = header.layers.get(place.name, header.layers.get(place.name.removeprefix(names.prefix)))
        if linear := reader.packed(place, columns, mark, reciprocal=source.layout.name == "LightX2V"):
            source.packed[name] = linear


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
                    if not values.usable_scale(amax / np.float32(448)):
                        raise fault(
                            reader.tensors[key].file, key, f"The range {amax!s} is too small.", RECALIBRATE
                        )
                    ranges.append(amax)
            source.amax[module] = np.array(ranges, np.float32)


def _report_unused(reader: Reader, recipe: Recipe, names: Naming) -> None:
    for name, tensor in reader.unused.items():
        if any(matches(pattern, name.removeprefix(names.prefix)) for pattern in (*STRAY, *recipe.stray)):
            reader.findings.add(
                "note", tensor.file, name, "This known stray tensor is left out.", "Nothing reads it."
            )
        else:
            cause = "Nothing in the model uses this tensor; it may be renamed, or belong to another model."
            reader.findings.add("fault", tensor.file, name, cause, MATCH_CONFIG)


def _apply_ignore_list(source: Source, findings: Findings) -> None:
    """The checkpoint's own list, and whatever a recipe file adds to its family's."""
    model, declared = source.model, source.declared
    added = [p for p in model.recipe.ignore if p not in built_in()[model.recipe.family].ignore]
    patterns = dict.fromkeys(added, "the recipe")
    if declared:
        patterns |= dict.fromkeys(declared.ignore, str(declared.file))
    modules = {
        *model.linears,
        *(name.rpartition(".")[0] for name in model.tensors if name.endswith(".weight")),
    }
    for pattern, file in patterns.items():
        hits = {name for name in modules if matches(pattern, name)} if "*" in pattern else modules & {pattern}
        source.ignored |= hits
        if not hits:
            cause = f"The ignore pattern {brief(pattern)} matches no layer."
            findings.add(
                "warning", file, None, cause, "Patterns match whole names; end one with * for a prefix."
            )
    source.ignored |= {name for name, linear in source.packed.items() if linear.full_precision}


def _compare_declared(source: Source, findings: Findings) -> None:
    declared = source.declared
    for name in source.model.linears:
        ignored, linear = name in source.ignored, source.packed.get(name)
        if linear is None:
            if declared and not ignored and (weight := source.dense.get(f"{name}.weight")):
                cause = "The layer is not ignored, yet it is not quantized."
                remedy = "It runs as it is, on unquantized input; add it to `ignore` if that is meant."
                findings.add("warning", weight.tensor.file, weight.tensor.name, cause, remedy)
            continue
        file, module = linear.codes.tensor.file, linear.codes.tensor.name.removesuffix(".weight")
        if ignored and not linear.full_precision:
            remedy = "It runs with its packed weights on unquantized input; take it off `ignore` to fuse it."
            findings.add(
                "warning", file, f"{module}.weight", "The layer is ignored, yet it is packed.", remedy
            )
        elif not ignored and linear.input_scale is None:
            remedy = "The layer runs unfused on unquantized input; calibrate the model to fuse it."
            findings.add("warning", file, f"{module}.input_scale", "The input scale is missing.", remedy)
        if (algorithm := declared.algorithm_of(name) if declared else None) is None:
            continue
        if ALGORITHMS[algorithm] != linear.format:
            cause = f"The config says {algorithm}, but the tensors are {linear.format.upper()}."
            findings.add(
                "warning", file, f"{module}.weight", cause, "The tensors decide; correct the config."
            )
        # These algorithms rewrite the weight, which is wrong without the tensors that undo that.
        elif algorithm in ("NVFP4_AWQ", "NVFP4_SVD") and linear.smoothing is None:
            cause = f"The tensor is missing, and {algorithm} needs it."
            findings.add("fault", file, f"{module}.pre_quant_scale", cause, RECALIBRATE)
        elif algorithm == "NVFP4_SVD" and linear.low_rank is None:
            cause = "The low-rank branch is missing, and NVFP4_SVD needs it."
            findings.add(
                "fault", file, f"{module}.svdquant_lora_a", cause, "Export with ModelOpt 0.46 or later."
            )
