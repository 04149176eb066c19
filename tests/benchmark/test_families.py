"""The `families` section on toy models. No time is asserted, only that each row measures and checks."""

import pytest
import torch

from scripts.benchmark import families, report
from scripts.benchmark.family_models import MODELS
from scripts.benchmark.results import Results
from scripts.benchmark.settings import Settings
from scripts.benchmark.targets import targets


@pytest.fixture
def contest(tmp_path):
    with torch.no_grad():
        yield lambda name: families.Contest(name, Settings(torch.device("cpu"), tmp_path, (), tiny=True))


@pytest.mark.parametrize("name", MODELS)
def test_each_model_takes_its_inputs_and_passes_the_check(contest, name):
    record = contest(name).measure("default")
    assert "error" not in record and 0 < record["block_error"] < 0.1 and record["weights_gb"] > 0


def test_a_block_that_is_left_out_is_a_failure(contest):
    krea = contest("krea2")
    krea.ready("default")
    del krea.packed["fp8"].transformer_blocks[1]
    assert "wrong output" in krea.measure("default")["error"]


def test_the_section_runs_in_processes_and_reports(tmp_path, capsys):
    settings, results = Settings(torch.device("cpu"), tmp_path, (), ("int8",), tiny=True), Results()
    families.families(settings, ["minimax_h3"], results, warm=True)
    assert not results.failures() and "minimax_h3 int8: compiled" in capsys.readouterr().out
    shown = report.markdown(results, kernels=True)
    assert "Top kernels: minimax_h3, int8" in shown and "One step of each model" in shown


def test_targets_are_judged_from_the_rows():
    results = Results()
    times = {"torchao_fp8": 100.0, "default": 95.0, "int8": 80.0, "nvfp4": 104.5}
    results.records = {("families", "krea2", row): {"ms": ms} for row, ms in times.items()}
    assert {t.name: t.verdict for t in targets(results) if t.value is not None} == {
        "krea2: default / torchao_fp8": "MISSED",
        "krea2: int8 / torchao_fp8": "met",
        "krea2: aim, int8 / torchao_fp8": "MISSED",
        "krea2: NVFP4's time / FP8's": "MISSED",
    }
