"""Tiny transformers that no recipe describes: their configs, inputs and stock twins.

`export(name)` is ModelOpt's export of each name in `GENERIC`. This module needs no ModelOpt.

    folder, call = export("ltx2"), inputs("ltx2")
    expected = outputs(stock_twin(folder), call)
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import diffusers
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.readback import decoded_model

BATCH = 2
TEXT = 24  # tokens of the padded prompts
LENGTHS = (24, 13)
FRACTIONS = (0.5, 0.125)  # of the schedule; powers of two stay exact when a model scales them in BF16
STEPS = (512.0, 96.0)


class Noise:
    """Seeded normal values that BF16 holds exactly, so every dtype gets the same inputs."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype = torch.Generator().manual_seed(seed), dtype

    def single(self, *size):
        return torch.randn(size, generator=self.rng).bfloat16().to(self.dtype)

    def __call__(self, *size):
        return self.single(BATCH, *size)


@dataclass(frozen=True)
class TinyModel:
    """A model, its inputs, and how ModelOpt is to quantize it."""

    class_name: str
    seed: int
    config: dict
    inputs: Callable[[Noise], dict]
    keep: tuple  # modules left unquantized, with everything below them
    fp8_attention: bool = False  # static Q/K/V ranges, for the attention classes that ModelOpt knows
    dtype: str = "bfloat16"

    @property
    def model_class(self):
        return getattr(diffusers, self.class_name)

    def call(self, device="cpu", dtype=torch.float32, seed=0):
        call = self.inputs(Noise(seed, dtype))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), call)


def padding_mask(lengths=LENGTHS, tokens=TEXT):
    return (torch.arange(tokens) < torch.tensor(lengths)[:, None]).long()


