"""Tidies a pipeline up after a call that fails, as diffusers does only after one that succeeds.

A step cache would otherwise carry the failed request's tensors into the next, and model offloading would
leave a component on the GPU. diffusers offers no hook for that, so the `__call__` of a pipeline's class is
wrapped when one of them is given a model of ours. A pipeline without one is not affected.
"""

import functools
from collections.abc import Callable
from typing import Any

from diffusers import DiffusionPipeline

from surgery.progress import log
from surgery.runtime.loaded import is_loaded

_watched: set[type] = set()


@functools.cache
def watch_new_pipelines() -> None:
    base: Any = DiffusionPipeline
    stock = base.__setattr__

    @functools.wraps(stock)
    def __setattr__(self: Any, name: str, value: Any) -> None:
        stock(self, name, value)
        if is_loaded(value):
            watch(self)

    base.__setattr__ = __setattr__


def watch(pipeline: Any) -> None:
    kind = type(pipeline)
    if isinstance(pipeline, DiffusionPipeline) and callable(pipeline) and kind not in _watched:
        _watched.add(kind)
        kind.__call__ = _tidy(kind.__call__)  # type: ignore[method-assign]


def _tidy(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(self, *args, **kwargs)
        except BaseException:
            try:
                if any(map(is_loaded, vars(self).values())):
                    self.maybe_free_model_hooks()
            except Exception:  # such as a GPU that is lost; the first error says more
                log.exception("The pipeline could not be tidied up after a failed call")
            raise

    return __call__
