"""A pipeline's text encoders, tokenizers and VAE, which other libraries load."""

import os

import pytest
import torch
from safetensors.torch import save_file

import surgery
from surgery.checkpoint.convert import convert
from tests.checkpoint.editing import WEIGHTS, copy_of, findings, only, snapshot
from tests.support.pipelines import flux_pipeline


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    flux_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    assert not findings(folder, "warning", format="fp8")
    return folder


@pytest.fixture
def source(sound, tmp_path):
    return copy_of(sound, tmp_path / "source")


@pytest.mark.parametrize(
    ("lost", "part"),
    [
        ("scheduler/*", "files"),
        ("tokenizer_2/tokenizer.json", "vocabulary"),
        ("vae/config.json", "config.json"),
        ("vae/*.safetensors", WEIGHTS),
        ("text_encoder/*.safetensors", "model.safetensors"),
    ],
)
def test_a_file_that_a_component_lacks_is_named(source, lost, part):
    for path in source.glob(lost):
        path.unlink()
    finding = only(source, "warning", format="fp8")
    assert finding.file == str((source / lost).parent) and f"has no {part}" in finding.cause


def test_a_tokenizer_without_its_vocabulary_does_not_load(source, converted):
    out = converted(source, format="fp8")
    tokenizer = surgery.load_pipeline(out, device="cpu").tokenizer_2
    (out / "tokenizer_2/tokenizer.json").unlink()
    with pytest.raises(surgery.CheckpointError, match="`tokenizer_2` has no vocabulary"):
        surgery.load_pipeline(out, device="cpu")
    assert surgery.load_pipeline(out, device="cpu", tokenizer_2=tokenizer).tokenizer_2 is tokenizer


def test_a_vocabulary_that_was_cut_short_is_a_fault(source, tmp_path):
    os.truncate(file := source / "tokenizer/tokenizer.json", 300)
    assert only(source, "fault", format="fp8").file == str(file)
    with pytest.raises(surgery.CheckpointError, match="not valid JSON"):
        convert(source, tmp_path / "out", format="fp8")
    assert not (tmp_path / "out").exists()


def test_a_tensors_name_cannot_drive_the_terminal(source):
    save_file({"\x1b[2J": torch.ones(4)}, source / "vae" / WEIGHTS)
    assert "control characters" in only(source, "fault", format="fp8").cause


@pytest.mark.parametrize("name", ["model_index.json", "vae/config.json", "tokenizer_2/tokenizer.json"])
def test_utf_16_is_recoded_in_a_source_and_a_fault_in_a_conversion(source, converted, name):
    clean = converted(source, format="fp8")
    text = (source / name).read_text(encoding="utf-8")
    (source / name).write_text(text, encoding="utf-16")
    assert snapshot(converted(source, format="fp8")) == snapshot(clean)
    (clean / name).write_text(text, encoding="utf-16")
    assert only(clean, "fault").file == str(clean / name)
