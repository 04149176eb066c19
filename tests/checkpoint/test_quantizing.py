"""Converting an unquantized source with `format` and `ignore`."""

import pytest
import torch

import surgery
from surgery.checkpoint.cache import ensure_converted
from surgery.checkpoint.check import check
from surgery.checkpoint.choice import Request
from surgery.checkpoint.convert import convert
from surgery.checkpoint.model.from_class import describe_class
from surgery.errors import CheckpointError, OptionError
from tests.checkpoint.editing import (
    copy_of,
    decoded_weights,
    edit_tensors,
    load_plan,
    load_tensors,
    only,
    snapshot,
)
from tests.support import generic, tiny
from tests.support.pipelines import flux_controlnet_pipeline, generic_model
from tests.support.scenes import SCENES

TRAINED = SCENES / "transformer"
FORMATS = ("fp8", "nvfp4")
# E4M3 has 3 bits of mantissa, which is 2.7% on a smooth distribution. NVFP4 without a search has 9.5%.
WEIGHT_ERROR = {"fp8": 0.027, "nvfp4": 0.083}


def quantized_linears(folder):
    return {segment.name for layer in load_plan(folder).layers for segment in layer.segments}


def blocks_of(folder):
    return {int(name.split(".")[1]) for name in quantized_linears(folder)}


def weight_error(source, out):
    dense, decoded = load_tensors(source), decoded_weights(out)
    pairs = [(weight, dense[f"{name}.weight"].float()) for name, weight in decoded.items()]
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).mean()


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    spec, folder = tiny.wan(0, heads=1, layers=4, ffn=80), tmp_path_factory.mktemp("experts")
    first, second = (tiny.build_model(spec, seed) for seed in (0, 1))
    pipe = tiny.bare_pipeline("wan", transformer=first, transformer_2=second, boundary_ratio=0.5)
    pipe.save_pretrained(folder)
    return folder


@pytest.fixture
def wan(experts, tmp_path):
    return copy_of(experts / "transformer", tmp_path / "wan")


