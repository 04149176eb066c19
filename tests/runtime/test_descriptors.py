"""The descriptors drive the fused blocks: changing one acts like the same change to the stock model."""

import dataclasses

import pytest
import torch

import surgery
from surgery.checkpoint.descriptors import Branch
from surgery.runtime import swap
from tests.runtime.models import WAN, assert_same, error, inputs_of, load, run, stock_twin


@pytest.fixture
def load_with(export, monkeypatch):
    """Loads Wan with fields of one site of its second block replaced."""

    def load_changed(role, producer=None, **fields):
        def changed(site):
            if (site.block, site.role) != ("blocks.1", role):
                return site
            return dataclasses.replace(
                site, producer=dataclasses.replace(site.producer, **producer or {}), **fields
            )

        def swap_modules(model, plan, *rest):
            real(model, dataclasses.replace(plan, sites=tuple(map(changed, plan.sites))), *rest)

        real = swap.swap_modules
        monkeypatch.setattr(swap, "swap_modules", swap_modules)
        return load(export(WAN))

    return load_changed


def copy_row(source, target):
    """In the stock block, whose rows are the table's plus the timestep's."""

    def before(block, args):
        temb = args[2].clone()
        temb[:, target] = temb[:, source]
        return *args[:2], temb, *args[3:]

    def change(block):
        block.scale_shift_table[:, target] = block.scale_shift_table[:, source]
        block.register_forward_pre_hook(before)

    return change


def use_rms_norm(block):
    block.norm3 = torch.nn.RMSNorm(block.norm3.normalized_shape, block.norm3.eps, elementwise_affine=False)


@pytest.mark.parametrize(
    ("role", "fields", "change"),
    [
        ("ffn_in", dict(producer=dict(eps=5.0)), lambda block: setattr(block.norm3, "eps", 5.0)),
        ("ffn_in", dict(producer=dict(kind="rms_norm")), use_rms_norm),
        ("ffn_in", dict(producer=dict(shift=0)), copy_row(0, 3)),
        ("attn1_in", dict(producer=dict(scale=4)), copy_row(4, 1)),
        ("ffn_hidden", dict(branch=Branch(gate=2)), copy_row(2, 5)),
    ],
    ids=["eps", "kind", "shift", "scale", "gate"],
)
def test_a_changed_descriptor_takes_effect(export, load_with, role, fields, change):
    ours, stock, inputs = load_with(role, **fields), stock_twin(export(WAN)), inputs_of(export(WAN))
    before = run(stock, inputs)
    change(stock.blocks[1])
    assert error(run(stock, inputs), before) > 1e-4
    assert_same(run(ours, inputs), run(stock, inputs))
    assert "diffusers' own forward" not in surgery.explain(ours)


@pytest.mark.parametrize("squash", ["tanh", "sigmoid"])
def test_a_gate_is_squashed_as_its_descriptor_says(export, load_with, squash):
    ours, stock = load_with("ffn_hidden", branch=Branch(gate=5, squash=squash)), stock_twin(export(WAN))

    def before(block, args):
        temb, fixed = args[2].clone(), block.scale_shift_table[:, 5]
        temb[:, 5] = getattr(temb[:, 5] + fixed, squash)() - fixed
        return *args[:2], temb, *args[3:]

    stock.blocks[1].register_forward_pre_hook(before)
    assert_same(run(ours, inputs_of(export(WAN))), run(stock, inputs_of(export(WAN))))
