"""The output appears whole or not at all, and nothing else is touched."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from surgery import resources
from surgery.checkpoint import convert as converting
from surgery.checkpoint.cache import ensure_converted
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.files import staging, write
from surgery.cli import main
from surgery.errors import CheckpointError, SurgeryError
from tests.checkpoint.editing import WEIGHTS, edit_tensors, load_tensors, snapshot

# Runs the command line, and sends itself a signal at the nth time that a file operation is announced.
INTERRUPTED = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
from surgery.cli import main
import surgery.checkpoint.convert

event, left, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def hook(name, arguments):
    global left
    if name == event and ".surgery-" in str(arguments):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), number)

sys.addaudithook(hook)
sys.exit(main(sys.argv[4:]))
"""


def interrupt(event, nth, number, *arguments):
    command = [sys.executable, "-c", INTERRUPTED, event, nth, int(number), "convert", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("event", "nth", "left"),
    [("open", 40, "old"), ("os.chmod", 1, "new"), ("shutil.rmtree", 1, "new")],
)
def test_a_kill_leaves_the_old_output_or_the_new(export, converted, tmp_path, event, nth, left):
    states = {"old": snapshot(converted("wan_small_fp8")), "new": snapshot(converted())}
    out = tmp_path / "parent" / "out"
    convert(export("wan_small_fp8"), out)
    result = interrupt(event, nth, signal.SIGKILL, export("wan_small_nvfp4"), out, "--force")
    assert result.returncode == -signal.SIGKILL
    assert snapshot(out) == states[left]
    convert(export("wan_small_nvfp4"), out, force=True)
    assert snapshot(out) == states["new"] and names(out.parent) == ["out"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interruption_cleans_up(export, tmp_path, number, status):
    result = interrupt("open", 40, number, export("wan_small_nvfp4"), tmp_path / "out")
    assert result.returncode == status and "Traceback" not in result.stderr
    assert names(tmp_path) == []


def test_replacing_never_moves_the_output_away(export, converted, monkeypatch):
    out = converted("wan_small_fp8")
    monkeypatch.setattr(type(out), "rename", lambda *_: pytest.fail("two renames leave a gap"))
    convert(export("wan_small_nvfp4"), out, force=True)
    assert check(out).transformers[0].origin.algorithm == "NVFP4"


def test_without_an_exchange_the_old_output_is_put_back(export, converted, monkeypatch):
    out = converted("wan_small_fp8")
    before, rename = snapshot(out), type(out).rename

    def fail_second(path, target):
        if path.suffix == ".partial":
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(staging, "exchange", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(SurgeryError, match="Input/output"):
        patch.setattr(type(out), "rename", fail_second)
        convert(export("wan_small_nvfp4"), out, force=True)
    assert snapshot(out) == before
    convert(export("wan_small_nvfp4"), out, force=True)
    assert snapshot(out) != before and names(out.parent) == [out.name]


def test_a_signal_after_the_output_is_in_place_is_no_failure(export, converted):
    out = converted("wan_small_fp8")
    result = interrupt("shutil.rmtree", 1, signal.SIGTERM, export("wan_small_nvfp4"), out, "--force")
    assert result.returncode == 0 and check(out).transformers[0].origin.algorithm == "NVFP4"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_lost_report_is_no_failure(export, tmp_path):
    command = [sys.executable, "-m", "surgery", "convert", export("wan_small_nvfp4"), tmp_path / "out"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 0 and "report is lost" in result.stderr and check(tmp_path / "out").ok


def test_leftovers_that_cannot_be_removed_block_nothing(export, converted, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    out = converted()
    monkeypatch.setattr(staging, "remove", refuse)
    for name, algorithm in (("wan_small_fp8", "FP8"), ("wan_small_nvfp4", "NVFP4")):
        with pytest.warns(UserWarning, match="left over"):
            convert(export(name), out, force=True)
        assert check(out).transformers[0].origin.algorithm == algorithm


def test_a_tilde_is_the_home_folder_in_every_path(editable, tmp_path, monkeypatch):
    source = f"~/{editable().name}"
    shutil.copyfile(resources.folder("recipes") / "wan.toml", tmp_path / "own.toml")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    convert(source, "~/out", config=f"{source}/config.json", recipe="~/own.toml")
    assert main(["convert", source, "~/second", f"--config={source}"]) == 0
    assert check("~/out").ok and check(tmp_path / "second").ok and not (tmp_path / "~").exists()


def test_a_misspelt_flag_is_refused_with_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a", "b", "--froce"])
    assert "Did you mean '--force'" in capsys.readouterr().err


def test_a_full_disk_keeps_the_earlier_output(export, converted, monkeypatch):
    out, write_at = converted("wan_small_fp8"), write._write_at
    before = snapshot(out)

    def fill_up(place, *rest):
        if place.name.startswith("blocks.2"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_at(place, *rest)

    monkeypatch.setattr(write, "_write_at", fill_up)
    with pytest.raises(SurgeryError, match=r"No space left on device\. Free some space"):
        convert(export("wan_small_nvfp4"), out, force=True)
    assert snapshot(out) == before and names(out.parent) == [out.name]


def test_free_space_is_checked_first(export, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(write, "_write_at", lambda *_: pytest.fail("writing began"))
    with pytest.raises(SurgeryError, match="GB are free"):
        convert(export("wan_small_nvfp4"), tmp_path / "out")
    assert names(tmp_path) == []


def test_a_second_conversion_does_not_disturb_the_first(export, tmp_path, monkeypatch):
    out, write_manifest, rivals = tmp_path / "out", converting.write_manifest, []

    def with_rival(*arguments):
        command = [sys.executable, "-m", "surgery", "convert", export("wan_small_fp8"), out, "--force"]
        rivals.append(subprocess.run(command, capture_output=True, text=True))
        write_manifest(*arguments)

    monkeypatch.setattr(converting, "write_manifest", with_rival)
    convert(export("wan_small_nvfp4"), out)
    assert rivals[0].returncode == 1 and "Another conversion" in rivals[0].stderr
    assert check(out).transformers[0].origin.algorithm == "NVFP4" and names(tmp_path) == ["out"]


def test_windows_syncs_files_but_no_folders(export, tmp_path, monkeypatch):
    opened, real_open = {}, os.open

    def as_on_windows(path, flags):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        opened[path.name] = flags
        return real_open(path, flags)

    monkeypatch.setattr(staging, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(staging, "os", SimpleNamespace(**vars(os) | {"open": as_on_windows}))
    convert(export("wan_small_nvfp4"), tmp_path / "out")
    assert opened == dict.fromkeys(names(tmp_path / "out"), os.O_RDWR)


@pytest.mark.parametrize("where", [".", "inside", "transformer", "..", "../link", "../link/inside"])
def test_the_source_is_never_changed(editable, where):
    source = editable("wan22_nvfp4")
    (source.parent / "link").symlink_to(source)
    before = snapshot(source), names(source)
    with pytest.raises(SurgeryError, match="overlaps the source"):
        convert(source, source / where, force=True)
    assert (snapshot(source), names(source)) == before


def test_force_replaces_only_an_earlier_output(export, editable, converted, tmp_path):
    source, other, out = export("wan_small_nvfp4"), editable("wan_small_fp8"), converted("wan22_nvfp4")
    (file := tmp_path / "file").write_text("mine")
    (out / "picture.png").write_text("mine")
    before = snapshot(tmp_path)
    for target, force, words in (
        (other, True, "not an earlier output"),
        (file, True, "is a file"),
        (file / "below", True, "Cannot write"),
        (out, False, "--force"),
        (out, True, r"picture\.png, which convert did not write"),
    ):
        with pytest.raises(SurgeryError, match=words):
            convert(source, target, force=force)
    assert snapshot(tmp_path) == before
    (out / "picture.png").unlink()
    convert(source, out, force=True)
    assert snapshot(out) == snapshot(converted())


def test_an_empty_folder_or_a_link_to_one_may_be_the_output(export, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    convert(export("wan_small_nvfp4"), tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and check(tmp_path / "empty").ok


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_converts_once_even_for_several_callers(export, cache, monkeypatch):
    calls, write_weights = [], converting.write_weights
    monkeypatch.setattr(converting, "write_weights", lambda *a: (calls.append(a), write_weights(*a))[1])
    with ThreadPoolExecutor(3) as pool:
        (out,) = set(pool.map(ensure_converted, [export("wan22_nvfp4")] * 3))
    assert out.is_relative_to(cache) and check(out).findings == ()
    assert ensure_converted(export("wan22_nvfp4")) == out == ensure_converted(out)
    assert len(calls) == 2  # one for each expert


def test_the_cache_follows_its_source(editable, cache):
    source = editable()
    first = ensure_converted(source)
    with edit_tensors(source) as tensors:
        tensors["proj_out.bias"].zero_()
    second = ensure_converted(source)
    assert not first.exists() and not load_tensors(second)["proj_out.bias"].any()
    (second / WEIGHTS).unlink()
    assert check(ensure_converted(source)).ok
    with edit_tensors(source) as tensors:
        tensors["proj_out.bias"].fill_(torch.nan)
    with pytest.raises(CheckpointError, match=r"proj_out\.bias"):
        ensure_converted(source)


def test_the_cache_repeats_the_sources_warnings(editable, cache):
    source = editable()
    with edit_tensors(source) as tensors:
        del tensors["blocks.1.ffn.net.2.input_scale"]
    for _ in range(2):
        with pytest.warns(UserWarning, match="input scale is missing"):
            ensure_converted(source)
