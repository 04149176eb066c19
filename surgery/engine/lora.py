"""A linear with LoRA terms, which go into its GEMM or are added to its product in place.

Computed apart, each term would be written out in full, scaled and added: three more passes over the output.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.cuda.recording import call_on_replay
from surgery.engine.linear import Linear, Packed, finish
from surgery.ops.records import DENSE, PLAIN, Epilogue, LowRank, Operand, Store


class Term(NamedTuple):
    """`scaling x (x @ down.T @ up.T + bias)`."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scaling: float | Tensor


class Adapted(Linear):
    """`terms()` has a list for each equal part of the output. Every call asks, so adapters may move."""

    def __init__(self, base: Linear, terms: Callable[[], list[list[Term]]]) -> None:
        self.base, self.terms, self.widths, self.shared = base, terms, base.widths, base.shared
        # A GEMM has room for one low-rank term.
        self.packed = base if type(base) is Packed and not base.weights.rank else None
        self.activation_in_gemm = self.packed is not None and base.activation_in_gemm

    def __call__(self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE) -> Operand:
        parts = self.terms()
        if self.packed is not None and (low_rank := _as_one_term(x.values, parts)) is not None:
            return self.packed(x, epilogue, to, low_rank)
        y = self.base(x).values.contiguous()
        _add_terms(y, x.values, parts)
        return finish(y, epilogue, to)

    def modulate(self, x: Tensor, table: Tensor | None, silu: bool) -> Tensor:
        rows = self.base.modulate(x, table, silu)
        _add_terms(rows, F.silu(x) if silu else x, self.terms())
        return rows

    def describe(self) -> str:
        return f"{self.base.describe()} + LoRA"


def as_one_part(parts: list[list[Term]], widths: tuple[int, ...], interleave: int) -> list[list[Term]]:
    """For segments that are unequal or take turns: each term spans them all, with zeros outside its own."""

    def spread(x: Tensor, index: int) -> Tensor:
        if not interleave:
            return F.pad(x, (0, 0, sum(widths[:index]), sum(widths[index + 1 :])))
        after = len(widths) - 1 - index
        return F.pad(
            x.reshape(-1, interleave, x.shape[1]), (0, 0, index * interleave, after * interleave)
        ).flatten(0, 1)

    return [
        [
            Term(
                down, spread(up, index), None if bias is None else spread(bias[:, None], index)[:, 0], scaling
            )
            for index, part in enumerate(parts)
            for down, up, bias, scaling in part
        ]
    ]


def _as_one_term(x: Tensor, parts: list[list[Term]]) -> LowRank | None:
    """None unless all parts have the same rank, and no bias."""
    found = [term for part in parts for term in part]
    ranks = [sum([term.up.shape[1] for term in part]) for part in parts]
    if min(ranks) != max(ranks) or any([term.bias is not None for term in found]):
        return None
    first = found[0].scaling
    if all([not isinstance(term.scaling, Tensor) for term in found]) and all(
        [t.scaling == first for t in found]
    ):
        low = call_on_replay(_projected, x, first, *[term.down for term in found])
    else:
        low = F.linear(x, _joined([term.down * term.scaling for term in found], 0))
    up = _joined([_joined([term.up for term in part], 1) for part in parts], 0)
    return LowRank(low.contiguous(), up.contiguous())


def _projected(x: Tensor, scaling: float, *downs: Tensor) -> Tensor:
    """One step of a replay. Operator by operator, the views around the product would cost as much again."""
    low = F.linear(x, _joined(list(downs), 0))
    return low if scaling == 1 else low.mul_(scaling)


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _add_terms(y: Tensor, x: Tensor, parts: list[list[Term]]) -> None:
    """Adds to a contiguous `y` `[..., N]`. All terms share one pass over `x` `[..., K]`."""
    low = F.linear(x.reshape(-1, x.shape[-1]), _joined([term.down for part in parts for term in part], 0))
    out, start = y.view(-1, y.shape[-1]), 0
    for index, part in enumerate(parts):
        for _, up, bias, scaling in part:
            width, rank = up.shape
            own, target = low.narrow(1, start, rank), out.narrow(1, index * width, width)
            start += rank
            if isinstance(scaling, Tensor):
                own, bias, scaling = own * scaling, None if bias is None else bias * scaling, 1.0
            if target.dtype == own.dtype:
                target.addmm_(own, up.t(), alpha=scaling)
            else:  # AdaLN's rows are FP32
                target.add_(F.linear(own, up), alpha=scaling)
            if bias is not None:
                target.add_(bias, alpha=scaling)
