"""Qwen-Image, with its Edit and Layered models. `x` is the image stream and `c` the text stream."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage import (
    QwenDoubleStreamAttnProcessor2_0,
    QwenImageTransformerBlock,
)
from torch import Tensor

from surgery.engine.joint import joint_attention
from surgery.engine.rope import TwoStreams, of_complex
from surgery.engine.run import Run, broadcast, clipped
from surgery.engine.sparsity import TEXT_FIRST
from surgery.families import Block, Family, Parts


def block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> Any:
    if joint_attention_kwargs:
        return NotImplemented
    # With an index, the second half of `temb` is time zero, for the tokens of the images that are edited.
    now = temb if modulate_index is None else temb.chunk(2)[0]
    x, c = broadcast(hidden_states, encoder_hidden_states, now)
    rows = run.modulation(temb, b.modulation, (6, x.shape[2]))
    rows = rows if modulate_index is None else rows.picked(modulate_index, 2)
    c_rows = run.modulation(now, b.context_modulation, (6, c.shape[2]))
    turns = image_rotary_emb
    rope = None if turns is None else TwoStreams(of_complex(turns[1]), of_complex(turns[0]))

    h, c_h = run.norm(x, rows, to=b.attn_in), run.norm(c, c_rows, to=b.context_attn_in)
    h, c_h = joint_attention(b, run, h, c_h, rope, kept=encoder_hidden_states_mask)
    x = run.output(h, b.attn_out, x, rows)
    c = run.output(c_h, b.context_attn_out, c, c_rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    x = run.output(h, b.ff_hidden, x, rows)

    h = run.norm(c, c_rows, to=b.context_ff_in)
    h = run.activate(h, b.context_ff_in, to=b.context_ff_hidden)
    return clipped(run.output(h, b.context_ff_hidden, c, c_rows)), clipped(x)


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    images = [(1, height, width), (1, 2, 2)][: 1 + config.zero_cond_t]
    inputs = {
        "hidden_states": normal(1, sum(rows * columns for _, rows, columns in images), config.in_channels),
        "encoder_hidden_states": normal(1, 128, config.joint_attention_dim),
        "encoder_hidden_states_mask": torch.arange(128)[None] < 100,
        "timestep": torch.tensor([0.5]),
        "img_shapes": [images],
    }
    return inputs | ({"additional_t_cond": torch.tensor([0])} if config.use_additional_t_cond else {})


FAMILY = Family(
    blocks={QwenImageTransformerBlock: Block(block, {"attn": None}, "dual-stream blocks")},
    processors=(QwenDoubleStreamAttnProcessor2_0,),
    sample_inputs=sample_inputs,
    token_orders=dict.fromkeys(("QwenImageTransformer2DModel", "QwenImageControlNetModel"), TEXT_FIRST),
    tiny={"num_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 16}
    | {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)},
)
