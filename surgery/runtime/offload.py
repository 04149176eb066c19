"""Keeps offloading at work inside fused blocks, which do not call the modules that it has hooked."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from surgery.engine.linear import Linear
from surgery.ops.records import DENSE, PLAIN, Epilogue, Operand, Store
from surgery.runtime.diffusers_private import accelerate_hook, diffusers_hooks
from surgery.runtime.hooks import offload_hooks

Hooks = list[tuple[nn.Module, Any]]


def hooks_of(modules: Iterable[nn.Module]) -> Hooks:
    return [(module, hook) for module in modules for hook in offload_hooks(module)]


def with_tensors_of(hooks: Hooks, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` as if it were the `forward` of all the hooked modules."""
    fetched: Hooks = []
    try:
        for module, hook in hooks:
            hook.pre_forward(module)
            fetched.append((module, hook))
        return function(*args, **kwargs)
    finally:
        for module, hook in reversed(fetched):
            hook.post_forward(module, None)


class Fetched(Linear):
    """A linear whose tensors are on the device only while it runs."""

    def __init__(self, inner: Linear, hooks: Hooks) -> None:
        self.inner, self.hooks = inner, hooks
        self.widths, self.shared, self.needs_dense = inner.widths, inner.shared, inner.needs_dense
        self.activation_in_gemm = inner.activation_in_gemm

    def __call__(self, x: Operand, epilogue: Epilogue = PLAIN, to: Store = DENSE) -> Operand:
        return with_tensors_of(self.hooks, self.inner, x, epilogue, to)

    def modulate(self, x: Tensor, table: Tensor | None, silu: bool) -> Tensor:
        return with_tensors_of(self.hooks, self.inner.modulate, x, table, silu)

    def describe(self) -> str:
        return self.inner.describe()


def is_offloaded(model: nn.Module) -> bool:
    return any(
        getattr(accelerate_hook(module), "offload", False) or "group_offloading" in diffusers_hooks(module)
        for module in model.modules()
    )


class LeavesToPinnedMemory(nn.Module):
    """For the large modules outside the blocks.

    Group offloading pins the blocks' weights, but in every step sends these to fresh pageable memory and
    back. Half a gigabyte of that can take a fifth as long as the step itself.
    """

    def to(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Only a call on this very module gets here: moving the whole model does not."""
        source = next(self.parameters()).device
        if source.type != "cuda" or args != (torch.device("cpu"),) or kwargs != {"non_blocking": False}:
            return super().to(*args, **kwargs)
        super().to("cpu", non_blocking=True)  # such copies land in torch's cache of pinned memory
        torch.cuda.current_stream(source).synchronize()
        return self
