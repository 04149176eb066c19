"""What works on a stock model works on ours, or raises."""

import copy
import io

import diffusers
import pytest
import torch

import surgery
from tests.runtime.models import (
    FLUX,
    WAN,
    assert_same,
    cosine,
    error,
    generate,
    inputs_of,
    load,
    pipeline,
    run,
    stock_twin,
)


@pytest.mark.parametrize(
    ("name", "doubled"),
    [
        (WAN, ("hidden_states", "timestep")),
        (WAN, ("hidden_states",)),
        (WAN, ("encoder_hidden_states",)),
        (WAN, ("timestep",)),
        (FLUX, ("timestep", "guidance", "pooled_projections")),
        (FLUX, ("hidden_states", "timestep", "guidance", "pooled_projections")),
        (FLUX, ("hidden_states", "encoder_hidden_states")),
    ],
    ids=str,
)
def test_inputs_that_stock_code_broadcasts(export, device, name, doubled):
    dtype, calls = torch.float32 if device == "cpu" else torch.bfloat16, []
    for call in (inputs_of(export(name), device=device, dtype=dtype), inputs_of(export(name))):
        calls.append(call | {key: torch.cat([call[key], call[key] / 2]) for key in doubled if key in call})
    ours, stock = load(export(name), device=device, dtype=dtype, activations="bf16"), stock_twin(export(name))
    if doubled == ("encoder_hidden_states",):  # the stock output stage keeps only one sample's shape
        ours, stock = ours.blocks[1].attn2, stock.blocks[1].attn2
        x, text = torch.randn(1, 9, 128), torch.randn(2, 5, 128)
        with torch.no_grad():
            found, expected = ours(x.to(device, dtype), text.to(device, dtype)), stock(x, text)
    else:
        found, expected = [run(ours, calls[0]) for _ in range(4)][-1], run(stock, calls[1])
    assert error(found, expected) < (1e-5 if device == "cpu" else 0.04)


def test_from_pipe_leaves_both_pipelines_working(export, device):
    pipe = pipeline(load(export(FLUX), device=device, dtype=torch.bfloat16))
    before = generate(pipe)
    second = diffusers.FluxPipeline.from_pipe(pipe)
    assert second.transformer is pipe.transformer and pipe.transformer.dtype == torch.bfloat16
    assert torch.equal(generate(second), before) and torch.equal(generate(pipe), before)
    assert diffusers.FluxPipeline.from_pipe(pipe, dtype=torch.float16).transformer.dtype == torch.float16
    assert (
        diffusers.FluxPipeline.from_pipe(pipeline(stock_twin(export(FLUX)).half())).transformer.dtype
        == torch.float32
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activations", ["bf16", "fp8"])
def test_autocast(folder, device, dtype, activations):
    model = load(folder, device=device, dtype=dtype, activations=activations, gemm="cublas")
    inputs = inputs_of(folder, device=device, dtype=dtype)
    with torch.autocast(device, dtype):
        found = run(model, inputs)
    assert cosine(found, run(model, inputs)) > 0.998


def test_every_linear_wrapped_with_an_update(twins):
    """LyCORIS wraps each `forward`, that of a merged layer too."""
    for model in (twins.ours, twins.stock):
        for name, linear in model.named_modules():
            if isinstance(linear, torch.nn.Linear) and "blocks." in name:
                gain = 0 if name.endswith(("qkv", "_kv")) else 0.01
                update = torch.full((linear.out_features, linear.in_features), gain / linear.in_features**0.5)
                linear.forward = lambda x, *a, inner=linear.forward, w=update, **k: (
                    inner(x, *a, **k) + x @ w.T
                )
    assert_same(run(twins.ours, twins.inputs), run(twins.stock, twins.inputs))


def test_a_linear_whose_bias_is_folded_may_be_wrapped_but_not_replaced(export):
    ours, stock, inputs = load(export(FLUX)), stock_twin(export(FLUX)), inputs_of(export(FLUX))
    norm = ours.transformer_blocks[0].norm1
    with pytest.raises(surgery.OptionError, match="bias is folded"):
        norm.linear = stock.transformer_blocks[0].norm1.linear
    norm.linear = torch.nn.Sequential(torch.nn.Identity(), norm.linear)
    assert_same(run(ours, inputs), run(stock, inputs))


def reload_changed(block):
    state = block.state_dict()
    block.load_state_dict(state | {"attn1.to_q.weight": state["attn1.to_q.weight"] + 0.1})


@pytest.mark.parametrize(
    "write",
    [
        lambda block: setattr(block.ffn.net[2].weight, "data", block.ffn.net[2].weight.data + 0.1),
        lambda block: block.ffn.net[2].weight.data.add_(0.1),
        lambda block: block.attn1.to_q.weight.__setitem__((0, 0), 1),
        lambda block: block.attn1.to_q.weight[:8].t().mul_(2),
        lambda block: block.attn1.to_q.weight.chunk(2)[1].zero_(),
        lambda block: setattr(block.attn1.to_q, "weight", block.attn1.to_k.weight),
        lambda block: block.scale_shift_table[:, 2].zero_(),
        reload_changed,
    ],
)
def test_a_write_to_what_is_packed_or_folded_raises(export, write):
    block = load(export(WAN)).blocks[1]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), pytest.raises(surgery.OptionError, match="cannot be changed"):
            write(block)


@pytest.mark.parametrize(
    "write",
    [
        lambda linear: linear.bias.data.add_(1),
        lambda linear: setattr(linear.bias, "data", linear.bias.data + 1),
        lambda linear: setattr(linear, "bias", torch.nn.Parameter(linear.bias + 1)),
    ],
)
def test_a_write_to_a_merged_linears_bias_takes_effect(export, write):
    ours, stock, inputs = load(export(WAN)), stock_twin(export(WAN)), inputs_of(export(WAN))
    before = run(ours, inputs)
    for model in (ours, stock):
        write(model.blocks[1].attn1.to_v)
    assert_same(run(ours, inputs), run(stock, inputs))
    assert error(run(ours, inputs), before) > 1e-3


def test_a_state_dict_gives_another_model_the_decoded_weights(export):
    ours, stock = load(export(WAN)), stock_twin(export(WAN))
    linear, state = copy.deepcopy(stock.blocks[1].ffn.net[2]), ours.blocks[1].ffn.net[2].state_dict()
    linear.weight.zero_()
    linear.load_state_dict(state, strict=False)
    assert_same(linear.weight, stock.blocks[1].ffn.net[2].weight)
    assert_same(state["weight"][3:9].t().reshape(-1) * 1, linear.weight[3:9].t().reshape(-1))

    torch.save(ours.state_dict(), file := io.BytesIO())
    saved, before = torch.load(io.BytesIO(file.getvalue())), run(ours, inputs_of(export(WAN)))
    for again in (
        saved,
        copy.deepcopy(ours.state_dict()),
        {k: v.clone() for k, v in ours.state_dict().items()},
    ):
        ours.load_state_dict(again)
    assert torch.equal(run(ours, inputs_of(export(WAN))), before)
    with pytest.raises(RuntimeError, match="meta"):
        stock.load_state_dict(saved, strict=False)
