import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.norm import MAX_WIDTH, Norm, norm
from surgery.ops.records import DENSE, Epilogue, Modulation, Residual, Store
from tests.ops.compare import (
    DTYPES,
    FORMS,
    assert_agree,
    assert_rounds_alike,
    both,
    modulation,
    moved,
    normal,
    opcheck,
    store_for,
)

gpu = pytest.mark.gpu
KINDS = ("layer_norm", "rms_norm")


def adaln(rows, kind="layer_norm", **affine):
    return Norm(kind, 1e-6, modulation=rows, shift=3, scale=4, **affine)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("affine", [(), ("weight",), ("weight", "bias")], ids=str)
def test_it_is_the_block_formula(device, kind, affine):
    # The offset tells the two kinds apart, and the small row shows where `eps` goes.
    x, rows = 0.7 + normal(2, 9, 336), modulation(2, 336)
    x[0, 0] *= 1e-3
    vectors = {name: 1 + 0.2 * normal(336, seed=seed) for seed, name in enumerate(affine)}
    found = norm(*moved((x, adaln(rows, kind, **vectors), DENSE), device)).dense.cpu()

    y = x.double() - (x.double().mean(-1, keepdim=True) if kind == "layer_norm" else 0)
    y = y / (y.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    y = y * vectors.get("weight", 1) + vectors.get("bias", 0)
    _, _, _, shift, scale, _ = (rows.values.double() + formats.from_bits(rows.table)).chunk(6, 1)
    assert_rounds_alike(found, (y * scale + shift).bfloat16())


def test_a_small_modulation_survives_its_one(device):
    x, table = normal(1, 64, 1536), formats.to_bits(torch.tensor([[0.0], [1.0]]).expand(2, 1536))
    rows = Modulation(torch.tensor([[[0.0], [1e-3]]]).expand(1, 2, 1536).bfloat16().contiguous(), table)
    out = norm(
        *moved((x, Norm("layer_norm", 1e-6, modulation=rows, shift=0, scale=1), DENSE), device)
    ).dense.cpu()
    plain = F.layer_norm(x.double(), [1536], eps=1e-6)
    assert (out * plain).sum() / plain.square().sum() == pytest.approx(1.001, abs=1e-4)


@gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [16, 336, 1536, 3072, 5120])
def test_adaln_matches_the_reference(form, width):
    store = store_for(form, 8.0)
    for batch, tokens in ((1, 1), (1, 77), (2, 127), (1, 129), (1, 1560)):
        x, rows = normal(batch, tokens, width), modulation(batch, width)
        assert_agree(*both(norm, x, adaln(rows), store))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("site", ["affine", "per token", "FP32 rows", "RMS with a weight"])
def test_each_site_matches_the_reference(site, form, dtype):
    store, width = store_for(form, 8.0, dense=True), 3072
    x = normal(2, 900, width, dtype=dtype)[:, 33:]
    weight, bias = 1 + 0.2 * normal(width).float(), normal(width, seed=1).float()
    how = {
        "affine": lambda: Norm("layer_norm", 1e-6, weight, bias),
        "per token": lambda: adaln(modulation(2, 867, width, dtype=dtype)),
        "FP32 rows": lambda: adaln(modulation(2, width, dtype=torch.float32, table=False)),
        "RMS with a weight": lambda: Norm("rms_norm", 1e-6, weight.to(dtype)),
    }[site]()
    assert_agree(*both(norm, x, how, store))


@gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [336, 5120])
def test_degenerate_rows(kind, form, width):
    x, store = normal(1, 6, width), store_for(form, 8.0, dense=True)
    x[0, 0], x[0, 2], x[0, 3, 0] = 0, 300 + 4 * x[0, 2], 3e4
    if kind == "layer_norm":  # RMSNorm would give ones, and so put the modulation on rounding ties
        x[0, 1] = 3.0
    x[0, 4, :16] = 0
    found, expected = both(norm, x, adaln(modulation(1, width), kind), store)
    assert found.dense.isfinite().all()
    assert_agree(found, expected)


