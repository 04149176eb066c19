"""Sparse attention in PyTorch, in the stages of its kernels. `sparse_layout` defines the terms."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.ops.attention import order_reference
from surgery.ops.attention.order_reference import lengths_of, planes_of, sane
from surgery.ops.attention.problem import Problem
from surgery.ops.attention.reference import channel_scales, through_e4m3, through_int8
from surgery.ops.attention.sparse_layout import BLOCK, LARGEST, Layout


class _Sample(NamedTuple):
    """FP32 `[H, S, head_dim]` in the slots' order, not yet rounded. Keys end at the sample's length."""

    q: Tensor
    k: Tensor
    v: Tensor
    poolable: int

    def pooled(self, x: Tensor) -> Tensor:
        return x[:, : self.poolable * BLOCK].unflatten(1, (self.poolable, BLOCK)).mean(2)


def run(problem: Problem, layout: Layout) -> Tensor:
    order = order_reference.order(problem, layout)
    return attend(problem, layout, order, rank(problem, layout, order))


def rank(problem: Problem, layout: Layout, order: Tensor) -> Tensor:
    """FP16 `[B, H, tiles, ranked]`: minus the score of a tile's mean query with a block's mean key."""
    ranks = torch.full((layout.batch, layout.heads, layout.tiles, layout.ranked), math.inf).half()
    for index, sample in _samples(problem, layout, order).items():
        queries = torch.stack([tile.mean(1) for tile in sane(sample.q).split(layout.tile, 1)], 1)
        keys = sample.pooled(sample.k).repeat_interleave(problem.sharing, 0)
        scores = (queries @ keys.mT * layout.head_dim**-0.5).nan_to_num().clamp(-LARGEST, LARGEST)
        ranks[index, :, :, : sample.poolable] = -scores
    return ranks


def attend(problem: Problem, layout: Layout, order: Tensor, ranks: Tensor) -> Tensor:
    """FP32 `[B, S, H x head_dim]`. Of blocks with equal ranks, the earlier is chosen."""
    y = torch.zeros(layout.batch, layout.tokens, layout.heads, layout.head_dim)
    for index, sample in _samples(problem, layout, order).items():
        (q, k, v), poolable = _rounded(problem, sample), sample.poolable
        lowest = ranks[index, :, : layout.sparse_tiles, :poolable].argsort(stable=True)
        chosen = torch.ones(layout.heads, layout.tiles, poolable, dtype=torch.bool)
        chosen[:, : layout.sparse_tiles].fill_(False).scatter_(
            2, lowest[..., : layout.chosen(poolable)], True
        )
        q = F.pad(q, (0, 0, 0, -layout.tokens % layout.tile)).unflatten(1, (layout.tiles, 1, layout.tile))
        for head in range(layout.heads):
            exact = torch.where(chosen[head], 0, -math.inf).repeat_interleave(BLOCK, 1)
            tail = torch.where(chosen[head], -math.inf, math.log(BLOCK) if layout.regroups else -math.inf)
            bias = torch.cat([tail, F.pad(exact, (0, sample.k.shape[1] - poolable * BLOCK))], 1)
            keys, values = (x[head // problem.sharing].expand(layout.tiles, 1, -1, -1) for x in (k, v))
            result = F.scaled_dot_product_attention(q[head], keys, values, bias[:, None, None])
            y[index, order[index, head, : layout.tokens], head] = result.flatten(0, 2)[: layout.tokens]
    return y.flatten(2)


def _samples(problem: Problem, layout: Layout, order: Tensor) -> dict[int, _Sample]:
    """Those that have keys."""

    def gathered(x: Tensor, tokens: Tensor) -> Tensor:
        return planes_of(x, layout.head_dim).take_along_dim(tokens[..., None].long(), 1)

    samples, values = {}, problem.whole_v()
    for index, length in enumerate(lengths_of(problem)):
        if not length:
            continue
        q = gathered(problem.q[index], order[index, : layout.heads, : layout.tokens])
        k, v = (gathered(x[index], order[index, layout.heads :, :length]) for x in (problem.k, values))
        if problem.scales is None:
            k = k - k.mean(1, keepdim=True)
        else:
            q_scale, k_scale, _ = formats.from_bits(problem.scales)
            q, k = q * q_scale, k * k_scale
        samples[index] = _Sample(q, k, v, len(layout.picture(length)) // BLOCK)
    return samples


def _rounded(problem: Problem, sample: _Sample) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V as the tensor cores get them, with the pooled keys and values first."""

    def by_block(k: Tensor) -> Tensor:
        blocks = F.pad(k, (0, 0, 0, -k.shape[1] % BLOCK)).unflatten(1, (-(-k.shape[1] // BLOCK), BLOCK))
        return through_int8(blocks, (2, 3)).flatten(1, 2)[:, : k.shape[1]]

    q, k, v, _ = sample
    keys, values = (sample.pooled(k), k), torch.cat([sample.pooled(v), v], 1)
    if problem.scales is None:
        rounded_keys = torch.cat([by_block(part) for part in keys], 1)
        return through_int8(q, (2,)), rounded_keys, through_e4m3(values, channel_scales(v))
    _, k_scale, v_scale = formats.from_bits(problem.scales).split(1)
    return q, through_e4m3(torch.cat(keys, 1), k_scale), through_e4m3(values, v_scale)
