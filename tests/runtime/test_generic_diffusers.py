"""Classes without a recipe among the rest of diffusers: LoRA, offloading, compiling and graphs."""

import contextlib

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend

import surgery
from surgery.checkpoint.cache import ensure_converted
from tests.runtime.models import ON_GPU, assert_same, cosine, error, load, lora_for
from tests.support.generic import inputs, outputs, stock_twin
from tests.support.recorded_graphs import recorded_graphs


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def offload(model, kind, folder):
    """Ways that really take a resting module's tensors away, even without a GPU."""
    if kind == "sequential":
        cpu_offload(model, torch.device("cpu"))
    else:
        groups = dict(offload_type=f"{kind}_level", num_blocks_per_group=1 if kind == "block" else None)
        model.enable_group_offload(torch.device("cpu"), offload_to_disk_path=str(folder), **groups)


@pytest.mark.parametrize("name", ["ltx2", "qwen_image21_generic", "flux2_generic"])
def test_a_lora_is_loaded_scaled_and_removed(export, name):
    model, twin, call = load(export(name)), stock_twin(export(name)), inputs(name)
    before, lora = outputs(model, call), lora_for(twin, 0.2)
    for each in (model, twin):
        each.load_lora_adapter(dict(lora), adapter_name="style")
        each.set_adapters("style", 0.5)
    assert_same(outputs(model, call), outputs(twin, call))
    assert error(outputs(model, call), before) > 1e-3 and "GEMM + LoRA" in surgery.explain(model)
    with pytest.raises(surgery.OptionError, match="cannot be fused"):
        model.fuse_lora()
    model.unload_lora()
    assert torch.equal(outputs(model, call), before)


@pytest.mark.parametrize("name", ["z_image_generic", "flux_controlnet"])
def test_an_added_adapter_takes_the_models_dtype(export, device, name):
    model = load(export(name), **ON_GPU | dict(device=device, activations="bf16"))
    twin = stock_twin(export(name))
    before = outputs(twin, inputs(name))
    torch.manual_seed(0)
    for each in (model, twin):
        each.add_adapter(
            LoraConfig(r=4, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False)
        )
    for key, tensor in model.named_parameters():
        if "lora_" in key:
            assert (tensor.dtype, tensor.device.type) == (torch.bfloat16, device)
            twin.get_parameter(key).data.copy_(tensor.data)
    found, expected = outputs(model, inputs(name, device, torch.bfloat16)), outputs(twin, inputs(name))
    assert error(found, expected) < 0.25 * error(before, expected)


@pytest.mark.parametrize("kind", ["sequential", "block", "leaf"])
@pytest.mark.parametrize("name", ["flux_controlnet", "flux2_generic", "z_image_generic"])
def test_offloading(export, name, kind, tmp_path):
    model = load(export(name), attention="fp8" if name == "flux_controlnet" else "int8")
    if name == "flux2_generic":
        model.load_lora_adapter(lora_for(stock_twin(export(name)), 0.2))
    expected, report = outputs(model, inputs(name)), surgery.explain(model)
    offload(model, kind, tmp_path)
    for _ in range(2):
        assert_same(outputs(model, inputs(name)), expected)
    assert surgery.explain(model) == report


def test_a_device_map_that_leaves_layers_without_bias_on_the_disk(export, tmp_path):
    twin, call = stock_twin(export("flux2_generic")), inputs("flux2_generic")
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in twin.named_children()}
    folder = ensure_converted(export("flux2_generic"))
    model = type(twin).from_pretrained(folder, device_map=places, offload_folder=tmp_path)
    assert_same(outputs(model, call), outputs(twin, call))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sequential", "block", "leaf"])
def test_offloading_on_the_gpu(export, kind):
    model, call = (
        load(export("flux2_generic"), **ON_GPU | dict(device="cpu")),
        inputs("flux2_generic", "cuda", torch.bfloat16),
    )
    if kind == "sequential":
        cpu_offload(model, torch.device("cuda"))
    else:
        groups = dict(offload_type=f"{kind}_level", num_blocks_per_group=1 if kind == "block" else None)
        model.enable_group_offload(torch.device("cuda"), use_stream=True, **groups)
    expected = outputs(load(export("flux2_generic"), **ON_GPU), call)
    for _ in range(2):  # the first call learns the order in which to prefetch
        assert torch.equal(outputs(model, call), expected)


@pytest.mark.parametrize(("name", "attention"), [("flux_controlnet", "fp8"), ("pixart", "bf16")])
def test_a_whole_step_is_one_graph(export, compiler, name, attention):
    model = load(export(name), activations="nvfp4", attention=attention)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(outputs(compiled, inputs(name)), outputs(model, inputs(name)))


def test_repeated_blocks_with_a_key_mask_share_their_compiled_code(export, compiler):
    name = "qwen_image21_generic"
    model = load(export(name), activations="fp8", attention="int8")
    expected, counter = outputs(model, inputs(name)), CompileCounterWithBackend("aot_eager")
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert_same(outputs(model, inputs(name)), expected)
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor_on_the_gpu(export, compiler):
    model = load(export("flux2_generic"), **ON_GPU, attention="int8", attention_min_tokens=0)
    call = inputs("flux2_generic", "cuda", torch.bfloat16)
    expected = outputs(model, call)
    model.compile_repeated_blocks(fullgraph=True)
    assert cosine(outputs(model, call), expected) >= 0.9995


def test_a_step_is_replayed_as_a_graph(export, device):
    model = load(
        export("flux2_generic"), **ON_GPU | dict(device=device), attention="int8", attention_min_tokens=0
    )
    calls = [inputs("flux2_generic", device, torch.bfloat16, seed) for seed in range(3)]
    expected = [outputs(model, call) for call in calls]
    with recorded_graphs() if device == "cpu" else contextlib.nullcontext():
        surgery.configure(model, cuda_graph=True)
        for call, result in zip(calls, expected, strict=True):
            assert torch.equal(outputs(model, call), result)
        assert len(model.forward.graphs.steps) == 1
