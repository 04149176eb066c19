"""What sparse attention promises: the reference, and the kernels of this GPU.

`test_attention_sparse_stages.py` compares each stage of the kernels with the reference.
"""

import pytest
import torch

from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.attention import attention
from surgery.ops.attention.problem import Sparsity
from surgery.ops.records import DENSE
from tests.ops.compare import assert_equal, error, moved, normal, opcheck, poison, store_for
from tests.ops.sparse_cases import clustered, sparse_problem
from tests.ops.test_attention import exact

gpu = pytest.mark.gpu
kinds = pytest.mark.parametrize("kind", ["int8", "fp8"])
methods = pytest.mark.parametrize("method", ["regroup", "topk"])
ROUNDING = 0.06  # of Q, K, V and P


def run(device, *arguments, **options):
    problem = moved(sparse_problem(*arguments, **options), device)
    if device == "cuda":
        poison()
    return attention(problem, DENSE).dense.cpu()


@kinds
def test_regrouping_keeps_what_raster_order_loses(device, kind):
    q, k, v = clustered(1, 2000, 2, 2)
    regrouped, raster = (
        error(run(device, kind, q, k, v, 0.25, m), exact(q, k, v)) for m in ("regroup", "topk")
    )
    assert regrouped < 0.08
    assert raster > 1.5 * regrouped


@kinds
def test_a_block_of_equal_keys_loses_nothing_when_it_is_pooled(device, kind):
    """So each counts once, and for 64, whether it is chosen or not. The keys come shuffled."""
    shuffled = torch.randperm(512, generator=torch.Generator().manual_seed(0)) // 64
    q, k, v = normal(1, 512, 128) / 2, normal(1, 8, 128)[:, shuffled], normal(1, 512, 128, seed=1) + 1
    v = v + 2 * normal(1, 8, 128, seed=2)[:, shuffled]
    assert error(run(device, kind, q, k, v), exact(q, k, v)) < ROUNDING


@kinds
def test_topk_attends_to_the_best_blocks_and_to_the_text(device, kind):
    q, k, v = normal(1, 30 + 512 + 20, 3 * 128).chunk(3, -1)
    k[0, 30 + 64 : 30 + 128, 0], k[0, 30 + 320 : 30 + 384, 1] = 3, 3
    q[0, 30 : 30 + 256, 0], q[0, 30 + 256 : 30 + 512, 1] = 3, 3
    seen = torch.ones(562, 562, dtype=torch.bool)
    seen[30:542, 30:542] = False
    seen[30:286, 94:158] = seen[286:542, 350:414] = True
    found, expected = run(device, kind, q, k, v, 1 / 8, "topk", (30, 542)), exact(q, k, v, seen)
    for rows in (slice(0, 30), slice(30, 542), slice(542, None)):
        assert error(found[:, rows], expected[:, rows]) < 0.07


@kinds
@pytest.mark.parametrize(("density", "picture"), [(1.0, (0, 300)), (0.25, (10, 100)), (0.25, (300, 300))])
def test_with_nothing_to_leave_out_it_is_dense(device, kind, density, picture):
    problem = moved(sparse_problem(kind, *clustered(1, 300, 1, 1), density, picture=picture), device)
    assert_equal(attention(problem, DENSE), attention(problem._replace(sparsity=None), DENSE))


@kinds
@methods
def test_what_the_padding_holds_changes_nothing(device, kind, method):
    lengths = [0, 1, 20, 157, 415, 440, 2**31 - 1]
    q, k, v = clustered(len(lengths), 450, 2, 1)
    unseen = (torch.arange(450) >= torch.tensor(lengths)[:, None])[..., None]
    options = {"method": method, "picture": (30, 420), "lengths": lengths}
    found = run(device, kind, q, k, v, **options)
    assert found.isfinite().all() and not found[0].any()
    assert error(found[1], v[1, :1].repeat(450, 2)) < ROUNDING
    spoilt = k.masked_fill(unseen, torch.nan), v.masked_fill(unseen, torch.nan)
    assert torch.equal(run(device, kind, q, *spoilt, **options), found)


