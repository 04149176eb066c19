"""LoRA through diffusers' own loaders, against the stock model with the same decoded weights."""

import copy

import pytest
import torch
from peft import LoKrConfig, LoraConfig
from peft.tuners.lora import Linear as LoraLinear

import surgery
from tests.runtime.models import (
    FLUX,
    ON_GPU,
    WAN,
    assert_same,
    cosine,
    error,
    generate,
    inputs_of,
    load,
    lora_for,
    pipeline,
    run,
    stock_twin,
)


def test_a_small_lora_moves_the_output_as_in_the_stock_model(twins):
    lora, changes = lora_for(twins.stock), []
    for model in (twins.ours, twins.stock):
        pipe, before = pipeline(model), run(model, twins.inputs)
        pipe.load_lora_weights(dict(lora))
        changes.append(run(model, twins.inputs) - before)
        pipe.unload_lora_weights()
        assert torch.equal(run(model, twins.inputs), before)
    assert cosine(*changes) >= 0.99
    assert error(*changes) < 1e-3


def test_lora_stays_on_the_fast_path(twins, monkeypatch):
    pipeline(twins.ours).load_lora_weights(lora_for(twins.stock))
    wrappers = [module for module in twins.ours.modules() if isinstance(module, LoraLinear)]
    monkeypatch.setattr(LoraLinear, "_check_forward_args", lambda *_, **__: pytest.fail("PEFT's forward ran"))
    run(twins.ours, twins.inputs)
    with pytest.raises(pytest.fail.Exception):
        wrappers[0](torch.zeros(1, wrappers[0].in_features))
    assert "+ LoRA" in surgery.explain(twins.ours)


@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
def test_lora_beside_quantized_activations(twins, activations):
    """The base GEMM reads codes and the branch reads unquantized values, as in PEFT's own forward."""
    model = twins.ours
    surgery.configure(model, activations=activations)
    before = run(model, twins.inputs)
    pipeline(model).load_lora_weights(lora_for(twins.stock, 0.5))
    fused = run(model, twins.inputs)
    for module in model.modules():
        if isinstance(module, LoraLinear):
            module.register_forward_hook(lambda *_: None)
    assert error(fused, run(model, twins.inputs)) < 0.1 * error(fused, before)


def test_several_adapters_through_their_whole_life(twins):
    first = lora_for(twins.stock, 0.1, seed=1)
    second = lora_for(twins.stock, 0.1, rank=8, seed=2, only=lambda name: name.endswith(("to_k", "net.2")))
    swapped = lora_for(twins.stock, 0.1, seed=3)
    pipes = [pipeline(twins.ours), pipeline(twins.stock)]
    halved = {"joint_attention_kwargs" if "img_ids" in twins.inputs else "attention_kwargs": {"scale": 0.5}}
    steps = [
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="second"),
        lambda pipe: pipe.set_adapters(["first", "second"], [0.7, -1.5]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.load_lora_weights(dict(swapped), adapter_name="first", hotswap=True),
        lambda pipe: pipe.delete_adapters("first"),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    previous = run(twins.ours, twins.inputs)
    for step in steps:
        for pipe in pipes:
            step(pipe)
        found = run(twins.ours, twins.inputs)
        assert_same(found, run(twins.stock, twins.inputs))
        assert error(found, previous) > 1e-3
        previous = found
        assert_same(*(run(pipe.transformer, twins.inputs, **copy.deepcopy(halved)) for pipe in pipes))


def test_prepared_hot_swapping(twins):
    """That turns each scaling into a tensor and pads the ranks."""
    loras = [lora_for(twins.stock, 0.1, rank=rank, seed=rank) for rank in (4, 8)]
    for model in (twins.ours, twins.stock):
        pipe = pipeline(model)
        pipe.enable_lora_hotswap(target_rank=16)
        pipe.load_lora_weights(dict(loras[0]), adapter_name="style")
        pipe.load_lora_weights(dict(loras[1]), adapter_name="style", hotswap=True)
        pipe.set_adapters("style", 0.5)
    assert_same(run(twins.ours, twins.inputs), run(twins.stock, twins.inputs))


@pytest.mark.parametrize("name", ["wan_i2v", "wan_small_awq", "flux_nvfp4_svdquant"])
def test_lora_on_other_kinds_of_layer(export, name):
    ours, stock, inputs = load(export(name)), stock_twin(export(name)), inputs_of(export(name))
    lora = lora_for(stock, 0.1)
    for model in (ours, stock):
        pipeline(model).load_lora_weights(dict(lora))
    assert_same(run(ours, inputs), run(stock, inputs))


def lightning(stock, seed):
    """The original Wan names, with `alpha` keys, and the `diff` and `diff_b` keys of extracted LoRAs."""
    names = {
        "attn1": "self_attn",
        "attn2": "cross_attn",
        "to_out.0": "o",
        "to_": "",
        "net.0.proj": "0",
        "net.2": "2",
    }
    rng, tensors = torch.Generator().manual_seed(seed), {}
    for key, value in lora_for(stock, 0.2, seed=seed).items():
        name, half, _ = key.replace("transformer.", "diffusion_model.").rsplit(".", 2)
        for theirs, original in names.items():
            name = name.replace(theirs, original)
        tensors[f"{name}.lora_{'down' if half == 'lora_A' else 'up'}.weight"] = value
        if half == "lora_B":
            tensors[f"{name}.alpha"] = torch.tensor(2.0)
            tensors[f"{name}.diff_b"] = 0.05 * torch.randn(len(value), generator=rng)
    return tensors | {"diffusion_model.blocks.1.self_attn.norm_q.diff": torch.zeros(128)}


def test_a_lightning_file_and_strength_for_each_expert(export):
    folder = export("wan22_nvfp4")
    ours = surgery.load_pipeline(folder, device="cpu", dtype=torch.float32)
    ours.set_progress_bar_config(disable=True)
    experts = [stock_twin(folder, name) for name in ("transformer", "transformer_2")]
    stock = pipeline(experts[0], transformer_2=experts[1], boundary_ratio=0.875, scheduler=ours.scheduler)
    files = [lightning(expert, seed) for seed, expert in enumerate(experts)]
    before = generate(ours)
    assert_same(before, generate(stock))
    for pipe in (ours, stock):
        pipe.load_lora_weights(dict(files[0]), adapter_name="high")
        pipe.load_lora_weights(dict(files[1]), adapter_name="low", load_into_transformer_2=True)
        pipe.set_adapters(["high", "low"], [3.0, 1.5])
    assert ours.transformer_2.blocks[1].attn1.to_q.lora_B["low"].bias is not None
    found = generate(ours)
    assert_same(found, generate(stock))
    assert error(found, before) > 0.01


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(
            r=4, use_dora=True, init_lora_weights=False, target_modules=["to_q", "to_v", "net.2", "linear"]
        ),
        LoKrConfig(r=4, init_weights=False, target_modules=["to_k", "to_out.0"]),
    ],
    ids=["dora", "lokr"],
)
def test_other_adapters_run_their_own_forward(twins, config):
    before = run(twins.ours, twins.inputs)
    for model in (twins.ours, twins.stock):
        model.add_adapter(copy.deepcopy(config))
    adapter = {key: value + 0.02 for key, value in twins.stock.state_dict().items() if ".default" in key}
    for model in (twins.ours, twins.stock):
        assert not model.load_state_dict(adapter, strict=False).unexpected_keys
    found = run(twins.ours, twins.inputs)
    assert_same(found, run(twins.stock, twins.inputs))
    assert error(found, before) > 1e-3


