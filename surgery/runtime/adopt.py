"""Gives a stock module a subclass of the same name, by which diffusers finds the blocks to compile."""

import functools
from typing import Any, Protocol

from torch import nn

from surgery.engine.precision import Precision
from surgery.runtime import diffusers_private

BINDING = "_binding"


class Binding(Protocol):
    """Runs in place of a module's `forward`. It does not refer to the module: a cycle would hold weights."""

    precision: Precision

    def forward(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any: ...


class Adopted(nn.Module):
    stock_class: Any
    mixins: tuple[type, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, (self.stock_class, self.mixins), self.__getstate__()


class Bound(nn.Module):
    """Marks a class whose `forward` is its binding's."""


class BoundBlock(Bound):
    pass


def adopt(module: Any, *mixins: type, binding: Binding | None = None) -> None:
    """`mixins` come before the stock class. With a `binding`, one of them is `Bound`."""
    stock: Any
    stock, earlier = (
        (module.stock_class, module.mixins) if isinstance(module, Adopted) else (type(module), ())
    )
    module.__class__ = _subclass(stock, (*mixins, *earlier))
    if binding is not None:
        setattr(module, BINDING, binding)


def binding_of(module: Any) -> Any:
    return getattr(module, BINDING, None)


def stock_forward(module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    # Not through the stock class: torch.compile cannot look into one that is marked `allow_in_graph`.
    return super(Adopted, module).forward(*args, **kwargs)


@functools.cache
def _subclass(stock: Any, mixins: tuple[type, ...]) -> Any:
    @functools.wraps(stock.forward)  # context parallelism reads the arguments' names
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._binding.forward(self, args, kwargs)

    members = {"__module__": __name__, "stock_class": stock, "mixins": mixins}
    if any(issubclass(mixin, Bound) for mixin in mixins):
        members["forward"] = forward
    kind = type(stock.__name__, (*mixins, Adopted, stock), members)
    if BoundBlock in mixins:
        diffusers_private.register_like(kind, stock)
    return kind


def _blank(stock: type, mixins: tuple[type, ...]) -> Any:
    return object.__new__(_subclass(stock, mixins))
