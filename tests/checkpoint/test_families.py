"""Converting the families that merge unequal, split or interleaved rows, from real exports and from BF16."""

from dataclasses import replace

import pytest
import torch

from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.choice import FORMATS, Request
from surgery.checkpoint.descriptors import CONDITIONING, SWIGLU_RUN, Branch, Producer, Segment
from surgery.checkpoint.files import tensors as stored
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.model.recipe import built_in
from surgery.checkpoint.plan import plan_choice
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
    load_plan,
    load_tensors,
    only,
)
from tests.checkpoint.test_quantizing import WEIGHT_ERROR, weight_error
from tests.support.families import FUSED, MODELS
from tests.support.generic import export_as_fp8, stock_twin
from tests.support.pipelines import generic_model

DOUBLE, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"
SPLIT = f"{SINGLE}.attn.to_qkv_mlp_proj"
WAN = {"attn1.to_qkv", "attn2.to_kv"}
# The layers that are no stock linear.
MERGED = {
    "flux2_dev": {
        "attn.to_qkv",
        "attn.to_added_qkv",
        "ff.gate_up",
        "ff_context.gate_up",
        "attn.qkv",
        "attn.gate_up",
    },
    "z_image": {"attention.to_qkv"},
    "z_image_wide": {"attention.to_qkv", "feed_forward.gate_up"},
    "z_image_omni": {"attention.to_qkv"},
    "qwen_image": {"attn.to_qkv", "attn.to_added_qkv"},
    "qwen_image_edit": {"attn.to_qkv", "attn.to_added_qkv"},
    "qwen_image21": {"attn.to_qkv", "img_mlp.gate_and_proj"},
    "krea2": {"attn.to_qkv_gate", "ff.gate_up"},
    "minimax_h3": {"attn.to_qkv", "ff.net.0.gate_up"},
    "wan_vace": WAN,
    "wan_animate": WAN | {"attn2.to_added_kv"},
    "skyreels_v2": WAN,
    "chronoedit": WAN | {"attn2.to_added_kv"},
}


def layers(folder):
    return {layer.name: layer for layer in load_plan(folder).layers}


def sites(folder):
    return {(site.block, site.role): site for site in load_plan(folder).sites}


def merged(plan):
    own = (layer.name for layer in plan.layers if layer.name != layer.segments[0].name)
    return {name.removeprefix(f"{block_of(name, plan.blocks)}.") for name in own}


@pytest.mark.parametrize("name", FUSED)
def test_every_tensor_of_a_real_export_reads_back(export, converted, name):
    out, source, report = converted(name), load_tensors(export(name)), check(export(name))
    plan, packed = load_plan(out), load_tensors(out)
    assert report.findings == check(out).findings == () and report.transformers[0].plan == plan
    assert plan.family and merged(plan) == MERGED[name]

    state, weights = stock_twin(export(name)).state_dict(), decoded_weights(out)
    assert set(weights) == {
        key.removesuffix(".weight_scale") for key in source if key.endswith(".weight_scale")
    }
    assert_close_weights(weights, {name: state.pop(f"{name}.weight") for name in weights})
    with_bias = replace(plan, layers=[layer for layer in plan.layers if layer.bias])
    packed |= {
        f"{n}.bias": b for n, b in gather(with_bias, lambda layer: packed[f"{layer.name}.bias"]).items()
    }
    kept = [key for key in state if not (block_of(key, plan.blocks) and key.endswith("scale_shift_table"))]
    assert_same_tensors({key: packed[key] for key in kept}, {key: source[key] for key in kept})

    for site in plan.sites:
        assert site.fused == site.consumers or site.reason in ("ignored", "not quantized")
        assert bool(site.scale) == (bool(site.fused) and site.producer.kind not in CONDITIONING)


@pytest.mark.parametrize(
    ("name", "format"),
    [(name, FORMATS[i % 2]) for i, name in enumerate(FUSED)] + [("flux2_dev", "nvfp4"), ("krea2", "nvfp4")],
)
def test_a_bf16_source_is_quantized_into_the_same_layers(tmp_path, converted, name, format):
    generic_model(name).save_pretrained(tmp_path / name)
    out = converted(tmp_path / name, format=format)
    plan = load_plan(out)
    assert merged(plan) == MERGED[name] and check(out).findings == ()
    assert all(block_of(layer.name, plan.blocks) for layer in plan.layers)
    assert weight_error(tmp_path / name, out) <= WEIGHT_ERROR[format]


