"""FLUX.1: double-stream and single-stream blocks. `x` is the image stream and `c` the text stream."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers.transformer_flux import (
    FluxAttnProcessor,
    FluxPosEmbed,
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from torch import Tensor, nn

from surgery import formats
from surgery.engine.joint import joint_attention
from surgery.engine.rope import Rope, RopeTables
from surgery.engine.run import Run, broadcast, clipped
from surgery.engine.sparsity import TEXT_FIRST
from surgery.errors import OptionError
from surgery.families import Block, Family, Parts
from surgery.ops.records import Operand


def double_block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, c = broadcast(hidden_states, encoder_hidden_states, temb)
    rope, extra = image_rotary_emb, joint_attention_kwargs or {}
    rows = run.modulation(temb, b.modulation)
    h = run.norm(x, rows, to=b.attn_in)
    c_rows = run.modulation(temb, b.context_modulation)
    c_h = run.norm(c, c_rows, to=b.context_attn_in)

    if b.attn.module is None:
        h, c_h = joint_attention(b, run, h, c_h, rope, _mask_in(extra))
        x = run.output(h, b.attn_out, x, rows)
        c = run.output(c_h, b.context_attn_out, c, c_rows)
        from_adapter = []
    else:
        y, c_y, *from_adapter = b.attn.module(
            hidden_states=h.values, encoder_hidden_states=c_h.values, image_rotary_emb=rope, **extra
        )
        x = run.join(y, b.attn_out, x, rows)
        c = run.join(c_y, b.context_attn_out, c, c_rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    x = run.output(h, b.ff_hidden, x, rows)

    h = run.norm(c, c_rows, to=b.context_ff_in)
    h = run.activate(h, b.context_ff_in, to=b.context_ff_hidden)
    c = run.output(h, b.context_ff_hidden, c, c_rows)
    return clipped(c), x + from_adapter[0] if from_adapter else x


def single_block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x = joined(*broadcast(encoder_hidden_states, hidden_states, temb))
    rope, extra = image_rotary_emb, joint_attention_kwargs or {}
    rows = run.modulation(temb, b.modulation)
    h = run.norm(x, rows, to=b.attn_in)

    left, right = b.proj_out_in.side_by_side(x, x.shape[2], 4 * x.shape[2])
    run.activate(h, b.attn_in, to=right)
    if b.attn.module is None:
        both = single_attention(b, run, h, rope, extra, to=left, picture=hidden_states.shape[1])
    else:
        both = run.store(b.attn.module(hidden_states=h.values, image_rotary_emb=rope, **extra), to=left)

    x = clipped(run.output(both, b.proj_out_in, x, rows))
    text = encoder_hidden_states.shape[1]
    return x[:, :text], x[:, text:]


def single_attention(
    b: Parts,
    run: Run,
    h: Operand,
    rope: Rope | None,
    extra: dict[str, Any],
    to: Any,
    picture: int | None = None,
) -> Operand:
    q, k, v = run.project(h, b.attn_in)
    attn = b.attn.for_call(k.shape[1], _mask_in(extra), picture=picture)
    q = run.queries(attn, rope, norm_q=q)
    keys = run.keys_and_values(attn, rope, norm_k=(k, v))
    return run.attention(attn, q, keys, to=to)


def attention_module(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Rope | None = None,
    **others: Any,
) -> Any:
    h, extra = Operand(hidden_states), {"attention_mask": attention_mask, **others}
    if hasattr(b, "context_attn_in") == (encoder_hidden_states is None):
        return NotImplemented
    if encoder_hidden_states is None:
        return single_attention(b, run, h, image_rotary_emb, extra, to=None).values
    h, c_h = joint_attention(b, run, h, Operand(encoder_hidden_states), image_rotary_emb, _mask_in(extra))
    return run.output(h, b.attn_out, None), run.output(c_h, b.context_attn_out, None)


def _mask_in(extra: dict[str, Any]) -> Tensor | None:
    if unused := [
        name for name in extra if name not in ("attention_mask", "ip_adapter_masks", "ip_hidden_states")
    ]:
        warnings.warn(f"FLUX's default attention ignores the joint_attention_kwargs {unused}.", stacklevel=2)
    return extra.get("attention_mask")


def joined(text: Tensor, image: Tensor) -> Tensor:
    """`[text, image]` along tokens. The previous block's two outputs are that tensor already."""
    if not torch.compiler.is_compiling() and type(text) is Tensor and type(image) is Tensor:
        batch, tokens, width = text.shape
        strides, gap = text.stride(), tokens * width
        # Equal distances in the storage and in memory: the two are views of one allocation.
        if (
            image.stride() == strides
            and strides[1:] == (width, 1)
            and image.storage_offset() - text.storage_offset() == gap
            and image.data_ptr() - text.data_ptr() == gap * text.element_size()
        ):
            return text.as_strided((batch, tokens + image.shape[1], width), strides)
    return torch.cat([text, image], 1)


