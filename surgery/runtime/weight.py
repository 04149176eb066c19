"""The `weight` that a packed linear shows to diffusers, PEFT and users."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from surgery.errors import OptionError


def refuse_merging(*args: Any, **kwargs: Any) -> NoReturn:
    raise OptionError(
        "Packed weights cannot be changed, so a LoRA cannot be fused into them: rounding to 4 bits would "
        "erase it. Leave it loaded, where it runs as a side branch, and set its strength with set_adapters()."
    )


class DecodedWeight(Tensor):
    """Has the shape, dtype and device of the dense weight, and takes no memory until it is read.

    Loaders look only at those three. An operation on it decodes the layer; a write is refused.
    """

    decode: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        decode: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "DecodedWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.decode = decode
        return weight

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func is torch.ops.aten.detach.default:  # also what `.data` calls
            return cls(first.decode, first.shape, first.dtype, first.device)
        if func._schema.is_mutable and isinstance((kwargs or {}).get("out", first), cls):
            refuse_merging()
        args, kwargs = tree_map_only(
            cls, lambda weight: weight.decode().to(weight.dtype), (args, kwargs or {})
        )
        return func(*args, **kwargs)
