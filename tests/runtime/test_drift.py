"""A diffusers whose blocks compute something else is noticed at load."""

import warnings

import pytest
import torch
from diffusers.models import normalization
from diffusers.models.transformers import transformer_flux2, transformer_krea2, transformer_wan

import surgery
from tests.runtime import models
from tests.runtime.models import FLUX, WAN, assert_same, error, load
from tests.support.families import inputs
from tests.support.generic import outputs, stock_twin


def upgrade(monkeypatch, owner, name, change):
    """As a new release would: the function lives in diffusers' own file, so it looks like no patch."""
    old = getattr(owner, name)
    scope = {"__name__": old.__module__, "old": old, "change": change}
    monkeypatch.setattr(owner, name, eval("lambda *args, **kwargs: change(old(*args, **kwargs))", scope))


@pytest.mark.parametrize(
    ("name", "owner", "function", "block"),
    [
        ("flux2_dev", transformer_flux2.Flux2SwiGLU, "forward", "Flux2(Single)?TransformerBlock"),
        ("krea2", transformer_krea2, "apply_rotary_emb", "Krea2TransformerBlock"),
        ("z_image_wide", normalization.RMSNorm, "forward", "ZImageTransformerBlock"),
        ("wan_vace", transformer_wan.WanAttnProcessor, "__call__", "Wan(VACE)?TransformerBlock"),
    ],
)
def test_changed_arithmetic_runs_at_the_generic_level(export, monkeypatch, name, owner, function, block):
    before = outputs(load(export(name)), inputs(name))
    upgrade(monkeypatch, owner, function, lambda y: 1.1 * y)
    with pytest.warns(UserWarning, match=f"{block} of diffusers .* runs at the generic level"):
        model = load(export(name))
    assert_same(outputs(model, inputs(name)), outputs(stock_twin(export(name)), inputs(name)))
    assert error(outputs(model, inputs(name)), before) > 1e-3
    assert "level: generic" in surgery.explain(model)


def test_only_the_changed_class_leaves_the_fused_level(export, monkeypatch):
    upgrade(monkeypatch, transformer_flux2.Flux2SingleTransformerBlock, "forward", torch.neg)
    with pytest.warns(UserWarning, match="Flux2SingleTransformerBlock") as caught:
        report = surgery.explain(load(export("flux2_dev")))
    assert "Flux2TransformerBlock" not in str([str(each.message) for each in caught])
    assert "level: fused family flux2, with" in report and "GEMM + SwiGLU" in report


@pytest.mark.parametrize(
    ("name", "kind"),
    [("krea2", transformer_krea2.Krea2RotaryPosEmbed), ("flux2_dev", transformer_flux2.Flux2PosEmbed)],
)
def test_changed_rope_tables_come_from_stock_code(export, monkeypatch, name, kind):
    before = outputs(load(export(name)), inputs(name))
    upgrade(monkeypatch, kind, "forward", lambda tables: tables[::-1])
    with pytest.warns(UserWarning, match=f"{kind.__name__} of diffusers .* no longer computes our tables"):
        model = load(export(name))
    assert_same(outputs(model, inputs(name)), outputs(stock_twin(export(name)), inputs(name)))
    assert error(outputs(model, inputs(name)), before) > 1e-3
    assert f"level: fused family {name.removesuffix('_dev')}\n" in surgery.explain(model)


def test_rope_tables_that_are_patched_after_loading_take_effect(export, monkeypatch):
    model, kind = load(export("krea2")), transformer_krea2.Krea2RotaryPosEmbed
    before, stock = outputs(model, inputs("krea2")), kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, ids: stock(self, ids / 2))
    assert_same(outputs(model, inputs("krea2")), outputs(stock_twin(export("krea2")), inputs("krea2")))
    assert error(outputs(model, inputs("krea2")), before) > 1e-3


def test_a_change_that_a_folded_table_would_hide_is_refused(export, monkeypatch):
    upgrade(monkeypatch, normalization.AdaLayerNormZeroSingle, "forward", lambda y: (y[0], -y[1]))
    with pytest.raises(surgery.CheckpointError, match="cannot run on this checkpoint's folded tables"):
        load(export(FLUX))


def test_a_rewrite_with_the_same_arithmetic_stays_fused_and_draws_nothing(export, monkeypatch):
    load(export(WAN))
    torch.manual_seed(0)
    load(export(WAN))
    state = torch.get_rng_state()
    upgrade(monkeypatch, transformer_wan.WanTransformerBlock, "forward", torch.clone)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*generic level")
        model = models.load(export(WAN))
    assert "level: fused family wan\n" in surgery.explain(model) and torch.equal(torch.get_rng_state(), state)
