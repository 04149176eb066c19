"""The arithmetic of recipes, which is a small part of Python's. docs/checkpoints.md lists it."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitOr: lambda first, second: first or second,
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "len": len,
    "log2": math.log2,
    "max": max,
    "min": min,
    "range": lambda *bounds: list(range(*bounds)),
}


@dataclass(frozen=True)
class Terms:
    """What the names in an expression stand for."""

    values: Mapping[str, Any]
    sizes: Mapping[str, str]  # further expressions

    def with_values(self, **values: Any) -> "Terms":
        return replace(self, values={**self.values, **values})

    def size(self, expression: str) -> int:
        """Null and false are 0."""
        return int(self.value(expression) or 0)

    def shape(self, expressions: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(map(self.size, expressions))

    def value(self, expression: str) -> Any:
        return self._evaluate(_parsed(expression))

    def _evaluate(self, node: ast.expr) -> Any:
        value = self._evaluate
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self.value(self.sizes[name]) if name in self.sizes else self.values[name] or 0
            case ast.List(items):
                return list(map(value, items))
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                return _OPERATORS[type(operation)](value(left), value(right))
            case ast.IfExp(condition, then, otherwise):
                return value(then if value(condition) else otherwise)
            case ast.Call(ast.Name(function), arguments):
                return _FUNCTIONS[function](*map(value, arguments))
            case ast.Subscript(collection, key):
                entries = value(collection)  # the keys of a JSON table are strings
                return entries[str(value(key)) if isinstance(entries, dict) else value(key)]
        raise SyntaxError(f"A recipe cannot compute {ast.unparse(node)}.")


@functools.cache
def _parsed(expression: str) -> ast.expr:
    return ast.parse(re.sub(r"(?<=[a-z])\.([0-9]+)", r"[\1]", expression), mode="eval").body
