"""Runs launch code on meta tensors, to learn which kernels it will ask for, and starts compiling those.

A meta tensor has no memory, and its device index is -1. So whatever a rehearsal leaves in a cache is under a
key that no real call has. One that fails, or guesses wrong, only costs time.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surgery import progress
from surgery.cuda import background
from surgery.torch_private import tree_map_only

META = -1


class _Current(threading.local):
    gpu: int | None = None  # which meta tensors stand for
    spare = False  # these kernels are for other sizes than the likely one
    testing = False  # a self-test is running only to name its kernels
    launching = False  # launch code is running, and all its tensors are meta


current = _Current()


@contextmanager
def _setting(**values: Any) -> Iterator[None]:
    before = dict(vars(current))
    try:
        vars(current).update(values)
        yield
    except Exception:
        progress.log.debug("A rehearsal stopped early", exc_info=True)
    finally:
        current.__dict__.clear()
        current.__dict__.update(before)


def run(gpu: int, function: Callable[..., object], *arguments: Any, spare: bool = False) -> None:
    """Calls `function`. Each op that it gives meta tensors is rehearsed."""
    if background.threads():
        with _setting(gpu=gpu, spare=spare):
            function(*arguments)


def launch(function: Callable[..., object], *arguments: Any) -> None:
    """Inside `run`: calls launch code, with a meta tensor in place of each tensor."""
    if current.gpu is not None:
        with _setting(launching=True):
            function(*tree_map_only((Tensor, _Layout), _on_meta, arguments))


def later(gpu: int, function: Callable[..., object], *arguments: Any) -> None:
    """Rehearses launch code in the background, for spare kernels. It keeps none of the tensors."""
    layouts = tree_map_only(Tensor, _Layout.of, arguments)
    background.submit(functools.partial(run, gpu, launch, function, *layouts, spare=True), spare=False)


def self_test(test: Callable[..., None]) -> Callable[..., None]:
    """For `test(device, ...)`: rehearses it, so that its kernels compile side by side, and then runs it.

    Each happens once for equal arguments. Inside a rehearsal only the first does.
    """

    @functools.cache
    def rehearse(device: torch.device, *arguments: Any, **named: Any) -> None:
        with _setting(testing=True):
            run(device.index or 0, functools.partial(test, device, *arguments, **named), spare=current.spare)

    @functools.cache
    def verify(*arguments: Any, **named: Any) -> None:
        with progress.task("Testing kernels"):
            test(*arguments, **named)

    @functools.wraps(test)
    def once(*arguments: Any, **named: Any) -> None:
        rehearse(*arguments, **named)
        if current.gpu is None:
            verify(*arguments, **named)

    return once


def gpu_for(index: int) -> int:
    """The GPU whose properties launch code should go by, for a tensor's `get_device()`."""
    return current.gpu if index == META and current.gpu is not None else index


def device_of(x: Tensor) -> torch.device:
    """Likewise, for its `device`."""
    return torch.device("cuda", gpu_for(x.get_device())) if current.launching else x.device


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "_Layout":
        return _Layout(tuple(x.shape), x.stride(), x.dtype)


def _on_meta(x: Tensor | _Layout) -> Tensor:
    layout = _Layout.of(x) if isinstance(x, Tensor) else x
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