@gpu
def test_offsets_are_64_bit():
    how, store = moved((adaln(modulation(1, 15360)), store_for("nvfp4", dense=True)), "cuda")
    x = torch.empty(2, 75600, 2 * 15360, dtype=torch.bfloat16, device="cuda")[..., 15360:].normal_()
    found, tail = norm(x, how, store), norm(x[1:, -160:], how, store)
    for a, b in zip(found[:2], tail[:2], strict=True):
        assert torch.equal(a[1:, -160:], b)
    assert torch.equal(found.block_scales[-256:], tail.block_scales)


@gpu
def test_wrong_tensors_are_refused():
    x = normal(2, 4, 64).cuda()
    with pytest.raises(KernelError, match="modulation"):
        norm(x, moved(adaln(modulation(2, 3, 64)), "cuda"), DENSE)
    with pytest.raises(KernelError, match="The norm's weight should be"):
        norm(x, Norm("rms_norm", 1e-6, x[0, 0, :32]), DENSE)
    with pytest.raises(KernelError, match="widths up to"):
        norm(x.new_zeros(1, 1, MAX_WIDTH + 16), Norm("layer_norm", 1e-6), DENSE)


def test_opcheck(device):
    x, how, store = moved((normal(1, 129, 336), adaln(modulation(1, 336)), store_for("nvfp4")), device)
    out = store.allocate(x, x.shape, x.dtype)
    out.codes.zero_(), out.block_scales.zero_()
    assert opcheck("norm", x, how, out)


def rms(x, weight):
    return torch.rms_norm(x.float(), x.shape[2:], weight.float(), 1e-5)


@pytest.mark.parametrize("shift", [None, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_offsets_are_added_to_the_weight_and_the_scale(device, shift, dtype):
    x, weight, values = normal(2, 77, 336), 0.2 * normal(336, dtype=dtype), 0.3 * normal(2, 6, 336)
    how = Norm("rms_norm", 1e-5, weight, None, Modulation(values), shift, 4, weight_offset=1, scale_offset=1)
    expected = rms(x, weight.float() + 1) * (1 + values[:, None, 4].float())
    expected = expected if shift is None else expected + values[:, None, 3]
    assert_rounds_alike(norm(*moved((x, how), device), Store()).dense.cpu(), expected.to(x.dtype))


@pytest.mark.parametrize("squash", [None, "tanh", "sigmoid"])
def test_it_ends_a_residual_branch(device, squash):
    y, stream, weight = normal(2, 601, 336), normal(2, 700, 336)[:, 99:], 1 + 0.2 * normal(336)
    values = 2 * normal(2, 4, 336).float()
    gate = getattr(values, squash)() if squash else values
    rows = Modulation(values) if squash else None
    how = Norm("rms_norm", 1e-5, weight, None, rows, None, 1, squash=squash, stream=stream)
    expected = stream + rms(y, weight) * (gate[:, None, 1] if squash else 1)
    assert_rounds_alike(norm(*moved((y, how), device), Store()).dense.cpu(), expected.to(y.dtype))


@pytest.mark.parametrize(
    ("sets", "indices", "dtype"), [(1, 1, torch.int64), (2, 2, torch.int32), (2, 1, torch.int64)]
)
def test_each_token_picks_its_rows_in_the_norm_and_in_the_gate(device, sets, indices, dtype):
    x, rows = normal(2, 1201, 336), modulation(sets, 5, 336, dtype=torch.float32)
    picks = torch.randint(5, (indices, 1201), generator=torch.Generator().manual_seed(0), dtype=dtype)
    picks[:, :900] = 2  # a block meets the same pick again, and then others
    for_each = rows._replace(values=rows.values[torch.arange(sets)[:, None], picks].expand(2, -1, -1, -1))
    picked = rows._replace(picks=picks)
    how = Norm("layer_norm", 1e-6, None, None, picked, 3, 4)
    found = norm(*moved((x, how), device), Store()).dense.cpu()
    assert_rounds_alike(found, how._replace(modulation=for_each).applied_to(x))
    found = activation(
        moved(x, device), Store(), moved(Epilogue(None, Residual(x, picked, 5, "tanh")), device)
    )
    assert_rounds_alike(found.dense.cpu(), (x + x * for_each.row(5).tanh()).to(x.dtype))
