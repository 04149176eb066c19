"""A recording's own logic. A stand-in for the driver runs a "kernel" that adds two arrays on the CPU."""

import ctypes

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surgery.cuda import recording
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, structure
from surgery.errors import KernelError
from tests.cuda.stand_in import DEVICE

Sum = structure("Sum", count=INTEGER, a=POINTER, b=POINTER, out=POINTER, gain=FLOAT)
ThreeSums = structure("ThreeSums", prefetch=Sum, second_prefetch=Sum, **Sum.members)
EXPANSION, CARRIER = recording.Prefetch.EXPANSION, recording.Prefetch.CARRIER


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


@pytest.fixture
def add(stand_in):
    def run(p):
        if p.count:
            floats_at(p.out, p.count)[:] = floats_at(p.a, p.count) + p.gain * floats_at(p.b, p.count)

    def carrier(address):
        """What it has taken over goes first, so as to overwrite whatever it must not."""
        p = ThreeSums.from_address(address)
        run(p.prefetch)
        run(p.second_prefetch)
        run(p)

    stand_in.kernels = {"add": lambda address: run(Sum.from_address(address)), "carrier": carrier}
    kernels = {part: Kernel("", "add", Sum, threads=1, prefetch=part) for part in (None, EXPANSION)}
    kernels[CARRIER] = Kernel("", "carrier", ThreeSums, threads=1, prefetch=CARRIER)

    def add(a, b, part=None, rows=100):
        out, function = a.new_empty(a.shape), kernels[part].on(DEVICE)
        function((1, 1, 1), rows, count=len(a), a=a.data_ptr(), b=b.data_ptr(), out=out.data_ptr(), gain=2.0)
        return out

    torch.manual_seed(0)
    return add


def replay(recorded, *inputs, poisoned=False):
    return recorded(inputs, [x.untyped_storage().data_ptr() for x in inputs], poisoned)


def test_launches_operators_and_calls_follow_new_inputs(add):
    weight, calls = torch.randn(40), []

    def doubled(x):
        calls.append(None)
        return add(x, x)

    def function(x):
        first = add(x[:20], weight[20:])
        second = add(add(first, x[20:]), first)
        third = recording.call_on_replay(doubled, second).view(torch.int32).view(torch.float32).sin()
        third[:5].mul_(weight[:5])
        return add(third, first)[3:], {"input": 1}

    x = torch.randn(48)[8:]
    result, recorded = recording.record(lambda: function(x), [x], [lambda: weight])
    torch.testing.assert_close(result, function(x), rtol=0, atol=0)
    others = [torch.randn(48)[8:] for _ in range(3)]
    weight.add_(1)
    calls.clear()
    results = [replay(recorded, other) for other in others]
    assert len(calls) == 3
    torch.testing.assert_close(results, [function(other) for other in others], rtol=0, atol=0)


def test_a_calls_result_in_another_layout_is_brought_to_the_recorded_one(add):
    source = [torch.randn(8)]
    x = torch.randn(8)
    _, recorded = recording.record(lambda: add(recording.call_on_replay(lambda: source[0]), x), [x], [])
    source[0] = torch.randn(16)[::2]
    assert torch.equal(replay(recorded, x), source[0] + 2 * x)


def test_inputs_whose_storages_overlap_are_not_recorded(add):
    memory = np.ones(16, np.float32)
    x, apart, inside = (torch.from_numpy(memory[part]) for part in (slice(8), slice(8, 12), slice(4, 8)))
    assert recording.record(lambda: add(x[4:], apart), [x, apart], [])[1] is not None
    assert recording.record(lambda: add(x[4:], inside), [x, inside], [])[1] is None


def layers(add, x, weight):
    for _ in range(4):
        x = add(add(x, x), add(weight, weight, EXPANSION), CARRIER)
    return x


def three_expansions(add, x, weight):
    x = add(x, x, CARRIER)
    for start in range(3):  # each gives other values
        x = add(x[:100], add(weight[start:], weight, EXPANSION))
    return x


