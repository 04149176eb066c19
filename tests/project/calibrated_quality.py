"""Calibrates `scenes-wan` with each format and algorithm, and prints the PSNR of its videos.

    python -m tests.project.calibrated_quality [FORMAT:ALGORITHM ...]

Each takes about six minutes of one CPU core.
"""

import sys
import tempfile
from pathlib import Path

import diffusers
import torch

import surgery
from surgery.quantize.method import ALGORITHMS
from tests.data.shapes.train import embed
from tests.data.shapes.train_scenes import FRAMES, SIZE, STEPS
from tests.support import scenes

PROMPTS = [(4, 0, 1), (0, 2, 0)]  # none of those that are scored
EVERY_BLOCK = 'family = "wan"\nignore = ["patch_embedding", "condition_embedder*", "proj_out"]\n'


def psnr(format, algorithm, device, folder):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # most CPUs emulate BF16 slowly
    absent = dict(tokenizer=None, text_encoder=None, vae=None)
    pipe = diffusers.WanPipeline.from_pretrained(scenes.SCENES, dtype=dtype, **absent).to(device)
    noise = torch.randn(len(PROMPTS), 12, FRAMES, SIZE // 2, SIZE // 2, generator=torch.manual_seed(0))
    call = dict(prompt_embeds=embed(torch.tensor(PROMPTS, device=device)), latents=noise)
    call |= dict(height=4 * SIZE, width=4 * SIZE, num_frames=4 * FRAMES - 3)
    call |= dict(num_inference_steps=STEPS, guidance_scale=1.0)
    (recipe := folder / "recipe.toml").write_text(EVERY_BLOCK)
    surgery.quantize_pipeline(pipe, folder / "out", [call], format=format, algorithm=algorithm, recipe=recipe)
    pipe = surgery.load_pipeline(folder / "out", device=device, dtype=dtype, activations="fp8")
    return scenes.psnr(scenes.draw(pipe))


if __name__ == "__main__":
    every = [f"{format}:{algorithm}" for format, offered in ALGORITHMS.items() for algorithm in offered]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for method in sys.argv[1:] or every:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{method} {psnr(*method.split(':'), device, Path(folder)):.1f} dB", flush=True)
