"""AdaLN's rows and the residual stream as the kernels read them (kernels/modulation.cuh)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery.cuda.parameters import INTEGER, POINTER, Rows, structure
from surgery.ops.checks import aligned, require
from surgery.ops.records import Modulation, Residual

Row = structure("ModulationRow", values=Rows, table=POINTER)
_IndexedRow = structure("ModulationRow", values=Rows, table=POINTER, index=Rows, choices=INTEGER)


class Form(NamedTuple):
    """What a kernel has to know about its rows when it is compiled."""

    dtype: torch.dtype | None = None  # None: there are no rows
    indexed: bool = False

    @property
    def fields(self) -> Any:
        return _IndexedRow if self.indexed else Row

    def macros(self) -> dict[str, Any]:
        return {"FLOAT_MODULATION": self.dtype == torch.float32, "INDEXED": self.indexed}


NONE = Form()


def form_of(rows: Modulation | None) -> Form:
    return NONE if rows is None else Form(rows.values.dtype, rows.picks is not None)


def readable(
    like: Tensor, rows: Modulation, last: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Modulation:
    """`rows`, checked against an activation of `shape` and copied if need be. `last` is the last row used."""
    batch, tokens, width = shape
    values, table, picks = rows
    if values.dtype != dtype and values.dtype != torch.float32:
        values = values.float()
    given = values.shape
    leading = (1 if given[0] == 1 else batch, 1 if given[1] == 1 else tokens)[: max(len(given) - 2, 1)]
    count = max(given[-2], last + 1)
    if picks is not None:
        leading, picks = (leading[0], given[1]), picks if picks.dtype == torch.int32 else picks.long()
        require(like, "The modulation's index", picks, (1 if len(picks) == 1 else batch, tokens), picks.dtype)
    require(like, "The modulation", values, (*leading, count, width), values.dtype)
    if table is not None:
        require(like, "The modulation table", table, (count, width), torch.int32)
        table = aligned(table)
    return Modulation(aligned(values), table, picks)


def readable_residual(
    like: Tensor, residual: Residual, shape: tuple[int, ...], dtype: torch.dtype
) -> Residual:
    stream, rows, gate, squash = residual
    require(like, "The residual", stream, shape, dtype)
    return Residual(aligned(stream), rows and readable(like, rows, gate, shape, dtype), gate, squash)


def row(rows: Modulation | None, number: int) -> Any:
    """The fields of one row of `readable` rows. A stride is zero where the row is shared."""
    if rows is None:
        return Row()
    values, table, picks = rows
    shape, strides = values.shape, values.stride()
    start = values.data_ptr() + number * strides[-2] * values.itemsize
    token_stride = strides[1] if len(shape) == 4 and shape[1] > 1 else 0
    table_at = 0 if table is None else table.data_ptr() + 4 * number * table.stride(0)
    own = Rows(start, strides[0] if shape[0] > 1 else 0, token_stride)
    if picks is None:
        return Row(own, table_at)
    words = picks.itemsize // 4
    index = Rows(picks.data_ptr(), words * picks.stride(0) * (len(picks) > 1), words * picks.stride(1))
    return _IndexedRow(own, table_at, index, shape[1])
