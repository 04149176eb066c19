"""The fused-layer descriptors: what `quantization_config` says about a re-packed transformer.

Names are module paths from the transformer's root. A tensor whose name ends in `_bits` holds
FP32 values as int32. Whatever no descriptor mentions keeps its diffusers name and meaning.
"""

from dataclasses import dataclass
from typing import Literal, get_args

QUANT_METHOD = "dit-surgery"
FORMAT_VERSION = 2
SWIGLU_RUN = 64  # rows: a GEMM's tile of 128 then holds both halves of 64 results


@dataclass(frozen=True)
class Segment:
    """The rows that one source linear contributes to a layer: all of them, unless a recipe splits it."""

    name: str
    rows: int
    start: int = 0  # the first of them, in that linear


@dataclass(frozen=True)
class Layer:
    """A packed linear of N = the sum of its segments' rows, with Kp = K padded to 64.

    Its tensors, under `name`:

        codes               uint8 [N, Kp/2] (nvfp4) or [N, Kp] (fp8)
        block_scales        uint8 [N padded to 128, Kp/16], swizzled; nvfp4 only
        weight_scale_bits   [segments], or [N] if `row_scales`
        input_scale_bits    [1]; if `calibrated`
        alpha_bits          input scale x weight scale, by which loading checks both; if `calibrated`
        bias                [N], floating; if `bias`
        smoothing_bits      [K], ModelOpt's pre_quant_scale; if `smoothing`
        low_rank_down, _up  [rank, K] and [N, rank], floating, read the smoothed input; if `rank`

    Merged segments have equal formats, input scales and smoothing, and no rank. Their rows follow
    each other, or with `interleave` take turns in runs of that many, as SwiGLU's two halves do, the one
    that goes through SiLU first. The bias and the per-row scales are in the same order as the codes.
    Segments that are unequal or take turns always have `row_scales`.
    """

    name: str
    format: Literal["nvfp4", "fp8"]
    in_features: int
    segments: tuple[Segment, ...]
    bias: bool
    calibrated: bool
    quantize_input: bool  # with the static scale if `calibrated`, else with one computed at run time
    uniform: bool  # all segments have one weight scale
    smoothing: bool = False
    rank: int = 0
    row_scales: bool = False
    interleave: int = 0
    reason: str = ""  # why the input is not quantized

    @property
    def out_features(self) -> int:
        return sum(segment.rows for segment in self.segments)


NormKind = Literal["layer_norm", "rms_norm"]
# "gelu" is the tanh form. "attention_gelu" is attention's output and a GELU's, side by side.
ActivationKind = Literal["gelu", "swiglu", "attention_gelu", "attention_swiglu"]
# AdaLN's conditioning vector, through SiLU or as it is. The site's one consumer makes modulation rows of it.
ConditioningKind = Literal["silu", "conditioning"]
CONDITIONING = get_args(ConditioningKind)
# "gated_attention" is attention's output times the sigmoid of a projection.
ProducerKind = (
    NormKind | ActivationKind | ConditioningKind | Literal["identity", "attention", "gated_attention"]
)


@dataclass(frozen=True)
class Producer:
    """What computes a site's activation.

    A norm stands for the stock `module`, which holds its weight and bias if it is `affine`. `shift`
    and `scale` are the modulation rows that it applies; either may be absent. `table` names the tensor
    `[rows, width]` that is added to those rows, and has the `1 +` of the scale rows folded in. Several
    blocks may name one table. Without a table, the norm adds the 1 itself.

    SwiGLU's halves are the two linears of the site before, or those of its one linear. The first goes
    through SiLU, unless `silu_second`.
    """

    kind: ProducerKind
    eps: float | None = None
    affine: bool = False
    module: str | None = None
    table: str | None = None
    shift: int | None = None
    scale: int | None = None
    silu_second: bool = False


@dataclass(frozen=True)
class Branch:
    """How the output `y` of a site's consumer joins the stream: `x + norm(y) * squash(row[gate])`."""

    gate: int | None = None
    squash: Literal["tanh", "sigmoid"] | None = None
    norm: Producer | None = None


@dataclass(frozen=True)
class Site:
    """One activation inside a block, and the linears that read it.

    The producer quantizes once, for the `fused` consumers, with the tensor `scale`
    (`<block>.<role>_scale_bits`, a copy of their input scale). The other consumers get it
    unquantized. A conditioning producer runs inside its consumer's GEMV, and consumers that are not
    calibrated have no scale, so those sites have no copy. A site outside the blocks has `block=""`.
    """

    block: str
    role: str
    producer: Producer
    consumers: tuple[str, ...]  # layers (merged ones by their merged name) and dense linears
    fused: tuple[str, ...]
    scale: str | None
    branch: Branch | None = None  # if the one consumer ends a residual branch
    reason: str = ""  # why a consumer is not fused, or why q, k and v are not merged


@dataclass(frozen=True)
class Attention:
    """An attention module with static scales: `<name>.qkv_scale_bits` `[3]` is `amax / 448`."""

    name: str
    amax: tuple[float, float, float]


@dataclass(frozen=True)
class Plan:
    """A model without a recipe has no `family` and no sites: its packed layers stand in the stock forward."""

    model_class: str
    family: str | None
    blocks: tuple[str, ...]  # the repeated modules that hold most of the weights, in the model's order
    layers: tuple[Layer, ...]
    sites: tuple[Site, ...]
    attention: tuple[Attention, ...]
