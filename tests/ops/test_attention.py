import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.attention import attention, selftest
from surgery.ops.attention.problem import Problem
from surgery.ops.records import DENSE
from tests.ops.compare import DTYPES, assert_equal, both, error, moved, normal, opcheck, poison, store_for
from tests.support.gpu import needs_cudnn_attention, needs_fp8, needs_hopper

gpu = pytest.mark.gpu
KINDS = ("fp8", "int8")
# The references leave P unrounded. Its 3.1% on the GPU is all that may separate the two.
P_ERROR = 0.036


def problem_of(kind, q, k, values, ranges=None, head_dim=128):
    """`values` is V in one part or two. FP8's scales map `ranges`, or else the largest magnitudes, to 448."""
    problem = Problem(q, k, values[0], head_dim, kind, *values[1:])
    if kind != "fp8":
        return problem
    if ranges is None:
        ranges = torch.stack([x.abs().max().float().clamp(min=1e-3) for x in (q, k, problem.whole_v())])
    scales = ranges / 448
    q8, k8 = formats.encode_e4m3(q.float() / scales[:1]), formats.encode_e4m3(k.float() / scales[1:2])
    return problem._replace(q=q8, k=k8, scales=formats.to_bits(scales))


def attend(kind, q, k, values, store=DENSE):
    return attention(problem_of(kind, q, k, values), store)