@kinds
def test_a_query_of_nans_spoils_only_itself(device, kind):
    q, k, v = clustered(1, 2000, 1, 1)
    q[0, 5::100] = torch.nan
    others = ~q[0, :, 0].isnan()
    assert error(run(device, kind, q, k, v)[:, others], exact(q[:, others], k, v)) < 0.08


@kinds
@pytest.mark.parametrize("distinct", [0, 1, 3])
def test_zero_constant_and_duplicated_tokens(device, kind, distinct):
    tokens = normal(1, max(distinct, 1), 3 * 128) * min(distinct, 1)
    q, k, v = tokens.repeat(1, 600, 1)[:, :600].chunk(3, -1)
    found = run(device, kind, q, k, v)
    assert found.isfinite().all()
    assert error(found, exact(q, k, v)) < (0.5 if distinct > 1 else ROUNDING)


@kinds
def test_shared_heads_of_k_and_v(device, kind):
    q, k, v = clustered(1, 2000, 4, 2)
    repeated = (x.unflatten(2, (2, 128)).repeat_interleave(2, 2).flatten(2) for x in (k, v))
    assert error(run(device, kind, q, k, v), exact(q, *repeated)) < 0.08


@gpu
@kinds
@pytest.mark.parametrize("form", ["e4m3", "nvfp4"])
def test_stores_what_the_quantizer_would(kind, form):
    problem = moved(sparse_problem(kind, *clustered(2, 733, 2, 2), picture=(40, 733)), "cuda")
    store, rest = moved(store_for(form), "cuda"), normal(2, 733, 336).cuda()
    expected = activation(torch.cat([attention(problem, DENSE).dense, rest], -1), store)
    poison()
    into = store.allocate(rest, (2, 733, 256 + 336), rest.dtype).operand
    activation(rest, store._replace(into=into, column=256))
    assert_equal(attention(problem, store._replace(into=into)), expected)


@gpu
@kinds
def test_repeats_exactly_and_replays_in_a_graph(kind):
    problem = moved(sparse_problem(kind, *clustered(2, 8500, 4, 4), lengths=[8500, 7000]), "cuda")
    before = attention(problem, DENSE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attention(problem, DENSE)
    problem.key_lengths.copy_(problem.key_lengths.flip(0))
    for _ in range(5):
        graph.replay()
        assert_equal(captured, attention(problem, DENSE))
    assert not torch.equal(captured.dense, before.dense)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "bf16"}, 'needs the kind "int8" or "fp8"'),
        ({"q": normal(1, 200, 128)}, "as many queries as keys"),
        ({"sparsity": Sparsity(0.0, "topk", 0, 300)}, "above 0 and at most 1"),
        ({"sparsity": Sparsity(float("nan"), "topk", 0, 300)}, "above 0 and at most 1"),
        ({"sparsity": Sparsity(0.5, "cubes", 0, 300)}, "one of regroup, topk"),
        ({"sparsity": Sparsity(0.5, "topk", 0, 301)}, "among the 300 keys"),
        ({"sparsity": Sparsity(0.5, "topk", 9, 8)}, "among the 300 keys"),
        (
            dict.fromkeys("qkv", torch.zeros(1, 1, 128).expand(1, 2**20 + 1, 128)) | {"more_v": None},
            "at most",
        ),
    ],
)
def test_wrong_problems_are_refused(change, message):
    with pytest.raises(KernelError, match=message):
        sparse_problem("int8", *clustered(1, 300, 1, 1))._replace(**change).check()


def test_opcheck(device):
    q, k, v = (x.contiguous() for x in clustered(1, 200, 1, 1))
    problem = moved(sparse_problem("int8", q, k, v)._replace(v=v, more_v=None), device)
    out = DENSE.allocate(problem.q, q.shape, q.dtype)
    out.dense.zero_()
    assert opcheck("attention", problem, out)
