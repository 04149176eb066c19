"""Where this thread's request is in its denoising loop, and so whether its step stays dense."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

ALWAYS = math.inf  # as an amount of steps: outside a loop too


class Step(NamedTuple):
    done: int
    total: int


class _Request(threading.local):
    step: Step | None = None  # None outside a loop


_request = _Request()


class DenseSteps(threading.local):
    """`now` says whether this thread is in a loop's first `amount` steps: a count, or as a float a share.

    It is stored, not computed when read, so that compiled code depends on that one bit and not on the step.
    """

    def __init__(self, amount: float) -> None:  # runs again in each thread that reads the object
        self.amount = amount
        self.follow(_request.step)

    def __reduce__(self) -> tuple:
        return dense_steps, (self.amount,)

    def follow(self, step: Step | None) -> None:
        if step is None:
            self.now = self.amount == ALWAYS
        else:
            self.now = step.done / (1 if type(self.amount) is int else max(step.total, 1)) < self.amount


_in_use: weakref.WeakValueDictionary[str, DenseSteps] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def dense_steps(amount: float) -> DenseSteps:
    """One object for each amount, so that equal options give equal precisions."""
    with _lock:
        return _in_use.setdefault(repr(amount), DenseSteps(amount))


def current() -> Step | None:
    return _request.step


def move_to(step: Step | None) -> None:
    _request.step = step
    with _lock:
        for each in _in_use.values():
            each.follow(step)


@contextmanager
def starting_at(step: Step) -> Iterator[None]:
    """A loop. However it ends, the thread is then where it was before."""
    before = current()
    try:
        move_to(step)
        yield
    finally:
        move_to(before)
