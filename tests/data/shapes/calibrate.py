"""Calibrate and export a trained sample model with ModelOpt, and record what it draws.

    python -m tests.data.shapes.calibrate flux|wan TRAINED_DIR OUT_DIR

OUT_DIR is a diffusers pipeline without text encoders or VAE. Beside it, `samples.safetensors`
holds `prompt_embeds`, `latents` (the starting noise), and the pipeline's output latents in
16 steps from the `unquantized` model and from ModelOpt's `fakequant` modules.
"""

import itertools
import sys
from pathlib import Path

import diffusers
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

from tests.data.shapes import train
from tests.support import exports, tiny

STEPS = 16


def pipeline(family, model):
    return tiny.bare_pipeline(family, diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), transformer=model)


def draw(family, pipe, text, noise):
    pipe.set_progress_bar_config(disable=True)
    common = dict(prompt_embeds=text, latents=noise, num_inference_steps=STEPS, output_type="latent")
    if family == "flux":
        return pipe(pooled_prompt_embeds=text.mean(1), height=256, width=256, **common)[0]
    return pipe(height=128, width=128, num_frames=13, guidance_scale=1.0, **common)[0]


def pixels(family, latents):
    """One [3, height, width] picture per sample; a video's frames are stacked."""
    if family == "flux":
        return F.pixel_shuffle(diffusers.FluxPipeline._unpack_latents(latents, 256, 256, 8), 2)
    return F.pixel_shuffle(latents.transpose(1, 2), 2).transpose(1, 2).flatten(2, 3)


def main(family, trained, out):
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    exports.allow_cpu()
    spec = tiny.flux(0, 2, 1, 4, fp8_attention=True) if family == "flux" else tiny.wan(0, 2, 5, 768)
    model = spec.model_class.from_pretrained(trained, torch_dtype=torch.bfloat16)
    model.register_to_config(_name_or_path=f"shapes-{family}")
    shape = (256, 48) if family == "flux" else (12, 4, 16, 16)
    prompts = torch.tensor([(i % 5, s, b) for i, (b, s) in enumerate(itertools.product(range(2), range(4)))])
    text, noise = train.embed(prompts).bfloat16(), torch.randn(8, *shape).bfloat16()
    record = dict(
        prompt_embeds=text, latents=noise, unquantized=draw(family, pipeline(family, model), text, noise)
    )

    def forward_loop(m):
        words = train.embed(train.random_prompts(16, "cpu")).bfloat16()
        draw(family, pipeline(family, m), words, torch.randn(16, *shape).bfloat16())

    exports.calibrate(model, spec, forward_loop)
    twin = exports.with_merged_scales(model)
    exports.mtq.disable_quantizer(twin, lambda name: "_bmm_quantizer" in name)
    record["fakequant"] = draw(family, pipeline(family, twin), text, noise)
    exports.export_hf_checkpoint(pipeline(family, model), export_dir=out)
    save_file({k: v.bfloat16().contiguous() for k, v in record.items()}, Path(out, "samples.safetensors"))

    rows = [torch.cat(list(pixels(family, record[k].float())), 2) for k in ("unquantized", "fakequant")]
    sheet = (torch.cat(rows, 1).clamp(-1, 1) * 127.5 + 127.5).byte().permute(1, 2, 0)
    Image.fromarray(sheet.numpy()).save(Path(out, "samples.png"))
    print("PSNR against unquantized:", (10 * torch.log10(4 / F.mse_loss(*rows))).item())


if __name__ == "__main__":
    main(*sys.argv[1:])
