"""Whole models against what ModelOpt's exports decode to, and the trained sample against its pictures."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import surgery
from surgery import formats
from surgery.ops.activation import activation
from surgery.ops.records import Store
from surgery.ops.store import dequantize
from tests.runtime.models import assert_same, cosine, error, inputs_of, load, recorded, run, stock_twin

FOLDERS = [
    *("wan21_nvfp4", "wan22_nvfp4", "wan_i2v", "wan_ti2v", "flux_nvfp4", "flux_schnell"),
    *(f"flux_nvfp4_{kind}" for kind in ("fp8attn", "svdquant", "swizzled")),
    *(
        f"wan_small_{kind}"
        for kind in ("nvfp4", "sharded", "header", "padded", "swizzled", "sharded_swizzled")
    ),
    *(f"wan_small_{kind}" for kind in ("awq", "mixed", "fp8", "fp16", "fp8attn")),
    *(f"wan_small_nvfp4_modelopt{release}" for release in ("0.42", "0.44")),
]
CASES = [(name, "transformer") for name in FOLDERS] + [("wan22_nvfp4", "transformer_2")]


@pytest.mark.parametrize(("name", "component"), CASES)
def test_readback(export, name, component):
    folder = export(name)
    subfolder = None if component == "transformer" else component
    model = load(folder, subfolder, activations="nvfp4", attention="fp8" if "fp8attn" in name else "bf16")
    expected = recorded(folder, f"{component}.output.")["readback_fp32"]
    # FP8 attention turns a last-bit difference in Q or K into a flipped code.
    required = 0.9995 if name == "flux_nvfp4_fp8attn" else 0.9999
    for options in ({}, dict(share_quantization=False, mlp_gelu="0"), dict(fuse=False)):
        surgery.configure(model, **options)
        assert cosine(run(model, inputs_of(folder, component)), expected) >= required, options


@pytest.mark.parametrize("name", ["wan21_nvfp4", "wan_small_nvfp4", "flux_nvfp4"])
def test_readback_fails_without_activation_quantization(export, name):
    found = run(load(export(name), activations="bf16"), inputs_of(export(name)))
    assert cosine(found, recorded(export(name), "transformer.output.")["readback_fp32"]) < 0.9999


@pytest.mark.parametrize(("name", "component"), CASES)
def test_probes(export, name, component):
    """One layer's weight and quantized input, as ModelOpt's own modules held them."""
    probes = recorded(export(name), f"{component}.probe.")
    path = next(iter(probes)).rpartition(".")[0]
    x, quantized, weight = (probes[f"{path}.{key}"] for key in ("input", "input_qdq", "weight_qdq"))
    subfolder = None if component == "transformer" else component
    linear = load(export(name), subfolder, activations="nvfp4", dtype=x.dtype).get_submodule(path)
    packed = linear.pieces[0][0] if hasattr(linear, "pieces") else linear

    decoded = linear.decode()
    if packed.weights.smoothing:
        decoded = decoded / formats.from_bits(packed.smoothing_bits)
    if packed.weights.rank:
        decoded = decoded - packed.low_rank_up.float() @ packed.low_rank_down.float()
    assert ((decoded - weight).abs() <= weight.abs() / 128 + 1e-6).float().mean() >= 0.995

    form, factor = packed.weights.input_format("nvfp4")
    # SVDQuant smooths before the point at which the probe was taken; AWQ, after it.
    smoothing = None if packed.weights.rank else packed.smoothing_bits
    ours = dequantize(
        activation(x, Store(form, packed.input_scale_bits, factor), smoothing=smoothing), x.shape[-1]
    )
    equal = (ours - quantized).abs() <= quantized.abs() / 128
    if (
        packed.weights.format == "fp8"
    ):  # there ModelOpt multiplies by a reciprocal, which breaks ties otherwise
        equal |= ((ours + quantized) / 2 - x).abs() <= x.abs() / 256
    assert equal.float().mean() >= 0.995


@pytest.mark.parametrize(
    "name",
    [
        "wan_i2v",
        "wan_ti2v",
        "wan_small_awq",
        "wan_small_mixed",
        "flux_nvfp4",
        "flux_nvfp4_svdquant",
        "flux_schnell",
    ],
)
def test_without_activation_quantization_it_is_the_stock_model(export, name):
    model, inputs = load(export(name)), inputs_of(export(name))
    expected = run(stock_twin(export(name)), inputs)
    assert_same(run(model, inputs), expected)
    surgery.configure(model, fuse=False)
    assert_same(run(model, inputs), expected)
    surgery.configure(model, fuse=True, activations="fp8")
    assert 1e-3 < error(run(model, inputs), expected) < 0.06  # E4M3 rounds by about 3%


def sample_psnr(sample, device, dtype, **options):
    pipe = surgery.load_pipeline(sample, device=device, dtype=dtype, attention_min_tokens=0, **options)
    pipe.set_progress_bar_config(disable=True)
    record = load_file(sample / "samples.safetensors", device=device)
    text = record["prompt_embeds"]
    found = pipe(
        prompt_embeds=text.to(dtype),
        pooled_prompt_embeds=text.mean(1).to(dtype),
        latents=record["latents"].to(dtype),
        height=256,
        width=256,
        num_inference_steps=16,
        output_type="latent",
    ).images
    # The latents are the pictures' pixels, in [-1, 1], in another order.
    psnr = (10 * torch.log10(4 / F.mse_loss(found.float(), record["unquantized"].float()))).item()
    print(f"PSNR {psnr:.2f} dB on {device} in {dtype} with {options}")
    return psnr


@pytest.mark.parametrize(
    ("activations", "attention", "required"),
    [
        ("nvfp4", "bf16", 33),
        ("fp8", "bf16", 33),
        ("bf16", "bf16", 33),
        ("fp8", "fp8", 32),
        ("fp8", "int8", 33),
    ],
)
def test_sample_quality(sample, device, activations, attention, required):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    assert sample_psnr(sample, device, dtype, activations=activations, attention=attention) >= required


@pytest.mark.gpu
def test_sample_quality_in_fp16(sample):
    assert sample_psnr(sample, "cuda", torch.float16, gemm="triton") >= 33
