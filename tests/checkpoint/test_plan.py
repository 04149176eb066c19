"""Fusing, merging and sharing, layer by layer."""

import json

import pytest
import torch

from surgery import formats, resources
from surgery.checkpoint.check import check
from surgery.checkpoint.descriptors import Branch, Producer
from surgery.errors import OptionError
from tests.checkpoint.editing import (
    assert_same_tensors,
    decoded_weights,
    edit_json,
    edit_tensors,
    findings,
    load_config,
    load_plan,
    load_tensors,
    only,
)

Q, K, V = (f"blocks.1.attn1.to_{part}" for part in "qkv")


def site(folder, block, role):
    return next(s for s in load_plan(folder).sites if (s.block, s.role) == (block, role))


def layers(folder):
    return {layer.name: layer for layer in load_plan(folder).layers}


def ignore(source, *patterns):
    with edit_json(source / "config.json") as config:
        config["quantization_config"]["ignore"] += patterns


def test_a_wan_block(converted):
    out = converted()
    first = site(out, "blocks.1", "attn1_in")
    assert first.producer == Producer(
        "layer_norm", 1e-6, False, "blocks.1.norm1", "blocks.1.modulation_bits", 0, 1
    )
    assert first.consumers == first.fused == ("blocks.1.attn1.to_qkv",)
    assert [segment.name for segment in layers(out)[first.fused[0]].segments] == [Q, K, V]
    branches = {s.role: s.branch for s in load_plan(out).sites if s.block == "blocks.1" and s.branch}
    assert branches == {"attn1_out": Branch(gate=2), "attn2_out": Branch(), "ffn_hidden": Branch(gate=5)}
    skipped = site(out, "blocks.0", "attn1_in")
    assert (len(skipped.consumers), skipped.fused, skipped.scale, skipped.reason) == (3, (), None, "ignored")


def test_flux_shares_one_quantization_only_if_the_scales_are_equal(editable, converted):
    source, block = editable("flux_nvfp4_fp8attn"), "single_transformer_blocks.1"
    assert site(converted(source), block, "attn_in").fused == (f"{block}.attn.to_qkv", f"{block}.proj_mlp")
    with edit_tensors(source) as tensors:
        scale = tensors[f"{block}.proj_mlp.input_scale"]
        scale.copy_(torch.nextafter(scale, scale + 1))
    out = converted(source)
    assert site(out, block, "attn_in").fused == (f"{block}.attn.to_qkv",)
    assert "proj_mlp: another input scale" in site(out, block, "attn_in").reason
    assert layers(out)[f"{block}.proj_mlp"].quantize_input


def test_bare_proj_out_spares_only_the_final_one(export, converted):
    assert "proj_out" in load_config(export("flux_nvfp4_fp8attn"))["quantization_config"]["ignore"]
    found = layers(converted("flux_nvfp4_fp8attn"))
    assert found["single_transformer_blocks.0.proj_out"].quantize_input and "proj_out" not in found
    assert layers(converted("flux_schnell"))["proj_out"].quantize_input


def deepen(source, count, spared):
    """Repeats the small Wan's unquantized block at `spared` and its quantized one elsewhere."""
    with edit_tensors(source) as tensors:
        blocks = {name: tensors.pop(name) for name in list(tensors) if name.startswith("blocks.")}
        for index in range(count):
            prefix = "blocks.0." if index in spared else "blocks.1."
            tensors |= {
                f"blocks.{index}.{n.removeprefix(prefix)}": t
                for n, t in blocks.items()
                if n.startswith(prefix)
            }
    with edit_json(source / "config.json") as config:
        config["num_layers"] = count
        patterns = [f"blocks.{index}.*" if index in (1, 2) else f"blocks.{index}*" for index in spared]
        config["quantization_config"]["ignore"] = [
            *patterns,
            "condition_embedder*",
            "patch_embedding",
            "proj_out",
        ]


def test_nvidias_ignore_list_leaves_34_of_40_blocks_fused(editable, converted):
    source = editable()
    deepen(source, 40, spared=(0, 1, 2, 37, 38, 39))
    assert check(source).findings == ()
    out = converted(source)
    plan = load_plan(out)
    assert [s.block for s in plan.sites if s.role == "ffn_in"] == [f"blocks.{i}" for i in range(40)]
    assert {s.block for s in plan.sites if s.fused} == {f"blocks.{i}" for i in range(3, 37)}
    assert sum(bool(s.fused) for s in plan.sites) == 34 * 7
    assert len(json.dumps(load_config(out)["quantization_config"])) < 10_000


def test_a_missing_input_scale_is_computed_at_run_time(editable, converted):
    source, name = editable(), "blocks.1.ffn.net.2"
    with edit_tensors(source) as tensors:
        del tensors[f"{name}.input_scale"]
    assert only(source, "warning").tensor == f"{name}.input_scale"
    out = converted(source)
    assert not layers(out)[name].calibrated and layers(out)[name].quantize_input
    assert (site(out, "blocks.1", "ffn_hidden").fused, site(out, "blocks.1", "ffn_hidden").scale) == (
        (name,),
        None,
    )
    assert site(out, "blocks.1", "ffn_in").fused and check(out).ok


