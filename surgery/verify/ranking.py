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
from surgery.runtime.loaded import loaded
from surgery.verify.measures import activation_mode, clipped_share, relative_error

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
    error: float  # relative, of the whole forward pass
    suggested: tuple[str, ...]

    def share(self, *names: str) -> float:
        """These layers' part of the squared added error."""
        total = sum(layer.added**2 for layer in self.layers)
        return sum(layer.added**2 for layer in self.layers if layer.name in names) / total if total else 0.0


@torch.no_grad()
def rank_layers(model: Any, reference: Any, inputs: dict[str, Tensor]) -> Ranking:
    """`reference` is the stock model. It may rest on the CPU: its parts visit `model`'s device in turn."""
    plan = loaded(model).plan
    output = model(**inputs, return_dict=False)[0]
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

    def measure(name: str, scope: nn.Module, args: tuple, kwargs: dict[str, Any], exact: Any) -> LayerResult:
        ours, stock, packed = (
            model.get_submodule(name),
            reference.get_submodule(name),
            model.get_submodule(owners[name]),
        )
        found: list[Any] = []

        def substitute(_: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
            quantized = ours(inputs[0])
            if ours.bias is None and stock.bias is not None:  # AdaLN's is folded into its table
                quantized = quantized + stock.bias
            found.extend(
                [relative_error(quantized, y), clipped_share(packed.weights, inputs[0], activations)]
            )
            return quantized

        if scope is stock:
            changed = substitute(stock, args, exact)
        else:
            with stock.register_forward_hook(substitute):
                changed = scope.forward(*args, **kwargs)
        streams = zip(changed, exact, strict=True) if isinstance(exact, tuple) else [(changed, exact)]
        added = max(relative_error(*pair) for pair in streams)
        weight_error = relative_error(ours.decode(), stock.weight)
        return LayerResult(name, added, found[0], weight_error, found[1], _extra_bytes(packed, stock))

    def after(names: list[str], scope: nn.Module, args: tuple, kwargs: dict[str, Any], exact: Any) -> None:
        measured = [measure(name, scope, args, kwargs, exact) for name in names]
        _require_same_weights(measured)
        results.extend(measured)
        scope.to(home)

    def before(scope: nn.Module, _: tuple) -> None:
        scope.to(output.device)

    home = reference.device
    with ExitStack() as undo:
        undo.callback(reference.to, home)
        _move_all_but(reference, {block.split(".")[0] for block in blocks}, output.device)
        for name, names in scopes.items():
            scope = reference.get_submodule(name)
            undo.enter_context(scope.register_forward_pre_hook(before))
            undo.enter_context(scope.register_forward_hook(functools.partial(after, names), with_kwargs=True))
        exact = reference(**inputs, return_dict=False)[0]

    layers = sorted(results, key=lambda layer: -layer.added if math.isfinite(layer.added) else -math.inf)
    mean = statistics.fmean([layer.added**2 for layer in layers if math.isfinite(layer.added)] or [0])
    suggested = tuple(
        layer.name
        for layer in layers
        if not layer.added**2 <= SUGGESTED_SHARE * mean or (layer.clipped or 0) > SUGGESTED_CLIPPING
    )
    return Ranking(tuple(layers), relative_error(output, exact), suggested)


def _move_all_but(model: nn.Module, children: set[str], device: torch.device) -> None:
    for name, child in model.named_children():
        if name not in children:
            child.to(device)
    for parameter in model.parameters(recurse=False):
        parameter.data = parameter.data.to(device)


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
