"""Draws the videos of `scenes-wan`, a trained BF16 Wan of 4,096 tokens, and scores them."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.data.shapes import train_scenes

SCENES = Path(__file__).resolve().parents[1] / "data" / "scenes-wan"
VIDEOS = 4


def samples():
    return load_file(SCENES / "samples.safetensors")


@torch.no_grad()
def draw(pipe, videos=VIDEOS):
    """The first `videos` of the sample's, as FP32 latents on the CPU. A latent is a folded picture."""
    given, device = samples(), pipe.transformer.device
    text, noise = (given[name][:videos].to(device) for name in ("prompt_embeds", "latents"))
    return train_scenes.draw(pipe, text, noise).float().cpu()


def psnr(videos, reference=None):
    """In dB over all pixels, which span -1 to 1. By default against what the BF16 model drew on a GPU."""
    reference = samples()["unquantized"][: len(videos)] if reference is None else reference
    error = videos.float().clamp(-1, 1) - reference.float().clamp(-1, 1)
    return 10 * torch.log10(4 / error.square().mean()).item()
