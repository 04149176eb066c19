"""Tilings, compilation and launch of the Triton GEMM.

Kernels are compiled from an explicit signature, which keeps M out of the specialization and
needs no GPU.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from surgery import formats
from surgery.checkpoint.descriptors import SWIGLU_RUN
from surgery.cuda import driver
from surgery.cuda import triton as compiler
from surgery.cuda.launch import Launched
from surgery.cuda.parameters import address, rows
from surgery.cuda.triton import TYPE_NAMES, TritonFunction
from surgery.ops import modulation
from surgery.ops.gemm import triton_kernel
from surgery.ops.gemm.problem import NATIVE_NVFP4, Call, Product
from surgery.ops.triton_dot import UNIT_SCALED_FP8


class Tiling(NamedTuple):
    block_m: int  # a multiple of 128, so that tiles also cover the block scales' padding rows
    block_n: int
    depth: int  # bytes of each row per step
    warps: int
    stages: int
    staging: int  # KB of shared memory through which the result leaves
    blocks_per_sm: int = 1
    # On full waves, against the first of its table: with no epilogue, with GELU, with a residual.
    speeds: tuple[float, float, float] = (1.0, 1.0, 1.0)

    @property
    def name(self) -> str:
        return f"triton {self.block_m}x{self.block_n}x{self.depth}/{self.stages}"

    def can_finish(self, call: Call) -> bool:
        """Whether the kernel has this call's epilogue."""
        _, gates, _, squash = call.epilogue.residual or (None,) * 4
        return squash is None and not modulation.form_of(gates).indexed

    def launch(self, product: Product, call: Call) -> Launched | None:
        device = product.x.get_device()
        function = _function(device, features_of(product, call), self)
        tiles = -(-len(product.x) // self.block_m) * -(-len(product.w) // self.block_n)
        blocks = min(tiles, driver.processors(device) * self.blocks_per_sm, call.most_blocks)
        return function((blocks, 1, 1), **fields_of(product, call, function.matrix))


# By the shared memory that a block may use: 227 KB on Hopper and the large Blackwells, else 99 KB.
TILINGS: dict[str, tuple[Tiling, ...]] = {
    "hopper": (
        Tiling(128, 256, 128, 8, 4, 32),
        Tiling(128, 128, 128, 8, 5, 32, speeds=(0.92, 0.92, 0.93)),
        # While one block of an SM is in its epilogue, the other multiplies.
        Tiling(128, 128, 128, 4, 3, 8, blocks_per_sm=2, speeds=(0.95, 1.02, 0.7)),
    ),
    "blackwell": (
        Tiling(128, 256, 128, 8, 3, 32),
        Tiling(128, 128, 128, 8, 4, 32, speeds=(0.8, 0.8, 0.8)),
    ),
    "small": (Tiling(128, 128, 64, 8, 4, 16),),
}


class Features(NamedTuple):
    """What a problem asks of the kernel, sizes aside."""

    operands: str
    dtype: torch.dtype
    activation: str | None = None
    dense: bool = True
    format: str | None = None
    residual: bool = False
    gate_dtype: torch.dtype | None = None
    gate_per_row: bool = False
    scale_per_column: bool = False  # segments end inside tiles
    row_scales: bool = False
    token_scales: bool = False


@dataclass(frozen=True)
class Variant:
    """The kernel's compile-time constants."""

    operands: str
    gelu: bool
    swiglu: bool
    dense: bool
    format: str | None
    residual: bool
    gate_dtype: str | None
    gate_per_row: bool
    scale_per_column: bool
    row_scales: bool
    token_scales: bool
    block_m: int
    block_n: int
    block_k: int  # elements; an E2M1 pair counts as one
    slice_n: int
    single_accumulator: bool
    tma: bool
    emulate_dot: bool
    unit_scales: bool
    hardware_e2m1: bool


def features_of(product: Product, call: Call) -> Features:
    residual = call.epilogue.residual
    gates = None if residual is None else residual.modulation
    return Features(
        product.operands,
        call.dtype,
        call.epilogue.activation,
        call.out.dense is not None,
        call.out.format,
        residual is not None,
        modulation.form_of(gates).dtype,
        gates is not None and gates.values.shape[:-2].numel() > 1,
        product.segments > 1 and product.w.shape[0] // product.segments % 256 != 0,
        product.row_scales,
        product.token_scales,
    )


def tilings(capability: int) -> tuple[Tiling, ...]:
    return TILINGS[{9: "hopper", 10: "blackwell"}.get(capability // 10, "small")]


def ranked(
    capability: int, processors: int, rows: int, columns: int, activation: str | None, residual: bool
) -> list[tuple[float, Tiling]]:
    """The tilings with their estimated cost, cheapest first: waves x the time of a wave."""

    def cost(tiling: Tiling) -> float:
        tiles = -(-rows // tiling.block_m) * -(-columns // tiling.block_n)
        waves = -(-tiles // (processors * tiling.blocks_per_sm))
        area = tiling.blocks_per_sm * tiling.block_m * tiling.block_n
        return waves * area / tiling.speeds[2 if residual else 1 if activation else 0]

    return sorted((cost(tiling), tiling) for tiling in tilings(capability))


def _slice_width(features: Features, tiling: Tiling) -> int:
    """The most columns whose results, and changes of layout, fit the staging memory. At least 64."""
    if features.activation == "swiglu":
        return SWIGLU_RUN
    size = 2 * features.dense + 2 * features.residual + {None: 0, "e4m3": 1, "nvfp4": 4}[features.format]
    width = tiling.block_n
    while width > 64 and tiling.block_m * width * size > 1024 * tiling.staging:
        width //= 2
    return width


def variant_of(features: Features, tiling: Tiling, capability: int) -> Variant:
    return Variant(
        operands=features.operands,
        gelu=features.activation == "gelu",
        swiglu=features.activation == "swiglu",
        dense=features.dense,
        format=features.format,
        residual=features.residual,
        gate_dtype=None if features.gate_dtype is None else TYPE_NAMES[features.gate_dtype],
        gate_per_row=features.gate_per_row,
        scale_per_column=features.scale_per_column,
        row_scales=features.row_scales,
        token_scales=features.token_scales,
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.depth // 2 if features.operands == "dense" else tiling.depth,
        slice_n=_slice_width(features, tiling),
        # Tensor memory has 512 columns: two accumulators of 256 leave none for block scales.
        single_accumulator=features.operands == "nvfp4" and tiling.block_n > 128,
        tma=capability >= 90,
        emulate_dot=capability not in NATIVE_NVFP4,
        unit_scales=features.operands == "e4m3" and capability in UNIT_SCALED_FP8,
        hardware_e2m1=capability in NATIVE_NVFP4,
    )


def signature(variant: Variant, dtype: torch.dtype) -> dict[str, str]:
    """Argument types in the kernel's order; `:n` promises a multiple of n."""
    half, v = TYPE_NAMES[dtype], variant

    def matrix(element: str, *block: int, used: bool = True) -> str:
        if not used:
            return "*u8"
        return f"tensordesc<{element}{list(block)}>" if v.tma else f"*{element}:16"

    element = {"dense": half, "e4m3": "fp8e4nv", "nvfp4": "u8"}[v.operands]
    scaled = v.operands == "nvfp4"
    code, per_byte = ("u8", 2) if v.format == "nvfp4" else ("fp8e4nv", 1)
    return {
        "x": matrix(element, v.block_m, v.block_k),
        "w": matrix(element, v.block_n, v.block_k),
        "x_block_scales": matrix("fp8e4nv", 1, v.block_m // 128, v.block_k // 32, 2, 256, used=scaled),
        "w_block_scales": matrix("fp8e4nv", 1, v.block_n // 128, v.block_k // 32, 2, 256, used=scaled),
        "dense": matrix(half, v.block_m, v.slice_n, used=v.dense),
        "codes": matrix(code, v.block_m, v.slice_n // per_byte, used=v.format is not None),
        "block_scales": "*u8:16",
        "w_scale": "*fp32",
        "x_scale": "*fp32",
        "bias": f"*{half}:16",
        "out_scale": "*fp32",
        "residual": f"*{half}:16",
        "gate": f"*{v.gate_dtype or half}:16",
        "table": "*fp32:16",
        "M": "i32",
        **dict.fromkeys(("N", "K", "segment_rows", "bias_size", "table_size"), "i32:16"),
        "x_scale_size": "i32",
        "tokens": "i32",
        "column": "i32:64",
        **dict.fromkeys(("x_stride", "w_stride"), "i64:8" if v.operands == "dense" else "i64:16"),
        "dense_stride": "i64:8",
        "codes_stride": "i64:32",
        **dict.fromkeys(("residual_batch_stride", "residual_token_stride"), "i64:8"),
        **dict.fromkeys(
            ("gate_batch_stride", "gate_token_stride"),
            "i64:4" if v.gate_dtype == "fp32" else "i64:8",
        ),
        "factor": "fp32",
        "out_factor": "fp32",
    }


def compile_for(capability: int, features: Features, tiling: Tiling) -> compiler.Compiled:
    variant = variant_of(features, tiling, capability)
    types = signature(variant, features.dtype)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "launch_pdl": variant.tma}
    return compiler.compile_for(capability, triton_kernel.gemm, types, {"V": variant}, options)


def variants(capability: int) -> Iterator[tuple[Features, Tiling]]:
    """Each operand format of this GPU with each kind of epilogue, and the other tilings once."""
    half = torch.bfloat16
    first, *others = tilings(capability)
    kinds: list[tuple[str, str | None]] = [("dense", None)]
    if capability >= 89:
        kinds += [("e4m3", "e4m3"), ("nvfp4" if capability in NATIVE_NVFP4 else "dense", "nvfp4")]
    for operands, codes in kinds:
        yield Features(operands, half, "gelu", dense=codes is None, format=codes), first
    operands, codes = kinds[-1] if capability in NATIVE_NVFP4 else kinds[min(1, len(kinds) - 1)]
    yield Features(operands, half), first
    yield Features(operands, half, "swiglu", codes is None, codes, row_scales=True), first
    yield Features(operands, half, residual=True, gate_dtype=torch.float32, gate_per_row=True), first
    if capability >= 89:
        yield Features("e4m3", half, "gelu", row_scales=True, token_scales=True), first
    for tiling in others:
        yield Features(operands, half, "gelu", dense=False, format=codes), tiling


def fields_of(product: Product, call: Call, matrix: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """The kernel's arguments. `matrix` is `TritonFunction`'s."""
    out, (height, depth), columns = call.out, product.x.shape, product.w.shape[0]
    stream, gates, gate_index, _ = call.epilogue.residual or (None, None, 0, None)
    residual, gate = rows(stream), modulation.row(gates, gate_index)
    fields: dict[str, Any] = {
        "block_scales": address(out.block_scales),
        "w_scale": address(product.w_scale),
        "x_scale": address(product.x_scale),
        "bias": address(product.bias),
        "out_scale": address(out.scale),
        "residual": residual.data,
        "gate": gate.values.data,
        "table": gate.table,
        "M": height,
        "N": columns,
        "K": depth,
        "segment_rows": columns // product.segments,
        "x_scale_size": int(product.x_scale is not None and not product.token_scales),
        "bias_size": 0 if product.bias is None else columns,
        "table_size": columns if gate.table else 0,
        "tokens": 1 if stream is None else stream.shape[1],
        "column": out.column,
        "residual_batch_stride": residual.batch_stride,
        "residual_token_stride": residual.token_stride,
        "gate_batch_stride": gate.values.batch_stride,
        "gate_token_stride": gate.values.token_stride,
        "factor": product.factor,
        "out_factor": out.factor,
    }
    results = call.epilogue.width(columns)
    end = (out.column + formats.padded_width(results)) // (1 if out.block_scales is None else 2)
    for name, tensor, shape in (
        ("x", product.x, (height, depth)),
        ("w", product.w, (columns, depth)),
        ("dense", out.dense, (height, out.column + results)),
        ("codes", out.codes, (height, end)),
    ):
        if tensor is not None:
            stride = fields[f"{name}_stride"] = tensor.stride(0) if tensor.ndim == 2 else tensor.shape[2]
            fields |= matrix(name, tensor.data_ptr(), shape, (stride, 1))
    for name, scales in (
        ("x_block_scales", product.x_block_scales),
        ("w_block_scales", product.w_block_scales),
    ):
        if scales is not None:  # tiles of 512 bytes, in halves because a TMA box has at most 256 a side
            down, across = scales.shape[0] // 128, scales.shape[1] // 4
            strides = (down * across * 512, across * 512, 512, 256, 1)
            fields |= matrix(name, scales.data_ptr(), (1, down, across, 2, 256), strides)
    return fields


@functools.cache
def _function(device: int, features: Features, tiling: Tiling) -> TritonFunction:
    return TritonFunction(compile_for(driver.capability(device), features, tiling), device)
