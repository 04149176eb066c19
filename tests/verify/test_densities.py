"""`surgery verify` with a prompt and densities."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import surgery
from surgery.cli import main
from surgery.ops.attention import sparse_reference
from surgery.runtime.loaded import loaded
from surgery.verify import densities
from surgery.verify.command import run
from tests.runtime.models import error
from tests.support import sparse
from tests.support.pipelines import wan_pipeline

REQUEST = dict(steps=3, height=128, width=128, frames=5, guidance=1)  # 128 tokens
GIVEN = dict(prompt="a fox", densities=[1, 0.5], request=REQUEST, format="fp8", device="cpu", gemm="cublas")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    wan_pipeline(blocks=2).save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return str(folder)


def test_the_figures_are_those_of_the_frames_that_are_written(wan, tmp_path, capsys, device):
    out = tmp_path / "sheet.png"
    flags = [f"--{name}={value}" for name, value in (REQUEST | dict(device=device, out=out)).items()]
    flags += ["--format", "fp8", "--gemm", "cublas", "--json", "--attention-density", "1", "0.5"]
    assert main(["verify", wan, "--prompt", "a fox", *flags]) == 0
    dense, whole, half = json.loads(capsys.readouterr().out)["densities"]
    assert [each["density"] for each in (dense, whole, half)] == [None, 1, 0.5] and half["seconds"] > 0
    assert whole["psnr"] is None and not whole["attention_errors"]
    assert list(half["attention_errors"]) == [
        "transformer_2.blocks.1.attn1"
    ]  # the first expert's one step is dense
    assert all(0 < each < 1 for each in half["attention_errors"].values())

    left, middle, right = (
        np.asarray(Image.open(out), float).reshape(5, -1, 3, 128, 3)[:, -128:].transpose(2, 0, 1, 3, 4)
    )
    assert (left == middle).all()
    assert half["psnr"] == pytest.approx(10 * math.log10(255**2 / np.square(right - left).mean()), abs=0.01)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_output_that_is_not_finite_gives_status_1(wan, tmp_path, capsys, monkeypatch):
    sound = sparse_reference.run
    monkeypatch.setattr(sparse_reference, "run", lambda *arguments: sound(*arguments) * torch.nan)
    short = dict(densities=[0.5], request=REQUEST | dict(steps=1), dense_steps=0)
    assert run(wan, **GIVEN | short, out=tmp_path / "both.webp") == 1
    assert "NOT finite" in capsys.readouterr().out and Image.open(tmp_path / "both.webp").n_frames == 5


@pytest.mark.parametrize("name", ["flux", "sd3"])
def test_an_error_is_that_of_its_own_module_on_dense_input(name):
    model, call, outputs = sparse.build(name, dense_steps=1), sparse.inputs(name), {}
    with torch.no_grad():
        *_, (last, found) = densities.attention_errors(model, ((), call)).items()
        surgery.configure(model, attention_density=None)
        module = model.get_submodule(last)
        with module.register_forward_hook(lambda _, *seen: outputs.update(dense=seen), with_kwargs=True):
            model(**call)
        args, kwargs, dense = outputs["dense"]
        surgery.configure(model, attention_density=0.25)
        with (
            module.register_forward_pre_hook(lambda *_: (args, kwargs), with_kwargs=True),
            module.register_forward_hook(lambda *seen: outputs.update(sparse=seen[2])),
        ):
            model(**call)
    first = [each[0] if isinstance(each, tuple) else each for each in (outputs["sparse"], dense)]
    assert found == pytest.approx(error(*first), rel=0.02) and loaded(model).options.dense_steps == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(prompt=None), "needs both --prompt and"),
        (dict(densities=None), "needs both --prompt and"),
        (dict(prompt=None, densities=None), "--steps belongs to a comparison"),
        (dict(tokens=16), "--tokens belongs to one forward call"),
        (dict(densities=[0.5, 2]), "above 0 and at most 1"),
        (dict(attention="bf16"), "needs 8-bit attention"),
        ({}, "densities.png exists"),
    ],
)
def test_wrong_usage_is_refused_before_anything_is_read(tmp_path, monkeypatch, changes, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "densities.png").touch()
    with pytest.raises(surgery.OptionError, match=words):
        run("missing", **GIVEN | changes)
