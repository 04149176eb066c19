"""From a ModelOpt export on the Hub to a published conversion, and a run of each."""

import json
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import surgery
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.quantize import quantize_source
from tests.support.pipelines import flux_pipeline

NOTICES = {"README.md": b"---\nlicense: apache-2.0\n---\nThe source.\n", "LICENSE": b"terms"}
EXACT = dict(device="cpu", dtype=torch.float32, activations="nvfp4")


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "surgery", *arguments], capture_output=True, text=True)


@torch.no_grad()
def assert_reads_back(model, source, part):
    expected = load_file(source / "expected.safetensors")
    inputs = {
        key.split(".")[-1]: x.float() for key, x in expected.items() if key.startswith(f"{part}.input.")
    }
    ours = model(**inputs).sample.flatten()
    assert torch.cosine_similarity(ours, expected[f"{part}.output.readback_fp32"].flatten(), 0) >= 0.9999


@pytest.fixture
def wan(export):
    return export("wan22_nvfp4")


def test_check_convert_publish_and_load(hub, wan, tmp_path):
    commit = hub.publish("lab/wan", contents(wan) | NOTICES, branch="v2")
    for arguments in (["check", "lab/wan"], ["convert", "lab/wan", "out"]):
        done = command(*arguments, "--revision", "v2")
        assert done.returncode == 0, done.stdout + done.stderr
    assert "expected.safetensors" not in hub.fetched

    out = tmp_path / "out"
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "lab/wan") and commit in card.text
    assert (out / "LICENSE").read_bytes() == b"terms"
    source = json.loads((out / "transformer_2/config.json").read_text())["quantization_config"]["source"]
    assert (source["repo_id"], source["revision"]) == ("lab/wan", commit)
    assert not any(path.is_symlink() for path in out.rglob("*"))

    hub.publish("you/name", out, access="private")
    assert not [found for found in check("you/name", token=hub.TOKEN).findings if found.severity != "note"]
    pipe = surgery.load_pipeline("you/name", token=hub.TOKEN, **EXACT)
    for part in ("transformer", "transformer_2"):
        assert_reads_back(getattr(pipe, part), wan, part)


def test_one_expert_of_an_unconverted_repository_loads_and_then_loads_offline(hub, wan):
    hub.publish("lab/wan", wan)
    assert_reads_back(
        surgery.load_transformer("lab/wan", subfolder="transformer_2", **EXACT), wan, "transformer_2"
    )
    assert not any(name.startswith("transformer/") for name in hub.fetched)
    hub.requests.clear()
    model = surgery.load_transformer("lab/wan", subfolder="transformer_2", local_files_only=True, **EXACT)
    assert_reads_back(model, wan, "transformer_2")
    assert hub.requests == []


def test_the_default_expert_comes_alone(hub, wan):
    hub.publish("lab/wan", wan)
    assert_reads_back(surgery.load_transformer("lab/wan", **EXACT), wan, "transformer")
    assert not any(name.startswith("transformer_2/") for name in hub.fetched)


def test_a_sharded_bare_transformer(hub, export, tmp_path):
    source = export("wan_small_sharded")
    hub.publish("lab/small", source)
    convert("lab/small", tmp_path / "out", shard_bytes=200_000)
    hub.publish("you/small", tmp_path / "out")
    assert_reads_back(surgery.load_transformer("you/small", **EXACT), source, "transformer")


def test_a_quantized_model_names_its_source_and_draws_from_the_hub(hub, tmp_path):
    flux_pipeline().save_pretrained(tmp_path / "bf16")
    commit = hub.publish("lab/flux", contents(tmp_path / "bf16") | NOTICES)
    (tmp_path / "prompts").write_text("a cat")
    quantize_source(
        "lab/flux", "out", prompts=tmp_path / "prompts", steps=2, height=16, width=16, device="cpu"
    )
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "lab/flux") and commit in card.text
    hub.publish("you/flux", tmp_path / "out")
    pipe = surgery.load_pipeline("you/flux", device="cpu")
    assert pipe("a dog", height=16, width=16, num_inference_steps=1).images[0].size == (16, 16)


def test_a_gated_repository_is_one_line_and_no_output(hub, wan, tmp_path):
    hub.publish("lab/wan", wan, access="gated")
    done = command("convert", "lab/wan", "out")
    assert done.returncode == 1
    assert "lab/wan is gated" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_commit_is_converted_again_only_if_the_model_changed(hub, wan, tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))

    def conversions_after(files):
        hub.publish("lab/wan", files)
        surgery.load_pipeline("lab/wan", **EXACT)
        found = tmp_path.glob("cache/converted/*/*/transformer/config.json")
        return [(path, path.stat().st_mtime_ns) for path in found]

    files = contents(wan) | NOTICES
    (first,) = conversions_after(files)
    assert conversions_after(files | {"README.md": b"A better card."}) == [first]
    (second,) = conversions_after(
        files | {"transformer/config.json": files["transformer/config.json"] + b" "}
    )
    assert second != first
