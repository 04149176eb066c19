"""QK-norm and RoPE, stored at a row offset as 16-bit values or E4M3 (kernels/qk.cu)."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError
from surgery.ops import launch
from surgery.ops.jit import Kernel
from surgery.ops.registry import define


def qk_reference(
    x: Tensor,
    weight: Tensor,
    eps: float,
    head_dim: int,
    rope: tuple[Tensor, Tensor] | None = None,
    row: int = 0,
) -> Tensor:
    groups = x.unflatten(-1, (-1, weight.numel()))
    y = torch.rms_norm(groups, groups.shape[-1:], weight.to(x.dtype), eps).flatten(-2)
    if rope is None:
        return y
    cos, sin = (table.reshape(-1, 1, head_dim)[row : row + x.shape[1]] for table in rope)
    heads = y.unflatten(-1, (-1, head_dim)).float()
    turned = torch.stack([-heads[..., 1::2], heads[..., 0::2]], -1).flatten(-2)
    return (heads * cos + turned * sin).flatten(-2).to(x.dtype)


def _reference(
    x: Tensor,
    weight: Tensor,
    eps: float,
    head_dim: int,
    cos: Tensor | None,
    sin: Tensor | None,
    out: Tensor,
    row: int,
    scale: Tensor | None,
    scale_index: int,
    value: Tensor | None,
    value_out: Tensor | None,
) -> None:
    y = qk_reference(x, weight, eps, head_dim, None if cos is None or sin is None else (cos, sin), row)
    if scale is not None:
        y = formats.encode_e4m3(y.float() / formats.from_bits(scale)[scale_index : scale_index + 1])
    out[:, row : row + x.shape[1]] = y
    if value is not None and value_out is not None:
        value_out[:, row : row + x.shape[1]] = value


@functools.cache
def _kernel(
    width: int, group: int, head_dim: int, dtype: torch.dtype, rope: bool, quantize: bool, value: bool
) -> Kernel:
    whole_heads = head_dim % 8 == 0 and width % head_dim == 0
    if not whole_heads or (group != width and (group != head_dim or 256 % group)):
        raise KernelError(
            f"Cannot normalize groups of {group} in {width} columns with heads of {head_dim}: heads must be "
            "a multiple of 8 wide, and a power of two up to 256 if each has its own norm"
        )
    threads = formats.round_up(-(-width // 32), math.lcm(32, head_dim // 8))
    return Kernel(
        "qk.cu",
        "qk_norm",
        threads=threads,
        layout=f"{launch.ROWS * 4}4Pf4x",
        THREADS=threads,
        WIDTH=width,
        GROUP=group,
        HEAD_DIM=head_dim,
        HALF=launch.is_half(dtype),
        ROPE=rope,
        QUANTIZE=quantize,
        VALUE=value,
    )


def _target(
    x: Tensor, name: str, out: Tensor, row: int, dtype: torch.dtype, unit: int
) -> tuple[int, int, int]:
    """`Rows` of `out` from `row` on, with strides multiplied by `unit`."""
    batch, tokens, width = x.shape
    launch.require(x, name, out, (batch, max(out.shape[1], row + tokens), width), dtype)
    if row < 0 or not out.is_contiguous():
        raise KernelError(f"{name} must be contiguous, and its row {row} not negative")
    return out.data_ptr() + row * width * dtype.itemsize, out.shape[1] * width * unit, width * unit


def _launch(
    x: Tensor,
    weight: Tensor,
    eps: float,
    head_dim: int,
    cos: Tensor | None,
    sin: Tensor | None,
    out: Tensor,
    row: int,
    scale: Tensor | None,
    scale_index: int,
    value: Tensor | None,
    value_out: Tensor | None,
) -> None:
    batch, tokens, width = x.shape
    dtype, device, group = x.dtype, x.get_device(), weight.numel()
    x = launch.aligned(x)
    if weight.dtype != dtype:
        weight = weight.to(dtype)
    launch.require(x, "The norm's weight", weight, (group,), dtype)
    tables = (0, 0)
    if cos is not None and sin is not None:
        cos, sin = (_table(table, x, head_dim, row + tokens) for table in (cos, sin))
        tables = (cos.data_ptr() + 4 * row * head_dim, sin.data_ptr() + 4 * row * head_dim)
    stored, scale_at = dtype, 0
    if scale is not None:
        launch.require(x, "The scales", scale, (max(len(scale), scale_index + 1),), torch.int32)
        stored, scale_at = torch.uint8, scale.data_ptr() + 4 * scale_index
    source = target = launch.NO_ROWS
    if value is not None and value_out is not None:
        launch.require(x, "V", value, x.shape, dtype)
        value = launch.aligned(value)
        source, target = launch.rows(value), _target(x, "V's buffer", value_out, row, dtype, 1)
    kernel = _kernel(width, group, head_dim, dtype, cos is not None, scale is not None, value is not None)
    result = _target(x, "The output", out, row, stored, stored.itemsize)
    launch.load(kernel, device)(
        tokens, batch, *launch.rows(x), *source, *result, *target, weight.data_ptr(), *tables, scale_at, eps
    )


def _table(table: Tensor, x: Tensor, head_dim: int, positions: int) -> Tensor:
    if table.shape[-1] != head_dim or table.numel() < positions * head_dim:
        raise KernelError(f"RoPE needs {positions} positions of {head_dim}, but has {list(table.shape)}")
    if table.dtype != torch.float32 or table.get_device() != x.get_device():
        table = table.to(x.device, torch.float32)
    return table.contiguous()


_op = define(
    "qk_norm(Tensor x, Tensor weight, float eps, int head_dim, Tensor? cos, Tensor? sin, Tensor(a!) out, "
    "SymInt row, Tensor? scale, int scale_index, Tensor? value, Tensor(b!)? value_out) -> ()",
    cpu=_reference,
    cuda=_launch,
)


def qk_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    head_dim: int,
    *,
    rope: tuple[Tensor, Tensor] | None = None,
    out: Tensor | None = None,
    row: int = 0,
    scale: Tensor | None = None,
    scale_index: int = 0,
    value: Tensor | None = None,
    value_out: Tensor | None = None,
) -> Tensor:
    """RMSNorm of `x` `[B, S, H * head_dim]` over groups as wide as `weight`, then RoPE.

    The tables are read, and `out` is written, from `row` on. With `scale` the result is E4M3, as
    uint8. `value` is copied to the same rows of `value_out`.
    """
    if (value is None) != (value_out is None):
        raise ValueError("value and value_out come as a pair")
    if out is None:
        out = x.new_empty(x.shape, dtype=x.dtype if scale is None else torch.uint8)
    cos, sin = (None, None) if rope is None else rope
    _op(x, weight, eps, head_dim, cos, sin, out, row, scale, scale_index, value, value_out)
    return out


def variants() -> Iterator[Kernel]:
    yield _kernel(5120, 5120, 128, torch.bfloat16, True, True, False)
    yield _kernel(3072, 128, 128, torch.bfloat16, True, False, True)
    yield _kernel(1536, 1536, 128, torch.float16, False, False, False)
