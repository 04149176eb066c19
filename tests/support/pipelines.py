"""Whole pipelines, tiny and random: a prompt goes in and pixels come out."""

import string
from types import SimpleNamespace

import diffusers
import torch
import transformers

from tests.support import families, generic, tiny

LETTERS = string.ascii_lowercase


def t5_parts(config_class, model_class):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *LETTERS]
    config = config_class(vocab_size=len(pieces), d_model=64, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    return tokenizer, model_class(config).eval()


def flux_pipeline():
    torch.manual_seed(0)
    pieces = ["<|startoftext|>", "<|endoftext|>", *LETTERS, *(f"{letter}</w>" for letter in LETTERS)]
    clip = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    clip.update(vocab_size=len(pieces), bos_token_id=0, eos_token_id=1)
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer_2, text_encoder_2 = t5_parts(transformers.T5Config, transformers.T5EncoderModel)
    vae = dict(block_out_channels=(8,), latent_channels=16, norm_num_groups=2, shift_factor=0.1)
    return tiny.bare_pipeline(
        "flux",
        transformer=tiny.build_model(tiny.flux(0, 1, 1, 1), 0),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)).eval().bfloat16(),
        tokenizer_2=tokenizer_2,
        text_encoder_2=text_encoder_2.bfloat16(),
        vae=diffusers.AutoencoderKL(**vae).eval().bfloat16(),
    )


def wan_pipeline(blocks=4, image_to_video=False):
    """Wan 2.2, with two experts."""
    torch.manual_seed(0)
    tokenizer, text_encoder = t5_parts(transformers.UMT5Config, transformers.UMT5EncoderModel)
    spec = tiny.wan(0, 2, blocks, 128, dict(in_channels=36 if image_to_video else 16))
    pipe = tiny.bare_pipeline(
        "wan",
        transformer=tiny.build_model(spec, 0),
        transformer_2=tiny.build_model(spec, 1),
        boundary_ratio=0.875,
        tokenizer=tokenizer,
        text_encoder=text_encoder.bfloat16(),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval(),
    )
    return (
        diffusers.WanImageToVideoPipeline(**pipe.components, boundary_ratio=0.875) if image_to_video else pipe
    )


def generic_model(name):
    """The unquantized model of a name in `generic.GENERIC` or `families.FUSED`."""
    return tiny.build_model((generic.MODELS | families.MODELS)[name], 0)


def flux_controlnet_pipeline():
    parts = flux_pipeline().components
    return diffusers.FluxControlNetPipeline(**parts, controlnet=generic_model("flux_controlnet"))


def chroma_pipeline():
    """A class without a recipe. Its guidance embedder holds a list of its own."""
    config = generic.heads(1, 128) | dict(num_layers=1, num_single_layers=1, joint_attention_dim=64)
    config |= dict(approximator_hidden_dim=32, approximator_layers=1)
    spec = SimpleNamespace(model_class=diffusers.ChromaTransformer2DModel, config=config, dtype="bfloat16")
    flux = flux_pipeline()
    return diffusers.ChromaPipeline(
        transformer=tiny.build_model(spec, 0),
        scheduler=flux.scheduler,
        vae=flux.vae,
        text_encoder=flux.text_encoder_2,
        tokenizer=flux.tokenizer_2,
    )


class ForwardPipeline(diffusers.DiTPipeline):  # a checkpoint must name one of diffusers' own
    """Stands in for the pipeline of any class. A call is one forward of each model, with the given inputs."""

    _optional_components = ("controlnet",)

    def __init__(self, transformer, controlnet=None):
        diffusers.DiffusionPipeline.__init__(self)
        self.register_modules(transformer=transformer, controlnet=controlnet)

    @torch.no_grad()
    def __call__(self, generator, output_type, **inputs):
        return [getattr(self, component)(**call) for component, call in inputs.items()]
