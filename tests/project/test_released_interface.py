"""All that release 0.1.0 (commit 6b0e760) offered its users still works, and gives the same numbers.

This file uses that interface alone, and passes on that commit. Later releases may add to the
interface, so a failure here is mended in the package and not in this file.
"""

import importlib
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import surgery
from tests.hub.conftest import hub  # noqa: F401 (a Hub on loopback, and a temporary current folder)
from tests.project import released_numbers as numbers
from tests.project import released_offer as offer
from tests.project.released_numbers import are_the_same, errors, load
from tests.support.pipelines import flux_pipeline, wan_pipeline

ROOT = Path(__file__).resolve().parents[2]
EXPORT = numbers.DATA / "exports" / "wan_small_nvfp4_modelopt0.44"
SAMPLE = numbers.CHECKPOINTS["shapes-flux"]
WEIGHTS = "diffusion_pytorch_model.safetensors"


def start(command_line, *paths):
    """Runs `surgery` or a script in this process, and returns its status. `{}` stands for a path."""
    rest = iter(paths)
    argv = [str(next(rest)) if word == "{}" else word for word in command_line.split()]
    search = [str(ROOT / "scripts"), *sys.path]
    with mock.patch.multiple(sys, argv=argv, path=search), mock.patch.dict(os.environ):
        try:
            if argv[0] == "surgery":
                runpy.run_module("surgery", run_name="__main__")
            else:
                runpy.run_path(str(ROOT / argv[0]), run_name="__main__")
        except SystemExit as end:
            return end.code or 0
    return 0


@pytest.fixture
def run(capsys):
    def printed(command_line, *paths, status=0):
        capsys.readouterr()
        found, output = start(command_line, *paths), capsys.readouterr()
        assert found == status, output
        return output.out

    return printed


@pytest.fixture(scope="module")
def models():
    return {name: load(name) for name in numbers.CHECKPOINTS}


def configured(model, **options):
    surgery.configure(model, **offer.DEFAULTS | options)
    return model


# The same numbers


@pytest.mark.parametrize(("name", "mode", "attention"), numbers.SETTINGS)
def test_each_mode_gives_the_releases_numbers(name, mode, attention):
    found = errors(load(name, activations=mode, attention=attention), name, mode, attention)
    assert are_the_same(found), found


@pytest.mark.parametrize("options", offer.SAME_NUMBERS, ids=str)
@pytest.mark.parametrize("name", ["wan", "flux", "shapes-flux"])
def test_options_that_kept_the_numbers_still_do(models, name, options):
    for mode in ["fp8"] if "weights" in options else numbers.MODES:
        found = errors(configured(models[name], activations=mode, **options), name, mode)
        assert are_the_same(found), (mode, found)


