"""Reads JSON from strangers, within limits, and turns plain data into typed records."""

import dataclasses
import functools
import json
import reprlib
import stat
import types
import typing
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

from surgery.checkpoint.files import limits
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, fault

Record = TypeVar("Record")
LFS_POINTER = b"version https://git-lfs"
FETCH_LFS = "Run `git lfs pull` in the clone, or fetch the files with `hf download`."
_field_types = functools.cache(typing.get_type_hints)


def open_file(path: Path) -> BinaryIO:
    """Opens a regular file. A pipe or a device would block, or never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise fault(path, None, "This is not a regular file.", DOWNLOAD_AGAIN)
        return path.open("rb")
    except FileNotFoundError:
        cause = "The link points to nothing." if path.is_symlink() else "The file is missing."
        raise fault(path, None, cause, DOWNLOAD_AGAIN) from None
    except (OSError, ValueError) as error:
        cause = f"The file cannot be read: {getattr(error, 'strerror', error)}."
        raise fault(path, None, cause, "Check its path and permissions.") from None


def read_limited(path: Path, limit: int) -> bytes:
    with open_file(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise fault(path, None, f"The file is over the limit of {limit:,} bytes.", "Use the original file.")
    if data.startswith(LFS_POINTER):
        raise fault(path, None, "This is a Git LFS pointer, not the file itself.", FETCH_LFS)
    return data


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_limited(path, limits.CONFIG_BYTES), path, "The file")


def check_json(path: Path) -> None:
    """For a file that only another library uses, such as a tokenizer's. That may take a second."""
    data = read_limited(path, limits.VOCABULARY_BYTES)
    try:
        json.loads(data)
    except (ValueError, RecursionError) as error:
        raise fault(path, None, f"The file is not valid JSON: {error}.", DOWNLOAD_AGAIN) from None


def json_encoding(path: Path) -> str:
    """diffusers and transformers read only "utf-8", which has no byte order mark."""
    with open_file(path) as file:
        return json.detect_encoding(file.read(4))


def require_plain_utf8(path: Path) -> None:
    if json_encoding(path) != "utf-8":
        cause = "The file has a byte order mark or is not UTF-8, and diffusers cannot read that."
        raise fault(path, None, cause, "Save it as UTF-8 without the mark.")


def parse_json(data: bytes | str, file: Path, what: str) -> dict[str, Any]:
    """A JSON object. `what` names it at the start of a sentence."""
    too_deep = fault(file, None, f"{what} nests deeper than the limit of {limits.NESTING}.", DOWNLOAD_AGAIN)
    try:
        value = json.loads(data, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise fault(file, None, f"{what} is not valid JSON: {error}.", DOWNLOAD_AGAIN) from None
    if not isinstance(value, dict):
        raise fault(file, None, f"{what} is not a JSON object.", DOWNLOAD_AGAIN)
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {brief(key)} appears twice")
        found[key] = value
    return found


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="ascii")


def brief(value: object) -> str:
    """A `repr` that stays short whatever the value."""
    return repr(value[:120]) if isinstance(value, str) else reprlib.repr(value)


class SchemaError(ValueError):
    """Plain data does not have the form of a record."""


def parse(kind: type[Record], value: object, where: str) -> Record:
    """Builds the dataclass `kind` from plain data, refusing unknown keys and wrong types."""
    if not isinstance(value, dict):
        raise SchemaError(f"{where} should be a table, found {brief(value)}")
    hints = _field_types(kind)  # type: ignore[arg-type]
    for key in value:
        if key not in hints:
            raise SchemaError(f"{where} has the unknown key {brief(key)}")
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise SchemaError(f"{where} lacks the key {field.name!r}")
    return kind(**{key: _convert(hints[key], item, f"{where}.{key}") for key, item in value.items()})


def _member(members: tuple[Any, ...], value: object) -> Any:
    """The member of a union that `value` should be: its record for a table, else its words or its first."""
    if isinstance(value, dict) and (record := next(filter(dataclasses.is_dataclass, members), None)):
        return record
    words = [word for kind in members if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
    return Literal[tuple(words)] if words else members[0]


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return parse(kind, value, where)
    if origin in (types.UnionType, typing.Union):
        return value if type(value) in arguments else _convert(_member(arguments, value), value, where)
    if origin is Literal:
        if value in arguments:
            return value
        expected = "one of " + ", ".join(arguments)
    elif origin is tuple:
        if isinstance(value, list | tuple) and (arguments[-1] is ... or len(value) == len(arguments)):
            return tuple(_convert(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
        expected = "a list" if arguments[-1] is ... else f"a list of {len(arguments)}"
    elif origin is dict:
        if isinstance(value, dict):
            return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
        expected = "a table"
    elif type(value) is kind or (kind is float and type(value) is int and abs(value) < 2**53):
        return kind(value)
    else:
        expected = f"of type {kind.__name__}"
    raise SchemaError(f"{where} should be {expected}, found {brief(value)}")
