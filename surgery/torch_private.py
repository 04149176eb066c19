"""Every private name of PyTorch that the package uses. A new release of torch is checked here first."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_dispatch_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "outside_dispatch_modes",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

outside_function_modes = torch._C.DisableTorchFunction
without_python_dispatch = torch._C._DisableTorchDispatch  # as `outside_dispatch_modes`, for plain tensors
no_torch_function = torch._C._disabled_torch_function_impl
own_attention = torch._C._nn.scaled_dot_product_attention
# Unlike their public forms, these two write into a tensor that the caller allocated.
scaled_mm = torch._scaled_mm
block_scaled_mm = torch._scaled_mm_v2
spin = torch.cuda._sleep

# The entries of a module's `__dict__` that hold its children and tensors, and those that hold its hooks.
CHILDREN, PARAMETERS = "_modules", "_parameters"
MEMBER_TABLES = (CHILDREN, PARAMETERS, "_buffers")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def stream_handle(device: int) -> int:
    """The current stream. `torch.cuda.current_stream` takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def children(module: nn.Module) -> dict[str, Any]:
    """The module's own table. Reading it costs a tenth of reading an attribute."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    """Likewise. Casts and offloading change the table's entries, and never replace the table."""
    return module._parameters


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_global_hooks() -> bool:
    return bool(all_modules._global_forward_pre_hooks or all_modules._global_forward_hooks)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def version(tensor: Tensor) -> int:
    """How often the tensor was written in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def written_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a dispatched operator that it writes to."""
    if not operator._schema.is_mutable:
        return []
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


def tensor_without_storage(kind: Any, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def all_to_all(x: Tensor, group: Any) -> Tensor:
    """Sends `x[i]` to rank `i`, in a way that `torch.compile` can trace."""
    import torch.distributed._functional_collectives as collectives  # not in every build of torch

    received = collectives.all_to_all_single(x.contiguous(), None, None, group)
    return received.wait() if isinstance(received, collectives.AsyncCollectiveTensor) else received


class FollowsCasts(nn.Module):
    """A module whose `dtype` follows casts of the model, even if it has no floating tensor."""

    dtype: torch.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=next(self.parameters()).device)).dtype
        return super()._apply(fn, recurse)
