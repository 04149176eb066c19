"""Problems for the tests of sparse attention."""

import torch

from surgery.ops.attention.problem import Sparsity
from surgery.ops.attention.selftest import clustered, problem_of

__all__ = ["clustered", "sparse_problem"]


def sparse_problem(kind, q, k, v, density=0.25, method="regroup", picture=None, lengths=None, head_dim=128):
    """V comes in two parts."""
    problem = problem_of(kind, q, k, v, head_dim, Sparsity(density, method, *picture or (0, q.shape[1])))
    key_lengths = None if lengths is None else torch.tensor(lengths, dtype=torch.int32)
    return problem._replace(v=v[:, :70], more_v=v[:, 70:], key_lengths=key_lengths)
