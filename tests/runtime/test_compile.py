import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import surgery
from scripts.benchmark import models, synthetic
from surgery.engine import precision
from surgery.ops.activation import activation
from surgery.ops.records import DENSE
from tests.runtime.models import (
    FLUX,
    ON_GPU,
    assert_same,
    cosine,
    error,
    inputs_of,
    load,
    lora_for,
    pipeline,
    run,
    stock_twin,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def smaller(inputs):
    if "img_ids" in inputs:
        return inputs | dict(
            hidden_states=inputs["hidden_states"][:, :60].clone(), img_ids=inputs["img_ids"][:60].clone()
        )
    return inputs | dict(hidden_states=inputs["hidden_states"][..., :10, :12].clone())


def test_one_graph_at_two_resolutions(twins):
    surgery.configure(twins.ours, activations="nvfp4", attention="int8")
    compiled = torch.compile(twins.ours, fullgraph=True, backend="aot_eager")
    for inputs in (twins.inputs, smaller(twins.inputs)):
        assert_same(run(compiled, inputs), run(twins.ours, inputs))


def test_repeated_blocks_with_lora(twins):
    lora = lora_for(twins.stock, 0.1)
    twins.ours.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert_same(run(twins.ours, twins.inputs), run(twins.stock, twins.inputs))
    for model in (twins.ours, twins.stock):
        pipeline(model).load_lora_weights(dict(lora))
    assert_same(run(twins.ours, twins.inputs), run(twins.stock, twins.inputs))


def test_blocks_share_their_compiled_code(tmp_path):
    architecture = models.tiny("wan", blocks=12)
    model = load(synthetic.export_quickly(architecture, tmp_path / "export"), activations="fp8")
    inputs = models.step_inputs(model, models.Case("wan", 1, 4, 4, 8))
    counter = CompileCounterWithBackend("eager")
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    run(model, inputs)
    assert counter.frame_count == 2  # the ignored blocks, and the quantized ones

    surgery.configure(model, activations="nvfp4")
    run(model, inputs)
    assert counter.frame_count == 4


def test_the_self_test_sees_real_tensors_while_a_step_is_traced(export, monkeypatch):
    model, sums = load(export(FLUX)), []

    def resolve(*arguments):
        sums.append(activation(torch.ones(1, 2, 16), DENSE).dense.sum().item())
        return "bf16"

    monkeypatch.setattr(precision, "resolve", resolve)
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    run(model, inputs_of(export(FLUX)))
    assert set(sums) == {32}


def test_compiled_with_gradients_enabled(export):
    folder = export(FLUX)
    model, inputs = load(folder), inputs_of(folder)
    expected = run(model, inputs)
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    inputs["hidden_states"] = inputs["hidden_states"].clone().requires_grad_()
    found = model(**inputs).sample
    assert_same(found, expected)
    with pytest.raises(RuntimeError, match="Gradients do not flow"):
        found.sum().backward()


@pytest.mark.gpu
def test_inductor_on_the_gpu(folder):
    model, inputs = load(folder, **ON_GPU), inputs_of(folder, device="cuda", dtype=torch.bfloat16)
    expected = run(model, inputs)
    model.compile_repeated_blocks(fullgraph=True)
    assert cosine(run(model, inputs), expected) >= 0.9995


@pytest.mark.gpu
def test_whole_model_with_lora_on_the_gpu(folder):
    """Loaded on the CPU, so the mode is chosen and the kernels are tested while the step is traced."""
    model = load(
        folder, **ON_GPU | dict(device="cpu", activations="auto", attention="int8", attention_min_tokens=0)
    )
    inputs = inputs_of(folder, device="cuda", dtype=torch.bfloat16)
    pipeline(model).load_lora_weights(lora_for(stock_twin(folder), 0.5))
    found = run(torch.compile(model.cuda(), fullgraph=True, backend="aot_eager"), inputs)
    expected = run(model, inputs)
    model.disable_lora()
    assert error(found, expected) < 0.25 * error(run(model, inputs), expected)


def test_a_block_on_the_stock_forward_compiles(export):
    ours, stock, inputs = load(export(FLUX)), stock_twin(export(FLUX)), inputs_of(export(FLUX))
    for model in (ours, stock):
        model.transformer_blocks[0].norm2.eps = 10.0
    assert "diffusers' own forward" in surgery.explain(ours)
    ours.transformer_blocks[0].compile(fullgraph=True, backend="eager")
    assert_same(run(ours, inputs), run(stock, inputs))
