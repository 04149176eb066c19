"""Keeps `from_pipe` from casting a loaded transformer, which it shares with the first pipeline, to FP32.

diffusers casts every component to FP32 unless it is given a dtype, and the GPU's kernels do not run that. It
offers no hook, so two of its methods are wrapped. A pipeline without one of our models is not affected.
"""

import functools
from contextvars import ContextVar
from typing import Any

from diffusers import DiffusionPipeline

from surgery.runtime.loaded import is_loaded

_keeping_dtypes = ContextVar("keeping_dtypes", default=False)


@functools.cache
def keep_dtypes() -> None:
    base: Any = DiffusionPipeline
    stock_from_pipe, stock_to = base.from_pipe.__func__, base.to

    @functools.wraps(stock_from_pipe)
    def from_pipe(cls: Any, pipeline: Any, **kwargs: Any) -> Any:
        chosen = kwargs.get("dtype") or kwargs.get("torch_dtype")
        token = _keeping_dtypes.set(
            not chosen and any(map(is_loaded, (pipeline.components | kwargs).values()))
        )
        try:
            return stock_from_pipe(cls, pipeline, **kwargs)
        finally:
            _keeping_dtypes.reset(token)

    @functools.wraps(stock_to)
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self if _keeping_dtypes.get() else stock_to(self, *args, **kwargs)

    base.from_pipe, base.to = classmethod(from_pipe), to
