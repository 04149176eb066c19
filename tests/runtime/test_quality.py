"""What quantizing without data costs a trained model, with every block linear packed."""

import diffusers
import pytest
import torch

import surgery
from surgery.checkpoint.convert import convert
from surgery.runtime.loaded import loaded
from tests.runtime.models import error, run
from tests.support import scenes

PSNR = {"fp8": 40.0, "nvfp4": 34.5}
STEP_ERROR = {"fp8": 0.015, "nvfp4": 0.029}  # a tenth over what they have


@pytest.fixture(params=PSNR)
def packed(request, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('family = "wan"\nignore = []')
    convert(scenes.SCENES, tmp_path / "packed", format=request.param, recipe=recipe)
    return request.param, tmp_path / "packed"


@pytest.mark.gpu
def test_the_videos_stay_close_to_those_of_bf16(packed):
    format, folder = packed
    pipe = surgery.load_pipeline(folder, activations="fp8")
    psnr = scenes.psnr(scenes.draw(pipe))
    print(f"{format}: {psnr:.1f} dB")
    assert psnr >= PSNR[format]


def test_one_step_of_a_short_clip_stays_close(packed):
    """The slice of the test above that a CPU has time for: two frames, half way through denoising."""
    format, folder = packed
    given = scenes.samples()
    noisy = torch.lerp(given["unquantized"].float(), given["latents"].float(), 0.5)[:, :, :2]
    inputs = dict(
        hidden_states=noisy,
        encoder_hidden_states=given["prompt_embeds"].float(),
        timestep=torch.full([4], 500),
    )
    stock = diffusers.WanTransformer3DModel.from_pretrained(
        scenes.SCENES / "transformer", dtype=torch.float32
    )
    model = surgery.load_transformer(folder, device="cpu", dtype=torch.float32, activations="fp8")
    assert sum(len(layer.segments) for layer in loaded(model).plan.layers) == 50
    assert error(run(model, inputs), run(stock, inputs)) <= STEP_ERROR[format]
