"""MiniMax-H3: text, audio and video in one sequence. Each token picks the rows of its timestep and kind."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_minimax_h3 import (
    MiniMaxH3AttnProcessor,
    MiniMaxH3TransformerBlock,
)
from torch import Tensor

from surgery.engine.rope import Rope, in_halves
from surgery.engine.run import Run
from surgery.engine.sparsity import TEXT_FIRST, Arguments
from surgery.families import Block, Family, Parts

# The argument that lists them.
_PICTURES_PLACES = {
    "MiniMaxH3Transformer3DModel": "video_indices",
    "MiniMaxH3ImageTransformer2DModel": "image_indices",
}


def block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: Rope | None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    x, rope = hidden_states, None if rotary_emb is None else in_halves(*rotary_emb)
    choices = run.modulation(temb.to(x.dtype), b.modulation, (6, x.shape[2]))
    rows = choices.picked(adaln_indices[None], choices.values.shape[0])

    q, k, v = run.project(run.norm(x, rows, to=b.attn_in), b.attn_in)
    attn = b.attn.for_call(x.shape[1], attention_mask)
    q = run.queries(attn, rope, norm_q=q)
    h = run.attention(attn, q, run.keys_and_values(attn, rope, norm_k=(k, v)), to=b.attn_out)
    x = run.output(h, b.attn_out, x, rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    return run.output(h, b.ff_hidden, x, rows)


def _with_picture_last(places: str, call: Arguments) -> Arguments:
    """The model has no mask, and gathers its outputs by index, so the order does not change its result."""
    positions = call["position_ids"]
    is_picture = positions.new_zeros(len(positions), dtype=torch.uint8).index_fill(0, call[places], 1)
    order = is_picture.argsort(stable=True)
    new_place = order.argsort()
    by_token = ("position_ids", "token_tags", "timestep_indices")
    lists = [name for name in call if name.endswith("_indices") and name not in by_token]
    moved = {name: call[name][order] for name in by_token}
    return call | moved | {name: new_place[call[name]] for name in lists}


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    counts, (frames, rows, columns) = (128, 16, height * width), config.patch_size
    text, audio, video = torch.arange(sum(counts)).split(counts)
    positions = torch.zeros(sum(counts), 3)
    positions[:, 0] = torch.arange(sum(counts)).clamp(max=counts[0] + counts[1])
    positions[video, 1:] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).float()
    return {
        "hidden_states": normal(1, len(video), config.in_channels * frames * rows * columns),
        "audio_hidden_states": normal(1, len(audio), config.audio_in_channels),
        "encoder_hidden_states": normal(1, len(text), config.text_dim),
        "timestep": torch.tensor([0.5, 0.25]),
        "timestep_indices": torch.tensor([0, 1, 0]).repeat_interleave(torch.tensor(counts)),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(torch.tensor(counts)),
        "position_ids": positions,
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


FAMILY = Family(
    blocks={MiniMaxH3TransformerBlock: Block(block, {"attn": None}, "feed-forward networks")},
    processors=(MiniMaxH3AttnProcessor,),
    sample_inputs=sample_inputs,
    token_orders={
        name: TEXT_FIRST._replace(rearranged=functools.partial(_with_picture_last, places))
        for name, places in _PICTURES_PLACES.items()
    },
    tiny={"num_layers": 1, "num_refiner_layers": 0, "num_attention_heads": 2, "attention_head_dim": 16}
    | {"hidden_size": 48, "ffn_dim": 64, "text_dim": 16, "rope_freq_dim": 2}
    | {"time_embed_hidden_dim": 16, "time_embed_dim": 16},
)
