"""QK-norm and RoPE, stored at a token offset as 16-bit values or E4M3 (kernels/qk.cu)."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, POINTER, Rows, rows, structure
from surgery.errors import KernelError
from surgery.ops.checks import aligned, is_half, require
from surgery.ops.registry import Op

ROPES = (None, "pairs", "complex", "halves")  # numbered as in the kernel
_Params = structure(
    "Params",
    **dict.fromkeys(("x", "value", "out", "value_out", "cos", "sin"), Rows),
    weight=POINTER,
    scale=POINTER,
    eps=FLOAT,
    places=Rows,
)


class QKNorm(NamedTuple):
    """RMSNorm over groups as wide as `weight`, then RoPE on the first T columns of each head.

    The tables are `[S, T]` or `[B or 1, S, 1, T]`. `rope` says which columns turn together:

        pairs     neighbours. The tables have a value for each column.
        complex   neighbours. `cos` holds the cosine and the sine of each pair, and there is no `sin`.
        halves    columns i and i + T / 2. The tables have a value for each column.

    With `scales`, the result is E4M3 at `scales[scale_index]`, as uint8.
    """

    weight: Tensor
    eps: float
    head_dim: int
    cos: Tensor | None = None
    sin: Tensor | None = None
    scales: Tensor | None = None
    scale_index: int = 0
    rope: str = "pairs"
    turned: int = 0  # T, if it is not the whole head
    origin: int = 0  # the token of the tables' first row
    weight_offset: int = 0  # is added to the weight

    def applied_to(self, x: Tensor, first: int = 0) -> Tensor:
        """`x` is `[B, S, H x head_dim]`, and holds the tokens from `first` on."""
        groups, weight = x.unflatten(-1, (-1, self.weight.numel())), self.weight
        if self.weight_offset or weight.dtype != x.dtype:
            groups, weight = groups.float(), weight.float() + self.weight_offset
        y = torch.rms_norm(groups, groups.shape[-1:], weight, self.eps).flatten(-2).to(x.dtype)
        if self.cos is not None:
            heads = y.unflatten(-1, (-1, self.head_dim)).float()
            y = self._rotated(heads, self.tables(x, first)).flatten(-2).to(x.dtype)
        if self.scales is None:
            return y
        scale = formats.from_bits(self.scales)[self.scale_index : self.scale_index + 1]
        return formats.encode_e4m3(y.float() / scale)

    def tables(self, x: Tensor, first: int) -> list[Tensor]:
        """Views `[B or 1, S, 1, T]` of those rows of the one or two tables that `x`'s tokens need."""
        given = [table for table in (self.cos, self.sin) if table is not None]
        (batch, tokens, _), start, shape = x.shape, first - self.origin, given[0].shape
        if [table.shape for table in given] != [shape] * (1 if self.rope == "complex" else 2):
            raise KernelError(f"RoPE's tables are {' and '.join([str(list(t.shape)) for t in given])}")
        samples, positions, heads, width = (
            (1, shape[0], 1, shape[1]) if len(shape) == 2 else (1, 1, 1, *shape)[-4:]
        )
        turned = self.turned or self.head_dim
        fits = heads == 1 and width == turned and turned <= self.head_dim and turned % 2 == 0
        if not fits or (samples != 1 and samples != batch) or not 0 <= start <= positions - tokens:
            raise KernelError(
                f"RoPE needs {start + tokens} positions of {turned} for 1 or {batch} samples, "
                f"but has {list(shape)}"
            )
        return [table.reshape(samples, positions, 1, turned)[:, start : start + tokens] for table in given]

    def _rotated(self, heads: Tensor, tables: list[Tensor]) -> Tensor:
        if self.rope == "complex":
            tables = [tables[0][..., part::2].repeat_interleave(2, -1) for part in (0, 1)]
        (cos, sin), turned = tables, tables[0].shape[3]
        x = heads[..., :turned]
        if self.rope == "halves":
            others = torch.cat([-x[..., turned // 2 :], x[..., : turned // 2]], -1)
        else:
            others = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
        x = x * cos + others * sin
        return x if turned == self.head_dim else torch.cat([x, heads[..., turned:]], -1)


def qk_norm(
    x: Tensor,
    how: QKNorm,
    out: Tensor,
    first: int = 0,
    value: Tensor | None = None,
    value_out: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """Writes `out` from token `first` on. `value` is copied to the same tokens of `value_out`.

    With `places`, as `key_places` gives them for all of `out`, each token goes to its place instead.
    """
    _op.on(x)(x, how, out, first, value, value_out, places)


def put_tokens(out: Tensor, x: Tensor, first: int, places: Tensor | None) -> None:
    if places is None:
        out.narrow(1, first, x.shape[1]).copy_(x)
    else:
        out.scatter_(1, places.narrow(1, first, x.shape[1]).long()[..., None].expand_as(x), x)


def _reference(
    x: Tensor,
    how: QKNorm,
    out: Tensor,
    first: int,
    value: Tensor | None,
    value_out: Tensor | None,
    places: Tensor | None,
) -> None:
    put_tokens(out, how.applied_to(x, first), first, places)
    if value is not None and value_out is not None:
        put_tokens(value_out, value, first, places)


def takes_heads(width: int, group: int, head_dim: int) -> bool:
    whole_heads = head_dim % 8 == 0 and width % head_dim == 0
    return whole_heads and (group == width or (group == head_dim and 256 % group == 0))


class _Steps(NamedTuple):
    """The kernel's switches."""

    rope: str | None = None
    turned: int = 0
    quantize: bool = False
    value: bool = False
    placed: bool = False
    float_weight: bool = False
    weight_offset: int = 0


@functools.cache
def _kernel(dtype: torch.dtype, width: int, group: int, head_dim: int, steps: _Steps) -> Kernel:
    if not takes_heads(width, group, head_dim) or (
        steps.rope == "halves" and (group != head_dim or 256 % group)
    ):
        raise KernelError(
            f"Cannot normalize groups of {group} in {width} columns with heads of {head_dim}: heads must be "
            "a multiple of 8 wide, and a power of two up to 256 if each has its own norm or turns in halves"
        )
    threads = formats.round_up(-(-width // 32), math.lcm(32, head_dim // 8))
    return Kernel(
        "qk.cu",
        "qk_norm",
        _Params,
        threads=threads,
        THREADS=threads,
        WIDTH=width,
        GROUP=group,
        HEAD_DIM=head_dim,
        HALF=is_half(dtype),
        ROPE=ROPES.index(steps.rope),
        TURNED=steps.turned or head_dim,
        QUANTIZE=steps.quantize,
        VALUE=steps.value,
        PLACED=steps.placed,
        FLOAT_WEIGHT=steps.float_weight,
        WEIGHT_OFFSET=steps.weight_offset,
    )


def _launch(
    x: Tensor,
    how: QKNorm,
    out: Tensor,
    first: int,
    value: Tensor | None,
    value_out: Tensor | None,
    places: Tensor | None,
) -> Launched | None:
    (batch, tokens, width), dtype, weight, scales = x.shape, x.dtype, how.weight, how.scales
    x, weight = aligned(x), aligned(weight if weight.dtype == dtype else weight.float())
    require(x, "The norm's weight", weight, (weight.numel(),), weight.dtype)
    tables = [] if how.cos is None else [_readable(table, x) for table in how.tables(x, first)]
    optional: dict[str, Any] = {
        name: Rows(table.data_ptr(), table.stride(0) * (len(table) > 1), table.stride(1))
        for name, table in zip(("cos", "sin"), tables, strict=False)
    }
    if scales is not None:
        require(x, "The scales", scales, (max(len(scales), how.scale_index + 1),), torch.int32)
        optional["scale"] = scales.data_ptr() + 4 * how.scale_index
    if places is not None:
        require(x, "The keys' places", places, (batch, out.shape[1]), torch.int32)
        optional["places"] = Rows(places.data_ptr() + 4 * first * places.stride(1), *places.stride())
    if value is not None and value_out is not None:
        require(x, "V", value, x.shape, dtype)
        require(x, "The joined V", value_out, out.shape, dtype)
        value = aligned(value)
        optional["value"], optional["value_out"] = (
            rows(value),
            _bytes_from(x, value_out, first, dtype, places),
        )
    steps = _Steps(
        rope=how.rope if tables else None,
        turned=tables[0].shape[3] if tables else 0,
        quantize="scale" in optional,
        value="value" in optional,
        placed="places" in optional,
        float_weight=weight.dtype == torch.float32,
        weight_offset=how.weight_offset,
    )
    result = _bytes_from(x, out, first, dtype if scales is None else torch.uint8, places)
    return _kernel(dtype, width, weight.numel(), how.head_dim, steps).on(x.get_device())(
        (tokens, batch, 1), x=rows(x), out=result, weight=weight.data_ptr(), eps=how.eps, **optional
    )


def _readable(table: Tensor, x: Tensor) -> Tensor:
    """The kernel reads rows of an odd width value by value, and the others 16 bytes at a time."""
    if table.dtype != torch.float32 or table.get_device() != x.get_device():
        table = table.to(x.device, torch.float32)
    return table if table.shape[3] % 8 and table.stride(3) == 1 else aligned(table)


def _bytes_from(x: Tensor, out: Tensor, first: int, dtype: torch.dtype, places: Tensor | None) -> Any:
    """`Rows` of `out`, with strides in bytes. They start at token `first`, unless there are `places`."""
    (batch, tokens, width), length = x.shape, out.shape[1]
    require(x, "The result", out, (batch, max(length, first + tokens), width), dtype)
    if first < 0 or not out.is_contiguous():
        raise KernelError(f"The result must be contiguous, and its first token {first} not negative")
    size = width * dtype.itemsize
    return Rows(out.data_ptr() + first * size * (places is None), length * size, size)


_op = Op("qk_norm", _reference, _launch, ("out", "value_out"))


def variants() -> Iterator[Kernel]:
    yield _kernel(torch.bfloat16, 5120, 5120, 128, _Steps("pairs", quantize=True))
    yield _kernel(torch.bfloat16, 3072, 128, 128, _Steps("pairs", value=True))
    yield _kernel(torch.bfloat16, 1536, 128, 128, _Steps("complex", 128, False, True, True, True, 1))
    yield _kernel(torch.bfloat16, 7168, 128, 128, _Steps("halves", 96))
    yield _kernel(torch.float16, 1536, 1536, 128, _Steps())
