"""8-bit attention for any GPU from Ampere on, in Triton (`attention_triton_kernels`)."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from surgery import formats
from surgery.errors import KernelError, OptionError
from surgery.ops import attention_triton_kernels as kernels
from surgery.ops import launch, triton_jit, triton_launch

HEAD_DIMS = (64, 128)


def compile_for(capability: int, dtype: torch.dtype, head_dim: int, static: bool) -> list[CompiledKernel]:
    """`statistics` unless `static`, then `prepare` and `attend`."""
    half = "fp16" if launch.is_half(dtype) else "bf16"
    source, codes = ("fp8e4nv", "fp8e4nv") if static else (half, "i8")
    values = "fp8e4nv" if capability >= 89 else half
    multiples = {"q": 16 if static else 8, "k": 16 if static else 8, "v": 8, "out": 8}
    common = {
        **{f"{x}_{axis}": f"i64:{n}" for x, n in multiples.items() for axis in ("batch", "token", "head")},
        **dict.fromkeys(("partials", "k_steps", "v_steps"), "*fp32:16"),
        **{"scales": "*fp32", "queries": "i32", "keys": "i32", "softmax_scale": "fp32"},
    }

    def build(kernel: object, stages: int, **pointers: str) -> CompiledKernel:
        types = common | {name: f"*{element}:16" for name, element in pointers.items()}
        constants = {"D": head_dim} if kernel is kernels.statistics else {"D": head_dim, "STATIC": static}
        options = {"num_warps": 8, "num_stages": stages}
        return triton_jit.compile_for(capability, kernel, types, constants, options)

    return [
        *([] if static else [build(kernels.statistics, 1, k=half, v=half)]),
        build(kernels.prepare, 1, k=source, v=half, k_out=codes, v_out=values),
        build(kernels.attend, 3, q=source, k=codes, v=values, out=half),
    ]


def variants(capability: int) -> Iterator[tuple[torch.dtype, int, bool]]:
    """Arguments of `compile_for` that between them take every branch of the kernels."""
    yield torch.bfloat16, 128, False
    yield torch.float16, 64, capability >= 89


@functools.cache
def _loaded(device: int, dtype: torch.dtype, head_dim: int, static: bool) -> list[triton_launch.Function]:
    capability = triton_jit.capability(device)
    if head_dim not in HEAD_DIMS:
        raise OptionError(f'8-bit attention needs heads of 64 or 128, not {head_dim}; use attention="bf16"')
    if static and capability < 89:
        raise OptionError(f'sm_{capability} has no FP8; use attention="int8" or "bf16"')
    return [
        triton_launch.Function(kernel, device) for kernel in compile_for(capability, dtype, head_dim, static)
    ]


@functools.lru_cache(maxsize=256)
def _launches(
    device: int,
    dtype: torch.dtype,
    static: bool,
    shape: tuple[int, ...],
    keys: int,
    *strides: tuple[int, ...],
) -> list[triton_launch.Launch]:
    batch, queries, heads, width = shape
    values: dict[str, float] = {"queries": queries, "keys": keys, "softmax_scale": width**-0.5}
    for name, steps in zip(("q", "k", "v", "out"), strides, strict=True):
        values |= {
            f"{name}_{axis}": step for axis, step in zip(("batch", "token", "head"), steps, strict=False)
        }
    blocks = [kernels.SPLITS.value, -(-keys // kernels.GROUP.value), -(-queries // kernels.QUERIES.value)]
    grids = zip(_loaded(device, dtype, width, static), blocks[static:], strict=True)
    return [triton_launch.Launch(function, (count, heads, batch), values) for function, count in grids]


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scales: Tensor | None = None) -> None:
    """All are 16-bit `[B, S, H, D]`; `out` has `q`'s shape and 16-byte-aligned strides.

    With `scales`, the bits `[3]` of static scales, `q` and `k` are E4M3 bytes instead.
    """
    device = q.get_device()
    (batch, _, heads, width), keys, static = q.shape, k.shape[1], scales is not None
    source = torch.uint8 if static else v.dtype
    launch.require(v, "Q", q, q.shape, source)
    launch.require(q, "K", k, (batch, keys, heads, width), source)
    launch.require(q, "V", v, k.shape, v.dtype)
    launch.require(q, "The result", out, q.shape, v.dtype)
    if scales is not None:
        launch.require(q, "The attention scales", scales, (3,), torch.int32)
    if not keys or launch.aligned(out) is not out:
        raise KernelError("Attention needs at least one key, and a result with 16-byte-aligned rows")
    if not q.numel():
        return

    q, k, v = map(launch.aligned, (q, k, v))
    *first, prepare, attend = _launches(
        device, v.dtype, static, q.shape, keys, *(x.stride() for x in (q, k, v, out))
    )
    planes, padded = batch * heads, formats.round_up(keys, kernels.GROUP.value)
    k_codes = k.new_empty((planes, padded, width), dtype=torch.uint8)
    v_tiles = torch.empty_like(k_codes, dtype=torch.uint8 if triton_jit.capability(device) >= 89 else v.dtype)
    sizes = [planes * size for size in (kernels.SPLITS.value * 2 * width, padded, width)]
    partials, k_steps, v_steps = k.new_empty(sum(sizes), dtype=torch.float32).split(sizes)
    for statistics in first:
        statistics(*map(launch.address, (k, v, partials)))
    prepare(*map(launch.address, (k, v, partials, scales, k_codes, v_tiles, k_steps, v_steps)))
    attend(*map(launch.address, (q, k_codes, v_tiles, k_steps, v_steps, scales, out)))
