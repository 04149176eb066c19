"""The parts of format version 2 that no built-in recipe uses, through tests/data/vocabulary.toml."""

import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from surgery import formats
from surgery.checkpoint import convert as converting
from surgery.checkpoint.check import check
from surgery.checkpoint.descriptors import Branch, Producer, Segment
from surgery.checkpoint.files import tensors as stored
from surgery.checkpoint.model.recipe import built_in, parse_recipe
from surgery.checkpoint.source import block_scales
from surgery.cli import text
from tests.checkpoint.editing import (
    assert_close_weights,
    assert_same_tensors,
    decoded_weights,
    edit_json,
    edit_tensors,
    findings,
    gather,
    load_config,
    load_plan,
    load_tensors,
    only,
)
from tests.support.generic import stock_twin

RECIPE = (Path(__file__).resolve().parents[1] / "data" / "vocabulary.toml").read_text()
DOUBLE, SINGLE = "transformer_blocks.0", "single_transformer_blocks.1"
SPLIT = f"{SINGLE}.attn.to_qkv_mlp_proj"


@pytest.fixture
def install(monkeypatch):
    """Makes a recipe's text a built-in recipe."""
    return lambda text: monkeypatch.setitem(built_in(), "vocabulary", parse_recipe(tomllib.loads(text), ""))


@pytest.fixture
def source(editable, install):
    install(RECIPE)
    with edit_tensors(folder := editable("flux2")) as tensors:
        scale = tensors[f"{DOUBLE}.attn.add_q_proj.input_scale"]
        tensors[f"{DOUBLE}.ff_context.linear_in.input_scale"] = scale  # so that they merge
    return folder


def layers(folder):
    return {layer.name: layer for layer in load_plan(folder).layers}


def sites(folder):
    return {(site.block, site.role): site for site in load_plan(folder).sites}


def test_merged_split_and_interleaved_rows_read_back(source, converted, monkeypatch):
    out = converted(source)
    found = layers(out)
    assert [segment.rows for segment in found[f"{DOUBLE}.attn.unequal"].segments] == [128, 672]
    assert found[f"{SINGLE}.attn.mlp"].segments == (Segment(SPLIT, 336, 384), Segment(SPLIT, 336, 720))
    assert not any(layer.bias for layer in found.values())
    expected = {
        key.removesuffix(".weight"): weight for key, weight in stock_twin(source).state_dict().items()
    }
    assert_close_weights(decoded_weights(out), expected)
    codes = load_tensors(out)[f"{DOUBLE}.ff.linear_in.codes"]
    halves = load_tensors(source)[f"{DOUBLE}.ff.linear_in.weight"]
    assert torch.equal(codes[:24], torch.cat([halves[:8], halves[336:344], halves[8:16]]))
    assert check(out).findings == ()

    monkeypatch.setattr(stored, "CHUNK_BYTES", 700)
    monkeypatch.setattr(block_scales, "BAND_BYTES", 1)
    assert_same_tensors(load_tensors(converted(source)), load_tensors(out))


def test_sites_keep_their_kinds_and_branches(source, converted):
    out = converted(source)
    found = sites(out)
    assert found[DOUBLE, "ff_in"].producer == Producer("rms_norm", 1e-6, module=f"{DOUBLE}.norm2", scale=4)
    norm = Producer("rms_norm", 1e-5, affine=True, module=f"{DOUBLE}.norm3")
    assert found[DOUBLE, "ff_hidden"].branch == Branch(5, "tanh", norm)
    assert found[SINGLE, "attn_in"].fused == (f"{SINGLE}.attn.qkv", f"{SINGLE}.attn.mlp")
    assert (found["", "modulation"].scale, found["", "conditioning"].scale) == (
        None,
        "conditioning_scale_bits",
    )
    assert load_plan(out) == check(source).transformers[0].plan
    shown = text.inspected(check(out))
    assert "outside the blocks\n    modulation" in shown and "shared by attn.qkv + attn.mlp" in shown


def test_a_second_class_with_a_shared_table_and_interleaved_biases(source, converted):
    with edit_json(source / "config.json") as config:
        config["_class_name"] = "SharedTableModel"
    with edit_tensors(source) as tensors:
        tensors["shared_table"] = torch.arange(3 * 128.0).reshape(3, 128)
        for block in ("single_transformer_blocks.0", SINGLE):
            tensors[f"{block}.attn.to_qkv_mlp_proj.bias"] = torch.arange(1056.0)
    out = converted(source)
    plan, packed = load_plan(out), load_tensors(out)
    assert (plan.model_class, plan.family) == ("SharedTableModel", "vocabulary") and check(out).findings == ()
    assert [site.producer.table for site in plan.sites if site.role == "attn_in"] == ["modulation_bits"] * 2
    assert len(load_config(out)["quantization_config"]["groups"]) == 2
    folded = tensors["shared_table"] + torch.tensor([[0], [1], [0]])
    assert torch.equal(formats.from_bits(packed["modulation_bits"]), folded) and "shared_table" not in packed
    with_bias = replace(plan, layers=[layer for layer in plan.layers if layer.bias])
    assert torch.equal(
        gather(with_bias, lambda layer: packed[f"{layer.name}.bias"])[SPLIT], torch.arange(1056.0)
    )


