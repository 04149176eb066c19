"""ModelOpt's ignore patterns."""

import itertools
import re
from collections.abc import Iterable

import numpy as np

_STARS = re.compile(r"\*+")


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` covers the whole of `name`. Only `*` is special, and it crosses dots."""
    if "*" not in pattern:
        return pattern == name
    if not name.startswith(pattern[: pattern.index("*")]):
        return False
    first, *middle, last = _STARS.split(pattern)
    position = len(first)
    for part in middle:
        position = name.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return name[position:].endswith(last)


class Names:
    """Matches a pattern against many names at once, for lists of thousands of both.

    The names lie end to end, each with a slot after it. A set of places in that text is one integer,
    with a bit for each place, so a character of a pattern costs a few operations whatever it matches.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        text = "".join(f"{name}\0" for name in self._names)
        self._text = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        self._slots = np.cumsum([len(name) + 1 for name in self._names], dtype=np.int64) - 1
        is_slot = np.zeros(len(text), bool)
        is_slot[self._slots] = True
        self._ends, self._inside = _as_integer(is_slot), _as_integer(~is_slot)
        self._starts = _as_integer(np.roll(is_slot, 1))
        self._places = dict.fromkeys(set(text), -1)  # of each character, filled in on first use

    def match(self, patterns: Iterable[str]) -> tuple[set[str], list[str]]:
        """The names that some pattern covers, and the patterns that cover none."""
        covered, idle = 0, []
        for pattern in patterns:
            covered |= (ends := self._follow(pattern))
            if not ends:
                idle.append(pattern)
        data = np.frombuffer(covered.to_bytes(self._text.size // 8 + 1, "little"), np.uint8)
        return set(itertools.compress(self._names, np.unpackbits(data, bitorder="little")[self._slots])), idle

    def _follow(self, pattern: str) -> int:
        reached = self._starts
        for character in _STARS.sub("*", pattern):
            if character == "*":  # the carry runs from the first place reached to the end of its name
                reached |= ((reached & self._inside) + self._inside) ^ self._inside
                continue
            if self._places.get(character) == -1:
                self._places[character] = _as_integer(self._text == ord(character)) & self._inside
            if not (reached := (reached & self._places.get(character, 0)) << 1):
                break
        return reached & self._ends


def _as_integer(bits: np.ndarray) -> int:
    return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")
