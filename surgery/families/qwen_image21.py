"""Qwen-Image 2.1: one stream, whose prefix of text and given pictures is causal, and may be cached."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21AttnProcessor,
    QwenImage21TransformerBlock,
)
from torch import Tensor

from surgery.engine.attention import BoundAttention
from surgery.engine.rope import of_complex
from surgery.engine.run import Run, clipped
from surgery.families import Block, Family, Parts
from surgery.ops.records import Modulation

Segments = list[tuple[int, int, bool]]  # the start and end of each part of the prefix, and whether it is text


def block(
    b: Parts,
    run: Run,
    hidden_states: Tensor,
    modulation: Tensor,
    rotary_emb: Tensor | None = None,
    attention_mask: Any = None,
    target_token_mask: Tensor | None = None,
    layer_cache: Any = None,
    kv_cache_mode: str | None = None,
    cache_write_slice: slice | None = None,
    segments: Segments | None = None,
    key_valid: Tensor | None = None,
) -> Tensor:
    x, rows = hidden_states, _rows(modulation, target_token_mask)
    rope = None if rotary_emb is None else of_complex(rotary_emb)

    q, k, v = run.project(run.norm(x, rows, to=b.attn_in), b.attn_in)
    unrounded = b.attn._replace(kind="bf16")  # as the cache holds its keys
    q, k = run.queries(unrounded, rope, norm_q=q), run.keys_and_values(unrounded, rope, norm_k=(k, v)).k
    if layer_cache is not None:
        k, v = _through_cache(layer_cache, kv_cache_mode, cache_write_slice, k, v, b.attn.head_dim)
    if segments is None:
        h = run.attention_of(b.attn.for_call(k.shape[1], attention_mask), q, k, v, to=b.attn_out)
    else:
        h = run.store(_in_segments(b.attn, run, q, k, v, segments, key_valid), to=b.attn_out)
    x = run.output(h, b.attn_out, x, rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    return clipped(run.output(h, b.ff_hidden, x, rows))


def _rows(modulation: Tensor, is_target: Tensor | None) -> Modulation:
    """With a mask, the last of `modulation` is for time zero, and serves every sample's prefix."""
    values = torch.unflatten(modulation, 1, (4, -1))
    if is_target is None:
        return Modulation(values)
    now, zero = values[:-1], values[-1:]
    return Modulation(torch.stack([zero.expand_as(now), now], 1), picks=is_target.int()[None])


def _through_cache(
    cache: Any, mode: str | None, prefix: slice | None, k: Tensor, v: Tensor, head_dim: int
) -> tuple[Tensor, Tensor]:
    """A first step leaves its prefix there. A later one gets it back, before its own tokens."""
    if mode == "cached":
        old_k, old_v = cache.get()
        return torch.cat([old_k.flatten(2), k], 1), torch.cat([old_v.flatten(2), v], 1)
    if mode == "extract" and prefix is not None:
        cache.store(*[torch.unflatten(x[:, prefix], 2, (-1, head_dim)).clone() for x in (k, v)])
    return k, v


def _in_segments(
    attn: BoundAttention, run: Run, q: Tensor, k: Tensor, v: Tensor, prefix: Segments, kept: Tensor | None
) -> Tensor:
    """A picture sees itself and all before it. A token of text sees only what precedes it, and itself."""
    results, attn = [], attn.on_default_backend()  # as in stock code, since others may take no mask
    for start, end, is_text in [*prefix, (prefix[-1][1] if prefix else 0, q.shape[1], False)]:
        mask = None if kept is None else kept[:, None, None, :end]
        if is_text:
            causal = torch.ones(1, 1, end - start, end, dtype=torch.bool, device=q.device).tril(start)
            mask = causal if mask is None else causal & mask
        seen = k[:, :end], v[:, :end]
        results.append(run.attention_of(attn.for_call(end, mask), q[:, start:end], *seen).values)
    return torch.cat(results, 1)


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    height, width, text = height + height % 2, width + width % 2, 128  # a slot stands for 2 x 2 tokens
    return {
        "hidden_states": normal(1, height * width, config.in_channels),
        "encoder_hidden_states": normal(1, text, config.context_in_dim),
        "encoder_hidden_states_mask": torch.arange(text)[None] < 100,
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, height, width)]],
        "img_mask": torch.arange(text + height * width // 4)[None] >= text,
    }


def prepare_rehearsal(model: Any) -> None:
    """The stock `forward` reads its masks' values, which meta tensors lack. This one calls the blocks."""

    def forward(hidden_states: Tensor, encoder_hidden_states: Tensor, **others: Any) -> None:
        x, text = model.img_in(hidden_states), encoder_hidden_states.shape[1]
        is_target, kept = (
            x.new_empty(x.shape[1], dtype=torch.bool),
            x.new_empty(x.shape[:2], dtype=torch.bool),
        )
        turns = x.new_empty(x.shape[1], model.config.attention_head_dim // 2, dtype=torch.complex64)
        call = x, x.new_empty(2, 4 * x.shape[2]), turns, None, is_target
        for block in model.transformer_blocks:
            block(*call)
            block(*call, segments=[(0, text, True)], key_valid=kept)

    model.forward = forward


FAMILY = Family(
    blocks={QwenImage21TransformerBlock: Block(block, {"attn": None}, "feed-forward networks")},
    processors=(QwenImage21AttnProcessor,),
    sample_inputs=sample_inputs,
    token_orders={},
    tiny={"num_layers": 1, "num_attention_heads": 2, "context_in_dim": 16}
    | {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)},
    prepare_rehearsal=prepare_rehearsal,
)
