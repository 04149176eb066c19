"""Runs the GPU tests on kernels that were built for another GPU, or by another Triton.

`pytest -m gpu --as-gpu sm_89` reports that capability to the package, and hands the driver each kernel's
PTX, which it translates for the GPU at hand.

`pytest -m gpu --triton-builds FOLDER` takes Triton's kernels from that folder, and leaves a request for each
that is missing. `python -m tests.support.other_builds FOLDER` builds them, on any machine.
"""

import hashlib
import importlib
import pickle
import sys
from pathlib import Path

from surgery.cuda import disk_cache, driver, nvrtc


def run_as(capability):
    from surgery.cuda import triton as compiler

    def ptx_of_cuda(kernel, capability):
        key = "PTX", nvrtc._toolchain(), kernel._text(), kernel, capability
        if (ptx := disk_cache.read("kernels", key)) is None:
            disk_cache.write("kernels", key, ptx := kernel.compile(capability).ptx.encode() + b"\0")
        return ptx

    def ptx_of_triton(*request, compile_for=compiler.compile_for):
        compiled = compile_for(*request)
        return compiled._replace(cubin=compiled.ptx.encode() + b"\0")

    driver.capability = lambda device: capability
    nvrtc.Kernel.cubin = ptx_of_cuda
    compiler.compile_for = ptx_of_triton


def _build_of(request, kernel):
    """Named after the kernel's source too, so that a stale build is never taken."""
    sources = [Path(sys.modules[name].__file__) for name in (kernel.__module__, "surgery.ops.triton_dot")]
    return request.with_suffix(f".{_digest([source.read_bytes() for source in sources])}.build")


def _digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def take_triton_builds(folder):
    from surgery.cuda import triton as compiler

    def carried(capability, kernel, *rest, compile_for=compiler.compile_for):
        wanted = capability, kernel.__module__, kernel.__name__, *rest
        request = folder / f"{_digest(wanted)}.request"
        if (build := _build_of(request, kernel)).exists():
            request.with_suffix(".taken").touch()
            return pickle.loads(build.read_bytes())
        request.write_bytes(pickle.dumps(wanted))
        request.with_suffix(".missed").touch()
        return compile_for(capability, kernel, *rest)

    folder.mkdir(exist_ok=True)
    compiler.compile_for = carried


def tally(folder):
    """Of the run that has just ended."""
    counts = {}
    for outcome in ("taken", "missed"):
        counts[outcome] = len([mark.unlink() for mark in list(folder.glob(f"*.{outcome}"))])
    return f"{counts['taken']} Triton kernels came from {folder}; {counts['missed']} were not there"


def build_requests(folder):
    from surgery.cuda import triton as compiler

    for request in sorted(folder.glob("*.request")):
        capability, module, name, *rest = pickle.loads(request.read_bytes())
        kernel = getattr(importlib.import_module(module), name)
        _build_of(request, kernel).write_bytes(pickle.dumps(compiler.compile_for(capability, kernel, *rest)))


if __name__ == "__main__":
    build_requests(Path(sys.argv[1]))
