"""Loading names all the kernels that requests of any size will need. These run on a pretended GPU."""

import dataclasses
import logging
import threading

import pytest
import torch

import surgery
from scripts.benchmark import models, synthetic
from surgery import families
from surgery.checkpoint.convert import convert
from surgery.cuda import background, builds, rehearsal
from surgery.errors import KernelError, OptionError
from surgery.runtime import ahead
from surgery.runtime.quantizer import SurgeryQuantizer
from tests.runtime.models import lora_for, pipeline
from tests.support import generic, tiny

# Rows and columns of tokens, and the prompt's length: on both sides of each threshold.
SIZES = [(1, 2, 1), (8, 8, 77), (24, 24, 512), (50, 50, 600), (91, 91, 512)]
FAMILIES = ("flux2_dev", "z_image_wide", "qwen_image_edit", "krea2", "minimax_h3", "qwen_image21")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ahead")
    for name, config in (("flux", {}), ("wan", dict(ffn_dim=256, rope_max_seq_len=256))):
        source = synthetic.export_quickly(models.tiny(name, blocks=5, **config), folder / f"{name}-source")
        convert(source, folder / name)
    return folder


def load(gpu, folder, monkeypatch, **options):
    """As on a GPU: the kernels start compiling before the weights load."""

    def before_weights(quantizer, model, real=SurgeryQuantizer._process_model_before_weight_loading, **given):
        real(quantizer, model, **given | {"device_map": {"": gpu.device}})

    with monkeypatch.context() as patch:
        patch.setattr(SurgeryQuantizer, "_process_model_before_weight_loading", before_weights)
        patch.setattr("surgery.runtime.quantizer.upload", lambda tensors, device: tensors)
        model = surgery.load_transformer(folder, device="cpu", **options)
    background.finish()
    return gpu.place(model)


@torch.no_grad()
def step(gpu, model, name, rows, columns, text):
    inputs = models.step_inputs(model, models.Case(name, 1, rows, columns, text))
    with gpu.holding_tensors():
        model(**inputs)


@pytest.mark.parametrize(
    ("pretended", "name", "options"),
    [
        (90, "flux", {}),
        (90, "wan", dict(attention="fp8")),
        (90, "wan", dict(attention="int8", attention_density=0.25)),
        (120, "flux", dict(attention="int8", attention_min_tokens=0)),
    ],
    indirect=["pretended"],
    ids=str,
)
def test_no_size_compiles_anything(pretended, checkpoints, monkeypatch, name, options):
    model = load(pretended, checkpoints / name, monkeypatch, **options)
    compiled = len(pretended.ahead)
    for size in SIZES:
        step(pretended, model, name, *size)
    background.finish()
    assert pretended.on_demand == [] and len(pretended.ahead) == len(set(pretended.ahead)) == compiled


@pytest.mark.parametrize("name", FAMILIES)
def test_the_other_families(pretended, export, monkeypatch, name):
    monkeypatch.setattr(ahead, "_SIDES", (16,))  # these tiny models have few positions
    model = load(pretended, export(name), monkeypatch, attention="int8", attention_min_tokens=0)
    family = families.family(model._surgery.plan.family)
    for side in (4, 25):
        inputs = family.sample_inputs(model.config, side, side, lambda *shape: torch.zeros(shape).bfloat16())
        with pretended.holding_tensors(), torch.no_grad():
            model(**inputs)
    assert pretended.on_demand == []


def test_that_fails_without_the_rehearsal(pretended, checkpoints, monkeypatch):
    monkeypatch.setenv(background.VARIABLE, "0")
    model = load(pretended, checkpoints / "flux", monkeypatch)
    step(pretended, model, "flux", *SIZES[0])
    first = len(pretended.on_demand)
    step(pretended, model, "flux", *SIZES[-1])
    assert 0 < first < len(pretended.on_demand) and pretended.ahead == []


def test_a_lora_compiles_once_for_all_sizes(pretended, checkpoints, monkeypatch):
    model = load(pretended, checkpoints / "flux", monkeypatch)
    stock = models.build(models.tiny("flux", blocks=5), dtype=torch.float32)
    pipeline(model).load_lora_weights(lora_for(stock, rank=8))
    step(pretended, model, "flux", *SIZES[1])
    background.finish()
    assert any("LOW_RANK=1" in name for name in pretended.ahead)
    pretended.on_demand.clear()
    for size in SIZES:
        step(pretended, model, "flux", *size)
    assert pretended.on_demand == []


