"""Compares each packed layer of a model without a recipe with an FP32 computation from its tensors.

Such a model has one path only: the stock forward, with packed layers in it. A layer is judged on the input
that it really got, so a fault shows at that layer and no other.
"""

import dataclasses
import functools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.engine.weights import PackedWeights
from surgery.ops.gemm import product_reference
from surgery.ops.records import Operand, Store, Weight
from surgery.ops.selftest import DENSE_LIMIT
from surgery.ops.store import write_reference
from surgery.runtime.configure import configure
from surgery.runtime.linear import PackedLinear
from surgery.runtime.loaded import execution_device, loaded
from surgery.verify.inputs import DEFAULT_TOKENS, check_tokens, outputs_of
from surgery.verify.measures import activation_mode, calibrated_range, clipped_share, relative_error, worst

_DEVIATIONS = 4.0  # of the noise, from zero to the end of the calibrated range
_CHUNK = 8192  # rows for which the FP32 computation holds its temporaries at once


@dataclass(frozen=True)
class LayerCheck:
    name: str
    format: str  # of the input that it multiplies: "nvfp4", "e4m3", or "dense"
    input: str  # "real" or "noise"
    error: float  # relative, L2; the worst of its calls
    clipped: float | None  # the share of a real input beyond the calibrated range; likewise

    @property
    def ok(self) -> bool:
        return self.error <= DENSE_LIMIT


@dataclass(frozen=True)
class LayerAgreement:
    activations: str
    layers: tuple[LayerCheck, ...]
    finite: bool | None  # whether all outputs of the whole forward pass are; None if none was run

    @property
    def ok(self) -> bool:
        return all(layer.ok for layer in self.layers) and self.finite is not False


@torch.no_grad()
def compare_layers(
    model: Any, inputs: dict[str, Any] | None = None, tokens: int = DEFAULT_TOKENS
) -> LayerAgreement:
    """A layer that no `inputs` reach with finite values runs on `tokens` rows of noise."""
    check_tokens(tokens)
    activations = activation_mode(model)
    linears = {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}
    calls: dict[str, list[tuple[float, float | None]]] = {name: [] for name in linears}

    def note(name: str, linear: PackedLinear, args: tuple, kwargs: dict[str, Any], y: Tensor) -> None:
        x = args[0] if args else kwargs["input"]
        if x.numel() and x.isfinite().all():
            calls[name].append(
                (_error(linear, x, y, activations), clipped_share(linear.weights, x, activations))
            )

    finite = None
    if inputs is not None:
        with ExitStack() as undo:
            undo.callback(configure, model, **dataclasses.asdict(loaded(model).options))
            configure(model, cuda_graph=False)
            for name, linear in linears.items():
                undo.enter_context(
                    linear.register_forward_hook(functools.partial(note, name), with_kwargs=True)
                )
            finite = all(output.isfinite().all() for output in outputs_of(model, inputs))

    rng, device, checks = torch.Generator().manual_seed(0), execution_device(model), []
    for name, linear in linears.items():
        form = linear.weights.input_format(activations)[0] or "dense"
        if calls[name]:
            errors, shares = zip(*calls[name], strict=True)
            checks.append(
                LayerCheck(name, form, "real", worst(errors), None if None in shares else max(shares))
            )
        else:
            x = _noise(linear.weights, tokens, rng).to(device, linear.dtype)
            checks.append(LayerCheck(name, form, "noise", _error(linear, x, linear(x), activations), None))
    return LayerAgreement(activations, tuple(checks), finite)


def _noise(weights: PackedWeights, tokens: int, rng: torch.Generator) -> Tensor:
    """`[tokens, K]` that fills the calibrated range once it is smoothed. Without a range, unit normal."""
    x = torch.randn(tokens, weights.in_features, generator=rng).clamp_(-_DEVIATIONS, _DEVIATIONS)
    if (limit := calibrated_range(weights)) is not None:
        x *= limit.cpu() / _DEVIATIONS
    return x / formats.from_bits(weights.tensors["smoothing_bits"]).cpu() if weights.smoothing else x


def _error(linear: PackedLinear, x: Tensor, y: Tensor, activations: str) -> float:
    rows = x.reshape(1, -1, linear.in_features).to(linear.dtype)
    expected = [_expected(linear.weights, chunk, activations) for chunk in rows.split(_CHUNK, 1)]
    return relative_error(y, torch.cat(expected, 1).view(y.shape))


def _expected(weights: PackedWeights, x: Tensor, activations: str) -> Tensor:
    """FP32 `[1, S, N]`, without a kernel. It reads what the checkpoint holds, and nothing derived from it."""
    own = weights.tensors
    if weights.smoothing:
        x = (x * formats.from_bits(own["smoothing_bits"])).to(x.dtype)
    operand = Operand(x)
    form, factor = weights.input_format(activations)
    if form is not None:
        out = Store(form, own["input_scale_bits"], factor, dense=False).allocate(x, x.shape, x.dtype)
        write_reference(x, out)
        operand = out.operand
    weight = Weight(own["codes"], own["block_scales"], own["weight_scale_bits"], own["bias"], uniform=False)
    y = product_reference(operand, weight)
    if weights.rank:
        y += F.linear(F.linear(x.float(), own["low_rank_down"].float()), own["low_rank_up"].float())
    return y
