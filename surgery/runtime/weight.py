"""The `weight` that a packed linear shows to diffusers, PEFT and users."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from surgery import torch_private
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
    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        decode: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "DecodedWeight":
        weight = torch_private.tensor_without_storage(cls, shape, dtype, device)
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
        if any(
            isinstance(written, cls) for written in torch_private.written_arguments(func, args, kwargs or {})
        ):
            refuse_merging()
        args, kwargs = torch_private.tree_map_only(
            cls, lambda weight: weight.decode().to(weight.dtype), (args, kwargs or {})
        )
        return func(*args, **kwargs)
