"""Each stage of sparse attention against the reference, given the reference's result of the stage before.

`interpreted_sparse.py` runs `TestStages` again without a GPU.
"""

import re

import pytest
import torch

from surgery.cuda import driver, recording
from surgery.ops.attention import order_reference, selftest, sparse_reference
from surgery.ops.attention.sparse_layout import Layout
from surgery.ops.records import DENSE
from tests.cuda.stand_in import stand_in
from tests.ops import interpreter
from tests.ops.compare import error, moved, normal, poison
from tests.ops.sparse_cases import clustered, sparse_problem
from tests.ops.test_attention import P_ERROR
from tests.support.gpu import needs_fp8

sparse = pytest.importorskip("surgery.ops.attention.sparse")
builds = pytest.importorskip("surgery.ops.attention.sparse_builds")
binary_of = pytest.importorskip("surgery.cuda.triton").binary_of
__all__ = ["stand_in"]
# Kind, tokens, heads of Q and of K, queries in a tile, and the problem's options.
SMALL = {
    "video": ("int8", 330, 1, 1, 128, {"lengths": [330, 150]}),
    "text": ("int8", 250, 2, 1, 128, {"picture": (30, 230), "lengths": [0, 221]}),
    "pairs": ("fp8", 460, 2, 1, 256, {"picture": (0, 400), "density": 0.6}),
    "topk": ("fp8", 330, 1, 1, 128, {"picture": (9, 330), "method": "topk", "density": 0.4}),
}
# More sets of queries than SMs; routes of one step; a tail of two steps, one mostly or wholly hidden.
LARGE = {
    "many sets": ("int8", 2100, 12, 3, 128, {"picture": (200, 2000), "lengths": [2100, 1, 1301]}),
    "many pairs": ("int8", 2100, 12, 12, 256, {"picture": (200, 2100), "lengths": [2100, 700]}),
    "many sets in fp8": ("fp8", 2100, 12, 6, 128, {"picture": (0, 2050), "lengths": [0, 2077]}),
    "one step": ("int8", 256, 80, 80, 128, {"method": "topk", "density": 0.75}),
    "topk in int8": ("int8", 1100, 2, 2, 128, {"method": "topk", "lengths": [0, 1100]}),
    "long": ("int8", 16500, 1, 1, 128, {"density": 0.9}),
    "long in fp8": ("fp8", 16500, 1, 1, 128, {"picture": (100, 16500), "density": 0.1}),
}


def check_stages(device, dtype, backend, case, head_dim=128):
    """The data and the ranks are noise, so every block counts and none can stand in for another."""
    kind, tokens, heads, key_heads, tile, options = case
    if kind == "fp8" and driver.capability(0) < 89:
        pytest.skip("needs FP8")
    if backend == "hopper" and driver.capability(0) != 90:
        pytest.skip("needs Hopper")
    batch = len(options.get("lengths", [0]))
    widths = [head_dim * count for count in (heads, key_heads, key_heads)]
    q, k, v = normal(batch, tokens, sum(widths), dtype=dtype).split(widths, 2)
    problem = sparse_problem(kind, q, k + 1, v, **options, head_dim=head_dim)
    layout = Layout.of(problem, tile)
    assert not layout.is_dense
    order = order_reference.order(problem, layout)
    ranks = sparse_reference.rank(problem, layout, order)
    given = (4 * normal(*ranks.shape)).round().half().masked_fill(ranks.isinf(), torch.inf)  # with many ties
    expected = sparse_reference.attend(problem, layout, order, given)

    problem, order, given = moved((problem, order, given), device)
    if device == "cuda":
        poison()
    stages, out = sparse.Stages(problem, layout, backend), DENSE.allocate(problem.q, q.shape, dtype)
    out.dense.fill_(torch.nan)
    blocks, pools = stages.gather(order)
    found = stages.rank(blocks, pools).cpu()
    assert torch.equal(found.isinf(), ranks.isinf())
    assert error(found.nan_to_num(torch.nan, 0), ranks.nan_to_num(posinf=0)) < 0.01
    stages.attend(order, blocks, stages.route(blocks, given), out)
    found, expected = (x.cpu().float().unflatten(2, (heads, head_dim)) for x in (out.dense, expected))
    for sample in range(batch):
        assert error(found[sample], expected[sample]) < 1.1 * P_ERROR, sample
        rows = (found[sample] - expected[sample]).norm(dim=2)
        assert rows.max() <= 4 * P_ERROR * expected[sample].norm(dim=2).mean(), (sample, rows.argmax())


