"""How each Triton kernel of sparse attention is compiled."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from surgery.cuda import driver
from surgery.cuda import triton as compiler
from surgery.ops.attention import order_kernels, sparse_kernels, triton_kernels
from surgery.ops.checks import is_half
from surgery.ops.triton_dot import UNIT_SCALED_FP8


class Form(NamedTuple):
    """What the kernels have to know about a problem when they are compiled."""

    dtype: torch.dtype
    head_dim: int
    static: bool
    lengths: bool
    hopper: bool  # kernels/attention_sparse.cu reads the blocks


class Build(NamedTuple):
    kernel: Any
    warps: int
    chunk: int = 0  # the rows that a program takes at a time
    stages: int = 1


BUILDS = {
    "raster": Build(order_kernels.raster, 2),
    "moments": Build(order_kernels.moments, 8, 64),  # Triton 3.6 cannot pipeline it for sm_100
    "basis": Build(order_kernels.basis, 8),
    "project": Build(order_kernels.project, 4, 128),
    "split_large": Build(order_kernels.split, 16, 2048),
    "split_medium": Build(order_kernels.split, 4, 512),
    "split_small": Build(order_kernels.split, 1, 128),
    "statistics": Build(triton_kernels.statistics, 8),
    "totals": Build(sparse_kernels.totals, 4),
    "gather_queries": Build(sparse_kernels.gather_queries, 4, 64),
    "gather_keys": Build(sparse_kernels.gather_keys, 4),
    "rank": Build(sparse_kernels.rank, 4, 32),
    "route": Build(sparse_kernels.route, 1),
    "attend": Build(sparse_kernels.attend_sparse, 8, stages=3),
}
_FP32 = "covariances means shifts partials key_means v_scales q_scales k_scales pooled_queries pooled"


def compile_for(capability: int, build: Build, form: Form) -> compiler.Compiled:
    half = "fp16" if is_half(form.dtype) else "bf16"
    source, codes = ("fp8e4nv", "fp8e4nv") if form.static else (half, "i8")
    elements = {
        **{"q": source, "k": source, "v": half, "out": half, "q_codes": codes, "k_codes": codes},
        "v_codes": "fp8e4nv" if capability >= 89 else half,
        **dict.fromkeys(("order", "spare", "routes"), "i32"),
        **dict.fromkeys(("axes", "features", "positions", "ranks"), "fp16"),
        **dict.fromkeys(_FP32.split(), "fp32"),
    }
    multiples = {"q": 16 if form.static else 8, "k": 16 if form.static else 8, "v": 8, "out": 8}
    special = {
        **{name: f"*{element}:16" for name, element in elements.items()},
        **{f"{x}_{axis}": f"i64:{n}" for x, n in multiples.items() for axis in ("batch", "token", "head")},
        **dict.fromkeys(("slots", "ranked", "tile"), "i32:16"),
        **{"scales": "*fp32", "lengths": "*i32", "softmax_scale": "fp32"},
    }
    choices = {
        "D": form.head_dim,
        "STATIC": form.static,
        "LENGTHS": form.lengths,
        "HOPPER": form.hopper,
        "CHUNK": build.chunk,
        "UNIT_SCALES": capability in UNIT_SCALED_FP8,
    }
    names = build.kernel.arg_names
    constants = {name: choices[name] for name in names if name in choices}
    types = {name: special.get(name, "i32") for name in names if name not in choices}
    options = {"num_warps": build.warps, "num_stages": build.stages}
    return compiler.compile_for(capability, build.kernel, types, constants, options)


@functools.cache
def loaded(device: int, build: Build, form: Form) -> compiler.TritonFunction:
    return compiler.TritonFunction(compile_for(driver.capability(device), build, form), device)


def compile_stage(capability: int, stage: str, form: Form) -> list[compiler.Compiled]:
    return [compile_for(capability, BUILDS[stage], form)]


def variants(capability: int) -> Iterator[tuple[str, Form]]:
    """Between them they take every branch of the kernels."""
    for stage, build in BUILDS.items():
        hopper = capability == 90 and "HOPPER" in build.kernel.arg_names
        yield stage, Form(torch.bfloat16, 128, False, False, hopper)
        if "D" in build.kernel.arg_names and build.kernel is not triton_kernels.statistics:
            yield stage, Form(torch.float16, 64, capability >= 89, True, False)
