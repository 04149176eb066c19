"""One quantized transformer of a source, whatever its layout, as planning and packing read it."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surgery.checkpoint.choice import Choice
from surgery.checkpoint.descriptors import Segment
from surgery.checkpoint.files.recoding import report_narrowing
from surgery.checkpoint.files.tensors import Weights
from surgery.checkpoint.files.values import finite_chunks
from surgery.checkpoint.files.zeros import ZeroRuns
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.source.block_scales import block_scale_bands
from surgery.checkpoint.source.declared import Declared
from surgery.checkpoint.source.holes import FEWEST_BLOCKS, report_holes, report_zero_scales
from surgery.checkpoint.source.layout import Layout, Matrix
from surgery.checkpoint.source.linears import Packed, Rows


@dataclass
class Source:
    """A transformer under diffusers' names. It is complete if reading it found no fault."""

    config: dict[str, Any]
    model: Architecture
    weights: Weights
    declared: Declared | None
    layout: Layout
    repair: bool
    dense: dict[str, Rows] = field(default_factory=dict)  # by state-dict key; every bias is here
    packed: dict[str, Packed] = field(default_factory=dict)  # by module
    # Likewise, but no plain linears, such as embeddings. They are stored dense.
    decoded: dict[str, Packed] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    choice: Choice | None = None  # the `dense` linears that are quantized as they are written
    orders: dict[Matrix, str] = field(default_factory=dict)
    amax: dict[str, np.ndarray] = field(default_factory=dict)  # Q, K and V, by attention module
    repaired: dict[Segment, int] = field(default_factory=dict)  # the NaN block scales that were read
    zeros: ZeroRuns = field(default_factory=ZeroRuns)  # in the data that was read
    zero_scales: set[Matrix] = field(default_factory=set)  # those that were read and have many

    @property
    def quantized(self) -> ChainMap[str, Packed]:
        return ChainMap(self.decoded, self.packed)

    @property
    def algorithm(self) -> str | None:
        if self.choice:
            return self.choice.algorithm
        return self.declared.algorithm if self.declared else None

    def chunks(self, part: Rows) -> Iterator[np.ndarray]:
        """The bytes of `part`, some rows at a time, checked."""
        return finite_chunks(part.tensor, part.rows, self.zeros)

    def block_scales(self, segment: Segment) -> Iterator[np.ndarray]:
        """A segment's NVFP4 block scales, some rows at a time: checked, row-major and without padding."""
        linear, repaired = self.quantized[segment.name], 0
        matrix = linear.matrix
        assert matrix is not None
        swizzled = self.orders.get(matrix) == "swizzled"
        for rows in linear.codes.of(segment).rows:
            for band, count in block_scale_bands(matrix.scales, swizzled, rows, matrix.blocks, self.repair):
                repaired += count
                if band.min() == 0 and band.size - np.count_nonzero(band) >= min(FEWEST_BLOCKS, band.size):
                    self.zero_scales.add(matrix)
                yield band
        if repaired:
            self.repaired[segment] = repaired

    def report_repairs(self, findings: Findings) -> None:
        """Reports what reading the bulk of the data showed: changed values, and zeros out of place."""
        scaled = {linear.codes.tensor.name for linear in self.quantized.values() if not linear.cast}
        with findings.collect():
            report_holes(self.weights, self.zeros, self.orders, scaled, findings)
        report_narrowing((linear.codes.tensor for linear in self.quantized.values()), findings)
        for matrix in (matrix for matrix in self.orders if matrix in self.zero_scales):
            with findings.collect():
                report_zero_scales(matrix, self.orders[matrix], findings)
        for name, linear in self.quantized.items():
            count = sum(count for segment, count in self.repaired.items() if segment.name == name)
            if linear.matrix and count:
                scales = linear.matrix.scales
                cause = f"--repair replaces its NaN block scales ({count:,}) by 448."
                findings.add("warning", scales.file, scales.name, cause, "The source stays as it is.")

    def scan(self, findings: Findings, advance: Callable[[int], object]) -> None:
        """Reads every value, as a conversion does."""
        self.repaired.clear()
        parts = list(self.dense.values())
        for name, linear in self.quantized.items():
            parts += [linear.codes, *(linear.low_rank or ())]
            if linear.matrix is None:
                continue
            with findings.collect():
                for band in self.block_scales(Segment(name, linear.codes.shape[0])):
                    advance(band.size)
        for part in parts:
            with findings.collect():
                for chunk in self.chunks(part):
                    advance(chunk.size)
        self.report_repairs(findings)
