"""Classes without a recipe: their structure comes from the class, and what is no transformer is refused."""

import json
import shutil

import diffusers
import pytest
import torch
from diffusers.configuration_utils import register_to_config
from safetensors.torch import save_file
from torch import nn

from surgery import formats
from surgery.checkpoint.cache import ensure_converted
from surgery.checkpoint.check import check
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.components import convertible_components
from surgery.checkpoint.format.validate import validate_for_load
from surgery.checkpoint.model.from_class import find_class
from surgery.checkpoint.source import decoding
from surgery.cli import text
from surgery.errors import CheckpointError
from tests.checkpoint.editing import (
    WEIGHTS,
    assert_close_weights,
    assert_same_tensors,
    copy_of,
    decoded_weights,
    edit_json,
    edit_tensors,
    findings,
    load_config,
    load_plan,
    load_tensors,
    only,
    shards,
    snapshot,
)
from tests.support.generic import GENERIC, MODELS, stock_twin
from tests.support.readback import decode_weight


@pytest.mark.parametrize("name", GENERIC)
def test_every_tensor_of_a_real_export_reads_back(export, converted, name):
    out, source, report = converted(name), load_tensors(export(name)), check(export(name))
    plan, packed = load_plan(out), load_tensors(out)
    assert check(out).findings == () and report.transformers[0].plan == plan
    notes = [(finding.severity, finding.remedy) for finding in report.findings]
    assert notes == [("note", "It runs at the generic level.")] * name.endswith("_generic")
    assert (plan.model_class, plan.family, plan.sites) == (MODELS[name].class_name, None, ())
    quantized = {key.removesuffix(".weight_scale") for key in source if key.endswith(".weight_scale")}
    assert {layer.name for layer in plan.layers} == quantized

    state = stock_twin(export(name)).state_dict()
    assert_close_weights(decoded_weights(out), {name: state.pop(f"{name}.weight") for name in quantized})
    assert_same_tensors({key: packed[key] for key in state}, {key: source[key] for key in state})
    for layer in plan.layers:
        assert layer.quantize_input and layer.bias == (f"{layer.name}.bias" in state)
        assert (
            formats.from_bits(packed[f"{layer.name}.input_scale_bits"]) == source[f"{layer.name}.input_scale"]
        )
    ranges = {
        f"{module.name}.{part}_bmm_quantizer._amax": amax
        for module in plan.attention
        for part, amax in zip("qkv", module.amax, strict=True)
    }
    assert ranges == {key: value.item() for key, value in source.items() if "_bmm_quantizer" in key}
    assert bool(ranges) == MODELS[name].fp8_attention


def test_blocks_are_found_at_any_depth_and_lone_linears_are_none(converted):
    refiner = "context_embedder.token_refiner.refiner_blocks.0"
    assert load_plan(converted("hunyuan_video15")).blocks == (
        refiner,
        *(f"transformer_blocks.{i}" for i in "01"),
    )
    plan = load_plan(converted("flux_controlnet"))
    assert len(plan.blocks) == 3 and "controlnet_blocks.0" in {layer.name for layer in plan.layers}


def test_inspect_says_the_level(export, editable):
    with edit_tensors(source := editable("flux2_generic")) as tensors:
        del tensors["transformer_blocks.0.ff.linear_out.input_scale"]
    generic, fused = check(source, quick=True), check(export("wan_small_nvfp4"), quick=True)
    assert [report.to_dict()["transformers"][0]["level"] for report in (generic, fused)] == [
        "generic",
        "fused",
    ]
    assert "level      generic" in text.inspected(generic) and "level      fused" in text.inspected(fused)
    row = "ff.linear_out 128 x 336 NVFP4 with run-time scales"
    assert row in " ".join(text.inspected(generic).split())
    assert "with a static scale, 1 with run-time scales" in text.converted(generic)
    assert "NVFP4, fused for attn1.to_qkv with a static scale" in text.inspected(fused)


def test_a_single_file_needs_its_config(export, converted, tmp_path):
    source = export("hunyuan_video15")
    prefixed = {f"model.diffusion_model.{key}": tensor for key, tensor in load_tensors(source).items()}
    save_file(prefixed, file := tmp_path / "single.safetensors")
    assert all("--config" in finding.remedy for finding in findings(file, "fault")) and not check(file).ok
    assert_same_tensors(load_tensors(converted(file, config=source)), load_tensors(converted(source)))
    assert "not those of ZImageTransformer2DModel" in only(file, "fault", config=export("z_image")).cause


def test_an_old_class_name_becomes_the_class_that_diffusers_builds(editable, converted):
    with edit_json((source := editable("pixart")) / "config.json") as config:
        config["_class_name"] = "Transformer2DModel"
    out = converted(source)
    assert load_config(out)["_class_name"] == "PixArtTransformer2DModel" and check(out).findings == ()


