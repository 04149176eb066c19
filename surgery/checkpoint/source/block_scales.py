"""Reads a source's NVFP4 block scales in either order, and refuses or repairs bad ones on the way."""

from collections.abc import Iterator

import numpy as np

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.files.values import E4M3_NAN
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, fault
from surgery.checkpoint.format import tiles

BAND_BYTES = 256 << 10
E4M3_448 = 0x7E


def block_scale_bands(
    tensor: Stored, swizzled: bool, rows: range, blocks: int, repair: bool
) -> Iterator[tuple[np.ndarray, int]]:
    """`rows` as row-major pieces `[some rows, blocks]`, each with the count of NaN bytes replaced by 448."""
    width = tensor.row_bytes
    step = tiles.round_up(max(1, BAND_BYTES // width), tiles.TILE_ROWS)
    for top in range(rows.start - rows.start % tiles.TILE_ROWS, rows.stop, step):
        band = tensor.read(top * width, (top + step) * width).reshape(-1, width)
        first = max(top, rows.start)
        scales = (tiles.unswizzle(band) if swizzled else band)[first - top : rows.stop - top, :blocks]
        yield (scales, 0) if scales.max() < E4M3_NAN else _repaired(tensor, scales, first, repair)


def _repaired(tensor: Stored, scales: np.ndarray, first_row: int, repair: bool) -> tuple[np.ndarray, int]:
    nan = (scales & 0x7F) == E4M3_NAN
    negative = (scales > E4M3_NAN) & ~nan
    if negative.any():
        bad, kind, remedy = negative, "negative", DOWNLOAD_AGAIN
    elif not repair:
        bad, kind, remedy = nan, "NaN", "ModelOpt 0.44 can write these; --repair replaces them by 448."
    else:
        return np.where(nan, np.uint8(E4M3_448), scales), int(nan.sum())
    row, block = (int(i) for i in np.unravel_index(np.argmax(bad), bad.shape))
    cause = (
        f"The block scale at index [{first_row + row}, {block}] is {kind}: byte 0x{scales[row, block]:02X}."
    )
    raise fault(tensor.file, tensor.name, cause, remedy)
