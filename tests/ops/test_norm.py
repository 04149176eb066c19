import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.norm import MAX_WIDTH, norm, residual
from surgery.ops.operand import DENSE, Modulation
from tests.ops.compare import (
    DTYPES,
    FORMS,
    assert_agree,
    assert_rounds_alike,
    both,
    moved,
    normal,
    store_for,
)

gpu = pytest.mark.gpu
ADALN = {"eps": 1e-6, "shift": 3, "scale": 4}


def modulation(*shape, dtype=torch.bfloat16, table=True):
    *leading, width = shape
    ones = torch.tensor([0, 1, 0, 0, 1, 0.0])[:, None]
    values = 0.3 * normal(*leading, 6, width, dtype=dtype)
    if not table:
        return Modulation(values + ones)
    return Modulation(values, formats.to_bits(ones + 0.1 * normal(6, width)))


def test_it_is_the_block_formula(device):
    x, branch, rows = normal(2, 9, 336), normal(2, 9, 336, seed=1), modulation(2, 336)
    options = moved({"modulation": rows, "branch": branch}, device)
    total, out = moved(norm(x.to(device), DENSE, gate=2, **ADALN, **options), "cpu")
    _, _, gate, shift, scale, _ = (rows.values.double() + formats.from_bits(rows.table)).chunk(6, 1)
    assert_rounds_alike(total, (x + branch * gate).bfloat16())
    assert_rounds_alike(out.dense, (F.layer_norm(total.double(), [336], eps=1e-6) * scale + shift).bfloat16())


def test_a_small_modulation_survives_its_one(device):
    x, table = normal(1, 64, 1536), formats.to_bits(torch.tensor([[0.0], [1.0]]).expand(2, 1536))
    rows = Modulation(torch.tensor([[[0.0], [1e-3]]]).expand(1, 2, 1536).bfloat16().contiguous(), table)
    out = norm(x.to(device), DENSE, eps=1e-6, modulation=moved(rows, device), shift=0, scale=1)[1].dense.cpu()
    plain = F.layer_norm(x.double(), [1536], eps=1e-6)
    assert (out * plain).sum() / plain.square().sum() == pytest.approx(1.001, abs=1e-4)


@gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [16, 336, 1536, 3072, 5120])
def test_adaln_matches_the_reference(form, width):
    store = store_for(form, 8.0)
    for batch, tokens in ((1, 1), (1, 77), (2, 127), (1, 129), (1, 1560)):
        x, rows = normal(batch, tokens, width), modulation(batch, width)
        found, expected = both(norm, x, store, modulation=rows, **ADALN)
        assert_agree(found[1], expected[1], store)


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("site", ["wan affine", "wan per token", "flux", "identity"])
def test_gate_and_residual_match_the_reference(site, form, dtype):
    store, width = store_for(form, 8.0, dense=True), 3072
    x, branch = normal(2, 900, width, dtype=dtype)[:, 33:], normal(2, 867, width, dtype=dtype)
    affine = {"weight": 1 + 0.2 * normal(width).float(), "bias": normal(width, seed=1).float()}
    options = {
        "wan affine": lambda: (
            affine | {"eps": 1e-6, "gate": 2, "modulation": modulation(2, width, dtype=dtype)}
        ),
        "wan per token": lambda: ADALN | {"modulation": modulation(2, 867, width, dtype=dtype)},
        "flux": lambda: (
            ADALN | {"gate": 2, "modulation": modulation(2, width, dtype=torch.float32, table=False)}
        ),
        "identity": lambda: {"eps": None, "gate": 5, "modulation": modulation(1, width, dtype=dtype)},
    }[site]()
    found, expected = both(norm, x, store, branch=branch, **options)
    assert torch.equal(found[0], expected[0])
    assert_agree(found[1], expected[1], store)


@gpu
def test_residual_alone_is_exact():
    x, branch = normal(2, 129, 336), normal(2, 129, 336, seed=1)
    assert torch.equal(*both(residual, x, branch, modulation(2, 336), 5))
    assert torch.equal(*both(residual, x, branch))


@gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [336, 5120])
def test_degenerate_rows(form, width):
    x, store = normal(1, 6, width), store_for(form, 8.0, dense=True)
    x[0, 0], x[0, 1], x[0, 2], x[0, 3, 0] = 0, 3.0, 300 + 4 * x[0, 2], 3e4
    x[0, 4, :16] = 0
    found, expected = both(norm, x, store, modulation=modulation(1, width), **ADALN)
    assert found[1].dense.isfinite().all()
    assert_agree(found[1], expected[1], store)


@gpu
def test_offsets_are_64_bit():
    store, rows = moved((store_for("nvfp4", dense=True), modulation(1, 15360)), "cuda")
    x = torch.empty(2, 75600, 2 * 15360, dtype=torch.bfloat16, device="cuda")[..., 15360:].normal_()
    total, found = norm(x, store, branch=x, modulation=rows, **ADALN)
    tail_total, tail = norm(x[1:, -160:], store, branch=x[1:, -160:], modulation=rows, **ADALN)
    for a, b in zip((total, *found[:2]), (tail_total, *tail[:2]), strict=True):
        assert torch.equal(a[1:, -160:], b)
    assert torch.equal(found.block_scales[-256:], tail.block_scales)


@gpu
def test_wrong_tensors_are_refused():
    x = normal(2, 4, 64).cuda()
    with pytest.raises(KernelError, match="modulation"):
        norm(x, DENSE, modulation=moved(modulation(2, 3, 64), "cuda"), **ADALN)
    with pytest.raises(KernelError, match="widths up to"):
        norm(x.new_zeros(1, 1, MAX_WIDTH + 16), DENSE, eps=1e-6)


def test_opcheck(device):
    x, store, rows = moved((normal(1, 129, 336), store_for("nvfp4"), modulation(1, 336)), device)
    out = [None if part is None else part.zero_() for part in store.allocate(x, x.shape, x.dtype)]
    inputs = (x, x.clone(), torch.zeros_like(x), 1e-6, None, None, *rows, 3, 4, 2)
    results = torch.library.opcheck(torch.ops.surgery.norm.default, (*inputs, *out, store.scale, 1.0, 0))
    assert set(results.values()) == {"SUCCESS"}
