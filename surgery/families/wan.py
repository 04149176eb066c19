"""Wan 2.1 and 2.2, and the models that reuse their blocks: VACE, Animate, SkyReels-V2 and ChronoEdit."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers import transformer_chronoedit as chronoedit
from diffusers.models.transformers import transformer_skyreels_v2 as skyreels
from diffusers.models.transformers import transformer_wan as wan
from diffusers.models.transformers import transformer_wan_animate as animate
from diffusers.models.transformers.transformer_wan_vace import WanVACETransformerBlock
from torch import Tensor

from surgery.engine.rope import Rope
from surgery.engine.run import Run, broadcast
from surgery.engine.sparsity import TokenOrder
from surgery.engine.tables import ScaleShiftTable
from surgery.errors import OptionError
from surgery.families import Block, Family, Parts
from surgery.ops.records import Modulation, Operand

TEXT_TOKENS = 512  # in image-to-video, whatever precedes them in the context is the image


def block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    x, context = broadcast(hidden_states, encoder_hidden_states, temb)
    rows = b.attn1_in.modulation(temb)

    h = run.norm(x, rows, to=b.attn1_in)
    x = self_attention(b, run, h, rotary_emb, mask, x, rows)

    h = run.norm(x, rows, to=b.attn2_in)
    x = cross_attention(b, run, h, context, x, rows)

    h = run.norm(x, rows, to=b.ffn_in)
    h = run.activate(h, b.ffn_in, to=b.ffn_hidden)
    return run.output(h, b.ffn_hidden, x, rows)


def control_block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
) -> tuple[Tensor, Tensor]:
    """VACE's. The first one adds the video to the control stream."""
    x = control_hidden_states
    if hasattr(b, "control_in"):
        x, video = broadcast(x, hidden_states)
        x = run.output(run.store(x, to=b.control_in), b.control_in, video)
    x = block(b, run, x, encoder_hidden_states, temb, rotary_emb)
    return run.output(run.store(x, to=b.control_out), b.control_out, None), x


def masked_block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
    attention_mask: Tensor | None,
) -> Tensor:
    """SkyReels'. With a timestep for each token, its rows come before the tokens."""
    temb = temb.transpose(1, 2) if temb.ndim == 4 else temb
    return block(b, run, hidden_states, encoder_hidden_states, temb, rotary_emb, mask=attention_mask)


def self_attention(
    b: Parts,
    run: Run,
    h: Operand,
    rope: Rope | None,
    mask: Tensor | None,
    x: Tensor | None,
    rows: Modulation | None,
) -> Tensor:
    if b.attn1.module is not None:
        return run.join(b.attn1.module(h.values, None, mask, rope), b.attn1_out, x, rows)
    q, k, v = run.project(h, b.attn1_in)
    attn = b.attn1.for_call(k.shape[1], mask)
    q = run.queries(attn, rope, norm_q=q)
    keys = run.keys_and_values(attn, rope, norm_k=(k, v))
    h = run.attention(attn, q, keys, to=b.attn1_out)
    return run.output(h, b.attn1_out, x, rows)


def cross_attention(
    b: Parts, run: Run, h: Operand, context: Tensor, x: Tensor | None, rows: Modulation | None
) -> Tensor:
    if b.attn2.module is not None:
        return run.join(b.attn2.module(h.values, context, None, None), b.attn2_out, x, rows)
    images = context.shape[1] - TEXT_TOKENS if hasattr(b, "attn2_image") else 0
    (q,) = run.project(h, b.attn2_in)
    k, v = run.project(run.store(context[:, images:] if images else context, to=b.attn2_text), b.attn2_text)
    attn = b.attn2.for_call(min(k.shape[1], images) if images > 0 else k.shape[1], cross=True)
    q = run.queries(attn, None, norm_q=q)
    keys = run.keys_and_values(attn, None, norm_k=(k, v))
    if not images:
        return run.output(run.attention(attn, q, keys, to=b.attn2_out), b.attn2_out, x, rows)

    from_text = run.attention(attn, q, keys).values
    k, v = run.project(run.store(context[:, :images], to=b.attn2_image), b.attn2_image)
    keys = run.keys_and_values(attn, None, norm_added_k=(k, v))
    h = run.store(from_text, plus=run.attention(attn, q, keys).values, to=b.attn2_out)
    return run.output(h, b.attn2_out, x, rows)


