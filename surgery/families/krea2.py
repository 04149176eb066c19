"""Krea 2: one stream of text and image, several query heads to a K and V head, and a gate after attention."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_krea2 import (
    Krea2AttnProcessor,
    Krea2RMSNorm,
    Krea2RotaryPosEmbed,
    Krea2TransformerBlock,
)
from torch import Tensor, nn

from surgery.engine.rope import Rope, RopeTables
from surgery.engine.run import Run, broadcast
from surgery.engine.sparsity import TEXT_FIRST
from surgery.engine.tables import ScaleShiftTable
from surgery.families import Block, Family, Parts


def block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope | None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    (x, _), rope = broadcast(hidden_states, hidden_states, temb), image_rotary_emb
    rows = b.attn_in.modulation(torch.unflatten(temb, -1, (6, -1)))

    q, k, v, gate = run.project(run.norm(x, rows, to=b.attn_in), b.attn_in)
    attn = b.attn.for_call(x.shape[1], attention_mask)
    q = run.queries(attn, rope, norm_q=q)
    y = run.attention(attn, q, run.keys_and_values(attn, rope, norm_k=(k, v))).values
    x = run.output(run.gate(y, gate, to=b.attn_out), b.attn_out, x, rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    return run.output(h, b.ff_hidden, x, rows)


class Table(ScaleShiftTable):
    scale_rows = (0, 3)
    ff: Any

    def table_dtype(self) -> torch.dtype:
        return self.ff.down.weight.dtype


class CountsFromOne(nn.Module):
    weight_offset = 1


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    grid, text = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width)), 128
    return {
        "hidden_states": normal(1, len(grid), config.in_channels),
        "encoder_hidden_states": normal(1, text, config.num_text_layers, config.text_hidden_dim),
        "encoder_attention_mask": torch.arange(text)[None] < 100,
        "timestep": torch.tensor([0.5]),
        "position_ids": torch.cat([torch.zeros(text, 3, dtype=torch.long), grid]),
    }


FAMILY = Family(
    blocks={Krea2TransformerBlock: Block(block, {"attn": None}, "feed-forward networks")},
    processors=(Krea2AttnProcessor,),
    sample_inputs=sample_inputs,
    token_orders={"Krea2Transformer2DModel": TEXT_FIRST},
    tiny={"num_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
    | {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "num_text_layers": 1, "text_hidden_dim": 16}
    | {"text_num_attention_heads": 1, "text_num_key_value_heads": 1, "text_intermediate_size": 16}
    | {"num_layerwise_text_blocks": 0, "num_refiner_text_blocks": 0},
    mixins={Krea2TransformerBlock: Table, Krea2RMSNorm: CountsFromOne, Krea2RotaryPosEmbed: RopeTables},
)
