"""One attention call: `softmax(Q K^T / sqrt(head_dim)) V`, on `[B, S, H x head_dim]` tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from surgery.errors import KernelError
from surgery.ops.checks import require

TILE = 128  # tokens in a tile, and the head width of the Hopper kernels


class Problem(NamedTuple):
    """`kind` says how Q, K and V are multiplied:

    bf16   as they are, in the model's dtype
    int8   Q and K as INT8 and V as E4M3, scaled at run time
    fp8    as E4M3, with the static `scales`. Q and K come as E4M3 bytes already.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    head_dim: int
    kind: str = "bf16"
    more_v: Tensor | None = None  # follows `v` along tokens. The 8-bit kinds read the two where they lie.
    scales: Tensor | None = None  # int32 [3]: the bits of Q's, K's and V's
    key_lengths: Tensor | None = None  # int32 [B]: a sample sees only its first keys, and gets zeros if none

    def whole_v(self) -> Tensor:
        return self.v if self.more_v is None else torch.cat([self.v, self.more_v], 1)

    def check(self) -> None:
        q, k, v, head_dim, kind, more_v, scales, key_lengths = self
        (batch, queries, width), keys = q.shape, v.shape[1]
        require(q, "V", v, (batch, keys, width), v.dtype)
        if more_v is not None:
            require(q, "V", more_v, (batch, more_v.shape[1], width), v.dtype)
            keys += more_v.shape[1]
        stored = torch.uint8 if kind == "fp8" else v.dtype
        require(v, "Q", q, (batch, queries, width), stored)
        require(v, "K", k, (batch, keys, width), stored)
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
        if not keys or width % head_dim:
            raise KernelError(f"Attention needs keys and whole heads of {head_dim}, but K is {list(k.shape)}")
