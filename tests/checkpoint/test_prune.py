"""`surgery prune` bounds the caches."""

import os

import pytest

from surgery.checkpoint.cache import ensure_converted
from surgery.checkpoint.files.staging import locked
from surgery.checkpoint.prune import prune
from surgery.cli import main
from surgery.cuda import disk_cache
from tests.checkpoint.editing import snapshot


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_everything_of_ours_goes_and_nothing_else(editable, cache):
    source = editable("flux_nvfp4")
    before = snapshot(source)
    ensure_converted(source)
    for section in ("kernels", "gemm"):
        disk_cache.write(section, "key", b"content")
    (cache / "kernels" / "notes.txt").write_text("mine")
    assert main(["prune"]) == 0
    assert snapshot(cache) == {"kernels/notes.txt": b"mine"} and snapshot(source) == before


def test_what_was_used_last_is_kept(export):
    first, second = (ensure_converted(export(name)) for name in ("wan_small_nvfp4", "wan_small_fp8"))
    os.utime(first.parent, (1, 1))
    os.utime(second.parent, (2, 2))
    ensure_converted(export("wan_small_nvfp4"))
    result = prune(prune(10**12).kept_bytes - 1)
    assert first.exists() and not second.exists() and result.removed_bytes > 0


def test_a_conversion_in_progress_is_kept(export):
    entry = ensure_converted(export("wan_small_nvfp4"))
    with locked(entry.parent.with_suffix(".lock"), wait=False):
        assert prune().busy == [str(entry.parent)]
    assert entry.exists()
