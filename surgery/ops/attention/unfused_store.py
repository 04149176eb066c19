"""The store of an attention kernel that writes only 16-bit values."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from surgery.ops.activation import activation
from surgery.ops.attention.problem import Problem
from surgery.ops.records import Destination, Store


@contextlib.contextmanager
def values_for(problem: Problem, out: Destination) -> Iterator[Tensor]:
    """Room for the result. If `out` takes codes, a kernel of their own makes them afterwards."""
    shape = problem.q.shape
    y = (
        problem.v.new_empty(shape)
        if out.dense is None
        else out.dense[..., out.column : out.column + shape[2]]
    )
    yield y
    if out.codes is not None:
        activation(y, Store(into=out.operand._replace(dense=None), column=out.column))
