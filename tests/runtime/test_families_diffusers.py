"""The fused families among the rest of diffusers: LoRA, offloading, step caches, hooks and compiling."""

import dataclasses

import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, TaylorSeerCacheConfig, apply_first_block_cache
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models.cache_utils import CacheMixin
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend

import surgery
from surgery.runtime.loaded import loaded
from tests.runtime.models import ON_GPU, assert_same, cosine, error, load
from tests.runtime.test_families import MAIN, each_family, only_fused_blocks
from tests.runtime.test_generic_diffusers import compiler, offload
from tests.support.families import inputs
from tests.support.generic import outputs, stock_twin

__all__ = ["compiler"]


def add_lora(model, twin, name="style", rank=4, only=lambda path: True):
    """The same random adapter on the twin's block linears, and on their namesakes."""
    inside = tuple(f"{block}." for block in loaded(model).plan.blocks)
    paths = [p for p, m in twin.named_modules() if type(m) is torch.nn.Linear and p.startswith(inside)]
    targets = [path.removesuffix(".base_layer") for path in paths if "lora_" not in path and only(path)]
    for each in (twin, model):
        each.add_adapter(LoraConfig(r=rank, target_modules=targets, init_lora_weights=False), name)
    for key, tensor in model.named_parameters():
        if f".{name}." in key:
            twin.get_parameter(key).data.copy_(tensor.data)


@pytest.mark.parametrize("name", [*MAIN, "z_image", "wan_vace"])
def test_loras_run_inside_the_fused_blocks(export, name):
    model, twin, call = load(export(name)), stock_twin(export(name)), inputs(name)
    before = outputs(model, call)
    add_lora(model, twin)
    add_lora(
        model,
        twin,
        "other",
        2,
        lambda path: any(word in path for word in ("to_k", "w3", "ff.up", "mlp_proj")),
    )
    for each in (model, twin):
        each.set_adapters(["style", "other"], [0.5, 2])
    with only_fused_blocks():
        assert_same(outputs(model, call), outputs(twin, call))
    assert error(outputs(model, call), before) > 1e-2
    model.unload_lora()
    assert torch.equal(outputs(model, call), before)


@pytest.mark.gpu
@each_family
def test_loras_on_the_gpu(export, name):
    model, twin = load(export(name), **ON_GPU | dict(gemm="fixed")), stock_twin(export(name))
    before = outputs(twin, inputs(name))
    add_lora(model, twin, rank=8)
    found, expected = outputs(model, inputs(name, "cuda", torch.bfloat16)), outputs(twin, inputs(name))
    assert error(found, expected) < 0.5 * error(before, expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    list(zip(MAIN, ["sequential", "leaf", "block", "leaf", "sequential", "leaf"], strict=True)),
)
def test_offloading(export, name, kind, tmp_path):
    model = load(export(name), attention="int8")
    add_lora(model, stock_twin(export(name)))
    expected = outputs(model, inputs(name))
    offload(model, kind, tmp_path)
    with only_fused_blocks():
        for _ in range(2):
            assert_same(outputs(model, inputs(name)), expected)


@pytest.mark.parametrize("name", ["qwen_image", "krea2", "minimax_h3", "skyreels_v2", "wan_vace"])
def test_a_step_cache_skips_blocks_as_it_does_stock_ones(export, name, monkeypatch):
    model, twin, call = load(export(name)), stock_twin(export(name)), inputs(name)
    for block in loaded(model).plan.blocks:  # diffusers itself does not know them all
        ours = dataclasses.replace(TransformerBlockRegistry.get(type(model.get_submodule(block))))
        monkeypatch.setitem(TransformerBlockRegistry._registry, type(twin.get_submodule(block)), ours)
    binding, ran = model.get_submodule(loaded(model).plan.blocks[1])._binding, []
    binding.function = lambda *args, run=binding.function, **kwargs: ran.append(1) or run(*args, **kwargs)
    for each in (model, twin):
        apply_first_block_cache(each, FirstBlockCacheConfig(threshold=1e9))
    with CacheMixin.cache_context(model, "cond"), CacheMixin.cache_context(twin, "cond"):
        for _ in range(2):
            assert_same(outputs(model, call), outputs(twin, call))
    assert len(ran) == 1


