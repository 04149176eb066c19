"""Finds stretches of zeros in data that is being read anyway, and tells holes from zeros that are meant.

A model's own zeros fill whole rows or whole tensors. The holes of an unfinished download know nothing
of either: they follow the pages of the file, or start and end anywhere.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surgery.checkpoint.files.tensors import ITEM_BYTES, Stored
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, Findings

WORD = 8
WINDOW = 256  # the distance between the words that are looked at first
SHORTEST = 2 * WINDOW
PAGE = 4096
PROBES = 256
MOST_RUNS = 100_000  # keeps memory bounded


@dataclass(frozen=True)
class Stretch:
    """Zero bytes `start` to `stop` of a file, and the tensors that they lie in."""

    start: int
    stop: int
    tensors: tuple[Stored, ...]

    def within(self, tensor: Stored) -> range:
        return range(max(self.start - tensor.offset, 0), min(self.stop - tensor.offset, tensor.nbytes))

    def is_hole(self, ends_file: bool) -> bool:
        length = self.stop - self.start
        if length >= PAGE and _near(self.start, PAGE) and (ends_file or _near(self.stop, PAGE)):
            return True
        first, last = self.tensors[0], self.tensors[-1]
        for tensor, place in ((first, self.start - first.offset), (last, self.stop - last.offset)):
            if _near(place, tensor.nbytes):
                continue
            row = _row_bytes(tensor)
            if ends_file or len(self.tensors) > 1 or (length > row and not _near(place, row)):
                return True
        return False

    def report(self, tensor: Stored, findings: Findings) -> None:
        cause = (
            f"{self.stop - self.start:,} bytes from byte {self.start:,} of the file are zeros, "
            "as an unfinished download leaves them."
        )
        findings.add("warning", tensor.file, tensor.name, cause, DOWNLOAD_AGAIN)


def _near(place: int, unit: int) -> bool:
    """Runs are found in whole words, and a neighbouring value may be zero by chance."""
    return min(place % unit, -place % unit) <= WORD


def _row_bytes(tensor: Stored) -> int:
    return math.prod([size for size in tensor.shape if size != 1][1:]) * ITEM_BYTES[tensor.dtype]


class ZeroRuns:
    """Collects runs of zeros from the pieces of tensors, which may come in any order, from any thread."""

    def __init__(self) -> None:
        self._runs: set[tuple[Path, int, int]] = set()

    def see(self, tensor: Stored, position: int, data: np.ndarray) -> None:
        """`data` is the tensor's bytes from `position` on."""
        words = data[: data.size - data.size % WORD].view("<u8")
        if not words.size or len(self._runs) > MOST_RUNS:
            return
        if words[-1] and words[:: WINDOW // WORD].all():
            return
        edges = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)) * WORD
        starts, stops = edges[::2], edges[1::2]
        stops[stops == words.nbytes] = data.size
        kept = (stops - starts >= SHORTEST) | (starts == 0) | (stops == data.size)  # these may go on
        base = tensor.offset + position
        for start, stop in zip(starts[kept].tolist(), stops[kept].tolist(), strict=True):
            self._runs.add((tensor.file, base + start, base + stop))

    def stretches(self, file: Path, tensors: Iterable[Stored]) -> Iterator[Stretch]:
        """The runs in `file`, joined across pieces and tensors."""
        joined: list[list[int]] = []
        for start, stop in sorted(run[1:] for run in self._runs if run[0] == file):
            if joined and start <= joined[-1][1] + WORD:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        own = sorted((t for t in tensors if t.file == file and t.nbytes), key=lambda tensor: tensor.offset)
        offsets = [tensor.offset for tensor in own]
        for start, stop in joined:
            if stop - start >= SHORTEST:
                first, last = (bisect.bisect(offsets, place) for place in (start + WORD, stop - WORD - 1))
                touched = own[first - 1 : last]
                end = touched[-1].offset + touched[-1].nbytes
                yield Stretch(max(start, touched[0].offset), min(stop, end), tuple(touched))


def probe_for_holes(file: Path, tensors: list[Stored], findings: Findings) -> None:
    """For a file that is only copied. It is read in full only if one of some evenly spread spots is zero."""
    size = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    start, whole = min((tensor.offset for tensor in tensors), default=0), Stored(file, "", "U8", (size,), 0)
    spots = range(size - WINDOW, start, -max(WINDOW, size // PROBES))
    if all(whole.read(spot, spot + WINDOW).any() for spot in spots):
        return
    runs = ZeroRuns()
    for tensor in tensors:
        for position, data in tensor.chunks():
            runs.see(tensor, position, data)
    for stretch in runs.stretches(file, tensors):
        if stretch.is_hole(stretch.stop == size):
            stretch.report(stretch.tensors[0], findings)
