"""A pretended GPU, on which whole models take their GPU path with CPU tensors. No kernel compiles or runs."""

import contextlib
import itertools
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from surgery.cuda import background, builds, driver, nvrtc, rehearsal
from surgery.engine import replay
from surgery.errors import KernelError
from surgery.ops import registry, selftest, selftest_variants
from surgery.runtime import ahead

_REAL = SimpleNamespace(
    cubin=nvrtc.Kernel.cubin,
    capability=driver.capability,
    verify=selftest.verify,
    linear=torch.nn.functional.linear,
)
_indices = itertools.count(16)  # the package caches by device, so each test gets one that has never been seen


def _linear_without_values(x, weight, bias=None):
    return x.new_empty(*x.shape[:-1], len(weight))


class Pretended:
    def __init__(self):
        self.device = torch.device("cuda", next(_indices))
        self.ahead, self.on_demand = [], []  # the kernels that were compiled, by which thread did it
        self.timings, self.verified, self.broken = 0, [], "nothing"

    def compile(self, name):
        if self.broken in name:
            raise KernelError(f"cannot compile {name}")
        (self.ahead if threading.current_thread().name == "surgery-compiler" else self.on_demand).append(name)

    def place(self, model):
        """Its tensors stay on the CPU, but its modules bind for the GPU, after the self-test."""
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # aligned, as a file's are not
        ahead._place(model, model._surgery.options, self.device.index)
        return model

    @contextlib.contextmanager
    def holding_tensors(self, holds=True):
        """CPU tensors say that they are on this GPU."""
        is_cuda = property(lambda x: holds and not x.is_meta)
        with (
            mock.patch.object(torch.Tensor, "is_cuda", is_cuda),
            mock.patch.object(
                torch.nn.functional, "linear", _linear_without_values if holds else _REAL.linear
            ),
            mock.patch.object(torch.Tensor, "get_device", lambda x: self.device.index if x.is_cuda else -1),
        ):
            yield


def forget_kernels():
    """Drops what rehearsals have left under the meta device's index, and what the stand-in has loaded."""
    for module in [module for name, module in sys.modules.items() if name.startswith("surgery.ops")]:
        for value in vars(module).values():
            if isinstance(value, registry.Op):
                value.prepared = {}
            elif hasattr(value, "cache_clear"):
                value.cache_clear()


@pytest.fixture
def pretended(request, stand_in, monkeypatch, tmp_path):
    """A Hopper, unless the parameter is another capability."""
    compiler = pytest.importorskip("surgery.cuda.triton")
    from surgery.ops.gemm import cublas, select, tuning

    gpu, capability = Pretended(), getattr(request, "param", 90)

    def compile_cuda(kernel, capability):
        gpu.compile(repr(kernel))
        return nvrtc.Compiled(b"cubin", "", "")

    def compile_triton(kernel, capability, types, constants, options):
        gpu.compile(f"{kernel.__name__}{constants}{options}")
        return compiler._UNBUILT._replace(name=kernel.__name__)

    def measure(candidates):
        gpu.timings += 1
        return {name: run() is None or 1.0 for name, run in candidates.items()}

    def verify(check, device):
        """As the real one, but for the comparison."""
        if rehearsal.current.testing:
            return _REAL.verify(check, device)
        gpu.verified.append(check.name)
        with gpu.holding_tensors():
            return (check.kernel or check.reference)(*check.arguments)

    @contextlib.contextmanager
    def plainly(device):
        with gpu.holding_tensors(False), torch.no_grad():  # a self-test makes its inputs on the CPU
            yield

    small = dict(TOKENS=16, WIDTH=384, COLUMNS=384)
    sizes = dict(multi_processor_count=132, shared_memory_per_multiprocessor=228 * 1024)
    properties = {gpu.device.index: SimpleNamespace(major=capability // 10, minor=capability % 10, **sizes)}
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(background.VARIABLE, "2")
    for owner, replaced in {
        torch.cuda: dict(
            is_available=lambda: True,
            device_count=lambda: 128,
            current_device=lambda: gpu.device.index,
            device=contextlib.nullcontext,
            get_device_name=lambda device: "GPU",
            is_current_stream_capturing=lambda: False,
        ),
        driver: dict(_properties=properties.__getitem__, capability=_REAL.capability),
        nvrtc.Kernel: dict(compile=compile_cuda, cubin=_REAL.cubin),
        compiler: dict(_compile=compile_triton),
        compiler.TritonFunction: dict(
            __init__=lambda *_: None, matrix=lambda *_: {}, __call__=lambda *_, **fields: None
        ),
        builds: dict(_builds={}),
        select.agreement: dict(require=lambda *arguments: None),
        tuning: dict(measure=measure, _choices={}),
        cublas: dict(run=lambda product, out: None),
        selftest: dict(verify=verify, _plainly=plainly, KEYS=200, **small),
        selftest_variants: small,
        rehearsal: dict(device_of=lambda x, real=rehearsal.device_of: gpu.device if x.is_cuda else real(x)),
        replay: dict(pays=lambda x: False),
    }.items():
        for name, value in replaced.items():
            monkeypatch.setattr(owner, name, value)
    forget_kernels()
    yield gpu
    background.finish()
    forget_kernels()
