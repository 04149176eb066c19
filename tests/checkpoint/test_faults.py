"""Damaged and hostile sources: each gives its finding, and a fault stops the conversion."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.files import limits
from surgery.errors import CheckpointError
from tests.checkpoint.editing import (
    INDEX,
    WEIGHTS,
    assert_same_tensors,
    edit_json,
    edit_tensors,
    findings,
    load_config,
    load_plan,
    load_tensors,
    only,
    shards,
    snapshot,
    split_header,
    write_raw,
)

LAYER = "blocks.1.ffn.net.2"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def refused(source, **options):
    """The one fault that both `check` and `convert` find."""
    finding, before = only(source, "fault", **options), set(source.parent.iterdir())
    with pytest.raises(CheckpointError) as raised:
        convert(source, source.parent / "out", **options)
    assert [f for f in raised.value.findings if f.severity == "fault"] == [finding]
    assert set(source.parent.iterdir()) == before
    return finding


def home(source, name):
    return source / json.loads((source / INDEX).read_text())["weight_map"][name]


@pytest.mark.parametrize(("byte", "word"), [(0x7F, "NaN"), (0xFF, "NaN"), (0xB8, "negative")])
def test_one_bad_block_scale(editable, converted, byte, word):
    source, name = editable("wan_small_sharded"), f"{LAYER}.weight_scale"
    with edit_tensors(home(source, name)) as tensors:
        tensors[name].view(torch.uint8)[127, 20] = byte
    finding = refused(source)
    assert (finding.file, finding.tensor) == (str(home(source, name)), name)
    assert f"[127, 20] is {word}" in finding.cause
    if word == "negative":
        assert refused(source, repair=True) == finding
        return
    before = snapshot(source)
    assert "--repair" in finding.remedy and "by 448" in only(source, "warning", repair=True).cause
    report = convert(source, out := source.parent / "out", repair=True)
    assert [f.tensor for f in report.findings] == [name] and snapshot(source) == before
    expected = formats.unswizzle(load_tensors(converted())[f"{LAYER}.block_scales"])
    expected[127, 20] = formats.encode_e4m3(torch.tensor(448.0))
    assert torch.equal(formats.unswizzle(load_tensors(out)[f"{LAYER}.block_scales"]), expected)
    assert load_config(out)["quantization_config"]["source"]["repaired_scales"] == 1


@pytest.mark.parametrize("value", [0.0, -1.0, float("inf"), float("nan"), 1e-42])
@pytest.mark.parametrize(
    "name", [f"{LAYER}.input_scale", f"{LAYER}.weight_scale_2", "blocks.1.attn1.k_bmm_quantizer._amax"]
)
def test_an_unusable_scale(editable, name, value):
    source = editable("wan_small_fp8attn")
    with edit_tensors(source) as tensors:
        tensors[name].fill_(value)
    assert refused(source).tensor == name


def test_scales_whose_product_overflows(editable):
    source = editable()
    with edit_tensors(source) as tensors:
        tensors[f"{LAYER}.input_scale"].fill_(1e30)
        tensors[f"{LAYER}.weight_scale_2"].fill_(1e30)
    assert "is inf in FP32" in refused(source).cause


@pytest.mark.parametrize(
    ("export_name", "name", "value"),
    [
        ("wan_small_nvfp4", "blocks.2.ffn.net.2.weight", float("nan")),
        ("wan_small_nvfp4", "blocks.1.scale_shift_table", -float("inf")),
        ("wan_small_fp16", "blocks.1.attn1.to_v.bias", float("inf")),
        ("wan_small_fp8", f"{LAYER}.weight", float("nan")),
        ("flux_nvfp4_svdquant", "transformer_blocks.0.ff.net.2.svdquant_lora_b", float("nan")),
    ],
)
def test_a_value_that_is_not_finite(editable, export_name, name, value):
    source = editable(export_name)
    with edit_tensors(source) as tensors:
        spoiled = tensors[name].float()
        spoiled.view(-1)[-1] = value
        tensors[name] = spoiled.to(tensors[name].dtype)
    finding = refused(source)
    assert finding.tensor == name and str([size - 1 for size in spoiled.shape]) in finding.cause


@pytest.mark.parametrize(
    ("export_name", "name"),
    [
        ("wan_small_nvfp4", f"{LAYER}.weight_scale"),
        ("wan_small_nvfp4", f"{LAYER}.weight_scale_2"),
        ("wan_small_nvfp4", f"{LAYER}.weight"),
        ("wan_small_nvfp4", "blocks.0.norm2.bias"),
        ("wan_small_fp8", f"{LAYER}.weight_scale"),
        ("wan_small_awq", f"{LAYER}.pre_quant_scale"),
        ("wan_small_fp8attn", "blocks.1.attn2.v_bmm_quantizer._amax"),
        ("flux_nvfp4_svdquant", "transformer_blocks.0.ff.net.2.svdquant_lora_a"),
    ],
)
def test_a_missing_tensor(editable, export_name, name):
    source = editable(export_name)
    with edit_tensors(source) as tensors:
        del tensors[name]
    assert refused(source).tensor == name


def test_a_renamed_input_scale_is_a_fault(editable):
    source = editable()
    with edit_tensors(source) as tensors:
        tensors[f"{LAYER}.act_scale"] = tensors.pop(f"{LAYER}.input_scale")
    assert refused(source).tensor == f"{LAYER}.act_scale"


def test_stray_keys_of_old_releases_are_notes(editable, converted):
    source = editable("wan_small_nvfp4_modelopt0.44")
    with edit_tensors(source) as tensors:
        tensors |= {f"blocks.1.attn1.{part}_bmm_quantizer._amax": torch.tensor(3.0) for part in "qkv"}
    assert [f.severity for f in check(source).findings] == ["note"] * 5
    assert load_plan(converted(source)).attention == ()
    with edit_json(source / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    assert [module.name for module in load_plan(converted(source)).attention] == ["blocks.1.attn1"]


def test_one_run_reports_every_fault(editable, tmp_path):
    source = editable("wan22_nvfp4")
    with edit_tensors(source / "transformer") as tensors:
        tensors[f"{LAYER}.input_scale"].zero_()
        tensors[f"{LAYER}.weight_scale_2"].zero_()
        tensors["proj_out.bias"][0] = float("nan")
    with edit_tensors(source / "transformer_2") as tensors:
        tensors["extra"] = torch.ones(1)
        tensors[f"{LAYER}.weight_scale"].view(torch.uint8)[0, 0] = 0x7F
    found = findings(source, "fault")
    assert len(found) == 5
    with pytest.raises(CheckpointError) as raised:
        convert(source, tmp_path / "out")
    assert set(raised.value.findings) == set(found)


def test_without_a_quantization_config_the_tensors_decide(editable, converted):
    source = editable()
    with edit_json(source / "config.json") as config:
        del config["quantization_config"]
    assert "inferred from the tensors" in only(source, "warning").cause
    assert_same_tensors(load_tensors(converted(source)), load_tensors(converted()))


def test_the_config_may_be_in_the_header_alone_or_nested(editable, converted):
    header, nested = editable("wan_small_header"), editable()
    with edit_json(header / "config.json") as config:
        ignore = config.pop("quantization_config")["ignore"]
    with edit_json(nested / "config.json") as config:
        config["quantization_config"] = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ignore}}
    with edit_json((beside := editable()) / "config.json") as own:
        del own["quantization_config"]
    (beside / "hf_quant_config.json").write_text(json.dumps(config["quantization_config"]))
    for source in (header, nested, beside):
        assert check(source).findings == ()
        assert load_plan(converted(source)) == load_plan(converted())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quant_algo": "W4A8_NVFP4_FP8"}, "not supported"),
        ({"quant_method": "bitsandbytes"}, "not supported"),
        ({"group_size": 32}, "should be 16"),
        ({"ignore": "blocks.0*"}, "a list of module names"),
        ({"swap_weight_nibbles": True}, "nibble order is ambiguous"),
    ],
)
def test_quantization_configs_that_cannot_be_followed(editable, change, words):
    source = editable()
    with edit_json(source / "config.json") as config:
        config["quantization_config"] |= change
    assert words in refused(source).cause


@pytest.mark.parametrize(
    "change",
    [{"ffn_dim": 352}, {"num_layers": 2}, {"num_layers": 4}, {"eps": "1e-6"}, {"_class_name": "UNet"}],
)
def test_a_config_of_another_model(editable, change):
    source = editable()
    with edit_json(source / "config.json") as config:
        config |= change
    assert findings(source, "fault")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "after its last tensor"),
        (lambda path: path.write_bytes(b""), "only 0 bytes"),
        (lambda path: path.write_bytes(b"<html>Access denied</html>"), "not a safetensors file"),
        (lambda path: path.write_bytes(LFS_POINTER), "git lfs pull"),
        (lambda path: torch.save({}, path), "ickle"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "points to nothing"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
def test_a_damaged_shard(editable, damage, words):
    source = editable("wan_small_sharded")
    damage(last := shards(source)[-1])
    finding = refused(source)
    assert finding.file == str(last) and words in str(finding)


def test_an_index_that_disagrees(editable):
    source, name = editable("wan_small_sharded"), f"{LAYER}.weight"
    other = next(path for path in shards(source) if path != home(source, name))
    with edit_json(source / INDEX) as index:
        index["weight_map"]["ghost"] = other.name
    assert refused(source).tensor == "ghost"
    (source / INDEX).unlink()
    assert "index is missing" in refused(source).cause


@pytest.mark.parametrize("name", ["../elsewhere.safetensors", "ABSOLUTE", "..", "a\\b.safetensors", "x.bin"])
def test_an_index_cannot_lead_outside_its_folder(editable, tmp_path, name):
    source = editable("wan_small_sharded")
    first = shards(source)[0]
    outside = first.rename(tmp_path / "elsewhere.safetensors")
    with edit_json(source / INDEX) as index:
        homes = index["weight_map"]
        homes |= {key: name.replace("ABSOLUTE", str(outside)) for key in homes if homes[key] == first.name}
    assert "The index names" in refused(source).cause


@pytest.mark.parametrize(
    "entry",
    [
        {"../scheduler": ["diffusers", "UniPCMultistepScheduler"]},
        {"/scheduler": ["diffusers", "UniPCMultistepScheduler"]},
        {"scheduler": ["my_scheduler", "Scheduler"]},
        {"transformer": ["../code", "Model"]},
        {"_class_name": ["my_pipeline", "Pipeline"]},
    ],
)
def test_a_model_index_cannot_name_paths_or_code(editable, entry):
    source = editable("wan22_nvfp4")
    with edit_json(source / "model_index.json") as index:
        index |= entry
    assert refused(source).file == str(source / "model_index.json")


def test_pickles_are_refused_or_left_behind(editable, converted):
    source = editable("wan22_nvfp4")
    (vae := source / "vae").mkdir()
    with edit_json(source / "model_index.json") as index:
        index["vae"] = ["diffusers", "AutoencoderKLWan"]
    torch.save({}, pickle := vae / "diffusion_pytorch_model.bin")
    assert refused(source).file == str(pickle)
    assert "ickle" in only(pickle, "fault").cause and "ickle" in only(vae, "fault").cause
    save_file({"weight": torch.ones(4)}, vae / WEIGHTS)
    assert snapshot(converted(source) / "vae") == {WEIGHTS: (vae / WEIGHTS).read_bytes()}
    (vae / WEIGHTS).write_bytes(LFS_POINTER)
    assert refused(source).file == str(vae / WEIGHTS)


def test_boms_line_ends_odd_paths_and_links_change_nothing(editable, converted, tmp_path):
    source, linked = editable("wan22_nvfp4"), tmp_path / "mes modèles" / "Wan 2.2 [é]"
    (blobs := tmp_path / "blobs").mkdir()
    for number, (name, data) in enumerate(snapshot(source).items()):
        if name.endswith(".json"):
            data = b"\xef\xbb\xbf" + (data if "scheduler" in name else data.replace(b"\n", b"\r\n"))
        (blobs / str(number)).write_bytes(data)
        (linked / name).parent.mkdir(parents=True, exist_ok=True)
        (linked / name).symlink_to(os.path.relpath(blobs / str(number), (linked / name).parent))
    out = converted(linked)
    assert snapshot(out) == snapshot(converted(source))
    assert not any(path.is_symlink() for path in out.rglob("*"))


def empty_tensors(count):
    return {str(i): {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for i in range(count)}


@pytest.mark.parametrize(
    "exceed",
    [
        lambda s: (s / WEIGHTS).write_bytes((1 << 40).to_bytes(8, "little") + b"{}"),
        lambda s: write_raw(s / WEIGHTS, empty_tensors(limits.TENSORS + 1)),
        lambda s: write_raw(s / WEIGHTS, b'{"a":' * 100_000),
        lambda s: (s / "config.json").write_bytes(b" " * (limits.CONFIG_BYTES + 1)),
        lambda s: (s / "config.json").write_text('{"a":' + "[" * limits.NESTING + "]" * limits.NESTING + "}"),
        lambda s: (s / "config.json").write_text(json.dumps(load_config(s) | {"num_layers": 10**9})),
        lambda s: (s / "config.json").write_text(json.dumps(load_config(s) | {"ffn_dim": 10**30})),
        lambda s: (s / INDEX).write_text(
            json.dumps({"weight_map": {i: f"{i}" for i in range(limits.SHARDS + 1)}})
        ),
    ],
)
def test_limits(editable, exceed):
    exceed(source := editable())
    assert "limit of" in refused(source).cause


def test_overlapping_tensors(editable):
    source = editable()
    header, body = split_header(source / WEIGHTS)
    header["proj_out.bias"]["data_offsets"] = [0, 128]
    write_raw(source / WEIGHTS, header, body)
    assert "overlaps" in refused(source).cause


def test_an_unquantized_model_passes_only_beside_a_quantized_expert(editable, converted):
    pipeline = editable("wan22_nvfp4")
    with edit_tensors(expert := pipeline / "transformer_2") as tensors:
        for name in [name for name in tensors if name.startswith("blocks.") and name[7] != "0"]:
            del tensors[name]
    with edit_json(expert / "config.json") as config:
        config |= {"num_layers": 1, "quantization_config": None}
    assert "surgery quantize" in refused(expert).remedy
    assert only(pipeline, "warning").file == str(expert)
    out = converted(pipeline)
    assert load_plan(out / "transformer_2").layers == () and check(out).ok
