"""Modulation tables, which hold FP32 bits and have the `1 +` of their scale rows folded in."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surgery import formats
from surgery.engine.decoded import decoded
from surgery.torch_private import parameters


def folded(source: Tensor, rows: int, scale_rows: Sequence[int]) -> Tensor:
    table = source.to(torch.float32, copy=True).reshape(rows, -1)
    for row in scale_rows:
        table[row] += 1
    return formats.to_bits(table)


class ScaleShiftTable(nn.Module):
    """For a block whose `scale_shift_table` has become `modulation_bits`. Stock code still finds it."""

    modulation_bits: Tensor
    scale_rows: tuple[int, ...]
    leading: tuple[int, ...] = ()  # the stock tensor's dimensions before its rows

    def drop_folded(self) -> tuple[int, ...]:
        return parameters(self).pop("scale_shift_table").shape[-2:]

    @property
    def scale_shift_table(self) -> Tensor:
        bits = self.modulation_bits
        return decoded(self._unfolded, (*self.leading, *bits.shape), self.table_dtype(), bits.device)

    def table_dtype(self) -> torch.dtype:
        """Stock code takes the dtype of its activations from that of the table, unless it casts them."""
        return torch.float32

    def _unfolded(self) -> Tensor:
        table = formats.from_bits(self.modulation_bits).clone()
        for row in self.scale_rows:
            table[row] -= 1
        return table.view(*self.leading, *table.shape)
