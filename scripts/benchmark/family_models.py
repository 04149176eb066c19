"""The models of the `families` section: their configs, and the inputs of one step at batch 1."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from . import models

Noise = Callable[..., Tensor]  # of one sample with the given shape
Inputs = dict[str, Any]
AUDIO_TOKENS, CLIP_TOKENS = 400, 257


def _grid(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


def _flux2(config: Any, case: models.Case, noise: Noise) -> Inputs:
    return {
        "hidden_states": noise(case.tokens, config.in_channels),
        "encoder_hidden_states": noise(case.text, config.joint_attention_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]) if config.guidance_embeds else None,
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


def _flux(config: Any, case: models.Case, noise: Noise) -> Inputs:
    return _flux2(config, case, noise) | {
        "pooled_projections": noise(config.pooled_projection_dim),
        "img_ids": _grid(1, case.height, case.width),
        "txt_ids": torch.zeros(case.text, 3),
    }


def _wan(config: Any, case: models.Case, noise: Noise) -> Inputs:
    picture = (
        {"encoder_hidden_states_image": noise(CLIP_TOKENS, config.image_dim)} if config.image_dim else {}
    )
    return picture | {
        "hidden_states": noise(config.in_channels, case.frames, 2 * case.height, 2 * case.width),
        "timestep": torch.tensor([500]),
        # The stock attention tells the picture's tokens from the text's by this length.
        "encoder_hidden_states": noise(VIDEO.text if picture else case.text, config.text_dim),
    }


def _wan_vace(config: Any, case: models.Case, noise: Noise) -> Inputs:
    control = noise(config.vace_in_channels, case.frames, 2 * case.height, 2 * case.width)
    return _wan(config, case, noise) | {"control_hidden_states": control}


def _wan_animate(config: Any, case: models.Case, noise: Noise) -> Inputs:
    moving, side = max(1, case.frames - 1), config.motion_encoder_size  # the first frame is the reference
    return _wan(config, replace(case, frames=moving + 1), noise) | {
        "pose_hidden_states": noise(config.latent_channels, moving, 2 * case.height, 2 * case.width),
        "face_pixel_values": noise(3, 4 * moving - 3, side, side),
    }


@dataclass(frozen=True)
class Model:
    title: str
    class_name: str
    case: models.Case
    inputs: Callable[[Any, models.Case, Noise], Inputs]
    depths: dict[str, int]  # the config keys that count blocks, with their values at full size
    tiny: dict[str, Any]  # the config for a CPU
    full: dict[str, Any] = field(default_factory=dict)  # where the class's defaults are another model's
    shallow: dict[str, Any] = field(default_factory=dict)  # what has to change with fewer blocks
    has_peers: bool = True  # without, only our default options are timed, beside eager BF16

    def config(self, blocks: int | None, tiny: bool) -> dict[str, Any]:
        """`blocks` are shared among the kinds of block as at full size."""
        share = (blocks or 2 * tiny) / sum(self.depths.values()) or 1
        depths = {key: max(1, round(share * depth)) for key, depth in self.depths.items()}
        return self.full | depths | (self.shallow if share < 1 else {}) | (self.tiny if tiny else {})


PICTURE = models.Case("", 1, 64, 64, 128)
PICTURE_WITH_LONG_TEXT = models.Case("", 1, 64, 64, 512)
VIDEO = models.Case("", 5, 30, 52, 512)  # 17 frames of 480p
_WITH_PICTURE = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
_TINY_WAN = {"num_attention_heads": 1, "ffn_dim": 128, "text_dim": 64}
_TINY_PICTURE = {"image_dim": 32, "added_kv_proj_dim": 128}
_TINY_FACES = {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}}
_TINY_FACES |= dict.fromkeys(("motion_style_dim", "motion_encoder_dim", "face_encoder_hidden_dim"), 32)


def _like_wan(title: str, class_name: str, inputs: Any = _wan, tiny: Any = _TINY_WAN, **more: Any) -> Model:
    return Model(title, class_name, VIDEO, inputs, {"num_layers": 40}, tiny, has_peers=False, **more)


# The two largest come when most of the other models' processes have left the GPU.
MODELS = {
    "flux2_klein_9b": Model(
        "FLUX.2 klein 9B",
        "Flux2Transformer2DModel",
        PICTURE_WITH_LONG_TEXT,
        _flux2,
        {"num_layers": 8, "num_single_layers": 24},
        {"num_attention_heads": 1, "joint_attention_dim": 64},
        {"num_attention_heads": 32, "joint_attention_dim": 12288, "guidance_embeds": False},
    ),
    "z_image": Model(
        "Z-Image",
        "ZImageTransformer2DModel",
        PICTURE,
        _z_image,
        {"n_layers": 30, "n_refiner_layers": 2},
        {"dim": 384, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64},
    ),
    "qwen_image21": Model(
        "Qwen-Image 2.1",
        "QwenImage21Transformer2DModel",
        PICTURE,
        _qwen_image21,
        {"num_layers": 32},
        {"num_attention_heads": 1, "context_in_dim": 64},
    ),
    "krea2": Model(
        "Krea 2",
        "Krea2Transformer2DModel",
        PICTURE,
        _krea2,
        {"num_layers": 28},
        {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 128}
        | {"text_hidden_dim": 160, "text_intermediate_size": 64},
    ),
    "qwen_image": Model(
        "Qwen-Image, Edit and Layered",
        "QwenImageTransformer2DModel",
        PICTURE,
        _qwen_image,
        {"num_layers": 60},
        {"num_attention_heads": 1, "joint_attention_dim": 64},
    ),
    "minimax_h3": Model(
        "MiniMax-H3",
        "MiniMaxH3Transformer3DModel",
        models.Case("", 37, 15, 26, 128),
        _minimax_h3,
        {"num_layers": 50},
        {"num_attention_heads": 2, "hidden_size": 128, "ffn_dim": 192, "text_dim": 64}
        | {"time_embed_hidden_dim": 64, "time_embed_dim": 64},
    ),
    "flux2_dev": Model(
        "FLUX.2 dev",
        "Flux2Transformer2DModel",
        PICTURE_WITH_LONG_TEXT,
        _flux2,
        {"num_layers": 8, "num_single_layers": 48},
        {"num_attention_heads": 1, "joint_attention_dim": 64},
        has_peers=False,
    ),
    "flux_dev": Model(
        "FLUX.1 dev",
        "FluxTransformer2DModel",
        PICTURE_WITH_LONG_TEXT,
        _flux,
        {"num_layers": 19, "num_single_layers": 38},
        {"num_attention_heads": 1, "joint_attention_dim": 64},
        {"guidance_embeds": True},
        has_peers=False,
    ),
    "wan": _like_wan("Wan 14B, one expert", "WanTransformer3DModel"),
    "wan_vace": _like_wan(
        "Wan VACE 14B", "WanVACETransformer3DModel", _wan_vace, shallow={"vace_layers": [0]}
    ),
    "wan_animate": _like_wan(
        "Wan Animate 14B",
        "WanAnimateTransformer3DModel",
        _wan_animate,
        _TINY_WAN | _TINY_PICTURE | _TINY_FACES,
        full=_WITH_PICTURE,
        shallow={"inject_face_latents_blocks": 1},
    ),
    "skyreels_v2": _like_wan(
        "SkyReels-V2 14B", "SkyReelsV2Transformer3DModel", full={"num_attention_heads": 40, "ffn_dim": 13824}
    ),
    "chronoedit": _like_wan(
        "ChronoEdit 14B", "ChronoEditTransformer3DModel", tiny=_TINY_WAN | _TINY_PICTURE, full=_WITH_PICTURE
    ),
}
