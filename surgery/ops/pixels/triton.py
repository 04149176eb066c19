"""Launches the decoders' kernels. A build serves one dtype and channel count, at any size."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery.cuda import driver
from surgery.cuda import triton as compiler
from surgery.cuda.launch import Launched
from surgery.cuda.parameters import address
from surgery.errors import KernelError
from surgery.ops.checks import require
from surgery.ops.pixels import triton_kernels as kernels
from surgery.ops.pixels.records import HISTORY, GroupNorm, History, Sum, Transform

WARPS = 4
TILE = 8 * 32 * WARPS  # elements, idle lanes included
_PICTURES = ("values", "residual", "total", "past", "kept", "out")
_VECTORS = ("bias", "weight", "scale", "shift")


class Variant(NamedTuple):
    kernel: str
    dtype: torch.dtype = torch.float32
    channels: int = 1
    spread: int = 0
    source: int = 0  # the channels of a spread residual
    padding: int = 0

    @property
    def lanes(self) -> int:
        return 1 << (self.channels - 1).bit_length()

    @property
    def pixels(self) -> int:
        return max(1, TILE // self.lanes)

    def blocks(self, width: int, rounds: int = 1) -> int:
        """For one row."""
        return -(-width // (rounds * kernels.TILES.value * self.pixels))


def compile_for(capability: int, variant: Variant) -> list[compiler.Compiled]:
    kernel = getattr(kernels, variant.kernel)
    sizes = {"C": variant.channels, "LANES": variant.lanes, "PIXELS": variant.pixels}
    sizes |= {"SPREAD": variant.spread, "SOURCE": variant.source, "PADDING": variant.padding}
    types = dict.fromkeys(kernel.arg_names, "i32") | {"moments": "*fp64:16", "eps": "fp32"}
    types |= dict.fromkeys(_PICTURES, f"*{compiler.TYPE_NAMES[variant.dtype]}:16")
    types |= dict.fromkeys(_VECTORS, "*fp32:16")
    constants = {name: value for name, value in sizes.items() if name in kernel.arg_names}
    return [compiler.compile_for(capability, kernel, types, constants, {"num_warps": WARPS})]


def variants(capability: int) -> Iterator[tuple[Variant]]:
    """Arguments of `compile_for` that between them take every branch of the kernels."""
    yield (Variant("transform_pixels", torch.float16, 96, 2, 192, 32),)
    yield (Variant("pixel_moments", torch.bfloat16, 128),)
    yield (Variant("group_affine"),)


@functools.cache
def _loaded(device: int, variant: Variant) -> compiler.TritonFunction:
    (kernel,) = compile_for(driver.capability(device), variant)
    return compiler.TritonFunction(kernel, device)


def transform(
    x: Sum, how: Transform, total: Tensor | None, history: History | None, out: Tensor
) -> Launched | None:
    like, (batch, frames, height, width, channels) = x.values, x.shape
    past, kept = history or (None, None)
    lead, past_frames = (HISTORY if history else 0), (0 if past is None else min(past.shape[1], HISTORY))
    fields = _fields_of(x, total)
    for name, tensor, count in (
        ("out", out, lead + frames),
        ("past", past, past_frames),
        ("kept", kept, lead),
    ):
        fields[name] = _address(like, name, tensor, (batch, count, height, width, channels), like.dtype)
    for name, vector in (("scale", how.scale), ("shift", how.shift)):
        each = vector is not None and vector.ndim == 2
        fields[name] = _address(like, name, vector, (batch,) * each + (channels,), torch.float32)
        fields[f"{name}_step"] = int(each)

    variant = Variant("transform_pixels", like.dtype, channels, padding=x.padding)
    if x.spread and x.residual is not None:
        variant = variant._replace(spread=x.spread, source=x.residual.shape[4])
        fields["source_frames"] = x.residual.shape[1]
    return _loaded(like.get_device(), variant)(
        (variant.blocks(width), height, batch * (lead + frames)),
        **fields,
        frames=frames,
        rms=int(how.rms),
        silu=int(how.silu),
        lead=lead,
        past_frames=past_frames,
    )


def group_statistics(x: Sum, norm: GroupNorm, total: Tensor | None, scale: Tensor, shift: Tensor) -> None:
    like, (batch, frames, height, width, channels) = x.values, x.shape
    if frames != 1 or x.spread or x.padding or channels % norm.groups:
        raise KernelError(
            f"Statistics need single frames in whole groups, and neither padding nor a spread residual. "
            f"These are {list(x.shape)}, in {norm.groups} groups"
        )
    fields = _fields_of(x, total)
    vectors = {
        name: _address(like, name, tensor, (*samples, channels), torch.float32)
        for name, tensor, *samples in (
            ("weight", norm.weight),
            ("bias", norm.bias),
            ("scale", scale, batch),
            ("shift", shift, batch),
        )
    }
    variant = Variant("pixel_moments", like.dtype, channels)
    spans = variant.blocks(width, kernels.ROUNDS.value)
    moments = like.new_empty((batch, height * spans, 2, channels), dtype=torch.float64)
    _loaded(like.get_device(), variant)((spans, height, batch), **fields, moments=moments.data_ptr())
    _loaded(like.get_device(), Variant("group_affine"))(
        (norm.groups, batch, 1),
        **vectors,
        moments=moments.data_ptr(),
        parts=height * spans,
        size=channels // norm.groups,
        height=height,
        width=width,
        eps=norm.eps,
    )


def _fields_of(x: Sum, total: Tensor | None) -> dict[str, Any]:
    like, (batch, frames, height, width, channels) = x.values, x.shape
    if like.dtype not in compiler.TYPE_NAMES:
        raise KernelError(f"The decoders' kernels take bfloat16, float16 or float32, not {like.dtype}")
    if x.folded and x.padding:
        raise KernelError("Folded values cannot have padding")
    stored = (*like.shape[:4], 4 * channels if x.folded else channels + x.padding)
    source: tuple[int, ...] = x.shape
    if x.spread and x.residual is not None:
        source = (batch, -(-frames // x.spread), height // 2, width // 2, x.residual.shape[-1])
        if (height | width) & 1 or 4 * x.spread * channels % source[4]:
            raise KernelError(f"A residual {list(x.residual.shape)} cannot be spread over {list(x.shape)}")
    return {
        "values": _address(like, "values", like, stored, like.dtype),
        "bias": _address(like, "bias", x.bias, (channels,), torch.float32),
        "residual": _address(like, "residual", x.residual, source, like.dtype),
        "total": _address(like, "total", total, x.shape, like.dtype),
        "height": height,
        "width": width,
        "folded": int(x.folded),
    }


def _address(
    like: Tensor, name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
) -> int:
    if tensor is not None:
        require(like, name, tensor, shape, dtype)
        if not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise KernelError(f"{name} should be contiguous, and start at a multiple of 16 bytes")
    return address(tensor)
