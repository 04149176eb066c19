import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from surgery.cli import main
from surgery.engine import run as verbs
from surgery.ops.gemm import Gemm
from surgery.verify.input_file import save_call
from tests.runtime.models import FLUX, WAN, family_of, inputs_of, load, pipeline, prompt
from tests.support import generic

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "verify.md").read_text(encoding="utf-8")
SNIPPET = MANUAL.split("```python")[1].split("```")[0]


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        status = main(["verify", "--device", "cpu", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_both_experts_as_json(export, verify):
    status, out, _ = verify(export("wan22_nvfp4"), "--json", "--activations", "nvfp4", "--tokens", 16)
    report = json.loads(out)
    assert status == 0 and report["ok"]
    assert [found["name"] for found in report["transformers"]] == ["transformer", "transformer_2"]
    site = next(site for site in report["transformers"][1]["sites"] if site["format"] == "nvfp4")
    assert site["ok"] and site["equal"] >= 0.995 and 0 <= site["clipped"] < 1


def test_a_fault_gives_status_1_and_names_the_site(export, verify, monkeypatch):
    sound = verbs.qk_norm
    monkeypatch.setattr(verbs, "qk_norm", lambda x, *rest: sound(x * torch.nan, *rest))
    status, out, _ = verify(export(WAN), "--tokens", 16)
    assert status == 1 and "blocks.1  attn1.norm_q" in out and "DO NOT agree" in out and "NOT finite" in out
    status, out, _ = verify(export(WAN), "--tokens", 16, "--json")
    assert status == 1 and json.loads(out)["transformers"][0]["cosine"] is None


def test_the_ranking_as_a_table_a_plot_and_json(planted, verify, tmp_path):
    arguments = (planted.export, "--reference", planted.original, "--tokens", 16)
    status, out, _ = verify(*arguments, "--plot", tmp_path / "layers.png", "--top", 5)
    assert status == 0 and f"--ignore {planted.fragile}" in out and "The 5 of" in out
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
    ranking = json.loads(verify(*arguments, "--json")[1])["transformers"][0]["reference"]
    assert ranking["layers"][0]["name"] == ranking["suggested"][0] == planted.fragile


def test_real_inputs(export, verify, tmp_path):
    inputs, path = inputs_of(export(WAN)), tmp_path / "step.safetensors"
    save_file(inputs, path)
    status, out, _ = verify(export(WAN), "--inputs", path)
    assert status == 0 and "random noise" not in out
    for change, message in (
        ({"latents": torch.zeros(1)}, "holds 'latents'"),
        ({"timestep": torch.tensor([torch.nan])}, "not finite"),
        ({"encoder_hidden_states": torch.zeros(1, 4, 5)}, "cannot run on"),
    ):
        save_file(inputs | change, path)
        status, _, err = verify(export(WAN), "--inputs", path)
        assert status == 2 and message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot", "layers.png"], "needs --reference"),
        (["--plot", "layers.txt", "--reference", "."], "name a .png"),
        (["--tokens", 10**9], "must be from 1 to 262144"),
        (["--tokens", 4097], "must be from 1 to 4096"),
        (["--tokens", 4, "--inputs", "step.safetensors"], "Give one of them"),
        (["--inputs", "missing.safetensors"], "cannot read"),
        (["--attention", "fp8"], "has none"),
    ],
)
def test_wrong_usage(export, verify, arguments, message):
    status, _, err = verify(export(WAN), *arguments)
    assert status == 2 and message in err


def test_a_quantized_reference_is_refused(export, verify):
    status, _, err = verify(export(WAN), "--reference", export(WAN))
    assert status == 1 and "not an unquantized diffusers folder" in err


@pytest.mark.parametrize("folder_name", [WAN, FLUX])
def test_the_manuals_way_to_save_a_step(folder_name, export, verify, tmp_path, monkeypatch):
    model = load(export(folder_name))
    monkeypatch.chdir(tmp_path)
    exec(SNIPPET, {"pipe": pipeline(model), "arguments": prompt(family_of(model))})
    assert verify(export(folder_name), "--inputs", "step.safetensors")[0] == 0


class OneStep:
    """As much of a pipeline as the manual uses. Like Z-Image's, it passes an argument by position."""

    def __init__(self, transformer):
        self.transformer = transformer

    @torch.no_grad()
    def __call__(self, **arguments):
        first = arguments.pop(next(iter(arguments)))
        return self.transformer(first, **arguments, return_dict=False)


@pytest.mark.parametrize("name", generic.GENERIC)
def test_the_manuals_way_for_a_model_without_a_recipe(name, export, verify, tmp_path, monkeypatch):
    dtype = getattr(torch, generic.MODELS[name].dtype)
    model, arguments = load(export(name), dtype=dtype), generic.inputs(name, dtype=dtype)
    monkeypatch.chdir(tmp_path)
    exec(SNIPPET, {"pipe": OneStep(model), "arguments": arguments})
    status, out, _ = verify(export(name), "--inputs", "step.safetensors", "--activations", "nvfp4", "--json")
    (report,) = json.loads(out)["transformers"]
    assert status == 0 and report["finite"] is True
    assert {(layer["input"], layer["format"]) for layer in report["layers"]} == {("real", "nvfp4")}


def test_without_a_recipe_or_inputs_the_layers_run_on_noise(export, verify, monkeypatch):
    sound, rows = Gemm.__call__, set()
    monkeypatch.setattr(Gemm, "__call__", lambda *args: rows.add(args[1].data.shape[1]) or sound(*args))
    status, out, _ = verify(export("sd3"), "--tokens", 5)
    assert status == 0 and rows == {5} and out.endswith("The packed layers and FP32 agree.\n")
    assert "No whole forward pass was run" in out and "--inputs" in out
    assert json.loads(verify(export("sd3"), "--tokens", 5, "--json")[1])["transformers"][0]["finite"] is None
    status, _, err = verify(export("sd3"), "--tokens", 10**9)
    assert status == 2 and "must be from 1 to 262144" in err


def test_a_faulty_layer_gives_status_1_and_is_named(export, verify, monkeypatch):
    sound = Gemm.__call__
    monkeypatch.setattr(
        Gemm, "__call__", lambda gemm, x, w, *rest: sound(gemm, x, w._replace(bias=None), *rest)
    )
    status, out, _ = verify(export("sd3"), "--tokens", 5)
    assert status == 1 and "transformer_blocks.0.attn.to_q" in out and "DO NOT agree" in out


def test_ranking_without_a_recipe_needs_inputs(export, verify, tmp_path):
    name, step = "flux_controlnet", tmp_path / "step.safetensors"
    original = generic.stock_twin(export(name))
    original.save_pretrained(tmp_path / "original")
    arguments = (export(name), "--reference", tmp_path / "original", "--activations", "nvfp4")
    status, _, err = verify(*arguments)
    assert status == 2 and "FluxControlNetModel has no recipe" in err and "--inputs" in err
    save_call(step, original, (), generic.inputs(name))
    status, out, _ = verify(*arguments, "--inputs", step, "--top", 3)
    assert status == 0 and "The 3 of" in out and "the output is finite" in out
