"""Tilings, compilation and launch of the Triton GEMM.

Kernels are compiled from an explicit signature, which keeps M out of the specialization and
needs no GPU.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from surgery import formats
from surgery.ops import gemm_kernel, triton_jit, triton_launch
from surgery.ops.gemm_problem import Epilogue, Product
from surgery.ops.launch import address
from surgery.ops.triton_jit import TYPE_NAMES
from surgery.ops.triton_launch import Matrix

NATIVE_NVFP4 = (100, 103, 120, 121)
# Programmatic dependent launch: from Hopper on, the kernel may start while its predecessor drains.
OVERLAP = True


class Tiling(NamedTuple):
    block_m: int  # a multiple of 128, so that tiles also cover the block scales' padding rows
    block_n: int
    depth: int  # bytes of each row per step
    warps: int
    stages: int
    staging: int  # KB of shared memory through which the result leaves
    blocks_per_sm: int = 1
    flatten: bool = True  # one pipeline across tiles
    # On full waves, against the first of its table: with no epilogue, with GELU, with a residual.
    speeds: tuple[float, float, float] = (1.0, 1.0, 1.0)

    @property
    def name(self) -> str:
        return f"triton {self.block_m}x{self.block_n}x{self.depth}/{self.stages}"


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
    gelu: bool = False
    dense: bool = True
    format: str | None = None
    residual: bool = False
    gate_dtype: torch.dtype | None = None
    gate_per_row: bool = False
    alpha_per_column: bool = False


@dataclass(frozen=True)
class Variant:
    """The kernel's compile-time constants."""

    operands: str
    gelu: bool
    dense: bool
    format: str | None
    residual: bool
    gate_dtype: str | None
    gate_per_row: bool
    alpha_per_column: bool
    block_m: int
    block_n: int
    block_k: int  # elements; an E2M1 pair counts as one
    slice_n: int
    flatten: bool
    single_accumulator: bool
    tma: bool
    overlap: bool
    emulate_dot: bool
    hardware_e2m1: bool


def features_of(product: Product, epilogue: Epilogue, dtype: torch.dtype) -> Features:
    gates = epilogue.modulation
    return Features(
        product.operands,
        dtype,
        epilogue.gelu,
        epilogue.dense is not None,
        epilogue.format,
        epilogue.residual is not None,
        None if gates is None else gates.dtype,
        gates is not None and gates.shape[:-2].numel() > 1,
        product.segments > 1 and product.w.shape[0] // product.segments % 256 != 0,
    )


