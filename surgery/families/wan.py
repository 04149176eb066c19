"""Wan 2.1 and 2.2: text-to-video, image-to-video, and the 5B model's timestep for each token."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from surgery import formats
from surgery.engine.attention import Rope
from surgery.engine.decoded import decoded
from surgery.engine.run import Run, broadcast
from surgery.errors import OptionError
from surgery.families import Block, Family, Parts
from surgery.ops.records import Modulation, Operand
from surgery.torch_private import parameters

TEXT_TOKENS = 512  # in image-to-video, whatever precedes them in the context is the image


def block(
    b: Parts, run: Run, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Rope
) -> Tensor:
    x, context = broadcast(hidden_states, encoder_hidden_states, temb)
    rows = b.attn1_in.modulation(temb)

    h = run.norm(x, rows, to=b.attn1_in)
    x = self_attention(b, run, h, rotary_emb, x, rows)

    h = run.norm(x, rows, to=b.attn2_in)
    x = cross_attention(b, run, h, context, x, rows)

    h = run.norm(x, rows, to=b.ffn_in)
    h = run.activate(h, b.ffn_in, to=b.ffn_hidden)
    return run.output(h, b.ffn_hidden, x, rows)


def self_attention(
    b: Parts, run: Run, h: Operand, rope: Rope | None, x: Tensor | None, rows: Modulation | None
) -> Tensor:
    if b.attn1.module is not None:
        return run.join(b.attn1.module(h.values, None, None, rope), b.attn1_out, x, rows)
    q, k, v = run.project(h, b.attn1_in)
    attn = b.attn1.for_call(k.shape[1])
    q = run.queries(attn, rope, norm_q=q)
    k, values = run.keys_and_values(attn, rope, norm_k=(k, v))
    h = run.attention(attn, q, k, values, to=b.attn1_out)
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
    k, values = run.keys_and_values(attn, None, norm_k=(k, v))
    if not images:
        return run.output(run.attention(attn, q, k, values, to=b.attn2_out), b.attn2_out, x, rows)

    from_text = run.attention(attn, q, k, values).values
    k, v = run.project(run.store(context[:, :images], to=b.attn2_image), b.attn2_image)
    k, values = run.keys_and_values(attn, None, norm_added_k=(k, v))
    h = run.store(from_text, plus=run.attention(attn, q, k, values).values, to=b.attn2_out)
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
            return self_attention(b, run, h, rotary_emb, None, None)
        if hasattr(b, "attn2") and context is not None and rotary_emb is None:
            x, context = broadcast(hidden_states, context)
            return cross_attention(b, run, Operand(x), context, None, None)
    return NotImplemented


class ScaleShiftTable(nn.Module):
    modulation_bits: Tensor

    def drop_folded(self) -> tuple[int, ...]:
        return parameters(self).pop("scale_shift_table").shape[1:]

    @property
    def scale_shift_table(self) -> Tensor:
        bits = self.modulation_bits
        return decoded(self._unfolded, (1, *bits.shape), torch.float32, bits.device)

    def _unfolded(self) -> Tensor:
        """The stock table, without the `1 +` that is folded into its two scale rows."""
        table = formats.from_bits(self.modulation_bits).clone()
        table[1::3] -= 1
        return table[None]


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Tensor]:
    if max(height, width) > config.rope_max_seq_len:
        raise OptionError(f"--tokens must be from 1 to {config.rope_max_seq_len**2} for this model.")
    frames, rows, columns = config.patch_size
    inputs = {
        "hidden_states": normal(1, config.in_channels, frames, rows * height, columns * width),
        "encoder_hidden_states": normal(1, TEXT_TOKENS if config.image_dim else 128, config.text_dim),
        "timestep": torch.tensor([500.0]),
    }
    if config.image_dim:  # CLIP's 257 tokens; first-and-last-frame models take two images
        images = (2, config.pos_embed_seq_len // 2) if config.pos_embed_seq_len else (1, 257)
        inputs["encoder_hidden_states_image"] = normal(*images, config.image_dim)
    return inputs


FAMILY = Family(
    blocks={
        WanTransformerBlock: Block(
            block, {"attn1": attention_module, "attn2": attention_module}, "feed-forward networks"
        )
    },
    mixins={WanTransformerBlock: ScaleShiftTable},
    sample_inputs=sample_inputs,
    fp32_components=("AutoencoderKLWan",),  # as its authors advise
)
