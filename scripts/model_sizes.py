"""Prints the table of docs/models.md: each model's level, and the size of its weights in each format."""

import math
from typing import Any

from surgery.checkpoint.choice import FORMATS, Request
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.plan import plan_choice

WAN_14B = {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40}
PICTURE = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
KLEIN = {"num_layers": 8, "num_single_layers": 24, "num_attention_heads": 32, "joint_attention_dim": 12288}
# Each model's class, and where its config differs from that class's defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "FLUX.1 dev": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "FLUX.2 dev": ("Flux2Transformer2DModel", {}),
    "FLUX.2 klein 9B": ("Flux2Transformer2DModel", KLEIN | {"guidance_embeds": False}),
    "Z-Image": ("ZImageTransformer2DModel", {}),
    "Qwen-Image, Edit and Layered": ("QwenImageTransformer2DModel", {}),
    "Qwen-Image 2.1": ("QwenImage21Transformer2DModel", {}),
    "Krea 2": ("Krea2Transformer2DModel", {}),
    "MiniMax-H3": ("MiniMaxH3Transformer3DModel", {}),
    "Wan 14B, one expert": ("WanTransformer3DModel", {}),
    "Wan VACE 14B": ("WanVACETransformer3DModel", {}),
    "Wan Animate 14B": ("WanAnimateTransformer3DModel", PICTURE),
    "SkyReels-V2 14B": ("SkyReelsV2Transformer3DModel", WAN_14B),
    "ChronoEdit 14B": ("ChronoEditTransformer3DModel", PICTURE),
}
BYTES = {None: 2, "U8": 1, "I32": 4}  # None stands for a floating tensor


def row(name: str) -> str:
    model_class, config = MODELS[name]
    model = describe_model(model_class, config, name)
    sizes = [2 * sum(map(math.prod, model.shapes().values()))]
    for format in FORMATS:
        specs = contents(plan_choice(model, Request(format).choose(model, "")), model).values()
        sizes.append(sum(BYTES[spec.dtype] * math.prod(spec.shape) for spec in specs))
    cells = [
        name,
        f"`{model_class}`",
        "Fused" if model.family else "Generic",
        *(f"{n / 1e9:.1f}" for n in sizes),
    ]
    return f"| {' | '.join(cells)} |"


def table() -> str:
    return "\n".join(
        ["| Model | Class | Level | BF16 | FP8 | NVFP4 |", "|---|---|---|--:|--:|--:|", *map(row, MODELS)]
    )


if __name__ == "__main__":
    print(table())
