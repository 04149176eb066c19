import pytest
import torch

from surgery import formats
from surgery.runtime.loaded import loaded
from surgery.verify import display
from surgery.verify.layers import compare_layers
from tests.runtime.models import load
from tests.support import generic

LAYER = "transformer_blocks.0.ff.net.2"


def loaded_on(device, folder, activations="fp8", **options):
    return load(folder, device=device, dtype=torch.bfloat16, activations=activations, gemm="fixed", **options)


def failures(agreement):
    return {layer.name for layer in agreement.layers if not layer.ok}


@pytest.mark.parametrize(("activations", "form"), [("nvfp4", "nvfp4"), ("fp8", "e4m3"), ("bf16", "dense")])
@pytest.mark.parametrize("name", ["ltx2", "z_image_generic"])  # with biases and N = 1; without, and N = 341
def test_every_layer_agrees_on_noise_and_on_a_real_input(export, device, name, activations, form):
    model = loaded_on(device, export(name), activations)
    planned = sorted(layer.name for layer in loaded(model).plan.layers)
    for inputs, source in ((None, "noise"), (generic.inputs(name, device, torch.bfloat16), "real")):
        found = compare_layers(model, inputs, tokens=32)
        assert not failures(found) and found.ok and found.finite is (True if inputs else None)
        assert sorted(layer.name for layer in found.layers) == planned
        assert {(layer.input, layer.format) for layer in found.layers} == {(source, form)}
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("name", ["wan_small_awq", "wan_small_fp8", "flux_nvfp4_svdquant"])
def test_smoothing_fp8_weights_and_low_rank_terms(export, name):
    """Only the fused families have such exports."""
    found = compare_layers(load(export(name), activations="nvfp4"), tokens=8)
    assert found.layers and max(layer.error for layer in found.layers) < 1e-5


@pytest.mark.parametrize("real", [False, True])
def test_a_stale_expansion_fails_its_layer_and_no_other(export, device, real):
    model = loaded_on(device, export("sd3"), weights="expanded")
    model.get_submodule(LAYER).expanded.data[0] = 0
    found = compare_layers(model, generic.inputs("sd3", device, torch.bfloat16) if real else None)
    assert failures(found) == {LAYER} and not found.ok


def test_the_noise_is_seeded_and_fills_the_calibrated_range(export):
    model, seen = loaded_on("cpu", export("sd3")), []
    layer = model.get_submodule(LAYER)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert compare_layers(model) == compare_layers(model) and seen[0].equal(seen[1])
    limit = formats.from_bits(layer.input_scale_bits).item() * 6 * 448
    assert 0.9 * limit < seen[0].abs().max() < 1.005 * limit


def test_a_real_input_beyond_the_range_is_reported_and_saturates(export):
    model, inputs = loaded_on("cpu", export("sd3")), generic.inputs("sd3", dtype=torch.bfloat16)
    bits = model.get_submodule(LAYER).input_scale_bits
    bits.data = formats.to_bits(formats.from_bits(bits.data) / 16)
    found = compare_layers(model, inputs)
    assert found.ok and [layer.name for layer in found.layers if layer.clipped > 0.1] == [LAYER]


def test_an_output_that_is_not_finite_fails_and_blames_no_layer(export):
    model = loaded_on("cpu", export("sd3"))
    model.context_embedder.bias.data[0] = torch.nan
    found = compare_layers(model, generic.inputs("sd3", dtype=torch.bfloat16), tokens=8)
    assert not failures(found) and found.finite is False and not found.ok
    assert {layer.input for layer in found.layers} == {"real", "noise"}
    assert "NOT finite" in display.verdict(found)


def test_every_output_of_a_controlnet_has_to_be_finite(export):
    model = loaded_on("cpu", export("flux_controlnet"))
    model.controlnet_single_blocks[-1].bias.data[0] = torch.inf
    assert compare_layers(model, generic.inputs("flux_controlnet", dtype=torch.bfloat16)).finite is False
