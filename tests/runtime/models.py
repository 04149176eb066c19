"""Our models beside stock ones that hold the same decoded weights."""

import functools
import warnings

import diffusers
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import surgery
from tests.support.gpu import USUAL_MODE
from tests.support.readback import DecodedLinear, read_back
from tests.support.tiny import bare_pipeline

WAN, FLUX = "wan_small_nvfp4", "flux_nvfp4_swizzled"  # the smallest of each family
# A forced back end spares the GPU tests from compiling and timing every tiling.
ON_GPU = dict(device="cuda", dtype=torch.bfloat16, activations=USUAL_MODE, gemm="cublas")


def load(folder, subfolder=None, **options):
    """On the CPU in FP32 with unquantized activations, unless told otherwise."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*runs, but")
        return surgery.load_transformer(
            folder, subfolder, **dict(device="cpu", dtype=torch.float32) | options
        )


@functools.cache
def recorded(folder, prefix):
    tensors = load_file(folder / "expected.safetensors")
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def inputs_of(folder, component="transformer", device="cpu", dtype=torch.float32):
    """The recorded arguments of one call. Positions, and timesteps that were FP32, stay FP32."""
    inputs = recorded(folder, f"{component}.input.")
    return {name: x.to(device, x.dtype if x.dtype == torch.float32 else dtype) for name, x in inputs.items()}


def stock_twin(folder, component="transformer"):
    """The stock FP32 model with the export's weights, decoded by code that shares nothing with ours."""
    path = folder / component if (folder / component).is_dir() else folder
    model, _ = read_back(path, inputs_of(folder, component), swizzled="swizzled" in folder.name)
    for name, module in list(model.named_modules()):
        if isinstance(module, DecodedLinear):
            weight, own = module.weight, module.tensors
            if "svdquant_lora_a" in own:
                weight = weight + own["svdquant_lora_b"].float() @ own["svdquant_lora_a"].float()
            linear = torch.nn.Linear(*reversed(weight.shape))
            linear.weight.data, linear.bias = weight * own.get("pre_quant_scale", 1), module.bias
            model.set_submodule(name, linear)
    return model.requires_grad_(False)


@torch.no_grad()
def run(model, inputs, **extra):
    return model(**inputs, **extra, return_dict=False)[0]


def cosine(first, second):
    return F.cosine_similarity(first.double().cpu().flatten(), second.double().cpu().flatten(), 0).item()


def error(found, expected):
    """The relative L2 error."""
    assert found.shape == expected.shape
    found, expected = found.double().cpu(), expected.double().cpu()
    return ((found - expected).norm() / expected.norm()).item()


def assert_same(found, expected):
    """Equal but for the order of FP32 operations."""
    assert error(found, expected) < 1e-5


def family_of(model):
    return "wan" if isinstance(model, diffusers.WanTransformer3DModel) else "flux"


def pipeline(model, **parts):
    pipe = bare_pipeline(family_of(model), transformer=model, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def prompt(family, batch=1, device="cpu", dtype=torch.float32):
    """The arguments of a short pipeline call that needs no text encoder or VAE."""
    rng = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(batch, *shape, generator=rng).to(device, dtype)

    arguments = dict(prompt_embeds=normal(12, 64), num_inference_steps=3, output_type="latent", generator=rng)
    if family == "wan":
        return arguments | dict(negative_prompt_embeds=normal(12, 64), height=64, width=64, num_frames=5)
    return arguments | dict(pooled_prompt_embeds=normal(32), height=64, width=96)


def generate(pipe, batch=1, **extra):
    model = pipe.transformer
    return pipe(**prompt(family_of(model), batch, pipe._execution_device, model.dtype) | extra)[0]


def lora_for(stock, size=0.01, rank=4, seed=0, only=lambda name: True):
    """A LoRA on every linear in the blocks, each term `size` times as large as the weight."""
    rng, tensors = torch.Generator().manual_seed(seed), {}
    for name, module in stock.named_modules():
        if isinstance(module, torch.nn.Linear) and "blocks." in name and only(name):
            down = torch.randn(rank, module.in_features, generator=rng) / module.in_features**0.5
            up = torch.randn(module.out_features, rank, generator=rng)
            tensors[f"transformer.{name}.lora_A.weight"] = down
            tensors[f"transformer.{name}.lora_B.weight"] = (
                up * size * module.weight.norm() / (up @ down).norm()
            )
    return tensors
