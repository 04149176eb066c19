"""The fused-layer descriptors: what `quantization_config` says about a re-packed transformer.

Names are module paths from the transformer's root. A tensor whose name ends in `_bits` holds
FP32 values as int32. Whatever no descriptor mentions keeps its diffusers name and meaning.
"""

from dataclasses import dataclass
from typing import Literal

QUANT_METHOD = "dit-surgery"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Segment:
    """The rows that one source linear contributes to a layer."""

    name: str
    rows: int


@dataclass(frozen=True)
class Layer:
    """A packed linear of N = the sum of its segments' rows, with Kp = K padded to 64.

    Its tensors, under `name`:

        codes               uint8 [N, Kp/2] (nvfp4) or [N, Kp] (fp8)
        block_scales        uint8 [N padded to 128, Kp/16], swizzled; nvfp4 only
        weight_scale_bits   [segments]
        input_scale_bits    [1]; if `calibrated`
        alpha_bits          [segments], input scale x weight scale; if `calibrated`
        bias                [N], floating; if `bias`
        smoothing_bits      [K], ModelOpt's pre_quant_scale; if `smoothing`
        low_rank_down, _up  [rank, K] and [N, rank], floating, read the smoothed input; if `rank`

    Merged segments have equal row counts, formats, input scales and smoothing, and no rank.
    """

    name: str
    format: Literal["nvfp4", "fp8"]
    in_features: int
    segments: tuple[Segment, ...]
    bias: bool
    calibrated: bool
    quantize_input: bool  # the gate: calibrated and not ignored
    uniform: bool  # all segments have one weight scale
    smoothing: bool = False
    rank: int = 0
    reason: str = ""  # why the input is not quantized

    @property
    def out_features(self) -> int:
        return sum(segment.rows for segment in self.segments)


@dataclass(frozen=True)
class Producer:
    """What computes a site's activation.

    `table` names the folded modulation table, `[rows, width]` with 1 added to its scale rows.
    `shift` and `scale` are the rows that a norm applies; `gate` is the row that multiplies the
    preceding branch before it joins the residual stream.
    """

    kind: Literal["layer_norm", "identity", "gelu", "attention", "attention_gelu", "silu"]
    eps: float | None = None
    affine: bool = False
    table: str | None = None
    shift: int | None = None
    scale: int | None = None
    gate: int | None = None


@dataclass(frozen=True)
class Site:
    """One activation inside a block, and the linears that read it.

    The producer quantizes once, for the `fused` consumers, with the tensor `scale`
    (`<block>.<role>_scale_bits`, a copy of their input scale). The other consumers get it
    unquantized. A `silu` producer runs inside its consumer's GEMV and needs no copy.
    """

    block: str
    role: str
    producer: Producer
    consumers: tuple[str, ...]  # layers (merged ones by their merged name) and dense linears
    fused: tuple[str, ...]
    scale: str | None
    reason: str = ""  # why a consumer is not fused, or why q, k and v are not merged


@dataclass(frozen=True)
class Attention:
    """An attention module with static scales: `<name>.qkv_scale_bits` `[3]` is `amax / 448`."""

    name: str
    amax: tuple[float, float, float]


@dataclass(frozen=True)
class Plan:
    family: str
    layers: tuple[Layer, ...]
    sites: tuple[Site, ...]
    attention: tuple[Attention, ...]
