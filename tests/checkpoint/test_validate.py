"""An edited, damaged or mixed-up re-packed checkpoint fails; one that was only saved again does not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.format.config import read_plan
from surgery.checkpoint.format.validate import validate_for_load
from surgery.errors import CheckpointError
from tests.checkpoint.editing import (
    INDEX,
    WEIGHTS,
    edit_json,
    edit_tensors,
    findings,
    load_config,
    load_tensors,
    only,
    shards,
)

QKV = "blocks.1.attn1.to_qkv"


def validate(folder):
    validate_for_load(load_config(folder)["quantization_config"], shards(folder))


def fails(folder, words):
    with pytest.raises(CheckpointError, match=words):
        validate(folder)
    assert not check(folder).ok


def save_again(folder, target, dtype, edit=lambda tensors: None):
    """As `save_pretrained` does: other shards, another dtype, sorted keys and no side files."""
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in load_tensors(folder).items()}
    edit(tensors)
    target.mkdir()
    homes = {
        name: f"diffusion_pytorch_model-0000{i % 3 + 1}-of-00003.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(homes.values()):
        save_file(
            {name: t for name, t in tensors.items() if homes[name] == file}, target / file, {"format": "pt"}
        )
    (target / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (target / "config.json").write_text(json.dumps(load_config(folder), sort_keys=True))
    return target


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["wan_small_fp8attn", "flux_nvfp4_svdquant"])
def test_saving_again_keeps_a_checkpoint_sound(converted, tmp_path, name, dtype):
    again = save_again(converted(name), tmp_path / "again", dtype)
    validate(again)
    assert {finding.severity for finding in check(again).findings} == {"note"}


def test_codes_keep_their_checksum_when_saved_again(converted, tmp_path):
    again = save_again(
        converted(), tmp_path / "again", torch.float32, lambda t: t[f"{QKV}.codes"][-1, -1].add_(1)
    )
    assert only(again, "fault").tensor == "blocks.1"


@pytest.mark.parametrize("name", [f"{QKV}.codes", f"{QKV}.block_scales", "blocks.2.ffn.net.2.weight"])
def test_check_finds_one_flipped_bit(converted, name):
    out = converted()
    with edit_tensors(out) as tensors:
        tensors[name].view(torch.uint8)[-1, -2] ^= 1
    finding = only(out, "fault")
    assert finding.tensor == name and "checksum" in finding.cause


def test_check_covers_the_other_components(editable, converted):
    source = editable("wan22_nvfp4")
    (source / "vae").mkdir()
    (source / "vae/config.json").write_text("{}")
    save_file({"weight": torch.ones(4)}, source / "vae" / WEIGHTS)
    with edit_json(source / "model_index.json") as index:
        index["vae"] = ["diffusers", "AutoencoderKLWan"]
    out = converted(source)
    assert check(out).findings == ()
    save_file({"weight": torch.zeros(4)}, out / "vae" / WEIGHTS)
    assert only(out, "fault").file == str(out / "vae" / WEIGHTS)
    (out / "vae" / WEIGHTS).unlink()
    assert "missing" in only(out, "fault").cause


def double(*names):
    def edit(tensors):
        for name in names:
            formats.from_bits(tensors[name]).mul_(2)

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (double(f"{QKV}.alpha_bits"), "alpha_bits: Expected"),
        (double("blocks.1.attn1_in_scale_bits"), "attn1_in_scale_bits: Expected"),
        (double(f"{QKV}.input_scale_bits", f"{QKV}.alpha_bits"), "the input scale of"),
        (double(f"{QKV}.weight_scale_bits", f"{QKV}.alpha_bits"), "blocks.1: Its codes or scales"),
        (double("blocks.0.modulation_bits"), "blocks.0: Its codes or scales"),
        (double("blocks.1.attn1.qkv_scale_bits"), "amax / 448"),
        (lambda t: t[f"{QKV}.weight_scale_bits"].zero_(), "positive and finite"),
        (lambda t: t[f"{QKV}.codes"].copy_(t[f"{QKV}.codes"].flip(0)), "blocks.1: Its codes or scales"),
        (lambda t: t.pop(f"{QKV}.block_scales"), "block_scales: The tensor is missing"),
        (lambda t: t.pop("proj_out.bias"), "proj_out.bias: The tensor is missing"),
        (lambda t: t.update(extra=torch.ones(1)), "extra: No descriptor"),
        (lambda t: t.update({f"{QKV}.bias": torch.ones(3)}), r"Expected floating \[384\]"),
        (lambda t: t.update({f"{QKV}.codes": t[f"{QKV}.codes"].half()}), "Expected U8"),
    ],
)
def test_edited_tensors_fail_at_load(converted, edit, words):
    out = converted("wan_small_fp8attn")
    with edit_tensors(out, keep_metadata=False) as tensors:
        edit(tensors)
    fails(out, words)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda g: g["sites"][0]["producer"].update(shift=3), "Expected Producer"),
        (lambda g: g["sites"][0].update(scale="ffn_in_scale_bits"), "Its scale should be"),
        (lambda g: g["sites"][0].update(fused=["ffn.net.2"]), "not one of its packed consumers"),
        (lambda g: g["sites"][0].update(reason="because"), "descriptors were edited"),
        (lambda g: g["sites"].pop(), "has no descriptor"),
        (lambda g: g["layers"][0].update(quantize_input=False), "needs unquantized input"),
        (lambda g: g["layers"][0].update(calibrated=False), "Its scale should be None"),
        (lambda g: g["layers"][0].update(uniform=False), "uniform"),
        (lambda g: g["layers"][0].update(format="fp8"), "Expected U8"),
        (lambda g: g["layers"][0]["segments"].reverse(), "cannot be made of"),
        (lambda g: g["layers"][0].update(colour="red"), "unknown key 'colour'"),
        (lambda g: g["layers"][0].update(bias=1), "should be of type bool"),
        (lambda g: g["blocks"].append("blocks.0"), "described twice"),
    ],
)
def test_edited_descriptors_fail_at_load(converted, edit, words):
    out = converted()
    with edit_json(out / "config.json") as config:
        edit(next(group for group in config["quantization_config"]["groups"] if group["layers"]))
    fails(out, words)


def test_an_edited_architecture_fails_at_load(converted):
    out = converted()
    with edit_json(out / "config.json") as config:
        config |= {"num_attention_heads": 2, "attention_head_dim": 64}  # the shapes stay the same
    fails(out, "`num_attention_heads` is 2")
    with edit_json(out / "config.json") as config:
        config |= {"num_attention_heads": 1.0, "attention_head_dim": 128}  # equal, but diffusers would raise
    fails(out, "`num_attention_heads` should be an integer")


@pytest.mark.parametrize("which", ["config", "first shard", "last shard", "saved again"])
def test_files_of_the_other_expert_fail_at_load(converted, tmp_path, which):
    out = converted("wan22_nvfp4", shard_bytes=100_000)
    first, second = out / "transformer", out / "transformer_2"
    validate(first)
    if which == "saved again":
        first = save_again(first, tmp_path / "again", torch.bfloat16)
    name = {"first shard": shards(second)[0].name, "last shard": shards(second)[-1].name}.get(
        which, "config.json"
    )
    shutil.copyfile(second / name, first / name)
    fails(first, "another model")


def test_swapped_experts_fail_at_load(converted):
    out = converted("wan22_nvfp4")
    (out / "transformer").rename(out / "spare")
    (out / "transformer_2").rename(out / "transformer")
    (out / "spare").rename(out / "transformer_2")
    fails(out / "transformer", "converted as 'transformer_2'")
    assert len(findings(out, "fault")) == 2


def test_a_newer_format_names_the_version_to_install(converted):
    config = load_config(converted())["quantization_config"]
    with pytest.raises(CheckpointError, match=r"Install dit-surgery 3\.1\.0 or later"):
        read_plan(config | {"format_version": 3, "min_reader": "3.1.0", "novelty": True})
    with pytest.raises(CheckpointError, match="format version is 99"):
        read_plan(config | {"format_version": 99})
