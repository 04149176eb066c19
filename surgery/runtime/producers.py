"""The steps between the GEMMs, each as one kernel or, unfused, as separate PyTorch operations."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from surgery.ops import norm as norm_ops
from surgery.ops.activation import activation
from surgery.ops.operand import DENSE, Modulation, Operand, Store


class Epilogue(NamedTuple):
    """What follows a linear: GELU and a store, or `residual + y x modulation.row(gate)`."""

    gelu: bool = False
    store: Store = DENSE
    residual: Tensor | None = None
    modulation: Modulation | None = None
    gate: int | None = None


NOTHING = Epilogue()


def dense(x: Operand) -> Tensor:
    assert x.dense is not None
    return x.dense


def norm(
    fuse: bool,
    x: Tensor,
    store: Store,
    eps: float | None,
    modulation: Modulation | None = None,
    *,
    shift: int | None = None,
    scale: int | None = None,
    branch: Tensor | None = None,
    gate: int | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Operand]:
    """`x + branch x row[gate]`, and its modulated LayerNorm."""
    if fuse:
        return norm_ops.norm(
            x, store, eps=eps, weight=weight, bias=bias,
            modulation=modulation, shift=shift, scale=scale, branch=branch, gate=gate,
        )  # fmt: skip
    if branch is not None:
        x = norm_ops.residual_reference(x, branch, modulation, gate)
    return x, Operand(norm_ops.norm_reference(x, eps, weight, bias, modulation, shift, scale))


def emit(fuse: bool, x: Tensor, store: Store, *, gelu: bool = False, addend: Tensor | None = None) -> Operand:
    """Brings `GELU(x + addend)` into the forms that `store` asks for."""
    if not fuse:
        x = x if addend is None else x + addend
        x = F.gelu(x, approximate="tanh") if gelu else x
        if store.into is None:
            return Operand(x)
        dense(store.into).narrow(2, store.column, x.shape[2]).copy_(x)
        return store.into
    if gelu or addend is not None or store.into is not None:
        return activation(x, store, gelu=gelu, addend=addend)
    if store.format is None:
        return Operand(x)
    _, codes, block_scales = activation(x, Store(store.format, store.scale, store.factor, False))
    return Operand(x, codes, block_scales)


def finish(fuse: bool, y: Tensor, epilogue: Epilogue) -> Operand:
    """Runs `epilogue` on a product that is already in memory."""
    if epilogue.residual is None:
        return emit(fuse, y, epilogue.store, gelu=epilogue.gelu)
    add = norm_ops.residual if fuse else norm_ops.residual_reference
    return Operand(add(epilogue.residual, y, epilogue.modulation, epilogue.gate))
