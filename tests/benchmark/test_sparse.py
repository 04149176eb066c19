"""The benchmark of sparse attention, on toy models."""

import shutil

import pytest
import torch

from scripts.benchmark import sparse
from scripts.benchmark.family import Family
from scripts.benchmark.results import Results
from scripts.benchmark.settings import Settings
from surgery.ops.attention import sparse_reference
from tests.conftest import ROOT
from tests.support import scenes


def test_a_misplaced_result_is_a_failure_and_no_figure(tmp_path, monkeypatch):
    family = Family("wan", Settings(torch.device("cpu"), tmp_path, ("wan_32760",), tiny=True), Results())
    family.prepare()
    with torch.no_grad():
        sparse.steps(family)
        sound = sparse_reference.run
        monkeypatch.setattr(sparse_reference, "run", lambda *arguments: sound(*arguments).roll(1, 1))
        sparse.steps_at_720p(family)
    assert all(family.results.value("sparse", "wan_32760", row) for row in sparse.ROWS)
    failures = family.results.failures()
    assert [key[1:] for key in failures] == [("wan_75600", str(density)) for density in sparse.DENSITIES]
    assert all("lost the dense one's detail" in failure for failure in failures.values())


def test_the_manual_gets_a_table_and_a_chart_only_from_a_whole_run(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    page, results = shutil.copy(ROOT / sparse.PAGE, tmp_path / sparse.PAGE), Results()
    results.setup["device"] = "a GPU"
    for case in (*sparse.CASES, sparse.H3):
        for row, density in sparse.ROWS.items():
            share = {"speedup": 1 / density, "extra_gb": 0.5} if density else {}
            results.add(("sparse", case, row), {"ms": 2000 * (density or 1)} | share)
    assert "no sound figure for scenes-wan" in sparse.publish(results, tmp_path)

    videos = iter(range(5))
    monkeypatch.setattr(scenes, "draw", lambda pipe, count: torch.full([4], next(videos) / 50))
    sparse.quality(Settings(torch.device("cpu"), tmp_path, ()), results)
    assert results.value("sparse", sparse.SCENES, "dense", "psnr") == pytest.approx(40)
    sparse.publish(results, tmp_path)
    assert "| wan_75600 | 2,000 | 1,000 (2.00x) | 500 (4.00x) | 250 (8.00x) | 0.50 |" in page.read_text()
    assert (tmp_path / sparse.CHART).read_bytes().startswith(b"\x89PNG")