def test_loading_compares_the_config_and_the_tensors_with_the_class(converted):
    out = converted("flux2_generic")

    def validate():
        validate_for_load(load_config(out)["quantization_config"], shards(out))

    with edit_json(out / "config.json") as config:
        del config["rope_theta"]  # it has its default
    validate()
    with edit_json(out / "config.json") as config:
        config["rope_theta"] = 100
    with pytest.raises(CheckpointError, match="`rope_theta` is 100, but the model was converted with 2000"):
        validate()
    with edit_json(out / "config.json") as config:
        config["rope_theta"] = 2000
    with edit_tensors(out) as tensors:
        del tensors["proj_out.weight"]
    with pytest.raises(CheckpointError, match=r"proj_out\.weight: The tensor is missing"):
        validate()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_class_name": "FutureTransformer2DModel"}, "has no class 'FutureTransformer2DModel'"),
        ({"_class_name": "AutoencoderKL"}, "AutoencoderKL is not a transformer"),
        ({"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel is not a transformer"),
        ({"_class_name": "FluxPipeline"}, "FluxPipeline is not a transformer"),
        ({"_class_name": None, "architectures": ["T5EncoderModel"]}, "['T5EncoderModel'], not a diffusers"),
        ({"_class_name": ["modeling", "Mine"]}, "custom code"),
        ({"auto_map": {"AutoModel": "modeling.Mine"}}, "custom code"),
        ({"attention_head_dim": "wide"}, "cannot be built from this config"),
        ({"num_layers": 10**9}, "over the limit of 1,000"),
    ],
)
def test_a_config_that_is_refused_before_its_weights_are_looked_for(
    export, tmp_path, monkeypatch, change, words
):
    monkeypatch.setattr(limits, "MODULES", 1000)
    (tmp_path / "config.json").write_text(json.dumps(load_config(export("flux2_generic")) | change))
    assert words in only(tmp_path, "fault").cause


def test_a_recipe_does_not_fit_another_class(export):
    assert "does not fit 'SD3Transformer2DModel'" in only(export("sd3"), "fault", recipe="wan").cause


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OddTransformer(diffusers.ModelMixin, diffusers.ConfigMixin):
    """What no class of diffusers 0.43 has."""

    __module__ = "diffusers.models.transformers.odd"

    @register_to_config
    def __init__(self, width=37):
        super().__init__()
        self.narrow, self.tiny = nn.Linear(width, 5, bias=False), nn.Linear(3, 1)
        self.first, self.second, self.doubling = nn.Linear(16, 16), nn.Linear(16, 16), Doubling(16, 16)
        self.second.weight = self.first.weight
        self.conv = nn.Conv1d(16, 16, 1)
        self.temperature, self.nothing = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(4, 0))
        self.register_buffer("offsets", torch.tensor([-1, 0, 7], dtype=torch.int32))
        self.register_buffer("keep", torch.tensor([True, False]))
        self.register_buffer("unsaved", torch.ones(3), persistent=False)


def fp8(name, shape):
    codes = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    return {
        f"{name}.weight": codes,
        f"{name}.weight_scale": torch.tensor(0.5),
        f"{name}.input_scale": torch.ones(()),
    }


@pytest.fixture
def odd(tmp_path, monkeypatch):
    """A source whose `narrow` is NVFP4, padded to whole blocks with bytes that are not zero."""
    monkeypatch.setattr(diffusers, "OddTransformer", OddTransformer, raising=False)
    model, rng = OddTransformer(), torch.Generator().manual_seed(0)
    model.save_config(folder := tmp_path / "odd")
    tensors = model.state_dict() | fp8("tiny", (1, 3))
    del tensors["second.weight"]  # safetensors holds a tied tensor once
    tensors["narrow.weight"] = torch.randint(1, 256, (5, 24), generator=rng, dtype=torch.uint8)
    tensors["narrow.weight_scale"] = (1 + torch.rand(5, 3, generator=rng)).to(torch.float8_e4m3fn)
    tensors |= {"narrow.weight_scale_2": torch.tensor(0.25), "narrow.input_scale": torch.tensor(0.5)}
    save_file(tensors, folder / WEIGHTS)
    return folder


def test_odd_widths_ties_and_buffers(odd, converted):
    out, source = converted(odd), load_tensors(odd)
    assert check(out).findings == () and load_plan(out).blocks == ()
    narrow = {key.removeprefix("narrow."): tensor for key, tensor in source.items()}
    expected = {
        "narrow": decode_weight(narrow, 5, 48, False)[:, :37],
        "tiny": source["tiny.weight"].float() / 2,
    }
    assert_same_tensors(decoded_weights(out), expected)
    rest = {key: t for key, t in load_tensors(out).items() if not key.startswith(("narrow", "tiny"))}
    kept = {key: t for key, t in source.items() if not key.startswith(("narrow", "tiny"))}
    assert_same_tensors(rest, kept | {"second.weight": source["first.weight"]})


