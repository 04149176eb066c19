"""Reads one quantized layer's codes and scales, in whichever convention the file has them."""

import math
from dataclasses import replace

import numpy as np

from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.recoding import FP8_VALUES, ROW_FACTORS, Narrowed
from surgery.checkpoint.files.tensors import FLOATS, Stored
from surgery.checkpoint.files.values import usable_scale, usable_scales
from surgery.checkpoint.findings import fault
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.architecture import RowMap
from surgery.checkpoint.model.names import role_of
from surgery.checkpoint.source.declared import SUPPORTED
from surgery.checkpoint.source.dialect import Dialect
from surgery.checkpoint.source.kinds import USE_ANOTHER
from surgery.checkpoint.source.layout import Matrix
from surgery.checkpoint.source.linears import MATCH_CONFIG, NVFP4_RANGE, RECALIBRATE, Packed, Rows, whole
from surgery.checkpoint.source.marks import CODE_DTYPES, Mark
from surgery.checkpoint.source.reader import Reader
from surgery.checkpoint.source.spelling import FP8_SCALED, TORCHAO, leaf_of, module_of

_REWRITING_LEAVES = ("pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b")  # the codes are not the weight
_LEAVES = ("weight", "weight_scale", "weight_scale_2", "input_scale", "comfy_quant", *_REWRITING_LEAVES)
_RECIPROCAL_LEAVES = ("weight_global_scale", "input_global_scale", "input_absmax", "alpha")
_SCALE_LEAVES = ("weight_scale", "input_scale")


