"""The self-tests of kernels that only some families and calls use. Each does nothing on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from surgery.cuda import rehearsal
from surgery.ops import selftest
from surgery.ops.gated import gated
from surgery.ops.key_places import key_places
from surgery.ops.norm import Norm
from surgery.ops.qk import QKNorm, qk_norm
from surgery.ops.records import DENSE, Epilogue, Modulation, Residual
from surgery.ops.selftest import COLUMNS, DENSE_LIMIT, TOKENS, WIDTH, Check, LayerKind

_UNFUSED = "Use fuse=False"


def _self_test(checks: Callable[..., Iterator[Check]]) -> Callable[..., None]:
    @rehearsal.self_test
    def test(device: torch.device, *arguments: Any) -> None:
        selftest.verify_all(checks(*arguments), device)

    @torch.compiler.assume_constant_result
    def on_a_gpu(device: torch.device, *arguments: Any) -> None:
        if device.type == "cuda":
            test(device, *arguments)

    return on_a_gpu


def _picked_rows(normal: Callable[..., Tensor], width: int) -> Modulation:
    return Modulation(normal(1, 3, 3, width).float() / 2, None, torch.arange(TOKENS)[None] // 7 % 3)


def producer_checks(dtype: torch.dtype) -> Iterator[Check]:
    normal = selftest.noise(dtype)
    x, other, weight, rows = (
        normal(1, TOKENS, WIDTH),
        normal(1, TOKENS, WIDTH),
        normal(WIDTH),
        _picked_rows(normal, WIDTH),
    )
    picking = Norm("rms_norm", 1e-6, weight, None, rows, 0, 1, weight_offset=1, scale_offset=1)
    ending = Norm("rms_norm", 1e-6, weight, None, rows, None, 2, squash="tanh", stream=other)
    angles = normal(TOKENS, 128).float()
    turning = QKNorm(normal(128).float(), 1e-6, 128, angles.cos(), rope="complex", weight_offset=1)
    halves = QKNorm(
        normal(128), 1e-6, 128, angles[:, :96].cos(), angles[:, :96].sin(), rope="halves", turned=96
    )
    for name, compute, *arguments in (
        ("the norm kernel with picked rows", selftest.normed, x, picking, DENSE),
        ("the norm kernel at a branch's end", selftest.normed, x, ending, DENSE),
        (
            "the residual kernel with picked rows",
            selftest.activated,
            x,
            DENSE,
            Epilogue(None, Residual(other, rows, 2)),
        ),
        ("the gate kernel", _gated, x, other),
        ("the QK kernel with a complex table", selftest.qk_normed, x, turning),
        ("the QK kernel with RoPE in halves", selftest.qk_normed, x, halves),
    ):
        yield Check(name, _UNFUSED, DENSE_LIMIT, compute, tuple(arguments))  # type: ignore[arg-type]


def padding_checks(dtype: torch.dtype) -> Iterator[Check]:
    normal = selftest.noise(dtype)
    arguments = normal(2, 1100, 128), QKNorm(normal(128), 1e-6, 128), normal(2, 1050) > 0
    yield Check("moving padded keys last", "Use stock_attention=True", DENSE_LIMIT, _placed, arguments)


def gemm_checks(dtype: torch.dtype, activations: str, backend: str, kind: LayerKind) -> Iterator[Check]:
    normal = selftest.noise(dtype)
    gates = Residual(normal(1, TOKENS, COLUMNS), _picked_rows(normal, COLUMNS), 2)
    steps = {" with picked gates": Epilogue(None, gates), " with SwiGLU": Epilogue("swiglu")}
    yield from selftest.epilogue_checks(dtype, activations, backend, kind, steps)


def _gated(gate: Tensor, x: Tensor) -> Tensor:
    return torch.cat([gated("sigmoid", gate, x, DENSE).values, gated("silu", gate, None, DENSE).values], 2)


def _placed(x: Tensor, how: QKNorm, kept: Tensor) -> Tensor:
    (places, lengths), (k, v) = key_places(kept, x.shape[1]), x.new_empty(2, *x.shape)
    qk_norm(x, how, k, 0, x, v, places)
    return (
        torch.cat([k, v])
        * (torch.arange(x.shape[1], device=x.device) < lengths.repeat(2)[:, None])[..., None]
    )


producers, padding, gemms = _self_test(producer_checks), _self_test(padding_checks), _self_test(gemm_checks)
