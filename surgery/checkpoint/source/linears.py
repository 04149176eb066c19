"""The tensors of a source's linears, as rows of what the file stores."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from surgery.checkpoint.descriptors import Segment
from surgery.checkpoint.files.recoding import Narrowed
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.source.layout import Matrix

NVFP4_RANGE = np.float32(6 * 448)
RECALIBRATE = "Calibrate and export the model again."
MATCH_CONFIG = "The file is complete, but of another model or format. Use the config that came with it."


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

    def pick(self, values: np.ndarray) -> np.ndarray:
        """Of a value for each row of the stored tensor, those of these rows."""
        return np.concatenate([values[part.start : part.stop] for part in self.rows])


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
    dynamic_input: bool = False  # it is not meant to have a static input scale
    cast: bool = False  # FP8 values without any scale

    def weight_scales(self, segment: Segment) -> np.ndarray:
        """One for each of the segment's rows."""
        scales = np.broadcast_to(self.weight_scale, self.codes.shape[:1])
        if isinstance(self.codes.tensor, Narrowed):
            scales = scales * self.codes.pick(self.codes.tensor.row_factors)
        return scales[segment.start :][: segment.rows]
