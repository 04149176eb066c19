"""What release 0.1.0 (commit 6b0e760) computed from the checkpoints in tests/data, on a CPU in FP32.

That release wrote the file, so never make it again with a later one. The command was:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/project/released_numbers.py
"""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import surgery

DATA = Path(__file__).resolve().parents[1] / "data"
FILE = DATA / "released" / "numbers.safetensors"
CHECKPOINTS = {
    "wan": DATA / "format-v1" / "wan",
    "flux": DATA / "format-v1" / "flux",
    "flux-svdquant": DATA / "format-v1" / "flux-svdquant",
    "shapes-flux": DATA / "shapes-flux",  # trained, with two heads; the loader converts it
}
MODES = ("nvfp4", "fp8", "bf16")
# The options under which a checkpoint gives other numbers: its activations mode and its attention.
SETTINGS = [
    *((name, mode, "bf16") for name in CHECKPOINTS for mode in MODES),
    *((name, "fp8", "int8") for name in ("wan", "flux", "shapes-flux")),
    *((name, "nvfp4", "fp8") for name in ("wan", "shapes-flux")),
]
SAMPLES = 8  # in one batch; no sample's numbers depend on another's
ROUNDING = 1e-5
# With inputs changed in their last bits, no batch of several hundred had over two samples moved.
MIN_UNMOVED = 5
MAX_MOVE = 0.1


def load(name, **options):
    return surgery.load_transformer(CHECKPOINTS[name], **{"device": "cpu", "dtype": torch.float32} | options)


@functools.cache
def recorded():
    return load_file(FILE)


def inputs_of(name):
    prefix = f"{name}.input."
    return {key.removeprefix(prefix): x for key, x in recorded().items() if key.startswith(prefix)}


@torch.no_grad()
def errors(model, name, mode, attention="bf16", dtype=torch.float32):
    """Each sample's relative error against the release."""
    inputs = {key: x.to(dtype) for key, x in inputs_of(name).items()}
    found, expected = model(**inputs).sample.flatten(1), recorded()[f"{name}.{mode}.{attention}"].flatten(1)
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def are_the_same(errors):
    """Whether the samples differ from the release's only as those of another CPU would.

    Another CPU sums in another order, which moves the last bit of a value. Mostly that stays within
    `ROUNDING`. But a value on the edge between two FP4 or FP8 codes falls the other way, and moves its
    whole sample by up to a few percent. A tolerance that wide would hide a real change. So the samples
    are short enough for most to have no such value. A change to the arithmetic moves every sample, and
    is caught because most have to stay unmoved.
    """
    return bool((errors <= ROUNDING).sum() >= MIN_UNMOVED and errors.max() <= MAX_MOVE)


def _random_inputs(config):
    rng = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(SAMPLES, *shape, generator=rng).bfloat16()

    times = torch.arange(1, SAMPLES + 1) / SAMPLES
    if "text_dim" in config:
        inputs = {
            "hidden_states": normal(config.in_channels, 2, 2, 4),
            "timestep": 896 * times,
            "encoder_hidden_states": normal(3, config.text_dim),
        }
    else:
        inputs = {
            "hidden_states": normal(4, config.in_channels),
            "encoder_hidden_states": normal(2, config.joint_attention_dim),
            "pooled_projections": normal(config.pooled_projection_dim),
            "timestep": times,
            "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(2), torch.arange(2)),
            "txt_ids": torch.zeros(2, 3),
        } | ({"guidance": 4 * times} if config.guidance_embeds else {})
    return {key: x.bfloat16() for key, x in inputs.items()}


@torch.no_grad()
def record():
    tensors = {}
    for name, mode, attention in SETTINGS:
        model = load(name, activations=mode, attention=attention)
        inputs = _random_inputs(model.config)
        tensors |= {f"{name}.input.{key}": x for key, x in inputs.items()}
        output = model(**{key: x.float() for key, x in inputs.items()}).sample
        tensors[f"{name}.{mode}.{attention}"] = output.contiguous()
    save_file(tensors, FILE, {"surgery": surgery.__version__, "torch": str(torch.__version__)})


if __name__ == "__main__":
    record()
