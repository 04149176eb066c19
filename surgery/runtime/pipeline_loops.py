"""Follows the denoising loop of any diffusers pipeline, so that its first steps can stay dense.

A transformer's calls do not show the step: guidance makes two of them, and a second expert starts midway.
But nearly every loop advances `self.progress_bar` once a step, over the steps that it really runs, whether
the bar is shown or not. diffusers offers no hook there, so that method is wrapped. A loop without the bar
can give its step to the model's `cache_context`.
"""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from surgery.engine import steps
from surgery.engine.steps import Step

_PIPELINES = ("diffusers.pipelines.", "diffusers.modular_pipelines.")


@functools.cache
def count_steps() -> None:
    from diffusers import DiffusionPipeline
    from diffusers.models.cache_utils import CacheMixin
    from diffusers.modular_pipelines import LoopSequentialPipelineBlocks

    owner: Any
    for owner in (DiffusionPipeline, LoopSequentialPipelineBlocks):
        owner.progress_bar = _with_counting_bars(owner.progress_bar)
    owner = CacheMixin
    owner.cache_context = _with_given_step(owner.cache_context)


def warn_if_uncounted() -> None:
    if steps.current() is None:
        callers = (
            frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        if any(name.startswith(_PIPELINES) for name in callers):
            warnings.warn(
                "dense_steps has no effect on this call: the pipeline makes it outside a loop over its "
                "stock progress_bar, so attention is sparse. To have dense steps, switch attention_density "
                "with surgery.configure in a callback; to do without, choose dense_steps=0.",
                stacklevel=2,
            )


def _with_counting_bars(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def progress_bar(*args: Any, **kwargs: Any) -> Any:
        bar = stock(*args, **kwargs)
        if getattr(bar, "total", None):
            bar.__class__ = _counting(bar.__class__)
        return bar

    return progress_bar


@functools.cache
def _counting(kind: Any) -> type:
    class Counting(kind):
        """Keeps a count of its own, since a hidden bar keeps none."""

        loop: ExitStack | None = None  # while it is used in a `with`
        done = 0

        def __enter__(self) -> Any:
            self.loop = ExitStack()
            self.loop.enter_context(steps.starting_at(Step(0, self.total)))
            return super().__enter__()

        def __exit__(self, *error: Any) -> Any:
            loop, self.loop = self.loop, None
            with loop or ExitStack():
                return super().__exit__(*error)

        def update(self, n: int = 1) -> Any:
            self.done += n
            if self.loop is not None:
                steps.move_to(Step(self.done, self.total))
            return super().update(n)

        def __iter__(self) -> Iterator[Any]:
            with steps.starting_at(Step(0, self.total)):
                for done, item in enumerate(super().__iter__()):
                    steps.move_to(Step(done, self.total))
                    yield item

    return Counting


def _with_given_step(stock: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    @functools.wraps(stock)
    def cache_context(self: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        done, total = kwargs.get("step_index"), kwargs.get("num_inference_steps")
        with stock(self, *args, **kwargs), ExitStack() as loop:
            if done is not None and total is not None and steps.current() is None:
                loop.enter_context(steps.starting_at(Step(int(done), int(total))))
            yield

    return cache_context
