"""Tilings and launch of our FP8 GEMM for Hopper (kernels/gemm.cu)."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, Rows, address, rows, structure
from surgery.cuda.recording import Prefetch
from surgery.cuda.tensor_map import TensorMap, encode
from surgery.ops import modulation, store
from surgery.ops.expand import Expansion
from surgery.ops.gemm.problem import Call, Product

CHANNELS = DEPTH = 128  # of a tile, and of a step
TILE_TOKENS = range(64, 257, 16)
_PACKED_TOKENS = (128, 256)
_PACKED_SHARE = 0.5  # of the SMs
_SHARED_BYTES = 227 * 1024
_GROUP_ROWS = 2304  # rows of x that stay in L2 while the weights stream past


class Tiling(NamedTuple):
    tokens: int
    cluster: int

    @property
    def name(self) -> str:
        return f"hopper {self.tokens}x{CHANNELS}/{self.cluster}"

    def can_finish(self, call: Call) -> bool:
        """Whether the kernel has this call's epilogue and store."""
        residual, width = call.epilogue.residual, call.epilogue.width(len(call.weight.codes))
        return not (residual and residual.squash) and not store.owes_padding(call.out, width)

    def launch(self, product: Product, call: Call) -> Launched | None:
        x, w, low_rank, residual = product.x, product.w, call.low_rank, call.epilogue.residual
        (height, depth), channels = x.shape, w.shape[0]
        tiling, gate_form, per_row = self, modulation.NONE, False
        optional: dict[str, Any] = {}
        if residual is not None:
            stream, gates, gate, _ = residual
            row, gate_form = modulation.row(gates, gate), modulation.form_of(gates)
            per_row = len(stream) > 1 or row.values.token_stride != 0 or gate_form.indexed
            optional = {"residual": rows(stream), "gate": row, "tokens": stream.shape[1]}
        if packed := product.w_block_scales is not None:
            optional |= {
                "w": w.data_ptr(),
                "w_block_scales": address(product.w_block_scales),
                "w_depth": 2 * w.shape[1],
            }
        else:
            optional["w"] = encode(
                w.data_ptr(), (1, channels, depth), (0, w.stride(0), 1), (1, CHANNELS, DEPTH)
            )
        if low_rank is not None:
            rank, parts = low_rank.rank, low_rank.parts
            if channels // parts % (CHANNELS * self.cluster):  # a cluster shares one part's factor
                tiling = Tiling(self.tokens, 1)
            box = (self.tokens // tiling.cluster, 1, DEPTH // 2)
            optional["low"] = encode(
                low_rank.low.data_ptr(), (height, parts, rank), (parts * rank, rank, 1), box, 2
            )
            box = (1, CHANNELS, DEPTH // 2)
            optional["up"] = encode(low_rank.up.data_ptr(), (1, channels, rank), (0, rank, 1), box, 2)
            optional |= {"rank_steps": -(-2 * rank // DEPTH), "part_channels": channels // parts}

        form = store.form_of(call.out, call.dtype)
        steps = call.epilogue.activation, residual is not None, gate_form, per_row, low_rank is not None
        kernel = _kernel(tiling, form, *steps, product.token_scales, product.row_scales, packed)
        function, row_tiles = kernel.on(x.get_device()), -(-height // self.tokens)
        return function(
            (min(row_tiles * channels // CHANNELS, function.resident_blocks, call.most_blocks), 1, 1),
            height,
            x=encode(
                x.data_ptr(),
                (1, height, depth),
                (0, x.stride(0), 1),
                (1, self.tokens // tiling.cluster, DEPTH),
            ),
            x_scale=address(product.x_scale),
            w_scale=address(product.w_scale),
            bias=address(product.bias),
            channels=channels,
            steps=-(-depth // DEPTH),
            segment_channels=channels // product.segments,
            group=-(-row_tiles // -(-height // _GROUP_ROWS)),
            factor=product.factor,
            store=store.fields(call.out, height, call.epilogue.width(channels)),
            **optional,
        )


def tiling_for(processors: int, rows: int, channels: int) -> Tiling:
    """The fewest rows on the busiest SM. Under 160 rows a tile, shared memory is the limit instead."""

    def cost(tokens: int) -> float:
        waves = -(-(-(-rows // tokens) * channels // CHANNELS) // processors)
        return waves * (max(tokens, 48 + 0.7 * tokens) + 6)

    return Tiling(min(TILE_TOKENS, key=cost), 1 if channels // CHANNELS % 2 else 2)


def packed_tokens(processors: int, channels: int) -> tuple[int, ...]:
    """The tiles with which the kernel expands an NVFP4 weight itself, if one of them holds all rows.

    A narrow layer has none. It keeps few SMs busy, and those would take too long over it.
    """
    return _PACKED_TOKENS if channels // CHANNELS >= _PACKED_SHARE * processors else ()


@functools.cache
def _kernel(
    tiling: Tiling,
    form: store.Form,
    activation: str | None = None,
    residual: bool = False,
    gate: modulation.Form = modulation.NONE,
    per_row: bool = False,
    low_rank: bool = False,
    token_scales: bool = False,
    row_scales: bool = False,
    packed: bool = False,
) -> Kernel:
    tokens = tiling.tokens
    beside_ring = 256 + (2 * CHANNELS + 32 * token_scales) * tokens  # barriers, y and the token scales
    parameters = structure(
        "Params",
        prefetch=Expansion,
        second_prefetch=Expansion,
        x=TensorMap,
        **{"w": POINTER, "w_block_scales": POINTER, "w_depth": INTEGER} if packed else {"w": TensorMap},
        **dict.fromkeys(("low", "up") if low_rank else (), TensorMap),
        **dict.fromkeys(("x_scale", "w_scale", "bias"), POINTER),
        residual=Rows,
        gate=gate.fields,
        **dict.fromkeys(("tokens", "channels", "steps", "segment_channels", "group"), INTEGER),
        **dict.fromkeys(("rank_steps", "part_channels"), INTEGER),
        factor=FLOAT,
        store=store.Fields,
    )
    return Kernel(
        "gemm.cu",
        "gemm_fp8",
        parameters,
        threads=512,
        shared_bytes=_SHARED_BYTES,
        hopper_only=True,
        prefetch=Prefetch.CARRIER,
        **form.macros(),
        **gate.macros(),
        SHARED_BYTES=_SHARED_BYTES,
        TOKENS=tokens,
        MMA_TOKENS=tokens if tokens <= 192 else tokens // 2,
        CLUSTER=tiling.cluster,
        STAGES=(_SHARED_BYTES - beside_ring) // ((CHANNELS + tokens) * DEPTH),
        GELU=activation == "gelu",
        SWIGLU=activation == "swiglu",
        RESIDUAL=residual,
        GATE=gate.dtype is not None,
        PER_ROW=per_row,
        LOW_RANK=low_rank,
        X_TOKEN_SCALES=token_scales,
        W_ROW_SCALES=row_scales,
        PACKED=packed,
    )


def variants() -> Iterator[Kernel]:
    dense = store.Form(torch.bfloat16)
    yield _kernel(Tiling(256, 2), store.Form(torch.bfloat16, False, "e4m3"), "gelu")
    yield _kernel(Tiling(208, 1), dense, residual=True, gate=modulation.Form(torch.float32))
    yield _kernel(
        Tiling(192, 2), store.Form(torch.float16), None, True, modulation.Form(torch.float16), per_row=True
    )
    yield _kernel(Tiling(64, 2), store.Form(torch.float16, True, "nvfp4"), low_rank=True)
    yield _kernel(Tiling(256, 2), dense, low_rank=True)
    yield _kernel(Tiling(256, 2), dense, "gelu", token_scales=True, row_scales=True)
    yield _kernel(Tiling(192, 2), dense, low_rank=True, token_scales=True, row_scales=True)
    yield _kernel(Tiling(256, 2), store.Form(torch.bfloat16, False, "e4m3"), "swiglu", row_scales=True)
    yield _kernel(Tiling(256, 2), dense, None, True, modulation.Form(torch.float32, True), per_row=True)
    yield _kernel(
        Tiling(128, 2), dense, None, True, modulation.Form(torch.float32), token_scales=True, packed=True
    )
    yield _kernel(Tiling(256, 1), store.Form(torch.float16, False, "e4m3"), "gelu", packed=True)