def tilings(capability: int) -> tuple[Tiling, ...]:
    return TILINGS[{9: "hopper", 10: "blackwell"}.get(capability // 10, "small")]


def ranked(
    capability: int, processors: int, rows: int, columns: int, gelu: bool = False, residual: bool = False
) -> list[tuple[float, Tiling]]:
    """The tilings with their estimated cost, cheapest first: waves x the time of a wave."""

    def cost(tiling: Tiling) -> float:
        tiles = -(-rows // tiling.block_m) * -(-columns // tiling.block_n)
        waves = -(-tiles // (processors * tiling.blocks_per_sm))
        area = tiling.blocks_per_sm * tiling.block_m * tiling.block_n
        return waves * area / tiling.speeds[2 if residual else 1 if gelu else 0]

    return sorted((cost(tiling), tiling) for tiling in tilings(capability))


def _slice_width(features: Features, tiling: Tiling) -> int:
    """The most columns whose results, and changes of layout, fit the staging memory. At least 64."""
    size = 2 * features.dense + 2 * features.residual + {None: 0, "e4m3": 1, "nvfp4": 4}[features.format]
    width = tiling.block_n
    while width > 64 and tiling.block_m * width * size > 1024 * tiling.staging:
        width //= 2
    return width


def variant_of(features: Features, tiling: Tiling, capability: int) -> Variant:
    return Variant(
        operands=features.operands,
        gelu=features.gelu,
        dense=features.dense,
        format=features.format,
        residual=features.residual,
        gate_dtype=None if features.gate_dtype is None else TYPE_NAMES[features.gate_dtype],
        gate_per_row=features.gate_per_row,
        alpha_per_column=features.alpha_per_column,
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.depth // 2 if features.operands == "dense" else tiling.depth,
        slice_n=_slice_width(features, tiling),
        flatten=tiling.flatten and capability >= 90,
        # Tensor memory has 512 columns: two accumulators of 256 leave none for block scales.
        single_accumulator=features.operands == "nvfp4" and tiling.block_n > 128,
        tma=capability >= 90,
        overlap=OVERLAP and capability >= 90,
        emulate_dot=capability not in NATIVE_NVFP4,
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
        "x_scales": matrix("fp8e4nv", 1, v.block_m // 128, v.block_k // 32, 2, 256, used=scaled),
        "w_scales": matrix("fp8e4nv", 1, v.block_n // 128, v.block_k // 32, 2, 256, used=scaled),
        "dense": matrix(half, v.block_m, v.slice_n, used=v.dense),
        "codes": matrix(code, v.block_m, v.slice_n // per_byte, used=v.format is not None),
        "block_scales": "*u8:16",
        "alpha": "*fp32",
        "bias": f"*{half}:16",
        "out_scale": "*fp32",
        "residual": f"*{half}:16",
        "gate": f"*{v.gate_dtype or half}:16",
        "table": "*fp32:16",
        "M": "i32",
        **dict.fromkeys(("N", "K", "segment_rows", "bias_size", "table_size"), "i32:16"),
        "tokens": "i32",
        "column": "i32:64",
        **dict.fromkeys(("x_stride", "w_stride"), "i64:8" if v.operands == "dense" else "i64:16"),
        "dense_stride": "i64:8",
        "codes_stride": "i64:32",
        **dict.fromkeys(("residual_batch_stride", "residual_token_stride"), "i64:8"),
        **dict.fromkeys(
            ("gate_offset", "gate_batch_stride", "gate_token_stride"),
            "i64:4" if v.gate_dtype == "fp32" else "i64:8",
        ),
        "table_offset": "i64:4",
        "factor": "fp32",
        "out_factor": "fp32",
    }


def compile_for(capability: int, features: Features, tiling: Tiling) -> CompiledKernel:
    variant = variant_of(features, tiling, capability)
    types = signature(variant, features.dtype)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "launch_pdl": variant.overlap}
    return triton_jit.compile_for(capability, gemm_kernel.gemm, types, {"V": variant}, options)


def variants(capability: int) -> Iterator[tuple[Features, Tiling]]:
    """Each operand format of this GPU with each kind of epilogue, and the other tilings once."""
    half = torch.bfloat16
    first, *others = tilings(capability)
    kinds: list[tuple[str, str | None]] = [("dense", None)]
    if capability >= 89:
        kinds += [("e4m3", "e4m3"), ("nvfp4" if capability in NATIVE_NVFP4 else "dense", "nvfp4")]
    for operands, codes in kinds:
        yield Features(operands, half, gelu=True, dense=codes is None, format=codes), first
    operands, codes = kinds[-1] if capability in NATIVE_NVFP4 else kinds[min(1, len(kinds) - 1)]
    yield Features(operands, half), first
    yield Features(operands, half, residual=True, gate_dtype=torch.float32, gate_per_row=True), first
    for tiling in others:
        yield Features(operands, half, gelu=True, dense=False, format=codes), tiling


def fuses(epilogue: Epilogue, columns: int, capability: int) -> bool:
    """Whether the kernel can write this epilogue's result. It writes codes in whole tiles of 64 columns."""
    if epilogue.column % formats.TILE_COLUMNS:
        return False
    if epilogue.codes is None:
        return True
    width = epilogue.codes.shape[2] * (1 if epilogue.block_scales is None else 2)
    owns_last_tile = columns % formats.TILE_COLUMNS == 0 or width - epilogue.column - columns < 64
    return owns_last_tile and capability >= 89  # Triton has no E4M3 before Ada


def _values(product: Product, epilogue: Epilogue) -> dict[str, Any]:
    """The kernel's arguments, addresses aside."""
    _, residual, gates, table, gate, dense, codes, block_scales, _, out_factor, column = epilogue[:11]
    (rows, depth), columns = product.x.shape, product.w.shape[0]
    end = (column + formats.padded_width(columns)) // (1 if block_scales is None else 2)
    values: dict[str, Any] = {
        "M": rows,
        "N": columns,
        "K": depth,
        "segment_rows": columns // product.segments,
        "bias_size": 0 if product.bias is None else columns,
        "table_size": 0 if table is None else columns,
        "tokens": 1 if residual is None else residual.shape[1],
        "column": column,
        "residual_batch_stride": _stride(residual, 0),
        "residual_token_stride": _stride(residual, 1),
        "gate_offset": (gate or 0) * _stride(gates, -2),
        "gate_batch_stride": _stride(gates, 0),
        "gate_token_stride": _stride(gates, 1) if gates is not None and gates.ndim == 4 else 0,
        "table_offset": (gate or 0) * _stride(table, 0),
        "factor": product.factor,
        "out_factor": out_factor,
    }
    for name, shape, stride in (
        ("x", (rows, depth), product.x.stride(0)),
        ("w", (columns, depth), product.w.stride(0)),
        ("dense", (rows, column + columns), 0 if dense is None else dense.shape[2]),
        ("codes", (rows, end), 0 if codes is None else codes.shape[2]),
    ):
        values[name], values[f"{name}_stride"] = Matrix(shape, (stride, 1)), stride
    for name, scales in (("x_scales", product.x_scales), ("w_scales", product.w_scales)):
        if scales is not None:  # tiles of 512 bytes, in halves because a TMA box has at most 256 a side
            down, across = scales.shape[0] // 128, scales.shape[1] // 4
            values[name] = Matrix((1, down, across, 2, 256), (down * across * 512, across * 512, 512, 256, 1))
    return values


def _stride(tensor: Tensor | None, axis: int) -> int:
    """0 for an axis of size 1, which broadcasts."""
    return 0 if tensor is None or tensor.shape[axis] == 1 else tensor.stride(axis)


@functools.cache
def _function(device: int, features: Features, tiling: Tiling) -> triton_launch.Function:
    return triton_launch.Function(compile_for(triton_jit.capability(device), features, tiling), device)


@functools.lru_cache(maxsize=256)
def _launch(
    device: int, features: Features, tiling: Tiling, items: tuple[tuple[str, Any], ...]
) -> triton_launch.Launch:
    values = dict(items)
    tiles = -(-values["M"] // tiling.block_m) * -(-values["N"] // tiling.block_n)
    blocks = min(tiles, triton_jit.processors(device) * tiling.blocks_per_sm)
    return triton_launch.Launch(_function(device, features, tiling), (blocks, 1, 1), values)


def prepare(product: Product, epilogue: Epilogue, dtype: torch.dtype, tiling: Tiling) -> triton_launch.Launch:
    """The launch for any tensors of these shapes, strides and types. `run` shows the addresses it takes."""
    items = tuple(_values(product, epilogue).items())
    return _launch(product.x.get_device(), features_of(product, epilogue, dtype), tiling, items)


def run(product: Product, epilogue: Epilogue, dtype: torch.dtype, tiling: Tiling) -> None:
    """Every tensor's rows start on 16-byte boundaries."""
    tensors = (
        product.x, product.w, product.x_scales, product.w_scales,
        epilogue.dense, epilogue.codes, epilogue.block_scales, product.alpha, product.bias, epilogue.scale,
        epilogue.residual, epilogue.modulation, epilogue.table,
    )  # fmt: skip
    prepare(product, epilogue, dtype, tiling)(*map(address, tensors))
