"""For each class that can attend sparsely: which modules attend among the picture, and where its text stands.

No rule tells this from a class's structure, and a guess would pool the prompt. So each entry was read from
the class's code, and a class without one is refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Arguments = dict[str, Any]  # of the model's call, by name


class TokenOrder(NamedTuple):
    stacks: tuple[str, ...]  # in the order in which they run
    attentions: tuple[str, ...]  # by their names in a block
    text: str = "absent"  # or "first", or "last"
    # The picture's tokens, for modules that get one joined sequence. Without it, they get the two streams
    # apart, or else the picture alone.
    picture_tokens: Callable[[Arguments], int | None] | None = None
    # For a class that places its tokens by index: the argument that lists the picture's places.
    places: str = ""


def _rows(call: Arguments) -> int:
    return call["hidden_states"].shape[1]


def _patches_of_smallest(call: Arguments) -> int | None:
    """Each sample's caption follows its own picture. With nested lists, captions of any length come first."""
    if isinstance(call["x"][0], list):
        return None
    patch = call.get("patch_size", 2) ** 2 * call.get("f_patch_size", 1)
    return min([x[0].numel() // patch for x in call["x"]])


def with_picture_last(call: Arguments, places: str) -> Arguments:
    """The same call, with the picture's places at the end of the sequence. The host reads no index.

    Such a class has no mask, and gathers its outputs by index, so the order does not change its result.
    """
    positions = call["position_ids"]
    is_picture = positions.new_zeros(len(positions), dtype=torch.uint8).index_fill(0, call[places], 1)
    order = is_picture.argsort(stable=True)
    new_place = order.argsort()
    by_token = ("position_ids", "token_tags", "timestep_indices")
    lists = [name for name in call if name.endswith("_indices") and name not in by_token]
    moved = {name: call[name][order] for name in by_token}
    return call | moved | {name: new_place[call[name]] for name in lists}


_ONE, _TWO = ("transformer_blocks",), ("transformer_blocks", "single_transformer_blocks")
_CLASSES = {
    TokenOrder(("blocks", "vace_blocks"), ("attn1",)): """
        WanTransformer3DModel WanVACETransformer3DModel WanAnimateTransformer3DModel
        AnyFlowTransformer3DModel ChronoEditTransformer3DModel HeliosTransformer3DModel
        SkyReelsV2Transformer3DModel HunyuanDiT2DModel HunyuanDiT2DControlNetModel""",
    TokenOrder((*_ONE, "control_blocks"), ("attn1",)): """
        AllegroTransformer3DModel CosmosTransformer3DModel CosmosControlNetModel DiTTransformer2DModel
        LTXVideoTransformer3DModel LTX2VideoTransformer3DModel PixArtTransformer2DModel""",
    TokenOrder(("visual_transformer_blocks",), ("self_attention", "video_dec_block.self_attention")): """
        Kandinsky5Transformer3DModel Kandinsky6Transformer3DModel Kandinsky6SRTransformer3DModel""",
    TokenOrder(_ONE, ("attn1",), "first"): """
        CogVideoXTransformer3DModel CogView3PlusTransformer2DModel CogView4Transformer2DModel
        ConsisIDTransformer3DModel EasyAnimateTransformer3DModel GlmImageTransformer2DModel""",
    TokenOrder(_TWO, ("attn",), "first", _rows): """
        FluxTransformer2DModel FluxControlNetModel Flux2Transformer2DModel ChromaTransformer2DModel
        BriaTransformer2DModel BriaFiboTransformer2DModel Krea2Transformer2DModel
        LongCatImageTransformer2DModel OvisImageTransformer2DModel
        Flux3Transformer2DModel QwenImageTransformer2DModel QwenImageControlNetModel""",
    TokenOrder(_TWO, ("attn", "attn1", "attn2"), "last"): """
        HunyuanVideoTransformer3DModel HunyuanVideoFramepackTransformer3DModel
        HunyuanVideo15Transformer3DModel HunyuanImageTransformer2DModel MochiTransformer3DModel
        MotifVideoTransformer3DModel PAN2Transformer3DModel SD3Transformer2DModel SD3ControlNetModel""",
    TokenOrder(("double_blocks",), ("attn",), "last"): "JoyImageEditTransformer3DModel",
    TokenOrder(("layers",), ("attention",), "last", _patches_of_smallest): "ZImageTransformer2DModel",
    TokenOrder(_ONE, ("attn",), "first", _rows, "video_indices"): "MiniMaxH3Transformer3DModel",
    TokenOrder(_ONE, ("attn",), "first", _rows, "image_indices"): "MiniMaxH3ImageTransformer2DModel",
}
TOKEN_ORDERS = {name: order for order, names in _CLASSES.items() for name in names.split()}
