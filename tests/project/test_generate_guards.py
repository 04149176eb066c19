"""`surgery generate` around its pipeline: what it refuses before loading, and how it writes and fails.

A checkpoint here is an index alone, and a function stands for the loaded pipeline.
"""

import importlib.util
import json
import os
import resource
import stat
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.pipelines.ltx2.pipeline_output import LTX2PipelineOutput
from PIL import Image
from safetensors.torch import save_file

from surgery.calls import call_arguments
from surgery.checkpoint.files.staging import DestinationError
from surgery.cli import main
from surgery.errors import OptionError
from surgery.generate import command, output
from surgery.generate.pipelines import Outline, read_outline

COLOURS = ("red", "green", "blue")
FRAMES = [Image.new("RGB", (24, 8), colour) for colour in COLOURS]


def write_index(kind, **entries):
    index = {"_class_name": kind, "transformer": ["diffusers", "AnyTransformer"]} | entries
    Path("pipe").mkdir(exist_ok=True)
    Path("pipe/model_index.json").write_text(json.dumps(index))


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    """Runs the command on a pipeline of the class `kind`, and returns its status and its messages."""
    monkeypatch.chdir(tmp_path)

    def run(kind, flags, draw=None, **entries):
        write_index(kind, **entries)
        monkeypatch.setattr(command, "load_pipeline", lambda *_, **__: draw or pytest.fail("It loaded."))
        try:
            status = main(["generate", "pipe", "a red fox", "--device", "cpu", *flags.split()])
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("FluxPipeline", "--out fox.txt", "ending in one of .png"),
        ("FluxPipeline", "--out fox.mp4", "since FluxPipeline draws a picture"),
        ("WanPipeline", "--out fox.png", "since WanPipeline draws a video"),
        ("LattePipeline", "--out fox.png", "since LattePipeline draws a video"),
        ("FluxPipeline", "--out folder.png", "not a file that can be replaced"),
        ("FluxPipeline", "--out start.png/fox.png", "cannot be written: Not a directory"),
        ("FluxPipeline", f"--out new/{'x' * 300}.png", "cannot be written: File name too long"),
        ("FluxPipeline", "--fps 8", "does not take --fps"),
        ("FluxPipeline", "--frames 5", "does not take --frames"),
        ("FluxPipeline", "--negative-prompt blur", "would ignore --negative-prompt"),
        ("FluxPipeline", "--negative-prompt \udcff", "bytes that are not text"),
        ("FluxPipeline", "--guidance nan", "expected a finite number"),
        ("FluxPipeline", f"--seed {2**64}", "fits 64 bits"),
        ("FluxPipeline", "--image absent.png", "absent.png cannot be read"),
        ("FluxPipeline", "--image broken.safetensors", "cannot be read"),
        ("FluxPipeline", "--control-image start.png", "does not take --control-image"),
        ("PixArtAlphaPipeline", "--image start.png", "does not take --image"),
        ("WanPipeline", "--out fox.gif --image start.png", "does not take --image"),
        ("HunyuanVideo15Pipeline", "--out fox.gif --image start.png", "does not take --image"),
        ("WanImageToVideoPipeline", "--out fox.gif", "needs --image"),
        ("FluxPipeline", "--lora absent.safetensors", "does not exist"),
        ("FluxPipeline", "--lora start.png", "not a safetensors file"),
        ("FluxPipeline", "--lora broken.safetensors", "broken.safetensors"),
        ("FluxPipeline", "--lora nan.safetensors", "lora_A.weight"),
        ("FluxPipeline", "--arg num_images_per_prompt=2", "--out holds one result"),
        ("FluxPipeline", "--lora lora.safetensors:inf", "not FILE or FILE:STRENGTH"),
        ("FluxPipeline", "--lora-2 lora.safetensors", "no transformer_2"),
        ("PixArtAlphaPipeline", "--lora lora.safetensors", "cannot load a LoRA"),
        ("FluxPipeline", "--offload sequential", "needs a GPU"),
        ("FluxPipeline", "--offload model --cuda-graph", "cannot go with --offload"),
        ("StableAudioPipeline", "", "draws no picture or video"),
        ("FuturePipeline", "", "FuturePipeline, which diffusers"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_a_mistake_is_refused_before_loading(generate, kind, flags, message):
    Path("folder.png").mkdir()
    Path("broken.safetensors").write_text("no tensors")
    save_file({"lora_A.weight": torch.zeros(1, 1)}, "lora.safetensors")
    save_file({"lora_A.weight": torch.full((1, 1), torch.nan)}, "nan.safetensors")
    FRAMES[0].save("start.png")
    before = set(os.listdir())
    status, printed = generate(kind, f"--out new/fox.png {flags}")
    assert status in (1, 2) and message in printed
    assert set(os.listdir()) == before | {"pipe"}


@pytest.mark.parametrize(("component", "name"), [("text_encoder", "text encoder"), ("vae", "VAE")])
def test_a_pipeline_saved_without_a_component_is_refused(generate, component, name):
    status, printed = generate("FluxPipeline", "--out fox.png", **{component: [None, None]})
    assert status == 2 and f"has no {name}" in printed


def test_a_missing_extra_is_named_before_loading(generate, monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "imageio" else real(name))
    status, printed = generate("WanPipeline", "--out fox.mp4")
    assert status == 2 and "MP4 needs the video extra" in printed


@pytest.mark.parametrize(
    ("kind", "twin"),
    [
        ("QwenImagePipeline", "QwenImageImg2ImgPipeline"),
        ("LTX2Pipeline", "LTX2ImageToVideoPipeline"),
        ("Flux2Pipeline", "Flux2Pipeline"),
    ],
)
def test_an_image_finds_the_class_that_takes_it(tmp_path, monkeypatch, kind, twin):
    monkeypatch.chdir(tmp_path)
    write_index(kind)
    assert read_outline("pipe", from_image=True).kind is getattr(diffusers, twin)


def test_a_model_that_fails_in_the_twin_is_one_message(generate, monkeypatch):
    monkeypatch.setattr(Outline, "adopt", lambda _, pipe: pipe)
    FRAMES[0].save("start.png")
    flags = "--out fox.gif --image start.png"
    status, printed = generate("CogVideoXPipeline", flags, lambda **_: torch.ones(2) + torch.ones(3))
    assert status == 1 and "cannot start from --image. The size of tensor" in printed


def test_guidance_goes_where_the_pipeline_heeds_it():
    assert call_arguments(diffusers.FluxPipeline, guidance=2.0) == {"guidance_scale": 2.0}
    both = call_arguments(diffusers.QwenImagePipeline, guidance=2.0, negative_prompt=" ")
    assert both == {"true_cfg_scale": 2.0, "negative_prompt": " "}
    for settings in ({"guidance": 2.0}, {"guidance": 1.0, "negative_prompt": "blur"}):
        with pytest.raises(OptionError, match="--negative-prompt"):
            call_arguments(diffusers.QwenImagePipeline, **settings)


def test_a_video_takes_its_pipelines_rate_and_lost_sound_is_named(generate):
    result = LTX2PipelineOutput(frames=[FRAMES], audio=torch.zeros(1, 8))
    status, printed = generate("LTXPipeline", "--out fox.gif", lambda **_: result)
    assert status == 0 and "also made sound" in printed
    with Image.open("fox.gif") as video:
        assert (video.n_frames, video.info["duration"]) == (3, 40)


def test_nan_is_not_written_as_black(generate):
    def draw(**_):
        return (VaeImageProcessor().postprocess(torch.full((1, 3, 8, 8), torch.nan)),)

    status, printed = generate("FluxPipeline", "--out fox.png", draw)
    assert status == 1 and "drew NaN" in printed and not Path("fox.png").exists()


def test_a_result_without_pictures_is_one_message(generate):
    status, printed = generate("FluxPipeline", "--out fox.png", lambda **_: (torch.zeros(1, 3, 8, 8),))
    assert status == 1 and "returned no picture" in printed


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("", "Try --offload model, or"),
        ("--cuda-graph", "Try --offload model in place of --cuda-graph"),
        ("--offload model", "Try --offload group, or"),
        ("--offload group", "Try --offload sequential, or"),
    ],
)
@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_running_out_of_memory_names_the_next_offload(generate, monkeypatch, flags, advice, error):
    def draw(**_):
        raise error

    monkeypatch.setattr(command, "enable_offload", lambda *_: None)
    Path("fox.png").write_text("earlier")
    status, printed = generate("FluxPipeline", f"--out fox.png {flags}", draw)
    assert status == 1 and f"ran out of memory. {advice}" in printed
    assert Path("fox.png").read_text() == "earlier"


@pytest.mark.parametrize("name", ["fox.png", "fox.gif", "fox.webp", "fox.mp4"])
def test_a_write_that_fails_halfway_keeps_the_earlier_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # the limit would cut short what an import caches
    noise = np.random.default_rng(0).integers(0, 256, (3, 128, 128, 3), dtype=np.uint8)
    (out := tmp_path / name).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # as a full disk would, for ffmpeg too
    try:
        with pytest.raises(DestinationError, match="Cannot write"):
            output.write(list(map(Image.fromarray, noise)), out, fps=8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "earlier"


def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path):
    (private := tmp_path / "private").touch(mode=0o600)
    (link := tmp_path / "fox.PNG").symlink_to(private)
    output.write(FRAMES[:1], link, fps=8)
    assert link.is_symlink() and stat.S_IMODE(private.stat().st_mode) == 0o600
    assert private.read_bytes().startswith(b"\x89PNG")


def test_an_mp4_is_not_stretched(tmp_path):
    output.write(FRAMES, tmp_path / "fox.mp4", fps=8)
    header, *frames = importlib.import_module("imageio_ffmpeg").read_frames(tmp_path / "fox.mp4")
    assert (header["size"], len(frames)) == ((24, 8), 3)
