"""Matrices that pass through a conversion some rows at a time."""

import itertools
from collections.abc import Iterator

import numpy as np

from surgery.checkpoint.descriptors import Layer
from surgery.checkpoint.format import tiles

Bands = Iterator[np.ndarray]


def joined(layer: Layer, segments: list[Bands]) -> Bands:
    """The segments' rows in the layer's order."""
    return _take_turns(segments, layer.interleave) if layer.interleave else itertools.chain(*segments)


def _take_turns(segments: list[Bands], run: int) -> Bands:
    """`run` rows of each segment in turn. The segments are equally long, and a multiple of `run`."""
    for bands in zip(*(in_bands_of(run * tiles.TILE_ROWS, segment) for segment in segments), strict=True):
        width = bands[0].shape[1]
        yield np.stack([band.reshape(-1, run, width) for band in bands], 1).reshape(-1, width)


def in_bands_of(count: int, bands: Bands) -> Bands:
    """The same rows, `count` at a time, and then the rest."""
    waiting: list[np.ndarray] = []
    for band in bands:
        waiting.append(band)
        if (rows := sum(map(len, waiting))) > count:
            *ready, rest = np.split(_stacked(waiting), range(count, rows, count))
            yield from ready
            waiting = [rest]
    if waiting:
        yield _stacked(waiting)


def _stacked(bands: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(bands) if len(bands) > 1 else bands[0]


def swizzled(block_scales: Bands) -> Bands:
    """Tiles span segments, so the rows are regrouped into whole tiles."""
    return map(tiles.swizzle, in_bands_of(4 * tiles.TILE_ROWS, block_scales))
