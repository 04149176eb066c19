"""Tells whether a module is still the one that was bound, recorded or captured.

Walking the modules takes too long for every call. So the walk is done once, and leaves flat lists of
containers and of their copies, which are compared without a Python loop.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from surgery import torch_private

_EVERY_MODULES = frozenset(vars(nn.Module())) - {torch_private.CHILD_TABLE, *torch_private.HOOK_TABLES}


@torch.compiler.assume_constant_result
def is_patched(kind: type, method: str = "forward") -> bool:
    """Whether that method of the class, or of one that it inherits from, has been replaced from outside."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    found = (vars(base)[method] for base in kind.__mro__ if method in vars(base))
    homes = (getattr(function, "__globals__", {}).get("__name__", "") for function in found)
    return any(home.partition(".")[0] not in packages for home in homes)


def has_other_forward(module: nn.Module) -> bool:
    """Whether this one module has been given a `forward` of its own."""
    # Removing a hook leaves the original method behind as an instance attribute.
    return (
        "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward
    )


class Guard:
    """Watches every attribute of every module below `root`, their classes' code, and where their tensors lie.

    It looks into lists, sets and dicts, and one level into an object with a public name, such as an attention
    processor. It keeps no weight alive, and not `root` either, which may own it as the attribute `owner`.
    """

    def __init__(self, root: nn.Module, owner: str = "") -> None:
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._tables: list[dict] = []  # where tensors are, or may come to be
        self._objects: list[Any] = [module for module in root.modules() if module is not root]
        self._root = {name: value for name, value in vars(root).items() if name != owner}
        self._root_size = len(vars(root))
        self._watch_attributes(self._root)
        for module in list(self._objects):
            self._remember(vars(module))
            self._watch_attributes(vars(module))
        self._kinds = [type(root), *map(type, self._objects)]
        bases = {base for kind in set(self._kinds) for base in kind.__mro__}
        methods = [
            (vars(base), name) for base in bases for name in ("forward", "__call__") if name in vars(base)
        ]
        self._methods = tuple(zip(*methods, strict=True))
        self._code = list(map(operator.getitem, *self._methods))
        self.watch_tensors()

    def _watch_attributes(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name in torch_private.TENSOR_TABLES:
                self._tables.append(value)
            elif name in _EVERY_MODULES:
                continue
            elif name == torch_private.CHILD_TABLE or name in torch_private.HOOK_TABLES:
                self._remember(value)
            elif isinstance(value, Tensor):
                self._tables.append(state)
            elif isinstance(value, dict | list | set | tuple):
                self._watch_container(value)
            elif (
                name[0] != "_"
                and name != "forward"
                and hasattr(value, "__dict__")
                and not isinstance(value, type)
            ):
                self._objects.append(value)
                self._remember(vars(value))

    def _watch_container(self, container: Any) -> None:
        if not isinstance(container, tuple):
            self._remember(container)
        if isinstance(container, dict):
            self._tables.append(container)
        for item in container.values() if isinstance(container, dict) else container:
            if isinstance(item, dict | list | set | tuple):
                self._watch_container(item)

    def _remember(self, container: Any) -> None:
        self._containers.append(container)
        self._copies.append(dict(container) if isinstance(container, dict) else container.copy())

    def modules_changed(self, root: nn.Module) -> bool:
        state = vars(root)
        try:
            return (
                len(state) != self._root_size
                or not self._root.items() <= state.items()
                or self._copies != self._containers
                or self._kinds != [type(root), *map(type, self._objects)]
                or self._code != list(map(operator.getitem, *self._methods))
            )
        except (RuntimeError, ValueError, KeyError):  # an array has been replaced, or a method deleted
            return True

    def watch_tensors(self, on_freed: Callable[[], None] | None = None) -> None:
        """Takes the tensors to be where they are now."""
        values = self._values()
        self._types = list(map(type, values))
        self._plain = [type(value) in (Tensor, nn.Parameter) for value in values]
        plain = list(itertools.compress(values, self._plain))
        # Packed tensors have derived copies, and a kernel takes a scalar on the CPU as a constant.
        self._counted = [not tensor.is_floating_point() and not tensor.is_inference() for tensor in plain]
        self._scalar = [tensor.is_cpu and not tensor.ndim for tensor in plain]
        self._places = self._places_of(values)
        others = [
            v for v, plain in zip(values, self._plain, strict=True) if isinstance(v, Tensor) and not plain
        ]
        self.has_only_plain_tensors = not others
        # Once freed, an address may come back as another tensor's.
        self._freed: list[bool] = []
        note = functools.partial(_note_freed, self._freed, on_freed)
        self._references = [weakref.ref(x, note) for x in (*map(Tensor.untyped_storage, plain), *others)]

    def tensors_changed(self) -> bool:
        values = self._values()
        return (
            bool(self._freed)
            or list(map(type, values)) != self._types
            or self._places_of(values) != self._places
        )

    def fetchers(self) -> list[Callable[[], Tensor]]:
        """For each tensor, a function that returns it."""
        places = ((table, name) for table in self._tables for name in table)
        return [
            functools.partial(table.__getitem__, name)
            for table, name in itertools.compress(places, self._plain)
        ]

    def _values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), self._tables)))

    def _places_of(self, values: list[Any]) -> tuple[list, ...]:
        plain = list(itertools.compress(values, self._plain))
        return (
            list(map(Tensor.data_ptr, plain)),
            list(map(torch_private.count_of_writes, itertools.compress(plain, self._counted))),
            list(map(Tensor.item, itertools.compress(plain, self._scalar))),
        )


def _note_freed(freed: list[Any], on_freed: Callable[[], None] | None, reference: Any) -> None:
    freed.append(True)
    if on_freed is not None:
        on_freed()
