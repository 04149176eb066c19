"""The packed linear that stock code sees, and the slices that keep the names of merged linears."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surgery import torch_private
from surgery.checkpoint.descriptors import Layer
from surgery.engine import linear
from surgery.engine.decoded import DecodedTensor, decoded, refuse_merging
from surgery.engine.gradients import without_gradients
from surgery.engine.guard import KnowsItsState
from surgery.engine.precision import Precision
from surgery.engine.weights import PackedWeights, unloaded_tensors
from surgery.errors import OptionError
from surgery.ops.records import Operand
from surgery.runtime.hooks import is_watched


class _Facade(KnowsItsState, nn.Linear):
    """An `nn.Linear`, as PEFT requires, with no dense weight behind it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features

    def decode(self) -> Tensor:
        """The FP32 `[N, K]` matrix that this layer applies, activation rounding aside."""
        raise NotImplementedError

    def placement(self) -> tuple[torch.dtype, torch.device]:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        return decoded(self.decode, (self.out_features, self.in_features), *self.placement())

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if (
            getattr(value, "decode", None) != self.decode
        ):  # PEFT hands a layer its own weight back on unloading
            refuse_merging()

    def finish_loading(self) -> None:
        self.register_state_dict_post_hook(_add_weight)
        self.register_load_state_dict_pre_hook(_drop_weight)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def _add_weight(module: _Facade, state: dict[str, Any], prefix: str, _: Any) -> None:
    """LoRA loaders look up every target's weight. It is on the CPU, or offloading would decode it."""
    shape = module.out_features, module.in_features
    state[prefix + "weight"] = DecodedTensor(module.decode, shape, module.placement()[0], "cpu")


def _drop_weight(module: _Facade, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The codes are what is loaded. Version 0.1 put NaNs in the weight's place."""
    weight = state.pop(prefix + "weight", None)
    if weight is None or isinstance(weight, DecodedTensor) or weight.is_meta or weight.isnan().all():
        return
    if not torch.equal(weight, module.decode().to(module.placement()[0]).to(weight)):
        refuse_merging()


class _LinearBinding:
    """The layer's kernels for calls that come through the module."""

    precision: Precision

    def __init__(self) -> None:
        self._bound: dict[tuple, linear.Linear] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bound": {}}

    def bound(
        self, weights: PackedWeights, device: torch.device, dtype: torch.dtype, segment: int | None
    ) -> Any:
        if weights.exact:
            return linear.Exact(weights, segment)
        if torch.compiler.is_compiling():
            return linear.bind(weights, self.precision.on(device, dtype), segment=segment)
        key = self.precision, device, dtype, segment
        if key not in self._bound:
            self._bound[key] = linear.bind(weights, self.precision.on(device, dtype), segment=segment)
        return self._bound[key]


class PackedLinear(torch_private.FollowsCasts, _Facade):
    """Holds the tensors that `descriptors.Layer` lists, and acts as `nn.Linear` does."""

    settings = ("dtype", "revision")

    def __init__(self, layer: Layer, dtype: torch.dtype, *, modulates: bool, exact: str = "") -> None:
        super().__init__(layer.in_features, layer.out_features)
        tensors = torch_private.parameters(self)
        tensors.update(unloaded_tensors(layer, dtype))
        self.weights = PackedWeights(layer, tensors, modulates=modulates, exact=exact)
        self.dtype, self._binding = dtype, _LinearBinding()
        # Tells the guard of an expansion that came or went, and of writes that inference mode does not count.
        self.revision = 0

    def forward(self, input: Tensor, *, segment: int | None = None) -> Tensor:
        """`segment` asks for the columns of one of the linears that were merged."""
        if torch.is_grad_enabled():
            return without_gradients(self, self._multiply, input, segment)
        if torch.compiler.is_compiling() or type(input) is not Tensor:
            return self._multiply(input, segment)
        with torch_private.outside_function_modes():  # they would see every look at a shape or an address
            return self._multiply(input, segment)

    def _multiply(self, x: Tensor, segment: int | None) -> Tensor:
        if x.shape[-1] != self.in_features or not x.is_floating_point():
            raise ValueError(
                f"The input has {x.shape[-1]} features of {x.dtype}, and this linear takes "
                f"{self.in_features} of {self.dtype}."
            )
        bound = self._binding.bound(self.weights, x.device, self.dtype, segment)
        y = bound(Operand(x.reshape(1, -1, self.in_features).to(self.dtype).contiguous())).values
        return y.reshape(*x.shape[:-1], y.shape[-1]).to(x.dtype)

    def decode(self) -> Tensor:
        return self.weights.decode()

    def placement(self) -> tuple[torch.dtype, torch.device]:
        return self.dtype, self.weights.tensors["codes"].device

    def hold_expansion(self, wanted: bool) -> None:
        before = self.sources()
        self.weights.hold_expansion(wanted)
        self.revision += self.sources() != before

    def sources(self) -> tuple[str, ...]:
        return self.weights.sources()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in PackedWeights.SOURCES:
            self.weights.mark_stale()

    def finish_loading(self) -> None:
        super().finish_loading()
        self.weights.mark_derived()
        self.register_load_state_dict_pre_hook(_before_new_tensors)
        self.register_load_state_dict_post_hook(_after_new_tensors)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weights.format}"


