"""`gemm="auto"` believes no time of a rival whose result differs."""

from types import SimpleNamespace

import pytest
import torch

from surgery.errors import KernelError
from surgery.ops.gemm import agreement, product_reference, tuning
from surgery.ops.gemm.problem import Call
from surgery.ops.records import DENSE, PLAIN
from surgery.ops.store import write_reference
from tests.ops.gemm_cases import ROUTES, linear, make_case, make_store, move

BF16 = torch.bfloat16
TILE = (0, slice(2100, 2228), slice(128, 256))  # in the second band of rows that is compared


def method(name, spoil=lambda y: y):
    def run(call):
        if (y := spoil(product_reference(call.x, call.weight))) is not None:
            write_reference(y.to(BF16), call.out)

    return SimpleNamespace(name=name, run=run)


def in_one_tile(change):
    def spoil(y):
        y[TILE] = change(y[TILE])
        return y

    return spoil


@pytest.fixture(params=[None, "e4m3", "nvfp4"])
def call(request):
    torch.manual_seed(0)
    x, weight = make_case(ROUTES[0], (1, 2300, 64), 336, BF16)
    x.codes[0, 7] = 0x7F  # a NaN that is the model's own
    store = DENSE if request.param is None else make_store(request.param)
    return Call(
        x, weight, None, PLAIN, store.allocate(x.codes, (1, 2300, 400), BF16)._replace(column=64), BF16
    )


def test_rounding_is_no_disagreement(call):
    agreement.require(call, method("first"), method("other", lambda y: y + 2e-3 * torch.randn_like(y)))


@pytest.mark.parametrize(
    "spoil",
    [
        in_one_tile(lambda y: y.roll(1, 0)),
        in_one_tile(lambda y: y * torch.nan),
        lambda y: 1.5 * y,
        lambda y: None,
    ],
    ids=["a wrong tile", "a tile of NaN", "a wrong scale", "nothing written"],
)
def test_a_wrong_result_is_named(call, spoil):
    with pytest.raises(KernelError, match="'first' and 'faulty' disagree"):
        agreement.require(call, method("first"), method("sound"), method("faulty", spoil))


@pytest.mark.gpu
def test_a_quick_and_wrong_library_is_not_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_choices", {})
    monkeypatch.setattr("surgery.ops.gemm.cublas.run", lambda product, out: out.zero_())
    with pytest.raises(KernelError, match="'cublas' disagree"):
        linear(*move(make_case(ROUTES[0], (1, 1100, 192), 512, BF16), "cuda"), BF16)
    assert not tuning.choices()
