"""Tiny Wan and FLUX transformers with seeded random weights, and inputs for them."""

import contextlib
import copy
import re
import tempfile
from dataclasses import dataclass, field

import diffusers
import torch

MODELS = {"wan": "WanTransformer3DModel", "flux": "FluxTransformer2DModel"}


@dataclass
class Spec:
    """A model, the size of its inputs, and how ModelOpt is to quantize and export it."""

    family: str
    seed: int
    config: dict
    shape: dict
    keep: list  # modules left unquantized, with everything below them
    preset: str = "nvfp4"
    algorithm: object = "max"
    fp8_layers: str = ""  # a wildcard for the FP8 layers of an NVFP4 model
    fp8_attention: bool = False
    dtype: str = "bfloat16"
    pipeline: dict | None = None  # the pipeline's arguments; None exports a bare transformer
    experts: int = 1
    export: dict = field(default_factory=dict)

    @property
    def model_class(self):
        return getattr(diffusers, MODELS[self.family])


def wan(seed, heads, layers, ffn, config=None, shape=None, **rest):
    """A Wan whose first and last blocks stay unquantized."""
    base = dict(num_attention_heads=heads, attention_head_dim=128, num_layers=layers, ffn_dim=ffn)
    base.update(in_channels=16, out_channels=16, text_dim=64, freq_dim=64, rope_max_seq_len=64)
    keep = ["patch_embedding", "condition_embedder", "proj_out", "blocks.0", f"blocks.{layers - 1}"]
    size = dict(batch=1, frames=2, height=16, width=16, text=24)
    return Spec("wan", seed, base | (config or {}), size | (shape or {}), keep, **rest)


def flux(seed, heads, double, single, guidance=True, config=None, **rest):
    """FLUX.1-dev or, without guidance, schnell, whose final `proj_out` NVIDIA quantizes too."""
    base = dict(num_attention_heads=heads, attention_head_dim=128, in_channels=64)
    base.update(num_layers=double, num_single_layers=single, guidance_embeds=guidance)
    base.update(joint_attention_dim=64, pooled_projection_dim=32, axes_dims_rope=(16, 56, 56))
    keep = ["time_text_embed", "context_embedder", "x_embedder", "norm_out"] + ["proj_out"] * guidance
    size = dict(batch=1, height=8, width=12, text=32)
    return Spec("flux", seed, base | (config or {}), size, keep, preset="nvfp4_fp8_mha", **rest)


def random_weight(name, shape, rng):
    noise = torch.randn(shape, generator=rng)
    if "scale_shift_table" in name:
        return 0.3 * noise
    if name.endswith("bias"):
        return 0.1 * noise
    if noise.ndim == 1:
        return 1 + 0.2 * noise
    # Each layer, row and column has its own gain, so that no two scales agree by accident.
    matrix = noise.flatten(1)
    rows = torch.exp(0.3 * torch.randn(matrix.shape[0], 1, generator=rng))
    columns = torch.exp(0.3 * torch.randn(1, matrix.shape[1], generator=rng))
    gain = 0.5 + 0.5 * torch.rand((), generator=rng)
    if re.search(r"norm\w*\.linear|time_proj|_mod\.1|adaln_proj|time_mod_proj", name):
        gain = gain / 2
    return (matrix * rows * columns * gain / matrix.shape[1] ** 0.5).view(shape)


@torch.no_grad()
def build_model(spec, seed):
    rng = torch.Generator().manual_seed(seed)
    model = spec.model_class(**spec.config)
    for name, parameter in sorted(model.named_parameters()):
        adds_one = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Krea2RMSNorm"
        parameter.copy_(random_weight(name, parameter.shape, rng) - float(adds_one))
    # Only `from_pretrained` leaves Wan's norms and tables in FP32, as users have them.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model.save_pretrained("tiny-random")
        loaded = spec.model_class.from_pretrained("tiny-random", torch_dtype=getattr(torch, spec.dtype))
        return copy.deepcopy(loaded).eval()


def make_inputs(spec, seed):
    """The keyword arguments of one forward call."""
    rng = torch.Generator().manual_seed(seed)
    shape, config, dtype = spec.shape, spec.config, getattr(torch, spec.dtype)
    time = 0.05 + 0.9 * torch.rand(shape["batch"], generator=rng)

    def normal(*size):
        return torch.randn(shape["batch"], *size, generator=rng).to(dtype)

    if spec.family == "wan":
        inputs = dict(
            hidden_states=normal(config["in_channels"], shape["frames"], shape["height"], shape["width"]),
            encoder_hidden_states=normal(shape["text"], config["text_dim"]),
            timestep=(time * 1000).round(),
        )
        if shape.get("image"):
            inputs["encoder_hidden_states_image"] = normal(shape["image"], config["image_dim"])
        if shape.get("per_token_time"):
            per_frame = shape["height"] * shape["width"] // 4
            inputs["timestep"] = inputs["timestep"][:, None].repeat(1, shape["frames"] * per_frame)
            inputs["timestep"][:, :per_frame] = 0  # the given first frame has no noise
        return inputs

    grid = torch.cartesian_prod(*map(torch.arange, (1, shape["height"], shape["width"])))
    inputs = dict(
        hidden_states=normal(len(grid), config["in_channels"]),
        encoder_hidden_states=normal(shape["text"], config["joint_attention_dim"]),
        pooled_projections=normal(config["pooled_projection_dim"]),
        # The model multiplies these by 1000 in its own dtype, which is exact for powers of two.
        timestep=(2.0 ** ((time * 4).floor() - 3)).to(dtype),
        img_ids=grid.float(),
        txt_ids=torch.zeros(shape["text"], 3),
    )
    if config["guidance_embeds"]:
        inputs["guidance"] = torch.full((shape["batch"],), 4.0)
    return inputs


def bare_pipeline(family, scheduler=None, **parts):
    """A pipeline with no text encoder or VAE: it takes embeddings and returns latents."""
    parts = dict(tokenizer=None, text_encoder=None, vae=None) | parts
    if family == "wan":
        flow = dict(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
        scheduler = scheduler or diffusers.UniPCMultistepScheduler(**flow)
        return diffusers.WanPipeline(scheduler=scheduler, **parts)
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler=scheduler, **dict(tokenizer_2=None, text_encoder_2=None) | parts)