class FoldedBias(nn.Module):
    """An AdaLN whose linear's bias is `modulation_bits`, with the `1 +` of the scale rows folded in."""

    linear: Any
    folded: nn.Module  # the linear that the bias was taken from
    silu: Any
    norm: Any
    modulation_bits: Tensor

    def drop_folded(self) -> tuple[int, ...]:
        self.__dict__["folded"], self.linear.bias = self.linear, None  # not a second child
        return self.linear.out_features // self.linear.in_features, self.linear.in_features

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "linear" and self.folded not in value.modules():
            raise OptionError(
                "This AdaLN linear's bias is folded into `modulation_bits`, and would be added to that of "
                "any linear put in its place. Wrap or hook the one that is there."
            )
        super().__setattr__(name, value)

    def modulated(self, x: Tensor, emb: Tensor | None) -> tuple[Tensor, ...]:
        """The stock result: the modulated norm, the gate, and in a double block the MLP's three rows."""
        table = formats.from_bits(self.modulation_bits)
        shift, scale, *rest = (self.linear(self.silu(emb)).view(-1, *table.shape) + table).unbind(1)
        rest = [row - 1 if index == 2 else row for index, row in enumerate(rest)]
        return tuple(tensor.to(x.dtype) for tensor in (self.norm(x) * scale[:, None] + shift[:, None], *rest))


class DoubleAdaLN(FoldedBias):
    def forward(
        self,
        x: Tensor,
        timestep: Any = None,
        class_labels: Any = None,
        hidden_dtype: Any = None,
        emb: Any = None,
    ) -> tuple[Tensor, ...]:
        return self.modulated(x, emb)


class SingleAdaLN(FoldedBias):
    def forward(self, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.modulated(x, emb)


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Tensor]:
    grid, text = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width)), 128
    inputs = {
        "hidden_states": normal(1, len(grid), config.in_channels),
        "encoder_hidden_states": normal(1, text, config.joint_attention_dim),
        "pooled_projections": normal(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "img_ids": grid.float(),
        "txt_ids": torch.zeros(text, 3),
    }
    return inputs | ({"guidance": torch.tensor([4.0])} if config.guidance_embeds else {})


FAMILY = Family(
    blocks={
        FluxTransformerBlock: Block(double_block, {"attn": attention_module}, "dual-stream blocks", "dual"),
        FluxSingleTransformerBlock: Block(
            single_block, {"attn": attention_module}, "single-stream blocks", "single"
        ),
    },
    mixins={FluxPosEmbed: RopeTables, AdaLayerNormZero: DoubleAdaLN, AdaLayerNormZeroSingle: SingleAdaLN},
    processors=(FluxAttnProcessor,),
    sample_inputs=sample_inputs,
    token_orders=dict.fromkeys(("FluxTransformer2DModel", "FluxControlNetModel"), TEXT_FIRST),
    tiny={"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 16}
    | {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "pooled_projection_dim": 16},
    caches_tensors=False,
)
