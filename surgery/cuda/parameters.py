"""A kernel's parameters as a C struct with named fields, and the fields that all kernels share."""

import ctypes
from collections.abc import Iterator
from typing import Any

from torch import Tensor

POINTER, INTEGER, FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float


def structure(name: str, /, **fields: Any) -> Any:
    """A `ctypes.Structure`, laid out as C++ does it. Fields that a call leaves out are zero."""
    members: list[tuple[str, Any]] = []
    end, widest = 0, 1

    def pad_to(alignment: int) -> int:
        if missing := -end % alignment:
            members.append((f"_padding{end}", ctypes.c_ubyte * missing))
        return end + missing

    for field, kind in fields.items():
        alignment = getattr(kind, "alignment", ctypes.alignment(kind))
        end, widest = pad_to(alignment) + ctypes.sizeof(kind), max(widest, alignment)
        members.append((field, kind))
    pad_to(widest)
    # Without slots, a misspelt field would become a new attribute.
    return type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": (), "members": fields})


def walk(kind: Any, path: str = "", start: int = 0) -> Iterator[tuple[str, int, Any]]:
    """The dotted name, offset and type of each field, those of inner structs included."""
    for field, member in kind.members.items():
        offset = start + getattr(kind, field).offset
        if hasattr(member, "members"):
            yield from walk(member, f"{path}{field}.", offset)
        else:
            yield path + field, offset, member


# `Rows` in common.cuh.
Rows = structure("Rows", data=POINTER, batch_stride=INTEGER, token_stride=INTEGER)


def rows(tensor: Tensor | None) -> Any:
    """`Rows` of a `[B, S, K]` whose last dimension is contiguous."""
    if tensor is None:
        return Rows()
    batch_stride, token_stride, _ = tensor.stride()
    return Rows(tensor.data_ptr(), batch_stride, token_stride)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
