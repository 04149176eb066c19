"""Compares each build of the decoders' kernels with its reference, before its first use on a GPU."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from surgery.ops.pixels import group_statistics, transform, transform_after
from surgery.ops.pixels.records import GroupNorm, Sum, Transform
from surgery.ops.selftest import DENSE_LIMIT, Check, verify

REMEDY = 'Use decoder="stock"'
ROW = 10_000  # elements: a few tiles, and a ragged last one


@functools.cache
def transform_kernel(
    device: torch.device, dtype: torch.dtype, channels: int, spread: int, source: int, padding: int
) -> None:
    _verify(transform_checks(dtype, channels, spread, source, padding), device)


@functools.cache
def statistics_kernels(device: torch.device, dtype: torch.dtype, channels: int, groups: int) -> None:
    _verify(statistics_checks(dtype, channels, groups), device)


def _verify(checks: Iterator[Check], device: torch.device) -> None:
    with torch.device("cpu"):  # a caller may have chosen another default
        for check in checks:
            verify(check, device)


def transform_checks(
    dtype: torch.dtype, channels: int, spread: int, source: int, padding: int = 0
) -> Iterator[Check]:
    """`source` is the number of a spread residual's channels."""
    normal, half, name = _noise(), ROW // (2 * channels) + 1, f"the decoder's kernel for {channels} channels"
    shape = (2, 3, 2, 2 * half, channels)
    residual = normal(2, -(-3 // spread), 1, half, source) if spread else normal(*shape)
    values = normal(*shape[:4], channels + padding) if padding else normal(2, 3, 2, half + 1, 4 * channels)
    # A lone channel would come so near to zero somewhere that the norm reports an underflow.
    bias = normal(channels) + 16 * (channels == 1)
    x = Sum(values.to(dtype), bias, residual.to(dtype), not padding, spread, padding)
    past, how = normal(2, 1, *shape[2:]).to(dtype), Transform(True, normal(channels), silu=True)
    yield Check(f"{name}, with a history", REMEDY, DENSE_LIMIT, _transformed_after, (past, x, how))
    if not (spread or padding):
        how = Transform(False, normal(2, channels), normal(2, channels))
        yield Check(name, REMEDY, DENSE_LIMIT, transform, (Sum(residual.to(dtype)), how))


def statistics_checks(dtype: torch.dtype, channels: int, groups: int) -> Iterator[Check]:
    normal, half = _noise(), 4 * ROW // channels + 1  # two blocks to a row
    # The columns grow larger, so that a block's cannot be lost or read twice unnoticed.
    residual = normal(2, 1, 2, 2 * half, channels) + torch.linspace(0, 8, 2 * half).view(-1, 1)
    norm = GroupNorm(groups, 1e-6, normal(channels), normal(channels))
    name = f"the decoder's statistics for {channels} channels"
    for folded, shape in ((False, residual.shape), (True, (2, 1, 2, half + 1, 4 * channels))):
        x = Sum(normal(*shape).to(dtype), normal(channels), residual.to(dtype), folded)
        yield Check(name, REMEDY, DENSE_LIMIT, _statistics, (x, norm))


def _noise() -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


def _transformed_after(past: Tensor, x: Sum, how: Transform) -> Tensor:
    total = x.values.new_empty(x.shape)
    return torch.cat([*transform_after(past, x, how, total), total], 1)


def _statistics(x: Sum, norm: GroupNorm) -> Tensor:
    """`x` normalized by PyTorch, from the sum, scale and shift that the op wrote."""
    x = x._replace(values=x.values.clone())
    how = group_statistics(x, norm, total := x.values.new_empty(x.shape) if x.folded else x.values)
    assert how.scale is not None and how.shift is not None
    return total * how.scale[:, None, None, None] + how.shift[:, None, None, None]
