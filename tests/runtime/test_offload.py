"""Offloading moves weights between calls, so no module may keep a pointer or read another's tensors."""

import pytest
import torch
from accelerate import cpu_offload

import surgery
from tests.runtime.models import (
    ON_GPU,
    assert_same,
    error,
    generate,
    inputs_of,
    load,
    lora_for,
    pipeline,
    run,
    stock_twin,
)

BLOCKS = dict(offload_type="block_level", num_blocks_per_group=1)
LEAVES = dict(offload_type="leaf_level")


def offload_on_cpu(model, kind, tmp_path):
    """Ways that really take a resting module's tensors away, even without a GPU."""
    if kind == "sequential":
        cpu_offload(model, torch.device("cpu"))
    else:
        groups = BLOCKS if kind == "blocks" else LEAVES
        model.enable_group_offload(torch.device("cpu"), offload_to_disk_path=str(tmp_path), **groups)


@pytest.mark.parametrize("kind", ["sequential", "blocks", "leaves"])
def test_offload_keeps_the_fused_path(twins, kind, tmp_path):
    surgery.configure(twins.ours, activations="fp8", weights="expanded")
    expected, report = run(twins.ours, twins.inputs), surgery.explain(twins.ours)
    offload_on_cpu(twins.ours, kind, tmp_path)
    for _ in range(2):
        assert_same(run(twins.ours, twins.inputs), expected)  # the CPU's GEMM depends on alignment
    assert surgery.explain(twins.ours) == report
    with pytest.raises(ValueError, match="before enabling offloading"):
        surgery.configure(twins.ours, weights="packed")


@pytest.mark.parametrize("kind", ["sequential", "blocks", "leaves"])
def test_offload_with_lora(twins, kind, tmp_path):
    lora = lora_for(twins.stock, 0.1)
    for model in (twins.ours, twins.stock):
        pipeline(model).load_lora_weights(dict(lora))
    offload_on_cpu(twins.ours, kind, tmp_path)
    assert_same(run(twins.ours, twins.inputs), run(twins.stock, twins.inputs))


@pytest.mark.parametrize("groups", [BLOCKS, LEAVES], ids=["blocks", "leaves"])
def test_lora_loaded_after_offload(twins, groups):
    ours, stock, lora = pipeline(twins.ours), pipeline(twins.stock), lora_for(twins.stock, 0.1)
    twins.ours.enable_group_offload(torch.device("cpu"), **groups)
    before = generate(ours)
    for pipe in (ours, stock):
        pipe.load_lora_weights(dict(lora))
        pipe.set_adapters(pipe.get_active_adapters(), 0.5)
    assert_same(generate(ours), generate(stock))
    ours.unload_lora_weights()
    assert torch.equal(generate(ours), before)


@pytest.mark.parametrize(
    "name", ["wan_i2v", "wan_small_fp8attn", "flux_nvfp4_fp8attn", "flux_nvfp4_svdquant"]
)
def test_every_tensor_is_read_by_its_owner(export, name):
    model = load(export(name), activations="nvfp4", attention="fp8" if "fp8attn" in name else "int8")
    expected = run(model, inputs_of(export(name)))
    cpu_offload(model, torch.device("cpu"))
    assert torch.equal(run(model, inputs_of(export(name))), expected)


GPU_OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(),
    "blocks": lambda pipe: group_offload(pipe, BLOCKS),
    "blocks, streams": lambda pipe: group_offload(pipe, BLOCKS, use_stream=True),
    "blocks, recorded": lambda pipe: group_offload(pipe, BLOCKS, use_stream=True, record_stream=True),
    "leaves, streams": lambda pipe: group_offload(pipe, LEAVES, use_stream=True),
}


def group_offload(pipe, groups, **streams):
    pipe.transformer.enable_group_offload(torch.device("cuda"), **groups, **streams)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GPU_OFFLOADS)
def test_offload_on_the_gpu(folder, kind):
    """Loaded on the CPU with `auto`, the model must take the GPU's mode."""
    resident = load(folder, **ON_GPU | dict(activations="auto"))
    offloaded = load(folder, **ON_GPU | dict(activations="auto", device="cpu"))
    pipe = pipeline(offloaded)
    GPU_OFFLOADS[kind](pipe)
    assert torch.equal(generate(pipe), generate(pipeline(resident)))
    assert surgery.explain(offloaded).splitlines()[:2] == surgery.explain(resident).splitlines()[:2]
    assert not any(tensor.is_cuda for name, tensor in offloaded.named_parameters() if name.endswith("codes"))


@pytest.mark.gpu
def test_group_offload_leaves_the_embedder_in_pinned_memory(folder):
    model = load(folder, **ON_GPU | dict(device="cpu"))
    embedder = model.condition_embedder if hasattr(model, "condition_embedder") else model.time_text_embed
    before = [parameter.detach().clone() for parameter in embedder.parameters()]
    GPU_OFFLOADS["blocks, streams"](pipeline(model))
    run(model, inputs_of(folder, device="cuda", dtype=torch.bfloat16))
    for parameter, expected in zip(embedder.parameters(), before, strict=True):
        assert parameter.is_pinned() and torch.equal(parameter, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["blocks, streams", "leaves, streams"])
def test_the_same_lora_resident_and_offloaded(folder, kind):
    inputs, lora = inputs_of(folder, device="cuda", dtype=torch.bfloat16), lora_for(stock_twin(folder), 0.5)
    resident, offloaded = (
        pipeline(load(folder, **ON_GPU)),
        pipeline(load(folder, **ON_GPU | dict(device="cpu"))),
    )
    before = run(resident.transformer, inputs)
    for pipe in (resident, offloaded):
        pipe.load_lora_weights(dict(lora))
    GPU_OFFLOADS[kind](offloaded)
    expected = run(resident.transformer, inputs)
    # Under leaf offload PEFT adds the term itself and rounds once more, which flips some E4M3 codes.
    allowed = 0.25 * error(before, expected) if "leaves" in kind else 0
    for _ in range(2):  # the first call learns the order in which to prefetch
        assert error(run(offloaded.transformer, inputs), expected) <= allowed
