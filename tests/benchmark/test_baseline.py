"""`--baseline`, against copies of this checkout."""

import math
import shutil
from pathlib import Path

import pytest
import torch

from scripts.benchmark import baseline, report, steps, workflows
from scripts.benchmark.family import Family
from scripts.benchmark.results import Results
from scripts.benchmark.settings import Settings
from scripts.benchmark.targets import targets

ROOT = Path(__file__).resolve().parents[2]
CASE = "wan_32760"
# Makes the copy's options differ in ways that only its own process can show.
FAULTS = """
import surgery

_configure = surgery.configure


def configure(model, **options):
    print("Noise on the standard output.", flush=True)
    if options["attention"] == "int8":
        raise OptionError("planted")
    _configure(model, **options)
    model.proj_out.weight.data *= -1 if options["stock_attention"] != vars(model).get("flipped", False) else 1
    vars(model)["flipped"] = options["stock_attention"]
"""


def verdict(results):
    return next((t.value, t.verdict) for t in targets(results) if t.name.startswith("no row more than 2%"))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    other, work = tmp_path_factory.mktemp("other"), tmp_path_factory.mktemp("work")
    for name in ("surgery", "kernels", "recipes"):
        shutil.copytree(ROOT / name, other / name)
    with (other / "surgery" / "__init__.py").open("a") as file:
        file.write(FAULTS)
    rows = ("default", "int8_graph", "stock_attention")
    settings = Settings(torch.device("cpu"), work, (CASE,), rows, tiny=True, baseline=other)
    with baseline.started(settings) as worker, torch.no_grad():
        family = Family("wan", settings, Results(), worker)
        family.prepare()
        for section in (steps.steps, workflows.lora, workflows.offload):
            section(family)
    return family


@pytest.mark.parametrize(
    "key", [("steps", CASE, "default"), ("lora", CASE, "rank 64"), ("offload", CASE, "group, stream")]
)
def test_both_trees_run_the_same_weights_on_the_same_inputs(family, key):
    record = family.results.records[key]
    assert key not in family.results.failures()
    assert record["cosine_baseline"] == pytest.approx(1, abs=1e-9)
    assert record["against_baseline"] == record["ms"] / record["baseline_ms"]
    assert f"| {' '.join(key)} |" in report.markdown(family.results)


@pytest.mark.parametrize(("row", "cause"), [("int8_graph", "planted"), ("stock_attention", "is not ours")])
def test_a_fault_in_the_baseline_fails_the_run_and_keeps_our_figure(family, row, cause):
    assert cause in family.results.failures()["steps", CASE, row]
    assert family.results.value("steps", CASE, row) > 0
    assert verdict(family.results) == (math.inf, "MISSED")


def test_the_baselines_checkpoint_does_not_stay_on_the_disk(family):
    assert [path.name for path in family.settings.work.glob("wan-*")] == [family.folder.name]


def test_a_worker_that_has_ended_says_so(family):
    with pytest.raises(baseline.BaselineError, match="has ended"):
        family.baseline.ask("wan", "unload")


def test_a_worker_refuses_another_package_than_the_baselines(family):
    with pytest.raises(SystemExit, match="imported surgery from"):
        baseline.serve(family.settings, family.settings.baseline)


@pytest.mark.parametrize(("worst", "expected"), [(1.02, "met"), (1.021, "MISSED")])
def test_the_slowest_row_decides(worst, expected):
    results = Results()
    results.add(("steps", "flux_512", "torchao_fp8"), {"error": "a peer's failure is not ours"})
    assert verdict(results) == (None, "not measured")
    results.add(("steps", "flux_512", "default"), {"ms": 1.0, "against_baseline": 0.8})
    results.add(("ladder", "flux_512", "unfused"), {"ms": 1.0, "against_baseline": worst})
    assert verdict(results) == (worst, expected)
    results.add(("steps", "flux_512", "graph"), {"error": "it raised"})
    assert verdict(results) == (math.inf, "MISSED")
