"""Sources whose every byte is valid, yet which would run wrongly; and odd but sound ones, which pass."""

import json
import shutil
import time

import pytest
import torch
from safetensors.torch import save_file

from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.files import limits
from tests.checkpoint.editing import (
    WEIGHTS,
    edit_json,
    edit_tensors,
    findings,
    load_tensors,
    only,
    split_header,
)
from tests.checkpoint.test_single_files import (
    assert_means,
    decode,
    flux_to_diffusers,
    mark,
    original_flux,
    quantized,
    save,
)

UP, DOWN, DENSE = "blocks.1.ffn.net.0.proj", "blocks.1.ffn.net.2", "blocks.0.ffn.net.2"


def noticed(source):
    """The warnings, which a conversion must give too."""
    found = findings(source, "warning")
    report = convert(source, source.parent / "out", force=True)
    assert found == [finding for finding in report.findings if finding.severity == "warning"]
    return found


def zero(path, name, start, count):
    header, body = split_header(path)
    data = bytearray(path.read_bytes())
    start += len(data) - len(body) + header[name]["data_offsets"][0]
    data[start : start + count] = bytes(count)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "tensor", "start", "count"),
    [
        ("wan_small_nvfp4", f"{DENSE}.weight", 1000, 2000),
        ("wan_small_nvfp4", f"{UP}.weight", 640, 1280),  # whole rows, which only the scales give away
        ("wan_small_nvfp4", f"{UP}.weight_scale", 800, 400),
        ("wan_small_swizzled", f"{UP}.weight_scale", 512, 512),
        ("wan_small_nvfp4", f"{UP}.weight_scale", 0, 336 * 8),
        ("wan_small_fp8", f"{UP}.weight", 1060, 4096),
        ("wan_small_fp8", f"{UP}.weight", 0, 336 * 128),
    ],
)
def test_a_stretch_of_zeros(editable, name, tensor, start, count):
    source = editable(name)
    zero(source / WEIGHTS, tensor, start, count)
    assert {finding.tensor for finding in noticed(source)} == {tensor}


def test_a_component_that_ends_in_zeros(editable):
    source = editable("wan22_nvfp4")
    (source / "vae").mkdir()
    (source / "vae/config.json").write_text("{}")
    with edit_json(source / "model_index.json") as index:
        index["vae"] = ["diffusers", "AutoencoderKLWan"]
    save_file({"a": torch.zeros(64, 64), "b": torch.ones(64, 64)}, source / "vae" / WEIGHTS)
    assert noticed(source) == []
    zero(source / "vae" / WEIGHTS, "b", 8192, 8192)
    assert [finding.tensor for finding in noticed(source)] == ["b"]


def test_zeros_that_a_model_may_have(editable):
    source = editable()
    with edit_tensors(source) as tensors:
        for name in (name for name in tensors if name.endswith(".bias")):
            tensors[name].zero_()
        tensors[f"{DENSE}.weight"][5:40] = 0
        tensors["proj_out.weight"].zero_()
        for layer, scale in ((UP, 0x38), (DOWN, 0)):  # as ModelOpt and ComfyUI write a zero block
            tensors[f"{layer}.weight"][10:90] = 0
            tensors[f"{layer}.weight_scale"].view(torch.uint8)[10:90] = scale
    assert noticed(source) == []
    assert only(source, "note").tensor == "proj_out.weight"


def rescale(source, ending, change):
    with edit_tensors(source) as tensors:
        tensors |= {name: change(tensor) for name, tensor in tensors.items() if name.endswith(ending)}
    return source


@pytest.mark.parametrize("change", [torch.reciprocal, lambda v: v * 2688, lambda v: v / 2688])
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("wan_small_nvfp4", "weight_scale_2"),
        ("wan_small_nvfp4", "input_scale"),
        ("wan_small_nvfp4", f"{UP}.weight_scale_2"),
        ("wan_small_nvfp4", f"{UP}.input_scale"),
        ("wan_small_fp8", "weight_scale"),
        ("wan_small_fp8", "input_scale"),
        ("wan21_nvfp4", "attn1.to_out.0.weight_scale_2"),
    ],
)
def test_scales_in_another_convention(editable, name, ending, change):
    found = noticed(rescale(editable(name), ending, change))
    assert found and all(finding.tensor.endswith(ending) for finding in found)


def test_a_range_that_would_clip_a_norms_output(editable):
    source = rescale(editable(), f"{UP}.input_scale", lambda v: v / 1000)
    assert "normalized input" in only(source, "warning").cause


@pytest.mark.parametrize("factor", [1000, 1 / 1000])
@pytest.mark.parametrize("leaf", ["weight_scale_2", "input_scale"])
def test_sound_layers_differ_a_thousandfold(editable, leaf, factor):
    assert check(rescale(editable(), f"{DOWN}.{leaf}", lambda v: v * factor)).findings == ()


def low_and_linear(weight, scale):
    codes, scales = formats.quantize_nvfp4(weight, scale)
    return codes, scales.view(torch.float8_e4m3fn), decode(weight, scale)


@pytest.mark.parametrize("metadata", [None, {"quantization": "nvfp4"}])
def test_bfl_names_with_row_major_scales_need_the_nibble_order(tmp_path, converted, metadata):
    stored, meant = quantized(*original_flux(), low_and_linear)
    path = save(tmp_path, stored, metadata)
    assert "--nibbles" in only(path, "fault").remedy
    assert not any("--nibbles" in str(finding) for finding in check(path, nibbles="low").findings)
    assert_means(converted(path, nibbles="low"), flux_to_diffusers(meant))


