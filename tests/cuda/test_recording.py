"""The tape's own logic, on the CPU. A stand-in for the driver runs a "kernel" that adds two arrays."""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surgery.ops import launch, tape
from surgery.ops.jit import Kernel

LAYOUT = "q3Pf4x"
SIZE = struct.calcsize(LAYOUT)


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


@pytest.fixture
def add(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")

    def run(config, handle, pointer, extra):
        """The handle is the number of sums. A host's guest goes first, to overwrite what it must not."""
        add.launches += 1
        raw = ctypes.string_at(ctypes.c_uint64.from_address(pointer).value, handle * SIZE)
        for count, a, b, out, gain in struct.iter_unpack(LAYOUT, raw):
            if count:
                floats_at(out, count)[:] = floats_at(a, count) + gain * floats_at(b, count)
        return (0,)

    names = "DeviceGet DevicePrimaryCtxRetain CtxPushCurrent CtxPopCurrent CtxGetCurrent ModuleLoadData"
    for (
        name
    ) in f"{names} ModuleGetFunction FuncSetAttribute OccupancyMaxActiveBlocksPerMultiprocessor".split():
        monkeypatch.setattr(driver, f"cu{name}", lambda *arguments: (0, 1))
    monkeypatch.setattr(driver, "cuLaunchKernelEx", run)
    monkeypatch.setattr(launch, "architecture", lambda device: "sm_80")
    monkeypatch.setattr(Kernel, "cubin", lambda kernel, arch: b"")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=1)
    )
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    functions = {
        role: launch.Function(Kernel("", "add", threads=1, layout=room + LAYOUT, role=role), 0)
        for role, room in ((None, ""), ("guest", ""), ("host", f"{SIZE}x"))
    }
    functions["host"].handle = 2

    def add(a, b, role=None):
        out = a.new_empty(a.shape)
        functions[role](1, 1, len(a), a.data_ptr(), b.data_ptr(), out.data_ptr(), 2.0)
        return out

    add.launches = 0
    return add


def replay(recorded, *inputs):
    return recorded(inputs, [x.untyped_storage().data_ptr() for x in inputs])


def test_launches_operators_and_live_calls_follow_new_inputs(add):
    weight, calls = torch.randn(40), []

    def doubled(x):
        calls.append(None)
        return add(x, x)

    def function(x):
        first = add(x[:20], weight[20:])
        second = add(add(first, x[20:]), first)
        third = tape.live(doubled, second).view(torch.int32).view(torch.float32).sin()
        third[:5].mul_(weight[:5])
        return add(third, first)[3:], {"input": 1}

    x = torch.randn(48)[8:]
    result, recorded = tape.record(lambda: function(x), [x], [lambda: weight])
    torch.testing.assert_close(result, function(x), rtol=0, atol=0)
    others = [torch.randn(48)[8:] for _ in range(3)]
    weight.add_(1)
    calls.clear()
    results = [replay(recorded, other) for other in others]
    assert len(calls) == 3
    torch.testing.assert_close(results, [function(other) for other in others], rtol=0, atol=0)


def test_a_live_result_in_another_layout_is_brought_to_the_recorded_one(add):
    source = [torch.randn(8)]
    x = torch.randn(8)
    _, recorded = tape.record(lambda: add(tape.live(lambda: source[0]), x), [x], [])
    source[0] = torch.randn(16)[::2]
    assert torch.equal(replay(recorded, x), source[0] + 2 * x)


def layers(add, x, weight):
    for _ in range(4):
        x = add(add(x, x), add(weight, weight, "guest"), "host")
    return x


def two_guests(add, x, weight):
    return add(add(x, x, "host"), add(add(weight, weight, "guest"), add(weight, weight, "guest")))


@pytest.mark.parametrize(
    ("function", "saved"),
    [
        (layers, 3),
        (two_guests, 1),
        (lambda add, x, weight: add(add(add(x, x, "host"), weight, "guest"), x), 0),
        (lambda add, x, weight: add(x, x, "host") + add(weight, weight, "guest"), 0),
    ],
    ids=["a chain", "one seat", "reads more than weights", "PyTorch reads the result"],
)
def test_a_host_takes_over_a_later_guest(add, function, saved):
    x, other, weight = (torch.randn(128) for _ in range(3))
    _, recorded = tape.record(lambda: function(add, x, weight), [x], [lambda: weight])
    direct, add.launches = add.launches, 0
    weight.add_(1)
    found = replay(recorded, other)
    assert add.launches == direct - saved
    assert torch.equal(found, function(add, other, weight))


@pytest.mark.parametrize(
    "function",
    [
        lambda add, x, stranger: add(x, stranger),
        lambda add, x, stranger: x + stranger,
        lambda add, x, stranger: x * x.sum().item(),
        lambda add, x, stranger: tape.live(lambda y: y, x),
        lambda add, x, stranger: (tape.abandon(), x + 1)[1],
    ],
    ids=["launch on other memory", "operator on other memory", "host read", "live alias", "abandoned"],
)
def test_what_cannot_be_repeated_runs_but_leaves_no_tape(add, function):
    x, stranger = torch.randn(2, 8).unbind()
    x, stranger = x.clone(), stranger.clone()
    result, recorded = tape.record(lambda: function(add, x, stranger), [x], [])
    assert recorded is None and tape.current.recorder is None
    assert torch.equal(result, function(add, x, stranger))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=12)
)
def test_scratch_regions_in_use_together_never_overlap(entries):
    regions = [
        tape._Region(index, torch.empty(size, dtype=torch.uint8), steps=[first, first + length])
        for index, (size, first, length) in enumerate(entries)
    ]
    offsets, size = tape._arrange(regions)
    for step in range(14):
        used = torch.zeros(size)
        for index, offset in offsets:
            region = regions[index]
            assert offset % 512 == 0 and offset + region.size <= size
            used[offset : offset + region.size] += region.steps[0] <= step <= region.steps[-1]
        assert used.max() <= 1
