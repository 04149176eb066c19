"""Problems for the tests of sparse attention."""

import torch

from surgery.ops.attention.problem import Sparsity
from tests.ops.test_attention import problem_of

RANGES = torch.tensor([7.0, 8.0, 9.0])


def clustered(batch, tokens, heads, key_heads, head_dim=128, dtype=torch.bfloat16):
    """Q, K and V as slices of one projection. Tokens are of eight kinds, and attend mostly to their own."""
    generator = torch.Generator().manual_seed(tokens)
    kinds = torch.randint(8, (batch, tokens), generator=generator)
    centres, values = torch.randn(2, 8, key_heads, head_dim, generator=generator)[:, kinds]
    centres *= (10 / head_dim) ** 0.25
    merged = torch.cat([centres.repeat_interleave(heads // key_heads, 2), centres, values], 2).flatten(2)
    merged += 0.4 * torch.randn(merged.shape, generator=generator)
    return merged.to(dtype).split([head_dim * count for count in (heads, key_heads, key_heads)], 2)


def sparse_problem(kind, q, k, v, density=0.25, method="regroup", picture=None, lengths=None, head_dim=128):
    return problem_of(kind, q, k, (v[:, :70], v[:, 70:]), RANGES, head_dim)._replace(
        key_lengths=None if lengths is None else torch.tensor(lengths, dtype=torch.int32),
        sparsity=Sparsity(density, method, *picture or (0, q.shape[1])),
    )
