"""Tiny transformers of the fused families other than plain Wan and FLUX.1, as in tests/support/generic.py.

`export(name)` is ModelOpt's export of each name in `FUSED`. This module needs no ModelOpt.

    folder, call = export("krea2"), inputs("krea2")
    expected = outputs(stock_twin(folder), call)
"""

import torch

from tests.support.generic import (
    BATCH,
    FRACTIONS,
    TEXT,
    WAN,
    WAN_KEPT,
    TinyModel,
    flux2_inputs,
    grid,
    heads,
    padding_mask,
    qwen_image21_inputs,
    wan_inputs,
    wan_vace_inputs,
    z_image_inputs,
)


def z_image_omni_inputs(noise):
    # Each sample has a clean picture, with its SigLIP features, and then the noisy one.
    return dict(
        x=[[noise.single(16, 1, 8, 8), noise.single(16, 1, *size)] for size in ((16, 24), (12, 16))],
        t=torch.tensor(FRACTIONS),
        cap_feats=[[noise.single(n, 48), noise.single(3, 48), noise.single(2, 48)] for n in (40, 13)],
        siglip_feats=[[noise.single(*size, 32), None] for size in ((6, 6), (3, 4))],
        image_noise_mask=[[0, 1]] * BATCH,
    )


def qwen_image_inputs(noise, shapes=((1, 8, 12),)):
    return dict(
        hidden_states=noise(sum(f * h * w for f, h, w in shapes), 64),
        encoder_hidden_states=noise(TEXT, 48),
        encoder_hidden_states_mask=padding_mask(),
        timestep=torch.tensor(FRACTIONS),
        img_shapes=[list(shapes)] * BATCH,
    )


def qwen_image_edit_inputs(noise):
    return qwen_image_inputs(noise, ((1, 8, 12), (1, 4, 6)))


def krea2_inputs(noise):
    return dict(
        hidden_states=noise(8 * 12, 16),
        encoder_hidden_states=noise(TEXT, 3, 64),
        encoder_attention_mask=padding_mask().bool(),
        timestep=torch.tensor(FRACTIONS),
        position_ids=torch.cat([torch.zeros(TEXT, 3), grid(1, 8, 12)]),
    )


def minimax_h3_inputs(noise):
    # Text, sound and two frames, of which the first is given. Each of the last three has its own timestep.
    counts, sound = torch.tensor([TEXT, 10, 48, 48]), 10
    text, audio, video = torch.arange(int(counts.sum())).split([TEXT, sound, 96])
    frames = grid(2, 6, 8) + torch.tensor([TEXT, 0, 0])
    return dict(
        hidden_states=noise(96, 16),
        audio_hidden_states=noise(sound, 16),
        encoder_hidden_states=noise(TEXT, 48),
        timestep=torch.tensor([0.5, 0.125, 1.0]),
        timestep_indices=torch.tensor([0, 1, 2, 0]).repeat_interleave(counts),
        token_tags=torch.tensor([1, 2, 0, 0]).repeat_interleave(counts),
        position_ids=torch.cat([grid(TEXT + sound, 1, 1), frames]),
        video_indices=video,
        audio_indices=audio,
        text_indices=text,
    )


def with_picture(noise):
    # The stock attention takes the last 512 tokens for the text, and the rest for the picture.
    return dict(encoder_hidden_states=noise(512, 64), encoder_hidden_states_image=noise(5, 32))


def wan_animate_inputs(noise):
    faces = dict(pose_hidden_states=noise(4, 2, 12, 16), face_pixel_values=noise(3, 5, 16, 16))
    return wan_inputs(noise, channels=12, frames=3) | with_picture(noise) | faces


def skyreels_v2_inputs(noise):
    # Diffusion forcing gives each frame its own timestep. The class can add frame rates only for one sample.
    steps = torch.tensor([[0.0, 96.0, 256.0, 512.0], [32.0, 32.0, 768.0, 896.0]])
    return wan_inputs(noise, frames=4) | dict(timestep=steps, enable_diffusion_forcing=True)


def chronoedit_inputs(noise):
    return wan_inputs(noise, channels=36) | with_picture(noise)


Z_IMAGE = dict(cap_feat_dim=48, axes_lens=[128, 32, 32])
Z_IMAGE_KEPT = ("all_x_embedder", "all_final_layer", "cap_embedder")
QWEN_IMAGE = heads(1, 128) | dict(joint_attention_dim=48)
WAN_PICTURE = dict(image_dim=32, added_kv_proj_dim=128)

