import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from surgery.checkpoint.files.progress import progress_bar
from surgery.cli import main
from tests.checkpoint.editing import edit_json, edit_tensors, snapshot

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def surgery(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_check_convert_inspect(surgery, export, tmp_path):
    source, out = export("wan22_nvfp4"), tmp_path / "out"
    status, text, _ = surgery("check", source)
    assert status == 0 and "ModelOpt, low nibble first, linear block scales" in text and "by the data" in text
    status, text, _ = surgery("convert", source, out)
    assert status == 0 and "21 of 35 fused" in text and "not fused  blocks.0, 4: ignored" in text
    status, text, _ = surgery("inspect", out)
    assert status == 0 and "blocks.1-3" in text and "NVFP4, fused for attn1.to_qkv" in text
    before, after = (
        json.loads(surgery("inspect", path, "--json")[1])["transformers"] for path in (source, out)
    )
    assert [(t["name"], t["plan"], t["sizes"]) for t in before] == [
        (t["name"], t["plan"], t["sizes"]) for t in after
    ]


def test_an_unquantized_source_takes_a_format(surgery, tmp_path):
    source, flags = ROOT / "tests/data/scenes-wan", ["--format", "fp8", "--ignore", "blocks.1"]
    flags += ["--ignore", "*.ffn"]
    status, _, err = surgery("convert", source, tmp_path / "out")
    assert status == 1 and "--format fp8" in err
    assert surgery("check", source, *flags)[0] == surgery("convert", source, tmp_path / "out", *flags)[0] == 0
    for arguments in ([source, *flags], [tmp_path / "out"]):
        layers = json.loads(surgery("inspect", *arguments, "--json")[1])["transformers"][0]["plan"]["layers"]
        assert {layer["format"] for layer in layers} == {"fp8"}
        assert {layer["name"].split(".")[1] for layer in layers} == set("0234")
        assert not any("ffn" in layer["name"] for layer in layers)


def test_a_stray_argument_cannot_drive_the_terminal(surgery):
    status, _, err = surgery("check", "one", "two\x1b[2J")
    assert status == 2 and "two" in err and "\x1b" not in err


def test_inspect_says_why_qkv_are_not_shared(surgery, editable):
    with edit_tensors(source := editable()) as tensors:
        tensors["blocks.1.attn1.to_k.input_scale"] *= 2
    assert "to_q, to_k, to_v are not merged: their input scales differ" in surgery("inspect", source)[1]


@pytest.mark.parametrize("command", ["check", "inspect", "convert"])
def test_a_fault_exits_with_1_as_text_and_as_json(surgery, editable, tmp_path, command):
    with edit_tensors(source := editable()) as tensors:
        tensors[name := "blocks.1.ffn.net.2.input_scale"].zero_()
    arguments = [command, source, *[tmp_path / "out"] * (command == "convert")]
    status, out, err = surgery(*arguments)
    assert status == 1 and name in out + err
    status, out, _ = surgery(*arguments, "--json")
    report = json.loads(out)
    assert status == 1 and report["ok"] is False
    assert [(f["severity"], f["tensor"]) for f in report["findings"]] == [("fault", name)]
    assert report["findings"][0].keys() == {"severity", "file", "tensor", "cause", "remedy"}


def test_warnings_exit_with_0_and_long_runs_are_counted(surgery, editable):
    with edit_json((source := editable()) / "config.json") as config:
        config["quantization_config"]["ignore"] = []
    status, text, _ = surgery("check", source)
    assert status == 0 and "26 warnings" in text and "18 more like these" in text
    assert len(json.loads(surgery("check", source, "--json")[1])["findings"]) == 26


def test_a_missing_source(surgery, tmp_path):
    for arguments in (["check", tmp_path / "none"], ["convert", tmp_path / "none", tmp_path / "out"]):
        status, out, err = surgery(*arguments)
        assert status == 1 and "does not exist" in out + err


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["polish"],
        ["check"],
        ["convert", "."],
        ["convert", ".", ""],
        ["check", ".", "--nibbles", "middle"],
        ["check", ".", "--recipe", "sdxl"],
    ],
)
def test_wrong_usage_exits_with_2(surgery, arguments):
    status, _, err = surgery(*arguments)
    assert status == 2 and err


@pytest.mark.parametrize("command", ["check", "inspect", "convert"])
def test_hostile_names_print_as_plain_text(surgery, editable, tmp_path, command):
    with edit_tensors(source := editable()) as tensors:
        tensors["\x1b[2J\x9b31m[bold red]{0}%s\u202e\nfault: forged"] = torch.ones(1)
    _, out, err = surgery(command, "--quiet", source, *[tmp_path / "out"] * (command == "convert"))
    assert r"\x1b[2J\x9b31m[bold red]{0}%s\u202e\nfault: forged" in out + err
    assert all(line.isprintable() for line in (out + err).split("\n"))


def test_help_loads_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "surgery", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert all(
        name in result.stdout for name in ("check", "convert", "inspect", "verify", "doctor", "quantize")
    )
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in loaded and not loaded & {"torch", "numpy", "diffusers", "huggingface_hub"}


def test_the_script_is_the_same_converter(export, converted, tmp_path):
    command = [sys.executable, ROOT / "scripts" / "convert.py", export("wan_small_nvfp4"), "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert snapshot(tmp_path / "out") == snapshot(converted())


@pytest.mark.parametrize("shown", [True, False])
def test_progress_goes_to_standard_error(capsys, shown):
    with progress_bar("Converting", 1000, shown) as advance:
        advance(500)
    out, err = capsys.readouterr()
    assert out == "" and ("Converting" in err) == shown
