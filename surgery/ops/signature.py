"""An op's signature, read from its annotations. Records are taken apart, down to tensors and constants."""

import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


class _Argument(NamedTuple):
    name: str  # a record's fields are named after it: out_codes
    kind: Any
    optional: bool
    fields: tuple["_Argument", ...]


class Signature:
    """Two functions are written out as source, like a dataclass's methods: loops would cost a launch's time.

    flatten(*arguments)   the tensors and constants, as the dispatcher takes them
    describe(*arguments)  a key of all but the addresses; a zero and the addresses; and their low bits
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._arguments = _arguments_of(function, "", False)
        self._leaves = list(_leaves(self._arguments))
        names, addresses = [leaf.name for leaf in self._leaves], _addresses(self._arguments)
        self.flatten = self._define("flatten", *_unpacking(self._arguments), f"return {', '.join(names)},")
        self.describe = self._define(
            "describe",
            *_describing(self._arguments),
            f"return {_key(self._arguments)}, (0, {', '.join(addresses)}), ({' | '.join(addresses)}) & 15",
        )

    def _define(self, name: str, *body: str) -> Callable[..., Any]:
        head = f"def {name}({', '.join(argument.name for argument in self._arguments)}):"
        scope: dict[str, Any] = {"__name__": __name__}
        exec("\n    ".join([head, *body]), scope)
        return scope[name]

    def tensors(self, *arguments: Any) -> list[Tensor | None]:
        flat = zip(self._leaves, self.flatten(*arguments), strict=True)
        return [value for leaf, value in flat if leaf.kind is Tensor]

    def rebuild(self, flat: tuple) -> list[Any]:
        """The inverse of `flatten`."""
        return _rebuilt(self._arguments, iter(flat))

    def schema(self, written: tuple[str, ...]) -> str:
        declared = []
        for index, (name, kind, optional, _) in enumerate(self._leaves):
            declared.append(
                f"{_SCHEMA_TYPES[kind]}{f'(w{index}!)' * (name in written)}{'?' * optional} {name}"
            )
        return ", ".join(declared)


def _arguments_of(annotated: Any, prefix: str, optional: bool) -> tuple[_Argument, ...]:
    arguments = []
    for name, hint in typing.get_type_hints(annotated).items():
        if name != "return":
            kind, *none = typing.get_args(hint) or [hint]
            absent = optional or bool(none)
            fields = () if kind in _SCHEMA_TYPES else _arguments_of(kind, f"{prefix}{name}_", absent)
            arguments.append(_Argument(prefix + name, kind, absent, fields))
    return tuple(arguments)


def _leaves(arguments: tuple[_Argument, ...]) -> Iterator[_Argument]:
    for argument in arguments:
        yield from _leaves(argument.fields) if argument.fields else [argument]


def _unpacking(arguments: tuple[_Argument, ...]) -> Iterator[str]:
    for name, _, optional, fields in arguments:
        if fields:
            absent = f"{(None,) * len(fields)} if {name} is None else " * optional
            yield f"{', '.join(field.name for field in fields)}, = {absent}{name}"
            yield from _unpacking(fields)


def _describing(arguments: tuple[_Argument, ...]) -> Iterator[str]:
    """Replaces each tensor and record by its part of the key. An absent record costs one test."""
    for argument in arguments:
        name, kind, optional, fields = argument
        if fields:
            unpacked = f"{', '.join(field.name for field in fields)}, = {name}"
            lines = [unpacked, *_describing(fields), f"{name} = {_key(fields)}"]
        elif kind is Tensor:
            layout = "{0} = {0}.shape, {0}.is_contiguous() or {0}.stride(), {0}.dtype, {0}.get_device()"
            lines = [f"{name}_at = {name}.data_ptr()", layout.format(name)]
        else:
            continue
        if optional:
            yield from (f"if {name} is None: {' = '.join([*_addresses((argument,)), '0'])}", "else:")
        yield from (f"{'    ' * optional}{line}" for line in lines)


def _key(arguments: tuple[_Argument, ...]) -> str:
    return f"({', '.join(argument.name for argument in arguments)},)"


def _addresses(arguments: tuple[_Argument, ...]) -> list[str]:
    return [f"{leaf.name}_at" for leaf in _leaves(arguments) if leaf.kind is Tensor]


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