def grid(*sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


def ltx2_inputs(noise):
    return dict(
        hidden_states=noise(2 * 6 * 8, 16),
        audio_hidden_states=noise(11, 16),
        encoder_hidden_states=noise(TEXT, 48),
        audio_encoder_hidden_states=noise(TEXT, 48),
        encoder_attention_mask=padding_mask(),
        audio_encoder_attention_mask=padding_mask(),
        timestep=torch.tensor(STEPS),
        num_frames=2,
        height=6,
        width=8,
        audio_num_frames=11,
    )


def hunyuan_video15_inputs(noise):
    return dict(
        hidden_states=noise(9, 2, 6, 8),
        timestep=torch.tensor(STEPS, dtype=noise.dtype),
        encoder_hidden_states=noise(TEXT, 48),
        encoder_attention_mask=padding_mask(),
        encoder_hidden_states_2=noise(8, 16),
        encoder_attention_mask_2=padding_mask((5, 3), 8),
        image_embeds=noise(4, 32),
    )


def qwen_image21_inputs(noise):
    # One condition image inside the prompt, then the target. A slot stands for 2 x 2 latents.
    slots = torch.zeros(BATCH, TEXT + 24, dtype=torch.bool)
    slots[:, 3:7] = slots[:, TEXT:] = True
    return dict(
        hidden_states=noise(4 * 4 + 8 * 12, 16),
        encoder_hidden_states=noise(TEXT, 48),
        encoder_hidden_states_mask=padding_mask().bool(),
        timestep=torch.tensor(FRACTIONS),
        img_shapes=[[(1, 4, 4), (1, 8, 12)]] * BATCH,
        img_mask=slots,
    )


def flux_controlnet_inputs(noise):
    return dict(
        hidden_states=noise(8 * 12, 64),
        controlnet_cond=noise(8 * 12, 64),
        conditioning_scale=0.75,
        encoder_hidden_states=noise(TEXT, 64),
        pooled_projections=noise(32),
        timestep=torch.tensor(FRACTIONS),
        img_ids=grid(1, 8, 12),
        txt_ids=torch.zeros(TEXT, 3),
    )


def z_image_inputs(noise):
    # The class pads each list entry to a multiple of 32 tokens, and masks what still differs.
    return dict(
        x=[noise.single(16, 1, 16, 24), noise.single(16, 1, 12, 16)],
        t=torch.tensor(FRACTIONS),
        cap_feats=[noise.single(40, 48), noise.single(13, 48)],
    )


def flux2_inputs(noise, axes=4):
    return dict(
        hidden_states=noise(8 * 12, 32),
        encoder_hidden_states=noise(TEXT, 48),
        timestep=torch.tensor(FRACTIONS),
        guidance=torch.full((BATCH,), 4.0),
        img_ids=grid(1, 8, 12, 1)[:, -axes:].repeat(BATCH, 1, 1),
        txt_ids=grid(1, 1, 1, TEXT)[:, -axes:].repeat(BATCH, 1, 1),
    )


def sd3_inputs(noise):
    return dict(
        hidden_states=noise(4, 16, 24),
        encoder_hidden_states=noise(TEXT, 48),
        pooled_projections=noise(32),
        timestep=torch.tensor(STEPS),
    )


def pixart_inputs(noise):
    return dict(
        hidden_states=noise(4, 16, 24),
        encoder_hidden_states=noise(TEXT, 48),
        encoder_attention_mask=padding_mask(),
        timestep=torch.tensor(STEPS),
    )


def wan_inputs(noise, channels=16, frames=2):
    return dict(
        hidden_states=noise(channels, frames, 12, 16),
        encoder_hidden_states=noise(TEXT, 64),
        timestep=torch.tensor(STEPS),
    )


def wan_vace_inputs(noise):
    return wan_inputs(noise) | dict(
        control_hidden_states=noise(24, 2, 12, 16),
        control_hidden_states_scale=torch.tensor([1.0, 0.5], dtype=noise.dtype),
    )


def heads(count, width):
    return dict(num_attention_heads=count, attention_head_dim=width)


WAN = heads(1, 128) | dict(num_layers=2, ffn_dim=208, text_dim=64, freq_dim=32, rope_max_seq_len=32)
WAN_KEPT = ("condition_embedder.time_embedder", "condition_embedder.text_embedder", "proj_out")
MODELS = {
    # Video heads of 128 and audio heads of 16, additive masks, and gates with N = 1 and N = 2.
    "ltx2": TinyModel(
        "LTX2VideoTransformer3DModel",
        100,
        heads(1, 128)
        | dict(in_channels=16, out_channels=16, cross_attention_dim=128, caption_channels=48, num_layers=2)
        | dict(audio_in_channels=16, audio_out_channels=16, audio_cross_attention_dim=32, gated_attn=True)
        | dict(audio_num_attention_heads=2, audio_attention_head_dim=16, audio_gated_attn=True),
        ltx2_inputs,
        ("proj_in", "audio_proj_in", "proj_out", "audio_proj_out", "caption_projection", "audio_time_embed"),
    ),
    # A square mask with rows that are all False, and K = 336. The class fixes one linear at 2048 x 2048,
    # which makes this the one large export.
    "hunyuan_video15": TinyModel(
        "HunyuanVideo15Transformer3DModel",
        101,
        heads(1, 128)
        | dict(in_channels=9, out_channels=4, num_layers=2, num_refiner_layers=1, mlp_ratio=2.625)
        | dict(text_embed_dim=48, text_embed_2_dim=16, image_embed_dim=32),
        hunyuan_video15_inputs,
        ("time_embed", "image_embedder", "context_embedder.time_text_embed", "norm_out", "proj_out"),
    ),
    # No biases. One attention call for each segment: causal ones, and ones with a key padding mask.
    # Its recipe describes only one patch size.
    "qwen_image21_generic": TinyModel(
        "QwenImage21Transformer2DModel",
        102,
        heads(2, 128)
        | dict(patch_size=2, in_channels=4, out_channels=4, num_layers=2, context_in_dim=48, mlp_ratio=1),
        qwen_image21_inputs,
        ("img_in", "proj_out"),
    ),
    # Returns two lists of residuals, and has static attention scales.
    "flux_controlnet": TinyModel(
        "FluxControlNetModel",
        103,
        heads(1, 128)
        | dict(num_layers=1, num_single_layers=2, joint_attention_dim=64, pooled_projection_dim=32),
        flux_controlnet_inputs,
        ("time_text_embed", "context_embedder", "x_embedder", "controlnet_x_embedder"),
        fp8_attention=True,
    ),
    # Lists in and out, a key padding mask, and N = 341. The forward reads `t_embedder.mlp.0.weight.dtype`.
    # Its recipe describes only one patch size.
    "z_image_generic": TinyModel(
        "ZImageTransformer2DModel",
        104,
        dict(dim=128, n_heads=1, n_kv_heads=1, n_layers=2, n_refiner_layers=1, cap_feat_dim=48)
        | dict(axes_lens=[128, 32, 32], all_patch_size=(2, 1), all_f_patch_size=(1, 1)),
        z_image_inputs,
        ("all_x_embedder", "all_final_layer", "cap_embedder"),
    ),
    # No biases, modulation shared among blocks, and one linear for q, k, v and the MLP.
    # Its recipe describes only four axes.
    "flux2_generic": TinyModel(
        "Flux2Transformer2DModel",
        105,
        heads(1, 128)
        | dict(in_channels=32, num_layers=1, num_single_layers=2, joint_attention_dim=48, mlp_ratio=2.625)
        | dict(timestep_guidance_channels=32, axes_dims_rope=(48, 48, 32)),
        partial(flux2_inputs, axes=3),
        ("time_guidance_embed", "x_embedder", "context_embedder", "norm_out", "proj_out"),
    ),
    # Heads of 32 and K = 96, a saved buffer, and blocks of one class that differ from each other.
    "sd3": TinyModel(
        "SD3Transformer2DModel",
        106,
        heads(3, 32)
        | dict(sample_size=16, in_channels=4, out_channels=4, num_layers=2, pos_embed_max_size=16)
        | dict(joint_attention_dim=48, caption_projection_dim=96, pooled_projection_dim=32)
        | dict(dual_attention_layers=(0,), qk_norm="rms_norm"),
        sd3_inputs,
        ("time_text_embed", "context_embedder", "norm_out", "proj_out"),
    ),
    # Heads of 72 and K = 144, in FP16. Its processor calls torch's attention itself, with an additive mask.
    "pixart": TinyModel(
        "PixArtTransformer2DModel",
        107,
        heads(2, 72) | dict(sample_size=16, num_layers=2, cross_attention_dim=144, caption_channels=48),
        pixart_inputs,
        ("adaln_single", "caption_projection", "proj_out"),
        dtype="float16",
    ),
    # FP32 tensors among BF16 ones, and one block left unquantized. Its recipe needs `out_channels`.
    "wan_vace_generic": TinyModel(
        "WanVACETransformer3DModel",
        108,
        WAN | dict(vace_layers=[0, 1], vace_in_channels=24, out_channels=None),
        wan_vace_inputs,
        (*WAN_KEPT, "blocks.0"),
    ),
}
GENERIC = tuple(MODELS)


def inputs(name, device="cpu", dtype=torch.float32, seed=0):
    """The keywords of one forward call, with batch 2. Calibration used other seeds than 0."""
    return MODELS[name].call(device, dtype, seed)


def stock_twin(folder):
    """The stock class in FP32, with an export's decoded weights. It does not round activations."""
    return decoded_model(folder)


def export_as_fp8(model, folder, layers, row_scales=()):
    """Writes `model` with these linears in FP8, which takes any shape, and rounds its own weights alike."""
    tensors = {key: tensor.contiguous().clone() for key, tensor in model.state_dict().items()}
    for name in layers:
        weight = model.get_submodule(name).weight
        scale = (weight.abs().amax(1, keepdim=True) if name in row_scales else weight.abs().max()) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * scale)
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scale}
        tensors[f"{name}.input_scale"] = torch.tensor(16 / 448)
    folder.mkdir()
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    config = json.loads(model.to_json_string())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def outputs(model, inputs):
    """Everything that the forward returns, as one flat FP32 tensor on the model's device."""
    results = tree_leaves(model(**inputs, return_dict=False))
    return torch.cat([result.float().flatten() for result in results if result is not None])
