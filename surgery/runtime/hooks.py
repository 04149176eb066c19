"""Notices when other code expects a module to be called as diffusers calls it.

A fused block passes quantized operands between its modules and never calls some of them. That
is safe under offloading, whose hooks only move tensors. Any other hook reads or changes inputs
and outputs, so the module around it takes the stock route.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

_OFFLOAD_HOOKS = frozenset({"group_offloading", "lazy_prefetch_group_offloading", "layer_execution_tracker"})

Hook = TypeVar("Hook", bound=Callable)
# A parent's table of children, a name in it, and the module that was there after loading.
Slot = tuple[dict, str, nn.Module]


def operand_aware(hook: Hook) -> Hook:
    """Marks a forward hook that understands the fused calls, and so leaves them in place."""
    hook.operand_aware = True  # type: ignore[attr-defined]
    return hook


def is_bare(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else."""
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    return "forward" not in module.__dict__ or _has_own_forward(module)


def is_watched(module: nn.Module) -> bool:
    """Whether anything but offloading sees the inputs or outputs of `module`."""
    if module._forward_hooks or module._forward_pre_hooks:
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(hasattr(hook, "operand_aware") for hook in hooks):
            return True
    if "forward" not in module.__dict__ or _has_own_forward(module):
        return False
    names = diffusers_hooks(module)
    if hasattr(module, "_hf_hook"):
        if type(module._hf_hook).__name__ not in ("AlignDevicesHook", "CpuOffload"):
            return True
    elif not names:
        return True
    return any(name not in _OFFLOAD_HOOKS for name in names)


def diffusers_hooks(module: Any) -> dict[str, Any]:
    return module._diffusers_hook.hooks if "_diffusers_hook" in module.__dict__ else {}


def _has_own_forward(module: nn.Module) -> bool:
    # Removing a hook leaves the original method behind as an instance attribute.
    return getattr(module.forward, "__func__", None) is type(module).forward


def find_slot(root: nn.Module, path: str) -> Slot:
    parent, _, name = path.rpartition(".")
    return root.get_submodule(parent)._modules, name, root.get_submodule(path)


def any_replaced(slots: tuple[Slot, ...]) -> bool:
    for children, name, module in slots:  # noqa: SIM110 (a generator costs more than the checks)
        if children[name] is not module:
            return True
    return False


class Parts:
    """The modules below `owner` that its fused `forward` skips or calls in its own way.

    The children named in `apart` answer for their own hooks and parts. A linear may be replaced,
    as LoRA does, because every call looks it up anew.
    """

    def __init__(self, owner: nn.Module, apart: Iterable[str] = ()) -> None:
        apart = tuple(apart)
        inside = {path: m for path, m in owner.named_modules() if path and path.split(".")[0] not in apart}
        fixed = [path for path, module in inside.items() if not isinstance(module, nn.Linear)]
        self.slots = tuple(find_slot(owner, path) for path in (*fixed, *apart))
        self.modules = tuple(module for module in inside.values() if not isinstance(module, nn.ModuleList))

    def disturbed(self) -> bool:
        for module in self.modules:
            hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
            if hooked and is_watched(module):
                return True
        return any_replaced(self.slots)
