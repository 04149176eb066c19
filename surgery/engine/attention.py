"""An attention module, bound: its kind, its QK-norms, and who computes what our kernels do not."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from surgery.engine.sites import Entry
from surgery.engine.sparsity import Interleaving, Sparse
from surgery.errors import OptionError
from surgery.ops import attention as kernels
from surgery.ops import selftest
from surgery.ops.attention.problem import Problem, Sparsity
from surgery.ops.qk import QKNorm
from surgery.ops.records import DENSE

Rope = tuple[Tensor, Tensor]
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
    stock: Callable[..., Tensor]  # the host's: (q, k, v, head_dim, mask, exchange)
    norms: dict[str, tuple[Entry, float]]  # the weight and eps of each QK-norm, by its module's name
    scales: Entry | None
    exchange: Exchange | None = None
    # Set if other code expects this module's calls. The block then calls it, with tensors.
    module: Callable[..., Any] | None = None
    sparse: Sparse | None = None
    # These three come with a call.
    mask: Tensor | None = None
    sparsity: Sparsity | None = None
    interleaving: Interleaving | None = None

    def for_call(
        self, keys: int, mask: Tensor | None = None, *, picture: int | None = None, cross: bool = False
    ) -> "BoundAttention":
        """The attention that serves this rank's `keys` keys.

        `picture` of them are not text; a block that is not told leaves that to the model's call.
        `cross`: the keys are another sequence's, of which every rank has all. That is never sparse.
        """
        exchange = None if cross else self.exchange
        ranks = 1 if exchange is None else exchange.ranks
        if mask is not None or keys * ranks < self.min_tokens:
            return self._replace(kind="bf16", exchange=exchange, mask=mask)
        if cross:
            return self if self.exchange is None else self._replace(exchange=None)
        if self.sparse is None or (sparsity := self.sparse.among(keys * ranks, picture, ranks)) is None:
            return self
        return self._replace(
            sparsity=sparsity, interleaving=self.sparse.interleaving(sparsity, keys * ranks, ranks)
        )

    def static_scales(self) -> Tensor | None:
        return self.scales.get() if self.scales is not None and self.kind == "fp8" else None

    def qk_norm(self, name: str, role: int, rope: Rope | None) -> QKNorm:
        (weight, eps), (cos, sin) = self.norms[name], rope or (None, None)
        return QKNorm(weight.get(), eps, self.head_dim, cos, sin, self.static_scales(), role)


@torch.compiler.assume_constant_result
def why_no_kernel(
    kind: str, device: torch.device, dtype: torch.dtype, head_dim: int, lengths: bool, sparse: bool = False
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
    return ""


def attend_gathered(problem: Problem, interleaving: Interleaving | None) -> Tensor:
    """Attention over all ranks' tokens. Sparse attention needs the picture's in one piece."""
    if interleaving is None:
        return kernels.attention(problem, DENSE).values
    q, k, v = [interleaving.undo(x) for x in (problem.q, problem.k, problem.v)]
    return interleaving.redo(kernels.attention(problem._replace(q=q, k=k, v=v), DENSE).values)


def kept_keys_first(kept: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K, V and key lengths that stand for a boolean mask `[B, keys]`, which the host never reads."""
    order = torch.argsort(kept.logical_not().to(torch.uint8), dim=1, stable=True)
    samples = torch.arange(len(order), device=order.device)[:, None]
    return k[samples, order], v[samples, order], kept.sum(1, dtype=torch.int32)
