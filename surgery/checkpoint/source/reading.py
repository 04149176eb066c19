"""Reads one quantized transformer and compares its config, its tensors and its architecture."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surgery.checkpoint.choice import Patterns, Request
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.folders import Transformer
from surgery.checkpoint.files.values import usable_scale
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.model.recipe import Recipe, load_recipe
from surgery.checkpoint.source import layout
from surgery.checkpoint.source.comparing import apply_ignore_list, compare_declared
from surgery.checkpoint.source.configs import describe_config, match_model
from surgery.checkpoint.source.dialect import read_dialect
from surgery.checkpoint.source.inputs import report_uncalibrated, spare_marked_layers
from surgery.checkpoint.source.layers import LayerReader
from surgery.checkpoint.source.layout import Layout
from surgery.checkpoint.source.linears import RECALIBRATE
from surgery.checkpoint.source.magnitudes import report_lost_scales, report_magnitudes
from surgery.checkpoint.source.naming import Naming
from surgery.checkpoint.source.reader import Reader
from surgery.checkpoint.source.transformer import Source
from surgery.checkpoint.source.unquantized import compare_formats, read_unquantized
from surgery.checkpoint.source.unused import report_unused
from surgery.errors import OptionError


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
    model = describe_config(transformer, overrides.recipe)  # first, since other models have other files
    weights = transformer.read_weights()
    dialect, file = read_dialect(transformer, weights, findings), weights.files[0]
    config, model, names = match_model(transformer, model, overrides.recipe, dialect.tensors, file, findings)
    found = layout.identify(dialect, names, model.recipe, transformer.path.is_dir())
    source = Source(config, model, weights, dialect.declared, found, overrides.repair)
    reader = Reader(dialect.tensors, dialect.spelling, transformer.path, findings)
    _read_tensors(source, reader, LayerReader(reader, dialect, found.name in layout.RECIPROCAL), names)
    _read_attention(source, reader, names)
    report_unused(reader, model, names)
    if not any(reader.is_packed(names.linear(model, name).name) for name in model.linears):
        read_unquantized(source, transformer, overrides.request, findings)
        return source
    formats = (linear.format for linear in source.packed.values())
    compare_formats(formats, overrides.request, transformer.path, findings)
    own_config = None if transformer.borrowed_config else transformer.config_file
    _resolve_layout(source, overrides, names, own_config or file, findings)
    apply_ignore_list(source, findings)
    compare_declared(source, findings)
    spare_marked_layers(source, dialect.weight_only, findings)
    report_uncalibrated(source, dialect.spelling, findings)
    report_lost_scales(source, dialect.spelling, findings)
    report_magnitudes(source, dialect.tensors, findings)
    return source


def _resolve_layout(
    source: Source, overrides: Overrides, names: Naming, file: Path, findings: Findings
) -> None:
    found, declared = source.layout, source.declared
    if matrices := list(dict.fromkeys(p.matrix for p in source.quantized.values() if p.matrix)):
        found, source.orders = layout.resolve_scales(found, matrices, overrides.scales, findings)
        source.layout = layout.resolve_nibbles(found, overrides.nibbles, source.weights.files[0], findings)
    elif source.packed and all(linear.cast for linear in source.packed.values()):
        found = source.layout = Layout("plain FP8 cast", None, None, ("the FP8 weights have no scales",))
    elif found.name == "unknown" and names.original:
        found = source.layout = Layout("scaled FP8", None, None, ("the FP8 weights have a weight_scale",))
    else:
        source.layout = Layout(found.name, None, None, (*found.evidence, "no NVFP4 layer was read"))
    if declared is None and found.name in ("ModelOpt", "unknown"):
        cause = "There is no quantization_config, so the quantized layers are inferred from the tensors."
        findings.add("warning", file, None, cause, "Restore the exported config if you have it.")
    if declared and declared.swap_nibbles and found.name == "SGLang" and not overrides.nibbles:
        cause = "swap_weight_nibbles is not followed: an early builder set it without swapping anything."
        findings.add("warning", declared.file, None, cause, "Pass --nibbles high if the output is static.")


def _read_tensors(source: Source, reader: Reader, layers: LayerReader, names: Naming) -> None:
    model, findings = source.model, reader.findings
    for name, shape in model.tensors.items():
        with findings.collect():
            stored = names.tensor(model, name, reader.tensors)
            module = stored.removesuffix(".weight")
            if stored in reader.tensors and reader.tensors[stored].shape == model.original_shapes.get(name):
                shape = model.original_shapes[name]
            if not reader.has_scale(stored):
                source.dense[name] = reader.plain(stored, shape, model.dtypes.get(name))
            elif weight := layers.as_matrix(module, shape, name in model.tied):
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
        if linear := layers.packed(home, columns):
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
                    if not usable_scale(amax / np.float32(448)):
                        raise fault(
                            reader.tensors[key].file, key, f"The range {amax!s} is too small.", RECALIBRATE
                        )
                    ranges.append(amax)
            source.amax[module] = np.array(ranges, np.float32)
