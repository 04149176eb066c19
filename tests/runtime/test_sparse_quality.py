"""What sparse attention costs a trained model."""

import pytest
import torch

import surgery
from tests.runtime.models import error, load, run
from tests.support import scenes, sparse

PSNR = {0.5: 34.0, 0.25: 29.5, 0.125: 25.0}


@pytest.mark.gpu
def test_the_videos_stay_close_to_those_of_dense_attention():
    score = sparse.scorer("cuda")
    found = {density: score(density) for density in PSNR}
    print(found)
    assert all(found[density] >= floor for density, floor in PSNR.items()), found
    assert found[0.5] > found[0.25] > found[0.125] and score(0.25) == found[0.25]


def test_regrouping_beats_raster_order_in_one_step_of_a_short_clip():
    """The slice of the test above that a CPU has time for: four frames, half way through denoising."""
    given = scenes.samples()
    noisy = torch.lerp(given["unquantized"].float(), given["latents"].float(), 0.5)[:1, :, :4]
    text = given["prompt_embeds"][:1].float()
    inputs = dict(hidden_states=noisy, encoder_hidden_states=text, timestep=torch.tensor([500]))
    model = load(scenes.SCENES, format="fp8")
    dense, errors = run(model, inputs), {}
    for method in ("regroup", "topk"):
        surgery.configure(model, **sparse.SPARSE, sparse_method=method)
        errors[method] = error(run(model, inputs), dense)
    print(errors)
    assert errors["regroup"] < 0.6 * errors["topk"]