def as_fp8(tensors, name, scale):
    """Replaces an NVFP4 linear by an FP8 one, and returns its weight."""
    rows, pairs = tensors[f"{name}.weight"].shape
    codes = torch.randn(rows, 2 * pairs, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scale}
    del tensors[f"{name}.weight_scale_2"]
    return codes.float() * scale.reshape(-1, 1)


def test_a_scale_for_each_row_follows_its_row(source, converted):
    q, k, v = (f"{DOUBLE}.attn.to_{part}" for part in "qkv")
    scales = {SPLIT: torch.arange(1.0, 1057)[:, None], q: torch.arange(1.0, 129)}
    scales |= {k: torch.tensor(0.5), v: torch.tensor([0.25])}
    with edit_tensors(source) as tensors:
        expected = {name: as_fp8(tensors, name, scale) for name, scale in scales.items()}
    out = converted(source)
    per_row = {name for name, layer in layers(out).items() if layer.row_scales and not layer.uniform}
    assert per_row == {f"{DOUBLE}.attn.to_qkv", f"{SINGLE}.attn.qkv", f"{SINGLE}.attn.mlp"}
    assert_same_tensors({name: decoded_weights(out)[name] for name in expected}, expected)
    assert check(out).findings == ()
    with edit_tensors(source) as tensors:
        tensors[f"{SPLIT}.weight_scale"][700] = 0
    assert "found 0.0 in row 700" in only(source, "fault").cause


def test_a_low_rank_branch_keeps_a_linear_whole(source, converted):
    with edit_tensors(source) as tensors:
        tensors |= {
            f"{SPLIT}.svdquant_lora_a": torch.ones(2, 128),
            f"{SPLIT}.svdquant_lora_b": torch.ones(1056, 2),
        }
    out = converted(source)
    site = sites(out)[SINGLE, "attn_in"]
    assert site.consumers == (SPLIT,) and "is not rearranged: it has a low-rank branch" in site.reason
    assert check(out).findings == ()


def test_a_layer_may_quantize_its_input_without_a_static_scale(source, converted, monkeypatch):
    name, make_plan = f"{DOUBLE}.ff.linear_out", converting.make_plan
    with edit_tensors(source) as tensors:
        del tensors[f"{name}.input_scale"]

    def with_computed_scale(source):
        plan = make_plan(source)
        changed = [replace(layer, quantize_input=True, reason="") for layer in plan.layers]
        fused = [replace(site, fused=site.consumers, reason="") for site in plan.sites]
        return replace(plan, layers=tuple(changed), sites=tuple(fused))

    monkeypatch.setattr(converting, "make_plan", with_computed_scale)
    out = converted(source)
    site = sites(out)[DOUBLE, "ff_hidden"]
    assert (site.fused, site.scale, layers(out)[name].calibrated) == ((name,), None, False)
    assert check(out).findings == ()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda g: g["layers"][1].update(interleave=8), "cannot be made of"),
        (lambda g: g["layers"][1]["segments"][1].update(start=384), "cannot be made of"),
        (lambda g: g["layers"].pop(0), "only in part"),
        (lambda g: g["layers"][0].update(bias=True), "has a bias if its linears do"),
        (lambda g: g["layers"][0].update(row_scales=True), "Expected I32 [384]"),
        (lambda g: g["layers"][0].update(calibrated=False), "a static scale and a computed one"),
        (lambda g: g["sites"][1]["branch"].update(squash="sigmoid"), "Expected Branch"),
        (lambda g: g["sites"][1]["branch"].update(squash="relu"), "one of tanh, sigmoid"),
    ],
)
def test_edited_descriptors_are_named(source, converted, edit, words):
    out = converted(source)
    with edit_json(out / "config.json") as config:
        edit(config["quantization_config"]["groups"][1])
    assert any(words in finding.cause for finding in findings(out, "fault"))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"attn.mlp" = 16', '"attn.mlp" = 32', "cannot take turns in runs of 32"),
        ('start = "3 * dim + inner"', 'start = "3 * dim"', "do not take each row"),
        ('"ff_context.linear_in"]', '"ff_context.linear_out"]', "different widths"),
        (
            '"ff_context.linear_in"]',
            '{ linear = "ff_context.linear_in", start = "0", rows = "8" }]',
            "mixes a part",
        ),
    ],
)
def test_merges_that_do_not_fit_are_refused(source, install, old, new, words):
    install(RECIPE.replace(old, new))
    assert words in only(source, "fault").cause


def test_a_checkpoint_keeps_its_level_when_its_class_gains_a_recipe(converted, install):
    out = converted("flux2")
    install(RECIPE)
    report = check(out)
    assert report.findings == () and report.transformers[0].level == "generic"
