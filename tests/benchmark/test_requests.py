"""Whole requests, the start-up and the soak, on toy models."""

import threading

import pytest
import torch

from scripts.benchmark import report, requests, soak, startup
from scripts.benchmark.family import Family
from scripts.benchmark.results import Results
from scripts.benchmark.settings import Settings
from surgery.cli import main


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    from surgery.checkpoint.convert import convert

    settings = Settings(torch.device("cpu"), tmp_path_factory.mktemp("requests"), ("flux_1024",), tiny=True)
    with pytest.MonkeyPatch.context() as patch:  # in this process, which is quicker
        patch.setattr("scripts.benchmark.trees.Tree.convert", lambda _, source, out: convert(source, out))
        Family("flux", settings, Results()).prepare()
    return settings


@pytest.fixture
def family(prepared):
    with torch.no_grad():
        yield Family("flux", prepared, Results())


def test_a_request_is_the_sum_of_its_stages_and_a_wrong_one_is_no_figure(family):
    session = requests._Session(family)
    record = session.measure("default")
    stages = [record[stage] for stage in ("text", "steps", "decoder", "rest")]
    assert "error" not in record and min(stages) > 0 and sum(stages) == pytest.approx(record["seconds"])
    block = family.ours.model.transformer_blocks[0]
    with block.register_forward_hook(lambda _, args, output: (output[0], 2 * output[1])):
        assert "wrong latents" in session.measure("default")["error"]


def test_the_start_up_rows(family, monkeypatch):
    def in_this_process(arguments, cache):
        monkeypatch.setenv("SURGERY_CACHE", str(cache))
        _, module, *rest = map(str, arguments)
        assert main(rest) == 0 if module == "surgery" else startup.measure(*rest) is None

    monkeypatch.setattr(startup, "run_python", in_this_process)
    startup.startup(family)
    assert family.results.failures() == {} and len(family.results.section("startup")) == 3
    assert "load to the first step, after surgery warm" in report.markdown(family.results)


def test_a_slice_of_the_soak(device, tmp_path, monkeypatch):
    monkeypatch.setattr(
        soak, "MAX_GROWTH", dict.fromkeys(soak.MAX_GROWTH, float("inf"))
    )  # too short for that
    monkeypatch.setitem(soak.SIZES, "cpu", soak.SIZES["cpu"][:2])
    monkeypatch.setitem(soak.SIZES, "cuda", soak.SIZES["cuda"][:2])
    record = soak.run(torch.device(device), tmp_path, rounds=2, each=1)
    assert "error" not in record and record["requests"] == 8


@pytest.mark.parametrize("fault", ["results differ", "keeps growing"])
def test_the_soak_notices(fault, tmp_path, monkeypatch):
    lost = []

    def draw(server, model, request):
        if fault == "keeps growing":
            lost.append([object() for _ in range(soak.MAX_GROWTH["python_objects"])])
        return request, fault == "results differ" and threading.current_thread() is threading.main_thread()

    monkeypatch.setattr(soak._Server, "draw", draw)
    monkeypatch.setattr(soak._Server, "configure", lambda *_: None)
    assert fault in soak.run(torch.device("cpu"), tmp_path, rounds=2, each=1)["error"]