def test_a_cache_of_attention_on_flux2(export):
    """The first block cache fails on its stock class."""
    results = []
    for model in (load(export("flux2_dev")), stock_twin(export("flux2_dev"))):
        model.enable_cache(
            TaylorSeerCacheConfig(disable_cache_before_step=2, taylor_factors_dtype=torch.float32)
        )
        with model.cache_context("cond"):
            results.append([outputs(model, inputs("flux2_dev", seed=seed)) for seed in range(3)][-1])
    assert_same(*results)
    assert error(results[0], outputs(load(export("flux2_dev")), inputs("flux2_dev", seed=2))) > 1e-3


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("flux2_dev", "transformer_blocks.0.ff.linear_in"),
        ("flux2_dev", "single_transformer_blocks.0.attn.to_qkv_mlp_proj"),
        ("flux2_dev", "single_transformer_blocks.0.attn"),
        ("z_image_wide", "layers.0.feed_forward.w3"),
        ("z_image_wide", "layers.0.ffn_norm2"),
        ("qwen_image", "transformer_blocks.0.img_mod.1"),
        ("qwen_image21", "transformer_blocks.0.img_mlp.gate_layer"),
        ("qwen_image21", "transformer_blocks.0.attn"),
        ("krea2", "transformer_blocks.0.attn.to_gate"),
        ("krea2", "transformer_blocks.0.attn.norm_k"),
        ("minimax_h3", "transformer_blocks.0.ff.net.0.proj"),
    ],
)
def test_a_hook_takes_effect(export, name, path):
    model, twin, call = load(export(name)), stock_twin(export(name)), inputs(name)
    before = outputs(model, call)
    for each in (model, twin):
        each.get_submodule(path).register_forward_hook(lambda module, args, y: -y)
    assert_same(outputs(model, call), outputs(twin, call))
    assert error(outputs(model, call), before) > 1e-3


def test_a_changed_eps_takes_effect(export):
    model, twin, call = load(export("minimax_h3")), stock_twin(export("minimax_h3")), inputs("minimax_h3")
    for path in ("attn.norm_q", "norm2"):
        before = outputs(model, call)
        for each in (model, twin):
            each.transformer_blocks[0].get_submodule(path).eps = 9.0
        assert_same(outputs(model, call), outputs(twin, call))
        assert error(outputs(model, call), before) > 1e-3


def test_the_cache_of_reference_keys_runs_on_stock_code(export):
    from diffusers.models.transformers import transformer_flux2 as flux2

    results, call = [], inputs("flux2_dev")
    for model in (load(export("flux2_dev")), stock_twin(export("flux2_dev"))):
        for block in model.transformer_blocks:
            block.attn.set_processor(flux2.Flux2KVAttnProcessor())
        for block in model.single_transformer_blocks:
            block.attn.set_processor(flux2.Flux2KVParallelSelfAttnProcessor())
        with torch.no_grad():
            _, cache = model(**call, kv_cache_mode="extract", num_ref_tokens=16, return_dict=False)
        results.append(outputs(model, call | dict(kv_cache=cache, kv_cache_mode="cached")))
    assert_same(*results)


@each_family
def test_blocks_compile_whole(export, compiler, name):
    model = load(export(name), activations="fp8", attention="int8")
    expected, counter = outputs(model, inputs(name)), CompileCounterWithBackend("eager")
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert_same(outputs(model, inputs(name)), expected)
    assert 0 < counter.frame_count <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen_image_edit", "krea2"])
def test_inductor_on_the_gpu(export, compiler, name):
    model = load(export(name), **ON_GPU, attention="int8", attention_min_tokens=0)
    call = inputs(name, "cuda", torch.bfloat16)
    expected = outputs(model, call)
    model.compile_repeated_blocks(fullgraph=True)
    assert cosine(outputs(model, call), expected) >= 0.9995


def test_an_adapter_on_a_merged_layer_is_refused_where_stock_code_would_miss_it(export):
    model, call = load(export("krea2")), inputs("krea2")
    model.add_adapter(LoraConfig(r=2, target_modules=["gate_up"]))
    model.transformer_blocks[0].attn.register_forward_hook(lambda *_: None)
    with pytest.raises(surgery.OptionError, match=r"Target ff\.gate, ff\.up instead"):
        outputs(model, call)
