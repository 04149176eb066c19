import functools

import pytest
import torch

from surgery import formats
from surgery.ops.activation import activation
from surgery.ops.expand import expand
from surgery.ops.gemm import hopper
from surgery.ops.records import Modulation
from tests.ops import gemm_cases
from tests.ops.compare import assert_equal, poison
from tests.ops.gemm_cases import (
    GELU,
    added_to,
    make_case,
    make_low_rank,
    make_store,
    make_uncalibrated_case,
    move,
    poisoned,
    recorded_products,
)
from tests.support.gpu import needs_hopper

gpu = pytest.mark.gpu
ROUTE = ("e4m3", "nvfp4")
BF16 = torch.bfloat16
check = functools.partial(gemm_cases.check, backend="fixed")
linear = functools.partial(gemm_cases.linear, backend="fixed")


@pytest.fixture(autouse=True)
def launches(request, monkeypatch):
    """The tilings launched. A GPU test fails if the fixed rule never came to the Hopper kernel."""
    torch.manual_seed(0)
    on_gpu = request.node.get_closest_marker("gpu")
    if on_gpu:
        needs_hopper()
    tilings, launch = [], hopper.Tiling.launch

    def noted(tiling, *call):  # returns nothing, so no launch is kept and every call comes here
        tilings.append(tiling)
        launch(tiling, *call)

    monkeypatch.setattr(hopper.Tiling, "launch", noted)
    yield tilings
    assert tilings or not on_gpu


@pytest.mark.parametrize(("rows", "channels"), [(4608, 3072), (1536, 3072), (1560, 5120), (32760, 13824)])
def test_tilings_fill_the_last_wave(rows, channels):
    tokens = hopper.tiling_for(132, rows, channels).tokens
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
    case = move((x, weight), "cuda")
    found = linear(*case, BF16, epilogue=GELU, to=move(store, "cuda"))
    assert_equal(found, activation(linear(*case, BF16).dense, move(store, "cuda"), GELU))
    check("cuda", x, weight, BF16, epilogue=GELU, to=make_store(form))


@gpu
@pytest.mark.parametrize("rows", [(1,), (2,), (2, 150)])
@pytest.mark.parametrize("gate_dtype", [BF16, torch.float32])
def test_gate_and_residual(rows, gate_dtype):
    x, weight = make_case(ROUTE, (rows[0], 150, 256), 256, BF16)
    table = formats.to_bits(torch.randn(6, 256)) if gate_dtype == BF16 else None
    stream = torch.randn(rows[0], 160, 256).to(BF16)[:, 10:]
    gates = Modulation(torch.randn(*rows, 6, 256).to(gate_dtype), table)
    check("cuda", x, weight, BF16, epilogue=added_to(stream, gates, 5))
    check("cuda", x, weight, BF16, epilogue=added_to(stream))


@gpu
@pytest.mark.parametrize("tokens", range(64, 257, 16))
def test_every_tiling_equals_the_triton_kernel(monkeypatch, launches, tokens):
    from surgery.ops.gemm import select

    # Several tiles a block, so that the rings wrap and the epilogue overlaps the next product.
    monkeypatch.setattr(select, "_choice", select._choice.__wrapped__)
    monkeypatch.setattr(hopper, "tiling_for", lambda *_: hopper.Tiling(tokens, 2))
    x, weight = move(make_case(ROUTE, (1, 4100, 1152), 3072, BF16), "cuda")
    expected = linear(x, weight, BF16, backend="triton")
    for _ in range(5):
        poison()
        assert_equal(linear(x, weight, BF16), expected)
    assert launches == [(tokens, 2)] * 5


@gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("rank", "parts", "channels"), [(8, 1, 256), (64, 3, 384), (136, 3, 768)])
def test_low_rank_term_joins_the_accumulator(dtype, rank, parts, channels):
    x, weight = make_case(ROUTE, (2, 2700, 256), channels, dtype)
    low_rank = make_low_rank(2, 2700, channels, rank, parts, dtype)
    check("cuda", x, weight, dtype, low_rank=low_rank)
    check("cuda", x, weight, dtype, low_rank=low_rank, epilogue=GELU, to=make_store("e4m3"))


@gpu
@pytest.mark.parametrize("tokens", [64, 192, 208, 256])
def test_token_and_row_scales_over_several_tiles(monkeypatch, tokens):
    from surgery.ops.gemm import select

    monkeypatch.setattr(select, "_choice", select._choice.__wrapped__)
    monkeypatch.setattr(hopper, "tiling_for", lambda *_: hopper.Tiling(tokens, 2))
    x, weight = make_uncalibrated_case(("e4m3", "fp8"), (2, 2050, 336), 2304, BF16)
    check("cuda", x, weight, BF16)
    check("cuda", x, weight, BF16, low_rank=make_low_rank(2, 2050, 2304, 8, 3, BF16))


@gpu
@pytest.mark.parametrize("rows", [1, 8200])  # a few blocks with no time to spare; one that carries both
@pytest.mark.parametrize(("channels", "depth"), [(128, 16), (384, 336), (3072, 4112)])
def test_a_recorded_product_expands_later_weights(rows, channels, depth):
    expected, replay, steps = recorded_products(rows, channels, depth)
    assert steps == 4
    for with_nans in (False, True, False):
        poison()
        torch.testing.assert_close(replay(poisoned=with_nans), expected, rtol=0, atol=0)


def any_width_stays_packed(monkeypatch):
    from surgery.ops.gemm import select

    monkeypatch.setattr(select, "_choice", select._choice.__wrapped__)
    monkeypatch.setattr(hopper, "_PACKED_SHARE", 0)
    monkeypatch.setattr(select.expand, "launch", lambda *_: pytest.fail("the weight was expanded beforehand"))


def with_expansion(weight):
    return weight._replace(expanded=expand(weight.codes, weight.block_scales, torch.uint8))


@gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((1, 1, 16), 128),
        ((1, 77, 336), 384),
        ((2, 64, 1216), 256),
        ((1, 129, 3072), 768),
        ((2, 128, 704), 36864),
    ],
    ids=["one step", "padded, no cluster", "half a last step", "the larger tile", "several tiles a block"],
)
def test_a_weight_expanded_in_the_kernel_gives_the_same_bits(monkeypatch, shape, channels, dtype):
    x, weight = move(make_case(ROUTE, shape, channels, dtype), "cuda")
    resident = with_expansion(weight)
    any_width_stays_packed(monkeypatch)
    expected = linear(x, resident, dtype)
    for _ in range(3):
        poison()
        assert_equal(linear(x, weight, dtype), expected)


@gpu
@pytest.mark.parametrize("calibrated", [True, False])
def test_every_epilogue_beside_an_expansion_in_the_kernel(monkeypatch, calibrated):
    x, weight = (make_case if calibrated else make_uncalibrated_case)(ROUTE, (2, 50, 336), 512, BF16)
    stream, gates = torch.randn(2, 50, 512).to(BF16), Modulation(torch.randn(2, 6, 512))
    any_width_stays_packed(monkeypatch)
    check("cuda", x, weight, BF16, epilogue=GELU, to=make_store("e4m3"))
    for epilogue in (gemm_cases.SWIGLU, added_to(stream, gates, 5), added_to(stream, gates, 5, "tanh")):
        check("cuda", x, weight, BF16, epilogue=epilogue)
