"""Matches a source's tensors to the model's, whatever their names, and checks shapes and scales."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from surgery.checkpoint.descriptors import Segment
from surgery.checkpoint.files.documents import brief, parse_json
from surgery.checkpoint.files.tensors import FLOATS, Stored
from surgery.checkpoint.files.values import usable_scale, usable_scales
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.architecture import RowMap
from surgery.checkpoint.source.declared import SUPPORTED
from surgery.checkpoint.source.layout import Matrix

NVFP4_RANGE = np.float32(6 * 448)
RECALIBRATE = "Calibrate and export the model again."
MATCH_CONFIG = "The file is complete, but of another model or format. Use the config that came with it."
_FORMAT_NAMES = {"nvfp4": "nvfp4", "fp8": "fp8", "float8_e4m3fn": "fp8"}
_REWRITING_LEAVES = ("pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b")  # the codes are not the weight
_LEAVES = ("weight", "weight_scale", "weight_scale_2", "input_scale", "comfy_quant", *_REWRITING_LEAVES)
_RECIPROCAL_LEAVES = ("weight_global_scale", "input_global_scale", "input_absmax", "alpha")


@dataclass(frozen=True)
class Rows:
    """Some rows of a stored tensor, in the model's order."""

    tensor: Stored
    rows: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(len, self.rows)), *self.tensor.shape[1:])

    def of(self, segment: Segment) -> "Rows":
        """Those of a linear's rows that `segment` takes."""
        parts, start, stop = [], segment.start, segment.start + segment.rows
        for part in self.rows:
            parts.append(part[max(start, 0) : max(stop, 0)])
            start, stop = start - len(part), stop - len(part)
        return Rows(self.tensor, tuple(filter(None, parts)))


def whole(tensor: Stored) -> Rows:
    return Rows(tensor, (range(tensor.shape[0] if tensor.shape else 1),))


@dataclass(frozen=True)
class Packed:
    """One quantized linear of the source. Every scale multiplies, whatever the file's convention."""

    format: Literal["nvfp4", "fp8"]
    codes: Rows
    matrix: Matrix | None  # NVFP4 only
    weight_scale: np.ndarray  # [1], or [N] if each row has its own
    input_scale: np.float32 | None
    smoothing: np.ndarray | None
    low_rank: tuple[Rows, Rows] | None  # down, up
    full_precision: bool  # the file itself asks for unquantized input

    def weight_scales(self, segment: Segment) -> np.ndarray:
        """One for each of the segment's rows."""
        return np.broadcast_to(self.weight_scale, self.codes.shape[:1])[segment.start :][: segment.rows]


