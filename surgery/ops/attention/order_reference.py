"""The order of sparse attention, in PyTorch: tokens that act alike in attention get neighbouring slots.

Two keys act alike if the queries give them similar scores, so keys are compared in the metric of the queries'
second moment, and queries in that of the keys' covariance. Each token is reduced to the 16 *features* that
matter most in that metric. The tokens are then halved at the median of their main direction, again and
again, down to one block or tile.

A rounding that moves one token across a median changes every split below it. So the kernels find an order
that is as good as this one, but not the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.ops.attention import sparse_layout as sizes
from surgery.ops.attention.problem import Problem
from surgery.ops.attention.sparse_layout import BLOCK, FEATURES, TINY, Layout


class _Moments(NamedTuple):
    mean: Tensor
    covariance: Tensor

    def about_zero(self) -> Tensor:
        return self.covariance + self.mean.outer(self.mean)


def sane(x: Tensor) -> Tensor:
    return torch.where(x.abs() < sizes.LARGEST, x, 0)


def lengths_of(problem: Problem) -> list[int]:
    batch, keys, _ = problem.k.shape
    return [keys] * batch if problem.key_lengths is None else problem.key_lengths.clamp(0, keys).tolist()


def planes_of(x: Tensor, head_dim: int) -> Tensor:
    """FP32 `[H, S, head_dim]` of one sample. E4M3 bytes come without their scale."""
    values = formats.decode_e4m3(x) if x.dtype == torch.uint8 else x.float()
    return values.unflatten(-1, (-1, head_dim)).transpose(0, 1)


def order(problem: Problem, layout: Layout) -> Tensor:
    """int32 `[B, planes, slots]`."""
    heads, sharing = layout.heads, problem.sharing
    orders = torch.arange(layout.slots, dtype=torch.int32).repeat(layout.batch, heads + layout.key_heads, 1)
    for sample, length in enumerate(lengths_of(problem)):
        queries, keys = layout.picture(layout.tokens), layout.picture(length)
        for planes, picture in ((orders[sample, :heads], queries), (orders[sample, heads:], keys)):
            planes[:, : picture.stop] = planes[:, : picture.stop].roll(-picture.start, 1)
        if not (layout.regroups and keys):
            continue
        q = planes_of(problem.q[sample, queries.start : queries.stop], layout.head_dim)
        k = planes_of(problem.k[sample, keys.start : keys.stop], layout.head_dim)
        of_q, of_k = [_moments(x) for x in q], [_moments(x) for x in k]
        for head, x in enumerate(q):
            features = _features(x, of_q[head], of_k[head // sharing].covariance)
            orders[sample, head, : len(x)] = queries.start + _halved(features, layout.tile, layout.levels)
        for head, x in enumerate(k):
            readers = of_q[head * sharing : (head + 1) * sharing]
            features = _features(x, of_k[head], torch.stack([m.about_zero() for m in readers]).sum(0))
            orders[sample, heads + head, : len(x)] = keys.start + _halved(features, BLOCK, layout.levels)
    return orders


def _sampled(x: Tensor, most: int) -> Tensor:
    return x if len(x) <= most else x[torch.arange(most) * sizes.GOLDEN % 2**32 * len(x) >> 32]


def _moments(x: Tensor, most: int = sizes.PLANE_SAMPLES) -> _Moments:
    x = sane(_sampled(x, most))
    centred = x - x.mean(0)
    return _Moments(x.mean(0), centred.T @ centred / len(x))


def _features(x: Tensor, own: _Moments, metric: Tensor) -> Tensor:
    """By subspace iteration. `axes` stays `duals @ metric`, so no root of the metric is needed."""
    width = x.shape[1]
    variance = own.covariance.diag().mean().clamp(min=TINY)
    metric = metric / metric.diag().mean().clamp(min=TINY) + sizes.RIDGE * torch.eye(width)
    axes = (torch.arange(width) % FEATURES == torch.arange(FEATURES)[:, None]).float()
    for _ in range(sizes.BASIS_ROUNDS):
        duals = axes @ (own.covariance / variance)
        duals /= duals.abs().amax(1, keepdim=True).clamp(min=TINY)
        axes = duals @ metric
        floors = sizes.FADE * (duals * axes).sum(1).abs() + TINY
        for i in range(FEATURES):
            gain = ((duals[i] @ axes[i]).abs() + floors[i]).rsqrt()
            duals[i], axes[i] = gain * duals[i], gain * axes[i]
            overlaps = duals[i + 1 :] @ axes[i, :, None]
            duals[i + 1 :] -= overlaps * duals[i]
            axes[i + 1 :] -= overlaps * axes[i]
    return sane((x - own.mean) @ axes.T * variance.rsqrt()).half().float()


def _halved(features: Tensor, leaf: int, levels: int) -> Tensor:
    """Cuts fall on multiples of `leaf`. Both halves keep their tokens' order, which also settles ties."""
    tokens, leaves = torch.arange(len(features)), -(-len(features) // leaf)
    for level in range(levels):
        for node in range(2**level):
            first, cut, last = (((2 * node + i) * leaves >> level + 1) * leaf for i in range(3))
            if first < cut < last:
                own = tokens[first:last]
                lowest = _along_main_direction(features[own]).argsort(stable=True)
                tokens[first:last] = own[
                    torch.cat([lowest[: cut - first].sort()[0], lowest[cut - first :].sort()[0]])
                ]
    return tokens


def _along_main_direction(features: Tensor) -> Tensor:
    mean, covariance = _moments(features, sizes.NODE_SAMPLES)
    covariance = covariance / covariance.trace().clamp(min=TINY)
    direction = covariance.diag() @ covariance.matrix_power(sizes.DIRECTION_ROUNDS)
    return sane((features - mean) @ (direction / direction.abs().max().clamp(min=TINY))).half()
