"""Qwen-Image 2.1, whose first step keeps the keys and values of its prefix for the later ones."""

import itertools
import shutil

import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

from surgery.runtime import binding
from tests.checkpoint.editing import edit_tensors
from tests.runtime.models import ON_GPU, assert_same, error, load
from tests.runtime.test_families import only_fused_blocks
from tests.support import families, generic
from tests.support.generic import outputs, stock_twin

NAME = "qwen_image21"
TARGET = 8 * 12


def two_steps(model, masked=True, **placement):
    """The results of a first step and of a later one, and the cache."""
    first, cache = families.inputs(NAME, **placement), QwenImage21KVCache(2)
    first |= dict(kv_cache=cache) | ({} if masked else dict(encoder_hidden_states_mask=None))
    later = first | dict(hidden_states=-first["hidden_states"], timestep=first["timestep"] / 2)
    steps = (first | dict(kv_cache_mode="extract"), later | dict(kv_cache_mode="cached"))
    return [outputs(model, step) for step in steps], cache


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("name", [NAME, f"{NAME}_generic"])
def test_both_steps_and_the_cache_equal_the_stock_ones(export, name, masked):
    expected, stock_cache = two_steps(stock_twin(export(name)), masked)
    with only_fused_blocks():
        found, cache = two_steps(load(export(name), activations="bf16"), masked)
    assert len(found[1]) == generic.BATCH * TARGET * 16
    for ours, stock in zip(found, expected, strict=True):
        assert_same(ours, stock)
    for ours, stock in zip(cache.get_layer(1).get(), stock_cache.get_layer(1).get(), strict=True):
        assert ours.shape == stock.shape and ours.untyped_storage().nbytes() == ours.nbytes
        assert_same(ours, stock)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("attention", ["bf16", "int8", "fp8"])
def test_each_kind_of_attention_reads_each_requests_own_cache(export, device, attention, masked, tmp_path):
    with edit_tensors(shutil.copytree(export(NAME), tmp_path / NAME)) as tensors:  # ModelOpt has none for it
        for block, (part, amax) in itertools.product(range(2), dict(q=6.0, k=9.0, v=12.0).items()):
            tensors[f"transformer_blocks.{block}.attn.{part}_bmm_quantizer._amax"] = torch.tensor(amax)
    options = ON_GPU | dict(device=device, activations="bf16", attention=attention, attention_min_tokens=0)
    model, twin = load(tmp_path / NAME, **options), stock_twin(export(NAME))
    for seed in range(4):  # enough for a recording to be trusted, if there were one
        found, _ = two_steps(model, masked, device=device, dtype=torch.bfloat16, seed=seed)
        expected, _ = two_steps(twin, masked, seed=seed)
        assert max(map(error, found, expected)) < 0.03


def test_without_a_causal_condition_all_tokens_share_their_modulation(export):
    model, twin, call = load(export(NAME)), stock_twin(export(NAME)), families.inputs(NAME)
    before = outputs(model, call)
    for each in (model, twin):
        each.register_to_config(causal_condition=False)
    with only_fused_blocks():
        assert_same(outputs(model, call), outputs(twin, call))
    assert error(outputs(model, call), before) > 1e-3


def test_a_chosen_back_end_serves_only_the_later_steps(export, monkeypatch):
    model, backends = load(export(NAME)), []
    real = binding.dispatch_attention_fn

    def noting(*args, backend, **kwargs):
        backends.append(backend)
        return real(*args, backend=backend, **kwargs)

    monkeypatch.setattr(binding, "dispatch_attention_fn", noting)
    for block in model.transformer_blocks:
        block.attn.processor._attention_backend = "_native_math"
    two_steps(model)
    assert backends == [None] * 8 + ["_native_math"] * 2
