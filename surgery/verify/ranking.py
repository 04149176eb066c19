"""Ranks a quantized model's layers by the error that each adds to the model it was made from.

The original runs on the inputs. Then each block runs again once for each of its quantized layers,
with that layer alone replaced by ours, and the change in the block's output is the layer's error.
"""

import functools
import math
import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surgery.errors import CheckpointError
from surgery.runtime.linear import PackedLinear
from surgery.runtime.loaded import execution_device, loaded
from surgery.verify.inputs import copied, floating_tensors, outputs_of
from surgery.verify.measures import activation_mode, clipped_share, relative_error, worst

# A layer is worth ignoring if it has this many times an even share of the squared error...
SUGGESTED_SHARE = 4.0
# ...or clips this much of its input.
SUGGESTED_CLIPPING = 0.01
# NVFP4 moves a weight by 0.1. Two unrelated weights differ by 1.4.
_MAX_WEIGHT_ERROR = 0.5


@dataclass(frozen=True)
class LayerResult:
    name: str
    added: float  # the relative error of the block's output, with only this layer quantized
    output_error: float  # the relative error of the layer's own output
    weight_error: float
    clipped: float | None
    extra_bytes: int  # what keeping it in 16 bits costs


@dataclass(frozen=True)
class Ranking:
    layers: tuple[LayerResult, ...]  # the largest added error first
    error: float  # relative, of the whole forward pass's worst output
    suggested: tuple[str, ...]

    def share(self, *names: str) -> float:
        """These layers' part of the squared added error."""
        total = sum(layer.added**2 for layer in self.layers)
        return sum(layer.added**2 for layer in self.layers if layer.name in names) / total if total else 0.0


@torch.no_grad()
def rank_layers(model: Any, reference: Any, inputs: dict[str, Any]) -> Ranking:
    """`reference` is the stock model. It may rest on the CPU: its parts visit `model`'s device in turn."""
    plan, device = loaded(model).plan, execution_device(model)
    outputs = outputs_of(model, inputs)
    activations = activation_mode(model)
    owners = {segment.name: layer.name for layer in plan.layers for segment in layer.segments}
    _require_same_architecture(model, reference)
    blocks = plan.blocks
    # A layer outside the blocks is judged by its own output.
    scopes: dict[str, list[str]] = {block: [] for block in blocks}
    for name in owners:
        scopes.setdefault(next((block for block in blocks if name.startswith(f"{block}.")), name), []).append(
            name
        )
    results: list[LayerResult] = []
    entered: dict[nn.Module, tuple[tuple, dict[str, Any]]] = {}  # a block may write to its arguments

    def measure(name: str, scope: nn.Module, exact: Any) -> LayerResult | None:
        """None if this call of the block does not use the layer."""
        ours, stock, packed = (
            model.get_submodule(name),
            reference.get_submodule(name),
            model.get_submodule(owners[name]),
        )
        errors: list[float] = []
        shares: list[float] = []

        def substitute(_: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
            quantized = ours(inputs[0])
            if ours.bias is None and stock.bias is not None:  # AdaLN's is folded into its table
                quantized = quantized + stock.bias
            errors.append(relative_error(quantized, y))
            if (share := clipped_share(packed.weights, inputs[0], activations)) is not None:
                shares.append(share)
            return quantized

        if scope is stock:
            changed = substitute(stock, entered[scope][0], exact)
        else:
            args, kwargs = copied(entered[scope])
            with stock.register_forward_hook(substitute):
                changed = scope.forward(*args, **kwargs)
        if not errors:
            return None
        added = _worst_stream(changed, exact, type(scope).__name__)
        weight_error, clipped = relative_error(ours.decode(), stock.weight), max(shares, default=None)
        return LayerResult(name, added, worst(errors), weight_error, clipped, _extra_bytes(packed, stock))

    def before(scope: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        entered[scope] = copied((args, kwargs))
        scope.to(device)

    def after(name: str, scope: nn.Module, _: tuple, exact: Any) -> None:
        measured = [result for layer in scopes[name] if (result := measure(layer, scope, exact))]
        _require_same_weights(measured)
        results.extend(measured)
        del entered[scope]
        if name in blocks:
            scope.to(home)

    home = reference.device
    with ExitStack() as undo:
        undo.callback(reference.to, home)
        _move_all_but(reference, blocks, device)
        for name in scopes:
            scope = reference.get_submodule(name)
            undo.enter_context(scope.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(scope.register_forward_hook(functools.partial(after, name)))
        exact = outputs_of(reference, inputs)

    # A layer that ran several times is listed with its worst call.
    worst_calls: dict[str, LayerResult] = {}
    for layer in sorted(results, key=lambda layer: -layer.added if math.isfinite(layer.added) else -math.inf):
        worst_calls.setdefault(layer.name, layer)
    layers = list(worst_calls.values())
    mean = statistics.fmean([layer.added**2 for layer in layers if math.isfinite(layer.added)] or [0])
    suggested = tuple(
        layer.name
        for layer in layers
        if not layer.added**2 <= SUGGESTED_SHARE * mean or (layer.clipped or 0) > SUGGESTED_CLIPPING
    )
    return Ranking(tuple(layers), _worst_stream(outputs, exact, type(model).__name__), suggested)


def _worst_stream(changed: Any, exact: Any, source: str) -> float:
    pairs = zip(floating_tensors(changed, source), floating_tensors(exact, source), strict=True)
    return worst(relative_error(*pair) for pair in pairs)


def _move_all_but(model: nn.Module, blocks: tuple[str, ...], device: torch.device) -> None:
    inside = tuple(f"{block}." for block in blocks)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not name.startswith(inside):
            tensor.data = tensor.data.to(device)


def _extra_bytes(packed: PackedLinear, stock: nn.Linear) -> int:
    return round(stock.weight.numel() * (1 if packed.weights.format == "fp8" else 2 - 9 / 16))


def _require_same_architecture(model: Any, reference: Any) -> None:
    different = [
        f"{key} is {reference.config.get(key)!r}, not {value!r}"
        for key, value in model.config.items()
        if not key.startswith("_")
        and key != "quantization_config"
        and _plain(reference.config.get(key)) != _plain(value)
    ]
    if different:
        raise CheckpointError(f"The reference is another architecture: {'; '.join(different)}.")


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _require_same_weights(layers: list[LayerResult]) -> None:
    if (
        layers
        and not (error := statistics.median(layer.weight_error for layer in layers)) <= _MAX_WEIGHT_ERROR
    ):
        raise CheckpointError(
            f"The weights of {layers[0].name} and its neighbours differ from the reference's by {error:.0%}, "
            "where quantizing explains about 10%. The reference is another model or expert, or the "
            "checkpoint was converted with the wrong --nibbles or --scales."
        )
