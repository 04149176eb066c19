"""Compiles every kernel for a GPU that need not be present."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from surgery.cuda.driver import architecture
from surgery.cuda.nvrtc import Kernel
from surgery.errors import KernelError, OptionError
from surgery.ops import activation, expand, gated, gemv, key_places, norm, qk, quantize_tokens
from surgery.ops.attention import hopper as attention_hopper
from surgery.ops.attention import inputs as attention_inputs
from surgery.ops.gemm import hopper as gemm_hopper

_CUDA_OPS = (
    norm,
    activation,
    gated,
    quantize_tokens,
    qk,
    key_places,
    expand,
    gemv,
    gemm_hopper,
    attention_inputs,
    attention_hopper,
)
# The shared memory that one block may use, in KB, by compute capability.
SHARED_KB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class Build(NamedTuple):
    name: str
    ptx: str
    shared_bytes: int


def capability_of(arch: str) -> int:
    """Takes `sm_100a`, `sm_100` or `100`."""
    for capability in SHARED_KB:
        if arch.lower().removeprefix("sm_") in (
            str(capability),
            architecture(capability).removeprefix("sm_"),
        ):
            return capability
    raise OptionError(f"{arch!r} is not one of {', '.join(map(architecture, SHARED_KB))}.")


def cuda_kernels() -> Iterator[Kernel]:
    for op in _CUDA_OPS:
        yield from op.variants()


def build_cuda(kernel: Kernel, capability: int) -> Build:
    return _fitted(Build(repr(kernel), kernel.compile(capability).ptx, kernel.shared_bytes), capability)


def jobs(capability: int) -> Iterator[Callable[[], list[Build]]]:
    """One function per specialization. It raises `KernelError` if that does not compile, or does not fit."""
    for kernel in cuda_kernels():
        if kernel.supports(capability):
            yield functools.partial(lambda kernel: [build_cuda(kernel, capability)], kernel)
    try:
        from surgery.ops.attention import sparse_builds
        from surgery.ops.attention import triton as attention_triton
        from surgery.ops.gemm import triton as gemm_triton
        from surgery.ops.pixels import triton as pixels_triton
    except ImportError as error:
        raise KernelError(f"Triton is not available; it comes with torch's CUDA builds: {error}") from error
    for variant in gemm_triton.variants(capability):
        yield functools.partial(
            _build_triton, lambda *options: [gemm_triton.compile_for(*options)], capability, *variant
        )
    for options in attention_triton.variants(capability):
        yield functools.partial(_build_triton, attention_triton.compile_for, capability, *options)
    for stage, form in sparse_builds.variants(capability):
        yield functools.partial(_build_triton, sparse_builds.compile_stage, capability, stage, form)
    for (build,) in pixels_triton.variants(capability):
        yield functools.partial(_build_triton, pixels_triton.compile_for, capability, build)


def _build_triton(compile_for: Callable[..., list[Any]], capability: int, *options: Any) -> list[Build]:
    from surgery.cuda.triton import binary_of

    builds = []
    for kernel in compile_for(capability, *options):
        binary_of(kernel)
        builds.append(_fitted(Build(f"{kernel.name}{options}", kernel.ptx, kernel.shared_bytes), capability))
    return builds


def _fitted(build: Build, capability: int) -> Build:
    limit = SHARED_KB.get(capability, min(SHARED_KB.values()))
    if build.shared_bytes > 1024 * limit:
        raise KernelError(
            f"{build.name} needs {build.shared_bytes / 1024:.0f} KB of shared memory; "
            f"{architecture(capability)} has {limit} KB"
        )
    return build
