"""Reads bulk data and refuses bad values on the way, for a check and a conversion alike."""

from collections.abc import Iterator

import numpy as np

from surgery.checkpoint.files.tensors import ITEM_BYTES, Stored
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, fault
from surgery.checkpoint.format import tiles

BAND_BYTES = 256 << 10
E4M3_NAN = 0x7F
E4M3_448 = 0x7E
# The smallest bit pattern, sign aside, that is not a finite number.
_FIRST_NON_FINITE = {
    "F8_E4M3": E4M3_NAN,
    "F16": 0x7C00,
    "BF16": 0x7F80,
    "F32": 0x7F80 << 16,
    "F64": 0x7FF0 << 48,
}


def require_finite(tensor: Stored, position: int, data: np.ndarray, dtype: str) -> None:
    """`data` is the tensor's bytes from `position` on, holding values of `dtype`."""
    size, limit = ITEM_BYTES[dtype], _FIRST_NON_FINITE[dtype]
    sign = 1 << (8 * size - 1)
    bits = data.view(f"<u{size}")
    # Two reductions and no temporary: the signed maximum sees positive values, the unsigned negative.
    if data.view(f"<i{size}").max() < limit and bits.max() < sign + limit:
        return
    first = position // size + int(np.argmax((bits & (sign - 1)) >= limit))
    index = [int(i) for i in np.unravel_index(first, tensor.shape)]
    raise fault(tensor.file, tensor.name, f"The value at index {index} is NaN or infinite.", DOWNLOAD_AGAIN)


def finite_chunks(tensor: Stored, rows: tuple[range, ...]) -> Iterator[np.ndarray]:
    for part in rows:
        for position, data in tensor.chunks(part):
            if tensor.dtype in _FIRST_NON_FINITE:
                require_finite(tensor, position, data, tensor.dtype)
            yield data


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


def usable_scale(values: np.ndarray | np.float32) -> bool:
    """Positive, finite and not subnormal, which a GPU may flush to zero."""
    return bool(np.all(np.isfinite(values) & (values >= np.finfo(np.float32).tiny)))
