"""The packed linear, and the ports that keep the names of the linears merged into one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery import formats
from surgery.checkpoint.descriptors import Layer
from surgery.ops import gemm
from surgery.ops.activation import activation
from surgery.ops.gemv import gemv
from surgery.ops.operand import DENSE, LowRank, Operand, Store, Weight
from surgery.runtime.gradients import without_gradients
from surgery.runtime.producers import NOTHING, Epilogue, dense, finish
from surgery.runtime.state import Runtime
from surgery.runtime.weight import DecodedWeight, refuse_merging


def unloaded(*shape: int, dtype: torch.dtype = torch.int32) -> nn.Parameter:
    """A place for a checkpoint's tensor. Not a buffer: group offloading would strand those on the GPU."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class _Facade(nn.Linear):
    """An `nn.Linear`, as PEFT requires, with no dense weight behind it."""

    runtime: Runtime
    dtype: torch.dtype

    def __init__(self, in_features: int, out_features: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features

    def decode(self) -> Tensor:
        """The FP32 `[N, K]` matrix that this layer applies, activation rounding aside."""
        raise NotImplementedError

    def _placement(self) -> tuple[torch.dtype, torch.device]:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        return DecodedWeight(self.decode, (self.out_features, self.in_features), *self._placement())

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if not isinstance(value, DecodedWeight):  # PEFT hands a layer its own weight back on unloading
            refuse_merging()

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.runtime.loaded:  # FLUX's LoRA loader looks up every target's weight here
            # On the CPU, or offloading would expand it on the way there.
            nan = torch.full((), torch.nan, dtype=self._placement()[0], device="cpu")
            destination[prefix + "weight"] = nan.expand(self.out_features, self.in_features)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = state_dict.pop(prefix + "weight", None)
        if weight is not None and not weight.is_meta and not weight[0, 0].isnan():
            refuse_merging()
        super()._load_from_state_dict(state_dict, prefix, *rest)


class PackedLinear(_Facade):
    """Holds the tensors that `descriptors.Layer` lists.

    Called with a tensor `[..., K]`, it acts as `nn.Linear` does. A fused block calls it with an
    `Operand` and an `Epilogue`, and gets an `Operand`.
    """

    codes: Tensor
    weight_scale_bits: Tensor
    smoothing_bits: Tensor
    low_rank_down: Tensor
    low_rank_up: Tensor

    def __init__(self, layer: Layer, runtime: Runtime, dtype: torch.dtype, *, modulates: bool) -> None:
        super().__init__(layer.in_features, layer.out_features)
        self.layer, self.runtime, self.dtype = layer, runtime, dtype
        self.modulates = modulates  # an AdaLN linear: one row for each sample
        self.reads_codes = False  # whether its site's producer quantizes for it
        self.fuses_gelu = False

        rows, width, segments = self.out_features, self.in_features, len(layer.segments)
        nvfp4, padded = layer.format == "nvfp4", formats.padded_width(width)
        tensors = {
            # First, because Wan casts the timestep to the dtype of its embedder's first parameter.
            "bias": unloaded(rows, dtype=dtype) if layer.bias else None,
            "codes": unloaded(rows, padded // 2 if nvfp4 else padded, dtype=torch.uint8),
            "block_scales": unloaded(*formats.block_scale_shape(rows, width), dtype=torch.uint8)
            if nvfp4
            else None,
            "weight_scale_bits": unloaded(segments),
            "input_scale_bits": unloaded(1) if layer.calibrated else None,
            "alpha_bits": unloaded(segments) if layer.calibrated else None,
            "smoothing_bits": unloaded(width) if layer.smoothing else None,
            "low_rank_down": unloaded(layer.rank, width, dtype=dtype) if layer.rank else None,
            "low_rank_up": unloaded(rows, layer.rank, dtype=dtype) if layer.rank else None,
            "expanded": None,
        }
        for name, tensor in tensors.items():
            self.register_parameter(name, tensor)

    def forward(  # type: ignore[override]
        self,
        x: Any,
        epilogue: Epilogue = NOTHING,
        *,
        offset: Tensor | None = None,
        segment: int | None = None,
        low_rank: LowRank | None = None,
    ) -> Any:
        """`offset` asks for AdaLN's FP32 `linear(silu(x)) + offset`; `segment`, for one member's columns."""
        if isinstance(x, Operand):
            return self._multiply(x, self._tensors(), epilogue, low_rank)
        if offset is not None:
            return self._modulate(x, True, offset)
        if torch.is_grad_enabled():
            return without_gradients(self, x, segment=segment)
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"The input has {x.shape[-1]} features, and this linear takes {self.in_features}."
            )
        rows = x.reshape(-1, self.in_features).to(self.dtype).contiguous()
        y = self._modulate(rows, False, None) if self.modulates else self._segment(rows[None], segment)
        return y.reshape(*x.shape[:-1], y.shape[-1]).to(x.dtype)

    def input_format(self, activations: str) -> tuple[str | None, float]:
        """The format of the codes that this layer multiplies, and the factor on its input scale."""
        if (
            not self.layer.quantize_input
            or activations == "bf16"
            or (self.modulates and activations == "fp8")
        ):
            return None, 1.0
        if self.layer.format == "fp8":
            return "e4m3", 1.0
        return ("nvfp4", 1.0) if activations == "nvfp4" else ("e4m3", formats.E2M1_MAX)

    def input_store(self, activations: str) -> Store:
        form, factor = self.input_format(activations)
        if form is None:
            return DENSE
        return Store(form, self._parameters["input_scale_bits"], factor, self.layer.rank > 0)

    def quantize(self, x: Tensor) -> Operand:
        """Smooths and quantizes `[B, S, K]` for this layer alone."""
        store, smoothing = self.input_store(self.runtime.activations(x)), self._parameters["smoothing_bits"]
        if store.format is None and smoothing is None:
            return Operand(x)
        return activation(x, store, smoothing=smoothing)

    def _tensors(self) -> Weight:
        own: Any = self._parameters
        return Weight(
            own["codes"], own["block_scales"], own["weight_scale_bits"], own["input_scale_bits"],
            own["alpha_bits"], own["bias"], self.layer.uniform, own["expanded"],
        )  # fmt: skip

    def _multiply(
        self, x: Operand, weight: Weight, epilogue: Epilogue, low_rank: LowRank | None = None
    ) -> Operand:
        options = self.runtime.options
        if x.codes is None or not self.reads_codes:
            x = self.quantize(dense(x))
        if self.layer.rank:
            assert low_rank is None
            low_rank = LowRank(F.linear(dense(x), self.low_rank_down), self.low_rank_up)
        if not options.fuse:
            y = gemm.linear(x, weight, self.dtype, backend=options.gemm, low_rank=low_rank)
            return finish(False, dense(y), epilogue)
        gelu, store, residual, modulation, gate = epilogue
        return gemm.linear(
            x, weight, self.dtype, backend=options.gemm, gelu=gelu, store=store, low_rank=low_rank,
            fuse_epilogue=self.fuses_gelu or not gelu, residual=residual, modulation=modulation, gate=gate,
        )  # fmt: skip

    def _segment(self, x: Tensor, index: int | None) -> Tensor:
        weight = self._tensors()
        if index is None:
            return dense(self._multiply(Operand(x), weight, NOTHING))
        count = self.out_features // len(self.layer.segments)
        rows = slice(index * count, (index + 1) * count)
        if count % formats.TILE_ROWS:  # the segment's block scales share tiles with its neighbours'
            return dense(self._multiply(Operand(x), weight, NOTHING))[..., rows]

        def cut(tensor: Tensor | None, part: slice = rows) -> Any:
            return None if tensor is None else tensor[part]

        one = slice(index, index + 1)
        weight = Weight(
            cut(weight.codes), cut(weight.block_scales), cut(weight.weight_scale, one), weight.input_scale,
            cut(weight.alpha, one), cut(weight.bias), True, cut(weight.expanded),
        )  # fmt: skip
        return dense(self._multiply(Operand(x), weight, NOTHING))

    def _modulate(self, x: Tensor, silu: bool, offset: Tensor | None) -> Tensor:
        """`[B, K]` to FP32 `[B, N]`. The GEMV reads NVFP4 weights as they are, without expanding them."""
        layer, weight = self.layer, self._tensors()
        if silu and (layer.format == "fp8" or layer.smoothing or layer.rank or not self.runtime.options.fuse):
            x, silu = F.silu(x), False
        if layer.format == "fp8":
            y = dense(self._multiply(Operand(x[None]), weight, NOTHING))[0].float()
            return y if offset is None else y + formats.from_bits(offset).flatten()
        if layer.smoothing:
            x = (x * formats.from_bits(self.smoothing_bits)).to(x.dtype)
        quantize = layer.quantize_input and self.runtime.activations(x) == "nvfp4"
        y = gemv(x, weight, silu=silu, quantize=quantize, offset=offset)
        return y + F.linear(F.linear(x, self.low_rank_down), self.low_rank_up) if layer.rank else y

    def decode(self) -> Tensor:
        codes, block_scales = self.codes, self._parameters["block_scales"]
        matrix = (
            formats.decode_e4m3(codes) if block_scales is None else formats.decode_nvfp4(codes, block_scales)
        )
        scales = formats.from_bits(self.weight_scale_bits)
        matrix = matrix[:, : self.in_features] * scales.repeat_interleave(len(matrix) // len(scales))[:, None]
        if self.layer.rank:
            matrix += self.low_rank_up.float() @ self.low_rank_down.float()
        return matrix * formats.from_bits(self.smoothing_bits) if self.layer.smoothing else matrix

    def _placement(self) -> tuple[torch.dtype, torch.device]:
        return self.dtype, self.codes.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLinear":
        # A layer without a bias has no floating tensor that would record a cast of the model.
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.codes.device)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.layer.format}"


class Port(_Facade):
    """Stands where `to_q`, `to_k` or `to_v` stood, so that LoRAs and foreign processors find it."""

    merged: PackedLinear

    def __init__(self, merged: PackedLinear, index: int) -> None:
        super().__init__(merged.in_features, merged.layer.segments[index].rows)
        self.__dict__["merged"] = merged  # not a child: its tensors would be listed and moved twice
        self.runtime, self.index = merged.runtime, index

    def forward(self, x: Tensor, product: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """Returns `product`, if the merged layer has run already. PEFT passes the keyword on."""
        return self.merged(x, segment=self.index) if product is None else product

    @property
    def bias(self) -> Any:
        bias = self.merged.bias
        return None if bias is None else bias.detach().split(self.out_features)[self.index]

    @bias.setter
    def bias(self, value: Any) -> None:
        """PEFT hands a layer its own bias back on unloading."""

    def decode(self) -> Tensor:
        return self.merged.decode().split(self.out_features)[self.index]

    def _placement(self) -> tuple[torch.dtype, torch.device]:
        return self.merged._placement()
