"""Where sparse attention puts things. The reference and the kernels share it.

Each head of Q and of K is a *plane*; a sample has Q's planes and then K's. A plane's *order* gives the token
in each of its *slots*: first the picture's tokens, then the others, then numbers past the last token.

Slots of keys form *blocks* of 64. The picture's whole blocks can be pooled. Its last few keys and all
others follow them, and are always exact, so only the very last block can be ragged.

Slots of queries form *tiles*. A tile that holds only the picture's queries chooses the blocks that have the
lowest *ranks*; the other tiles choose all. A tile's *route* is a list of *steps* of four blocks each: first
the *tail*, whose blocks hold 64 pooled keys each, then the chosen blocks, then those that are always exact.
"""

import math
from typing import NamedTuple, Self

from torch import Tensor

from surgery import formats
from surgery.ops.attention.problem import TILE, Problem

BLOCK = 64
STEP = 4 * BLOCK
STEP_WORDS = 16  # of 32 bits, in a route
SHARE_BITS = 20  # a density is kept in fixed point, so that the host and the GPU count the same blocks

# Regrouping.
FEATURES = 16  # the dimensions in which tokens are compared
PLANE_SAMPLES, NODE_SAMPLES = 2048, 256  # the tokens from which second moments are estimated
GOLDEN = 0x9E3779B1  # multiples of the golden ratio spread those samples over a picture of any width
BASIS_ROUNDS, DIRECTION_ROUNDS = 3, 8  # of power iteration
RIDGE = 0.01  # keeps a metric positive after it is rounded to FP16
FADE = 1e-4  # an axis that keeps less of its square when it is made orthogonal is mostly rounding, and fades
TINY = 1e-30
LARGEST = 60000.0  # what is not below this, NaN included, counts as zero in a statistic


class Blocks(NamedTuple):
    """Q, K and V in the slots' order, as the attention kernels read them. Scales are FP32."""

    q_codes: Tensor  # [B, H, slots, D]
    q_scales: Tensor  # [B, H, slots]
    k_codes: Tensor  # [B, K's heads, plane blocks, 64, D]
    k_scales: Tensor  # [B, K's heads, plane blocks]
    v_codes: Tensor  # [B, K's heads, plane blocks, D, 64]
    v_scales: Tensor  # [B, K's heads, D]


class Layout(NamedTuple):
    """The sizes that the host knows. They leave room for any key lengths."""

    batch: int
    heads: int
    key_heads: int
    head_dim: int
    tokens: int
    start: int
    stop: int
    share: int
    regroups: bool
    has_lengths: bool
    tile: int  # the queries that share a route: 128, or 256 for a pair of Hopper's SMs

    @classmethod
    def of(cls, problem: Problem, tile: int = TILE) -> Self:
        assert problem.sparsity is not None
        density, method, start, stop = problem.sparsity
        (batch, tokens, width), head_dim = problem.q.shape, problem.head_dim
        heads = width // head_dim, problem.k.shape[2] // head_dim
        share, has_lengths = math.ceil(density * 2**SHARE_BITS), problem.key_lengths is not None
        return cls(
            batch, *heads, head_dim, tokens, start, stop, share, method == "regroup", has_lengths, tile
        )

    def picture(self, length: int) -> range:
        """The picture's tokens among the first `length`."""
        return range(min(self.start, length), min(self.stop, length))

    def chosen(self, blocks: int) -> int:
        return min(max(blocks * self.share >> SHARE_BITS, 1), blocks)

    @property
    def is_dense(self) -> bool:
        return self.chosen(self.poolable) == self.poolable or not self.sparse_tiles

    @property
    def slots(self) -> int:
        return formats.round_up(self.tokens, STEP)

    @property
    def poolable(self) -> int:
        return (self.stop - self.start) // BLOCK

    @property
    def ranked(self) -> int:
        """The length of a tile's row of ranks."""
        return formats.round_up(self.poolable, STEP)

    @property
    def levels(self) -> int:
        """How often the picture is halved."""
        return (-(-(self.stop - self.start) // BLOCK) - 1).bit_length()

    @property
    def tiles(self) -> int:
        return -(-self.tokens // self.tile)

    @property
    def sparse_tiles(self) -> int:
        count = self.stop - self.start
        return self.tiles if count == self.tokens else count // self.tile

    @property
    def tail_steps(self) -> int:
        return self.ranked // STEP * self.regroups

    @property
    def sparse_steps(self) -> int:
        # A length that ends in the picture can leave one more ragged block.
        exact = -(-self.tokens // BLOCK) - self.poolable + self.has_lengths
        return self.tail_steps - (-(self.chosen(self.poolable) + exact) // 4)

    @property
    def dense_steps(self) -> int:
        return self.tail_steps + self.slots // STEP

    @property
    def plane_steps(self) -> int:
        return self.sparse_tiles * self.sparse_steps + (self.tiles - self.sparse_tiles) * self.dense_steps

    @property
    def plane_blocks(self) -> int:
        """Those of the tokens, then those of the tail."""
        return 4 * self.dense_steps
