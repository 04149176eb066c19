"""What the launcher hands to the driver, read back from a stand-in for it."""

import gc
import itertools
import sys
import threading

import pytest

from surgery.cuda import driver, tensor_map
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, INTEGER, Rows, structure
from surgery.errors import KernelError
from tests.cuda.stand_in import DEVICE

Params = structure("Params", x=Rows, gain=FLOAT, count=INTEGER)
ONE_BLOCK = (1, 1, 1)


def load():
    return Kernel("", "kernel", Params, threads=96, shared_bytes=1000).on(DEVICE)


@pytest.fixture
def seen(stand_in):
    seen = []

    def kernel(address):
        p = Params.from_address(address)
        seen.append((p.x.data, p.x.token_stride, p.gain, p.count))

    stand_in.kernels["kernel"] = kernel
    return seen


def test_fields_arrive_by_name_and_those_left_out_are_zero(seen):
    function = load()
    function(ONE_BLOCK, count=2**40, gain=0.5, x=Rows(2**45, 0, 48))
    function(ONE_BLOCK, gain=2.0)
    assert seen == [(2**45, 48, 0.5, 2**40), (None, 0, 2.0, 0)]


def test_a_misnamed_field_fails_the_call(seen):
    with pytest.raises(AttributeError, match="cuont"):
        load()(ONE_BLOCK, cuont=3)
    assert not seen


@pytest.mark.parametrize(("capability", "overlaps"), [(89, False), (90, True), (120, True)])
def test_the_configuration_follows_the_grid_and_the_stream(stand_in, monkeypatch, capability, overlaps):
    monkeypatch.setattr(driver, "capability", lambda device: capability)
    function, calls = load(), [((5, 2, 1), 40), ((5, 2, 1), 41), ((70_000, 1, 3), 41)]
    for grid, stand_in.stream in calls:
        function(grid)
    assert [(launch.grid, launch.stream) for launch in stand_in.launches] == calls
    assert {(x.threads, x.shared_bytes, x.overlaps) for x in stand_in.launches} == {(96, 1000, overlaps)}


def test_empty_and_oversized_grids_are_not_launched(stand_in):
    function = load()
    function((3, 0, 1))
    with pytest.raises(KernelError, match="batch of 65536"):
        function((1, 65536, 1))
    assert not stand_in.launches


def test_a_failed_launch_is_an_error_that_names_the_kernel(stand_in):
    stand_in.status = stand_in.CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(KernelError, match="kernel: CUDA_ERROR_INVALID_VALUE"):
        load()(ONE_BLOCK)


def test_another_threads_launch_leaves_this_ones_parameters_alone(stand_in):
    function, counts = load(), []

    def kernel(address):
        if Params.from_address(address).count == 1:
            thread = threading.Thread(target=lambda: function(ONE_BLOCK, count=2))
            thread.start()
            thread.join()
        counts.append(Params.from_address(address).count)

    stand_in.kernels["kernel"] = kernel
    function(ONE_BLOCK, count=1)
    assert counts == [2, 1]


def test_the_maps_of_many_views_at_ever_new_addresses_stop_taking_memory(stand_in):
    def objects_after(addresses):
        for rows, address in itertools.product(range(1, 101), addresses):
            made = tensor_map.mover(((rows, 384), (384, 1), (128, 128), 1, 3))(address)
            assert int.from_bytes(made[:8], "little") == address
        gc.collect()
        return sys.getallocatedblocks()

    filled = objects_after(range(1024, 1024 * 101, 1024))
    assert objects_after(range(1024 * 101, 1024 * 201, 1024)) - filled < 1000


def test_a_tensor_map_lists_the_innermost_dimension_first(stand_in):
    # The stride of the outer dimension of one is odd, which the driver would refuse.
    words = tensor_map.encode(4096, (1, 77, 384), (3, 400, 1), (1, 128, 64), 2).words
    assert words[:10] == [4096, 0, 384, 77, 1, 800, 76 * 800 + 768, 64, 128, 1]


@pytest.mark.parametrize(
    ("version", "rows", "cleared"), [(13010, 1023, True), (13010, 1024, False), (13020, 8, False)]
)
def test_a_small_tensors_map_is_mended_on_older_drivers(stand_in, monkeypatch, version, rows, cleared):
    written = stand_in.CUtensorMap()
    tensor_map.TensorMap.from_address(written.getPtr()).words[1] = 1 << 21 | 5
    monkeypatch.setattr(type(stand_in), "cuTensorMapEncodeTiled", lambda *arguments: (0, written))
    stand_in.version = version
    assert tensor_map.encode(4096, (rows, 128), (128, 1), (8, 128)).words[1] == (
        5 if cleared else 1 << 21 | 5
    )
