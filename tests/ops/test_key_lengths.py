"""Attention in which each sample sees only its first keys: the reference, and the kernels of this GPU.

`test_attention_portable.py` has the same for the Triton kernels.
"""

import pytest
import torch

from surgery.ops.activation import activation
from surgery.ops.attention import attention
from surgery.ops.records import DENSE
from tests.ops.compare import assert_equal, error, moved, normal, poison, store_for
from tests.ops.test_attention import exact, problem_of
from tests.support.gpu import CAPABILITY, HAS_FP8

gpu = pytest.mark.gpu
pytestmark = pytest.mark.parametrize("kind", ["bf16", "fp8", "int8"])
LIMITS = {"bf16": 0.004, "fp8": 0.07, "int8": 0.05}
RANGES = torch.tensor([5.0, 6.0, 7.0])
KEYS = 600
# Around the tile of 128 keys and the step of 256; none; all; more than there are.
LENGTHS = [77, 0, 1, 127, 128, 129, 256, 257, -3, 385, KEYS, 2**31 - 1]


@pytest.fixture(autouse=True)
def has_a_kernel(request, kind):
    lacking = (kind == "bf16" and CAPABILITY != 90) or (kind == "fp8" and not HAS_FP8)
    if request.node.get_closest_marker("gpu") and lacking:
        pytest.skip("this GPU has no kernel of ours for it")


def case(batch, queries, heads=1, dtype=torch.bfloat16):
    keys_and_values = normal(batch, KEYS, 2 * heads * 128, dtype=dtype, seed=1)
    return normal(batch, queries, heads * 128, dtype=dtype), *keys_and_values.chunk(2, -1)


def seen(lengths):
    return torch.arange(KEYS) < torch.tensor(lengths)[:, None]


def run(device, kind, q, k, v, lengths=None, store=DENSE):
    """V comes in two parts, so that some lengths end in each."""
    problem = problem_of(kind, q, k, (v[:, :100].clone(), v[:, 100:].clone()), RANGES)
    if lengths is not None:
        problem = problem._replace(key_lengths=torch.tensor(lengths, dtype=torch.int32))
    problem, store = moved((problem, store), device)
    if device == "cuda":
        poison()
    return attention(problem, store)


def check(device, kind, q, k, v, lengths):
    found = run(device, kind, q, k, v, lengths).dense
    expected = exact(*moved((q, k, v, seen(lengths)[:, None, None]), device))
    for sample, keys in enumerate(lengths):
        if keys > 0:
            assert error(found[sample], expected[sample]) < LIMITS[kind], keys
        else:
            assert not found[sample].any(), keys


def test_it_is_masked_attention(device, kind):
    check(device, kind, *case(len(LENGTHS), 77), LENGTHS)


@gpu
@pytest.mark.parametrize(
    ("queries", "heads", "dtype"),
    # A block goes from sample to sample, and so from length to length; then the same for paired blocks.
    [(700, 5, torch.float16), (8321, 1, torch.bfloat16)],
)
def test_more_sets_of_queries_than_blocks(kind, queries, heads, dtype):
    check("cuda", kind, *case(len(LENGTHS), queries, heads, dtype), LENGTHS)


def test_a_length_is_as_good_as_cutting_the_keys(device, kind):
    # This is close enough to show one key too many or too few, which 8-bit rounding would hide.
    lengths = [127, 128, 129, 257, 385]
    q, k, v = case(len(lengths), 77)
    found = run(device, kind, q, k, v, lengths).dense
    for sample, keys in enumerate(lengths):
        part = slice(sample, sample + 1)
        cut = run(device, kind, q[part], k[part, :keys], v[part, :keys]).dense
        assert error(found[part], cut) < 0.01, keys


@pytest.mark.parametrize("padding", [torch.nan, torch.inf, -3e38])
def test_what_the_padding_holds_changes_nothing(device, kind, padding):
    """That includes INT8's mean of K and its scales. In 16 bits V's padding must be finite, as for SDPA."""
    q, k, v = case(len(LENGTHS), 20)
    unseen = ~seen(LENGTHS)[..., None]
    spoilt = k.masked_fill(unseen, padding), v.masked_fill(unseen, -3e38 if kind == "bf16" else padding)
    assert_equal(run(device, kind, q, *spoilt, LENGTHS), run(device, kind, q, k, v, LENGTHS))


@gpu
def test_stores_what_the_quantizer_would(kind):
    store = store_for("nvfp4", 0.6, dense=True)
    found = run("cuda", kind, *case(3, 77), [130, 0, 600], store)
    assert found.dense[0].any() and not found.codes[1].any()
    assert_equal(found, activation(found.dense, moved(store, "cuda")))


@gpu
def test_a_graph_reads_the_lengths_when_it_is_replayed(kind):
    q, k, v = case(2, 77)
    lengths = torch.tensor([600, 5], dtype=torch.int32)
    problem = moved(problem_of(kind, q, k, (v,), RANGES)._replace(key_lengths=lengths), "cuda")
    before = attention(problem, DENSE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attention(problem, DENSE)
    problem.key_lengths.copy_(lengths.flip(0))
    graph.replay()
    assert_equal(captured, attention(problem, DENSE))
    assert not torch.equal(captured.dense, before.dense)
