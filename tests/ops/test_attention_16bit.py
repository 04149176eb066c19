import pytest
import torch
import torch.nn.functional as F

from surgery.errors import KernelError
from surgery.ops import selftest
from surgery.ops.activation import activation
from tests.ops.compare import DTYPES, assert_equal, error, moved, normal, poison, store_for
from tests.ops.test_attention import attend, exact
from tests.support.gpu import needs_hopper

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper(request):
    if request.node.get_closest_marker("gpu"):
        needs_hopper()


def check(q, k, v):
    """About as exact as PyTorch's own kernel, and in no row far off."""
    q, k, v = moved((q, k, v), "cuda")
    poison()
    found, expected = attend("bf16", q, k, (v,)).dense, exact(q, k, v)
    heads = (x.contiguous().unflatten(-1, (-1, 128)).transpose(1, 2) for x in (q, k, v))
    stock = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    eps = torch.finfo(q.dtype).eps
    assert error(found, expected) <= max(1.1 * error(stock, expected), 0.35 * eps)
    rows = (found - expected).unflatten(-1, (-1, 128)).norm(dim=-1)
    assert (rows <= 2 * eps * expected.unflatten(-1, (-1, 128)).norm(dim=-1)).all()


def test_the_reference_and_its_place_in_the_self_test():
    q, k, v = normal(2, 50, 3 * 256).chunk(3, -1)
    assert error(attend("bf16", q, k, (v,)).dense, exact(q, k, v)) < 0.002
    sound = selftest.attention_check(torch.bfloat16, "bf16", 128, False)
    with pytest.raises(KernelError, match="stock_attention=True"):
        selftest.verify(sound._replace(kernel=lambda *x: 1.02 * sound.reference(*x)), torch.device("cpu"))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"),
    [(1, 1, 1, 1), (2, 2, 77, 129), (1, 2, 130, 512), (3, 5, 1300, 3), (2, 24, 700, 650), (1, 5, 8321, 300)],
)
def test_strided_and_ragged(dtype, batch, heads, queries, keys):
    q = normal(batch, queries, 2 * heads * 128, dtype=dtype)[..., heads * 128 :]
    check(q, *normal(batch, keys, 2 * heads * 128, dtype=dtype, seed=1).chunk(2, -1))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("slope", [-60, -1, 1, 5, 60])
def test_scores_that_rise_or_fall_along_the_keys(dtype, slope):
    # By up to `slope` nats every 128 keys, and otherwise in each row: the level has to follow, or must not.
    q, k, v = normal(1, 2000, 3 * 128, dtype=dtype).chunk(3, -1)
    q[..., 0], k[..., 0] = torch.linspace(0, slope, 2000), torch.arange(2000) / 128**0.5
    check(q, k, v)


@gpu
@pytest.mark.parametrize("keys", [77, 200])
def test_queries_are_read_before_the_next_set_lands(keys):
    # With so few keys, the copy of a block's next queries is already waiting for their place.
    check(normal(1, 1560, 5120), *normal(1, keys, 2 * 5120, seed=1).chunk(2, -1))


@gpu
def test_no_drift_over_75600_keys():
    check(0.3 * normal(1, 128, 128), normal(1, 75600, 128), 3 + normal(1, 75600, 128, seed=1))


@gpu
def test_a_nan_stays_in_its_row():
    q, k, v = normal(1, 300, 3 * 128 * 70).cuda().chunk(3, -1)  # more sets of queries than SMs
    q[0, 5, 0] = torch.nan
    found = attend("bf16", q, k, (v,)).dense.isnan()
    assert found[0, 5, :128].all() and found.sum() == 128


@gpu
@pytest.mark.parametrize("form", ["e4m3", "nvfp4"])
def test_stores_what_the_quantizer_would(form):
    q, k, v = normal(2, 333, 3 * 256).cuda().chunk(3, -1)
    store, rest = moved(store_for(form, 0.6), "cuda"), normal(2, 333, 336).cuda()
    expected = activation(torch.cat([attend("bf16", q, k, (v,)).dense, rest], -1), store)
    poison()
    into = store.allocate(q, (2, 333, 256 + 336), q.dtype).operand
    activation(rest, store._replace(into=into, column=256))
    assert_equal(attend("bf16", q, k, (v,), store._replace(into=into)), expected)
