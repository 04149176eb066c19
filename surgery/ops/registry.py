"""Makes a torch op of a kernel and its reference, so that `torch.compile` can trace a call."""

import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("surgery", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


def launches_directly(x: Tensor) -> bool:
    """Eager CUDA calls skip the dispatcher, which would cost as much as the launch."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, torch.nn.Parameter) and x.is_cuda


class _Argument(NamedTuple):
    """A value that the dispatcher takes, or a record of such, which it gets field by field."""

    name: str
    kind: Any
    optional: bool
    fields: tuple["_Argument", ...]


class Op:
    """`surgery::<name>`, with the signature of `reference`.

    An op returns nothing, and so needs no shape function: it writes into the tensors that `writes` names,
    which the caller allocated.
    """

    def __init__(
        self, name: str, reference: Callable[..., None], launch: Callable[..., None], writes: tuple[str, ...]
    ) -> None:
        self._launch, self._arguments = launch, _arguments_of(reference, "", False)
        declared = (
            f"{_SCHEMA_TYPES[leaf.kind]}{f'(w{index}!)' * (leaf.name in writes)}{'?' * leaf.optional} "
            + leaf.name.replace(".", "_")
            for index, leaf in enumerate(_leaves(self._arguments))
        )
        _LIBRARY.define(f"{name}({', '.join(declared)}) -> ()")
        _LIBRARY.impl(name, lambda *flat: reference(*_rebuilt(self._arguments, iter(flat))), "CPU")
        _LIBRARY.impl(name, lambda *flat: launch(*_rebuilt(self._arguments, iter(flat))), "CUDA")
        torch.library.register_fake(f"surgery::{name}", lambda *flat: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.surgery, name).default

    def __call__(self, first: Any, *rest: Any) -> None:
        """`first` is a tensor, or a record that begins with one. It decides the device."""
        if launches_directly(first[0] if isinstance(first, tuple) else first):
            self._launch(first, *rest)
        else:
            self.dispatch(first, *rest)

    def dispatch(self, *values: Any) -> None:
        with torch.no_grad():
            self._op(*_flattened(self._arguments, values))


def _arguments_of(annotated: Any, prefix: str, optional: bool) -> tuple[_Argument, ...]:
    arguments = []
    for name, hint in typing.get_type_hints(annotated).items():
        if name != "return":
            kind, *none = typing.get_args(hint) or [hint]
            absent = optional or bool(none)
            fields = () if kind in _SCHEMA_TYPES else _arguments_of(kind, f"{prefix}{name}.", absent)
            arguments.append(_Argument(prefix + name, kind, absent, fields))
    return tuple(arguments)


def _leaves(arguments: tuple[_Argument, ...]) -> Iterator[_Argument]:
    for argument in arguments:
        yield from _leaves(argument.fields) if argument.fields else [argument]


def _flattened(arguments: tuple[_Argument, ...], values: Any) -> list[Any]:
    flat: list[Any] = []
    for index, argument in enumerate(arguments):
        value = None if values is None else values[index]
        flat += _flattened(argument.fields, value) if argument.fields else [value]
    return flat


def _rebuilt(arguments: tuple[_Argument, ...], flat: Iterator[Any]) -> list[Any]:
    values = []
    for argument in arguments:
        if not argument.fields:
            values.append(next(flat))
            continue
        fields = _rebuilt(argument.fields, flat)
        absent = argument.optional and all(field is None for field in fields)
        values.append(None if absent else argument.kind(*fields))
    return values
