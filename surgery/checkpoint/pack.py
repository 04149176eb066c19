"""Turns a source and its plan into the re-packed tensors. Codes are moved, never decoded."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from surgery.checkpoint.descriptors import Layer, Plan
from surgery.checkpoint.files.tensors import to_float32
from surgery.checkpoint.files.write import Pending
from surgery.checkpoint.format import tiles
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.model.recipe import TableRule
from surgery.checkpoint.plan import input_scale
from surgery.checkpoint.source.linears import Packed, Rows
from surgery.checkpoint.source.reading import Source
from surgery.checkpoint.source.values import finite_chunks

# A dtype, and a function that reads the data piece by piece when it is time to write.
Data = tuple[str, Callable[[], Iterable[np.ndarray]]]


def pack(source: Source, plan: Plan) -> list[Pending]:
    data: dict[str, Data] = {name: _floats([rows]) for name, rows in source.dense.items()}
    for name, table in source.model.tables.items():
        data[name] = "I32", partial(_folded_table, source.dense[table.source], table)
    layers = {layer.name: layer for layer in plan.layers}
    for layer in plan.layers:
        data |= {f"{layer.name}.{leaf}": item for leaf, item in _layer_data(source, layer).items()}
    for site in plan.sites:
        if site.scale:
            data[site.scale] = _bits([input_scale(source, layers[site.fused[0]])])
    for name, amax in source.amax.items():
        data[f"{name}.qkv_scale_bits"] = _bits(amax / np.float32(448))
    slots = contents(plan, source.model)
    return [Pending(name, data[name][0], slot.shape, data[name][1]) for name, slot in slots.items()]


def _layer_data(source: Source, layer: Layer) -> dict[str, Data]:
    linears = [source.packed[segment.name] for segment in layer.segments]
    first = linears[0]
    weight_scales = np.array([linear.weight_scale for linear in linears], np.float32)
    data: dict[str, Data] = {
        "codes": ("U8", partial(_codes, linears, layer, source.layout.nibbles == "high")),
        "block_scales": ("U8", partial(_block_scales, source, layer)),
        "weight_scale_bits": _bits(weight_scales),
        "bias": _floats([source.dense[f"{segment.name}.bias"] for segment in layer.segments]),
    }
    if first.input_scale is not None:
        data["input_scale_bits"] = _bits([first.input_scale])
        data["alpha_bits"] = _bits(first.input_scale * weight_scales)
    if first.smoothing is not None:
        data["smoothing_bits"] = _bits(first.smoothing)
    if first.low_rank:
        data["low_rank_down"], data["low_rank_up"] = (_floats([rows]) for rows in first.low_rank)
    return data


def _bits(values: object) -> Data:
    array = np.array(values, np.float32)
    return "I32", lambda: [array]


def _floats(parts: list[Rows]) -> Data:
    """The parts one after another, in their own dtype if they agree on one."""
    alike = len({part.tensor.dtype for part in parts}) == 1

    def read() -> Iterator[np.ndarray]:
        for part in parts:
            for chunk in finite_chunks(part.tensor, part.rows):
                yield chunk if alike else to_float32(chunk, part.tensor.dtype)

    return parts[0].tensor.dtype if alike else "F32", read


def _folded_table(source: Rows, rule: TableRule) -> Iterator[np.ndarray]:
    data = np.concatenate(list(finite_chunks(source.tensor, source.rows)))
    table = to_float32(data, source.tensor.dtype).reshape(rule.rows, -1)
    table[list(rule.scale_rows)] += 1
    yield table


def _codes(linears: list[Packed], layer: Layer, high_first: bool) -> Iterator[np.ndarray]:
    per_byte = 2 if layer.format == "nvfp4" else 1
    width, padded = layer.in_features // per_byte, tiles.padded_width(layer.in_features) // per_byte
    for linear in linears:
        for chunk in finite_chunks(linear.codes.tensor, linear.codes.rows):
            rows = chunk.reshape(-1, linear.codes.tensor.row_bytes)[:, :width]
            rows = tiles.swap_nibbles(rows) if high_first and per_byte == 2 else rows
            yield tiles.pad(rows, len(rows), padded)


def _block_scales(source: Source, layer: Layer) -> Iterator[np.ndarray]:
    """Tiles span segments, so rows that do not fill a tile wait for the next ones."""
    waiting = np.empty((0, layer.in_features // tiles.BLOCK), np.uint8)
    for segment in layer.segments:
        for band in source.block_scales(segment.name):
            rows = np.concatenate([waiting, band])
            ready, waiting = np.split(rows, [len(rows) - len(rows) % tiles.TILE_ROWS])
            if len(ready):
                yield tiles.swizzle(ready)
    if len(waiting):
        yield tiles.swizzle(waiting)
