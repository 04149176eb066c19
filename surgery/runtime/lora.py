"""Hands PEFT's LoRA terms to the GEMM, or adds them to its product in place.

PEFT's own `forward` writes each term out in full, scales it and adds it: three more passes over
the output. Nothing is cached here, so adapters can be swapped, rescaled and moved at any time.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery.ops.operand import LowRank
from surgery.runtime.hooks import is_bare, is_watched


class Term(NamedTuple):
    """`scaling x (x @ down.T @ up.T + bias)`, for the output's columns from `column` on."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scaling: float | Tensor  # a tensor once hot swapping is enabled
    column: int


def terms(wrapper: Any, dtype: torch.dtype, column: int = 0) -> list[Term] | None:
    """The active terms of a plain LoRA wrapper; None for any module that must run its own `forward`."""
    kind = type(wrapper)
    if kind.__name__ != "Linear" or kind.__module__ != "peft.tuners.lora.layer":
        return None
    if wrapper.merged or is_watched(wrapper):
        return None
    found: list[Term] = []
    if wrapper.disable_adapters:
        return found
    children = wrapper._modules
    downs, ups, dropouts = (children[name]._modules for name in ("lora_A", "lora_B", "lora_dropout"))
    for adapter in wrapper.active_adapters:
        if adapter not in downs:
            continue
        down, up, dropout = downs[adapter], ups[adapter], dropouts[adapter]
        if adapter in wrapper.lora_variant or type(down) is not nn.Linear or type(up) is not nn.Linear:
            return None
        # Leaf offloading brings an adapter's weights to the GPU only when its module is called.
        if not (is_bare(down) and is_bare(up)):
            return None
        first: Any = down._parameters
        second: Any = up._parameters
        term = Term(first["weight"], second["weight"], second["bias"], wrapper.scaling[adapter], column)
        if term.down.dtype != dtype or (dropout.training and not isinstance(dropout, nn.Identity)):
            return None
        found.append(term)
    return found


def factors(x: Tensor, parts: list[Any]) -> LowRank | None:
    """The terms of each equal part of the output as one `LowRank`, if they have equal ranks and no bias."""
    found = [term for part in parts if part for term in part]
    ranks = [sum([term.up.shape[1] for term in part or ()]) for part in parts]
    if not found or min(ranks) != max(ranks) or any([term.bias is not None for term in found]):
        return None
    first = found[0].scaling
    if all([isinstance(term.scaling, float | int) for term in found]) and all(
        [t.scaling == first for t in found]
    ):
        low = F.linear(x, _joined([term.down for term in found], 0))
        low = low if first == 1 else low.mul_(first)
    else:
        low = F.linear(x, _joined([term.down * term.scaling for term in found], 0))
    up = _joined([_joined([term.up for term in part], 1) for part in parts], 0)
    return LowRank(low.contiguous(), up.contiguous())


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def add_terms(y: Tensor, x: Tensor, found: list[Term]) -> None:
    """Adds to a contiguous `y` `[..., N]`. All terms share one pass over `x` `[..., K]`."""
    if not found:
        return
    low = F.linear(x.reshape(-1, x.shape[-1]), _joined([term.down for term in found], 0))
    out = y.view(-1, y.shape[-1])
    start = 0
    for _, up, bias, scaling, column in found:
        width, rank = up.shape
        part = low if len(found) == 1 else low.narrow(1, start, rank)
        target = out if width == out.shape[1] else out.narrow(1, column, width)
        start += rank
        if isinstance(scaling, Tensor):
            part, bias, scaling = part * scaling, None if bias is None else bias * scaling, 1.0
        if target.dtype == part.dtype:
            target.addmm_(part, up.t(), alpha=scaling)
        else:  # AdaLN's rows are FP32
            target.add_(F.linear(part, up), alpha=scaling)
        if bias is not None:
            target.add_(bias, alpha=scaling)
