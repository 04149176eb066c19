"""Turns a source and its plan into the re-packed tensors. Codes that it has are moved, never decoded."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from surgery.checkpoint.bands import Bands, joined, swizzled
from surgery.checkpoint.descriptors import Layer, Plan, Segment
from surgery.checkpoint.files.tensors import to_float32
from surgery.checkpoint.files.write import Pending
from surgery.checkpoint.format import tiles
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.model.recipe import TableRule
from surgery.checkpoint.source.decoding import decoded_bands
from surgery.checkpoint.source.linears import Rows
from surgery.checkpoint.source.transformer import Source

# A dtype, and a function that reads the data piece by piece when it is time to write.
Data = tuple[str, Callable[[], Iterable[np.ndarray]]]
# Gives a layer's codes, and leaves its scales in the dictionary: see `quantizing.quantized_codes`.
Quantize = Callable[[Source, Layer, dict[str, np.ndarray]], Bands]


def pack(source: Source, plan: Plan, quantize: Quantize | None = None) -> list[Pending]:
    """Without `quantize`, the tensors of layers that are still dense can be measured but not read."""
    data: dict[str, Data] = {name: _unchanged(source, rows) for name, rows in source.dense.items()}
    data |= {f"{name}.weight": ("F32", partial(decoded_bands, source, name)) for name in source.decoded}
    for name, table in source.model.tables.items():
        data[name] = "I32", partial(_folded_table, source, table)
    layers = {layer.name: layer for layer in plan.layers}
    after: dict[str, str] = {}
    for layer in plan.layers:
        leaves = _quantized(source, layer, quantize) if source.choice else _moved(source, layer)
        if source.choice:
            after |= {f"{layer.name}.{leaf}": f"{layer.name}.codes" for leaf in leaves if leaf != "codes"}
        if layer.bias:
            leaves["bias"] = _bias(source, layer)
        data |= {f"{layer.name}.{leaf}": item for leaf, item in leaves.items()}
    for site in plan.sites:
        if site.scale:
            data[site.scale] = _bits([source.packed[layers[site.fused[0]].segments[0].name].input_scale])
    for name, amax in source.amax.items():
        data[f"{name}.qkv_scale_bits"] = _bits(amax / np.float32(448))
    specs = contents(plan, source.model)
    return [
        Pending(name, data[name][0], spec.shape, data[name][1], after.get(name))
        for name, spec in specs.items()
    ]


def _quantized(source: Source, layer: Layer, quantize: Quantize | None) -> dict[str, Data]:
    scales: dict[str, np.ndarray] = {}

    def codes() -> Bands:
        assert quantize is not None
        return quantize(source, layer, scales)

    return {
        "codes": ("U8", codes),
        "block_scales": ("U8", lambda: swizzled(iter([scales.pop("block_scales")]))),
        "weight_scale_bits": ("I32", lambda: [scales.pop("weight_scale_bits")]),
    }


def _moved(source: Source, layer: Layer) -> dict[str, Data]:
    first, weight_scales = source.packed[layer.segments[0].name], _weight_scales(source, layer)
    data: dict[str, Data] = {
        "codes": ("U8", lambda: joined(layer, [_codes(source, layer, part) for part in layer.segments])),
        "block_scales": ("U8", partial(_block_scales, source, layer)),
        "weight_scale_bits": _bits(weight_scales),
    }
    if first.input_scale is not None:
        data["input_scale_bits"] = _bits([first.input_scale])
        data["alpha_bits"] = _bits(first.input_scale * weight_scales)
    if first.smoothing is not None:
        data["smoothing_bits"] = _bits(first.smoothing)
    if first.low_rank:
        data["low_rank_down"], data["low_rank_up"] = (_unchanged(source, part) for part in first.low_rank)
    return data


def _bits(values: object) -> Data:
    array = np.array(values, np.float32)
    return "I32", lambda: [array]


def _unchanged(source: Source, rows: Rows) -> Data:
    return rows.tensor.dtype, partial(source.chunks, rows)


def _weight_scales(source: Source, layer: Layer) -> np.ndarray:
    scales = [source.packed[segment.name].weight_scales(segment) for segment in layer.segments]
    if not layer.row_scales:
        return np.array([part[0] for part in scales], np.float32)
    return np.concatenate(list(joined(layer, [iter([part[:, None]]) for part in scales]))).ravel()


def _bias(source: Source, layer: Layer) -> Data:
    """In the segments' own dtype if they agree on one."""
    parts = [source.dense[f"{segment.name}.bias"].of(segment) for segment in layer.segments]
    alike = len({part.tensor.dtype for part in parts}) == 1

    def read(part: Rows) -> Bands:
        for chunk in source.chunks(part):
            rows = chunk.reshape(-1, part.tensor.row_bytes)
            yield rows if alike else to_float32(rows, part.tensor.dtype)

    return parts[0].tensor.dtype if alike else "F32", lambda: joined(layer, [read(part) for part in parts])


def _folded_table(source: Source, rule: TableRule) -> Bands:
    rows = source.dense[rule.source]
    table = to_float32(np.concatenate(list(source.chunks(rows))), rows.tensor.dtype).reshape(rule.rows, -1)
    table[list(rule.scale_rows)] += 1
    yield table


def _codes(source: Source, layer: Layer, segment: Segment) -> Bands:
    codes, columns = source.packed[segment.name].codes.of(segment), layer.in_features
    per_byte = 2 if layer.format == "nvfp4" else 1
    for chunk in source.chunks(codes):
        rows = chunk.reshape(-1, codes.tensor.row_bytes)[:, : -(-columns // per_byte)]
        if per_byte == 2 and source.layout.nibbles == "high":
            rows = tiles.swap_nibbles(rows)
        if columns % per_byte:
            rows[:, -1] &= 0x0F  # the last byte's other half is padding
        yield tiles.pad(rows, len(rows), tiles.padded_width(columns) // per_byte)


def _block_scales(source: Source, layer: Layer) -> Bands:
    return swizzled(joined(layer, [source.block_scales(segment) for segment in layer.segments]))
