"""The arguments of the forward call that is verified: seeded noise, or the user's own."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from surgery.errors import OptionError, SurgeryError
from surgery.runtime.configure import model_dtype
from surgery.runtime.state import runtime_of
from surgery.runtime.wan import TEXT_TOKENS

DEFAULT_TOKENS = 256
MAX_TOKENS = 2**18  # over three times the 75,600 of a 720p video
_SHORT_TEXT = 128
_CLIP_TOKENS = 257
# The model reads these at full precision, or casts them itself.
_UNCAST = ("timestep", "guidance", "img_ids", "txt_ids")


def random_inputs(model: Any, tokens: int = DEFAULT_TOKENS) -> dict[str, Tensor]:
    """One image of at least `tokens` tokens, halfway through denoising."""
    config, device, dtype = model.config, model.device, model_dtype(model)
    wan = runtime_of(model).plan.family == "wan"
    limit = min(MAX_TOKENS, config.rope_max_seq_len**2) if wan else MAX_TOKENS
    if not 1 <= tokens <= limit:
        raise OptionError(f"--tokens must be from 1 to {limit} for this model, not {tokens}.")
    width = math.isqrt(tokens - 1) + 1
    height = -(-tokens // width)
    rng = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng).to(device, dtype)

    if wan:
        frames, rows, columns = config.patch_size
        inputs = {
            "hidden_states": normal(1, config.in_channels, frames, rows * height, columns * width),
            "encoder_hidden_states": normal(
                1, TEXT_TOKENS if config.image_dim else _SHORT_TEXT, config.text_dim
            ),
            "timestep": torch.tensor([500.0], device=device),
        }
        if config.image_dim:  # first-and-last-frame models take two images
            images = (2, config.pos_embed_seq_len // 2) if config.pos_embed_seq_len else (1, _CLIP_TOKENS)
            inputs["encoder_hidden_states_image"] = normal(*images, config.image_dim)
        return inputs
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
    inputs = {
        "hidden_states": normal(1, len(grid), config.in_channels),
        "encoder_hidden_states": normal(1, _SHORT_TEXT, config.joint_attention_dim),
        "pooled_projections": normal(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5], device=device),
        "img_ids": grid.float().to(device),
        "txt_ids": torch.zeros(_SHORT_TEXT, 3, device=device),
    }
    if config.guidance_embeds:
        inputs["guidance"] = torch.tensor([4.0], device=device)
    return inputs


def read_inputs(model: Any, path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, once the model has shown that it can run on them."""
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise OptionError(f"--inputs: cannot read {path} as a safetensors file ({error}).") from error
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    inputs = {}
    for name, tensor in saved.items():
        if name not in names:
            raise OptionError(f"--inputs: {path} holds {name!r}. The arguments are {', '.join(names)}.")
        if not tensor.double().isfinite().all():
            raise OptionError(f"--inputs: {name} in {path} is not finite.")
        inputs[name] = tensor.to(model.device, tensor.dtype if name in _UNCAST else model_dtype(model))
    try:
        with torch.no_grad():
            model(**inputs)
    except (SurgeryError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError) as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        raise OptionError(
            f"--inputs: the model cannot run on {shapes or 'an empty file'}: {error}"
        ) from error
    return inputs
