"""Views of FP8 tensors in the dtypes that a re-packed checkpoint holds."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from surgery.checkpoint.files.tensors import ITEM_BYTES, Stored
from surgery.checkpoint.findings import Findings


def values_of(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """What each code of a small floating format stands for. NaN codes are refused before they get here."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3, E5M2 = values_of(4, 3), values_of(5, 2)
FP8_VALUES = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
# By the largest E5M2 code of a row: the power of two that brings it to between 256 and 448, E4M3's top.
ROW_FACTORS = np.ldexp(np.float32(1 / 512), np.frexp(E5M2[:128])[1])
_ROUNDED = 0x100


@dataclass(frozen=True)
class Recoded(Stored, ABC):
    """The tensor `stored`, read as `dtype`."""

    stored: Stored

    @abstractmethod
    def recode(self, position: int, data: np.ndarray) -> np.ndarray:
        """`data` is the stored tensor's bytes from `position` on."""

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        size = ITEM_BYTES[self.dtype]
        return self.recode(start // size, self.stored.read(start // size, stop and stop // size))


def as_stored(tensor: Stored) -> Stored:
    return tensor.stored if isinstance(tensor, Recoded) else tensor


class Widened(Recoded):
    """Either FP8 format as BF16, which holds all their values."""

    @classmethod
    def of(cls, tensor: Stored) -> "Widened":
        return cls(tensor.file, tensor.name, "BF16", tensor.shape, tensor.offset, tensor)

    def recode(self, position: int, data: np.ndarray) -> np.ndarray:
        table = (FP8_VALUES[self.stored.dtype].view(np.uint32) >> 16).astype("<u2")
        return table.take(data).view(np.uint8)


class Narrowed(Recoded):
    """An E5M2 matrix as E4M3 codes, which `row_factors` multiply. It is read in whole rows.

    E4M3 holds 16 of E5M2's 32 binades, so each row keeps the 16 from its largest value down. Smaller
    values are rounded, by no more than 2^-18 of the largest.
    """

    @classmethod
    def of(cls, tensor: Stored) -> "Narrowed":
        return cls(tensor.file, tensor.name, "F8_E4M3", tensor.shape, tensor.offset, tensor)

    @functools.cached_property
    def _largest(self) -> np.ndarray:
        """Found on first use, since it takes all the data and a conversion in the cache needs none."""
        pieces = (data.reshape(-1, self.row_bytes) for _, data in self.stored.chunks())
        return np.concatenate([(rows & 0x7F).max(1) for rows in pieces])

    @property
    def row_factors(self) -> np.ndarray:
        return ROW_FACTORS[self._largest]

    @functools.cached_property
    def rounded(self) -> dict[int, int]:
        """How many values were rounded, for each row that was read and has any."""
        return {}

    def recode(self, position: int, data: np.ndarray) -> np.ndarray:
        rows, first = data.reshape(-1, self.row_bytes), position // self.row_bytes
        largest = self._largest[first : first + len(rows), None].astype(np.uint16)
        found = _narrowing_table().take(largest << 8 | rows)
        for row in np.flatnonzero(found.max(1) >= _ROUNDED).tolist():
            self.rounded[first + row] = int(np.count_nonzero(found[row] >= _ROUNDED))
        return found.astype(np.uint8).ravel()


@functools.cache
def _narrowing_table() -> np.ndarray:
    """`[a row's largest E5M2 code, an E5M2 code]`: the nearest E4M3 code, with `_ROUNDED` if it differs."""
    sizes = E5M2[:128] / ROW_FACTORS[:, None]
    codes = np.rint(np.interp(sizes, E4M3[:127], np.arange(127))).astype(np.uint16)
    codes[E4M3[codes] != sizes] |= _ROUNDED
    return np.concatenate([codes, codes | 0x80], 1)


def report_narrowing(tensors: Iterable[Stored], findings: Findings) -> None:
    """Says what the E5M2 tensors among these have lost, once they have been read."""
    if not (narrowed := list(dict.fromkeys(t for t in tensors if isinstance(t, Narrowed)))):
        return
    rounded, total = sum(sum(t.rounded.values()) for t in narrowed), sum(t.nbytes for t in narrowed)
    cause = f"Its {total:,} E5M2 weights become E4M3 codes with a scale for each row."
    loss = f"{rounded:,} of them are rounded, by at most 2^-18 of their row's largest."
    findings.add("note", narrowed[0].file, None, cause, loss if rounded else "None of them changes.")