def test_halves_take_turns_with_the_one_for_silu_first(export, converted, monkeypatch):
    out = converted("minimax_h3")
    halves = load_tensors(export("minimax_h3"))[f"{DOUBLE}.ff.net.0.proj.weight"]
    codes = load_tensors(out)[f"{DOUBLE}.ff.net.0.gate_up.codes"]
    assert torch.equal(codes[:192], torch.cat([halves[192:256], halves[:64], halves[256:320]]))
    assert sites(out)[DOUBLE, "ff_hidden"].producer == Producer("swiglu", silu_second=True)

    monkeypatch.setattr(stored, "CHUNK_BYTES", 700)
    monkeypatch.setattr(block_scales, "BAND_BYTES", 1)
    assert_same_tensors(load_tensors(converted("minimax_h3")), load_tensors(out))


def test_one_linear_becomes_two_layers(converted):
    out = converted("flux2_dev")
    qkv, gate_up = (layers(out)[f"{SINGLE}.attn.{name}"] for name in ("qkv", "gate_up"))
    assert (qkv.segments, qkv.row_scales) == ((Segment(SPLIT, 768),), False)
    assert gate_up.segments == (Segment(SPLIT, 192, 768), Segment(SPLIT, 192, 960))
    assert (gate_up.interleave, gate_up.row_scales, gate_up.uniform) == (SWIGLU_RUN, True, True)
    assert "shared by attn.qkv + attn.gate_up" in text.inspected(check(out))


def test_it_stays_whole_if_its_halves_cannot_take_turns():
    model = describe_model("Flux2Transformer2DModel", MODELS["flux2_dev"].config | dict(mlp_ratio=0.625), "")
    plan = plan_choice(model, Request("fp8").choose(model, ""))
    [site] = [site for site in plan.sites if (site.block, site.role) == (SINGLE, "attn_in")]
    assert site.consumers == site.fused == (SPLIT,) and "160 rows are no multiple of 64" in site.reason
    assert merged(plan) == {"attn.to_qkv", "attn.to_added_qkv"}


def test_a_low_rank_branch_keeps_a_linear_whole(editable, converted):
    with edit_tensors(source := editable("flux2_dev")) as tensors:
        tensors |= {
            f"{SPLIT}.svdquant_lora_a": torch.ones(2, 256),
            f"{SPLIT}.svdquant_lora_b": torch.ones(1152, 2),
        }
    out = converted(source)
    site = sites(out)[SINGLE, "attn_in"]
    assert site.consumers == (SPLIT,) and "is not rearranged: it has a low-rank branch" in site.reason
    assert check(out).findings == ()


def test_unequal_segments_and_a_table(export, converted):
    out = converted("krea2")
    layer = layers(out)[f"{DOUBLE}.attn.to_qkv_gate"]
    assert [segment.rows for segment in layer.segments] == [256, 128, 128, 256]
    assert (layer.row_scales, layer.uniform) == (True, False)
    table = load_tensors(export("krea2"))[f"{DOUBLE}.scale_shift_table"].float()
    table[[0, 3]] += 1
    assert torch.equal(formats.from_bits(load_tensors(out)[f"{DOUBLE}.modulation_bits"]), table)
    assert load_plan(out).blocks == (DOUBLE, "transformer_blocks.1")
    assert "text_fusion.refiner_blocks.0.attn.to_q: outside the blocks" in text.inspected(check(out))


def test_a_width_that_is_no_multiple_of_16_is_packed_but_not_fused(export, converted, tmp_path):
    twin, name = stock_twin(export("z_image")), "layers.0.feed_forward.w2"
    out = converted(export_as_fp8(twin, tmp_path / "fp8", [name]))
    site = sites(out)["layers.0", "ff_hidden"]
    assert (site.fused, site.reason) == ((), "its 341 inputs are no multiple of 16")
    assert site.branch == Branch(3, "tanh", Producer("rms_norm", 1e-5, True, "layers.0.ffn_norm2"))
    assert_close_weights(decoded_weights(out), {name: twin.get_submodule(name).weight})
    assert check(out).findings == ()
    with edit_json(out / "config.json") as config:
        [group] = [g for g in config["quantization_config"]["groups"] if g["layers"]]
        group["sites"][-1]["fused"] = ["feed_forward.w2"]
    assert "no multiple of 16" in only(out, "fault").cause


