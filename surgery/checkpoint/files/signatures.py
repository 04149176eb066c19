"""What the installed diffusers offers, read from its source text, since importing it imports torch."""

import ast
import functools
import importlib.util
import math
import re
from dataclasses import dataclass
from pathlib import Path

_SCALARS = {"bool": "true or false", "int": "an integer", "float": "a finite number", "str": "a string"}
_WORDS = re.compile(r"Literal\[(?:'\w+'(?:, )?)+\]")


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str]  # the names in its annotation, and "None" if that is its default
    required: bool
    choices: tuple[str, ...] = ()  # those of a `Literal`, and its default

    @property
    def is_setting(self) -> bool:
        return bool(self.types & _SCALARS.keys()) and self.types <= {*_SCALARS, "None"}

    def expectation(self, value: object) -> str:
        """What the value of a setting should have been, or nothing if it is fine."""
        if self.choices and isinstance(value, str):
            return "" if value in self.choices else f"one of {', '.join(self.choices)}"
        kind = "None" if value is None else type(value).__name__
        fine = kind in self.types or (kind == "int" and "float" in self.types)
        if not self.is_setting or (fine and (not isinstance(value, float) or math.isfinite(value))):
            return ""
        return " or ".join(words for name, words in _SCALARS.items() if name in self.types)


def parameter(annotation: str, default: str | None) -> Parameter:
    """From the source text of both. `default` is None if there is none."""
    choices = re.findall(r"'(\w+)'", f"{annotation} {default}") if _WORDS.search(annotation) else []
    annotation = _WORDS.sub("str", annotation)
    names = set(re.findall(r"\w+", annotation.replace("Optional", "None").replace("NoneType", "None")))
    names -= {"typing", "Union", "class"}
    names |= {"None"} if default == "None" else set()
    return Parameter(frozenset(names), default is None, tuple(dict.fromkeys(choices)))


def diffusers_folder() -> Path | None:
    spec = importlib.util.find_spec("diffusers")
    return next(map(Path, (spec.submodule_search_locations if spec else None) or []), None)


@functools.cache
def exported_names() -> frozenset[str]:
    """The names that `diffusers` exports. Empty if its source is not installed."""
    folder = diffusers_folder()
    if folder is None or not (file := folder / "__init__.py").is_file():
        return frozenset()
    return frozenset(re.findall(r'"(\w+)"', file.read_text(encoding="utf-8")))


@functools.cache
def constructor(name: str) -> dict[str, Parameter] | None:
    """The parameters of a pipeline or scheduler. None if it inherits them, or takes any keyword."""
    folder, opening = diffusers_folder(), f"\nclass {name}(".encode()
    pattern = "schedulers/scheduling*.py" if "Scheduler" in name else "pipelines/**/pipeline*.py"
    paths = list(folder.glob(pattern)) if folder else []
    for path in sorted(paths, key=lambda path: path.parent.name[:3] != name[:3].lower()):
        if opening not in (source := path.read_bytes()):
            continue
        classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
        for node in (node for found in classes if found.name == name for node in found.body):
            if isinstance(node, ast.FunctionDef) and node.name == "__init__" and not node.args.kwarg:
                arguments, given = node.args.args[1:], [ast.unparse(value) for value in node.args.defaults]
                defaults = [None] * (len(arguments) - len(given)) + given
                return {
                    one.arg: parameter(ast.unparse(one.annotation) if one.annotation else "", default)
                    for one, default in zip(arguments, defaults, strict=True)
                }
    return None
