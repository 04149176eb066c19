"""Tiny models with enough tokens for sparse attention, and a look at the attention calls that they make."""

import contextlib
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import diffusers
import torch
from torch.utils._pytree import tree_map_only

import surgery
from surgery.ops import attention
from tests.support import families, generic, scenes, tiny
from tests.support.generic import TEXT, grid, heads, padding_mask

SPARSE = dict(attention="int8", attention_density=0.25, attention_min_tokens=0)
PICTURE = 2 * 12 * 12  # four blocks of keys, and half a one
TIME = torch.tensor(generic.FRACTIONS)


def wan_inputs(noise):
    return dict(
        hidden_states=noise(16, 2, 24, 24), encoder_hidden_states=noise(TEXT, 64), timestep=1024 * TIME
    )


def flux_inputs(noise):
    ids = dict(img_ids=grid(2, 12, 12), txt_ids=torch.zeros(TEXT, 3), pooled_projections=noise(32))
    return ids | dict(hidden_states=noise(PICTURE, 64), encoder_hidden_states=noise(TEXT, 64), timestep=TIME)


def minimax_inputs(noise):
    """The video's places lie on both sides of the text's, and the audio's come last."""
    text, video, audio = TEXT, PICTURE, 8
    places = torch.arange(text + video + audio)
    tags = torch.tensor([0] * 32 + [1] * text + [0] * (video - 32) + [2] * audio)
    return dict(
        hidden_states=noise(video, 16),
        audio_hidden_states=noise(audio, 8),
        encoder_hidden_states=noise(text, 48),
        timestep=TIME,
        timestep_indices=places % 2,
        token_tags=tags,
        position_ids=grid(5, 8, 8),
        **{f"{name}_indices": places[tags == tag] for tag, name in enumerate(("video", "text", "audio"))},
    )


def larger(name, config=None, **inputs):
    """A model of `generic` or `families`, with other values for some of its inputs."""
    model = (generic.MODELS | families.MODELS)[name]

    def made(noise):
        return model.inputs(noise) | {key: value(noise) for key, value in inputs.items()}

    return model.class_name, model.config | (config or {}), made


# By name: the class, its config, and its inputs from a `generic.Noise`.
MODELS = {
    "wan": ("WanTransformer3DModel", tiny.wan(0, 1, 2, 64).config, wan_inputs),
    "flux": ("FluxTransformer2DModel", tiny.flux(0, 1, 2, 1, guidance=False).config, flux_inputs),
    "flux2": larger(
        "flux2_dev",
        dict(num_layers=2, num_single_layers=1, mlp_ratio=1),
        hidden_states=lambda noise: noise(PICTURE, 32),
        img_ids=lambda _: grid(2, 12, 12, 1).repeat(2, 1, 1),
    ),
    "z_image": larger("z_image", x=lambda noise: [noise.single(16, 1, 32, 40), noise.single(16, 1, 32, 36)]),
    "sd3": larger(
        "sd3",
        heads(1, 128)
        | dict(caption_projection_dim=128, num_layers=3, pos_embed_max_size=20, dual_attention_layers=(1,)),
        hidden_states=lambda noise: noise(4, 32, 36),
    ),
    "ltx2": larger(
        "ltx2", hidden_states=lambda noise: noise(PICTURE, 16), height=lambda _: 12, width=lambda _: 12
    ),
    "chroma": (
        "ChromaTransformer2DModel",
        heads(1, 128)
        | dict(num_layers=1, num_single_layers=1, joint_attention_dim=64)
        | dict(approximator_hidden_dim=32, approximator_layers=1),
        lambda noise: {key: x for key, x in flux_inputs(noise).items() if key != "pooled_projections"},
    ),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        heads(1, 128)
        | dict(num_layers=1, num_single_layers=1, num_refiner_layers=1, mlp_ratio=1, guidance_embeds=False)
        | dict(text_embed_dim=64, pooled_projection_dim=32),
        lambda noise: (
            wan_inputs(noise) | dict(encoder_attention_mask=padding_mask(), pooled_projections=noise(32))
        ),
    ),
    "qwen_image": (
        "QwenImageTransformer2DModel",
        heads(1, 128) | dict(num_layers=2, joint_attention_dim=48),
        lambda noise: dict(
            hidden_states=noise(PICTURE, 64),
            encoder_hidden_states=noise(TEXT, 48),
            encoder_hidden_states_mask=padding_mask(),
            timestep=TIME,
            img_shapes=[[(1, 16, 18)]] * 2,
        ),
    ),
    "krea2": (
        "Krea2Transformer2DModel",
        heads(2, 128)
        | dict(num_layers=2, num_key_value_heads=1, intermediate_size=64, timestep_embed_dim=32)
        | dict(text_hidden_dim=64, num_text_layers=2, text_num_attention_heads=1, text_num_key_value_heads=1)
        | dict(text_intermediate_size=64, num_layerwise_text_blocks=1, num_refiner_text_blocks=1),
        lambda noise: dict(
            hidden_states=noise(PICTURE, 64),
            encoder_hidden_states=noise(TEXT, 2, 64),
            encoder_attention_mask=padding_mask().bool(),
            timestep=TIME,
            position_ids=torch.cat([torch.zeros(TEXT, 3), grid(1, 16, 18)]),
        ),
    ),
    "minimax_h3": (
        "MiniMaxH3Transformer3DModel",
        heads(1, 128)
        | dict(hidden_size=128, num_layers=2, num_refiner_layers=1, ffn_dim=64, in_channels=4, text_dim=48)
        | dict(audio_in_channels=8, freq_dim=32, time_embed_hidden_dim=64, time_embed_dim=64),
        minimax_inputs,
    ),
}