def check_order(device, dtype, kind, tokens, tile, heads=2, key_heads=1, **options):
    q, k, v = clustered(len(options.get("lengths", [0])), tokens, heads, key_heads, dtype=dtype)
    problem = sparse_problem(kind, q, k + 2, v, **options)
    layout = Layout.of(problem, tile)
    found = sparse.Stages(moved(problem, device), layout, "triton").order().cpu()
    expected = order_reference.order(problem, layout)
    if not layout.regroups:
        assert torch.equal(found, expected)
    found, expected = (selftest.coherence(problem, layout, order) for order in (found, expected))
    assert (found > 0.85 * expected).all(), (found, expected)


@pytest.mark.gpu
class TestStages:
    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def dtype(self):
        return torch.bfloat16

    @pytest.mark.parametrize(
        ("backend", "name"),
        [("triton", "text"), ("triton", "topk"), ("hopper", "video"), ("hopper", "pairs")],
    )
    def test_attention(self, device, dtype, backend, name):
        check_stages(device, dtype, backend, SMALL[name], 64 if name == "topk" else 128)

    @pytest.mark.parametrize("method", ["regroup", "topk"])
    def test_order(self, device, dtype, method):
        check_order(device, dtype, "int8", 400, 128, picture=(20, 370), lengths=[300], method=method)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("name", LARGE)
def test_at_larger_sizes(backend, name):
    check_stages("cuda", torch.bfloat16, backend, LARGE[name])


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tokens", "tile"), [("int8", 33000, 128), ("fp8", 9001, 256)])
def test_the_order_of_long_sequences(kind, tokens, tile):
    if kind == "fp8":
        needs_fp8()
    check_order(
        "cuda", torch.bfloat16, kind, tokens, tile, 4, 2, picture=(77, tokens), lengths=[tokens, 5000]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "lengths", "sharing"), [("int8", False, 1), ("fp8", True, 4)])
def test_the_self_test_passes(kind, lengths, sharing):
    selftest.sparse_kernels(torch.device("cuda", 0), torch.bfloat16, kind, 128, lengths, sharing)


@pytest.mark.parametrize(
    ("capability", "stages"),
    # `surgery doctor` compiles all of them for any GPU. These are the ones that differ.
    [(90, builds.BUILDS), (80, ["gather_keys", "attend"]), (100, ["moments", "attend"]), (120, ["attend"])],
)
def test_triton_compiles_and_fits(capability, stages):
    for stage, form in builds.variants(capability):
        if stage in stages and (form.head_dim == 128 or capability == 120):
            (kernel,) = builds.compile_stage(capability, stage, form)
            assert kernel.shared_bytes <= 101_376 and binary_of(kernel), stage
            assert not re.search(r"\b(atom|red)\.", kernel.ptx), stage


def test_a_recording_repeats_every_launch(stand_in, monkeypatch):
    monkeypatch.setattr(builds, "loaded", builds.loaded.__wrapped__)
    problem = sparse_problem("int8", *clustered(1, 600, 2, 1), lengths=[500])

    def run():
        out = DENSE.allocate(problem.q, problem.q.shape, problem.v.dtype)
        sparse.Stages(problem, Layout.of(problem), "hopper").run(out)
        return out.dense

    inputs = [problem.q, problem.key_lengths]
    _, replay = recording.record(run, inputs, [])
    first = [(launch.name, launch.grid) for launch in stand_in.launches]
    stand_in.launches.clear()
    replay(inputs, [x.untyped_storage().data_ptr() for x in inputs])
    assert [(launch.name, launch.grid) for launch in stand_in.launches] == first
    assert first[0][0] == "raster" and first[-1][0] == "attention_sparse"


def test_triton_code_in_the_interpreter():
    interpreter.run_in_subprocess("interpreted_sparse.py")
