import importlib.util
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import surgery
from surgery import quantize
from surgery.checkpoint.check import check
from surgery.errors import CheckpointError, OptionError, SurgeryError
from tests.support.pipelines import flux_pipeline, wan_pipeline

WEIGHTS = "diffusion_pytorch_model.safetensors"
PROMPTS = ["a red ball", "two blue cats"]
SMALL = dict(height=32, width=32, num_inference_steps=4, max_sequence_length=8)


def latents(pipe, **arguments):
    generator = torch.Generator().manual_seed(7)
    return pipe("a green ring", generator=generator, output_type="latent", **SMALL, **arguments)[0].float()


def packed(tensors):
    return {key.removesuffix(".weight_scale_2") for key in tensors if key.endswith(".weight_scale_2")}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    flux_pipeline().save_pretrained(folder)
    (folder / "LICENSE").write_text("terms")
    (folder / "prompts.txt").write_text("\r\n\r\n".join(PROMPTS), encoding="utf-8-sig")
    return folder


def test_the_command_quantizes_flux(flux, tmp_path):
    out = tmp_path / "öut put"
    flags = [
        "--prompts",
        flux / "prompts.txt",
        "--steps",
        "2",
        "--height",
        "16",
        "--width",
        "16",
        "--device",
        "cpu",
    ]
    spare = ["--ignore", "transformer_blocks.0.ff", "--ignore", "*.proj_mlp", "--keep-export"]
    command = [sys.executable, "-m", "surgery", "quantize", flux, out, *flags, *spare]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["öut put", "öut put.modelopt"]
    assert not [finding for finding in check(out).findings if finding.severity != "note"]
    assert (out / "LICENSE").read_text() == "terms"

    layers = packed(load_file(tmp_path / "öut put.modelopt/transformer" / WEIGHTS))
    assert len(layers) == (14 - 2) + (6 - 1)
    assert {"single_transformer_blocks.0.proj_out", "transformer_blocks.0.ff_context.net.2"} <= layers
    ours = latents(surgery.load_pipeline(out, device="cpu", activations="nvfp4", attention="fp8"))
    stock = latents(flux_pipeline())
    assert not torch.equal(ours, stock)
    assert torch.cosine_similarity(ours.flatten(), stock.flatten(), 0) > 0.99


def test_both_wan_experts_get_the_ranges_of_their_own_denoising_steps(tmp_path):
    experts, seen = ("transformer", "transformer_2"), {}
    stock = wan_pipeline()
    for name in experts:
        block = getattr(stock, name).blocks[3]
        for key, keep in (("ffn.net.2", 0), ("attn1.to_v", 1)):

            def record(_, args, result, key=(name, key), keep=keep):
                seen[key] = max(seen.get(key, 0), (args[0], result)[keep].abs().max().item())

            block.get_submodule(key).register_forward_hook(record)
    calls = [PROMPTS[0], dict(prompt=PROMPTS[1], width=16)]
    arguments = SMALL | dict(num_frames=5, output_type="latent")
    stock(PROMPTS[0], generator=torch.Generator().manual_seed(5), **arguments)
    stock(generator=torch.Generator().manual_seed(6), **arguments | calls[1])

    surgery.quantize_pipeline(wan_pipeline(), tmp_path / "out", calls, seed=5, keep_export=True, **arguments)
    for name in experts:
        tensors = load_file(tmp_path / "out.modelopt" / name / WEIGHTS)
        assert len(packed(tensors)) == 10 and all(layer.startswith("blocks.3.") for layer in packed(tensors))
        assert tensors["blocks.3.ffn.net.2.input_scale"].item() * 2688 == pytest.approx(
            seen[name, "ffn.net.2"]
        )
        assert tensors["blocks.3.attn1.v_bmm_quantizer._amax"].item() == seen[name, "attn1.to_v"]
    ours = latents(surgery.load_pipeline(tmp_path / "out", device="cpu", attention="fp8"), num_frames=5)
    assert torch.cosine_similarity(ours.flatten(), latents(stock, num_frames=5).flatten(), 0) > 0.99