def test_a_scale_for_each_row_follows_its_row(export, converted, tmp_path):
    twin, (q, k, v) = stock_twin(export("flux2_dev")), (f"{DOUBLE}.attn.to_{part}" for part in "qkv")
    source = export_as_fp8(twin, tmp_path / "fp8", [SPLIT, q, k, v], row_scales=[SPLIT, q])
    out = converted(source)
    per_row = {name for name, layer in layers(out).items() if layer.row_scales and not layer.uniform}
    assert per_row == {f"{DOUBLE}.attn.to_qkv", f"{SINGLE}.attn.qkv", f"{SINGLE}.attn.gate_up"}
    assert_same_tensors(
        decoded_weights(out), {name: twin.get_submodule(name).weight for name in (SPLIT, q, k, v)}
    )
    assert check(out).findings == ()
    with edit_tensors(source) as tensors:
        tensors[f"{SPLIT}.weight_scale"][700] = 0
    assert "found 0.0 in row 700" in only(source, "fault").cause


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda g: g["layers"][1].update(interleave=8), "cannot be made of"),
        (lambda g: g["layers"][1]["segments"][1].update(start=768), "cannot be made of"),
        (lambda g: g["layers"][1].update(row_scales=False), "need a scale for each row"),
        (lambda g: g["layers"].pop(0), "only in part"),
        (lambda g: g["layers"][0].update(bias=True), "has a bias if its linears do"),
        (lambda g: g["layers"][0].update(row_scales=True), "Expected I32 [768]"),
        (lambda g: g["layers"][0].update(calibrated=False), "a static scale and a computed one"),
        (lambda g: g["sites"][1]["producer"].update(silu_second=True), "Expected Producer"),
        (lambda g: g["sites"][1]["branch"].update(squash="sigmoid"), "Expected Branch"),
        (lambda g: g["sites"][1]["branch"].update(squash="relu"), "one of tanh, sigmoid"),
    ],
)
def test_edited_descriptors_are_named(converted, edit, words):
    out = converted("flux2_dev")
    with edit_json(out / "config.json") as config:
        edit(config["quantization_config"]["groups"][1])
    assert any(words in finding.cause for finding in findings(out, "fault"))


def test_a_checkpoint_keeps_its_level_when_its_class_gains_a_recipe(converted, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setitem(built_in(), "krea2", built_in()["wan"])
        out = converted("krea2")
    report = check(out)
    assert report.findings == () and report.transformers[0].level == "generic"


@pytest.mark.parametrize(
    ("name", "spared"),
    [
        ("Flux2Transformer2DModel", set()),
        ("QwenImageTransformer2DModel", {f"transformer_blocks.{i}" for i in (0, 1, 58, 59)}),
        (
            "ZImageTransformer2DModel",
            {"noise_refiner.0", "noise_refiner.1", *(f"layers.{i}" for i in range(30))},
        ),
        ("Krea2Transformer2DModel", set()),
        ("MiniMaxH3Transformer3DModel", set()),
        ("WanVACETransformer3DModel", {f"blocks.{i}" for i in (0, 1, 2, 37, 38, 39)}),
        ("WanAnimateTransformer3DModel", {f"blocks.{i}" for i in (0, 1, 2, 37, 38, 39)}),
    ],
)
def test_the_blocks_in_which_nvfp4_spares_a_linear(name, spared):
    model = describe_model(name, {}, "config.json")
    outside = {linear for linear in model.linears if not block_of(linear, model.blocks)}
    fp8, nvfp4 = (Request(format).choose(model, "") for format in FORMATS)
    assert set(fp8.linears) == model.linears.keys() - outside and outside <= nvfp4.ignored
    assert {block_of(linear, model.blocks) for linear in nvfp4.ignored - outside} == spared
