import math

import pytest
import torch

import surgery
from surgery import formats
from surgery.engine import run as verbs
from surgery.runtime.adopt import binding_of
from surgery.runtime.loaded import loaded
from surgery.verify.inputs import random_inputs
from surgery.verify.sites import compare_paths
from tests.runtime.models import FLUX, WAN, inputs_of, load, lora_for, pipeline, stock_twin

MODES = ("nvfp4", "fp8", "bf16")


def compare(folder, device="cpu", **options):
    model = load(folder, device=device, dtype=torch.bfloat16, attention_min_tokens=0, **options)
    return compare_paths(model, inputs_of(folder, device=device, dtype=torch.bfloat16))


def failures(agreement):
    return {(site.block, site.site) for site in agreement.sites if not site.ok}


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("name", ["wan21_nvfp4", "flux_nvfp4"])
def test_every_site_agrees(export, device, name, activations):
    found = compare(export(name), device, activations=activations, gemm="triton")
    assert [site for site in found.sites if not site.ok] == []
    assert found.ok and found.cosine >= 0.995
    codes = {"nvfp4": {"nvfp4"}, "fp8": {"e4m3"}, "bf16": set()}[activations]
    assert {site.format for site in found.sites} == {"dense", *codes}
    planned = {(site.block, site.role) for site in loaded(load(export(name))).plan.sites}
    assert planned < {(site.block, site.site) for site in found.sites}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activations", "attention"), [*((mode, "bf16") for mode in MODES), ("fp8", "fp8"), ("fp8", "int8")]
)
def test_the_trained_sample_agrees(sample, activations, attention):
    options = dict(activations=activations, attention=attention, attention_min_tokens=0, gemm="triton")
    model = surgery.load_transformer(sample, **options)
    found = compare_paths(model, random_inputs(model))
    assert [site for site in found.sites if not site.ok] == []
    assert found.cosine >= 0.995


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("wan_small_awq", "bf16"),
        ("wan_small_mixed", "int8"),
        ("wan_small_fp8attn", "fp8"),
        ("wan_i2v", "bf16"),
        ("wan_ti2v", "bf16"),
        ("flux_nvfp4_svdquant", "bf16"),
        ("flux_schnell", "bf16"),
    ],
)
def test_other_kinds_of_checkpoint(export, name, attention):
    assert compare(export(name), activations="nvfp4", attention=attention).ok
    model = load(export(name))
    assert compare_paths(model, random_inputs(model, 7)).ok


def test_a_wrong_scale_fails_its_site_and_no_other(export, device):
    model = load(export(WAN), device=device, dtype=torch.bfloat16, activations="fp8", gemm="cublas")
    scale = model.blocks[1].ffn_in_scale_bits
    scale.data = formats.to_bits(1.05 * formats.from_bits(scale.data))
    found = compare_paths(model, inputs_of(export(WAN), device=device, dtype=torch.bfloat16))
    assert found.cosine > 0.995  # which is why the cosine does not decide
    assert not found.ok and failures(found) == {("blocks.1", "ffn_in")}


def test_one_wrong_row_among_many_fails(export, monkeypatch):
    sound = verbs.norm

    def misses_the_last_row(*args, **kwargs):
        out = sound(*args, **kwargs)
        if out.codes is not None:
            out.codes[:, -1] = 0
        return out

    monkeypatch.setattr(verbs, "norm", misses_the_last_row)
    model = load(export(WAN), activations="nvfp4")
    found = compare_paths(model, random_inputs(model, 400))
    assert failures(found) == {("blocks.1", role) for role in ("attn1_in", "attn2_in", "ffn_in")}
    assert all(site.equal >= 0.995 for site in found.sites if not site.ok)


def test_a_qk_norm_without_rope_fails(export, monkeypatch):
    sound = verbs.qk_norm
    monkeypatch.setattr(
        verbs, "qk_norm", lambda x, how, *rest: sound(x, how._replace(cos=None, sin=None), *rest)
    )
    assert {site for _, site in failures(compare(export(FLUX)))} == {"attn.norm_q", "attn.norm_k"}


def test_a_wrong_gate_fails_the_output_and_no_later_site(export, monkeypatch):
    sound = verbs.Run._multiply

    def gates_with_the_first_row(self, h, site, linear, epilogue, to):
        if epilogue.residual is not None:
            epilogue = epilogue._replace(residual=epilogue.residual._replace(gate=0))
        return sound(self, h, site, linear, epilogue, to)

    monkeypatch.setattr(verbs.Run, "_multiply", gates_with_the_first_row)
    assert {site for _, site in failures(compare(export(WAN)))} == {"output"}


@pytest.mark.parametrize("hooked", ["blocks.1.norm1", "blocks.1.attn1"])
def test_a_block_that_does_not_run_fused_is_refused(export, hooked):
    model = load(export(WAN))
    binding = binding_of(model.blocks[1])
    model.get_submodule(hooked).register_forward_hook(lambda *_: None)
    with pytest.raises(surgery.OptionError, match=r"blocks\.1 does not run fused"):
        compare_paths(model, inputs_of(export(WAN)))
    assert binding_of(model.blocks[1]) is binding


def test_an_output_that_is_not_finite_fails(export):
    model = load(export(WAN))
    model.proj_out.bias.data[0] = torch.nan
    found = compare_paths(model, inputs_of(export(WAN)))
    assert not failures(found) and math.isnan(found.cosine) and not found.ok


@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
def test_input_beyond_the_calibrated_range_is_reported_and_saturates(export, activations):
    model, inputs = load(export(WAN), activations=activations), inputs_of(export(WAN))

    def clipped(gain):
        found = compare_paths(
            model, inputs | {"encoder_hidden_states": gain * inputs["encoder_hidden_states"]}
        )
        assert found.ok
        return next(s.clipped for s in found.sites if (s.block, s.site) == ("blocks.1", "attn2_text"))

    assert clipped(1) < 0.001
    assert clipped(10) > 0.3


def test_the_model_is_left_as_it_was(export):
    model = load(export(WAN), fuse=False, cuda_graph=True)
    options = loaded(model).options
    compare_paths(model, inputs_of(export(WAN)))
    pipeline(model).load_lora_weights(lora_for(stock_twin(export(WAN))))
    with pytest.raises(surgery.OptionError, match="wrapped by an adapter"):
        compare_paths(model, inputs_of(export(WAN)))
    assert loaded(model).options == options
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