def test_image_to_video_with_offload_keeps_the_vae_in_fp32(flux, tmp_path):
    from PIL import Image

    wan_pipeline(image_to_video=True).save_pretrained(tmp_path / "wan")
    Image.new("RGB", (32, 32), "red").save(tmp_path / "start.png")
    settings = dict(prompts=flux / "prompts.txt", steps=3, height=32, width=32, frames=5, device="cpu")
    with pytest.raises(OptionError, match="needs --image"):
        quantize.quantize_source(tmp_path / "wan", tmp_path / "out", **settings)
    quantize.quantize_source(
        tmp_path / "wan", tmp_path / "out", image=tmp_path / "start.png", offload=True, **settings
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "start.png", "wan"]
    before, after = (load_file(tmp_path / folder / "vae" / WEIGHTS) for folder in ("wan", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads((tmp_path / "out/model_index.json").read_text())["boundary_ratio"] == 0.875


def test_an_expert_that_never_ran_is_an_error(tmp_path):
    with pytest.raises(OptionError, match="reached the transformer_2"):
        quantize.quantize_pipeline(
            wan_pipeline(), tmp_path / "out", PROMPTS, num_frames=1, **SMALL | dict(num_inference_steps=1)
        )
    assert not list(tmp_path.iterdir())


def test_a_failed_conversion_keeps_the_export(tmp_path):
    pipe = flux_pipeline()
    pipe.transformer.proj_out.bias.data[0] = float("nan")  # after the last quantized layer of the only step
    with pytest.raises(SurgeryError, match=r"(?s)proj_out.bias.*export is kept"):
        quantize.quantize_pipeline(pipe, tmp_path / "out", PROMPTS[:1], **SMALL | dict(num_inference_steps=1))
    (kept,) = tmp_path.iterdir()
    assert packed(load_file(kept / "transformer" / WEIGHTS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ignore=["blocks.7"]), "'blocks.7' matches no linear"),
        (dict(ignore=["*"]), "nothing to quantize"),
        (dict(prompts="one prompt"), "must be a list"),
        (dict(prompts=[]), "at least one"),
        (dict(keep_exports=True), "Did you mean 'keep_export'"),
        (dict(recipe="wan"), "does not describe a FluxTransformer2DModel"),
        (dict(out="taken"), "not an earlier output"),
        (dict(out="exported", keep_export=True), "never replaced"),
        (dict(out="full"), "GB is free"),
    ],
)
def test_a_refusal_comes_before_the_pipeline_is_touched(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("taken/notes", "exported.modelopt"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "taken/notes.txt").touch()
    if options.get("out") == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    pipe = flux_pipeline()
    with pytest.raises(SurgeryError, match=message):
        quantize.quantize_pipeline(pipe, **dict(out="out", prompts=PROMPTS) | options)
    assert type(pipe.transformer.x_embedder) is torch.nn.Linear
    assert len(list(tmp_path.iterdir())) == 2


def test_sources_that_cannot_be_calibrated(flux, sample, tmp_path):
    for src, message in ((sample, "already quantized"), (flux / "transformer", "whole pipeline")):
        with pytest.raises(CheckpointError, match=message):
            quantize.quantize_source(src, tmp_path / "out", prompts=flux / "prompts.txt")
    with pytest.raises(SurgeryError, match="overlaps the source"):
        quantize.quantize_source(flux, flux / "out", prompts=flux / "prompts.txt")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (dict(_class_name="FuturePipeline"), "FuturePipeline is not one of diffusers' pipelines"),
        (dict(transformer=["diffusers", "FutureTransformer2DModel"]), "has no class 'FutureTransformer"),
        (dict(transformer=["my_model", "MyTransformer"]), "Code that comes with a checkpoint is never run"),
        (dict(transformer=["diffusers", "UNet2DModel"]), "UNet2DModel is not a transformer"),
        (dict(vae=["diffusers", "FutureAutoencoder"]), "cannot load .*FutureAutoencoder"),
    ],
)
def test_a_source_with_a_class_that_cannot_be_used(flux, tmp_path, entries, message):
    index = shutil.copytree(flux, tmp_path / "src") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | entries))
    with pytest.raises(CheckpointError, match=message):
        quantize.quantize_source(tmp_path / "src", tmp_path / "out", prompts=flux / "prompts.txt")


def test_a_torch_that_modelopt_cannot_use_is_refused_before_anything_is_read(monkeypatch, tmp_path):
    monkeypatch.delattr(torch.jit, "script")
    with pytest.raises(SurgeryError, match=r"cannot be imported with torch .*\[quantize\]"):
        quantize.quantize_source("anything", tmp_path / "out", prompts=tmp_path / "prompts")


@pytest.mark.parametrize("package", ["modelopt", "onnx"])
def test_a_missing_extra_is_named(monkeypatch, tmp_path, package):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == package else real(name))
    with pytest.raises(SurgeryError, match=rf"{package} is not installed.*\[quantize\]"):
        quantize.quantize_source("anything", tmp_path / "out", prompts=tmp_path / "prompts")