def test_an_ignored_but_packed_layer_keeps_its_weights(editable, converted):
    source = editable()
    ignore(source, K)
    assert only(source, "warning").tensor == f"{K}.weight"
    out = converted(source)
    assert [layers(out)[name].quantize_input for name in (Q, K, V)] == [True, False, True]
    assert site(out, "blocks.1", "attn1_in").fused == (Q, V)
    assert "only some are ignored" in site(out, "blocks.1", "attn1_in").reason
    assert_same_tensors(decoded_weights(out), decoded_weights(converted()))


def test_an_unignored_but_dense_layer_stays_as_it_is(editable, converted):
    source = editable()
    with edit_tensors(source) as tensors:
        for leaf in ("weight_scale", "weight_scale_2", "input_scale"):
            del tensors[f"{Q}.{leaf}"]
        tensors[f"{Q}.weight"] = dense = tensors["blocks.0.attn1.to_q.weight"]
    assert only(source, "warning").tensor == f"{Q}.weight"
    out = converted(source)
    assert torch.equal(load_tensors(out)[f"{Q}.weight"], dense)
    assert site(out, "blocks.1", "attn1_in").fused == (K, V)


def test_a_pattern_that_matches_nothing_is_a_warning(editable):
    source = editable()
    ignore(source, "blocks.1")
    assert "'blocks.1' matches no layer" in only(source, "warning").cause


def test_unequal_input_scales_keep_qkv_apart(editable, converted):
    source = editable()
    with edit_tensors(source) as tensors:
        tensors[f"{V}.input_scale"] *= 2
    out = converted(source)
    found = site(out, "blocks.1", "attn1_in")
    assert (found.consumers, found.fused) == ((Q, K, V), (Q, K))
    assert "their input scales differ" in found.reason
    assert formats.from_bits(load_tensors(out)[f"{V}.input_scale_bits"]) == tensors[f"{V}.input_scale"]


def test_unequal_weight_scales_merge_without_requantizing(editable, converted):
    source = editable()
    with edit_tensors(source) as tensors:
        tensors[f"{K}.weight_scale_2"] *= 2
    out = converted(source)
    assert not layers(out)["blocks.1.attn1.to_qkv"].uniform
    before, after = decoded_weights(converted()), decoded_weights(out)
    assert torch.equal(after[K], 2 * before[K]) and torch.equal(after[Q], before[Q])


def test_biases_of_two_dtypes_merge_exactly(editable, converted):
    source = editable()
    with edit_tensors(source) as tensors:
        tensors[f"{K}.bias"] = tensors[f"{K}.bias"].float() / 3
    expected = torch.cat([tensors[f"{name}.bias"].float() for name in (Q, K, V)])
    assert torch.equal(load_tensors(converted(source))["blocks.1.attn1.to_qkv.bias"], expected)


@pytest.mark.parametrize(
    ("name", "word"), [("wan_small_awq", "pre_quant_scale"), ("flux_nvfp4_svdquant", "low-rank")]
)
def test_smoothed_layers_quantize_their_own_input(converted, name, word):
    plan = load_plan(converted(name))
    assert all(layer.smoothing and layer.quantize_input for layer in plan.layers)
    assert all(not s.fused and (word in s.reason or s.reason == "ignored") for s in plan.sites)


def test_mixed_formats(converted):
    assert all(
        (layer.format == "fp8") == ("attn2" in name)
        for name, layer in layers(converted("wan_small_mixed")).items()
    )


def test_a_recipe_file_drops_merges_and_ignores_more(export, converted, tmp_path):
    recipe = tmp_path / "mine.toml"
    recipe.write_text('family = "wan"\nignore = ["*.ffn.net.2"]\nmerge = {}\n')
    out = converted(recipe=recipe)
    assert site(out, "blocks.1", "attn1_in").fused == (Q, K, V)
    assert site(out, "blocks.1", "ffn_hidden").reason == "ignored"
    assert check(out).findings == ()


def test_a_copy_of_the_built_in_recipe_changes_nothing(converted, tmp_path):
    recipe = tmp_path / "copy.toml"
    text = (resources.folder("recipes") / "wan.toml").read_text()
    recipe.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        load_config(converted(recipe=recipe))
        == load_config(converted(recipe="wan"))
        == load_config(converted())
    )


def test_recipes_that_do_not_fit(export, tmp_path):
    source, recipe = export("wan_small_nvfp4"), tmp_path / "edited.toml"
    recipe.write_text(
        (resources.folder("recipes") / "wan.toml").read_text().replace("shift = 3", "shift = 2")
    )
    assert "cannot serve a changed `stacks`" in only(source, "fault", recipe=recipe).cause
    assert "does not fit" in only(source, "fault", recipe="flux").cause
    with pytest.raises(OptionError, match=r"Choose flux, .*wan"):
        findings(source, "fault", recipe="sdxl")
