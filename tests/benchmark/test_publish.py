"""Rewriting the docs' tables from a results file."""

import itertools
import shutil
from pathlib import Path

import pytest

from scripts.benchmark import breakdown, decoders, families, models, publish, requests, startup, steps
from scripts.benchmark.results import Results

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in publish.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def pages(root):
    return "".join((root / page).read_text(encoding="utf-8") for page in publish.PAGES)


@pytest.fixture
def results():
    """Made-up figures for a whole run."""
    results = Results()
    results.setup = {"full_size": True, "device": "a test"}
    records = results.records
    for index, case in enumerate(models.CASES):
        for row in steps.usual_rows(case):
            records["steps", case, row] = {"ms": 10 * 4**index + steps.ROWS.index(row) / 10}
        for rung in steps.rungs_of(case):
            records["ladder", case, rung] = {"ms": 7.0}
            records["launches", case, rung] = {"launches": 1234}
        for row in breakdown.ROWS:
            classes = {"gemm": {"ms": 3.0, "floor_ms": 2.0}}
            classes |= {"attention inputs": {"ms": 1.0}} if row == "fp8" else {}
            records["profile", case, row] = {"classes": classes, "kernel_ms": 5.0, "floor_ms": 4.0}
        for row in publish.ATTENTION_TITLES:
            record = {"us": 8.0, "tflop_s": 1000.0, "relative_error": 0.01 * index}
            record |= {"with_inputs_us": 10.0} if row == "int8" else {}
            records["attention", str(models.CASES[case].tokens), row] = record
            records["attention_error", "outliers", row] = {"relative_error": 0.5}
        records["lora", case, "rank 64"] = {"cost": 0.125}
        records["offload", case, "group, stream"] = {"cost": 0.05, "peak_gb": 5.0, "reserved_gb": 7.0}
        records["weights", models.CASES[case].family, "packed"] = {"gb": 9.0}
    for kernel, form in itertools.product(publish.KERNEL_TITLES, ("e4m3", "bf16")):
        records["kernels", f"{kernel} to {form}", "32760 x 5120"] = {"us": 123.4, "of_copy": 0.97}
    for name, row in itertools.product(families.MODELS, families.ROWS):
        records["families", name, row] = {"ms": 150.0 if row == families.EAGER else 60.0}
    for family, case in requests.CASES.items():
        stages = {"text": 0.1, "steps": 4.0, "decoder": 0.5, "rest": 0.2, "seconds": 4.8}
        records["requests", case, requests.STOCK] = stages
        records |= {("requests", case, row): stages | {"speedup": 2.5} for row in requests.ROWS[family]}
    for name in decoders.CASES:
        record = {"ms": 25.0, "stock_ms": 75.0, "speedup": 3.0, "peak_gb": 1.0, "stock_peak_gb": 2.0}
        records["decoders", name, "fused"] = (
            record | {"psnr": 55.0} | ({"stock_psnr": 54.0} if "flux" in name else {})
        )
    for row in (startup.EMPTY, startup.WARMED):
        records["startup", startup.CASE, row] = {"seconds": 3.5, "new_size_seconds": 0.25}
    return results


def test_every_table_is_written_and_no_prose_is_touched(results, checkout):
    results.records["steps", "flux_512", "torchao_fp8_again"] = {"ms": 9.9}
    notes = publish.publish(results, checkout)
    assert notes == [*(f"Wrote the table `{name}`." for name in publish.TABLES), "Drew docs/steps.png."]
    text = pages(checkout)
    for line in (
        "| torchao FP8, compiled, as a graph | 9.9 | 40.2 | 160.2 | 640 | 2,560 |",
        "| The same torchao, with cuDNN's FP8 attention | 10.3 | 40.3 | 160.3 | 640 | 2,560 |",
        "| `replay_launches=False` | 10.5 | | | | |",
        "| Unfused | 7.0 (1,234) | 7.0 (1,234) | 7.0 (1,234) |",
        "| Unfused, as a graph | 7.0 | | 7.0 |",
        "| flux_512 | fp8 | | 1.0 | 3.0 (2.0) | | | | | | | 5.0 (4.0) |",
        "| 4,608 x 24 | 1,000 | 1,000 | 1,000 | 1,000 | 1,000 (800) |",
        "| GELU | 32,760 x 5,120 | 123 (97%) | | 123 (97%) |",
        "| The same: peak device memory, allocated (reserved) | | 5.0 GB (7.0) |",
        "| FLUX.1, 1024²: stock BF16 | 0.10 | 4.00 | 0.50 | 0.20 | 4.80 | |",
        "| **dit-surgery, default options** | 0.10 | 4.00 | 0.50 | 0.20 | 4.80 | **2.50x** |",
        "| After `surgery warm` | 3.50 | 0.25 |",
        "| Krea 2 | 150.0 | 60.0 | 60.0 | 60.0 | 60.0 | 60.0 |",
        "| Krea 2 | `Krea2Transformer2DModel` | Fused | 25.6 | 13.5 | 8.2 | 4,096 | 60.0 (2.50x) |",
        "| FLUX.1, 1024², BF16 | 25.0 (75.0) | 3.00x | 1.0 (2.0) | 55.0 (54.0) |",
        "| Wan 2.1, 480p, 81 frames, FP32 | 25.0 (75.0) | 3.00x | 1.0 (2.0) | 55.0 |",
    ):
        assert line in text.splitlines()
    assert "| flux_512 | int8 |" not in text
    assert publish.MARKED.sub("", text) == publish.MARKED.sub("", pages(ROOT))
    assert (checkout / publish.CHART).read_bytes().startswith(b"\x89PNG")


def test_a_failed_row_keeps_its_tables_as_they_were(results, checkout):
    results.records["steps", "wan_1560", "default"]["error"] = "wrong output"
    results.records["requests", "wan_32760", "int8"]["error"] = "wrong pixels"
    notes = publish.publish(results, checkout)
    assert sum("no sound figure for steps wan_1560 default" in note for note in notes) == 2
    assert (checkout / "README.md").read_bytes() == (ROOT / "README.md").read_bytes()
    assert "Wrote the table `ladder`." in notes and not (checkout / publish.CHART).exists()


def test_cut_models_are_not_published(results, checkout):
    results.setup["full_size"] = False
    with pytest.raises(SystemExit, match="full-size"):
        publish.publish(results, checkout)
    assert pages(checkout) == pages(ROOT)
