import pytest
import torch

import surgery
from scripts.benchmark import models
from surgery import formats
from surgery.runtime.loaded import loaded
from surgery.verify.inputs import random_inputs
from surgery.verify.ranking import rank_layers
from tests.runtime.models import inputs_of, load, stock_twin
from tests.support import generic


def ranked(planted, device="cpu", change=lambda model: None, reference=None):
    model = load(planted.export, device=device, dtype=torch.bfloat16, activations="fp8", gemm="cublas")
    change(model)
    reference = reference or type(model).from_pretrained(planted.original, torch_dtype=torch.bfloat16)
    ranking = rank_layers(model, reference, random_inputs(model, 64))
    assert {parameter.device.type for parameter in reference.parameters()} == {"cpu"}
    return model, ranking


def test_the_fragile_layer_comes_first_and_is_suggested(planted, device):
    model, ranking = ranked(planted, device)
    assert ranking.layers[0].name == planted.fragile and ranking.suggested[0] == planted.fragile
    assert ranking.share(planted.fragile) > 0.5
    packed = [segment.name for layer in loaded(model).plan.layers for segment in layer.segments]
    assert sorted(layer.name for layer in ranking.layers) == sorted(packed)
    assert all(0.05 < layer.weight_error < 0.15 for layer in ranking.layers)
    assert all(0.02 < layer.output_error < 0.2 for layer in ranking.layers[1:])


def test_a_layer_that_clips_is_suggested(planted):
    name = planted.fragile.replace("net.2", "net.0.proj")

    def calibrate_too_low(model):
        layer = model.get_submodule(name)
        for bits in (layer.input_scale_bits, layer.alpha_bits):
            bits.data = formats.to_bits(formats.from_bits(bits.data) / 4)

    _, ranking = ranked(planted, change=calibrate_too_low)
    assert next(layer.clipped for layer in ranking.layers if layer.name == name) > 0.1
    assert name in ranking.suggested


def test_another_model_is_refused_as_the_reference(planted):
    with pytest.raises(surgery.CheckpointError, match="another model or expert"):
        ranked(planted, reference=models.build(planted.architecture, seed=1))
    with pytest.raises(surgery.CheckpointError, match="num_attention_heads is 2, not 1"):
        ranked(
            planted, reference=models.build(models.tiny(planted.architecture.family, num_attention_heads=2))
        )


@pytest.mark.parametrize("name", ["flux_schnell", "flux_nvfp4_svdquant", "wan_small_awq"])
def test_a_model_adds_no_error_to_its_own_decoded_weights(export, name):
    ranking = rank_layers(load(export(name)), stock_twin(export(name)), inputs_of(export(name)))
    assert max(max(layer.added, layer.output_error, layer.weight_error) for layer in ranking.layers) < 1e-5
    assert ("proj_out" in {layer.name for layer in ranking.layers}) == (name == "flux_schnell")


@pytest.mark.parametrize("name", ["z_image_generic", "flux_controlnet", "hunyuan_video15"])
def test_without_a_recipe_a_spoiled_layer_comes_first(export, name):
    """These return a list, return two lists, and have blocks inside another module."""
    model = load(export(name))
    plan = loaded(model).plan
    spoiled = [layer.name for layer in plan.layers if layer.name.startswith(f"{plan.blocks[0]}.")][-1]
    bits = model.get_submodule(spoiled).weight_scale_bits
    bits.data = formats.to_bits(1.25 * formats.from_bits(bits.data))
    ranking = rank_layers(model, generic.stock_twin(export(name)), generic.inputs(name))
    assert sorted(layer.name for layer in ranking.layers) == sorted(layer.name for layer in plan.layers)
    first, second = ranking.layers[:2]
    assert first.name == spoiled and first.weight_error == pytest.approx(0.25, abs=1e-4)
    assert second.added < 1e-5 < min(first.added, ranking.error) and ranking.suggested == (spoiled,)


def test_without_a_recipe_the_reference_visits_the_device(export, device):
    model = load(export("sd3"), device=device, dtype=torch.bfloat16, activations="fp8", gemm="cublas")
    reference = generic.stock_twin(export("sd3")).bfloat16()
    ranking = rank_layers(model, reference, generic.inputs("sd3", device, torch.bfloat16))
    assert all(0.005 < layer.output_error < 0.1 for layer in ranking.layers) and 0 < ranking.error < 0.1
    assert {tensor.device.type for tensor in reference.state_dict().values()} == {"cpu"}
