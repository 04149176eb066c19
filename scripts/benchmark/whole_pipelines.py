"""The rest of a FLUX or Wan pipeline, at full size and with random weights: text encoders, VAE, scheduler."""

import string
from typing import Any

import diffusers
import torch
import transformers

from .settings import Settings

_LETTERS = string.ascii_lowercase
_T5_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_T5_TINY = {"d_model": 64, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def parts(family: str, settings: Settings) -> dict[str, Any]:
    """In the dtypes that `load_pipeline` gives them. The vocabularies are toys, which costs no time."""
    torch.manual_seed(0)
    t5 = (_T5_TINY if settings.tiny else _T5_XXL) | {"feed_forward_proj": "gated-gelu", "vocab_size": 64}
    pieces = ["<pad>", "</s>", "<unk>", "▁", *_LETTERS]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    with settings.device:
        if family == "wan":
            small = {"base_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
            return {
                "tokenizer": tokenizer,
                "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**t5))
                .bfloat16()
                .eval(),
                "vae": diffusers.AutoencoderKLWan(**small if settings.tiny else {}).eval(),
            }
        words = ["<|startoftext|>", "<|endoftext|>", *_LETTERS, *(f"{letter}</w>" for letter in _LETTERS)]
        clip = (_CLIP_TINY if settings.tiny else _CLIP_L) | {"bos_token_id": 0, "eos_token_id": 1}
        vocabulary = {word: index for index, word in enumerate(words)}
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(32,) * 4 if settings.tiny else (128, 256, 512, 512),
            layers_per_block=1 if settings.tiny else 2,
            latent_channels=16,
            sample_size=1024,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
        return {
            "tokenizer": transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)).bfloat16().eval(),
            "tokenizer_2": tokenizer,
            "text_encoder_2": transformers.T5EncoderModel(transformers.T5Config(**t5)).bfloat16().eval(),
            "vae": vae.to(torch.bfloat16).eval(),
        }


def pipeline(family: str, transformer: Any, **others: Any) -> Any:
    """Without `others` it takes embeddings, and returns latents."""
    others = dict.fromkeys(("tokenizer", "text_encoder", "vae")) | others
    if family == "wan":
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        scheduler = diffusers.UniPCMultistepScheduler(**flow)
        pipe = diffusers.WanPipeline(scheduler=scheduler, transformer=transformer, **others)
    else:
        others = dict.fromkeys(("tokenizer_2", "text_encoder_2")) | others
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipe = diffusers.FluxPipeline(scheduler=scheduler, transformer=transformer, **others)
    pipe.set_progress_bar_config(disable=True)
    return pipe
