"""Checks a step's sparse attention on the tensors that the step gives it."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

from surgery.ops import attention
from surgery.ops.records import DENSE

from . import timing


def detail_kept(call: Callable[[], Tensor], tokens: int) -> float | None:
    """Runs a step, and judges its first sparse attention of `tokens` or more. A self-test's has fewer.

    With random weights a step hardly depends on its attention, so that is checked by itself. Detail is the
    cosine of the sparse and the dense result, less the latter's mean over tokens. A share `d` of unrelated
    keys gives the root of `d`, and a wrong or misplaced result gives about zero.
    """
    kept, choose = [], attention._op.on

    def noting(x: Tensor) -> Callable[..., None]:
        def launch(problem: Any, out: Any) -> None:
            choose(x)(problem, out)
            if problem.sparsity is not None and not kept and problem.q.shape[1] >= tokens:
                kept.append(None)
                both = (problem, problem._replace(sparsity=None))
                span = slice(problem.sparsity.start, problem.sparsity.stop)
                found, dense = (
                    attention.attention(each, DENSE).values[:, span, :512].float() for each in both
                )
                mean = dense.mean(1, keepdim=True)
                kept[0] = timing.cosine(found - mean, dense - mean)

        return launch

    with mock.patch.object(attention._op, "on", noting):
        call()
    return next(iter(kept), None)