def _before_new_tensors(module: PackedLinear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """An expansion is never loaded, but made from the codes that are. No checkpoint has a marker."""
    for name in ("expanded", "dtype_marker"):
        state.pop(prefix + name, None)
        if (own := module.weights.tensors[name]) is not None:
            state[prefix + name] = own
    if any(prefix + name in state for name in PackedWeights.SOURCES):
        module.weights.mark_stale()


def _after_new_tensors(module: PackedLinear, _: Any) -> None:
    if module.weights.is_stale():
        module.weights.derive()
        module.revision += 1


class _PartOfBias(Tensor):
    """A view on which `.data = ...` writes to the merged layer, and does not just repoint the view."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    data: Any = property(Tensor.detach, lambda self, value: self.copy_(value.detach()))


class MergedSlice(_Facade):
    """Stands for a linear whose rows were merged or rearranged, so that LoRAs and stock code find it."""

    pieces: tuple[tuple[PackedLinear, int], ...]  # the layer and the segment of each run of its rows

    def __init__(self, pieces: Sequence[tuple[PackedLinear, int]]) -> None:
        super().__init__(
            pieces[0][0].in_features, sum(layer.weights.widths[index] for layer, index in pieces)
        )
        self.pieces = tuple(pieces)  # not children: their tensors would be listed and moved twice

    def forward(self, input: Tensor) -> Tensor:
        parts, whole, last = [], input, None
        for layer, index in self.pieces:
            if not (layer.weights.interleave or is_watched(layer)):  # whoever watches it expects all columns
                parts.append(layer(input, segment=index))
                continue
            whole, last = whole if layer is last else layer(input), layer
            parts.append(layer.weights.part(whole, index).contiguous())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    @property
    def bias(self) -> Any:
        """No recipe rearranges a linear that has one, so it is a view."""
        layer, index = self.pieces[0]
        part = None if layer.bias is None else layer.weights.part(layer.bias.detach(), index)
        return part if part is None or torch.compiler.is_compiling() else part.as_subclass(_PartOfBias)

    @bias.setter
    def bias(self, value: Any) -> None:
        if (value is None) != (self.bias is None):
            raise OptionError("A linear that was merged with others cannot gain or lose a bias.")
        if value is not None and value.data_ptr() != self.bias.data_ptr():  # PEFT hands a layer its own back
            self.bias.data = value

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "bias":
            return super().register_parameter(name, param)
        return type(self).bias.fset(self, param)  # type: ignore[attr-defined]

    def decode(self) -> Tensor:
        return torch.cat([layer.weights.part(layer.decode(), index, 0) for layer, index in self.pieces])

    def placement(self) -> tuple[torch.dtype, torch.device]:
        return self.pieces[0][0].placement()
