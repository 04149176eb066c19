import pytest
import torch

from surgery import formats
from surgery.ops import gemm_dispatch, gemm_hopper, gemm_tuning
from surgery.ops.gemm import linear
from surgery.ops.operand import Modulation
from tests.ops.compare import assert_equal, poison
from tests.ops.gemm_cases import check, make_case, make_low_rank, make_store, move, poisoned, taped_pair

gpu = pytest.mark.gpu
ROUTE = ("e4m3", "nvfp4")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def hopper_wins(monkeypatch):
    def choose(shape, candidates):
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs Hopper")
        return next(name for name in candidates if name.startswith("hopper"))

    torch.manual_seed(0)
    monkeypatch.setattr(gemm_dispatch, "_plans", {})
    monkeypatch.setattr(gemm_tuning, "choose", choose)


@pytest.mark.parametrize(("rows", "channels"), [(4608, 3072), (1536, 3072), (1560, 5120), (32760, 13824)])
def test_tilings_fill_the_last_wave(rows, channels):
    tokens = gemm_hopper.tiling_for(132, rows, channels).tokens
    waves = -(-(-(-rows // tokens) * channels // 128) // 132)
    assert rows * channels / (waves * 132 * tokens * 128) > 0.89


@gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("rows", [1, 77, 129, 1560])
def test_segments_and_a_padded_depth(rows, dtype):
    check("cuda", *make_case(ROUTE, (1, rows, 336), 384, dtype, gains=(1.0, 3.0, 0.2)), dtype)
    check("cuda", *make_case(("e4m3", "fp8"), (1, rows, 256), 384, dtype, bias=False), dtype)


@gpu
@pytest.mark.parametrize("form", ["e4m3", "nvfp4"])
def test_gelu_stores_at_a_column(form):
    store = poisoned(make_store(form, dense=True), (2, 77, 128 + 256), BF16)._replace(column=128)
    x, weight = make_case(ROUTE, (2, 77, 256), 256, BF16)
    found, expected = (
        linear(*move((x, weight), "cuda"), BF16, gelu=True, store=move(store, "cuda"), fuse_epilogue=fused)
        for fused in (True, False)
    )
    assert_equal(found, expected)
    check("cuda", x, weight, BF16, gelu=True, store=make_store(form))


@gpu
@pytest.mark.parametrize("rows", [(1,), (2,), (2, 150)])
@pytest.mark.parametrize("gate_dtype", [BF16, torch.float32])
def test_gate_and_residual(rows, gate_dtype):
    x, weight = make_case(ROUTE, (rows[0], 150, 256), 256, BF16)
    table = formats.to_bits(torch.randn(6, 256)) if gate_dtype == BF16 else None
    options = {
        "residual": torch.randn(rows[0], 160, 256).to(BF16)[:, 10:],
        "modulation": Modulation(torch.randn(*rows, 6, 256).to(gate_dtype), table),
    }
    check("cuda", x, weight, BF16, gate=5, **options)
    check("cuda", x, weight, BF16, residual=options["residual"])


@gpu
@pytest.mark.parametrize("tokens", range(64, 257, 16))
def test_every_tiling_equals_the_triton_kernel(monkeypatch, tokens):
    # Several tiles a block, so that the rings wrap and the epilogue overlaps the next product.
    monkeypatch.setattr(gemm_hopper, "tiling_for", lambda *_: gemm_hopper.Tiling(tokens, 2))
    x, weight = move(make_case(ROUTE, (1, 4100, 1152), 3072, BF16), "cuda")
    expected = linear(x, weight, BF16, backend="triton")
    for _ in range(5):
        poison()
        assert_equal(linear(x, weight, BF16), expected)


@gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("rank", "parts", "channels"), [(8, 1, 256), (64, 3, 384), (136, 3, 768)])
def test_low_rank_term_joins_the_accumulator(dtype, rank, parts, channels):
    x, weight = make_case(ROUTE, (2, 2700, 256), channels, dtype)
    low_rank = make_low_rank(2, 2700, channels, rank, parts, dtype)
    check("cuda", x, weight, dtype, low_rank=low_rank)
    check("cuda", x, weight, dtype, low_rank=low_rank, gelu=True, store=make_store("e4m3"))


@gpu
@pytest.mark.parametrize("rows", [1, 8200])  # a few blocks with no time to spare; several tiles a block
@pytest.mark.parametrize(("channels", "depth"), [(128, 16), (384, 336), (3072, 4112)])
def test_a_taped_product_expands_the_next_weight(rows, channels, depth):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    expected, replay, launches = taped_pair(rows, channels, depth)
    assert launches == 3
    for _ in range(3):
        poison()
        torch.testing.assert_close(replay(), expected, rtol=0, atol=0)
