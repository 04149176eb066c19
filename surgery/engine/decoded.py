"""A tensor that stock code expects but that exists only in another form, like a packed `weight`."""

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


def decoded(decode: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    if torch.compiler.is_compiling():  # the compiler drops the decoding if nothing reads the values
        return decode().to(device, dtype)
    return DecodedTensor(decode, shape, dtype, device)


class DecodedTensor(Tensor):
    """Has a shape, a dtype and a device, and takes no memory until it is read.

    Loaders look only at those three. An operation on it decodes it. A write is refused, through a view too.
    """

    decode: Callable[[], Tensor]
    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, decode: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: Any) -> Any:
        tensor = torch_private.tensor_without_storage(cls, shape, dtype, device)
        tensor.decode = decode
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    data: Any = property(Tensor.detach, refuse_merging)

    def dense(self) -> Tensor:
        return self.decode().to(self.device, self.dtype).contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """In a file it has no values. A packed layer needs none, and any other refuses it."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta").__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, (first, *rest) = kwargs or {}, args
        if any(isinstance(written, cls) for written in torch_private.written_arguments(func, args, kwargs)):
            refuse_merging()
        if func is torch.ops.aten.detach.default:
            return cls(first.decode, first.shape, first.dtype, first.device)
        if func.is_view and (whole := func.decompose(*args, **kwargs)) is not NotImplemented:
            return whole  # one that may copy, such as `reshape`, comes here whole in inference mode
        if not func.is_view:
            args, kwargs = torch_private.tree_map_only(cls, cls.dense, (args, kwargs))
            return func(*args, **kwargs)

        def view(index: int, like: Tensor) -> Tensor:
            def decode() -> Tensor:
                return torch_private.tree_leaves(func(first.dense(), *rest, **kwargs))[index]

            return cls(decode, like.shape, like.dtype, first.device)

        shapes = func(torch.empty(first.shape, dtype=first.dtype, device="meta"), *rest, **kwargs)
        return view(0, shapes) if isinstance(shapes, Tensor) else [view(*pair) for pair in enumerate(shapes)]
