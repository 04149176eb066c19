"""The tensors that a plan calls for: the one list that both writing and validating follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from surgery.checkpoint.descriptors import CONDITIONING, Layer, Plan, Producer
from surgery.checkpoint.format import tiles
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.names import block_of, full_name


class TensorSpec(NamedTuple):
    dtype: str | None  # None: any floating type
    shape: tuple[int, ...]


def layer_contents(layer: Layer) -> dict[str, TensorSpec]:
    rows, width = layer.out_features, tiles.padded_width(layer.in_features)
    nvfp4, scales = layer.format == "nvfp4", rows if layer.row_scales else len(layer.segments)
    leaves = {
        "codes": (True, "U8", (rows, width // 2 if nvfp4 else width)),
        "block_scales": (nvfp4, "U8", (tiles.round_up(rows, tiles.TILE_ROWS), width // tiles.BLOCK)),
        "weight_scale_bits": (True, "I32", (scales,)),
        "input_scale_bits": (layer.calibrated, "I32", (1,)),
        "alpha_bits": (layer.calibrated, "I32", (scales,)),
        "bias": (layer.bias, None, (rows,)),
        "smoothing_bits": (layer.smoothing, "I32", (layer.in_features,)),
        "low_rank_down": (layer.rank > 0, None, (layer.rank, layer.in_features)),
        "low_rank_up": (layer.rank > 0, None, (rows, layer.rank)),
    }
    return {
        f"{layer.name}.{leaf}": TensorSpec(dtype, shape)
        for leaf, (present, dtype, shape) in leaves.items()
        if present
    }


def site_scale(block: str, role: str, producer: Producer, fused: Sequence[Layer]) -> str | None:
    """The name of the producer's copy of its fused consumers' input scale, if it needs one."""
    needed = fused and fused[0].calibrated and producer.kind not in CONDITIONING
    return full_name(block, f"{role}_scale_bits") if needed else None


def contents(plan: Plan, model: Architecture) -> dict[str, TensorSpec]:
    """Every tensor of the re-packed transformer, block by block."""
    shapes = model.shapes()
    packed = [segment.name for layer in plan.layers for segment in layer.segments]
    replaced = model.folded | {f"{name}.{leaf}" for name in packed for leaf in ("weight", "bias")}
    specs = {
        name: TensorSpec(model.dtypes.get(name), shape)
        for name, shape in shapes.items()
        if name not in replaced
    }
    for name, table in model.tables.items():
        specs[name] = TensorSpec("I32", (table.rows, math.prod(shapes[table.source]) // table.rows))
    for layer in plan.layers:
        specs |= layer_contents(layer)
    specs |= {site.scale: TensorSpec("I32", (1,)) for site in plan.sites if site.scale}
    specs |= {f"{attention.name}.qkv_scale_bits": TensorSpec("I32", (3,)) for attention in plan.attention}
    order = {block: position for position, block in enumerate(plan.blocks)}
    return dict(sorted(specs.items(), key=lambda item: (order.get(block_of(item[0], order), -1), item[0])))