@pytest.mark.parametrize(
    ("function", "saved"),
    [
        (layers, 3),
        (three_expansions, 2),
        (lambda add, x, weight: add(add(add(x, x, CARRIER), weight, EXPANSION), x), 0),
        (lambda add, x, weight: add(x, x, CARRIER) + add(weight, weight, EXPANSION), 0),
    ],
    ids=["a chain", "room for two", "reads more than weights", "PyTorch reads the result"],
)
def test_a_carrier_takes_over_a_later_expansion(stand_in, add, function, saved):
    x, other, weight = (torch.randn(128) for _ in range(3))
    _, recorded = recording.record(lambda: function(add, x, weight), [x], [lambda: weight])
    direct = len(stand_in.launches)
    weight.add_(1)
    found = replay(recorded, other)
    assert len(stand_in.launches) - direct == direct - saved
    assert torch.equal(found, function(add, other, weight))


@pytest.mark.parametrize(
    ("rows", "carried"), [((100, 26, 100, 100), [1, 1, 1, 0]), ((100, 25, 25, 100), [2, 0, 1, 0])]
)
def test_a_long_carrier_spares_a_short_one(stand_in, add, rows, carried):
    def function(x):
        for start, count in enumerate(rows):
            x = add(x, add(weight[start:], weight, EXPANSION), CARRIER, count)
        return x

    x, weight = torch.randn(100), torch.randn(128)
    _, recorded = recording.record(lambda: function(x), [x], [lambda: weight])
    assert torch.equal(replay(recorded, -x, poisoned=True), function(-x))
    assert [step.carried for step in recorded._steps if getattr(step, "prefetch", None) is CARRIER] == carried


UNREPEATABLE = {
    "launch on other memory": lambda add, x, weight, stranger: add(x, stranger),
    "operator on other memory": lambda add, x, weight, stranger: x + stranger,
    "item": lambda add, x, weight, stranger: x * x.sum().item(),
    "truth": lambda add, x, weight, stranger: x + 1 if x.sum() > 0 else x - 1,
    "tolist": lambda add, x, weight, stranger: x * x.tolist()[0],
    "numpy": lambda add, x, weight, stranger: x * float(x.numpy()[0]),
    "asarray": lambda add, x, weight, stranger: x * float(np.asarray(x)[0]),
    "nonzero": lambda add, x, weight, stranger: x * len((x > 0).nonzero()),
    "indexing by a mask": lambda add, x, weight, stranger: x[x > 0].sum(0, keepdim=True),
    "copy to another device": lambda add, x, weight, stranger: (x.to("meta"), x + 1)[1],
    "write to an input": lambda add, x, weight, stranger: x.abs_() + 1,
    "write to a view of an input": lambda add, x, weight, stranger: x[2:].abs_() + 1,
    "write to a weight": lambda add, x, weight, stranger: weight.copy_(x) + 1,
    "a weight as `out`": lambda add, x, weight, stranger: torch.neg(x, out=weight) + 1,
    "a call that returns its input": lambda add, x, weight, stranger: recording.call_on_replay(
        lambda y: y, x
    ),
    "abandoned": lambda add, x, weight, stranger: (recording.abandon(), x + 1)[1],
}


@pytest.mark.parametrize("function", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_what_cannot_be_repeated_runs_but_leaves_no_recording(add, function):
    x, weight, stranger = (torch.randn(8) for _ in range(3))
    result, recorded = recording.record(lambda: function(add, x, weight, stranger), [x], [lambda: weight])
    assert recorded is None and recording.current.recorder is None
    assert torch.equal(result, function(add, x, weight, stranger))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.cpu(),
        lambda y: y.to("cpu", non_blocking=True),
        lambda y: torch.empty(8).copy_(y),
        lambda y: y.tolist(),
        lambda y: y[0].item(),
    ],
    ids=["cpu", "non-blocking", "copy_", "tolist", "item"],
)
def test_reading_a_gpus_values_leaves_no_recording(read):
    x = torch.ones(8, device="cuda")
    assert recording.record(lambda: x + 1, [x], [])[1] is not None
    assert recording.record(lambda: (read(x + 1), x + 2)[1], [x], [])[1] is None


@pytest.mark.parametrize(
    "where", [dict(size=(0,)), dict(size=(8,), device="meta")], ids=["empty", "elsewhere"]
)
def test_an_allocation_that_has_no_address_here_leaves_no_recording(where):
    x = torch.ones(8)
    assert recording.record(lambda: (x.new_empty(8), x + 1)[1], [x], [])[1] is not None
    assert recording.record(lambda: (x.new_empty(**where), x + 1)[1], [x], [])[1] is None


