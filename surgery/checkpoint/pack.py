"""Turns a source and its plan into the re-packed tensors. A linear's codes are moved, never decoded."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from surgery.checkpoint.descriptors import Layer, Plan, Segment
from surgery.checkpoint.files.tensors import to_float32
from surgery.checkpoint.files.write import Pending
from surgery.checkpoint.format import tiles
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.model.recipe import TableRule
from surgery.checkpoint.plan import input_scale
from surgery.checkpoint.source.decoding import decoded_bands
from surgery.checkpoint.source.linears import Rows
from surgery.checkpoint.source.transformer import Source

# A dtype, and a function that reads the data piece by piece when it is time to write.
Data = tuple[str, Callable[[], Iterable[np.ndarray]]]
Bands = Iterator[np.ndarray]  # a matrix, some rows at a time


def pack(source: Source, plan: Plan) -> list[Pending]:
    data: dict[str, Data] = {name: _unchanged(source, rows) for name, rows in source.dense.items()}
    data |= {f"{name}.weight": ("F32", partial(decoded_bands, source, name)) for name in source.decoded}
    for name, table in source.model.tables.items():
        data[name] = "I32", partial(_folded_table, source, table)
    layers = {layer.name: layer for layer in plan.layers}
    for layer in plan.layers:
        data |= {f"{layer.name}.{leaf}": item for leaf, item in _layer_data(source, layer).items()}
    for site in plan.sites:
        if site.scale:
            data[site.scale] = _bits([input_scale(source, layers[site.fused[0]])])
    for name, amax in source.amax.items():
        data[f"{name}.qkv_scale_bits"] = _bits(amax / np.float32(448))
    specs = contents(plan, source.model)
    return [Pending(name, data[name][0], spec.shape, data[name][1]) for name, spec in specs.items()]


def _layer_data(source: Source, layer: Layer) -> dict[str, Data]:
    first, weight_scales = source.packed[layer.segments[0].name], _weight_scales(source, layer)
    data: dict[str, Data] = {
        "codes": ("U8", lambda: _joined(layer, [_codes(source, layer, part) for part in layer.segments])),
        "block_scales": ("U8", partial(_block_scales, source, layer)),
        "weight_scale_bits": _bits(weight_scales),
    }
    if layer.bias:
        data["bias"] = _bias(source, layer)
    if first.input_scale is not None:
        data["input_scale_bits"] = _bits([first.input_scale])
        data["alpha_bits"] = _bits(first.input_scale * weight_scales)
    if first.smoothing is not None:
        data["smoothing_bits"] = _bits(first.smoothing)
    if first.low_rank:
        data["low_rank_down"], data["low_rank_up"] = (_unchanged(source, part) for part in first.low_rank)
    return data


def _joined(layer: Layer, segments: list[Bands]) -> Bands:
    """The segments' rows in the layer's order."""
    return _take_turns(segments, layer.interleave) if layer.interleave else itertools.chain(*segments)


def _take_turns(segments: list[Bands], run: int) -> Bands:
    """`run` rows of each segment in turn. The segments are equally long, and a multiple of `run`."""
    for bands in zip(*(_in_bands_of(run * tiles.TILE_ROWS, segment) for segment in segments), strict=True):
        width = bands[0].shape[1]
        yield np.stack([band.reshape(-1, run, width) for band in bands], 1).reshape(-1, width)


def _in_bands_of(count: int, bands: Bands) -> Bands:
    """The same rows, `count` at a time, and then the rest."""
    waiting = None
    for band in bands:
        rows = band if waiting is None else np.concatenate([waiting, band])
        *ready, waiting = np.split(rows, range(count, len(rows), count))
        yield from ready
    if waiting is not None:
        yield waiting


def _bits(values: object) -> Data:
    array = np.array(values, np.float32)
    return "I32", lambda: [array]


def _unchanged(source: Source, rows: Rows) -> Data:
    return rows.tensor.dtype, partial(source.chunks, rows)


def _weight_scales(source: Source, layer: Layer) -> np.ndarray:
    scales = [source.packed[segment.name].weight_scales(segment) for segment in layer.segments]
    if not layer.row_scales:
        return np.array([part[0] for part in scales], np.float32)
    return np.concatenate(list(_joined(layer, [iter([part[:, None]]) for part in scales]))).ravel()


def _bias(source: Source, layer: Layer) -> Data:
    """In the segments' own dtype if they agree on one."""
    parts = [source.dense[f"{segment.name}.bias"].of(segment) for segment in layer.segments]
    alike = len({part.tensor.dtype for part in parts}) == 1

    def read(part: Rows) -> Bands:
        for chunk in source.chunks(part):
            rows = chunk.reshape(-1, part.tensor.row_bytes)
            yield rows if alike else to_float32(rows, part.tensor.dtype)

    return parts[0].tensor.dtype if alike else "F32", lambda: _joined(layer, [read(part) for part in parts])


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
    """Tiles span segments, so the rows are regrouped into whole tiles."""
    rows = _joined(layer, [source.block_scales(segment) for segment in layer.segments])
    return map(tiles.swizzle, _in_bands_of(4 * tiles.TILE_ROWS, rows))
