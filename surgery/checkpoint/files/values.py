"""Reads bulk data and refuses bad values on the way, for a check and a conversion alike."""

from collections.abc import Iterator

import numpy as np

from surgery.checkpoint.files.recoding import Recoded, as_stored
from surgery.checkpoint.files.tensors import ITEM_BYTES, Stored
from surgery.checkpoint.files.zeros import ZeroRuns
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, fault

E4M3_NAN = 0x7F
# The smallest bit pattern, sign aside, that is not a finite number.
_FIRST_NON_FINITE = {
    "F8_E4M3": E4M3_NAN,
    "F8_E5M2": 0x7C,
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


def finite_chunks(
    tensor: Stored, rows: tuple[range, ...], zeros: ZeroRuns | None = None
) -> Iterator[np.ndarray]:
    stored = as_stored(tensor)
    for part in rows:
        for position, data in stored.chunks(part):
            if stored.dtype in _FIRST_NON_FINITE:
                require_finite(stored, position, data, stored.dtype)
            if zeros is not None:
                zeros.see(stored, position, data)
            yield tensor.recode(position, data) if isinstance(tensor, Recoded) else data


def usable_scales(values: np.ndarray | np.float32) -> np.ndarray | np.bool:
    """Which are positive, finite and not subnormal, which a GPU may flush to zero."""
    return np.isfinite(values) & (values >= np.finfo(np.float32).tiny)


def usable_scale(values: np.ndarray | np.float32) -> bool:
    return bool(np.all(usable_scales(values)))
