"""A packed layer's tensors, and what is derived from them."""

import torch
from torch import Tensor, nn

from surgery import formats
from surgery.checkpoint.descriptors import Layer
from surgery.ops.expand import expand
from surgery.ops.records import Weight
from surgery.torch_private import version


def unloaded(*shape: int, dtype: torch.dtype = torch.int32) -> nn.Parameter:
    """A place for a checkpoint's tensor. Not a buffer: group offloading would strand those on the GPU."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def unloaded_tensors(layer: Layer, dtype: torch.dtype) -> dict[str, nn.Parameter | None]:
    """The tensors that `descriptors.Layer` lists, and a place for a resident expansion."""
    rows, width, nvfp4 = layer.out_features, layer.in_features, layer.format == "nvfp4"
    padded, scales = formats.padded_width(width), rows if layer.row_scales else len(layer.segments)
    return {
        # Models cast their input to the dtype of a module's first parameter, so that is a floating one.
        # A layer without bias has one zero for the purpose, which no checkpoint holds.
        "dtype_marker": None if layer.bias else unloaded(1, dtype=dtype),
        "bias": unloaded(rows, dtype=dtype) if layer.bias else None,
        "codes": unloaded(rows, padded // 2 if nvfp4 else padded, dtype=torch.uint8),
        "block_scales": unloaded(*formats.block_scale_shape(rows, width), dtype=torch.uint8)
        if nvfp4
        else None,
        "weight_scale_bits": unloaded(scales),
        "input_scale_bits": unloaded(1) if layer.calibrated else None,
        "alpha_bits": unloaded(scales) if layer.calibrated else None,
        "smoothing_bits": unloaded(width) if layer.smoothing else None,
        "low_rank_down": unloaded(layer.rank, width, dtype=dtype) if layer.rank else None,
        "low_rank_up": unloaded(rows, layer.rank, dtype=dtype) if layer.rank else None,
        "expanded": None,
    }


class PackedWeights:
    """Reads `tensors`, a module's own table, anew for every call: casts and offloading replace its entries.

    It keeps no name, so that equal layers of different blocks share their compiled code.
    """

    SOURCES = ("codes", "block_scales", "weight_scale_bits")  # of `uniform` and of the expansion

    def __init__(self, layer: Layer, tensors: dict, *, modulates: bool, exact: str = "") -> None:
        self.tensors, self.format, self.in_features = tensors, layer.format, layer.in_features
        self.widths = tuple(segment.rows for segment in layer.segments)
        self.interleave = layer.interleave
        self.smoothing, self.rank, self.uniform = (
            layer.smoothing,
            layer.rank,
            layer.uniform and not layer.row_scales,
        )
        self.quantize_input, self.calibrated, self.row_scales = (
            layer.quantize_input,
            layer.calibrated,
            layer.row_scales,
        )
        self.modulates = modulates  # an AdaLN linear: its input has one row for each sample
        self.exact = exact  # why no kernel takes it
        self.versions: list[int] | None = None  # of the sources, when the rest was derived

    def input_format(self, activations: str) -> tuple[str | None, float]:
        """The format of the codes that this layer multiplies, and the factor on its input scale."""
        # One row gains no speed from codes. It gets them only to be what calibration saw.
        unquantized = activations == "bf16" or (
            self.modulates and (activations == "fp8" or not self.calibrated)
        )
        if unquantized or self.exact or not self.quantize_input:
            return None, 1.0
        if self.format == "fp8":
            return "e4m3", 1.0
        return (
            ("nvfp4", 1.0)
            if activations == "nvfp4"
            else ("e4m3", formats.E2M1_MAX if self.calibrated else 1.0)
        )

    def part(self, x: Tensor, segment: int, dim: int = -1) -> Tensor:
        """That segment's share of `x`, which has the layer's rows along `dim`."""
        if not self.interleave:
            return x.split(self.widths, dim)[segment]
        dim %= x.ndim
        runs = torch.unflatten(x, dim, (-1, len(self.widths), self.interleave))
        return runs.select(dim + 1, segment).flatten(dim, dim + 1)

    def sources(self) -> tuple[str, ...]:
        """Those of `SOURCES` from which something is derived now."""
        expanded = self.SOURCES[:2] if self.tensors["expanded"] is not None else ()
        return (*expanded, self.SOURCES[2]) if len(self.widths) > 1 else expanded

    def current(self) -> Weight:
        own = self.tensors
        derives = own["expanded"] is not None or len(self.widths) > 1
        if derives and not torch.compiler.is_compiling() and self._versions() != self.versions:
            self.derive()
        return Weight(
            own["codes"],
            own["block_scales"],
            own["weight_scale_bits"],
            own["bias"],
            self.uniform,
            own["expanded"],
        )

    def _versions(self) -> list[int]:
        return [version(self.tensors[name]) for name in self.sources()]

    def mark_stale(self) -> None:
        self.versions = None

    def is_stale(self) -> bool:
        return self.versions is None

    def mark_derived(self) -> None:
        self.versions = self._versions()

    def derive(self) -> None:
        """Brings `uniform` and a resident expansion up to date with the tensors that they come from."""
        own = self.tensors
        scales = own["weight_scale_bits"]
        with torch.inference_mode():  # in which any tensor may be written
            self.uniform = not self.row_scales and (len(scales) == 1 or bool((scales == scales[0]).all()))
            if own["expanded"] is not None:
                own["expanded"].copy_(expand(own["codes"], own["block_scales"], torch.uint8))
        self.mark_derived()

    def hold_expansion(self, wanted: bool) -> None:
        own, before = self.tensors, self.sources()
        if not wanted or self.format != "nvfp4" or self.input_format("fp8")[0] is None:
            own["expanded"] = None
        elif own["expanded"] is None:
            expanded = own["codes"].new_empty(len(own["codes"]), 2 * own["codes"].shape[1])
            own["expanded"] = nn.Parameter(expanded, requires_grad=False)
        if self.sources() != before:
            self.derive()

    def decode(self) -> Tensor:
        """The FP32 `[N, K]` matrix that this layer applies, activation rounding aside."""
        own = self.tensors
        codes, block_scales, scales = (
            own["codes"],
            own["block_scales"],
            formats.from_bits(own["weight_scale_bits"]),
        )
        matrix = (
            formats.decode_e4m3(codes) if block_scales is None else formats.decode_nvfp4(codes, block_scales)
        )
        matrix = matrix[:, : self.in_features] * scales.repeat_interleave(len(matrix) // len(scales))[:, None]
        if self.rank:
            matrix += own["low_rank_up"].float() @ own["low_rank_down"].float()
        return matrix * formats.from_bits(own["smoothing_bits"]) if self.smoothing else matrix
