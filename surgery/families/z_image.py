"""Z-Image. One kind of block serves its refiners and its main layers, with a norm at each branch's end."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_z_image import (
    ZImageTransformerBlock,
    ZSingleStreamAttnProcessor,
)
from torch import Tensor

from surgery.engine.rope import of_complex
from surgery.engine.run import Run, broadcast
from surgery.engine.sparsity import Arguments, TokenOrder
from surgery.errors import OptionError
from surgery.families import Block, Family, Parts

_TEXT_TOKENS = 32  # of a sample call


def block(
    b: Parts,
    run: Run,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor | None,
    adaln_input: Any = None,
    noise_mask: Any = None,
    adaln_noisy: Any = None,
    adaln_clean: Any = None,
) -> Tensor:
    rows, shape = None, (4, x.shape[2])
    if hasattr(b, "modulation") and noise_mask is None:
        x, _ = broadcast(x, x, adaln_input)
        rows = run.modulation(adaln_input, b.modulation, shape)
    elif hasattr(b, "modulation"):  # the tokens of reference images are clean
        both = torch.cat([adaln_clean, adaln_noisy])
        rows = run.modulation(both, b.modulation, shape).picked(noise_mask, 2)
    rope = None if freqs_cis is None else of_complex(freqs_cis)
    mask = attn_mask if attn_mask is None or attn_mask.ndim != 2 else attn_mask[:, None, None]

    q, k, v = run.project(run.norm(x, rows, to=b.attn_in), b.attn_in)
    attn = b.attention.for_call(x.shape[1], mask)
    q = run.queries(attn, rope, norm_q=q)
    h = run.attention(attn, q, run.keys_and_values(attn, rope, norm_k=(k, v)), to=b.attn_out)
    x = run.output(h, b.attn_out, x, rows)

    h = run.norm(x, rows, to=b.ff_in)
    h = run.activate(h, b.ff_in, to=b.ff_hidden)
    return run.output(h, b.ff_hidden, x, rows)


def _fewest_patches(call: Arguments) -> int | None:
    """Each sample's caption follows its own picture. With nested lists, captions of any length come first."""
    if isinstance(call["x"][0], list):
        return None
    patch = call.get("patch_size", 2) ** 2 * call.get("f_patch_size", 1)
    return min([x[0].numel() // patch for x in call["x"]])


def sample_inputs(config: Any, height: int, width: int, normal: Callable[..., Tensor]) -> dict[str, Any]:
    if max(height, width) > (most := min(config.axes_lens[1:])):
        raise OptionError(f"--tokens must be from 1 to {most**2} for this model.")
    patch, frames = config.all_patch_size[0], config.all_f_patch_size[0]
    return {
        "x": [normal(config.in_channels, frames, patch * height, patch * width)],
        "t": torch.tensor([0.5]),
        "cap_feats": [normal(_TEXT_TOKENS, config.cap_feat_dim)],
        "patch_size": patch,
        "f_patch_size": frames,
    }


def prepare_rehearsal(model: Any) -> None:
    """The stock sinusoids turn autocast off for their own device, and meta tensors have no autocast."""
    model.t_embedder.timestep_embedding = lambda t, width: t.new_empty(len(t), width)


FAMILY = Family(
    blocks={ZImageTransformerBlock: Block(block, {"attention": None}, "feed-forward networks")},
    processors=(ZSingleStreamAttnProcessor,),
    sample_inputs=sample_inputs,
    token_orders={
        "ZImageTransformer2DModel": TokenOrder(("layers",), ("attention",), "last", _fewest_patches)
    },
    tiny={"n_layers": 1, "n_refiner_layers": 1, "dim": 48, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 16}
    | {"axes_dims": [4, 6, 6], "axes_lens": [64, 8, 8], "siglip_feat_dim": None},
    prepare_rehearsal=prepare_rehearsal,
)