def attention_module(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Rope | None = None,
    **others: Any,
) -> Any:
    h, context = Operand(hidden_states), encoder_hidden_states
    if attention_mask is None and not others:
        if hasattr(b, "attn1") and context is None:
            return self_attention(b, run, h, rotary_emb, None, None, None)
        if hasattr(b, "attn2") and context is not None and rotary_emb is None:
            x, context = broadcast(hidden_states, context)
            return cross_attention(b, run, Operand(x), context, None, None)
    return NotImplemented


class Table(ScaleShiftTable):
    scale_rows, leading = (1, 4), (1,)


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    if max(height, width) > config.rope_max_seq_len:
        raise OptionError(f"--tokens must be from 1 to {config.rope_max_seq_len**2} for this model.")
    frames, rows, columns = config.patch_size
    frames *= config.get("num_frame_per_block", 1)
    inputs: dict[str, Any] = {
        "hidden_states": normal(1, config.in_channels, frames, rows * height, columns * width),
        "encoder_hidden_states": normal(1, TEXT_TOKENS if config.image_dim else 128, config.text_dim),
        "timestep": torch.tensor([500.0]),
    }
    if config.image_dim:  # CLIP's 257 tokens; first-and-last-frame models take two images
        images = (2, config.pos_embed_seq_len // 2) if config.pos_embed_seq_len else (1, 257)
        inputs["encoder_hidden_states_image"] = normal(*images, config.image_dim)
    if "vace_in_channels" in config:
        inputs["control_hidden_states"] = normal(
            1, config.vace_in_channels, *inputs["hidden_states"].shape[2:]
        )
    if "motion_encoder_size" in config:  # a reference frame, and then one frame with a pose and a face
        size, side = (rows * height, columns * width), config.motion_encoder_size
        inputs["hidden_states"] = normal(1, config.in_channels or 2 * config.latent_channels + 4, 2, *size)
        inputs["pose_hidden_states"] = normal(1, (inputs["hidden_states"].shape[1] - 4) // 2, 1, *size)
        inputs["face_pixel_values"] = normal(1, 3, 1, side, side)
    return inputs | ({"fps": [0]} if config.get("inject_sample_info") else {})


_ATTENTIONS = {"attn1": attention_module, "attn2": attention_module}
_BLOCKS = {
    **{
        copy.WanTransformerBlock: Block(block, _ATTENTIONS, "feed-forward networks")
        for copy in (wan, animate, chronoedit)
    },
    WanVACETransformerBlock: Block(control_block, _ATTENTIONS, "control blocks"),
    skyreels.SkyReelsV2TransformerBlock: Block(masked_block, _ATTENTIONS, "feed-forward networks"),
}
FAMILY = Family(
    blocks=_BLOCKS,
    processors=(
        *(copy.WanAttnProcessor for copy in (wan, animate, chronoedit)),
        skyreels.SkyReelsV2AttnProcessor,
    ),
    sample_inputs=sample_inputs,
    token_orders={
        f"{name}Transformer3DModel": TokenOrder(("blocks", "vace_blocks"), ("attn1",))
        for name in ("Wan", "WanVACE", "WanAnimate", "SkyReelsV2", "ChronoEdit")
    },
    tiny={"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "text_dim": 16}
    | {"rope_max_seq_len": 16, "image_dim": 16, "added_kv_proj_dim": 32, "pos_embed_seq_len": None}
    | {"vace_layers": [0], "num_frame_per_block": 1, "inject_face_latents_blocks": 1, "patch_size": (1, 2, 2)}
    | {
        "motion_encoder_size": 4,
        "motion_encoder_channel_sizes": {"4": 8},
        "motion_style_dim": 8,
        "motion_dim": 4,
    }
    | {"motion_encoder_dim": 8, "face_encoder_hidden_dim": 8},
    mixins=dict.fromkeys(_BLOCKS, Table),
    fp32_components=("AutoencoderKLWan",),  # as its authors advise
    caches_tensors=False,
)
