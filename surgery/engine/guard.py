"""Tells whether a module is still the one that was bound, recorded or captured.

Walking the modules takes too long for every call. So the walk is done once, and leaves flat lists of
containers and of their copies, which are compared without a Python loop.
"""

import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from surgery import torch_private

# Of the attributes that every module has, these have no bearing on a call, or are watched in another way.
_UNWATCHED = frozenset(vars(nn.Module())) - {"training"}
# These are never called, so only their members count.
_CONTAINERS: dict[type, str] = {
    **dict.fromkeys((nn.ModuleList, nn.ModuleDict), torch_private.CHILDREN),
    **dict.fromkeys((nn.ParameterList, nn.ParameterDict), torch_private.PARAMETERS),
}
Settings = Callable[[nn.Module], tuple[str, ...] | None]


@torch.compiler.assume_constant_result
def is_patched(kind: type, method: str = "forward") -> bool:
    """Whether that method of the class, or of one that it inherits from, has been replaced from outside."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    own = [vars(base)[method] for base in kind.__mro__ if method in vars(base)]
    found = (*own, *map(inspect.unwrap, own))  # a patch may hide in one of torch's decorators
    homes = (getattr(function, "__globals__", {}).get("__name__", "") for function in found)
    return any(home.partition(".")[0] not in packages for home in homes)


def has_other_forward(module: nn.Module) -> bool:
    """Whether this one module has been given a `forward` of its own."""
    # Removing a hook leaves the original method behind as an instance attribute.
    return (
        "forward" in module.__dict__ and getattr(module.forward, "__func__", None) is not type(module).forward
    )


class KnowsItsState(nn.Module):
    """A module of ours, which spares the guard some looks."""

    settings: tuple[str, ...] = ()  # the only attributes that bear on a call

    def sources(self) -> tuple[str, ...]:
        """The parameters of which it keeps derived copies, so that a write to one of them is a change."""
        return ()


class _Entries:
    """Entries of many dicts, to be read all at once."""

    def __init__(self) -> None:
        self.owners: list[Any] = []
        self.keys: list[Any] = []

    def add(self, owner: Any, key: Any) -> None:
        self.owners.append(owner)
        self.keys.append(key)

    def read(self) -> list[Any]:
        return list(map(operator.getitem, self.owners, self.keys))


class _Places:
    """Where some tensors lie. It is replaced whole, so neither a thread nor an error finds it half made."""

    def __init__(self, tensors: _Entries, sources: _Entries, on_freed: Callable[[], None] | None) -> None:
        self._tensors, self._sources, values = tensors, sources, tensors.read()
        self.has_lost_a_tensor = not all(isinstance(value, Tensor) for value in values)
        self._plain = [type(value) in (Tensor, nn.Parameter) for value in values]
        self.are_all_plain = all(self._plain)
        plain = list(itertools.compress(values, self._plain))
        # A kernel takes a scalar on the CPU as a constant.
        self._scalar = [tensor.is_cpu and not tensor.ndim for tensor in plain]
        self._scalar = self._scalar if any(self._scalar) else []
        self._then = None if self.has_lost_a_tensor else self._now()
        # Once freed, an address may come back as another tensor's.
        self.freed: list[bool] = []
        note = functools.partial(_note_freed, self.freed, on_freed)
        others = [x for x in values if isinstance(x, Tensor) and type(x) not in (Tensor, nn.Parameter)]
        self._references = [weakref.ref(x, note) for x in (*map(Tensor.untyped_storage, plain), *others)]

    def changed(self) -> bool:
        try:
            return bool(self.freed) or self._now() != self._then
        except (TypeError, RuntimeError, LookupError):  # one has become something else
            return True

    def _now(self) -> tuple[list, ...]:
        plain = list(itertools.compress(self._tensors.read(), self._plain))
        return (
            list(map(Tensor.data_ptr, plain)),
            list(map(torch_private.version, self._sources.read())),
            list(map(Tensor.item, itertools.compress(plain, self._scalar))),
        )


class Guard:
    """Watches every attribute of every module below `root`, their classes' code, and where their tensors lie.

    It looks into lists, sets and dicts, and one level into an object with a public name, such as an attention
    processor. It keeps no weight alive, and not `root` either, which may own it as the attribute `owner`.
    `settings_of` may know the only attributes of a foreign module that bear on a call.
    """

    def __init__(self, root: nn.Module, owner: str = "", settings_of: Settings = lambda module: None) -> None:
        self._settings, self._tensors, self._sources = _Entries(), _Entries(), _Entries()
        self._present = _Entries()  # parameters that binding has counted on
        self._sized: list[Any] = []
        self._objects: list[Any] = []
        self._root = {name: value for name, value in vars(root).items() if name != owner}
        self._root_size = len(vars(root))
        self._watch_module(root, self._root, None)
        for module in itertools.islice(root.modules(), 1, None):
            if members := _CONTAINERS.get(type(module)):
                self._watch(vars(module), members)
            else:
                self._objects.append(module)
                self._watch_module(module, vars(module), settings_of(module))
        self._kinds = [type(root), *map(type, self._objects)]
        bases = {base for kind in set(self._kinds) for base in kind.__mro__}
        self._methods = [(base, "forward" if issubclass(base, nn.Module) else "__call__") for base in bases]
        self._code = list(itertools.starmap(getattr, self._methods))
        self._sizes = list(map(len, self._sized))
        self._values = [_frozen(value) for value in self._settings.read()]
        # A number equals a tensor of that value, which could later be overwritten.
        self._numbers = [type(value) is float for value in self._values]
        self.watch_tensors()

    def _watch_module(
        self, module: nn.Module, state: dict[str, Any], settings: tuple[str, ...] | None
    ) -> None:
        self._sized += state, *(state[name] for name in torch_private.HOOK_TABLES)
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        names = {name for name in torch_private.MEMBER_TABLES if state[name] or is_container}
        if isinstance(module, KnowsItsState):
            names |= state.keys() & {*module.settings, "forward"}
            for name in module.sources():
                self._sources.add(torch_private.parameters(module), name)
        else:
            names |= state.keys() - _UNWATCHED if settings is None else state.keys() & {*settings, "forward"}
            for name, tensor in torch_private.parameters(module).items():
                if tensor is not None:
                    self._present.add(torch_private.parameters(module), name)
        for name in names:
            value = state[name]
            self._watch(state, name)
            is_object = hasattr(value, "__dict__") and not isinstance(value, type | Tensor | dict | nn.Module)
            if is_object and name[0] != "_" and name != "forward":
                self._objects.append(value)
                self._watch_dict(vars(value))

    def _watch_dict(self, owner: dict) -> None:
        self._sized.append(owner)
        for key in owner:
            self._watch(owner, key)

    def _watch(self, owner: Any, key: Any) -> None:
        value = owner[key]
        (self._tensors if isinstance(value, Tensor) else self._settings).add(owner, key)
        if isinstance(value, dict):
            self._watch_dict(value)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, Tensor | dict | list):
                    self._watch(value, index)

    def modules_changed(self, root: nn.Module) -> bool:
        state = vars(root)
        try:
            return (
                self.places.has_lost_a_tensor
                or len(state) != self._root_size
                or not self._root.items() <= state.items()
                or self._sizes != list(map(len, self._sized))
                or self._values != (values := self._settings.read())
                or Tensor in map(type, itertools.compress(values, self._numbers))
                or type(None) in map(type, self._present.read())
                or self._code != list(itertools.starmap(getattr, self._methods))
                or self._kinds != [type(root), *map(type, self._objects)]
            )
        except (RuntimeError, ValueError, LookupError):  # an array has been replaced, or an entry deleted
            return True

    def watch_tensors(self, on_freed: Callable[[], None] | None = None) -> None:
        """Takes the tensors to be where they are now."""
        self.places = _Places(self._tensors, self._sources, on_freed)

    def tensors_changed(self) -> bool:
        return self.places.changed()

    def fetchers(self) -> list[Callable[[], Any]]:
        """For each tensor, a function that returns it."""
        entries = zip(self._tensors.owners, self._tensors.keys, strict=True)
        return [functools.partial(operator.getitem, owner, key) for owner, key in entries]


def _frozen(value: Any) -> Any:
    return value.copy() if isinstance(value, list | set) else value


def _note_freed(freed: list[bool], on_freed: Callable[[], None] | None, reference: Any) -> None:
    freed.append(True)
    if on_freed is not None:
        on_freed()
