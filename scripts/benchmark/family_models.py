"""The models of the `families` section: their configs, and the inputs of one step at batch 1."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import models

Noise = Callable[..., Tensor]  # of one sample with the given shape
Inputs = dict[str, Any]
AUDIO_TOKENS = 400


def _grid(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


def _flux2(config: Any, case: models.Case, noise: Noise) -> Inputs:
    return {
        "hidden_states": noise(case.tokens, config.in_channels),
        "encoder_hidden_states": noise(case.text, config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_ids": _grid(1, case.height, case.width, 1),
        "txt_ids": _grid(1, 1, 1, case.text),
    }


def _z_image(config: Any, case: models.Case, noise: Noise) -> Inputs:
    return {
        "x": list(noise(config.in_channels, 1, 2 * case.height, 2 * case.width)),
        "t": torch.tensor([0.5]),
        "cap_feats": list(noise(case.text, config.cap_feat_dim)),
    }


def _qwen_image(config: Any, case: models.Case, noise: Noise, text_dim: int | None = None) -> Inputs:
    return {
        "hidden_states": noise(case.tokens, config.in_channels),
        "encoder_hidden_states": noise(case.text, text_dim or config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, case.height, case.width)]],
    }


def _qwen_image21(config: Any, case: models.Case, noise: Noise) -> Inputs:
    slots = torch.arange(case.text + case.tokens // 4) >= case.text  # each stands for 2 x 2 latents
    return _qwen_image(config, case, noise, config.context_in_dim) | {"img_mask": slots[None]}


def _krea2(config: Any, case: models.Case, noise: Noise) -> Inputs:
    return {
        "hidden_states": noise(case.tokens, config.in_channels),
        "encoder_hidden_states": noise(case.text, config.num_text_layers, config.text_hidden_dim),
        "timestep": torch.tensor([0.5]),
        "position_ids": torch.cat([torch.zeros(case.text, 3), _grid(1, case.height, case.width)]),
    }


def _minimax_h3(config: Any, case: models.Case, noise: Noise) -> Inputs:
    counts = [case.text, min(AUDIO_TOKENS, case.tokens), case.tokens]
    text, audio, video = torch.arange(sum(counts)).split(counts)
    frames = _grid(case.frames, case.height, case.width) + torch.tensor([case.text, 0, 0])
    return {
        "hidden_states": noise(len(video), 4 * config.in_channels),
        "audio_hidden_states": noise(len(audio), config.audio_in_channels),
        "encoder_hidden_states": noise(len(text), config.text_dim),
        "timestep": torch.tensor([0.5, 0.25]),
        "timestep_indices": torch.tensor([0, 1, 0]).repeat_interleave(torch.tensor(counts)),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(torch.tensor(counts)),
        "position_ids": torch.cat([_grid(len(text) + len(audio), 1, 1), frames]),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


@dataclass(frozen=True)
class Model:
    class_name: str
    case: models.Case
    inputs: Callable[[Any, models.Case, Noise], Inputs]
    depths: dict[str, int]  # the config keys that count blocks, with their values at full size
    tiny: dict[str, Any]  # the config for a CPU
    full: dict[str, Any] = field(default_factory=dict)  # where the class's defaults are another model's

    def config(self, blocks: int | None, tiny: bool) -> dict[str, Any]:
        """`blocks` are shared among the kinds of block as at full size."""
        share = (blocks or 2 * tiny) / sum(self.depths.values()) or 1
        depths = {key: max(1, round(share * depth)) for key, depth in self.depths.items()}
        return self.full | depths | (self.tiny if tiny else {})


PICTURE = models.Case("", 1, 64, 64, 128)
# The largest comes last, when the other models' processes have left the GPU.
MODELS = {
    "flux2_klein_9b": Model(
        "Flux2Transformer2DModel",
        models.Case("", 1, 64, 64, 512),
        _flux2,
        {"num_layers": 8, "num_single_layers": 24},
        {"num_attention_heads": 1, "joint_attention_dim": 64},
        {"num_attention_heads": 32, "joint_attention_dim": 12288, "guidance_embeds": False},
    ),
    "z_image": Model(
        "ZImageTransformer2DModel",
        PICTURE,
        _z_image,
        {"n_layers": 30, "n_refiner_layers": 2},
        {"dim": 384, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64},
    ),
    "qwen_image21": Model(
        "QwenImage21Transformer2DModel",
        PICTURE,
        _qwen_image21,
        {"num_layers": 32},
        {"num_attention_heads": 1, "context_in_dim": 64},
    ),
    "krea2": Model(
        "Krea2Transformer2DModel",
        PICTURE,
        _krea2,
        {"num_layers": 28},
        {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 128}
        | {"text_hidden_dim": 160, "text_intermediate_size": 64},
    ),
    "qwen_image": Model(
        "QwenImageTransformer2DModel",
        PICTURE,
        _qwen_image,
        {"num_layers": 60},
        {"num_attention_heads": 1, "joint_attention_dim": 64},
    ),
    "minimax_h3": Model(
        "MiniMaxH3Transformer3DModel",
        models.Case("", 37, 15, 26, 128),
        _minimax_h3,
        {"num_layers": 50},
        {"num_attention_heads": 2, "hidden_size": 128, "ffn_dim": 192, "text_dim": 64}
        | {"time_embed_hidden_dim": 64, "time_embed_dim": 64},
    ),
}
