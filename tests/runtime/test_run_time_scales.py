"""Layers without a calibrated input scale, which get one for each token from the call's own data."""

import contextlib

import pytest
import torch

import surgery
from surgery.engine import replay
from surgery.verify.layers import compare_layers
from surgery.verify.sites import compare_paths
from tests.checkpoint.editing import copy_of, edit_tensors
from tests.runtime.models import FLUX, WAN, error, inputs_of, load, lora_for, pipeline, run, stock_twin
from tests.support import generic
from tests.support.gpu import MODES, USUAL_MODE
from tests.support.recorded_graphs import recorded_graphs

QUANTIZED = [mode for mode in MODES if mode != "bf16"]
ROUNDING = {"fp8": 0.045, "nvfp4": 0.11}  # of one layer's output; `fp8` mode also rounds NVFP4 weights


def without_input_scales(source, target, only=lambda name: True):
    with edit_tensors(copy_of(source, target)) as tensors:
        for name in [name for name in tensors if name.endswith(".input_scale") and only(name)]:
            del tensors[name]
    return target


@pytest.fixture(scope="module", params=[WAN, FLUX, "FP8 rows"])
def uncalibrated(request, export, tmp_path_factory):
    """A checkpoint, and the export that has inputs for it."""
    folder, source = tmp_path_factory.mktemp("uncalibrated"), export(WAN if request.param == WAN else FLUX)
    if request.param != "FP8 rows":
        return without_input_scales(source, folder / "nvfp4"), source, {}
    stock_twin(source).save_pretrained(folder)
    return folder, source, {"format": "fp8"}


def subject(uncalibrated, device, **options):
    folder, source, conversion = uncalibrated
    options = dict(device=device, dtype=torch.bfloat16, activations=USUAL_MODE, gemm="fixed") | options
    return load(folder, **conversion, **options), inputs_of(source, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("activations", QUANTIZED)
def test_they_are_as_good_as_calibrated_ones_and_stay_fused(uncalibrated, device, activations):
    model, inputs = subject(uncalibrated, device, activations=activations)
    source = uncalibrated[1]
    exact = run(stock_twin(source), inputs_of(source))
    calibrated = run(
        load(source, dtype=torch.bfloat16, activations=activations), inputs_of(source, dtype=torch.bfloat16)
    )
    assert error(run(model, inputs), exact) < 1.2 * error(calibrated, exact)
    report = surgery.explain(model)
    assert "run-time scales" in report and "static scale" not in report and "norm kernel, stores" in report
    agreement = compare_paths(model, inputs)
    assert agreement.ok and {site.format for site in agreement.sites} > {"dense"}


@pytest.mark.parametrize("activations", QUANTIZED)
def test_no_input_is_too_large_or_too_small(uncalibrated, device, activations):
    model, _ = subject(uncalibrated, device, activations=activations)
    linear = next(
        m for name, m in model.named_modules() if name.endswith("1.ffn.net.2") or "proj_mlp" in name
    )
    linear.bias.zero_()
    x = torch.randn(5, linear.in_features, generator=torch.Generator().manual_seed(0))
    x[0, 3] = 1000
    x = (x * torch.tensor([1, 1e6, 1e-6, 1, 0])[:, None]).to(device, torch.bfloat16)
    found, exact = linear(x), x.float() @ linear.decode().T
    assert all(error(found[row], exact[row]) < 1.3 * ROUNDING[activations] for row in range(4))
    assert not found[4].any()


def test_recordings_and_graphs_remember_no_scale(uncalibrated, device, monkeypatch):
    (plain, inputs), (model, _) = (subject(uncalibrated, device, replay_launches=on) for on in (False, True))
    monkeypatch.setattr(replay, "pays", lambda x: True)
    text = inputs["encoder_hidden_states"]
    calls = [inputs | {"encoder_hidden_states": gain * text} for gain in (1, 1, 1, 300, 0.01)]
    expected = [run(plain, call) for call in calls]
    assert all(torch.equal(run(model, call), y) for call, y in zip(calls, expected, strict=True))
    assert "on, 0 of" not in surgery.explain(model)
    with recorded_graphs() if device == "cpu" else contextlib.nullcontext():
        surgery.configure(model, cuda_graph=True)
        assert all(torch.equal(run(model, call), y) for call, y in zip(calls, expected, strict=True))


@pytest.mark.gpu
def test_a_step_never_waits_for_them(uncalibrated):
    model, inputs = subject(uncalibrated, "cuda", replay_launches=False)
    expected = run(model, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = run(model, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found, expected)


def test_lora_and_compiling(uncalibrated, device):
    (model, inputs), (exact, _) = (subject(uncalibrated, device, activations=a) for a in (USUAL_MODE, "bf16"))
    for each in (model, exact):
        pipeline(each).load_lora_weights(lora_for(stock_twin(uncalibrated[1]), 0.3, rank=8))
    found = run(model, inputs)
    assert error(found, run(exact, inputs)) < 0.06
    assert error(run(torch.compile(model, fullgraph=True, backend="eager"), inputs), found) < 0.02


def test_static_and_run_time_scales_in_one_block(export, device, tmp_path):
    folder = without_input_scales(
        export(FLUX), tmp_path / "some", lambda name: "to_k" in name or "mlp" in name
    )
    model, inputs = subject((folder, export(FLUX), {}), device, activations=QUANTIZED[-1])
    report = surgery.explain(model)
    assert "run-time scales" in report and "static scale" in report
    assert compare_paths(model, inputs).ok


def test_the_generic_level(export, device, tmp_path):
    folder = without_input_scales(export("flux2_generic"), tmp_path / "generic")
    model = load(folder, device=device, dtype=torch.bfloat16, activations=QUANTIZED[-1], gemm="fixed")
    agreement = compare_layers(model, generic.inputs("flux2_generic", device, torch.bfloat16))
    assert agreement.ok and "dense" not in {layer.format for layer in agreement.layers}
    assert "run-time scales" in surgery.explain(model)