@pytest.mark.parametrize(("format", "blocks"), [("fp8", {0, 1, 2, 3, 4}), ("nvfp4", {3, 4})])
def test_trained_weights_keep_their_values(converted, format, blocks):
    out = converted(TRAINED, format=format)
    plan = load_plan(out)
    assert check(out).findings == () and check(TRAINED, format=format).transformers[0].plan == plan
    assert blocks_of(out) == blocks and len(quantized_linears(out)) == 10 * len(blocks)
    for layer in plan.layers:
        assert (layer.format, layer.calibrated, layer.quantize_input) == (format, False, True)
        assert layer.row_scales == (format == "fp8") != layer.uniform
    assert weight_error(TRAINED, out) <= WEIGHT_ERROR[format]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_sources_dtype_does_not_matter(wan, converted, format, dtype):
    with edit_tensors(wan) as tensors:
        tensors.update({name: tensor.half().bfloat16() for name, tensor in tensors.items()})
    expected = decoded_weights(converted(wan, format=format))
    with edit_tensors(wan) as tensors:
        tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items()})
    torch.testing.assert_close(decoded_weights(converted(wan, format=format)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_bands_and_shards_do_not_matter(wan, converted, format, monkeypatch):
    expected = load_tensors(converted(wan, format=format))
    monkeypatch.setattr("surgery.checkpoint.files.tensors.CHUNK_BYTES", 3000)
    monkeypatch.setattr("surgery.checkpoint.quantizing._BAND", {"cpu": 5000, "cuda": 5000})
    out = converted(wan, format=format, shard_bytes=20_000)
    torch.testing.assert_close(load_tensors(out), expected, rtol=0, atol=0)
    assert check(out).ok


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_writes_the_same_bytes(converted, format, monkeypatch):
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    on_gpu = snapshot(converted(TRAINED, format=format))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert snapshot(converted(TRAINED, format=format)) == on_gpu


@pytest.mark.parametrize("format", FORMATS)
def test_rows_and_layers_of_zeros(wan, converted, format):
    with edit_tensors(wan) as tensors:
        tensors["blocks.3.ffn.net.2.weight"].zero_()
        tensors["blocks.3.attn1.to_k.weight"][5:7] = 0
    out = converted(wan, format=format)
    weights = decoded_weights(out)
    assert check(out).findings == () and not weights["blocks.3.ffn.net.2"].any()
    assert weights["blocks.3.attn1.to_k"].any(1).tolist() == [row not in (5, 6) for row in range(128)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(wan, tmp_path, format, value):
    with edit_tensors(wan) as tensors:
        tensors["blocks.3.attn1.to_v.weight"][9, 4] = value
    assert only(wan, "fault", format=format).tensor == "blocks.3.attn1.to_v.weight"
    with pytest.raises(CheckpointError, match=r"blocks\.3\.attn1\.to_v\.weight.*\[9, 4\]"):
        convert(wan, tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_without_a_format_the_flag_is_named(wan):
    assert "--format" in only(wan, "fault").remedy
    with pytest.raises(CheckpointError, match="format="):
        surgery.load_transformer(wan, device="cpu")


def test_ignore_spares_modules_in_one_expert_or_both(experts, converted):
    out = converted(experts, format="fp8", ignore=["blocks.0", "transformer_2.blocks.1", "*.attn1.to_q"])
    assert (blocks_of(out / "transformer"), blocks_of(out / "transformer_2")) == ({1, 2, 3}, {2, 3})
    linears = quantized_linears(out / "transformer")
    assert "blocks.2.attn1.to_k" in linears and "blocks.2.attn1.to_q" not in linears and check(out).ok
    out = converted(experts, format="fp8", ignore="transformer")
    assert (blocks_of(out / "transformer"), blocks_of(out / "transformer_2")) == (set(), {0, 1, 2, 3})


def test_a_recipe_file_decides_what_is_spared(wan, converted, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('family = "wan"\nignore = ["blocks.3.*"]')
    for format in FORMATS:
        assert blocks_of(converted(wan, format=format, recipe=recipe)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(format="int4"), OptionError, "fp8 or nvfp4, not 'int4'"),
        (dict(ignore="blocks.0"), OptionError, "needs format"),
        (dict(format="fp8", ignore=[3]), OptionError, "not a pattern"),
        (dict(format="fp8", ignore="block.0"), CheckpointError, "'block.0' matches no unquantized"),
        (dict(format="nvfp4", ignore="blocks.3"), CheckpointError, "nothing to quantize"),
    ],
)
def test_bad_requests_are_refused(wan, converted, options, error, message):
    with pytest.raises(error, match=message):
        converted(wan, **options)
    with pytest.raises(error, match=message):
        surgery.load_transformer(wan, device="cpu", **options)


def test_packed_layers_are_never_quantized_again(export, converted):
    source = export("wan_small_nvfp4")
    repacked = converted(source)
    assert snapshot(converted(source, format="nvfp4")) == snapshot(repacked)
    assert ensure_converted(repacked, format="nvfp4") == repacked
    for path in (source, repacked):
        assert "nvfp4 layers already" in only(path, "fault", format="fp8").cause
        with pytest.raises(CheckpointError, match="nvfp4 layers already"):
            ensure_converted(path, format="fp8")
        with pytest.raises(CheckpointError, match="matches no unquantized"):
            ensure_converted(path, format="nvfp4", ignore="blocks.1")


def test_the_cache_keeps_each_request_apart(wan):
    requests = [("fp8", None), ("nvfp4", None), ("fp8", ["blocks.0", "blocks.1"])]
    entries = [ensure_converted(wan, format=format, ignore=ignore) for format, ignore in requests]
    assert [blocks_of(entry) for entry in entries] == [{0, 1, 2, 3}, {3}, {2, 3}]
    assert ensure_converted(wan, format="FP8", ignore=("blocks.1", "blocks.0")) == entries[2]


def test_the_loaders_quantize_both_experts(experts):
    pipe = surgery.load_pipeline(experts, device="cpu", format="nvfp4")
    for model in (pipe.transformer, pipe.transformer_2):
        assert model.blocks[3].attn1.to_qkv.weights.format == "nvfp4"


def test_a_pipelines_controlnet_is_quantized_too(tmp_path, converted):
    flux_controlnet_pipeline().save_pretrained(tmp_path / "pipeline")
    out = converted(tmp_path / "pipeline", format="fp8")
    assert quantized_linears(out / "controlnet") and quantized_linears(out / "transformer") and check(out).ok


@pytest.mark.parametrize(
    ("model_class", "chosen", "spared"),
    [
        ("Flux3Transformer2DModel", "mode_blocks.image.0.", None),
        ("HunyuanVideoTransformer3DModel", "single_transformer_blocks.0.", "context_embedder."),
        ("Kandinsky5Transformer3DModel", "text_transformer_blocks.0.", "text_modulation"),
    ],
)
def test_blocks_in_containers_count_but_not_embedders_or_fp32_parts(model_class, chosen, spared):
    model = describe_class(model_class, {}, "config.json")
    linears = Request("fp8").choose(model, "").linears
    assert any(name.startswith(chosen) for name in linears)
    if spared:
        assert any(spared in name for name in model.linears) and not any(spared in name for name in linears)


@pytest.mark.parametrize("name", generic.GENERIC)
def test_any_class_computes_with_its_decoded_weights(tmp_path, converted, name):
    stock, format = generic_model(name).float(), FORMATS[generic.GENERIC.index(name) % 2]
    stock.save_pretrained(tmp_path / name)
    out = converted(tmp_path / name, format=format)
    assert weight_error(tmp_path / name, out) <= WEIGHT_ERROR[format]
    for linear, weight in decoded_weights(out).items():
        stock.get_submodule(linear).weight.data = weight
    model = surgery.load_transformer(out, device="cpu", dtype=torch.float32, activations="bf16")
    ours, theirs = (generic.outputs(each, generic.inputs(name)) for each in (model, stock))
    assert (ours - theirs).norm() / theirs.norm() < 1e-3
