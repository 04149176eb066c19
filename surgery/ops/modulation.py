"""AdaLN's rows and the residual stream as the kernels read them (kernels/modulation.cuh)."""

from typing import Any

import torch
from torch import Tensor

from surgery.cuda.parameters import POINTER, Rows, structure
from surgery.ops.checks import aligned, require
from surgery.ops.records import Modulation, Residual

Row = structure("ModulationRow", values=Rows, table=POINTER)


def readable(
    like: Tensor, rows: Modulation, last: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Modulation:
    """`rows`, checked against an activation of `shape` and copied if need be. `last` is the last row used."""
    batch, tokens, width = shape
    values, table = rows
    if values.dtype != dtype and values.dtype != torch.float32:
        values = values.float()
    given = values.shape
    leading = (1 if given[0] == 1 else batch, 1 if given[1] == 1 else tokens)[: max(len(given) - 2, 1)]
    count = max(given[-2], last + 1)
    require(like, "The modulation", values, (*leading, count, width), values.dtype)
    if table is not None:
        require(like, "The modulation table", table, (count, width), torch.int32)
        table = aligned(table)
    return Modulation(aligned(values), table)


def readable_residual(
    like: Tensor, residual: Residual, shape: tuple[int, ...], dtype: torch.dtype
) -> Residual:
    stream, rows, gate = residual
    require(like, "The residual", stream, shape, dtype)
    return Residual(aligned(stream), None if rows is None else readable(like, rows, gate, shape, dtype), gate)


def row(rows: Modulation | None, index: int) -> Any:
    """The fields of one row of `readable` rows. A stride is zero where the row is shared."""
    if rows is None:
        return Row()
    values, table = rows
    shape, strides = values.shape, values.stride()
    start = values.data_ptr() + index * strides[-2] * values.itemsize
    token_stride = strides[1] if len(shape) == 4 and shape[1] > 1 else 0
    table_at = 0 if table is None else table.data_ptr() + 4 * index * table.stride(0)
    return Row(Rows(start, strides[0] if shape[0] > 1 else 0, token_stride), table_at)


def dtype_of(rows: Modulation | None) -> torch.dtype | None:
    return None if rows is None else rows.values.dtype
