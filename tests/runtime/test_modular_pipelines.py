"""A modular pipeline in every command. Its processor is a stand-in, since the real one needs torchvision."""

import json
import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
import transformers

import surgery
from surgery.cli import main
from surgery.errors import CheckpointError, OptionError
from surgery.generate import command
from surgery.generate.memory import enable_offload
from surgery.runtime.loaded import is_loaded
from tests.checkpoint.editing import edit_json, findings, only
from tests.hub.conftest import hub  # noqa: F401  every test here sees only a Hub on loopback
from tests.project.test_generate import pixels
from tests.runtime.models import error
from tests.runtime.test_families_pipelines import qwen_parts, twin_and_export
from tests.runtime.test_generic_pipelines import ON_CPU

KIND, INDEX = diffusers.MiniMaxH3ModularPipeline, "modular_model_index.json"
CALL = dict(prompt="a fox", height=8, width=8, num_frames=22, num_inference_steps=2)
FLAGS = ["--height", "8", "--width", "8", "--frames", "22", "--steps", "2", "--device", "cpu"]
EXACT = ON_CPU | dict(activations="bf16")


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(KIND, "min_duration", 0.5)
    monkeypatch.setattr(KIND, "text_encoder_layer", 1)


def other_parts():
    text = qwen_parts(48)
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
    sizes = dict(vocab_size=28, hidden_size=48, intermediate_size=8, num_hidden_layers=2, head_dim=8)
    sizes |= dict(num_attention_heads=1, num_key_value_heads=1, rope_parameters=rope)
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=48)
    config = transformers.Qwen3VLConfig(
        text_config=sizes, vision_config=vision | dict(deepstack_visual_indexes=[])
    )
    video = dict(block_out_channels=(4, 4), layers_per_block=1, norm_num_groups=2, decoder_num_layers=1)
    video |= dict(spatial_downsample_factors=(2, 2), temporal_downsample_factors=(2, 2))
    audio = dict(encoder_dim=2, encoder_rates=(10, 20), latent_dim=32, num_attention_heads=1, decoder_dim=8)
    audio |= dict(decoder_rates=(10, 20), decoder_kernel_sizes=(20, 40), sampling_rate=8000)
    audio |= dict(resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1,),))
    return dict(
        tokenizer=text["tokenizer"],
        processor=transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(), text["tokenizer"]),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(config).eval(),
        vae=diffusers.AutoencoderKLMiniMaxH3(
            **video, decoder_num_attention_heads=1, decoder_attention_head_dim=16
        ),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(
            **audio, latents_mean=[0.0] * 32, latents_std=[1.0] * 32
        ),
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A stock pipeline and two folders of it. The index of `fp8` still points to `plain`."""
    torch.manual_seed(0)
    root, sizes = tmp_path_factory.mktemp("modular"), dict(in_channels=24, audio_in_channels=32, num_layers=1)
    twin, export = twin_and_export("minimax_h3", sizes, root / "export")
    stock = KIND()
    stock.update_components(transformer=twin, transformer_ref=twin, canvas_short_edge=16, **other_parts())
    stock.save_pretrained(str(root / "plain"))
    shutil.copytree(root / "plain", root / "fp8")
    shutil.rmtree(root / "fp8/transformer")
    shutil.copytree(export, root / "fp8/transformer")
    return stock, root / "plain", root / "fp8"


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[2], tmp_path / "copy")


def draw(pipe, output="latents"):
    return pipe(**CALL, generator=torch.Generator().manual_seed(0), output_type="np", output=output)


def generate(folder, out, *flags):
    exact = ["--dtype", "float32", "--activations", "bf16"]
    return main(["generate", str(folder), CALL["prompt"], "--out", str(out), *FLAGS, *exact, *flags])


def test_it_loads_from_its_own_folders_saves_and_offloads(saved, copy, tmp_path):
    shutil.copy(copy / INDEX, copy / "model_index.json")  # as the published one has
    assert findings(copy, "fault") == []
    pipe = surgery.load_pipeline(copy, workflow="t2va", **EXACT)
    assert type(pipe) is KIND and "level: fused" in surgery.explain(pipe)
    assert error(draw(pipe), draw(saved[0])) < 1e-4
    with pytest.raises(OptionError, match="always safetensors"):
        pipe.save_pretrained(tmp_path / "again", safe_serialization=False)
    assert not (tmp_path / "again").exists()
    pipe.save_pretrained(tmp_path / "again")
    moved = (tmp_path / "again").rename(tmp_path / "moved")
    again = surgery.load_pipeline(moved, **EXACT)
    enable_offload(again, "sequential", torch.device("cpu"))
    assert error(draw(again, "audio"), draw(pipe, "audio")) < 1e-5


def test_converting_equals_optimizing_and_names_no_repository(saved, tmp_path):
    out = tmp_path / "out"
    assert main(["convert", str(saved[1]), str(out), "--format", "fp8", "-q"]) == 0
    assert str(saved[1]) not in (out / INDEX).read_text() and findings(out, "fault") == []
    pipe = surgery.load_pipeline(out, **ON_CPU)
    assert is_loaded(pipe.transformer_ref) and pipe.config.canvas_short_edge == 16
    surgery.configure(pipe, activations="bf16")
    stock = diffusers.ModularPipeline.from_pretrained(str(saved[1]))
    stock.load_components()
    surgery.optimize(stock, activations="bf16")
    torch.testing.assert_close(stock.transformer.state_dict(), pipe.transformer.state_dict(), rtol=0, atol=0)
    assert error(draw(stock), draw(pipe)) < 1e-6
    by_diffusers = diffusers.ModularPipeline.from_pretrained(str(out))
    assert by_diffusers.get_component_spec("transformer").pretrained_model_name_or_path == str(out)


def test_a_missing_folder_is_not_taken_from_elsewhere(copy):
    shutil.rmtree(copy / "transformer_ref")
    assert any("never fetched" in finding.cause for finding in findings(copy, "warning"))
    with pytest.raises(CheckpointError, match=r"no folder `transformer_ref`.*workflow="):
        surgery.load_pipeline(copy, **ON_CPU)
    assert surgery.load_pipeline(copy, transformer_ref=None, **ON_CPU).transformer_ref is None
    shutil.rmtree(copy / "transformer")
    assert {finding.cause for finding in findings(copy, "fault")} == {
        f"{INDEX} lists this folder, but it is missing. It is never fetched from the repository named there."
    }


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index["vae"][2].update(subfolder="other"), "has the subfolder"),
        (lambda index: index["vae"][2].update(variant="fp16"), "has the variant"),
        (lambda index: index.update(vae=["mine", "Vae", {}]), "not a stock class"),
        (
            lambda index: index.update(vae=[None, None, {"type_hint": ["mine", "Vae"], "repo": "a/b"}]),
            "not a stock",
        ),
        (lambda index: index.update(_blocks_class_name="MyBlocks"), "MyBlocks"),
        (lambda index: index.update(_class_name="MyModularPipeline"), "MyModularPipeline"),
    ],
)
def test_what_is_not_supported_is_refused(copy, edit, message):
    with edit_json(copy / INDEX) as index:
        edit(index)
    assert message in only(copy, "fault").cause
    with pytest.raises(CheckpointError, match=message):
        surgery.load_pipeline(copy, **ON_CPU)


def test_wrong_requests_and_custom_blocks_are_refused(copy):
    for options, message in (
        (dict(workflow="t2v"), "Available workflows"),
        (dict(audio_va=None), "audio_vae"),
        (dict(base=copy, workflow="ref2va"), "would go unused"),
    ):
        with pytest.raises(OptionError, match=message):
            surgery.load_pipeline(copy / "transformer" if "base" in options else copy, **options, **ON_CPU)
    (copy / "modular_config.json").write_text(
        json.dumps({"auto_map": {"ModularPipelineBlocks": "block.Mine"}})
    )
    with pytest.raises(CheckpointError, match="code of its own"):
        surgery.load_pipeline(copy, **ON_CPU)


def test_a_standard_index_beside_a_modular_one_wins(copy):
    (copy / "model_index.json").write_text(
        json.dumps({"_class_name": "NoSuchPipeline", "vae": ["diffusers", "X"]})
    )
    assert only(copy, "fault").file.endswith("/model_index.json")


def test_generate_fetches_one_transformer_and_draws_what_stock_draws(saved, hub, tmp_path, capsys):  # noqa: F811
    hub.publish("owner/model", saved[2])
    with pytest.raises(OptionError, match="Available workflows"):
        surgery.load_pipeline("owner/model", workflow="t2v", **ON_CPU)
    out = tmp_path / "out.webp"
    assert generate("owner/model", out, "--offload", "group") == 0
    assert "MP4 would hold it" in capsys.readouterr().err
    assert np.abs(pixels(out) - 255 * draw(saved[0], "videos")[0]).max() < 1
    assert is_loaded(surgery.load_transformer("owner/model", **ON_CPU))
    assert not any(name.startswith("transformer_ref") for name in hub.fetched)


def test_an_mp4_has_the_sound(saved, tmp_path):
    av, imageio_ffmpeg = map(pytest.importorskip, ("av", "imageio_ffmpeg"))
    out = tmp_path / "out.mp4"
    assert generate(saved[2], out, "--fps", "8") == 2
    assert generate(saved[2], out) == 0
    assert imageio_ffmpeg.count_frames_and_secs(out)[0] == 22
    with av.open(out) as file:
        assert file.streams.video[0].average_rate == 24 and file.streams.audio[0].rate == 8000
        heard = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)
    made = draw(saved[0], "audio")[0].numpy()
    assert np.corrcoef(heard[:, : made.shape[1]].ravel(), made.ravel())[0, 1] > 0.9


def test_flags_are_checked_before_loading(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "load_pipeline", lambda *_, **__: pytest.fail("It loaded."))
    monkeypatch.setitem(sys.modules, "av", None)
    for out, flags, message in (
        ("a.mp4", [], "pip install av"),
        ("a.gif", ["--guidance", "3"], "does not take --guidance"),
        ("a.gif", ["--arg", "references=a.png"], "from Python"),
    ):
        assert generate(saved[2], tmp_path / out, *flags) == 2 and message in capsys.readouterr().err


def test_warm_runs_a_single_transformer_on_a_base(saved):
    source = [str(saved[2] / "transformer"), "--base", str(saved[1])]
    assert main(["warm", *source, "--size", "8x8x22", "--device", "cpu", "--dtype", "float32"]) == 0


def test_quantize_calibrates_the_transformer_that_the_calls_reach(saved, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text(CALL["prompt"])
    flags = ["--prompts", str(prompts), "--format", "fp8", *FLAGS]
    assert main(["quantize", str(saved[1]), str(tmp_path / "out"), *flags]) == 0
    assert "left out" in capsys.readouterr().out
    pipe = surgery.load_pipeline(tmp_path / "out", **EXACT)
    assert pipe.transformer_ref is None and is_loaded(pipe.transformer)
    assert error(draw(pipe), draw(saved[0])) < 0.05
