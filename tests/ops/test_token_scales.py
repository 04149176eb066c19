"""Activation scales that are computed for each token: by the norm, or by a pass of their own."""

import pytest
import torch

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.norm import Norm, norm
from surgery.ops.quantize_tokens import MAX_WIDTH, quantize_tokens
from surgery.ops.records import Store
from surgery.ops.store import dequantize
from tests.ops.compare import DTYPES, assert_equal, both, error, modulation, moved, normal, opcheck

gpu = pytest.mark.gpu
every_format = pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
ROUNDING = {"e4m3": 0.03, "nvfp4": 0.105}  # of normal data


def uneven(batch, tokens, width, dtype=torch.bfloat16):
    """Tokens of many sizes. The first has one value 1,000 times the others' RMS, and the last is zero."""
    x = normal(batch, tokens, width).float()
    x[0, 0, 5] = 1000
    x *= torch.logspace(1, -3, tokens)[:, None]
    x[-1, -1] *= tokens == 1
    return x.to(dtype)


@every_format
def test_no_token_saturates_or_vanishes(device, format):
    x = uneven(2, 9, 3072) * torch.tensor([1e-12, 1e20])[:, None, None].bfloat16()
    found = dequantize(moved(quantize_tokens(x.to(device), format), "cpu"), 3072)
    torch.testing.assert_close(found.abs().amax(-1), x.abs().amax(-1).float(), rtol=1e-6, atol=0)
    assert not found[-1, -1].any()
    for row, exact in zip(found.flatten(0, 1)[:-1], x.flatten(0, 1), strict=False):
        assert error(row[16:], exact[16:]) < ROUNDING[format]  # beside the outlier's block


@gpu
@every_format
@pytest.mark.parametrize(
    ("batch", "tokens", "width", "dtype"),
    [(1, 1, 16, DTYPES[0]), (2, 77, 336, DTYPES[1]), (1, 129, 3072, DTYPES[0]), (2, 40, 15360, DTYPES[0])],
)
def test_is_bit_exact(format, batch, tokens, width, dtype):
    x = uneven(batch, tokens, 2 * width, dtype)[..., :width]
    assert_equal(*both(quantize_tokens, x, format))


@every_format
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_and_no_other(device, format, value):
    x = normal(1, 5, 1536)
    x[0, 2, 1400] = value
    found = dequantize(moved(quantize_tokens(x.to(device), format), "cpu"), 1536)
    assert found.isfinite().all(-1)[0].tolist() == [True, True, False, True, True]


@every_format
@pytest.mark.parametrize(("tokens", "width"), [(77, 336), (1560, 3072)])
def test_the_norm_stores_what_the_pass_would(device, format, tokens, width):
    how = Norm("layer_norm", 1e-6, modulation=modulation(2, width), shift=3, scale=4)
    x = uneven(2, tokens if device == "cuda" else 9, width)
    found = moved(norm(*moved((x, how, Store(format)), device)), "cpu")
    assert_equal(found, quantize_tokens(found.dense, format))
    alone = moved(norm(*moved((x, how, Store(format, dense=False)), device)), "cpu")
    assert_equal(alone, found._replace(dense=None))


@gpu
def test_a_graph_computes_the_scales_when_it_is_replayed():
    x = normal(1, 130, 1536).cuda()
    quantize_tokens(x, "e4m3")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = quantize_tokens(x, "e4m3")
    x *= 1000
    graph.replay()
    assert_equal(moved(captured, "cpu"), quantize_tokens(x.cpu(), "e4m3"))


@gpu
def test_what_cannot_compute_them_says_so():
    with pytest.raises(KernelError, match="sees whole rows"):
        activation(normal(1, 4, 64).cuda(), Store("e4m3"))
    with pytest.raises(KernelError, match=f"up to {MAX_WIDTH} columns"):
        quantize_tokens(normal(1, 1, MAX_WIDTH + formats.BLOCK).cuda(), "e4m3")


def test_opcheck(device):
    x = normal(1, 129, 128).to(device)
    out = Store("e4m3", dense=False).allocate(x, x.shape, x.dtype)
    out.codes.zero_(), out.token_scales.zero_()
    assert opcheck("quantize_tokens", x, out)
