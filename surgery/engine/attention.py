"""An attention module, bound: its kind, its QK-norms, and who computes what our kernels do not."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.cuda.recording import call_on_replay
from surgery.engine.rope import AnyRope, rotation_of
from surgery.engine.sites import Entry
from surgery.engine.sparsity import Interleaving, Sparse, sparse_kind
from surgery.errors import OptionError
from surgery.ops import attention as kernels
from surgery.ops import selftest
from surgery.ops.activation import activation
from surgery.ops.attention.problem import Problem, Sparsity
from surgery.ops.attention.selftest import shared_heads, sparse_kernels
from surgery.ops.qk import QKNorm
from surgery.ops.records import DENSE, Operand, Store

QUERY, KEY = 0, 1  # places in the static scales


class Exchange(Protocol):
    """Sequence parallelism: each rank holds all heads of some tokens, and attends for some heads."""

    ranks: int

    def split_heads(self, head_dim: int, *tensors: Tensor) -> list[Tensor]: ...
    def split_tokens(self, out: Tensor) -> Tensor: ...


class BoundAttention(NamedTuple):
    kind: str  # "bf16", "fp8" or "int8"
    min_tokens: int
    head_dim: int
    own_16bit: bool  # our kernel may run 16-bit attention
    stock: Callable[..., Tensor]  # the host's: (q, k, v, head_dim, mask, exchange, backend=the module's)
    norms: dict[
        str, tuple[Entry, float, int]
    ]  # each QK-norm's weight, eps and weight offset, by its module's name
    scales: Entry | None
    exchange: Exchange | None = None
    # Set if other code expects this module's calls. The block then calls it, with tensors.
    module: Callable[..., Any] | None = None
    sparse: Sparse | None = None
    # These come with a call.
    mask: Tensor | None = None  # for `stock`
    kept: Tensor | None = None  # a padding mask `[B or 1, keys or fewer]`, for our kernels
    sparsity: Sparsity | None = None
    interleaving: Interleaving | None = None

    def for_call(
        self,
        keys: int,
        mask: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        picture: int | None = None,
        cross: bool = False,
    ) -> "BoundAttention":
        """The attention that serves this rank's `keys` keys.

        `mask` is as PyTorch takes it. `kept` instead says which of the first keys are no padding.
        `picture` of the keys are not text; a block that is not told leaves that to the model's call.
        `cross`: the keys are another sequence's, of which every rank has all. That is never sparse.
        """
        exchange = None if cross else self.exchange
        ranks = 1 if exchange is None else exchange.ranks
        if mask is not None and mask.dtype == torch.bool and mask.shape[1:] == (1, 1, keys):
            kept, mask = mask[:, 0, 0], None
        attn = self if exchange is self.exchange else self._replace(exchange=None)
        if mask is not None or keys * ranks < self.min_tokens:
            attn = attn._replace(kind="bf16", mask=mask, sparse=None)
        sparse = None if cross else attn.sparse
        if sparse is not None and (sparsity := sparse.among(keys * ranks, picture, ranks)) is not None:
            interleaving = sparse.interleaving(sparsity, keys * ranks, ranks)
            return attn._replace(
                kind=sparse_kind(attn.kind), kept=kept, sparsity=sparsity, interleaving=interleaving
            )
        if kept is not None and attn.kind == "bf16" and not self.own_16bit:
            return attn._replace(mask=_for_all(kept, keys)[:, None, None])
        return attn if kept is None else attn._replace(kept=kept)

    def on_default_backend(self) -> "BoundAttention":
        return self._replace(stock=functools.partial(self.stock, backend=None))

    def is_split(self) -> bool:
        return self.exchange is not None and self.exchange.ranks > 1

    def static_scales(self) -> Tensor | None:
        return self.scales.get() if self.scales is not None and self.kind == "fp8" else None

    def qk_norm(self, name: str, role: int, rope: AnyRope, first: int) -> QKNorm:
        """For the part of Q or K that starts at token `first`."""
        (weight, eps, offset), (cos, sin, layout, turned, origin) = self.norms[name], rotation_of(rope, first)
        scales = self.static_scales()
        return QKNorm(
            weight.get(), eps, self.head_dim, cos, sin, scales, role, layout, turned, origin, offset
        )


def _for_all(kept: Tensor, keys: int) -> Tensor:
    return kept if kept.shape[1] == keys else F.pad(kept, (0, keys - kept.shape[1]), value=True)


@torch.compiler.assume_constant_result
def why_no_kernel(
    kind: str,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    lengths: bool,
    sparse: bool = False,
    sharing: int = 1,
) -> str:
    """Empty if we have one, which has then passed its self-test. On the CPU only 8 bits need ours."""
    if device.type != "cuda":
        return "PyTorch's is the reference" * (kind == "bf16")
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it runs in {dtype}"
    try:
        kernels.backend(kind, device, head_dim, lengths, sparse)
    except OptionError as error:
        return str(error)
    selftest.attention_kernel(device, dtype, kind, head_dim, lengths)
    if sharing > 1:
        shared_heads(device, dtype, kind, head_dim, lengths, sharing)
    if sparse:
        sparse_kernels(device, dtype, kind, head_dim, lengths, sharing)
    return ""


def attend(problem: Problem, to: Store) -> Operand:
    """Binding has tested the plain kernel. Key lengths and shared heads only show in a call."""
    lengths, sharing, v = problem.key_lengths is not None, problem.sharing, problem.v
    if (lengths or sharing > 1) and v.is_cuda:
        asked = int(problem.head_dim), lengths, problem.sparsity is not None, int(sharing)
        if reason := why_no_kernel(problem.kind, v.device, v.dtype, *asked):
            raise OptionError(reason)
    return kernels.attention(problem, to)


def attend_across_ranks(attn: BoundAttention, problem: Problem) -> Tensor:
    """Sparse attention needs the picture's tokens in one piece, and a mask travels with its keys."""
    exchange, order, lengths = attn.exchange, attn.interleaving, None
    assert exchange is not None
    gathered = exchange.split_heads(attn.head_dim, problem.q, problem.k, problem.whole_v())
    if attn.kept is not None:
        own = _for_all(attn.kept, problem.k.shape[1]).to(torch.uint8)
        gathered += exchange.split_heads(1, own[..., None].expand(len(problem.k), -1, exchange.ranks))
    q, k, v, *kept = gathered if order is None else [order.undo(x) for x in gathered]
    if kept:
        k, v, lengths = kept_keys_first(kept[0][..., 0], k, v)
    y = attend(problem._replace(q=q, k=k, v=v, more_v=None, key_lengths=lengths), DENSE).values
    return exchange.split_tokens(y if order is None else order.redo(y))


def as_e4m3(q: Tensor, k: Tensor, scales: Tensor) -> list[Tensor]:
    """For FP8 attention on Q and K whose norms have not quantized them."""
    stores = [Store("e4m3", scales[role : role + 1], dense=False) for role in (QUERY, KEY)]
    return [activation(x, to).data[..., : x.shape[2]] for x, to in zip((q, k), stores, strict=True)]


def kept_keys_first(kept: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K, V and key lengths that stand for a boolean mask `[B, keys]`, which the host never reads."""
    order = call_on_replay(_kept_first, kept)  # a recording takes no operator with two results
    samples = torch.arange(len(order), device=order.device)[:, None]
    return k[samples, order], v[samples, order], kept.sum(1, dtype=torch.int32)


def _kept_first(kept: Tensor) -> Tensor:
    return torch.argsort(kept.logical_not().to(torch.uint8), dim=1, stable=True)