def test_bfl_names_alone_are_a_guess_and_a_list_of_layers_settles_it(tmp_path):
    model, names = original_flux()
    stored, _ = quantized(model, names)
    assert "--nibbles high" in only(path := save(tmp_path, stored), "warning").remedy
    assert not findings(path, "warning", nibbles="high")
    layers = json.dumps({"layers": dict.fromkeys(names, "nvfp4")})
    assert not findings(save(tmp_path, stored, {"_quantization_metadata": layers}), "warning")


def test_comfyuis_marks_under_modelopts_config(editable):
    with edit_tensors(source := editable("wan_small_swizzled")) as tensors:
        tensors[f"{UP}.comfy_quant"] = mark(format="nvfp4")
    assert "comfy_quant tensors, but" in only(source, "fault").cause


@pytest.mark.parametrize(
    ("change", "severity", "words"),
    [
        ({"boundary_ratio": None}, "warning", "`transformer_2` goes unused"),
        ({"boundary_ratio": 0}, "warning", "`transformer_2` goes unused"),
        ({"boundary_ratio": 1.0}, "warning", "`transformer` goes unused"),
        ({"boundary_ratio": 875}, "fault", "from 0 to 1"),
        ({"boundary_ratio": "0.875"}, "fault", "a finite number"),
        ({"expand_timesteps": "false"}, "fault", "true or false"),
        ({"transformer_2": [None, None]}, "warning", "not listed and goes unused"),
        ({"transformer_2": None}, "fault", "[library, class]"),
        ({"transformer": ["diffusers", "WinTransformer3DModel"]}, "fault", "is WanTransformer3DModel"),
        ({"transformer": ["diffusers", "FluxTransformer2DModel"]}, "warning", "its folder holds"),
        ({"scheduler": ["diffusers", "UniPCScheduler"]}, "fault", "has no class"),
        ({"_class_name": "x"}, "fault", "not one of diffusers' pipelines"),
        ({"transformer": ["diffusers", False]}, "fault", "has no class"),
        ({"_class_name": "WanPipelin"}, "fault", "is WanPipeline"),
        ({"_class_name": "FluxPipeline"}, "warning", "takes no 'transformer_2'"),
    ],
)
def test_a_model_index_that_would_mislead(editable, change, severity, words):
    with edit_json((source := editable("wan22_nvfp4")) / "model_index.json") as index:
        index |= change
    assert any(words in str(finding) for finding in findings(source, severity))


@pytest.mark.parametrize("change", [{"beta_end": ""}, {"solver_type": "bh"}, {"use_beta_sigmas": [1]}])
def test_a_scheduler_that_cannot_be_built(editable, change):
    with edit_json((source := editable("wan22_nvfp4")) / "scheduler/scheduler_config.json") as config:
        config |= change
    assert f"`{next(iter(change))}` should be" in only(source, "warning").cause


def test_an_expert_in_the_others_place(editable):
    with edit_json((source := editable("wan22_nvfp4")) / "transformer/config.json") as config:
        config["_name_or_path"] = "models/transformer_2"
    assert "the other expert's folder" in only(source, "warning").cause
    source = editable("wan22_nvfp4")
    shutil.copyfile(source / "transformer" / WEIGHTS, source / "transformer_2" / WEIGHTS)
    assert "a copy of `transformer`" in only(source, "warning").cause


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("wan_small_nvfp4", {"rope_max_seq_len": "64"}),
        ("wan_small_nvfp4", {"rope_max_seq_len": 10**12}),
        ("wan_small_nvfp4", {"_use_default_values": ["eps"]}),
        ("flux_nvfp4_swizzled", {"axes_dims_rope": [15, 57, 56]}),
        ("pixart", {"norm_eps": "1e-6"}),
        ("pixart", {"norm_eps": -1.0}),
        ("pixart", {"attention_bias": "yes"}),
    ],
)
def test_a_config_value_that_shapes_no_tensor(editable, converted, name, change):
    source = editable(name)
    for folder in (converted(source), source):
        with edit_json(folder / "config.json") as config:
            config |= change
        assert f"`{next(iter(change))}`" in only(folder, "fault").cause


@pytest.mark.parametrize(
    ("leaf", "kind"),
    [("weight_shape", "integer compressed-tensors"), ("W_q", "HQQ"), ("qweight", "GPTQ")],
)
def test_another_tools_export_is_named(editable, leaf, kind):
    with edit_tensors(source := editable()) as tensors:
        tensors[f"{UP}.{leaf}"] = tensors.pop(f"{UP}.weight")
    assert kind in only(source, "fault").cause


def test_intact_files_are_not_blamed_on_the_download(export, tmp_path):
    tensors = load_tensors(export("wan_small_nvfp4"))
    (gguf := tmp_path / "model.gguf").write_bytes(b"GGUF\x03" + bytes(100))
    for words, content in {
        "a GGUF file": None,
        "a LoRA adapter": {f"{UP}.lora_{part}.weight": torch.ones(4, 4) for part in "AB"},
        "another model": tensors | {"vace_patch_embedding.bias": torch.ones(128)},
    }.items():
        finding = only(save(tmp_path, content) if content else gguf, "fault", nibbles="low")
        assert words in finding.cause and "download" not in str(finding.remedy).lower()


@pytest.mark.parametrize("start", ["*" * 500, "*b*l*o*c*k*s*.*.*t*", "*." * 250])
def test_the_most_ignore_patterns_take_seconds(editable, start):
    with edit_json((source := editable()) / "config.json") as config:
        config["num_layers"] = limits.BLOCKS
        config["quantization_config"]["ignore"] = [f"{start}x{i}" for i in range(limits.IGNORE_PATTERNS)]
    began = time.process_time()
    idle = [finding for finding in findings(source, "warning") if "matches no layer" in finding.cause]
    assert idle and time.process_time() - began < 10
