import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import save_file

import surgery
from surgery.cli import main
from tests.hub.conftest import hub  # noqa: F401 (a Hub on loopback)
from tests.support.pipelines import chroma_pipeline, flux_controlnet_pipeline, flux_pipeline, wan_pipeline

SMALL = [
    "--steps",
    "3",
    "--height",
    "32",
    "--width",
    "32",
    "--seed",
    "3",
    "--dtype",
    "float32",
    "--device",
    "cpu",
]
CALL = dict(num_inference_steps=3, height=32, width=32, output_type="pil")
PROMPT = "a red fox"


def with_transformers(pipe, folder, export):
    pipe.save_pretrained(folder)
    for expert in folder.glob("transformer*"):
        shutil.rmtree(expert)
        expert.mkdir()
        for name in ("config.json", "diffusion_pytorch_model.safetensors"):
            shutil.copyfile(export / name, expert / name)
    return folder


@pytest.fixture(scope="module")
def flux(export, tmp_path_factory):
    return with_transformers(
        flux_pipeline(), tmp_path_factory.mktemp("flux"), export("flux_nvfp4") / "transformer"
    )


@pytest.fixture(scope="module")
def wan(export, tmp_path_factory):
    return with_transformers(wan_pipeline(), tmp_path_factory.mktemp("wan"), export("wan21_nvfp4"))


def pixels(path):
    with Image.open(path) as image:
        return np.stack(
            [np.asarray(frame.convert("RGB"), dtype=int) for frame in ImageSequence.Iterator(image)]
        )


def run(checkpoint, out, *flags):
    assert main(["generate", str(checkpoint), PROMPT, "--out", str(out), *SMALL, *map(str, flags)]) == 0
    return out if out.suffix == ".mp4" else pixels(out)


def write_lora(path, layer, seed):
    rng = torch.Generator().manual_seed(seed)
    shapes = {"lora_A": (4, 256), "lora_B": (256, 4)}
    save_file(
        {f"transformer.{layer}.{k}.weight": 0.3 * torch.randn(s, generator=rng) for k, s in shapes.items()},
        path,
    )
    return path


def test_an_image_with_two_loras_is_what_the_pipeline_draws(flux, tmp_path):
    first = write_lora(tmp_path / "first: é.safetensors", "transformer_blocks.0.attn.to_v", 0)
    second = write_lora(tmp_path / "second.safetensors", "single_transformer_blocks.1.attn.to_v", 1)
    ours = run(flux, tmp_path / "new/fox.png", "--lora", first, "--lora", f"{second}:-0.5")

    pipe = surgery.load_pipeline(flux, device="cpu", dtype=torch.float32)
    plain = pipe(PROMPT, generator=torch.Generator().manual_seed(3), **CALL).images[0]
    for name, path in (("a", first), ("b", second)):
        pipe.load_lora_weights(tmp_path, weight_name=path.name, adapter_name=name)
    pipe.set_adapters(["a", "b"], [1.0, -0.5])
    expected = pipe(PROMPT, generator=torch.Generator().manual_seed(3), **CALL).images[0]
    assert np.array_equal(ours[0], expected)
    assert not np.array_equal(ours[0], plain)


def test_each_wan_expert_takes_its_own_lora(wan, tmp_path):
    path = write_lora(tmp_path / "lora.safetensors", "blocks.1.attn1.to_v", 0)
    videos = [
        run(wan, tmp_path / "fox.webp", "--frames", 5, *flags)
        for flags in ([], ["--lora", f"{path}:0"], ["--lora", path], ["--lora-2", path])
    ]
    assert videos[0].shape == (5, 32, 32, 3)
    assert np.array_equal(videos[0], videos[1])
    assert len({video.tobytes() for video in videos}) == 3


def test_an_mp4_has_every_frame(wan, tmp_path):
    import imageio_ffmpeg

    out = run(wan, tmp_path / "fox.mp4", "--frames", 9, "--fps", 3, "--negative-prompt", "blur")
    assert imageio_ffmpeg.count_frames_and_secs(out) == (9, pytest.approx(3, abs=0.4))


@pytest.mark.parametrize("family", ["flux", "ti2v"])
def test_a_starting_image_matters(family, flux, export, tmp_path):
    checkpoint, flags = flux, []
    if family == "ti2v":
        pipe = wan_pipeline()
        pipe = type(pipe)(**pipe.components | {"transformer_2": None}, expand_timesteps=True)
        checkpoint, flags = with_transformers(pipe, tmp_path / "ti2v", export("wan21_nvfp4")), ["--frames", 5]
    results = []
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / "start.png")
        results.append(
            run(
                checkpoint,
                tmp_path / ("out.gif" if flags else "out.jpg"),
                "--image",
                tmp_path / "start.png",
                *flags,
            )
        )
    assert not np.array_equal(*results)


def test_an_unquantized_pipeline_without_a_recipe_draws_too(tmp_path):
    chroma_pipeline().save_pretrained(tmp_path / "chroma")
    flags = ["--format", "nvfp4", "--ignore", "*.attn", "--negative-prompt", "blur"]
    ours = run(tmp_path / "chroma", tmp_path / "fox.png", *flags)
    options = dict(format="nvfp4", ignore=["*.attn"], device="cpu", dtype=torch.float32)
    pipe = surgery.load_pipeline(tmp_path / "chroma", **options)
    expected = pipe(PROMPT, negative_prompt="blur", generator=torch.Generator().manual_seed(3), **CALL)
    assert np.array_equal(ours[0], expected.images[0])


