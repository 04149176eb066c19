"""The classes that can attend sparsely. A family lists its own, and those that are built like them.

No rule tells a class's order of tokens from its structure, and a guess would pool the prompt. So each entry
was read from the class's code, and a class without one is refused.
"""

import functools

from surgery import families
from surgery.engine.sparsity import TEXT_FIRST, TokenOrder

_ONE, _TWO = ("transformer_blocks",), ("transformer_blocks", "single_transformer_blocks")
_CLASSES = {
    TokenOrder(("blocks",), ("attn1",)): """
        AnyFlowTransformer3DModel HeliosTransformer3DModel HunyuanDiT2DModel HunyuanDiT2DControlNetModel""",
    TokenOrder((*_ONE, "control_blocks"), ("attn1",)): """
        AllegroTransformer3DModel CosmosTransformer3DModel CosmosControlNetModel DiTTransformer2DModel
        LTXVideoTransformer3DModel LTX2VideoTransformer3DModel PixArtTransformer2DModel""",
    TokenOrder(("visual_transformer_blocks",), ("self_attention", "video_dec_block.self_attention")): """
        Kandinsky5Transformer3DModel Kandinsky6Transformer3DModel Kandinsky6SRTransformer3DModel""",
    TokenOrder(_ONE, ("attn1",), "first"): """
        CogVideoXTransformer3DModel CogView3PlusTransformer2DModel CogView4Transformer2DModel
        ConsisIDTransformer3DModel EasyAnimateTransformer3DModel GlmImageTransformer2DModel""",
    TEXT_FIRST: """
        BriaTransformer2DModel BriaFiboTransformer2DModel ChromaTransformer2DModel
        LongCatImageTransformer2DModel OvisImageTransformer2DModel""",
    TokenOrder(_TWO, ("attn", "attn1", "attn2"), "last"): """
        HunyuanVideoTransformer3DModel HunyuanVideoFramepackTransformer3DModel
        HunyuanVideo15Transformer3DModel HunyuanImageTransformer2DModel MochiTransformer3DModel
        MotifVideoTransformer3DModel PAN2Transformer3DModel SD3Transformer2DModel SD3ControlNetModel""",
    TokenOrder(("double_blocks",), ("attn",), "last"): "JoyImageEditTransformer3DModel",
}


@functools.cache
def token_orders() -> dict[str, TokenOrder]:
    """By the name of the class."""
    orders = {name: order for order, names in _CLASSES.items() for name in names.split()}
    for name in families.NAMES:
        orders |= families.family(name).token_orders
    return orders
