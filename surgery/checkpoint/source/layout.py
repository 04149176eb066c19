"""Works out how a source stores NVFP4: nibble order from its marks, scale order from its data."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.recipe import Recipe
from surgery.checkpoint.source.dialect import Dialect
from surgery.checkpoint.source.naming import Naming
from surgery.checkpoint.source.spelling import COMPRESSED_TENSORS, FP8_SCALED, leaf_of

NIBBLES = ("low", "high")
SCALES = ("linear", "swizzled")
RECIPROCAL = ("LightX2V", COMPRESSED_TENSORS.name)  # the layouts whose NVFP4 tensor scales divide
SAMPLE_BLOCKS = 64
_SQUARES = np.tile(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32) ** 2, 2)
_BYTE_ENERGY = np.add.outer(_SQUARES, _SQUARES).ravel()


@dataclass(frozen=True)
class Layout:
    """A family of files. None stands for what is not known."""

    name: str
    nibbles: str | None  # which nibble holds the even column
    scales: str | None  # "linear", "swizzled" or "mixed"
    evidence: tuple[str, ...]
    only_scales: str | None = None  # scales in the other order show that another tool wrote the file
    guessed: bool = False  # the nibble order rests on the tensors' names alone

    def __str__(self) -> str:
        parts = [
            self.nibbles and f"{self.nibbles} nibble first",
            self.scales and f"{self.scales} block scales",
        ]
        return ", ".join([self.name, *filter(None, parts)])

    def because(self, evidence: str) -> "Layout":
        return replace(self, evidence=(*self.evidence, evidence))


def identify(dialect: Dialect, naming: Naming, recipe: Recipe | None, folder: bool) -> Layout:
    """The first sign that matches decides. `folder`: the weights came with a diffusers config."""
    spelling, header, declared = dialect.spelling, dialect.header, dialect.declared
    leaves = set(map(leaf_of, dialect.tensors))
    if spelling.method:
        return Layout(
            spelling.name, "low", "linear", (f"its names or its config are those of {spelling.name}",)
        )
    found = leaves & {"weight_global_scale", "input_global_scale"}
    modelopt = declared is not None and not declared.swap_nibbles
    low = [f"the layers have {min(found)} tensors"] if found else []
    low += ["the quantization_config is ModelOpt's"] * modelopt
    low += ["the header says `quantization: nvfp4`, as diffusers' BFL quantizer writes"] * header.plain_mark
    high = ["the layers have comfy_quant tensors"] * ("comfy_quant" in leaves)
    if header.layers and (naming.original or not declared):  # ModelOpt can write such a list too
        high.append("the header has ComfyUI's list of layers")
    if naming.original and not found and recipe and (usual := recipe.original_layout):
        high += [usual.evidence] * (usual.nibbles == "high")
    if low and high:
        return Layout("unknown", None, None, (f"{high[0]}, but {low[0]}",))
    if found:
        return Layout("LightX2V", "low", "swizzled", (f"the layers have {min(found)} tensors",))
    if "comfy_quant" in leaves:
        return Layout("ComfyUI", "high", "swizzled", (high[0],), "swizzled")
    if spelling is FP8_SCALED:
        return Layout(spelling.name, None, None, ("it has scale_weight tensors or the scaled_fp8 marker",))
    if header.flat is not None and not naming.original:
        return Layout("SGLang", "low", "linear", ("the header's _quantization_metadata is a flat config",))
    if declared and declared.swap_nibbles:
        return Layout("unknown", None, None, ("swap_weight_nibbles is set, which has been wrong before",))
    if header.config is not None and not naming.original:
        evidence = "the header has ModelOpt's quantization_config"
        return Layout(
            "post-processed ModelOpt", "low", declared.scale_layout if declared else None, (evidence,)
        )
    if header.layers and declared and not naming.original:
        return Layout("unknown", None, None, ("the config is ModelOpt's, but the header is ComfyUI's",))
    if naming.original and recipe and (usual := recipe.original_layout):
        return Layout(
            usual.name, usual.nibbles, usual.scales, (usual.evidence,), usual.scales, not header.layers
        )
    if header.layers:
        evidence = "the header has _quantization_metadata.layers alone"
        return Layout("ComfyUI", "high", "swizzled", (evidence,), "swizzled")
    if not naming.original and declared:
        evidence = "the config is ModelOpt's and the header is bare"
        return Layout("ModelOpt", "low", declared.scale_layout or "linear", (evidence,))
    if not naming.original and folder:
        return Layout(
            "ModelOpt", "low", "linear", ("a diffusers folder with ModelOpt's tensor names",), "linear"
        )
    return Layout("unknown", None, None, ("no config, header or tensor says which tool wrote the file",))


@dataclass(frozen=True)
class Matrix:
    """A stored NVFP4 weight. `rows` and `columns` leave out any padding."""

    codes: Stored
    scales: Stored
    rows: int
    columns: int
    split: bool  # over several shards, where ModelOpt's swizzling pass misses it
    order: str | None = None  # of the scales, if the file states it

    @property
    def blocks(self) -> int:
        """In a row. The last may be part padding."""
        return -(-self.columns // tiles.BLOCK)

    def possible_orders(self) -> list[str]:
        blocks = self.blocks
        rows, width = self.scales.shape if len(self.scales.shape) == 2 else (0, 0)
        padded = tiles.round_up(blocks, 16)
        linear = rows == self.codes.shape[0] and width in (blocks, padded)
        swizzled = rows == tiles.round_up(self.rows, tiles.TILE_ROWS)
        swizzled = swizzled and width in (tiles.round_up(blocks, tiles.TILE_BLOCKS), padded)
        return [
            order for order in ["linear"] * linear + ["swizzled"] * swizzled if self.order in (None, order)
        ]


def measure_order(matrix: Matrix) -> str | None:
    """The scale order that the data shows, if it shows one.

    A block with a large scale has one outlier and otherwise small codes. So under the right reading
    a block's scale and the energy of its codes correlate negatively, and under the wrong one hardly.
    """
    rows, blocks = min(matrix.rows, tiles.TILE_ROWS), min(matrix.columns // tiles.BLOCK, SAMPLE_BLOCKS)
    codes = matrix.codes.read(0, rows * matrix.codes.row_bytes).reshape(rows, -1)[:, : blocks * 8]
    energy = _BYTE_ENERGY.take(codes).reshape(rows, blocks, 8) @ np.ones(8, np.float32)
    band = matrix.scales.read(0, tiles.TILE_ROWS * matrix.scales.row_bytes).reshape(tiles.TILE_ROWS, -1)
    used = energy > 0
    if used.sum() < 64:
        return None
    # An E4M3 byte is close to linear in the logarithm of its value.
    linear, swizzled = (
        _correlation(reading[:rows, :blocks][used], np.log(energy[used]))
        for reading in (band, tiles.unswizzle(band))
    )
    margin = max(0.1, 6 / math.sqrt(used.sum()))
    if min(linear, swizzled) > -margin or abs(linear - swizzled) < margin:
        return None
    return "linear" if linear < swizzled else "swizzled"


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(dtype=np.float32), second - second.mean()
    spread = math.sqrt(float((first * first).sum()) * float((second * second).sum()))
    return float((first * second).sum()) / spread if spread > 1e-3 else 0.0


def resolve_nibbles(layout: Layout, override: str | None, file: Path, findings: Findings) -> Layout:
    """For a layout whose scale order is known by now."""
    if layout.only_scales and layout.scales not in (None, layout.only_scales):
        conflict = f"{layout.evidence[0]}, but not all the block scales are {layout.only_scales}"
        layout = Layout("unknown", None, layout.scales, (conflict, *layout.evidence[1:]))
    if override:
        if not layout.guessed and layout.nibbles not in (None, override):
            cause = f"--nibbles {override} contradicts the {layout.name} layout: {layout.evidence[0]}."
            findings.add("warning", file, None, cause, "Drop the flag if the output looks like static.")
        return replace(layout, nibbles=override).because("nibble order from --nibbles")
    if layout.nibbles is None:
        cause = f"The nibble order is ambiguous: {layout.evidence[0]}, and the bytes are valid either way."
        remedy = "Pass --nibbles low (ModelOpt, SGLang, LightX2V) or --nibbles high (ComfyUI, BFL)."
        findings.add("fault", file, None, cause, remedy)
    elif layout.guessed:
        cause = f"The {layout.nibbles} nibble is read first only because {layout.evidence[0]}."
        remedy = f"Pass --nibbles {layout.nibbles} to confirm it, or the other order if the output is static."
        findings.add("warning", file, None, cause, remedy)
    return layout


def resolve_scales(
    layout: Layout, matrices: list[Matrix], override: str | None, findings: Findings
) -> tuple[Layout, dict[Matrix, str]]:
    """Each matrix's scale order: by its shape, else by its data, else like the file's other layers."""
    orders: dict[Matrix, str] = {}
    grounds: Counter[str] = Counter()
    for matrix in matrices:
        possible = matrix.possible_orders()
        order = possible[0] if len(possible) == 1 else measure_order(matrix)
        if override and order not in (None, override):
            ground = "data" if override in possible else "shape"
            cause = f"--scales {override} contradicts its {ground}, which says {order}."
            scales = matrix.scales
            findings.add(
                "warning" if ground == "data" else "fault", scales.file, scales.name, cause, "Drop the flag."
            )
        if override in possible:
            orders[matrix] = override
            grounds["from --scales"] += 1
        elif order:
            orders[matrix] = order
            grounds["by shape" if len(possible) == 1 else "by the data"] += 1
    votes = {order for matrix, order in orders.items() if not matrix.split}
    usual = next(iter(votes)) if len(votes) == 1 else None if votes else layout.scales
    for matrix in matrices:
        if matrix in orders:
            continue
        if usual is None and not _same_either_way(matrix):
            cause = "Neither its shape nor its data shows whether the block scales are swizzled."
            remedy = "Pass --scales linear or --scales swizzled."
            findings.add("fault", matrix.scales.file, matrix.scales.name, cause, remedy)
            continue
        missed = matrix.split and layout.name.endswith("ModelOpt")
        orders[matrix] = "linear" if missed or usual is None else usual
        grounds["like the other layers" if votes else "as is usual for the layout"] += 1
    counts = Counter(orders.values())
    if len(counts) > 1:
        rare = min(counts, key=counts.__getitem__)
        for scales in (matrix.scales for matrix, order in orders.items() if order == rare):
            cause = f"These block scales are {rare}, unlike most in the checkpoint."
            findings.add("note", scales.file, scales.name, cause, "Each layer is read in its own order.")
    layout = replace(layout, scales="mixed" if len(counts) > 1 else next(iter(counts), None))
    summary = ", ".join(f"{count} {ground}" for ground, count in grounds.items())
    return layout.because(f"scale order of {len(matrices)} layers: {summary or 'unknown'}"), orders


def _same_either_way(matrix: Matrix) -> bool:
    stored = matrix.scales.read().reshape(matrix.scales.shape)
    return np.array_equal(stored, tiles.unswizzle(stored))