def test_fusing_is_refused_and_changes_nothing(twins):
    pipe = pipeline(twins.ours)
    pipe.load_lora_weights(lora_for(twins.stock, 0.1))
    before = run(twins.ours, twins.inputs)
    with pytest.raises(ValueError, match="set_adapters"):
        pipe.fuse_lora(lora_scale=0.5)
    wrappers = [module for module in twins.ours.modules() if isinstance(module, LoraLinear)]
    packed = next(module for module in wrappers if type(module.base_layer) is not torch.nn.Linear)
    for safe in (False, True):
        with pytest.raises(ValueError, match="set_adapters"):
            packed.merge(safe_merge=safe)
    assert torch.equal(run(twins.ours, twins.inputs), before)


def test_a_control_lora_widens_the_input(export):
    ours, stock, inputs = load(export(FLUX)), stock_twin(export(FLUX)), inputs_of(export(FLUX))
    rng = torch.Generator().manual_seed(0)
    lora = lora_for(stock, 0.1) | {
        "transformer.x_embedder.lora_A.weight": torch.randn(4, 128, generator=rng) / 10,
        "transformer.x_embedder.lora_B.weight": torch.randn(128, 4, generator=rng) / 10,
        "transformer.transformer_blocks.0.attn.norm_q.weight": torch.rand(128, generator=rng),
    }
    for model in (ours, stock):
        pipeline(model).load_lora_weights(dict(lora))
    inputs["hidden_states"] = inputs["hidden_states"].repeat(1, 1, 2)
    assert_same(run(ours, inputs), run(stock, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [WAN, FLUX])
def test_lora_on_the_gpu(export, name):
    stock, reference = stock_twin(export(name)), inputs_of(export(name))
    model, inputs = load(export(name), **ON_GPU), inputs_of(export(name), device="cuda", dtype=torch.bfloat16)
    lora, pipe = lora_for(stock, 0.5, rank=16), pipeline(model)
    before, stock_before = run(model, inputs), run(stock, reference)
    pipe.load_lora_weights(dict(lora))
    pipeline(stock).load_lora_weights(dict(lora))
    assert cosine(run(model, inputs).float() - before, run(stock, reference) - stock_before) >= 0.98
    pipe.unload_lora_weights()
    assert torch.equal(run(model, inputs), before)
