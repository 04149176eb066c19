"""One attention call: `softmax(Q K^T / sqrt(head_dim)) V`, on `[B, S, H x head_dim]` tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from surgery.errors import KernelError
from surgery.ops.checks import require

TILE = 128  # tokens in a tile, and the head width of the Hopper kernels
SPARSE_METHODS = ("regroup", "topk")
MAX_SPARSE_TOKENS = 2**20


class Sparsity(NamedTuple):
    """Self-attention in which each tile of queries computes only a share of the picture's key blocks.

    regroup   similar tokens share a block, and a block that is not chosen counts as its mean key and value
    topk      tokens keep their order, and a block that is not chosen is dropped

    Tokens `[start, stop)` are the picture's or the video's. Every other key is always exact, and every
    other query attends to all keys. A density of 1 is dense attention.
    """

    density: float
    method: str
    start: int
    stop: int


class Problem(NamedTuple):
    """`kind` says how Q, K and V are multiplied:

    bf16   as they are, in the model's dtype
    int8   Q and K as INT8 and V as E4M3, scaled at run time
    fp8    as E4M3, with the static `scales`. Q and K come as E4M3 bytes already.

    K and V may have fewer heads than Q. Query head `h` then reads their head `h // sharing`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    head_dim: int
    kind: str = "bf16"
    more_v: Tensor | None = None  # follows `v` along tokens. The 8-bit kinds read the two where they lie.
    scales: Tensor | None = None  # int32 [3]: the bits of Q's, K's and V's
    key_lengths: Tensor | None = None  # int32 [B]: a sample sees only its first keys, and gets zeros if none
    sparsity: Sparsity | None = None

    @property
    def sharing(self) -> int:
        """The query heads that read one head of K and V."""
        return self.q.shape[2] // self.k.shape[2]

    def whole_v(self) -> Tensor:
        return self.v if self.more_v is None else torch.cat([self.v, self.more_v], 1)

    def check(self) -> None:
        q, k, v, head_dim, kind, more_v, scales, key_lengths, _ = self
        (batch, queries, width), keys, key_width = q.shape, v.shape[1], k.shape[2]
        require(q, "V", v, (batch, keys, key_width), v.dtype)
        if more_v is not None:
            require(q, "V", more_v, (batch, more_v.shape[1], key_width), v.dtype)
            keys += more_v.shape[1]
        stored = torch.uint8 if kind == "fp8" else v.dtype
        require(v, "Q", q, (batch, queries, width), stored)
        require(v, "K", k, (batch, keys, key_width), stored)
        if (scales is None) == (kind == "fp8"):
            raise KernelError("FP8 attention needs static scales, and the other kinds take none")
        for name, vector, size in (
            ("The attention scales", scales, 3),
            ("The key lengths", key_lengths, batch),
        ):
            if vector is not None:
                require(q, name, vector, (size,), torch.int32)
                if not vector.is_contiguous():
                    raise KernelError(f"{name} must be contiguous")
        if not keys or not key_width or key_width % head_dim:
            raise KernelError(f"Attention needs keys and whole heads of {head_dim}, but K is {list(k.shape)}")
        if width % key_width:
            raise KernelError(f"Q's width, {width}, must be a multiple of K's, {key_width}")
        if self.sparsity is not None:
            _check_sparsity(self.sparsity, kind, queries, keys)


def _check_sparsity(sparsity: Sparsity, kind: str, queries: int, keys: int) -> None:
    density, method, start, stop = sparsity
    if kind == "bf16":
        raise KernelError('Sparse attention needs the kind "int8" or "fp8"')
    if queries != keys:
        raise KernelError(f"Sparse attention needs as many queries as keys, not {queries} and {keys}")
    if keys > MAX_SPARSE_TOKENS:
        raise KernelError(f"Sparse attention takes at most {MAX_SPARSE_TOKENS:,} tokens, not {keys:,}")
    if not 0 < density <= 1:
        raise KernelError(f"The density must be above 0 and at most 1, not {density}")
    if method not in SPARSE_METHODS:
        raise KernelError(f"The sparse method must be one of {', '.join(SPARSE_METHODS)}, not {method!r}")
    if not 0 <= start <= stop <= keys:
        raise KernelError(f"The picture's tokens, {start} to {stop}, must lie among the {keys} keys")
