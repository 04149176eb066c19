"""Tilings and launch of our FP8 GEMM for Hopper (kernels/gemm.cu)."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from surgery.ops import launch
from surgery.ops import store as stores
from surgery.ops.gemm_problem import Epilogue, Product
from surgery.ops.jit import Kernel
from surgery.ops.tensor_map import encode

CHANNELS = DEPTH = 128  # of a tile, and of a step
_SHARED_BYTES = 227 * 1024
_GROUP_ROWS = 2048  # rows of x that stay in L2 while the weights stream past


class Tiling(NamedTuple):
    tokens: int
    cluster: int

    @property
    def name(self) -> str:
        return f"hopper {self.tokens}x{CHANNELS}/{self.cluster}"


def tiling_for(processors: int, rows: int, channels: int) -> Tiling:
    """The fewest rows on the busiest SM. Under 160 rows a tile, shared memory is the limit instead."""

    def cost(tokens: int) -> float:
        waves = -(-(-(-rows // tokens) * channels // CHANNELS) // processors)
        return waves * (max(tokens, 48 + 0.7 * tokens) + 6)

    return Tiling(min(range(64, 257, 16), key=cost), 1 if channels // CHANNELS % 2 else 2)


@functools.cache
def _kernel(
    tiling: Tiling,
    dtype: torch.dtype,
    form: stores.Form,
    gelu: bool = False,
    residual: bool = False,
    gate_dtype: torch.dtype | None = None,
    several: bool = False,
    low_rank: bool = False,
) -> Kernel:
    """`several`: the residual or the gate is not one sample's, so each row finds its own."""
    tokens = tiling.tokens
    return Kernel(
        "gemm.cu",
        "gemm_fp8",
        threads=512,
        layout="64x" + "128s" * (4 if low_rank else 2) + f"2P{launch.ROWS * 2}P7qf4x{stores.LAYOUT}40x",
        role="host",
        shared_bytes=_SHARED_BYTES,
        only="sm_90a",
        SHARED_BYTES=_SHARED_BYTES,
        TOKENS=tokens,
        MMA_TOKENS=tokens if tokens <= 192 else tokens // 2,
        CLUSTER=tiling.cluster,
        STAGES=(_SHARED_BYTES - 256 - 2 * CHANNELS * tokens) // ((CHANNELS + tokens) * DEPTH),
        HALF=launch.is_half(dtype),
        DENSE=form[0],
        FORMAT=form[1],
        GELU=gelu,
        RESIDUAL=residual,
        GATE=gate_dtype is not None,
        FLOAT_GATE=gate_dtype == torch.float32,
        SEVERAL=several,
        LOW_RANK=low_rank,
    )


def prepare(product: Product, epilogue: Epilogue, dtype: torch.dtype, tiling: Tiling) -> Callable[..., None]:
    """The launch for any tensors of these shapes, strides and types. It takes `Product.addresses`."""
    x, w, factor = product.x, product.w, product.factor
    gelu, residual, gates, _, gate = epilogue[:5]
    (rows, depth), channels = x.shape, w.shape[0]
    result = epilogue.dense if epilogue.codes is None else epilogue.codes
    assert result is not None
    batch, tokens, _ = result.shape
    form, fields = stores.arguments(x, (batch, tokens, channels), dtype, *epilogue.store)
    column, store_sizes = epilogue.column, fields[4:]
    codes_offset = column // 2 if form[1] == stores.NVFP4 else column

    residual_strides = (0, 0) if residual is None else residual.stride()[:2]
    gate_offset, table_offset, gate_strides = 0, 0, (0, 0)
    if gates is not None and gate is not None:
        gate_offset, table_offset = gate * gates.stride(-2) * gates.itemsize, gate * channels * 4
        per_token = gates.ndim == 4 and gates.shape[1] > 1
        gate_strides = (gates.stride(0) * (len(gates) > 1), gates.stride(1) * per_token)
    several = residual is not None and (batch > 1 or any(gate_strides))
    gate_dtype = None if gates is None else gates.dtype
    rank, parts = epilogue.rank, epilogue.parts
    if channels // parts % (CHANNELS * tiling.cluster):  # a cluster shares one part's factor
        tiling = tiling._replace(cluster=1)
    kernel = _kernel(tiling, dtype, form, gelu, residual is not None, gate_dtype, several, rank > 0)
    function = launch.load(kernel, x.get_device())

    row_tiles = -(-rows // tiling.tokens)
    group = -(-row_tiles // -(-rows // _GROUP_ROWS))
    blocks = min(row_tiles * channels // CHANNELS, function.resident_blocks)
    sizes = (tokens, channels, -(-depth // DEPTH), channels // product.segments, group)
    constants = (*sizes, -(-2 * rank // DEPTH), channels // parts, factor)
    x_view = ((1, rows, depth), (0, x.stride(0), 1), (1, tiling.tokens // tiling.cluster, DEPTH))
    w_view = ((1, channels, depth), (0, w.stride(0), 1), (1, CHANNELS, DEPTH))
    low_view = ((rows, parts, rank), (parts * rank, rank, 1), (x_view[2][1], 1, DEPTH // 2), 2)
    up_view = ((1, channels, rank), (0, rank, 1), (1, CHANNELS, DEPTH // 2), 2)

    def start(
        x: int, w: int, _x_scales: int, _w_scales: int, dense: int, codes: int, block_scales: int,
        alpha: int, bias: int, scale: int, residual: int, gates: int, table: int, low: int = 0, up: int = 0,
    ) -> None:  # fmt: skip
        factors = (encode(low, *low_view), encode(up, *up_view)) if rank else ()
        function(
            blocks, 1, encode(x, *x_view), encode(w, *w_view), *factors, alpha, bias,
            residual, *residual_strides, gates + gate_offset, *gate_strides, table and table + table_offset,
            *constants, dense and dense + 2 * column, codes and codes + codes_offset,
            block_scales, scale, *store_sizes,
        )  # fmt: skip

    return start


def run(product: Product, epilogue: Epilogue, dtype: torch.dtype, tiling: Tiling) -> None:
    prepare(product, epilogue, dtype, tiling)(*product.addresses(epilogue))


def variants() -> Iterator[Kernel]:
    dense, e4m3, nvfp4 = stores.forms()
    yield _kernel(Tiling(256, 2), torch.bfloat16, e4m3, gelu=True)
    yield _kernel(Tiling(208, 1), torch.bfloat16, dense, residual=True, gate_dtype=torch.float32)
    yield _kernel(Tiling(192, 2), torch.float16, dense, False, True, torch.float16, several=True)
    yield _kernel(Tiling(64, 2), torch.float16, nvfp4, low_rank=True)
    yield _kernel(Tiling(256, 2), torch.bfloat16, dense, low_rank=True)
