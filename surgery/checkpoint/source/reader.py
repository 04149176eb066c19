"""Hands out a source's tensors by name, after checking their dtypes and shapes."""

from pathlib import Path

import numpy as np

from surgery.checkpoint.files.recoding import FP8_VALUES, Widened
from surgery.checkpoint.files.tensors import FLOATS, Stored
from surgery.checkpoint.files.values import usable_scale
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.model.architecture import RowMap
from surgery.checkpoint.source.declared import SUPPORTED
from surgery.checkpoint.source.linears import MATCH_CONFIG, RECALIBRATE, Rows, whole
from surgery.checkpoint.source.spelling import Spelling, module_of


class Reader:
    """`tensors` are under ModelOpt's leaves. It remembers which were never asked for."""

    def __init__(
        self, tensors: dict[str, Stored], spelling: Spelling, file: Path, findings: Findings
    ) -> None:
        self.tensors, self.spelling, self.file, self.findings = tensors, spelling, file, findings
        self.unused = dict(tensors)

    def take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Stored:
        self.unused.pop(name, None)
        if (tensor := self.tensors.get(name)) is None:
            sibling = self.tensors.get(f"{module_of(name)}.weight")
            file = sibling.file if sibling else self.file
            raise fault(file, self.spelling.own_name(name), "The tensor is missing.", MATCH_CONFIG)
        if tensor.dtype not in dtypes:
            cause = f"Expected {' or '.join(dtypes)}, found {tensor.dtype}."
            raise fault(tensor.file, tensor.name, cause, SUPPORTED)
        if shape not in (None, tensor.shape):
            cause = f"Expected shape {list(shape or ())}, found {list(tensor.shape)}."
            raise fault(tensor.file, tensor.name, cause, MATCH_CONFIG)
        return tensor

    def claim(self, module: str, leaves: tuple[str, ...]) -> None:
        for leaf in leaves:
            self.unused.pop(f"{module}.{leaf}", None)

    def dense(self, name: str, home: RowMap, tail: tuple[int, ...]) -> Rows:
        return Rows(self._floating(name, (home.total, *tail)), home.rows)

    def plain(self, name: str, shape: tuple[int, ...], dtype: str | None) -> Rows:
        """A tensor that belongs to no packable linear. It is floating unless `dtype` says otherwise."""
        return whole(self.take(name, (dtype,), shape) if dtype else self._floating(name, shape))

    def _floating(self, name: str, shape: tuple[int, ...]) -> Stored:
        tensor = self.take(name, (*FLOATS, *FP8_VALUES), shape)
        return Widened.of(tensor) if tensor.dtype in FP8_VALUES else tensor

    def scale(self, name: str) -> np.float32:
        tensor = self.take(name, FLOATS)
        if any(size != 1 for size in tensor.shape):
            cause = f"Expected one scale, found shape {list(tensor.shape)}."
            raise fault(tensor.file, tensor.name, cause, SUPPORTED)
        value = tensor.floats().ravel()[0]
        if not usable_scale(value):
            cause = f"A scale must be positive and finite, found {value!s}."
            raise fault(tensor.file, tensor.name, cause, RECALIBRATE)
        return value

    def has_scale(self, name: str) -> bool:
        return name.endswith(".weight") and name in self.tensors and f"{name}_scale" in self.tensors

    def is_packed(self, module: str) -> bool:
        weight = self.tensors.get(f"{module}.weight")
        return weight.dtype not in FLOATS if weight else f"{module}.weight_scale" in self.tensors