def test_a_new_prompt_or_a_near_size_tunes_nothing(pretended, checkpoints, monkeypatch):
    model, timings = load(pretended, checkpoints / "wan", monkeypatch), []
    for size in [(32, 32, 512), (32, 32, 7), (24, 24, 300), (20, 50, 511), (32, 33, 512)]:
        step(pretended, model, "wan", *size)
        timings.append(pretended.timings)
    assert 0 < timings[0] == timings[3] < timings[4]


@torch.no_grad()
def test_a_class_without_a_family(pretended, monkeypatch, tmp_path):
    spec = generic.MODELS["flux_controlnet"]
    surgery.optimize(tiny.build_model(spec, 0).bfloat16()).save_pretrained(tmp_path / "model")
    model = load(pretended, tmp_path / "model", monkeypatch)
    layers = [module for module in model.modules() if isinstance(module, ahead.PackedLinear)]
    for rows in (1, 77, 3000):
        for layer in layers:
            x = torch.zeros(rows, layer.in_features, dtype=torch.bfloat16)
            with pretended.holding_tensors(False):
                layer._binding.precision.on(x.device, x.dtype)
            with pretended.holding_tensors():
                layer(x)
    assert layers and pretended.ahead and pretended.on_demand == []


def test_a_failure_in_the_background_is_raised_where_the_kernel_is_needed(
    pretended, checkpoints, monkeypatch
):
    pretended.broken = "CLUSTER=2, KEY_LENGTHS"
    model = load(pretended, checkpoints / "flux", monkeypatch)
    step(pretended, model, "flux", *SIZES[1])
    with pytest.raises(KernelError, match="cannot compile attention_16bit"):
        step(pretended, model, "flux", *SIZES[-1])
    pretended.broken = "nothing"
    step(pretended, model, "flux", *SIZES[-1])


def test_a_rehearsal_that_breaks_costs_only_time(pretended, checkpoints, monkeypatch, caplog):
    broken = dataclasses.replace(families.family("flux"), sample_inputs=None)
    monkeypatch.setattr("surgery.families.flux.FAMILY", broken)
    with caplog.at_level(logging.DEBUG, "surgery"):
        model = load(pretended, checkpoints / "flux", monkeypatch)
    step(pretended, model, "flux", *SIZES[1])
    assert "stopped early" in caplog.text and pretended.on_demand and vars(rehearsal.current) == {}


def test_a_rehearsal_neither_launches_nor_passes_the_self_test(pretended, stand_in, checkpoints, monkeypatch):
    model = load(pretended, checkpoints / "flux", monkeypatch)
    assert pretended.ahead and stand_in.launches == [] and pretended.verified == []
    step(pretended, model, "flux", *SIZES[1])
    assert {"the norm kernel", "16-bit attention"} <= set(pretended.verified)


class TestBuilds:
    @pytest.fixture(autouse=True)
    def two_threads(self, monkeypatch, tmp_path):
        monkeypatch.setenv("SURGERY_CACHE", str(tmp_path))
        monkeypatch.setenv(background.VARIABLE, "2")
        yield
        background.finish()

    def test_they_run_side_by_side_and_once(self):
        together, compiled = threading.Barrier(2, timeout=20), []

        def build(key):
            return builds.build(key, key, lambda: (compiled.append(key), together.wait(), key.encode())[-1])

        for key in "abab":
            build(key).start(spare=False)
        assert [build(key).result() for key in "ab"] == [b"a", b"b"] and sorted(compiled) == ["a", "b"]

    def test_spare_ones_come_last_and_a_needed_one_does_not_queue(self, monkeypatch):
        monkeypatch.setenv(background.VARIABLE, "1")
        busy, order = threading.Event(), []
        background.submit(lambda: busy.wait(20), spare=False)
        made = {key: builds.build(key, key, lambda key=key: order.append(key) or b"x") for key in "abc"}
        for key, build in made.items():
            build.start(spare=key != "b")
        made["c"].result()
        busy.set()
        background.finish()
        assert order == ["c", "b", "a"]

    def test_a_bad_number_of_threads_is_refused(self, monkeypatch):
        monkeypatch.setenv(background.VARIABLE, "many")
        with pytest.raises(OptionError, match=background.VARIABLE):
            background.threads()