def exact(q, k, v, mask=None):
    heads = (x.double().unflatten(-1, (-1, 128)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)


def errors(device, q, k, v):
    expected = exact(q, k, v)
    return {kind: error(attend(kind, *moved((q, k, (v,)), device)).dense.cpu(), expected) for kind in KINDS}


def test_error_on_normal_data(device):
    found = errors(device, *normal(1, 1024, 3 * 256).chunk(3, -1))
    assert 0.02 < found["int8"] <= 0.045
    assert found["int8"] < found["fp8"] <= 0.065


def test_int8_withstands_outlier_channels_and_a_shared_offset(device):
    q, k, v = normal(1, 1024, 3 * 256).chunk(3, -1)
    gain = torch.ones(256).index_fill(0, torch.arange(5, 256, 32), 4).bfloat16()
    found = errors(device, q * gain, k * gain + 4 * normal(256), v)
    assert found["int8"] < found["fp8"] / 2


@gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"),
    # One key; ragged tails; more sets of queries than SMs, with one tile and with many; paired blocks.
    [(1, 1, 1, 1), (2, 2, 77, 129), (1, 2, 130, 512), (3, 5, 1300, 3), (2, 24, 700, 650), (1, 5, 8321, 300)],
)
def test_matches_the_reference(kind, dtype, batch, heads, queries, keys):
    q = normal(batch, queries, 2 * heads * 128, dtype=dtype)[..., heads * 128 :]
    k, v = normal(batch, keys, 2 * heads * 128, dtype=dtype, seed=1).chunk(2, -1)
    found, expected = both(attend, kind, q, k, (v[:, : keys // 3].clone(), v[:, keys // 3 :]))
    assert error(found.dense, expected.dense) < P_ERROR
    rows = (found.dense.float() - expected.dense.float()).unflatten(-1, (-1, 128)).norm(dim=-1)
    assert rows.max() < 3 * P_ERROR * expected.dense.float().unflatten(-1, (-1, 128)).norm(dim=-1).mean()


@pytest.mark.parametrize("kind", ["bf16", *KINDS])
@pytest.mark.parametrize(
    ("queries", "lengths"), [(77, None), (200, [300, 131]), pytest.param(8321, None, marks=gpu)]
)
def test_shared_heads_are_as_good_as_copies(device, kind, queries, lengths):
    if kind == "bf16" and device == "cuda":
        needs_hopper()
    q, (k, v) = normal(2, queries, 6 * 128), normal(2, 300, 4 * 128).chunk(2, -1)
    copies = [x.unflatten(2, (2, 128)).repeat_interleave(3, 2).flatten(2) for x in (k, v)]

    def run(k, v):
        problem = problem_of(kind, q, k, (v[:, :9], v[:, 9:]))
        problem = problem._replace(key_lengths=lengths and torch.tensor(lengths, dtype=torch.int32))
        return attention(moved(problem, device), DENSE).dense

    assert error(run(k, v), run(*copies)) < 1e-3


@gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_self_test_of_shared_heads_passes(kind):
    selftest.shared_heads(torch.device("cuda", 0), torch.bfloat16, kind, 128, True, 4)


@gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["e4m3", "nvfp4"])
def test_stores_what_the_quantizer_would(kind, form):
    q, k, v = normal(2, 333, 3 * 256).cuda().chunk(3, -1)
    store, rest = moved(store_for(form, 0.6), "cuda"), normal(2, 333, 336).cuda()
    expected = activation(torch.cat([attend(kind, q, k, (v,)).dense, rest], -1), store)
    poison()
    into = store.allocate(q, (2, 333, 256 + 336), q.dtype).operand
    activation(rest, store._replace(into=into, column=256))
    assert_equal(attend(kind, q, k, (v,), store._replace(into=into)), expected)


@gpu
@pytest.mark.parametrize(("kind", "kernel"), [("fp8", "cudnn"), ("fp8", "triton"), ("int8", "triton")])
@pytest.mark.parametrize("sharing", [1, 3])
def test_the_kernels_for_other_gpus_fill_the_same_store(monkeypatch, kind, kernel, sharing):
    if kernel == "cudnn":
        needs_cudnn_attention()
    if kind == "fp8":
        needs_fp8()
    monkeypatch.setattr("surgery.ops.attention.backend", lambda *_: kernel)
    q, k, v = normal(2, 333, (sharing + 2) * 256).split([sharing * 256, 256, 256], -1)
    store = store_for("nvfp4", 0.6, dense=True)
    found, expected = both(attend, kind, q, k, (v[:, :7], v[:, 7:]), store)
    assert error(found.dense, expected.dense) < 0.045  # on Hopper, cuDNN also rounds its output to E4M3
    assert_equal(found, activation(found.dense, store))


@gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_no_drift_over_75600_keys(kind, spread):
    q, k, v = spread * normal(1, 128, 128), normal(1, 75600, 128), 3 + normal(1, 75600, 128, seed=1)
    found = attend(kind, *moved((q, k, (v,)), "cuda")).dense.cpu()
    assert (found / v.double().mean(1, keepdim=True) - 1).abs().max() < 0.01


@gpu
@pytest.mark.parametrize("kind", KINDS)
def test_weak_keys_count_beside_a_sink(kind):
    # Each is e^-13 of the first key, under E4M3's range if all shared its scale; together they are 4%.
    q, k, v = torch.zeros(1, 64, 128), torch.zeros(1, 16384, 128), torch.ones(1, 16384, 128)
    q[..., 0], k[0, 0, 0], v[0, 0] = 128**0.5, 13, 0
    found = errors("cuda", q.bfloat16(), k.bfloat16(), v.bfloat16())
    assert found[kind] < 0.08


@gpu
@pytest.mark.parametrize("kind", KINDS)
def test_large_scores_stay_finite_and_pick_the_right_key(kind):
    k, v = (30 * normal(1, 500, 256)).cuda(), normal(1, 500, 256, seed=1).cuda()
    assert error(attend(kind, k, k, (v,)).dense, v) < 0.03


@gpu
@pytest.mark.parametrize("size", [1e-3, 0.5, 3.0, 1e3])
def test_saturated_codes_do_not_overflow_the_fp16_scores(size):
    # Every code is 448 or its negative, and some keys agree with a query in all 128 signs.
    k, v = size * normal(1, 700, 128).sign(), normal(1, 700, 128, seed=1)
    q = torch.cat([k[:, :100], -k[:, :100], torch.zeros_like(k[:, :8])], 1)
    found, expected = both(attend, "fp8", q, k, (v,))
    assert error(found.dense, expected.dense) < P_ERROR


@gpu
def test_queries_far_below_their_calibrated_range_keep_their_precision():
    q, k, v = normal(1, 600, 3 * 128).chunk(3, -1)
    q[0, 0, 0], k[0, 0, 1] = 500, 50
    found, expected = both(attend, "fp8", q, k, (v,))
    assert error(found.dense, expected.dense) < P_ERROR


@gpu
@pytest.mark.parametrize("kind", KINDS)
def test_repeats_exactly_and_replays_in_a_graph(kind):
    qkv = normal(1, 8500, 3 * 512).cuda()
    q, k, v = qkv.chunk(3, -1)
    attend(kind, q, k, (v,))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attend(kind, q, k, (v,))
    qkv.normal_()
    for _ in range(5):
        graph.replay()
        assert_equal(captured, attend(kind, q, k, (v,)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": normal(2, 8, 128)}, "K should be"),
        ({"v": normal(2, 9, 256)}, "V should be"),
        ({"more_v": normal(1, 3, 128)}, "V should be"),
        ({"kind": "fp8"}, "Q should be torch.uint8"),
        ({"scales": torch.ones(3, dtype=torch.int32)}, "the other kinds take none"),
        ({"key_lengths": torch.tensor([3, 4])}, "The key lengths should be torch.int32"),
        ({"key_lengths": torch.ones(1, dtype=torch.int32)}, "The key lengths should be"),
        ({"key_lengths": torch.ones(4, dtype=torch.int32)[::2]}, "must be contiguous"),
        ({"k": normal(2, 9, 256), "v": normal(2, 9, 256)}, "must be a multiple of K's"),
        ({"head_dim": 96}, "whole heads of 96"),
        ({"k": normal(2, 0, 128), "v": normal(2, 0, 128)}, "needs keys"),
    ],
)
def test_wrong_tensors_are_refused(change, message):
    problem = Problem(normal(2, 5, 128), normal(2, 9, 128), normal(2, 9, 128), 128, "int8")
    problem.check()
    with pytest.raises(KernelError, match=message):
        problem._replace(**change).check()


def test_opcheck(device):
    q, k, v = (x.contiguous() for x in normal(2, 9, 3 * 128).to(device).chunk(3, -1))
    lengths = torch.tensor([4, 9], dtype=torch.int32, device=device)
    out = DENSE.allocate(q, q.shape, q.dtype)
    out.dense.zero_()
    assert opcheck("attention", Problem(q, k, v, 128, "int8", key_lengths=lengths), out)