class LayerReader:
    def __init__(self, reader: Reader, dialect: Dialect, reciprocal: bool) -> None:
        """`reciprocal`: NVFP4's tensor scales divide."""
        self._reader, self._dialect, self._reciprocal = reader, dialect, reciprocal
        self._scaled_roles = {
            role_of(module_of(name)) for name in reader.tensors if leaf_of(name) in _SCALE_LEAVES
        }
        self._narrowed: dict[Stored, Narrowed] = {}  # linears that are stacked in one tensor share its view

    def as_matrix(self, module: str, shape: tuple[int, ...], tied: bool) -> Packed | None:
        """The quantized weight of a module that is no plain linear, with a row for each first index."""
        tensors, name, columns = self._reader.tensors, f"{module}.weight", math.prod(shape[1:])
        codes, extras = tensors[name], [leaf for leaf in _REWRITING_LEAVES if f"{module}.{leaf}" in tensors]
        if tied or extras or len(shape) < 2 or 0 in shape:
            self._reader.claim(module, _LEAVES + _RECIPROCAL_LEAVES)
            fact = "is shared" if tied else f"has a {extras[0]}" if extras else "is no matrix"
            cause = f"It is quantized and {fact}, so it can be neither packed nor decoded."
            raise fault(codes.file, codes.name, cause, "Export the model with this module unquantized.")
        if codes.dtype in FP8_VALUES and codes.shape == shape:
            tensors[name] = replace(codes, shape=(shape[0], columns))
        return self.packed(RowMap(module, shape[0], (range(shape[0]),)), columns)

    def packed(self, home: RowMap, columns: int) -> Packed | None:
        """The linear at `home`, or None once its faults are recorded."""
        module, tensors, findings = home.name, self._reader.tensors, self._reader.findings
        self._reader.claim(module, _LEAVES + _RECIPROCAL_LEAVES * self._reciprocal)
        before = findings.fault_count
        with findings.collect():
            codes, mark = self._marked_codes(module)
        if findings.fault_count > before:
            return None
        nvfp4 = codes.dtype == "U8"
        cast = not nvfp4 and self._is_cast(module, mark)
        with findings.collect():
            matrix = self._matrix(module, codes, mark, home.total, columns) if nvfp4 else None
            rows = Rows(codes if nvfp4 else self._e4m3(module, home.total, columns), home.rows)
        with findings.collect():
            unscaled = cast or (nvfp4 and mark.one_level and f"{module}.weight_scale_2" not in tensors)
            weight_scale = np.ones(1, np.float32) if unscaled else self._weight_scale(home, codes)
        with findings.collect():
            input_scale = self._input_scale(module, nvfp4)
        with findings.collect():
            smoothing = self._smoothing(module, columns)
        with findings.collect():
            low_rank = self._low_rank(home, columns)
        if findings.fault_count > before:
            return None
        placeholder = self._reader.spelling is FP8_SCALED and input_scale == 1  # which ComfyUI drops too
        # Beside E5M2 weights, nothing says whether an input scale is for the range of E5M2 or of E4M3.
        dynamic = bool(cast or placeholder or mark.dynamic_input or codes.dtype == "F8_E5M2")
        if isinstance(rows.tensor, Narrowed):
            weight_scale = np.broadcast_to(weight_scale, rows.shape[:1])
        linear = Packed(
            format="nvfp4" if nvfp4 else "fp8",
            codes=rows,
            matrix=matrix,
            weight_scale=weight_scale,
            input_scale=None if dynamic else input_scale,
            smoothing=smoothing,
            low_rank=low_rank,
            full_precision=mark.unquantized_input,
            dynamic_input=dynamic,
            cast=cast,
        )
        if cause := _against_products(linear):
            findings.add("fault", codes.file, codes.name, cause, RECALIBRATE)
            return None
        return linear

    def _marked_codes(self, module: str) -> tuple[Stored, Mark]:
        codes = self._reader.take(f"{module}.weight", ("U8", *FP8_VALUES))
        mark = self._dialect.marks.of(module)
        if mark.format is not None and codes.dtype not in CODE_DTYPES.get(mark.format, ()):
            cause = f"It is marked as {brief(mark.format)} and stored as {codes.dtype}."
            raise fault(codes.file, codes.name, cause, USE_ANOTHER)
        return codes, mark

    def _is_cast(self, module: str, mark: Mark) -> bool:
        """A scale is lost, and not left out, if the layer is listed or its like in any block has one."""
        expected = self._dialect.always_scaled or mark.format or role_of(module) in self._scaled_roles
        return not expected

    def _e4m3(self, module: str, rows: int, columns: int) -> Stored:
        codes = self._reader.take(f"{module}.weight", tuple(FP8_VALUES), (rows, columns))
        if extra := self._reader.tensors.get(f"{module}.weight_scale_2"):
            raise fault(extra.file, extra.name, "An FP8 layer has no second scale.", SUPPORTED)
        return self._narrowed.setdefault(codes, Narrowed.of(codes)) if codes.dtype == "F8_E5M2" else codes

    def _matrix(self, module: str, codes: Stored, mark: Mark, rows: int, columns: int) -> Matrix:
        # A row holds whole blocks, and writers may pad rows and bytes to multiples of 16.
        row_bytes = tiles.round_up(columns, tiles.BLOCK) // 2
        heights, widths = ((size, tiles.round_up(size, 16)) for size in (rows, row_bytes))
        if codes.shape not in [(height, width) for height in heights for width in widths]:
            self._reader.take(f"{module}.weight", ("U8",), (rows, row_bytes))
        scales = self._reader.take(f"{module}.weight_scale", ("F8_E4M3", "U8"))
        second = self._reader.tensors.get(f"{module}.weight_scale_2", codes)
        matrix = Matrix(codes, scales, rows, columns, split=len({codes.file, scales.file, second.file}) > 1)
        if self._reader.spelling is TORCHAO:
            matrix = _torchao_matrix(matrix, mark)
        if not matrix.possible_orders():
            cause = f"Expected {[rows, matrix.blocks]} or its padded form, found {list(scales.shape)}."
            raise fault(scales.file, scales.name, cause, MATCH_CONFIG)
        return matrix

    def _weight_scale(self, home: RowMap, codes: Stored) -> np.ndarray:
        if codes.dtype == "U8":
            return np.array([self._tensor_scale(home.name)])
        tensor = self._reader.take(name := f"{home.name}.weight_scale", FLOATS)
        if tensor.shape not in ((home.total,), (home.total, 1)):
            return np.array([self._reader.scale(name)])
        scales = tensor.floats().ravel()
        if not usable_scale(scales):
            row = np.argmin(usable_scales(scales))
            cause = f"A scale must be positive and finite, found {scales[row]!s} in row {row}."
            raise fault(tensor.file, tensor.name, cause, RECALIBRATE)
        return Rows(codes, home.rows).pick(scales)

    def _tensor_scale(self, module: str) -> np.float32:
        """A global scale is 2688 / amax. LightX2V may store alpha instead, 1 over the product of the two."""
        scale, tensors = self._reader.scale, self._reader.tensors
        if not self._reciprocal:
            return scale(f"{module}.weight_scale_2")
        for leaf in ("weight_scale_2", "input_scale"):
            if extra := tensors.get(f"{module}.{leaf}"):
                raise fault(extra.file, extra.name, "It is ModelOpt's, among scales that divide.", SUPPORTED)
        with np.errstate(all="ignore"):
            if f"{module}.alpha" in tensors:
                return scale(f"{module}.alpha") * scale(f"{module}.input_global_scale")
            return 1 / scale(f"{module}.weight_global_scale")

    def _input_scale(self, module: str, nvfp4: bool) -> np.float32 | None:
        scale, tensors = self._reader.scale, self._reader.tensors
        if not (nvfp4 and self._reciprocal):
            return scale(name) if (name := f"{module}.input_scale") in tensors else None
        with np.errstate(all="ignore"):
            if (name := f"{module}.input_global_scale") in tensors:
                return 1 / scale(name)
            return scale(name) / NVFP4_RANGE if (name := f"{module}.input_absmax") in tensors else None

    def _smoothing(self, module: str, columns: int) -> np.ndarray | None:
        if (name := f"{module}.pre_quant_scale") not in self._reader.tensors:
            return None
        tensor = self._reader.take(name, FLOATS, (columns,))
        if not usable_scale(values := tensor.floats()):
            raise fault(tensor.file, name, "Every smoothing factor must be positive and finite.", RECALIBRATE)
        return values

    def _low_rank(self, home: RowMap, columns: int) -> tuple[Rows, Rows] | None:
        reader, down, up = self._reader, f"{home.name}.svdquant_lora_a", f"{home.name}.svdquant_lora_b"
        if down not in reader.tensors and up not in reader.tensors:
            return None
        rank = max((*reader.take(down, FLOATS).shape[:1], 1))
        return whole(reader.take(down, FLOATS, (rank, columns))), reader.dense(up, home, (rank,))


def _torchao_matrix(matrix: Matrix, mark: Mark) -> Matrix:
    """torchao gives swizzled scales a shape of their own, in which a tile is 32 x 16. Other tools may not."""
    rows = tiles.round_up(matrix.rows, tiles.TILE_ROWS)
    blocks = tiles.round_up(matrix.blocks, tiles.TILE_BLOCKS)
    if matrix.scales.shape != (rows // 4, blocks * 4):
        return replace(matrix, order="swizzled" if mark.swizzled else None)
    return replace(matrix, scales=replace(matrix.scales, shape=(rows, blocks)), order="swizzled")


def _against_products(linear: Packed) -> str:
    """Scales that are usable on their own may not be once they are multiplied."""
    if isinstance(linear.codes.tensor, Narrowed):
        what, factors = "a row's factor", np.array([ROW_FACTORS.min(), ROW_FACTORS.max()])
    else:
        what, factors = "its input scale", np.array([linear.input_scale or 1], np.float32)
    with np.errstate(all="ignore"):
        products = np.outer(factors, linear.weight_scale).ravel()
    if usable_scale(products):
        return ""
    return f"Its weight scale times {what} is {products[np.argmin(usable_scales(products))]!s} in FP32."