def test_the_attention_threshold_is_for_gpus_alone(models):
    for least in (0, 10_000):
        model = configured(models["wan"], activations="fp8", attention="int8", attention_min_tokens=least)
        assert are_the_same(errors(model, "wan", "fp8", "int8"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["wan", "flux"])
def test_16_bit_models_are_within_their_rounding(name, dtype):
    model = load(name, dtype=dtype)
    assert errors(model, name, "bf16", dtype=dtype).median() < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("mode", numbers.MODES)
def test_the_comparison_notices_a_small_fault(mode):
    model = load("wan", activations=mode)
    model.blocks[1].register_forward_hook(lambda block, args, out: args[0] + 1.002 * (out - args[0]))
    assert not are_the_same(errors(model, "wan", mode))


def test_the_comparison_tells_the_settings_apart(models):
    next_mode = {"nvfp4": "fp8", "fp8": "bf16", "bf16": "nvfp4"}
    for name, mode, attention in numbers.SETTINGS:
        other = (
            next_mode[mode] if attention == "bf16" else mode
        )  # so either the mode or the attention differs
        assert not are_the_same(errors(configured(models[name], activations=other), name, mode, attention))


# Python


def test_the_exported_names():
    assert {*offer.ERRORS, *offer.FUNCTIONS} <= set(surgery.__all__) <= set(dir(surgery))
    assert re.match(r"\d+\.\d+", surgery.__version__)
    for name, base in offer.ERRORS.items():
        error = getattr(surgery, name)
        assert issubclass(error, base) and issubclass(error, surgery.SurgeryError)
        assert getattr(surgery.errors, name) is error


@pytest.mark.parametrize("released", offer.SIGNATURES, ids=lambda function: function.__name__)
def test_a_function_takes_what_it_took(released):
    module = importlib.import_module(offer.MODULES.get(released.__name__, "surgery"))
    old, new = (inspect.signature(f).parameters for f in (released, getattr(module, released.__name__)))
    for place, (name, was) in enumerate(old.items()):
        if was.kind is was.VAR_KEYWORD:
            assert any(now.kind is now.VAR_KEYWORD for now in new.values())
            continue
        assert new[name].default == was.default, name
        assert new[name].kind in (was.kind, was.POSITIONAL_OR_KEYWORD), name
        assert was.kind is was.KEYWORD_ONLY or list(new)[place] == name
    for name, now in new.items():
        assert name in old or now.kind is now.VAR_KEYWORD or now.default is not now.empty, name


def test_the_defaults():
    model = load("flux")
    report = surgery.explain(model)
    assert type(model) is diffusers.FluxTransformer2DModel
    assert are_the_same(errors(model, "flux", "bf16"))  # what "auto" means on a CPU
    assert "replay_launches: on, 0 of 2 blocks recorded" in report
    assert surgery.explain(configured(model)) == report
    assert surgery.explain(load("flux", **offer.DEFAULTS)) == report


@pytest.mark.parametrize("name", offer.DEFAULTS)
def test_a_bad_value_is_refused_by_name(models, name):
    with pytest.raises(surgery.OptionError, match=name):
        surgery.configure(models["wan"], **{name: "no-such-value"})


@pytest.mark.parametrize(("ours", "other", "value", "opposite", "option"), offer.VARIABLES)
def test_an_environment_variable_sets_its_option(monkeypatch, ours, other, value, opposite, option):
    default, changed = surgery.explain(load("flux")), surgery.explain(load("flux", **option))
    assert changed != default
    for name in (ours, other):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert surgery.explain(load("flux")) == changed
            assert surgery.explain(load("flux", **offer.DEFAULTS)) == default  # an argument wins
    monkeypatch.setenv(ours, opposite)
    monkeypatch.setenv(other, value)
    assert surgery.explain(load("flux")) == default


@pytest.mark.parametrize(
    ("variable", "folder"),
    [("SURGERY_CACHE", "."), ("XDG_CACHE_HOME", "dit-surgery"), ("HOME", ".cache/dit-surgery")],
)
def test_where_the_cache_is(monkeypatch, tmp_path, variable, folder):
    for name in ("SURGERY_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    surgery.load_transformer(EXPORT, device="cpu")
    assert list((tmp_path / folder / "converted").rglob("*.safetensors"))


def test_diffusers_opens_and_saves_a_checkpoint():
    source = numbers.CHECKPOINTS["wan"]
    diffusers.WanTransformer3DModel.from_pretrained(source, torch_dtype=torch.float32).save_pretrained(
        "saved"
    )
    model = surgery.load_transformer("saved", device="cpu", dtype=torch.float32, activations="fp8")
    assert are_the_same(errors(model, "wan", "fp8"))


def test_check_and_convert_as_functions():
    from surgery.checkpoint.check import check
    from surgery.checkpoint.convert import convert

    assert check(SAMPLE, quick=True, progress=False).ok
    report = convert(SAMPLE, "out", recipe="flux", shard_bytes=2_000_000)
    assert report.ok and report.path.name == "out" and report.transformers[0].family == "flux"
    assert len(list(Path("out/transformer").glob("*.safetensors"))) > 1
    pipe = surgery.load_pipeline(
        "out", device="cpu", torch_dtype=torch.float32, activations="nvfp4", vae=None
    )
    assert type(pipe) is diffusers.FluxPipeline and "nvfp4" in surgery.explain(pipe)
    assert are_the_same(errors(pipe.transformer, "shapes-flux", "nvfp4"))
    assert [finding.severity for finding in check("missing").findings] == ["fault"]
    with pytest.raises(surgery.CheckpointError):
        convert("missing", "other")


# Commands and scripts


@pytest.mark.parametrize("command", offer.HELP)
def test_the_help_lists_what_it_did(run, command):
    assert set(offer.HELP[command].split()) <= set(re.findall(r"[\w-]+", run(f"{command} --help")))


def test_the_named_files_and_extras_are_there():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["name"] == "dit-surgery" and "surgery" in project["scripts"]
    assert set(offer.EXTRAS) <= set(project["optional-dependencies"])
    assert [name for name in offer.FILES if not (ROOT / name).is_file()] == []
    assert [name for name in offer.EXECUTABLES if not os.access(ROOT / name, os.X_OK)] == []


def test_the_command_in_a_process_of_its_own():
    done = subprocess.run([sys.executable, "-m", "surgery", "--version"], capture_output=True, text=True)
    assert done.stdout == f"dit-surgery {surgery.__version__}\n"


def test_check_convert_and_inspect(run):
    report = json.loads(run("surgery check {} --json --quiet", EXPORT))
    assert report["ok"] and {"layout", "sizes"} <= report["transformers"][0].keys()
    [fault] = json.loads(run("surgery check ./missing --json", status=1))["findings"]
    assert {"severity", "file", "tensor", "cause", "remedy"} <= fault.keys()
    run("surgery check", status=2)

    run("surgery convert {} out -q --recipe wan", EXPORT)
    run("surgery convert {} out", EXPORT, status=1)
    assert "attn1.to_qkv" in run("surgery inspect out")
    Path("own.toml").write_text('family = "wan"\nignore = ["*.ffn.net.2"]\nmerge = {}\n')
    assert json.loads(run("scripts/convert.py {} out --force --json --recipe own.toml", EXPORT))["ok"]
    plan = json.loads(run("surgery inspect out --json"))["transformers"][0]["plan"]
    layers = {layer["name"]: layer for layer in plan["layers"]}
    assert layers["blocks.1.attn1.to_q"]["quantize_input"]
    assert not layers["blocks.1.ffn.net.2"]["quantize_input"]


def test_the_flags_for_a_single_file(run):
    shutil.copy(EXPORT / WEIGHTS, "single.safetensors")
    config, converted = EXPORT / "config.json", {}
    for nibbles in ("low", "high"):
        flags = f"--config {{}} --nibbles {nibbles} --scales linear"
        run(f"surgery convert single.safetensors {nibbles} {flags}", config)
        converted[nibbles] = load_file(f"{nibbles}/{WEIGHTS}")["blocks.1.ffn.net.2.codes"]
    assert torch.equal(converted["high"], (converted["low"] << 4) | (converted["low"] >> 4))
    reading = {"config": config, "nibbles": "high", "scales": "linear"}
    model = surgery.load_transformer("single.safetensors", device="cpu", **reading)
    assert torch.equal(model.state_dict()["blocks.1.ffn.net.2.codes"], converted["high"])

    tensors = load_file(EXPORT / WEIGHTS)
    tensors["blocks.1.ffn.net.2.weight_scale"].view(torch.uint8)[0, 0] = 0x7F  # NaN
    save_file(tensors, "nan.safetensors")
    run("surgery check nan.safetensors --config {} --nibbles low", config, status=1)
    run("surgery check nan.safetensors --config {} --nibbles low --repair", config)


def test_the_hubs_options(run, hub):  # noqa: F811
    hub.publish("owner/name", SAMPLE, branch="v2", access="private")
    command = "surgery check owner/name --revision v2 --subfolder transformer --cache-dir hub"
    run(command, status=1)
    run(f"{command} --token {hub.TOKEN}")
    hub.requests.clear()
    for flag in ("--offline", "--local-files-only"):
        run(f"{command} {flag}")
    options = {"revision": "v2", "cache_dir": "hub", "device": "cpu", "dtype": torch.float32}
    model = surgery.load_transformer("owner/name", "transformer", local_files_only=True, **options)
    assert not hub.requests and are_the_same(errors(model, "shapes-flux", "bf16"))
    pipe = surgery.load_pipeline("owner/name", token=hub.TOKEN, **options)
    assert are_the_same(errors(pipe.transformer, "shapes-flux", "bf16"))


def test_doctor(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU's self-test is not cheap
    assert surgery.__version__ in run("surgery doctor")
    run("surgery doctor --arch sm_90a sm_1", status=2)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A FLUX pipeline from the function, and a Wan 2.2 one from the command beside its original."""
    folder = tmp_path_factory.mktemp("quantized")
    prompts = ["a red ball", {"prompt": "two blue cats", "width": 32}]
    call = {"height": 16, "width": 16, "num_inference_steps": 1, "max_sequence_length": 8}
    options = {"ignore": ["*.proj_mlp"], "keep_export": True, "force": True, "recipe": "flux", "seed": 1}
    assert surgery.quantize_pipeline(flux_pipeline(), folder / "flux", prompts, **options, **call).ok

    wan_pipeline().save_pretrained(folder / "original")
    (folder / "prompts.txt").write_text("a red ball\r\n\r\n", encoding="utf-8-sig")
    command = (
        "surgery quantize {} {} --prompts {} --ignore *.ffn.net.2 --keep-export --force --recipe wan "
        "--steps 4 --height 16 --width 16 --frames 1 --guidance 1 --seed 1 --device cpu --offline"
    )
    assert start(command, folder / "original", folder / "wan", folder / "prompts.txt") == 0
    return folder


@pytest.mark.parametrize(("name", "spared"), [("flux", "proj_mlp"), ("wan", "ffn.net.2")])
def test_quantize(quantized, name, spared):
    packed = [key for key in load_file(quantized / name / "transformer" / WEIGHTS) if key.endswith(".codes")]
    assert packed and not any(spared in key for key in packed)
    assert (quantized / f"{name}.modelopt" / "model_index.json").is_file()


def test_verify(run, quantized):
    flags = "--device cpu --activations nvfp4 --attention fp8 --gemm fixed --subfolder transformer_2"
    command = f"surgery verify {{}} {flags} --tokens 4 --reference {{}} --top 3 --plot layers.png"
    assert "agree" in run(command, quantized / "wan", quantized / "original")
    assert Path("layers.png").read_bytes().startswith(b"\x89PNG")
    save_file(numbers.inputs_of("flux"), "step.safetensors")
    command = "surgery verify {} --device cpu --inputs step.safetensors --json"
    assert json.loads(run(command, numbers.CHECKPOINTS["flux"]))["ok"]


def write_lora(path, layer, width):
    rng = torch.Generator().manual_seed(0)
    shapes = {"lora_A": (4, width), "lora_B": (width, 4)}
    factors = {name: torch.randn(shape, generator=rng) for name, shape in shapes.items()}
    save_file({f"transformer.{layer}.{name}.weight": x for name, x in factors.items()}, path)


def test_generate_draws_what_the_pipeline_does(run, quantized):
    flags = "--steps 2 --height 16 --width 16 --guidance 2 --seed 3 --device cpu --dtype float32"
    command = f"scripts/generate.py {{}} {{}} {flags} --activations fp8 --attention int8"
    run(f"{command} --cuda-graph --out fox.png", quantized / "flux", "a fox")
    options = {"dtype": torch.float32, "activations": "fp8", "attention": "int8"}
    pipe = surgery.load_pipeline(quantized / "flux", device="cpu", **options)
    call = {"num_inference_steps": 2, "height": 16, "width": 16, "guidance_scale": 2}
    expected = pipe("a fox", generator=torch.Generator().manual_seed(3), **call).images[0]
    run(f"{command} --image fox.png --offload group --out edited.png", quantized / "flux", "a fox")
    with Image.open("fox.png") as picture, Image.open("edited.png") as edited:
        assert picture.tobytes() == expected.tobytes() != edited.tobytes()


def test_generate_makes_a_video_with_a_lora_for_each_expert(run, quantized):
    write_lora("lora.safetensors", "blocks.3.attn1.to_v", 256)
    flags = "--steps 4 --height 16 --width 16 --frames 5 --fps 10 --negative-prompt dull --guidance 1"
    videos = set()
    for lora in ("--lora lora.safetensors:0.5", "--lora lora.safetensors:0.5 --lora-2 lora.safetensors"):
        command = f"scripts/generate.py {{}} fox {flags} {lora} --device cpu --dtype float32 --out fox.gif"
        run(command, quantized / "wan")
        with Image.open("fox.gif") as video:
            assert (video.n_frames, video.info["duration"]) == (5, 100)
        videos.add(Path("fox.gif").read_bytes())
    assert len(videos) == 2


def test_bench(run):
    command = "scripts/bench.py steps --tiny --device cpu --blocks 1 --cases wan_1560 --work work --no-warm"
    run(f"{command} --rows bf16_eager own_attention --no-peers --json saved.json")
    run(f"{command} --rows bf16_compiled own_attention --resume --json saved.json")
    records = json.loads(Path("saved.json").read_text())["records"]
    assert [r["row"] for r in records if r["section"] == "steps"] == ["own_attention", "bf16_compiled"]
    assert "BF16 compiled" in run("scripts/bench.py report --json saved.json --top --chart steps.svg")
    assert "<svg" in Path("steps.svg").read_text()
    torch.compiler.reset()
