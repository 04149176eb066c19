"""Conversion of real ModelOpt exports loses nothing, whatever their layout."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.files import tensors
from surgery.checkpoint.source import block_scales
from surgery.errors import CheckpointError
from tests.checkpoint.editing import (
    INDEX,
    assert_same_tensors,
    decoded_weights,
    edit_tensors,
    findings,
    load_config,
    load_plan,
    load_tensors,
    only,
    shards,
    snapshot,
)

LAYOUTS = [f"wan_small_{name}" for name in ("sharded", "header", "padded", "swizzled", "sharded_swizzled")]
ROW_MAJOR = [
    *("wan21_nvfp4", "wan22_nvfp4", "wan_i2v", "wan_ti2v"),
    *("flux_nvfp4", "flux_nvfp4_fp8attn", "flux_nvfp4_svdquant", "flux_schnell"),
    *(f"wan_small_{name}" for name in ("nvfp4", "awq", "mixed", "fp8", "fp16", "fp8attn")),
    *("wan_small_nvfp4_modelopt0.42", "wan_small_nvfp4_modelopt0.44"),
]
SCALE_ROWS = {6: [1, 4], 3: [1]}


def unpack(folder):
    """Inverts the conversion: ModelOpt's tensors, from the re-packed ones."""
    packed, plan, found = load_tensors(folder), load_plan(folder), {}
    for layer in plan.layers:
        own = {
            key.rpartition(".")[2]: packed.pop(key)
            for key in list(packed)
            if key.rpartition(".")[0] == layer.name
        }
        scales, nvfp4 = formats.from_bits(own["weight_scale_bits"]), layer.format == "nvfp4"
        input_scale = formats.from_bits(own["input_scale_bits"])[0]
        assert torch.equal(formats.from_bits(own["alpha_bits"]), input_scale * scales)
        width = layer.in_features // 2 if nvfp4 else layer.in_features
        assert not own["codes"][:, width:].any()
        if nvfp4:
            blocks = formats.unswizzle(own["block_scales"])
            assert not blocks[layer.out_features :].any() and not blocks[:, layer.in_features // 16 :].any()
        for index, segment in enumerate(layer.segments):
            rows = slice(index * segment.rows, (index + 1) * segment.rows)
            leaves = {"weight": own["codes"][rows, :width], "input_scale": input_scale}
            leaves["weight_scale_2" if nvfp4 else "weight_scale"] = scales[index]
            if nvfp4:
                leaves["weight_scale"] = blocks[rows, : layer.in_features // 16]
            if layer.bias:
                leaves["bias"] = own["bias"][rows]
            if layer.smoothing:
                leaves["pre_quant_scale"] = formats.from_bits(own["smoothing_bits"])
            if layer.rank:
                leaves |= {"svdquant_lora_a": own["low_rank_down"], "svdquant_lora_b": own["low_rank_up"]}
            found |= {f"{segment.name}.{leaf}": tensor for leaf, tensor in leaves.items()}
    return found, packed


@pytest.mark.parametrize("name", ROW_MAJOR)
def test_every_source_value_reads_back(export, converted, name):
    out = converted(name)
    report = check(out)
    assert report.findings == ()
    for summary in report.transformers:
        source = load_tensors(export(name) / summary.name)
        found, rest = unpack(out / summary.name)
        for key, tensor in source.items():
            tensor = tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor
            if key in found:
                assert torch.equal(found.pop(key).to(torch.float64), tensor.to(torch.float64)), key
            elif key in rest:
                assert rest[key].dtype == tensor.dtype and torch.equal(rest.pop(key), tensor), key
            elif not key.endswith("_amax"):
                table = key.removesuffix("scale_shift_table").removesuffix("linear.bias") + "modulation_bits"
                folded = formats.from_bits(rest.pop(table))
                expected = tensor.float().reshape(folded.shape)
                expected[SCALE_ROWS[len(folded)]] += 1
                assert torch.equal(folded, expected), key
        assert not found
        assert all(key.endswith("_scale_bits") for key in rest)


@pytest.mark.parametrize("name", [*ROW_MAJOR, *LAYOUTS, "flux_nvfp4_swizzled"])
def test_a_decoded_weight_is_the_one_modelopt_computed_with(export, converted, name):
    out = converted(name)
    probes = {
        k: v for k, v in load_file(export(name) / "expected.safetensors").items() if k.endswith(".weight_qdq")
    }
    assert probes
    for key, expected in probes.items():
        part, layer = key.removesuffix(".weight_qdq").split(".probe.")
        ours = decoded_weights(out / part if (out / part).is_dir() else out)[layer]
        # ModelOpt's packer and its fake quantization break a few rounding ties differently.
        assert torch.cosine_similarity(ours.flatten(), expected.float().flatten(), 0) > 0.9999
    assert not findings(export(name), "warning")


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layouts_of_one_model_give_identical_files(converted, name):
    plain, other = converted("wan_small_nvfp4"), converted(name)
    assert shards(plain)[0].read_bytes() == shards(other)[0].read_bytes()
    assert load_plan(plain) == load_plan(other)


def test_swizzling_is_found_with_nothing_saying_so(editable, converted):
    source = editable("flux_nvfp4_swizzled")
    with edit_tensors(source, keep_metadata=False):
        pass
    layout = check(source).transformers[0].layout
    assert (layout.name, layout.scales) == ("ModelOpt", "swizzled")
    assert "20 by the data" in layout.evidence[-1]
    assert_same_tensors(load_tensors(converted(source)), load_tensors(converted("flux_nvfp4_swizzled")))


def test_the_one_unswizzled_layer_is_named(export):
    assert only(export("wan_small_sharded_swizzled"), "note").tensor == "blocks.1.attn1.to_q.weight_scale"


@pytest.mark.parametrize("name", ["flux_nvfp4_fp8attn", "wan_small_fp8attn"])
def test_attention_ranges_become_scales(export, converted, name):
    source, out = load_tensors(export(name)), converted(name)
    attention, packed = load_plan(out).attention, load_tensors(out)
    assert 3 * len(attention) == sum(key.endswith("_bmm_quantizer._amax") for key in source) > 0
    for module in attention:
        amax = torch.stack([source[f"{module.name}.{part}_bmm_quantizer._amax"] for part in "qkv"]).float()
        assert list(module.amax) == amax.tolist()
        assert torch.equal(formats.from_bits(packed[f"{module.name}.qkv_scale_bits"]), amax / 448)


def test_the_same_input_gives_the_same_bytes(editable, converted):
    assert snapshot(converted("wan22_nvfp4")) == snapshot(converted(editable("wan22_nvfp4")))


@pytest.mark.parametrize("name", ["wan21_nvfp4", "wan_small_swizzled", "flux_nvfp4_swizzled"])
def test_neither_chunks_nor_shards_change_the_tensors(converted, monkeypatch, name):
    whole = converted(name)
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(block_scales, "BAND_BYTES", 1)
    pieces = converted(name, shard_bytes=200_000)
    assert len(shards(pieces)) > 3 and check(pieces).findings == ()
    assert_same_tensors(load_tensors(whole), load_tensors(pieces))
    assert json.loads((pieces / INDEX).read_text())["weight_map"].keys() == load_tensors(whole).keys()


def test_a_pipeline_keeps_its_other_components(export, converted):
    source, out = export("wan22_nvfp4"), converted("wan22_nvfp4")
    assert snapshot(out / "scheduler") == snapshot(source / "scheduler")
    assert json.loads((out / "model_index.json").read_text()) == json.loads(
        (source / "model_index.json").read_text()
    )
    assert load_config(out / "transformer_2")["quantization_config"]["source"]["component"] == "transformer_2"


def test_a_subfolder_gives_a_flat_folder(converted):
    flat = converted("wan22_nvfp4", subfolder="transformer_2")
    assert_same_tensors(load_tensors(flat), load_tensors(converted("wan22_nvfp4") / "transformer_2"))


def test_a_repacked_checkpoint_is_not_converted_again(converted, tmp_path):
    with pytest.raises(CheckpointError, match="already re-packed"):
        convert(converted(), tmp_path / "again")


@pytest.mark.parametrize("name", ["flux_nvfp4", "wan_animate"])
def test_converting_loads_neither_torch_nor_diffusers(export, tmp_path, name):
    code = (
        "import sys; from surgery.cli import main\n"
        "assert main(['convert', *sys.argv[1:]]) == 0 == main(['check', sys.argv[2]])\n"
        "assert not {'torch', 'diffusers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, export(name), tmp_path / "out"], check=True)
