"""A launch that an op has kept must pass the driver the very bytes that a new one would."""

import ctypes

import pytest
import torch

from surgery.cuda import driver, recording
from surgery.cuda.launch import Function
from surgery.cuda.nvrtc import Kernel
from surgery.errors import KernelError
from surgery.ops import activation, attention, expand, gated, gemm, key_places, norm, qk
from surgery.ops.attention.problem import Problem
from surgery.ops.records import PLAIN
from surgery.torch_private import tree_leaves
from tests.cuda.stand_in import DEVICE, stand_in
from tests.ops import interpreter
from tests.ops.compare import modulation, normal, store_for
from tests.ops.gemm_cases import added_to, make_case, make_low_rank, move

pytest.importorskip("triton")
__all__ = ["stand_in"]
BF16 = torch.bfloat16
OPS = (activation, gated, norm, qk, key_places, attention, gemm)


@pytest.fixture
def launch(stand_in, monkeypatch):
    """Returns the parameters of the op's last kernel, and whether the launch was a kept one."""
    started, load = [], Function.__init__

    def noting(function, binary, device):
        size = ctypes.sizeof(binary.parameters)
        load(function, binary._replace(name=f"{binary.name} of {size} bytes"), device)
        stand_in.kernels[function.binary.name] = lambda address: started.append(
            ctypes.string_at(address, size)
        )

    def on(kernel, device, real=Kernel.on):
        monkeypatch.setattr(kernel, "_loaded", loaded.setdefault(kernel, {}))
        return real(kernel, device)

    def launch(module, *arguments, anew=False):
        op, checks = module._op, []
        with monkeypatch.context() as patch:
            patch.setattr(op, "_launch", lambda *given, full=op._launch: checks.append(0) or full(*given))
            if anew:
                patch.setattr(op, "prepared", {})
            op.launch(*arguments)
        return started[-1], not checks

    interpreter.bind_on_the_cpu(monkeypatch, 90, 132)
    loaded, launch.started = {}, started
    monkeypatch.setattr(Function, "__init__", noting)
    monkeypatch.setattr(Kernel, "on", on)
    monkeypatch.setattr(attention, "backend", lambda *_: "hopper")
    for module in OPS:
        monkeypatch.setattr(module._op, "prepared", {})
    with driver.made_current(DEVICE):  # a launch is reused only on the current device
        yield launch


def cases():
    x, rows = normal(2, 9, 384)[..., 128:], modulation(2, 256)
    dense, nvfp4 = (store_for(form).allocate(x, x.shape, BF16) for form in ("dense", "nvfp4"))
    table, scales = normal(2, 12, 1, 128).float(), torch.ones(3, dtype=torch.int32)
    lengths, codes = torch.tensor([3, 9], dtype=torch.int32), torch.empty(2, 12, 256, dtype=torch.uint8)
    product, low_rank = (
        make_case(("e4m3", "fp8"), (2, 9, 128), 256, BF16),
        make_low_rank(2, 9, 256, 8, 1, BF16),
    )
    picked, places = modulation(2, 3, 256)._replace(picks=torch.ones(2, 9).long()), torch.ones(2, 12).int()
    return {
        activation: (x, added_to(x, rows, 5), None, nvfp4),
        norm: (
            x,
            norm.Norm("rms_norm", 1e-6, normal(256).float(), None, picked, 3, 4, stream=normal(2, 9, 256)),
            nvfp4,
        ),
        gated: ("silu", normal(2, 9, 512), None, nvfp4),
        key_places: (normal(2, 9) > 0, key_places.KeyPlaces(places, lengths)),
        qk: (
            x,
            qk.QKNorm(normal(128), 1e-6, 128, table, table, scales, 1),
            codes,
            3,
            x,
            normal(2, 12, 256),
            places,
        ),
        attention: (Problem(x, x, x, 128, key_lengths=lengths), nvfp4),
        gemm: (*product, low_rank, added_to(x, rows, 2), dense, None, BF16, "hopper", False),
    }


@pytest.mark.parametrize("module", OPS, ids=lambda module: module.__name__)
def test_every_address_follows_the_new_tensors(launch, module):
    first, second = (move(cases()[module], "cpu") for _ in range(2))
    before, _ = launch(module, *first)
    found, kept = launch(module, *second)
    assert kept and found != before and found == launch(module, *second, anew=True)[0]


@pytest.mark.parametrize("module", OPS, ids=lambda module: module.__name__)
def test_a_recording_takes_a_kept_launch_and_leaves_it_as_it_was(launch, module):
    first, second, third = (move(cases()[module], "cpu") for _ in range(3))
    given, others = ([x for x in tree_leaves(case) if torch.is_tensor(x)] for case in (second, third))
    launch(module, *first)
    (_, kept), recorded = recording.record(lambda: launch(module, *second), given, [])
    expected = launch(module, *third, anew=True)[0]
    assert launch(module, *first) == (launch(module, *first, anew=True)[0], True)
    recorded(others, [x.untyped_storage().data_ptr() for x in others])
    assert kept and launch.started[-1] == expected


def test_a_gemm_keeps_its_weights_expansion_with_it(launch, stand_in):
    def arguments():
        x, weight = make_case(("e4m3", "nvfp4"), (1, 9, 128), 256, BF16)
        out = store_for("dense").allocate(x.codes, (1, 9, 256), BF16)
        return x, weight, None, PLAIN, out, x.codes.new_empty(256, 128), BF16, "hopper", False

    first, second = arguments(), arguments()
    launch(gemm, *first)
    found, kept = launch(gemm, *second)
    expansion = expand.Expansion.from_address(stand_in.launches[-2].parameter(0))
    assert kept and (expansion.codes, expansion.out) == (second[1].codes.data_ptr(), second[5].data_ptr())
    assert found == launch(gemm, *second, anew=True)[0]


def test_tensors_that_were_one_may_come_apart(launch):
    x, out = normal(2, 9, 128), store_for("dense").allocate(normal(1), (2, 9, 128), BF16)
    launch(attention, Problem(x, x, x, 128), out)
    apart = Problem(x, x.clone(), x.clone(), 128)
    assert launch(attention, apart, out)[0] == launch(attention, apart, out, anew=True)[0]


def test_work_on_temporary_tensors_is_never_kept(launch):
    wide, out = normal(2, 9, 256), store_for("dense").allocate(normal(1), (2, 9, 128), BF16)
    x, misaligned = wide[..., :128], wide[..., 1:129]
    assert [launch(activation, x, PLAIN, None, out)[1] for _ in range(2)] == [False, True]
    assert not any(launch(activation, misaligned, PLAIN, None, out)[1] for _ in range(2))
    assert not any(launch(attention, Problem(x, x, x, 128, "int8"), out)[1] for _ in range(2))


def test_a_wrong_tensor_is_still_refused_after_a_good_call(launch):
    x, epilogue, _, out = cases()[activation]
    launch(activation, x, epilogue, None, out)
    for stream in (x[:, :4], x.half()):
        with pytest.raises(KernelError, match="The residual should be"):
            launch(activation, x, added_to(stream, *epilogue.residual[1:]), None, out)
