"""Parameter structs: their layout, and the build's check that each has a twin in the CUDA source."""

import ctypes

import pytest
import torch

from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, Rows, rows, structure, walk
from surgery.cuda.tensor_map import TensorMap
from surgery.errors import KernelError
from surgery.ops.expand import Expansion

FIELDS = Expansion.members


def test_fields_lie_where_cpp_puts_them():
    kind = structure("Params", first=FLOAT, x=Rows, second=FLOAT, map=TensorMap, last=FLOAT)
    assert [(name, at) for name, at, _ in walk(kind)] == [
        ("first", 0),
        ("x.data", 8),
        ("x.batch_stride", 16),
        ("x.token_stride", 24),
        ("second", 32),
        ("map", 64),
        ("last", 192),
    ]
    assert ctypes.sizeof(kind) == 256


def test_rows_are_a_views_address_and_strides():
    whole = torch.empty(2, 5, 48, dtype=torch.bfloat16)
    found = rows(whole[:, 1:, 16:32])
    assert (found.data, found.batch_stride, found.token_stride) == (whole.data_ptr() + 2 * 64, 240, 48)


def build(fields):
    parameters = structure("Params", **fields)
    return Kernel("expand.cu", "expand", parameters, threads=256, TO_E4M3=1, SCALED=0).compile(90)


def renamed(**names):
    return {names.get(name, name): kind for name, kind in FIELDS.items()}


def test_the_true_fields_build():
    assert build(FIELDS).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (renamed(rows="width", width="rows"), 'static assertion failed with "width"'),
        (renamed(out="result"), 'no member "result"'),
        (FIELDS | {"rows": ctypes.c_int32}, 'static assertion failed with "rows"'),
        ({name: kind for name, kind in FIELDS.items() if name != "strips"}, r"sizeof\(Params\) == 56"),
    ],
    ids=["swapped", "misnamed", "too narrow", "missing"],
)
def test_other_fields_fail_the_build(fields, message):
    with pytest.raises(KernelError, match=message):
        build(fields)


def test_a_value_of_the_wrong_kind_is_refused():
    kind = structure("Params", x=Rows, out=POINTER, count=INTEGER)
    for fields in ({"x": 16}, {"out": 0.5}, {"count": Rows()}):
        with pytest.raises(TypeError):
            kind(**fields)