def test_a_hub_id_is_fetched_only_once_the_flags_are_sound(hub, tmp_path, capsys):  # noqa: F811
    flux_pipeline().save_pretrained(tmp_path / "flux")
    hub.publish("owner/flux", tmp_path / "flux", branch="v2", access="private")
    flags = ["--format", "fp8", "--revision", "v2", "--token", hub.TOKEN, "--cache-dir", "hub"]
    assert main(["generate", "owner/flux", PROMPT, "--out", "fox.png", "--frames", "5", *flags]) == 2
    assert "does not take --frames" in capsys.readouterr().err
    assert not list(Path("hub").rglob("*.safetensors"))
    ours = run("owner/flux", tmp_path / "fox.png", *flags)
    assert np.array_equal(ours, run(tmp_path / "flux", tmp_path / "fox.png", "--format", "fp8"))


def test_single_files_draw_with_a_base_as_their_conversion_does(hub, tmp_path, capsys):  # noqa: F811
    pipe = wan_pipeline(blocks=1)
    pipe.save_pretrained("base")
    for name, expert in (("high", pipe.transformer_2), ("low", pipe.transformer)):
        save_file(expert.state_dict(), f"{name}.safetensors")
    hub.publish("lab/base", Path("base"))
    hub.publish("fan/files", {"high.safetensors": Path("high.safetensors").read_bytes()}, branch="v2")
    assert main(["generate", "high.safetensors", PROMPT, "--out", "fox.webp"]) == 1
    assert "needs --base" in capsys.readouterr().err

    source = [
        "--format",
        "fp8",
        "--base",
        "lab/base",
        "--transformer-2",
        "low.safetensors",
        "--revision",
        "v2",
    ]
    out, call = tmp_path / "fox.webp", ["--frames", 5, "--guidance", 1]
    ours = run("fan/files/high.safetensors", out, *source, *call)
    assert not any(name.startswith("transformer") and name.endswith(".safetensors") for name in hub.fetched)
    assert main(["check", "fan/files/high.safetensors", *source]) == 0
    assert main(["convert", "fan/files/high.safetensors", "whole", *source]) == 0
    assert np.array_equal(ours, run("whole", out, *call))
    assert not np.array_equal(ours, run("base", out, "--format", "fp8", *call))


def test_a_control_image_matters(tmp_path):
    flux_controlnet_pipeline().save_pretrained(folder := tmp_path / "pipe")
    flags = ["--format", "fp8", "--control-image", tmp_path / "control.png"]
    results = []
    for colour in ("black", "white"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / "control.png")
        results.append(run(folder, tmp_path / "fox.png", *flags))
    assert not np.array_equal(*results)


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_offload_changes_nothing(family, device, request, tmp_path):
    checkpoint = request.getfixturevalue(family)
    flags = ["--device", device, "--dtype", "bfloat16", *["--frames", 5] * (family == "wan")]
    out = tmp_path / ("fox.png" if family == "flux" else "fox.webp")
    resident = run(checkpoint, out, *flags)
    for kind in ("model", "group"):
        assert np.array_equal(run(checkpoint, out, *flags, "--offload", kind), resident), kind
    if device == "cuda":  # a decoder whose layers are offloaded one by one is the stock one
        resident = run(checkpoint, out, *flags, "--decoder", "stock")
        assert np.array_equal(run(checkpoint, out, *flags, "--offload", "sequential"), resident)


def test_two_ranks_draw_what_one_does(wan, tmp_path):
    flags = ["--frames", "5"]
    # diffusers divides by the number of accelerators, even for a mesh of CPUs.
    (tmp_path / "rank.py").write_text(
        "import sys, torch\nfrom surgery.cli import main\n"
        "torch.accelerator.device_count = lambda: 1\nsys.exit(main(['generate', *sys.argv[1:]]))\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    script = [tmp_path / "rank.py", wan, PROMPT, "--out", tmp_path / "two.webp", *SMALL, *flags]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, *script], env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    one = run(wan, tmp_path / "one.webp", *flags)
    assert np.abs(pixels(tmp_path / "two.webp") - one).max() <= 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora", "other.safetensors"], "has no weights for"),
        (["--lora", "narrow.safetensors"], "narrow.safetensors does not fit FluxTransformer2DModel"),
    ],
)
def test_a_lora_for_another_model_is_one_message(flux, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    save_file({"unet.down.lora_A.weight": torch.zeros(1, 1)}, "other.safetensors")
    write_lora("narrow.safetensors", "transformer_blocks.0.ff.net.0.proj", 0)
    assert main(["generate", str(flux), PROMPT, "--out", "fox.png", *SMALL, *flags]) != 0
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("fox.*"))


def test_a_size_that_the_pipeline_refuses_is_one_message(wan, tmp_path, capsys):
    flags = [*SMALL, "--height", "24", "--frames", "1"]
    assert main(["generate", str(wan), PROMPT, "--out", str(tmp_path / "fox.png"), *flags]) == 2
    assert "WanPipeline refused the call: `height`" in capsys.readouterr().err


def test_one_frame_is_a_picture_and_an_idle_negative_prompt_is_named(wan, tmp_path, capsys):
    flags = ["--frames", 1, "--guidance", 1, "--negative-prompt", "blur"]
    assert run(wan, tmp_path / "fox.png", *flags).shape == (1, 32, 32, 3)
    assert "--negative-prompt had no effect" in capsys.readouterr().err