def stock(name, **changes):
    kind, config, _ = MODELS[name]
    spec = SimpleNamespace(model_class=getattr(diffusers, kind), config=config | changes, dtype="float32")
    return tiny.build_model(spec, 0)


def build(name, device="cpu", config=None, **options):
    """With FP8 weights and unquantized activations: in FP32 on the CPU, and in BF16 on a GPU."""
    model = stock(name, **config or {})
    if device != "cpu":
        torch.nn.Module.to(model, device, torch.bfloat16)
    return surgery.optimize(model, **SPARSE | dict(activations="bf16", gemm="cublas") | options)


def inputs(name, device="cpu", seed=0):
    call = MODELS[name][2](generic.Noise(seed, torch.float32 if device == "cpu" else torch.bfloat16))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), call)


def scorer(device, videos=scenes.VIDEOS):
    """A function from a density to the PSNR of `scenes-wan`, against dense 16-bit attention."""
    dtype = torch.float32 if str(device) == "cpu" else torch.bfloat16
    options = dict(format="fp8", activations="bf16", gemm="cublas", attention_min_tokens=0)
    pipe = surgery.load_pipeline(scenes.SCENES, device=device, dtype=dtype, **options)
    reference = scenes.draw(pipe, videos)

    def score(density):
        surgery.configure(pipe, attention="int8", attention_density=density)
        return scenes.psnr(scenes.draw(pipe, videos), reference)

    return score


@contextlib.contextmanager
def attention_calls():
    """The 8-bit `Problem`s that reach the op, other than by a replay. `thread` tells who made each."""
    calls, launch = [], attention._op.on

    def noted(run, problem, out):
        if problem.kind != "bf16":
            calls.append(SimpleNamespace(**problem._asdict(), thread=threading.get_ident()))
        run(problem, out)

    with mock.patch.object(attention._op, "on", lambda x: functools.partial(noted, launch(x))):
        yield calls


def spans(model, call):
    """For each 8-bit attention of one step, the tokens that may be pooled, or None."""
    with attention_calls() as calls:
        generic.outputs(model, call)
    return [call.sparsity and call.sparsity[2:] for call in calls]
