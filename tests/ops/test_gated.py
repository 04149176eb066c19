import pytest
import torch
import torch.nn.functional as F

from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.gated import gated
from surgery.ops.records import DENSE, Store
from surgery.ops.store import dequantize
from tests.ops.compare import DTYPES, FORMS, assert_agree, error, moved, normal, store_for
from tests.ops.gemm_cases import SWIGLU, poisoned, quantized

SQUASHES = {"silu": F.silu, "sigmoid": torch.sigmoid}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("squash", "dtype", "width"), [("silu", DTYPES[0], 336), ("sigmoid", DTYPES[1], 8208)]
)
def test_it_is_what_pytorch_computes(device, squash, dtype, width, form):
    gate, x = normal(2, 19, 2 * width, dtype=dtype).chunk(2, 2)
    gate[0, 0, :4] = torch.tensor([-6e4, -100, 0, 100])
    store = store_for(form, dense=True)
    found = gated(squash, *moved((gate, x, poisoned(store, x.shape, dtype)), device))
    assert_agree(moved(found, "cpu"), quantized(SQUASHES[squash](gate) * x, store))


def test_halves_take_turns_in_runs_of_64_beside_another_producer(device):
    gate, x = normal(2, 19, 192), normal(2, 19, 192, seed=1)
    turns = torch.cat(
        [part for pair in zip(gate.split(64, 2), x.split(64, 2), strict=True) for part in pair], 2
    )
    store = moved(poisoned(store_for("e4m3", dense=True), (2, 19, 224), x.dtype), device)
    activation(moved(x[..., :32], device), store)
    found = activation(moved(turns, device), store._replace(column=32), SWIGLU)
    expected = quantized(torch.cat([x[..., :32], F.silu(gate) * x], 2), store_for("e4m3", dense=True))
    assert_agree(moved(found, "cpu"), expected)


@pytest.mark.parametrize(("format", "limit"), [("e4m3", 0.04), ("nvfp4", 0.12)])
def test_token_scales_follow_the_gated_rows(device, format, limit):
    gate, x = (
        normal(1, 5, 336),
        normal(1, 5, 336, seed=1) * torch.tensor([1e-4, 1, 0, 1e4, 1]).bfloat16()[:, None],
    )
    found = moved(gated("sigmoid", *moved((gate, x), device), Store(format)), "cpu")
    assert found.token_scales is not None and error(found.dense, gate.sigmoid() * x) < 1e-3
    for row, expected in zip(dequantize(found, 336)[0], found.dense[0], strict=True):
        assert error(row, expected) < limit


@pytest.mark.gpu
def test_wrong_tensors_are_refused():
    x = normal(1, 5, 192).cuda()
    with pytest.raises(KernelError, match="cannot take turns"):
        gated("silu", x, None, DENSE)
    with pytest.raises(KernelError, match="The gated tensor should be"):
        gated("silu", x, x[:, :4], DENSE)
