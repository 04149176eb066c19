"""Single files that take the rest of their pipeline from a base, on disk or on the Hub."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import surgery
from surgery import resources
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.errors import CheckpointError, OptionError, SurgeryError
from tests.checkpoint.editing import (
    assert_same_tensors,
    copy_of,
    edit_json,
    findings,
    load_config,
    load_tensors,
    only,
    snapshot,
)
from tests.checkpoint.test_single_files import original_flux
from tests.support import tiny
from tests.support.pipelines import chroma_pipeline, wan_pipeline

EXACT = dict(device="cpu", dtype=torch.float32, activations="bf16")
EXPERTS = ("transformer", "transformer_2")


def cast(tensors, path):
    save_file({name: tensor.to(torch.float8_e4m3fn).contiguous() for name, tensor in tensors.items()}, path)
    return path


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """A BF16 Wan 2.2 pipeline, and FP8 casts of two experts that are not its own."""
    folder = tmp_path_factory.mktemp("wan")
    wan_pipeline(blocks=1).save_pretrained(folder / "base")
    (folder / "base/LICENSE").write_text("the base's terms")
    for seed, name in ((7, "high_noise"), (8, "low_noise")):
        cast(tiny.build_model(tiny.wan(0, 2, 1, 128), seed).state_dict(), folder / f"{name}.safetensors")
    return folder / "base", folder / "high_noise.safetensors", folder / "low_noise.safetensors"


def latents(pipe):
    pipe.set_progress_bar_config(disable=True)
    size = dict(height=16, width=16, num_frames=1, max_sequence_length=8, num_inference_steps=3)
    return pipe("a cat", generator=torch.Generator().manual_seed(0), output_type="latent", **size).frames


@pytest.fixture(scope="module")
def expected(wan):
    base, *files = wan
    stock = diffusers.WanPipeline.from_pretrained(base, dtype=torch.float32)
    stock.transformer.load_state_dict(load_file(files[0]))
    with_the_bases_second_expert = latents(stock)
    stock.transformer_2.load_state_dict(load_file(files[1]))
    found = latents(stock)
    assert not torch.allclose(found, with_the_bases_second_expert, atol=1e-2)
    return found


def assert_generates(pipe, expected):
    torch.testing.assert_close(latents(pipe), expected, rtol=1e-3, atol=1e-3)


def test_two_files_and_a_base_from_the_hub(hub, wan, expected, tmp_path):
    base, high, low = wan
    hub.publish("lab/base", base)
    files = {"fp8/high.safetensors": high.read_bytes(), "fp8/low.safetensors": low.read_bytes()}
    commit = hub.publish("fan/files", files | {"LICENSE": b"the files' terms"}, branch="v2")
    source = "fan/files/fp8/high.safetensors"
    given = dict(base="lab/base", transformer_2="fan/files/fp8/low.safetensors", revision="v2")
    report = check(source, **given)
    assert report.ok and [summary.name for summary in report.transformers] == list(EXPERTS)
    assert not any(name.startswith(("vae", "text_encoder")) for name in hub.fetched)

    assert_generates(surgery.load_pipeline(source, **given, **EXACT), expected)
    assert not any(name.startswith(EXPERTS) and not name.endswith("/config.json") for name in hub.fetched)

    hub.requests.clear()
    convert(source, out := tmp_path / "out", local_files_only=True, **given)
    assert not hub.requests and check(out).findings == ()
    assert (out / "LICENSE").read_text() == "the files' terms"
    assert (out / "BASE_LICENSE").read_text() == "the base's terms"
    origin = load_config(out / "transformer_2")["quantization_config"]["source"]
    assert (origin["repo_id"], origin["revision"]) == ("fan/files", commit)
    assert_generates(surgery.load_pipeline(out, **EXACT), expected)


def test_a_base_is_refused_before_the_large_downloads(hub, wan, tmp_path):
    base, high, low = wan
    hub.publish("lab/base", base)
    hub.publish("fan/high", {"high.safetensors": high.read_bytes()})
    with pytest.raises(CheckpointError, match=r"two experts.*--transformer-2"):
        convert("fan/high", tmp_path / "out", base="lab/base")
    flux = cast(original_flux()[0], tmp_path / "flux.safetensors")
    with pytest.raises(CheckpointError, match="not those of WanTransformer3DModel, which the base has"):
        surgery.load_pipeline(flux, base="lab/base", transformer_2=low, **EXACT)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"in_channels": 36}, "`in_channels` is 16 here and 36 there"),
        ({"num_layers": 40}, "`num_layers` is 1 here and 40 there"),
        ({"num_attention_heads": 12}, "`num_attention_heads` is 2 here and 12 there"),
        ({"image_dim": 32}, "`image_dim` is None here and 32 there"),
        ({"cross_attn_norm": False}, "`cross_attn_norm` is True here and False there"),
    ],
)
@pytest.mark.parametrize("own_config", [False, True])
def test_a_base_that_does_not_fit_is_refused_with_the_difference(wan, tmp_path, change, words, own_config):
    base, high, low = wan
    with edit_json((other := copy_of(base, tmp_path / "other")) / "transformer_2/config.json") as config:
        config |= change
    given = dict(base=other, transformer_2=low, config=base / "transformer" if own_config else None)
    finding = only(high, "fault", **given)
    assert finding.file == str(low) and finding.cause.endswith(f": {words}.")
    with pytest.raises(CheckpointError, match=words):
        convert(high, tmp_path / "out", **given)


def test_requests_that_make_no_pipeline(wan, export, tmp_path):
    base, high, low = wan
    flux = export("flux_nvfp4")
    for words, source, given in (
        ("not a pipeline", high, dict(base=base / "transformer")),
        ("has no `transformer_2`", high, dict(base=flux, transformer_2=low)),
        ("a whole pipeline", base, dict(base=base, transformer_2=low)),
        ("`_class_name` is 'WanTransformer3DModel' here", base / "transformer", dict(base=flux)),
    ):
        assert words in only(source, "fault", **given).cause
    with pytest.raises(OptionError, match="needs --base"):
        surgery.load_pipeline(base, transformer_2=low, **EXACT)
    with pytest.raises(CheckpointError, match="two experts"):
        surgery.load_pipeline(high, base=base, transformer_2=None, **EXACT)
    with pytest.raises(OptionError, match="neither a path nor a Hub id"):
        convert(high, tmp_path / "out", base=3)
    with pytest.raises(CheckpointError, match="base="):
        surgery.load_pipeline(high, **EXACT)
    with pytest.raises(SurgeryError, match="overlaps the source"):
        convert(high, base / "out", base=base, transformer_2=low)


def test_the_base_is_checked_as_any_pipeline_is(wan, tmp_path):
    base, high, low = wan
    other = copy_of(base, tmp_path / "other")
    (other / "vae/diffusers.py").touch()
    with pytest.raises(CheckpointError, match="never run"):
        surgery.load_pipeline(high, base=other, transformer_2=low, **EXACT)


def test_a_base_whose_transformer_was_deleted_shows_only_its_class(wan, expected, tmp_path):
    base, high, low = wan
    shutil.rmtree((other := copy_of(base, tmp_path / "other")) / "transformer")
    with pytest.warns(UserWarning, match="only its class is compared"):
        assert_generates(surgery.load_pipeline(high, base=other, transformer_2=low, **EXACT), expected)
    flux = cast(original_flux()[0], tmp_path / "flux.safetensors")
    assert "'FluxTransformer2DModel' here" in only(flux, "fault", base=other, transformer_2=low).cause


def test_experts_in_the_wrong_place(wan):
    base, high, low = wan
    assert not findings(high, "warning", base=base, transformer_2=low)
    assert "wrong way round" in only(low, "warning", base=base, transformer_2=high).cause
    assert "a copy of `transformer`" in only(high, "warning", base=base, transformer_2=high).cause


def test_a_quantized_base_lends_its_config_but_not_its_quantization(wan, tmp_path):
    base, high, low = wan
    other = copy_of(base, tmp_path / "other")
    entries = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["blocks.0*"]}
    with edit_json(other / "transformer/config.json") as config:
        config |= {"eps": 1e-5, "quantization_config": entries}
    (other / "transformer/hf_quant_config.json").write_text(json.dumps(entries))
    report = convert(high, tmp_path / "out", base=other, transformer_2=low)
    assert {finding.severity for finding in report.findings} == {"note"}
    assert [load_config(tmp_path / "out" / expert)["eps"] for expert in EXPERTS] == [1e-5, 1e-6]


def test_experts_that_are_repacked_or_loaded_already(wan, expected, tmp_path):
    base, high, low = wan
    convert(high, packed := tmp_path / "packed", shard_bytes=300_000)
    pipe = surgery.load_pipeline(packed, base=base, transformer_2=low, **EXACT)
    assert_generates(pipe, expected)
    again = surgery.load_pipeline(high, base=base, transformer_2=pipe.transformer_2, **EXACT)
    assert again.transformer_2 is pipe.transformer_2
    assert_generates(again, expected)
    alone = surgery.load_pipeline(packed, base=base, transformer_2=None, boundary_ratio=None, **EXACT)
    assert alone.transformer_2 is None and latents(alone).isfinite().all()
    convert(packed, out := tmp_path / "out", base=base, transformer_2=low)
    assert check(out).findings == ()
    assert_same_tensors(load_tensors(out / "transformer"), load_tensors(packed))


def test_the_cache_tells_second_experts_apart_and_converts_each_pair_once(
    wan, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    base, high, low = wan
    second = shutil.copyfile(low, tmp_path / "second.safetensors")

    def load():
        return surgery.load_pipeline(high, base=base, transformer_2=second, **EXACT)

    assert_generates(load(), expected)
    before = snapshot(resources.cache_folder("converted")).keys()
    load()
    assert snapshot(resources.cache_folder("converted")).keys() == before
    cast(tiny.build_model(tiny.wan(0, 2, 1, 128), 9).state_dict(), second)
    assert not torch.allclose(latents(load()), expected, atol=1e-2)


def test_an_unquantized_file_of_a_class_without_a_recipe(tmp_path):
    stock = chroma_pipeline()
    stock.save_pretrained(base := tmp_path / "base")
    save_file(stock.transformer.state_dict(), file := tmp_path / "chroma.safetensors")
    convert(file, tmp_path / "joined", base=base, format="fp8")
    convert(base, tmp_path / "whole", format="fp8")
    assert_same_tensors(*(load_tensors(tmp_path / name / "transformer") for name in ("joined", "whole")))
    assert snapshot(tmp_path / "joined/vae") == snapshot(base / "vae")
    with edit_json(base / "transformer/config.json") as config:
        config["joint_attention_dim"] = 32
    assert only(file, "fault", base=base, format="fp8").tensor == "context_embedder.weight"
