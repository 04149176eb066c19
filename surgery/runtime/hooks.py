"""Notices when other code expects a module to be called as diffusers calls it.

A fused block reads its modules' tensors, and calls few of them. Offloading is fine with that, since its hooks
only move tensors. Any other hook reads or changes inputs and outputs, so its module has to be called.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from surgery import torch_private
from surgery.engine.guard import has_other_forward, is_patched
from surgery.runtime.diffusers_private import accelerate_hook, diffusers_hooks

_OFFLOAD_HOOKS = ("group_offloading", "lazy_prefetch_group_offloading", "layer_execution_tracker")


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's own `forward` and nothing else."""
    return not (torch_private.has_hooks(module) or has_other_forward(module) or is_patched(type(module)))


def is_watched(module: nn.Module) -> bool:
    """Whether anything but offloading sees the inputs or outputs of `module`."""
    if torch_private.has_hooks(module) or is_patched(type(module)):
        return True
    if not has_other_forward(module):
        return False
    names, hook = diffusers_hooks(module), accelerate_hook(module)
    if hook is not None and type(hook).__name__ not in ("AlignDevicesHook", "CpuOffload"):
        return True
    if (hook is None and not names) or any([name not in _OFFLOAD_HOOKS for name in names]):
        return True
    return not torch.compiler.is_compiling() and _has_patch_among_hooks(module)


def _has_patch_among_hooks(module: nn.Module) -> bool:
    """Each hook wraps the `forward` that it found in a `partial` of its library's own."""
    forward: Any = module.forward
    while isinstance(forward, functools.partial):
        home = getattr(inspect.unwrap(forward.func), "__globals__", {}).get("__name__", "")
        if not home.startswith(("diffusers.", "accelerate.")):
            return True
        forward = getattr(forward, "__wrapped__", None)
    return getattr(forward, "__func__", None) is not type(module).forward


def offload_hooks(module: nn.Module) -> list[Any]:
    """Those of a module that is not watched, the outermost first."""
    hook = accelerate_hook(module)
    return [*([] if hook is None else [hook]), *reversed(list(diffusers_hooks(module).values()))]