def test_a_quantized_module_that_is_no_plain_linear_is_decoded(odd, converted, monkeypatch):
    monkeypatch.setattr(decoding, "_BAND_ROWS", 5)
    rng = torch.Generator().manual_seed(0)
    own = dict(
        weight=torch.randint(0, 256, (16, 8), generator=rng, dtype=torch.uint8),
        weight_scale=torch.randint(0, 127, (16, 1), generator=rng).byte().view(torch.float8_e4m3fn),
        weight_scale_2=torch.tensor(0.25),
    )
    every_code = torch.arange(256).byte().where(torch.arange(256) % 128 < 127, 0).view(torch.float8_e4m3fn)
    with edit_tensors(odd) as tensors:
        tensors |= {f"doubling.{leaf}": tensor for leaf, tensor in own.items()}
        tensors |= {"conv.weight": every_code.view(16, 16, 1), "conv.weight_scale": torch.arange(1.0, 17)}
    out = load_tensors(converted(odd))
    assert torch.equal(out["doubling.weight"], decode_weight(own, 16, 16, False))
    assert torch.equal(
        out["conv.weight"][..., 0], every_code.view(16, 16).float() * torch.arange(1, 17)[:, None]
    )
    assert {note.tensor for note in findings(odd, "note")} == {"doubling.weight", "conv.weight"}
    swapped = load_tensors(converted(odd, nibbles="high"))["doubling.weight"]
    assert torch.equal(swapped, out["doubling.weight"].view(16, 8, 2).flip(2).flatten(1))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("first", {}, "is shared"),
        ("doubling", {"pre_quant_scale": torch.ones(16)}, "has a pre_quant_scale"),
        ("doubling", {"weight": torch.full((16, 16), torch.nan).to(torch.float8_e4m3fn)}, "NaN"),
        ("doubling", {"weight": torch.zeros(16, 8).to(torch.float8_e4m3fn)}, "Expected shape [16, 16]"),
    ],
)
def test_a_quantized_weight_that_cannot_be_decoded_is_refused(odd, name, change, words):
    with edit_tensors(odd) as tensors:
        tensors |= fp8(name, (16, 16)) | {f"{name}.{leaf}": tensor for leaf, tensor in change.items()}
    finding = only(odd, "fault")
    assert finding.tensor == f"{name}.weight" and words in finding.cause


def test_the_index_and_the_classes_agree_on_what_is_a_transformer():
    def accepted(name):
        try:
            return bool(find_class(name, "config.json"))
        except CheckpointError:
            return False

    classes = {name: getattr(diffusers.models, name) for name in dir(diffusers.models) if name[0].isupper()}
    names = [name for name, found in classes.items() if hasattr(found, "from_pretrained")]
    chosen = set(convertible_components({name: ["diffusers", name] for name in names}))
    assert len(chosen) > 50 and not [name for name in chosen if not accepted(name)]
    # Some decoders live among diffusers' transformers; a pipeline carries them over.
    assert all(
        name.endswith("Decoder") or "Multi" in name for name in names if accepted(name) and name not in chosen
    )


@pytest.fixture
def pipeline(editable, export):
    """FLUX with a quantized ControlNet."""
    source = editable("flux_nvfp4")
    copy_of(export("flux_controlnet"), source / "controlnet")
    with edit_json(source / "model_index.json") as index:
        index["controlnet"] = ["diffusers", "FluxControlNetModel"]
    return source


def levels(folder):
    return {summary.name: summary.level for summary in check(folder).transformers}


def test_a_pipelines_quantized_controlnet_is_converted_too(pipeline, converted):
    out = converted(pipeline, config=pipeline / "transformer")
    assert levels(out) == {"transformer": "fused", "controlnet": "generic"} and check(out).findings == ()


def test_an_unquantized_controlnet_is_carried_over(pipeline, converted, export):
    with edit_json(pipeline / "controlnet" / "config.json") as config:
        del config["quantization_config"]
    assert levels(pipeline) == {"transformer": "fused", "controlnet": "generic"}  # its tensors give it away
    stock_twin(export("flux_controlnet")).save_pretrained(pipeline / "controlnet")
    out = converted(pipeline)
    assert levels(out) == {"transformer": "fused"} and ensure_converted(out) == out
    assert snapshot(out / "controlnet") == snapshot(pipeline / "controlnet")


def test_a_repacked_pipeline_with_a_modelopt_component_opens_with_a_warning(pipeline, converted):
    out = converted(pipeline)
    shutil.rmtree(out / "controlnet")
    copy_of(pipeline / "controlnet", out / "controlnet")
    assert ensure_converted(out) == out and "without being re-packed" in only(out, "warning").cause


def test_components_may_come_from_a_pipelines_own_package(pipeline, converted):
    (pipeline / "connectors").mkdir()
    (pipeline / "connectors" / "config.json").write_text("{}")
    with edit_json(pipeline / "model_index.json") as index:
        index["connectors"] = ["ltx2", "LTX2TextConnectors"]
    assert (converted(pipeline) / "connectors" / "config.json").is_file()
    (pipeline / "connectors" / "ltx2.py").touch()
    assert "would import this file" in only(pipeline, "fault").cause


def test_a_pipeline_with_a_unet_is_refused(tmp_path):
    index = {"_class_name": "StableDiffusionPipeline", "unet": ["diffusers", "UNet2DConditionModel"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert "no transformer or ControlNet, only ['unet']" in only(tmp_path, "fault").cause