def test_indexing_by_integers_is_recorded():
    x, order = torch.arange(4.0), torch.tensor([3, 0])
    _, recorded = recording.record(lambda: x[order], [x, order], [])
    assert replay(recorded, 2 * x, torch.tensor([1, 2])).tolist() == [2, 4]


def test_an_error_while_recording_ends_the_recording():
    with pytest.raises(ZeroDivisionError):
        recording.record(lambda: 1 / 0, [torch.ones(1)], [])
    assert recording.current.recorder is None


@pytest.mark.parametrize("reader", ["our kernel", "PyTorch"])
def test_a_poisoned_replay_exposes_a_write_that_went_unseen(add, reader):
    def function(x, by_pointer):
        y = torch.empty_like(x)
        if by_pointer:  # as a foreign kernel would
            floats_at(y.data_ptr(), 8)[:] = 1
        else:
            y.fill_(1)
        return add(x, y) if reader == "our kernel" else x + y

    x = torch.randn(8)
    expected, seen = recording.record(lambda: function(x, False), [x], [])
    result, unseen = recording.record(lambda: function(x, True), [x], [])
    assert torch.equal(result, expected) and torch.equal(replay(seen, x, poisoned=True), expected)
    assert replay(unseen, x, poisoned=True).isnan().all()


def test_replays_are_right_whichever_regions_move(add, monkeypatch):
    # In this allocator a tensor lies where it lay the last time, unless the test says otherwise.
    pools = {
        name: [torch.empty(size) for _ in range(2)]
        for name, size in dict(x=8, y=8, scratch=1024, out=8).items()
    }

    def function(x, y):
        return add(add(add(x, x), y), x)

    first = [torch.randn(8), torch.randn(8)]
    _, recorded = recording.record(lambda: function(*first), first, [])
    places = dict.fromkeys(pools, 0)
    monkeypatch.setattr(
        torch, "empty", lambda *_, **__: pools["scratch"][places["scratch"]].view(torch.uint8)
    )
    monkeypatch.setattr(torch, "empty_strided", lambda *_, **__: pools["out"][places["out"]])
    for moving in (None, None, "x", None, "y", "scratch", "out", None, "out", "x"):
        if moving:
            places[moving] ^= 1
        for pool in pools.values():
            for tensor in pool:
                tensor.normal_()
        x, y, unused = (
            pools["x"][places["x"]],
            pools["y"][places["y"]],
            pools["scratch"][places["scratch"] ^ 1],
        )
        before = unused.clone()
        assert torch.equal(replay(recorded, x, y), function(x, y)), moving
        assert torch.equal(unused, before), moving


def test_a_replay_after_an_interrupted_one_is_right(stand_in, add, monkeypatch):
    """The error comes when the first launch has the new input's address, and the second still the old."""

    def function(x):
        return add(add(x, x), x)

    x, other, scratch, out = (
        torch.randn(8),
        torch.randn(8),
        torch.empty(512, dtype=torch.uint8),
        torch.empty(8),
    )
    _, recorded = recording.record(lambda: function(x), [x], [])
    monkeypatch.setattr(torch, "empty", lambda *_, **__: scratch)
    monkeypatch.setattr(torch, "empty_strided", lambda *_, **__: out)
    for after in (x, other):
        replay(recorded, x)
        stand_in.status = stand_in.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
        with pytest.raises(KernelError, match="OUT_OF_RESOURCES"):
            replay(recorded, other)
        stand_in.status = 0
        assert torch.equal(replay(recorded, after), function(after))


def test_a_replay_goes_to_the_current_stream(stand_in, add):
    x = torch.randn(8)
    _, recorded = recording.record(lambda: add(x, x), [x], [])
    for stand_in.stream in (40, 40, 41, 0):
        replay(recorded, x)
    assert [launch.stream for launch in stand_in.launches] == [0, 40, 40, 41, 0]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=12)
)
def test_scratch_regions_in_use_together_never_overlap(entries):
    regions = [
        recording._Region(index, torch.empty(size, dtype=torch.uint8), steps=[first, first + length])
        for index, (size, first, length) in enumerate(entries)
    ]
    offsets, size = recording._arrange(regions)
    for step in range(14):
        used = torch.zeros(size)
        for index, offset in offsets:
            region = regions[index]
            assert offset % 512 == 0 and offset + region.size <= size
            used[offset : offset + region.size] += region.steps[0] <= step <= region.steps[-1]
        assert used.max() <= 1