MODELS = {
    # SwiGLU's halves have three runs each. The shared modulations are packed too.
    "flux2_dev": TinyModel(
        "Flux2Transformer2DModel",
        120,
        heads(2, 128)
        | dict(in_channels=32, num_layers=1, num_single_layers=1, joint_attention_dim=48, mlp_ratio=0.75)
        | dict(timestep_guidance_channels=32),
        flux2_inputs,
        ("x_embedder", "context_embedder", "proj_out"),
    ),
    # SwiGLU is 341 wide, so w1 and w3 stay apart, and w2 stays unquantized.
    "z_image": TinyModel(
        "ZImageTransformer2DModel",
        104,
        Z_IMAGE | dict(dim=128, n_heads=1, n_kv_heads=1, n_layers=2, n_refiner_layers=1),
        z_image_inputs,
        Z_IMAGE_KEPT,
    ),
    # The least width at which they are merged.
    "z_image_wide": TinyModel(
        "ZImageTransformer2DModel",
        121,
        Z_IMAGE | dict(dim=384, n_heads=3, n_kv_heads=3, n_layers=1, n_refiner_layers=0),
        z_image_inputs,
        ("all_x_embedder", "cap_embedder"),
    ),
    # Modulation that a mask picks for each token, and the SigLIP refiner.
    "z_image_omni": TinyModel(
        "ZImageTransformer2DModel",
        122,
        Z_IMAGE | dict(dim=128, n_heads=1, n_kv_heads=1, n_layers=1, n_refiner_layers=1, siglip_feat_dim=32),
        z_image_omni_inputs,
        Z_IMAGE_KEPT,
    ),
    "qwen_image": TinyModel(
        "QwenImageTransformer2DModel",
        123,
        QWEN_IMAGE | dict(num_layers=2),
        qwen_image_inputs,
        ("img_in", "txt_in", "proj_out"),
    ),
    # The given picture's tokens are modulated for timestep 0.
    "qwen_image_edit": TinyModel(
        "QwenImageTransformer2DModel",
        124,
        QWEN_IMAGE | dict(num_layers=1, zero_cond_t=True),
        qwen_image_edit_inputs,
        ("img_in", "txt_in", "proj_out"),
    ),
    # A given picture stands inside the prompt, so the prefix has three segments.
    "qwen_image21": TinyModel(
        "QwenImage21Transformer2DModel",
        130,
        heads(2, 128) | dict(in_channels=16, out_channels=16, num_layers=2, context_in_dim=48, mlp_ratio=1),
        qwen_image21_inputs,
        ("img_in", "proj_out"),
    ),
    # Two heads share K and V. The text fusion is packed, outside the blocks.
    "krea2": TinyModel(
        "Krea2Transformer2DModel",
        125,
        heads(2, 128)
        | dict(num_key_value_heads=1, in_channels=16, num_layers=2, intermediate_size=128)
        | dict(timestep_embed_dim=32, text_hidden_dim=64, num_text_layers=3, text_intermediate_size=64)
        | dict(text_num_attention_heads=2, text_num_key_value_heads=1)
        | dict(num_layerwise_text_blocks=1, num_refiner_text_blocks=1),
        krea2_inputs,
        ("img_in", "final_layer"),
    ),
    # Attention is wider than the stream, and RoPE turns 96 of a head's 128 values.
    "minimax_h3": TinyModel(
        "MiniMaxH3Transformer3DModel",
        126,
        heads(2, 128)
        | dict(hidden_size=128, num_layers=2, num_refiner_layers=1, ffn_dim=192, in_channels=4)
        | dict(audio_in_channels=16, text_dim=48, freq_dim=32, time_embed_hidden_dim=32, time_embed_dim=64),
        minimax_h3_inputs,
        ("proj_in", "audio_proj_in", "context_embedder", "time_embedder", "proj_out", "audio_proj_out"),
    ),
    # One block is left unquantized.
    "wan_vace": TinyModel(
        "WanVACETransformer3DModel",
        108,
        WAN | dict(vace_layers=[0, 1], vace_in_channels=24),
        wan_vace_inputs,
        (*WAN_KEPT, "blocks.0"),
    ),
    # The face adapter is packed, outside the blocks.
    "wan_animate": TinyModel(
        "WanAnimateTransformer3DModel",
        127,
        WAN
        | WAN_PICTURE
        | dict(num_layers=1, in_channels=12, latent_channels=4, out_channels=4, inject_face_latents_blocks=1)
        | dict(motion_encoder_size=16, motion_encoder_channel_sizes={"4": 16, "8": 12, "16": 8})
        | dict(motion_style_dim=16, motion_dim=4, motion_encoder_dim=16)
        | dict(face_encoder_hidden_dim=16, face_encoder_num_heads=2),
        wan_animate_inputs,
        (*WAN_KEPT, "condition_embedder.image_embedder", "face_encoder"),
    ),
    # Pairs of frames see only themselves and earlier pairs.
    "skyreels_v2": TinyModel(
        "SkyReelsV2Transformer3DModel", 128, WAN | dict(num_frame_per_block=2), skyreels_v2_inputs, WAN_KEPT
    ),
    "chronoedit": TinyModel(
        "ChronoEditTransformer3DModel",
        129,
        WAN | WAN_PICTURE | dict(num_layers=1, in_channels=36),
        chronoedit_inputs,
        (*WAN_KEPT, "condition_embedder.image_embedder"),
    ),
}
FUSED = tuple(MODELS)


def inputs(name, device="cpu", dtype=torch.float32, seed=0):
    """The keywords of one forward call, with batch 2. Calibration used other seeds than 0."""
    return MODELS[name].call(device, dtype, seed)
