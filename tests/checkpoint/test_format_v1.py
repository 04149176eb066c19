"""Checkpoints that release 0.1.0 wrote. Every later release must open them, so never make them again.

They are tiny random models that ModelOpt 0.49 calibrated. `wan` has an ignored block, NVFP4 and FP8
layers and attention scales. `expected.safetensors` has one call to each, as stock diffusers
computed it in FP32 from the ModelOpt export.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import surgery
from surgery.checkpoint.check import check

FOLDER = Path(__file__).resolve().parents[1] / "data" / "format-v1"
NAMES = ["wan", "flux", "flux-svdquant"]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_sound(name):
    assert check(FOLDER / name).findings == ()


@pytest.mark.parametrize("name", NAMES)
def test_it_computes_what_it_did(name):
    expected, prefix = load_file(FOLDER / "expected.safetensors"), f"{name}.input."
    inputs = {key.removeprefix(prefix): t.float() for key, t in expected.items() if key.startswith(prefix)}
    attention = "fp8" if name == "wan" else "bf16"
    model = surgery.load_transformer(
        FOLDER / name, device="cpu", dtype=torch.float32, activations="nvfp4", attention=attention
    )
    with torch.no_grad():
        output = model(**inputs).sample
    assert torch.cosine_similarity(output.flatten(), expected[f"{name}.output"].flatten(), 0) >= 0.9999
