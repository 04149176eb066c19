"""8-bit attention for any GPU from Ampere on, in Triton (`triton_kernels`)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda import driver
from surgery.cuda import triton as compiler
from surgery.cuda.parameters import address
from surgery.errors import KernelError
from surgery.ops.attention import triton_kernels as kernels
from surgery.ops.checks import aligned, is_half
from surgery.ops.triton_dot import UNIT_SCALED_FP8


def compile_for(
    capability: int, dtype: torch.dtype, head_dim: int, static: bool, lengths: bool, sharing: int = 1
) -> list[compiler.Compiled]:
    """`statistics` unless `static`, then `prepare` and `attend`."""
    half = "fp16" if is_half(dtype) else "bf16"
    source, codes = ("fp8e4nv", "fp8e4nv") if static else (half, "i8")
    values = "fp8e4nv" if capability >= 89 else half
    multiples = {"q": 16 if static else 8, "k": 16 if static else 8, "v": 8, "out": 8}
    common = {
        **{f"{x}_{axis}": f"i64:{n}" for x, n in multiples.items() for axis in ("batch", "token", "head")},
        **dict.fromkeys(("partials", "k_steps", "v_steps"), "*fp32:16"),
        **{"scales": "*fp32", "lengths": "*i32", "queries": "i32", "keys": "i32", "softmax_scale": "fp32"},
    }

    choices = {
        "D": head_dim,
        "STATIC": static,
        "LENGTHS": lengths,
        "SHARING": sharing,
        "UNIT_SCALES": capability in UNIT_SCALED_FP8,
    }

    def build(kernel: Any, stages: int, **pointers: str) -> compiler.Compiled:
        types = common | {name: f"*{element}:16" for name, element in pointers.items()}
        constants = {name: value for name, value in choices.items() if name in kernel.arg_names}
        return compiler.compile_for(
            capability, kernel, types, constants, {"num_warps": 8, "num_stages": stages}
        )

    return [
        *([] if static else [build(kernels.statistics, 1, k=half, v=half)]),
        build(kernels.prepare, 1, k=source, v=half, k_out=codes, v_out=values),
        build(kernels.attend, 3, q=source, k=codes, v=values, out=half),
    ]


def variants(capability: int) -> Iterator[tuple[torch.dtype, int, bool, bool]]:
    """Arguments of `compile_for` that between them take every branch of the kernels."""
    yield torch.bfloat16, 128, False, False
    yield torch.float16, 64, capability >= 89, True


@functools.cache
def _loaded(device: int, *variant: Any) -> list[compiler.TritonFunction]:
    return [
        compiler.TritonFunction(kernel, device) for kernel in compile_for(driver.capability(device), *variant)
    ]


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scales: Tensor | None, lengths: Tensor | None) -> None:
    """A checked `Problem`'s tensors, as `[B, S, H, D]`."""
    if aligned(out) is not out:
        raise KernelError("Attention needs a result with 16-byte-aligned rows")
    q, k, v = map(aligned, (q, k, v))
    (batch, keys, heads, width), (queries, query_heads), device = k.shape, q.shape[1:3], q.get_device()
    planes, padded = batch * heads, formats.round_up(keys, kernels.GROUP.value)
    k_codes = k.new_empty((planes, padded, width), dtype=torch.uint8)
    v_tiles = torch.empty_like(k_codes, dtype=torch.uint8 if driver.capability(device) >= 89 else v.dtype)
    sizes = [planes * size for size in (kernels.SPLITS.value * 2 * width, padded, width)]
    floats = k.new_empty(sum(sizes), dtype=torch.float32)
    partials, k_steps, v_steps = map(address, floats.split(sizes))

    def strided(name: str, x: Tensor) -> dict[str, int]:
        steps = zip(("batch", "token", "head"), x.stride(), strict=False)
        return {name: x.data_ptr()} | {f"{name}_{axis}": step for axis, step in steps}

    common = {"keys": keys, "lengths": address(lengths)}
    sources = strided("k", k) | strided("v", v) | {"partials": partials}
    steps = {"scales": address(scales), "k_steps": k_steps, "v_steps": v_steps}
    *first, prepare, attend = _loaded(
        device, v.dtype, width, scales is not None, lengths is not None, query_heads // heads
    )
    for statistics in first:
        statistics((kernels.SPLITS.value, heads, batch), **common, **sources)
    grid = (padded // kernels.GROUP.value, heads, batch)
    prepare(grid, **common, **sources, **steps, k_out=k_codes.data_ptr(), v_out=v_tiles.data_ptr())
    attend(
        (-(-queries // kernels.QUERIES.value), query_heads, batch),
        **common | steps | strided("q", q) | strided("out", out),
        k=k_codes.data_ptr(),
        v=v_tiles.data_ptr(),
        queries=queries,
        softmax_scale=width**-0.5,
    )
