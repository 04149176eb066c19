"""FLUX.2, dev and klein. The model computes the modulation once for all blocks of a kind."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as stock
from torch import Tensor

from surgery.engine.joint import joint_attention
from surgery.engine.rope import Rope, RopeTables
from surgery.engine.run import Run, broadcast, clipped
from surgery.engine.sparsity import TEXT_FIRST
from surgery.families import Block, Family, Parts


def double_block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Any:
    rope, extra = image_rotary_emb, joint_attention_kwargs or {}
    if extra.keys() - {"attention_mask"}:
        return NotImplemented
    x, c = broadcast(hidden_states, encoder_hidden_states, temb_mod_img, temb_mod_txt)
    rows = b.attn_in.modulation(torch.unflatten(temb_mod_img, -1, (6, -1)))
    c_rows = b.context_attn_in.modulation(torch.unflatten(temb_mod_txt, -1, (6, -1)))

    h, c_h = run.norm(x, rows, to=b.attn_in), run.norm(c, c_rows, to=b.context_attn_in)
    h, c_h = joint_attention(b, run, h, c_h, rope, extra.get("attention_mask"))
    x = run.output(h, b.attn_out, x, rows)
    c = run.output(c_h, b.context_attn_out, c, c_rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    x = run.output(h, b.ff_hidden, x, rows)

    h = run.norm(c, c_rows, to=b.context_ff_in)
    h = run.activate(h, b.context_ff_in, to=b.context_ff_hidden)
    return clipped(run.output(h, b.context_ff_hidden, c, c_rows)), x


def single_block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Rope | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Any:
    x, rope, extra = hidden_states, image_rotary_emb, joint_attention_kwargs or {}
    if extra.keys() - {"attention_mask"}:
        return NotImplemented
    if encoder_hidden_states is not None:
        x, text_seq_len = torch.cat([encoder_hidden_states, x], 1), encoder_hidden_states.shape[1]
    x, _ = broadcast(x, x, temb_mod)
    rows, width = b.attn_in.modulation(torch.unflatten(temb_mod, -1, (3, -1))), x.shape[2]

    h = run.norm(x, rows, to=b.attn_in)
    left, right = b.attn_out.side_by_side(x, width, b.attn_out.width - width)
    (y,) = run.project(h, b.attn_in)
    if b.attn_in.linear is None:  # the MLP's rows are still in the one linear
        run.swiglu(y[..., 3 * width :], to=right)
    else:
        run.activate(h, b.attn_in, to=right)
    q, k, v = y[..., : 3 * width].chunk(3, 2)
    attn = b.attn.for_call(x.shape[1], extra.get("attention_mask"))
    q = run.queries(attn, rope, norm_q=q)
    both = run.attention(attn, q, run.keys_and_values(attn, rope, norm_k=(k, v)), to=left)

    x = clipped(run.output(both, b.attn_out, x, rows))
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    def ids(*sizes: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, sizes))[None].float()

    return {
        "hidden_states": normal(1, height * width, config.in_channels),
        "encoder_hidden_states": normal(1, 128, config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
        "img_ids": ids(1, height, width, *[1] * (len(config.axes_dims_rope) - 3)),
        "txt_ids": ids(*[1] * (len(config.axes_dims_rope) - 1), 128),
    }


FAMILY = Family(
    blocks={
        stock.Flux2TransformerBlock: Block(double_block, {"attn": None}, "dual-stream blocks", "dual"),
        stock.Flux2SingleTransformerBlock: Block(
            single_block, {"attn": None}, "single-stream blocks", "single"
        ),
    },
    processors=(stock.Flux2AttnProcessor, stock.Flux2ParallelSelfAttnProcessor),
    sample_inputs=sample_inputs,
    token_orders=dict.fromkeys(("Flux2Transformer2DModel", "Flux3Transformer2DModel"), TEXT_FIRST),
    tiny={"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 16}
    | {"attention_head_dim": 16, "axes_dims_rope": (4, 4, 4, 4), "mlp_ratio": 2.0},
    mixins={stock.Flux2PosEmbed: RopeTables},
)
