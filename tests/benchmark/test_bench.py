"""The benchmark on toy models. No time is asserted, only that each section measures and checks."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scripts.benchmark import breakdown, chart, models, report, steps, uncalibrated
from scripts.benchmark.family import Family
from scripts.benchmark.results import Results
from scripts.benchmark.settings import Settings
from scripts.benchmark.targets import targets
from surgery.runtime.loaded import loaded

ROOT = Path(__file__).resolve().parents[2]


def bench(*arguments):
    command = [sys.executable, str(ROOT / "scripts" / "bench.py"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_section_measures_and_reports(tmp_path):
    saved, picture = tmp_path / "bench.json", tmp_path / "steps.png"
    cases = (
        "--cases",
        "flux_2048",
        "wan_32760",
        "--rows",
        "bf16_eager",
        "bf16_compiled",
        "default",
        "int8_graph",
    )
    done = bench("--tiny", "--device", "cpu", "--no-warm", "--json", saved, "--top", *cases)
    assert done.returncode == 0, done.stdout + done.stderr
    results = Results()
    results.read(saved)
    assert {section for section, _, _ in results.records} >= {*report.LISTS, "steps", "ladder", "profile"}
    assert 0 < results.value("steps", "wan_32760", "default", "block_error") < 0.1
    assert "Top kernels" in done.stdout and "which these are not" in done.stdout
    chart.chart(results, picture)
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def family(tmp_path):
    settings = Settings(
        torch.device("cpu"), tmp_path, ("wan_1560",), ("default", "graph", "fp8_graph"), tiny=True
    )
    family = Family("wan", settings, Results(tmp_path / "bench.json"))
    family.prepare()
    with torch.no_grad():
        yield family


def test_a_wrong_output_is_a_failure_and_no_figure(family):
    family.ours.model.blocks[1].register_forward_hook(lambda block, args, output: args[0])
    steps.steps(family)
    record = family.results.records["steps", "wan_1560", "default"]
    assert "wrong output" in record["error"] and family.results.value("steps", "wan_1560", "default") is None
    assert "| ours | failed |" in report.markdown(family.results)


def test_a_row_that_raises_loses_no_other(family, monkeypatch):
    monkeypatch.setitem(steps.OURS, "graph", {"attention": "int2"})
    steps.steps(family)
    saved = {record["row"]: record for record in json.loads(family.results.path.read_text())["records"]}
    assert "int2" in saved["graph"]["error"] and saved["default"]["ms"] > 0 and saved["fp8_graph"]["ms"] > 0


def test_the_uncalibrated_rows_have_models_of_their_own(family):
    def layers(row):
        return loaded(uncalibrated.ready(family, "wan_1560", row).model).plan.layers

    static = loaded(family.ours.model).plan.layers
    assert layers("runtime_scales") == tuple(replace(layer, calibrated=False) for layer in static)
    assert len(layers("fp8_from_bf16")) == 3 * len(static) == 3 * len(layers("fp8_from_bf16_spared"))
    for row in uncalibrated.ROWS:
        record = uncalibrated.measure(family, "wan_1560", row)
        assert 0 < record["block_error"] < 0.1 and ("cost" in record) == (row == "runtime_scales")


def test_the_quick_form_compiles_ahead_and_times_two_rows(tmp_path):
    done = bench("--quick", "--tiny", "--device", "cpu", "--json", tmp_path / "bench.json")
    assert done.returncode == 0, done.stdout + done.stderr
    results = Results()
    results.read(tmp_path / "bench.json")
    assert list(results.section("steps")) == [("flux_512", "default"), ("flux_512", "no_replay")]
    assert "warm-ours-flux_512-auto\n" in done.stdout
    assert "flux_512: launches not replayed, ms" in done.stdout


def test_leaving_out_the_peers_adds_no_row(tmp_path):
    settings = Settings(torch.device("cpu"), tmp_path, ("wan_32760",), peers=False)
    calibrated = ["default", "fp8_graph", "int8_graph", "stock_attention"]
    assert steps.rows_of(settings, "wan_32760") == [*calibrated, *uncalibrated.ROWS]
    assert "no_replay" in steps.rows_of(settings, "flux_512")


def test_only_the_kernel_sections_import_the_packages_insides():
    allowed = {"surgery", "surgery.formats", "surgery.resources", "surgery.verify.sites"}
    # A baseline's worker never imports these.
    on_demand = ("kernels", "attention", "sparse_stages", "sparse_detail", "requests", "soak", "model_table")
    for path in (ROOT / "scripts" / "bench.py", *(ROOT / "scripts" / "benchmark").glob("*.py")):
        if path.stem not in on_demand:
            text = path.read_text().replace("from surgery import formats", "")
            imported = set(re.findall(r"^\s*(?:from|import) (surgery[\w.]*)", text, re.MULTILINE))
            assert imported <= allowed, path


def test_targets_take_the_peers_faster_timing():
    results = Results()
    for row, ms in (
        ("torchao_fp8", 112.0),
        ("torchao_fp8_again", 105.0),
        ("default", 100.0),
        ("int8_graph", 80.0),
        ("torchao_cudnn", 78.0),
    ):
        results.add(("steps", "flux_1024", row), {"ms": ms})
    results.add(("steps", "flux_1024", "fp8_graph"), {"ms": 1.0, "error": "wrong output"})
    measured = {t.name: (t.value, t.verdict) for t in targets(results) if t.value is not None}
    assert measured == {
        "flux_1024: default / torchao_fp8": (1.05, "MISSED"),
        "flux_1024: 8-bit + graph / torchao_fp8": (105 / 80, "met"),
        "flux_1024: 8-bit + graph / torchao_cudnn": (78 / 80, "MISSED"),
    }
    text = report.markdown(results)
    assert "| ours | 100 (1.05x) |" in text and "INT8 attention | 80 (0.97x) |" in text


@pytest.mark.parametrize(("default", "no_replay", "verdict"), [(29.5, 45, "met"), (29.6, 45.1, "MISSED")])
def test_the_short_steps_targets(default, no_replay, verdict):
    results = Results()
    for row, ms in (("torchao_fp8", 32.5), ("default", default), ("no_replay", no_replay)):
        results.add(("steps", "flux_512", row), {"ms": ms})
    assert [target.verdict for target in targets(results) if target.value is not None] == [verdict] * 2


@pytest.mark.parametrize("name", ["flux_512", "wan_1560"])
def test_the_floors_count_the_stock_models_operations(name):
    case = models.CASES[name]
    architecture = {"flux": models.flux(3), "wan": models.wan(3, edge=1)}[case.family]
    model = models.build(architecture, "meta")
    with FlopCounterMode(display=False) as counter:
        model(**models.step_inputs(model, case))
    work = breakdown.work(model.config, architecture, case, eight_bit=False)
    operations = sum(amount for (_, unit), amount in work.items() if unit != "bytes")
    assert 0.98 < operations / counter.get_total_flops() <= 1  # the rest is outside the blocks


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("attention_statistics", "attention inputs"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_bias_TNT", "gemm"),
        ("attention_wide", "attention"),
        ("attention_16bit", "attention"),
        ("gemv", "gemv"),
        ("norm_rows", "norm"),
        ("void at::native::vectorized_elementwise_kernel<4>", "other"),
    ],
)
def test_kernel_classes(kernel, expected):
    assert breakdown.classify(kernel) == expected
