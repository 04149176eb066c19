"""The tensors that a plan calls for: the one list that both writing and validating follow."""

import math
from typing import NamedTuple

from surgery.checkpoint.descriptors import Layer, Plan
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.names import block_of


class Slot(NamedTuple):
    dtype: str | None  # None: any floating type
    shape: tuple[int, ...]


def layer_contents(layer: Layer) -> dict[str, Slot]:
    rows, width, segments = layer.out_features, tiles.padded_width(layer.in_features), len(layer.segments)
    nvfp4 = layer.format == "nvfp4"
    slots = {
        "codes": (True, Slot("U8", (rows, width // 2 if nvfp4 else width))),
        "block_scales": (nvfp4, Slot("U8", (tiles.round_up(rows, tiles.TILE_ROWS), width // tiles.BLOCK))),
        "weight_scale_bits": (True, Slot("I32", (segments,))),
        "input_scale_bits": (layer.calibrated, Slot("I32", (1,))),
        "alpha_bits": (layer.calibrated, Slot("I32", (segments,))),
        "bias": (layer.bias, Slot(None, (rows,))),
        "smoothing_bits": (layer.smoothing, Slot("I32", (layer.in_features,))),
        "low_rank_down": (layer.rank > 0, Slot(None, (layer.rank, layer.in_features))),
        "low_rank_up": (layer.rank > 0, Slot(None, (rows, layer.rank))),
    }
    return {f"{layer.name}.{leaf}": slot for leaf, (present, slot) in slots.items() if present}


def contents(plan: Plan, model: Architecture) -> dict[str, Slot]:
    """Every tensor of the re-packed transformer, block by block."""
    shapes = model.shapes()
    packed = [segment.name for layer in plan.layers for segment in layer.segments]
    replaced = model.folded | {f"{name}.{leaf}" for name in packed for leaf in ("weight", "bias")}
    slots = {name: Slot(None, shape) for name, shape in shapes.items() if name not in replaced}
    for name, table in model.tables.items():
        slots[name] = Slot("I32", (table.rows, math.prod(shapes[table.source]) // table.rows))
    for layer in plan.layers:
        slots |= layer_contents(layer)
    slots |= {site.scale: Slot("I32", (1,)) for site in plan.sites if site.scale}
    slots |= {f"{attention.name}.qkv_scale_bits": Slot("I32", (3,)) for attention in plan.attention}
    order = {block: position for position, block in enumerate(model.blocks)}
    return dict(sorted(slots.items(), key=lambda item: (order.get(block_of(item[0], order), -1), item[0])))
