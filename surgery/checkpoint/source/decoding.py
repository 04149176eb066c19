"""Decodes the quantized weights that are no plain linear's, such as an embedding's, to FP32."""

from collections.abc import Iterator

import numpy as np

from surgery.checkpoint.descriptors import Segment
from surgery.checkpoint.files.recoding import E4M3, values_of
from surgery.checkpoint.findings import fault
from surgery.checkpoint.format import tiles
from surgery.checkpoint.source.linears import RECALIBRATE
from surgery.checkpoint.source.transformer import Source

_BAND_ROWS = 4 * tiles.TILE_ROWS
_E2M1 = values_of(2, 1)


def decoded_bands(source: Source, module: str) -> Iterator[np.ndarray]:
    """The module's weight as a matrix, some rows at a time. Only the last product is rounded."""
    weight = source.decoded[module]
    rows = weight.codes.shape[0]
    for start in range(0, rows, _BAND_ROWS):
        band = Segment(module, min(_BAND_ROWS, rows - start), start)
        codes = weight.codes.of(band)
        data = np.concatenate(list(source.chunks(codes))).reshape(band.rows, -1)
        if weight.matrix is None:
            values = E4M3[data]
        else:
            data = tiles.swap_nibbles(data) if source.layout.nibbles == "high" else data
            scales = E4M3[np.concatenate(list(source.block_scales(band)))].repeat(tiles.BLOCK, 1)
            values = _E2M1[np.stack([data & 15, data >> 4], 2).reshape(band.rows, -1)]
            values = values[:, : weight.matrix.columns] * scales[:, : weight.matrix.columns]
        with np.errstate(over="ignore"):
            values = values * weight.weight_scales(band)[:, None]
        if not np.isfinite(values).all():
            raise fault(codes.tensor.file, codes.tensor.name, "Its scales overflow FP32.", RECALIBRATE)
        yield values