class Reader:
    """Hands out each stored tensor after checking it, and remembers which were never asked for."""

    def __init__(self, tensors: dict[str, Stored], file: Path, findings: Findings) -> None:
        self.tensors, self.file, self.findings = tensors, file, findings
        self.unused = dict(tensors)

    def take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Stored:
        self.unused.pop(name, None)
        if (tensor := self.tensors.get(name)) is None:
            sibling = self.tensors.get(name.rpartition(".")[0] + ".weight")
            raise fault(sibling.file if sibling else self.file, name, "The tensor is missing.", MATCH_CONFIG)
        if tensor.dtype not in dtypes:
            raise fault(
                tensor.file, name, f"Expected {' or '.join(dtypes)}, found {tensor.dtype}.", SUPPORTED
            )
        if shape not in (None, tensor.shape):
            cause = f"Expected shape {list(shape or ())}, found {list(tensor.shape)}."
            raise fault(tensor.file, name, cause, MATCH_CONFIG)
        return tensor

    def dense(self, name: str, home: RowMap, tail: tuple[int, ...]) -> Rows:
        return Rows(self.take(name, FLOATS, (home.total, *tail)), home.rows)

    def plain(self, name: str, shape: tuple[int, ...], dtype: str | None) -> Rows:
        """A tensor that belongs to no packable linear. It is floating unless `dtype` says otherwise."""
        return whole(self.take(name, (dtype,) if dtype else FLOATS, shape))

    def has_scale(self, name: str) -> bool:
        return name.endswith(".weight") and name in self.tensors and f"{name}_scale" in self.tensors

    def as_matrix(
        self, module: str, shape: tuple[int, ...], tied: bool, mark: Any, reciprocal: bool
    ) -> Packed | None:
        """The quantized weight of a module that is no plain linear, with a row for each first index."""
        codes, columns = self.tensors[f"{module}.weight"], math.prod(shape[1:])
        extras = [leaf for leaf in _REWRITING_LEAVES if f"{module}.{leaf}" in self.tensors]
        if tied or extras or len(shape) < 2 or 0 in shape:
            self._claim(module, _LEAVES + _RECIPROCAL_LEAVES)
            fact = "is shared" if tied else f"has a {extras[0]}" if extras else "is no matrix"
            cause = f"It is quantized and {fact}, so it can be neither packed nor decoded."
            raise fault(codes.file, codes.name, cause, "Export the model with this module unquantized.")
        if codes.dtype == "F8_E4M3" and codes.shape == shape:
            self.tensors = self.tensors | {codes.name: replace(codes, shape=(shape[0], columns))}
        return self.packed(RowMap(module, shape[0], (range(shape[0]),)), columns, mark, reciprocal)

    def _claim(self, module: str, leaves: tuple[str, ...]) -> None:
        for leaf in leaves:
            self.unused.pop(f"{module}.{leaf}", None)

    def scale(self, name: str) -> np.float32:
        tensor = self.take(name, FLOATS)
        if any(size != 1 for size in tensor.shape):
            raise fault(
                tensor.file, name, f"Expected one scale, found shape {list(tensor.shape)}.", SUPPORTED
            )
        value = tensor.floats().ravel()[0]
        if not usable_scale(value):
            raise fault(
                tensor.file, name, f"A scale must be positive and finite, found {value!s}.", RECALIBRATE
            )
        return value

    def is_packed(self, module: str) -> bool:
        weight = self.tensors.get(f"{module}.weight")
        return weight.dtype not in FLOATS if weight else f"{module}.weight_scale" in self.tensors

    def packed(self, home: RowMap, columns: int, mark: Any, reciprocal: bool) -> Packed | None:
        """The linear at `home`, or None once its faults are recorded. `mark` is its header entry."""
        module, findings = home.name, self.findings
        self._claim(module, _LEAVES + _RECIPROCAL_LEAVES * reciprocal)
        before = findings.fault_count
        with findings.collect():
            codes = self.take(f"{module}.weight", ("U8", "F8_E4M3"))
            nvfp4 = codes.dtype == "U8"
            full_precision = self._read_mark(codes, mark)
        if findings.fault_count > before:
            return None
        matrix = input_scale = None
        with findings.collect():
            if nvfp4:
                matrix = self._matrix(module, codes, home.total, columns)
            else:
                self.take(codes.name, ("F8_E4M3",), (home.total, columns))
                if extra := self.tensors.get(f"{module}.weight_scale_2"):
                    raise fault(extra.file, extra.name, "An FP8 layer has no second scale.", SUPPORTED)
        if reciprocal and nvfp4:
            with findings.collect():
                tensor_scale, input_scale = self._reciprocal_scales(module)
                weight_scale = np.array([tensor_scale])
        else:
            with findings.collect():
                weight_scale = self._weight_scale(home, nvfp4)
            with findings.collect():
                if f"{module}.input_scale" in self.tensors:
                    input_scale = self.scale(f"{module}.input_scale")
        with findings.collect():
            smoothing = self._smoothing(module, columns)
        with findings.collect():
            low_rank = self._low_rank(home, columns)
        if findings.fault_count > before:
            return None
        with np.errstate(all="ignore"):
            alpha = weight_scale * (np.float32(1) if input_scale is None else input_scale)
        if not usable_scale(alpha):
            first = alpha[np.argmin(usable_scales(alpha))]
            cause = f"Its input scale times its weight scale is {first!s} in FP32."
            findings.add("fault", codes.file, codes.name, cause, RECALIBRATE)
            return None
        rows = Rows(codes, home.rows)
        kind: Literal["nvfp4", "fp8"] = "nvfp4" if nvfp4 else "fp8"
        return Packed(kind, rows, matrix, weight_scale, input_scale, smoothing, low_rank, full_precision)

    def _weight_scale(self, home: RowMap, nvfp4: bool) -> np.ndarray:
        name = f"{home.name}.weight_scale_2" if nvfp4 else f"{home.name}.weight_scale"
        tensor = self.take(name, FLOATS)
        if nvfp4 or tensor.shape not in ((home.total,), (home.total, 1)):
            return np.array([self.scale(name)])
        scales = tensor.floats().ravel()
        if not usable_scale(scales):
            row = np.argmin(usable_scales(scales))
            cause = f"A scale must be positive and finite, found {scales[row]!s} in row {row}."
            raise fault(tensor.file, name, cause, RECALIBRATE)
        return np.concatenate([scales[rows.start : rows.stop] for rows in home.rows])

    def _read_mark(self, codes: Stored, mark: Any) -> bool:
        """Checks ComfyUI's description of a layer, and says whether it asks for unquantized input."""
        name = codes.name.removesuffix("weight") + "comfy_quant"
        if name in self.tensors:
            tensor = self.take(name, ("U8",))
            mark = parse_json(tensor.read(0, 4096).tobytes(), tensor.file, f"The tensor {name}")
        if mark is None:
            return False
        mark = mark if isinstance(mark, dict) else {"format": mark}
        if _FORMAT_NAMES.get(str(mark.get("format"))) != ("nvfp4" if codes.dtype == "U8" else "fp8"):
            cause = f"It is marked as {brief(mark.get('format'))} and stored as {codes.dtype}."
            raise fault(
                codes.file, codes.name, cause, "Use a file with only NVFP4, FP8 and unquantized layers."
            )
        return bool(mark.get("full_precision_matrix_mult"))

    def _matrix(self, module: str, codes: Stored, rows: int, columns: int) -> Matrix:
        # A row holds whole blocks, and writers may pad rows and bytes to multiples of 16.
        row_bytes = tiles.round_up(columns, tiles.BLOCK) // 2
        heights, widths = ((size, tiles.round_up(size, 16)) for size in (rows, row_bytes))
        if codes.shape not in [(height, width) for height in heights for width in widths]:
            self.take(codes.name, ("U8",), (rows, row_bytes))
        scales = self.take(f"{module}.weight_scale", ("F8_E4M3", "U8"))
        second = self.tensors.get(f"{module}.weight_scale_2", codes)
        matrix = Matrix(codes, scales, rows, columns, split=len({codes.file, scales.file, second.file}) > 1)
        if not matrix.possible_orders():
            cause = f"Expected {[rows, matrix.blocks]} or its padded form, found {list(scales.shape)}."
            raise fault(scales.file, scales.name, cause, MATCH_CONFIG)
        return matrix

    def _reciprocal_scales(self, module: str) -> tuple[np.float32, np.float32 | None]:
        """LightX2V stores 2688 / amax, and alpha = 1 / (input_global_scale x weight_global_scale)."""
        for leaf in ("weight_scale_2", "input_scale"):
            if extra := self.tensors.get(f"{module}.{leaf}"):
                raise fault(extra.file, extra.name, "It is ModelOpt's, among LightX2V's scales.", SUPPORTED)
        with np.errstate(all="ignore"):
            if f"{module}.input_global_scale" in self.tensors or f"{module}.alpha" in self.tensors:
                inverse = self.scale(f"{module}.input_global_scale")
                return self.scale(f"{module}.alpha") * inverse, 1 / inverse
            weight_scale = 1 / self.scale(f"{module}.weight_global_scale")
            if f"{module}.input_absmax" not in self.tensors:
                return weight_scale, None
            return weight_scale, self.scale(f"{module}.input_absmax") / NVFP4_RANGE

    def _smoothing(self, module: str, columns: int) -> np.ndarray | None:
        if (name := f"{module}.pre_quant_scale") not in self.tensors:
            return None
        tensor = self.take(name, FLOATS, (columns,))
        if not usable_scale(values := tensor.floats()):
            raise fault(tensor.file, name, "Every smoothing factor must be positive and finite.", RECALIBRATE)
        return values

    def _low_rank(self, home: RowMap, columns: int) -> tuple[Rows, Rows] | None:
        down, up = f"{home.name}.svdquant_lora_a", f"{home.name}.svdquant_lora_b"
        if down not in self.tensors and up not in self.tensors:
            return None
        rank = max((*self.take(down, FLOATS).shape[:1], 1))
        return whole(self.take(down, FLOATS, (rank, columns))), self.dense(up, home, (rank,))
