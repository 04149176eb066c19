"""The CUDA driver, and what the kernels need to know about a device."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from surgery.cuda import rehearsal
from surgery.errors import KernelError


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, which a CPU build of torch lacks."""
    from cuda.bindings import driver

    return driver


def checked(result: tuple[Any, ...], action: object) -> Any:
    """The value of a driver call."""
    if result[0]:
        raise KernelError(f"CUDA failed on {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _properties(device: int) -> Any:
    return torch.cuda.get_device_properties(device)


def properties(device: int) -> Any:
    """Launch code asks here, since torch knows nothing of a rehearsal's device."""
    return _properties(rehearsal.gpu_for(device))


def capability(device: int) -> int:
    """90 for Hopper."""
    gpu = properties(device)
    return 10 * gpu.major + gpu.minor


def processors(device: int) -> int:
    return properties(device).multi_processor_count


def architecture(capability: int) -> str:
    """The compile target. From Hopper on, the `a` targets hold the instructions we need."""
    if capability < 80:
        raise KernelError(f"This GPU is sm_{capability}; the kernels need sm_80 (Ampere) or later")
    return f"sm_{capability}{'a' if capability >= 90 else ''}"


@functools.cache
def _context(device: int) -> tuple[Any, int]:
    gpu = checked(api().cuDeviceGet(device), f"finding device {device}")
    context = checked(api().cuDevicePrimaryCtxRetain(gpu), f"opening device {device}")
    return context, int(context)


def is_current(device: int) -> bool:
    """The tensors' device need not be the current one, and a new thread has no context at all."""
    return int(api().cuCtxGetCurrent()[1]) == _context(device)[1]


@contextlib.contextmanager
def made_current(device: int) -> Iterator[None]:
    pushed = None
    try:
        if not is_current(device):
            pushed = api().cuCtxPushCurrent(_context(device)[0])
            checked(pushed, f"entering device {device}")
        yield
    finally:
        if pushed is not None and not pushed[0]:
            api().cuCtxPopCurrent()
