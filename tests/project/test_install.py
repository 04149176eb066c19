"""The package as users get it: built from a clean copy, and run away from the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from PIL import Image

from tests.support.pipelines import flux_pipeline, wan_pipeline

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("surgery", "kernels", "recipes")

MAIN_JOB = """
import runpy
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import surgery
from surgery.ops import activation

assert Path(surgery.__file__).is_relative_to(sys.prefix), surgery.__file__
model = surgery.load_transformer("out", device="cpu", dtype=torch.float32, activations="nvfp4")
expected = load_file(Path(sys.argv[1], "expected.safetensors"))
inputs = {key.split(".")[-1]: x.float() for key, x in expected.items() if "transformer.input." in key}
with torch.no_grad():
    ours = model(**inputs).sample.flatten()
assert torch.cosine_similarity(ours, expected["transformer.output.readback_fp32"].flatten(), 0) >= 0.9999
assert next(activation.variants()).compile(90).cubin

# The installed command, in this process: each new one would spend most of its time importing.
pipelines, command = Path(sys.argv[2]), str(Path(sys.prefix, "bin", "surgery"))
flags = "--format fp8 --steps 2 --height 16 --width 32 --device cpu"
for name, own in (("picture", "--out fox.png"), ("video", "--frames 5 --out fox.mp4")):
    sys.argv = [command, "generate", str(pipelines / name), "a red fox", *f"{flags} {own}".split()]
    try:
        runpy.run_path(command, run_name="__main__")
    except SystemExit as end:
        assert end.code == 0, name
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def wheel(source):
    # By way of the sdist, so that a file missing from either is noticed.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent / "dist", source)
    return next((source.parent / "dist").glob("*.whl"))


def git_url(source):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    clean = {"PATH": os.environ["PATH"]}  # none of the user's git settings
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy the sources"]):
        run(*git, *step, env=clean)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unquantized")
    flux_pipeline().save_pretrained(folder / "picture")
    wan_pipeline(blocks=1).save_pretrained(folder / "video")
    return folder


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_package_runs_the_main_job(package, source, export, unquantized, tmp_path):
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    # The dependencies are this environment's. Its own .pth files, such as the checkout's, are not read.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    away = dict(cwd=tmp_path, env=env | {"SURGERY_CACHE": str(tmp_path / "cache")})
    flags = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir")
    run(python, "-m", "pip", "install", *flags, package(source), **away)
    shutil.rmtree(source)

    checkpoint = export("wan_small_nvfp4")
    run(prefix / "bin" / "surgery", "convert", checkpoint, "out", **away)
    run(python, "-c", MAIN_JOB, checkpoint, unquantized, **away)
    with Image.open(tmp_path / "fox.png") as picture:
        assert picture.size == (32, 16) and len(picture.getcolors(512)) > 1
    import imageio_ffmpeg  # the GPU tests of this file need no extra

    header, *frames = imageio_ffmpeg.read_frames(tmp_path / "fox.mp4")
    assert header["size"] == (32, 16) and len(frames) == 5 and len(set(frames)) > 1
    for name in SOURCES:
        installed = packages / "surgery" / ("" if name == "surgery" else name)
        assert files(ROOT / name) <= files(installed)


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def test_every_subpackage_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "surgery").rglob("*.py")}
    assert set(listed) == found | {"surgery.kernels", "surgery.recipes"}


def test_kernels_is_no_package():
    # It would shadow Hugging Face's `kernels`, which diffusers imports.
    assert not list((ROOT / "kernels").glob("*.py"))


def test_the_demo_draws_the_sample(device, tmp_path):
    printed = run(sys.executable, ROOT / "scripts/demo", "--out", "é out", "--device", device, cwd=tmp_path)
    assert float(re.search(r"PSNR: ([\d.]+) dB", printed)[1]) >= 33
    with Image.open(tmp_path / "é out" / "comparison.png") as picture:
        assert picture.size == (8 * 128, 2 * 128)
