"""`surgery warm`. What it compiles on a GPU is tested in tests/cuda/test_ahead.py."""

import os
import subprocess
import sys

import pytest
import torch

from surgery.cli import main
from surgery.generate import command, warm
from tests.project.test_generate import flux, wan, write_lora  # noqa: F401


@pytest.fixture
def steps(monkeypatch):
    """The shape of the hidden states in each call of a transformer."""
    seen = []
    for module, name in ((command, "load_pipeline"), (warm, "load_transformer")):
        real = getattr(module, name)

        def watched(*arguments, load=real, **options):
            loaded = load(*arguments, **options)
            for model in filter(
                None, [getattr(loaded, "transformer", loaded), getattr(loaded, "transformer_2", None)]
            ):
                model.register_forward_pre_hook(
                    lambda _, args, kwargs: seen.append(tuple(kwargs["hidden_states"].shape)),
                    with_kwargs=True,
                )
            return loaded

        monkeypatch.setattr(module, name, watched)
    return seen


def test_each_size_is_requested(wan, steps, capsys):  # noqa: F811
    flags = ["--size", "32x16x5", "16x48", "--frames", "1", "--guidance", "1", "--device", "cpu"]
    assert main(["warm", str(wan), *flags, "--attention", "int8", "--attention-density", "0.5"]) == 0
    assert steps == [(1, 16, 2, 2, 4)] * 2 + [(1, 16, 1, 6, 2)] * 2
    assert "no kernels" in capsys.readouterr().out


def test_a_transformer_without_text_encoders_runs_on_noise(sample, steps):
    for source in (sample, sample / "transformer"):
        assert main(["warm", str(source), "--size", "64x64", "--size", "48x32x5", "--device", "cpu"]) == 0
    assert [shape[1] for shape in steps] == [16, 12] * 2


@pytest.mark.parametrize("size", ["1024", "0x64", "64x", "64x64x0", "-1x5", "1e3x5", "9999999x1"])
def test_a_bad_size_is_refused(size, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["warm", "anything", f"--size={size}"])
    assert "WIDTHxHEIGHT" in capsys.readouterr().err


def test_what_would_fill_nothing_is_refused_before_loading(flux, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(command, "load_pipeline", lambda *_, **__: pytest.fail("It loaded."))
    assert main(["warm", str(flux), "--size", "32x32x5", "--device", "cpu"]) == 2
    assert "does not take --frames" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["warm", str(flux)]) == 2
    assert "PyTorch finds none" in capsys.readouterr().err
    (tmp_path / "file").touch()
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "file"))
    assert main(["warm", str(flux), "--device", "cpu"]) == 1
    assert "Cannot write the cache" in capsys.readouterr().err


_SERVE = """
import logging, sys, surgery
logging.basicConfig(stream=sys.stdout)
logging.getLogger("surgery").setLevel(logging.DEBUG)
pipe = surgery.load_pipeline(sys.argv[1])
for side in (48, 40, 16):
    assert pipe("a fox", height=48, width=side, num_inference_steps=3, output_type="pt")[0].isfinite().all()
"""


@pytest.mark.gpu
def test_after_it_processes_neither_compile_nor_tune(flux, tmp_path):  # noqa: F811
    environment = os.environ | {"SURGERY_CACHE": str(tmp_path), "SURGERY_COMPILE_THREADS": ""}
    warming = [sys.executable, "-m", "surgery", "warm", str(flux), "--size", "48x48", "16x48"]
    done = subprocess.run(warming, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    serving = [sys.executable, "-c", _SERVE, str(flux)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    for process in [subprocess.Popen(serving, env=environment, **pipes) for _ in range(2)]:
        lines = process.communicate()[0].splitlines()
        assert process.returncode == 0, lines[-30:]
        assert any("Testing kernels" in line for line in lines)
        assert [line for line in lines if "surgery:Compiling" in line or "surgery:Chose" in line] == []
