"""Pipelines of classes without a recipe, and exports that ModelOpt's default preset has spared nothing in."""

import json
from types import SimpleNamespace

import diffusers
import pytest
import torch

import surgery
from surgery.checkpoint.check import check
from tests.checkpoint.editing import copy_of
from tests.runtime.models import assert_same, error, load
from tests.support import tiny
from tests.support.generic import Noise, export_as_fp8, heads, inputs, outputs, stock_twin

ON_CPU = dict(device="cpu", dtype=torch.float32)


def pipeline_folder(folder, kind, absent=(), **models):
    """A pipeline with a scheduler and these exports, which are moved or copied into it."""
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    index = {"_class_name": kind, "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]}
    for name, source in models.items():
        config = copy_of(source, folder / name) / "config.json"
        index[name] = ["diffusers", json.loads(config.read_text())["_class_name"]]
    index |= {name: [None, None] for name in absent}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def tiny_model(kind, **config):
    spec = SimpleNamespace(model_class=kind, config=config, dtype="float32")
    return tiny.build_model(spec, 0).requires_grad_(False)


@pytest.mark.filterwarnings("ignore:(?s).*runs, but")
@pytest.mark.parametrize("name", ["z_image_generic", "z_image"])
def test_a_controlnet_that_borrows_from_the_transformer(export, tmp_path, name):
    """It has to be calibrated with the borrowed modules in place, so its export holds them too."""
    stock = dict(transformer=stock_twin(export(name)))
    config = dict(dim=128, n_heads=1, n_kv_heads=1, n_refiner_layers=1, control_in_dim=16)
    config |= dict(control_layers_places=[0], control_refiner_layers_places=[0])
    controlnet = tiny_model(diffusers.ZImageControlNetModel, **config)
    layers = [path for path, module in controlnet.named_modules() if type(module) is torch.nn.Linear]
    stock["controlnet"] = controlnet.from_transformer(controlnet, stock["transformer"])
    exports = dict(transformer=export(name), controlnet=export_as_fp8(controlnet, tmp_path / "c", layers))
    absent = ("vae", "text_encoder", "tokenizer")
    folder = pipeline_folder(tmp_path / "source", "ZImageControlNetPipeline", absent, **exports)

    def draw(pipe):
        pipe.set_progress_bar_config(disable=True)
        call = inputs("z_image_generic")
        with torch.no_grad():
            residuals = pipe.controlnet(call["x"], call["t"], call["cap_feats"], control_context=call["x"])
        return outputs(pipe.transformer, call | dict(controlnet_block_samples=residuals))

    pipe = surgery.load_pipeline(folder, **ON_CPU)
    expected = draw(type(pipe)(**pipe.components | stock))
    assert pipe.controlnet.noise_refiner is pipe.transformer.noise_refiner
    assert_same(draw(pipe), expected)
    assert error(outputs(pipe.transformer, inputs("z_image_generic")), expected) > 0.01
    report = surgery.explain(pipe)
    assert "transformer: ZImageTransformer2DModel" in report and "controlnet: ZImageControlNetModel" in report
    pipe.save_pretrained(tmp_path / "saved")
    assert check(tmp_path / "saved").ok
    assert_same(draw(surgery.load_pipeline(tmp_path / "saved", **ON_CPU)), expected)


def test_a_pipeline_without_a_recipe_equals_the_stock_one(export, tmp_path):
    absent = ("vae", "text_encoder", "tokenizer")
    folder = pipeline_folder(tmp_path, "ZImagePipeline", absent, transformer=export("z_image_generic"))
    ours = surgery.load_pipeline(folder, **ON_CPU)
    stock = diffusers.ZImagePipeline(
        **ours.components | dict(transformer=stock_twin(export("z_image_generic")))
    )
    call = dict(prompt_embeds=inputs("z_image_generic")["cap_feats"], height=64, width=96, guidance_scale=0)
    call |= dict(num_inference_steps=2, output_type="latent")
    found, expected = (pipe(**call, generator=torch.Generator().manual_seed(0))[0] for pipe in (ours, stock))
    assert_same(found, expected)
    assert "level: generic" in surgery.explain(ours)


def test_a_model_is_found_in_its_pipeline(export, tmp_path):
    both = dict(prior=export("sd3"), controlnet=export("flux_controlnet"))
    folder = pipeline_folder(tmp_path / "both", "AnyPipeline", **both)
    name = "flux_controlnet"
    expected = outputs(stock_twin(export(name)), inputs(name))
    assert_same(outputs(load(folder, "controlnet"), inputs(name)), expected)
    with pytest.raises(surgery.CheckpointError, match=r"one of \['prior', 'controlnet'\] as subfolder="):
        load(folder)
    alone = pipeline_folder(tmp_path / "alone", "AnyPipeline", prior=export("sd3"))
    assert type(load(alone)) is diffusers.SD3Transformer2DModel
    with pytest.raises(surgery.CheckpointError, match="has no transformer"):
        load(pipeline_folder(tmp_path / "none", "AnyPipeline"))


def test_an_export_with_quantized_embeddings(tmp_path):
    from tests.support import exports  # imports ModelOpt

    config = heads(2, 16) | dict(num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    model, noise = tiny_model(diffusers.DiTTransformer2DModel, **config), Noise(0, torch.float32)
    call = dict(
        hidden_states=noise(4, 8, 8), timestep=torch.tensor([9, 500]), class_labels=torch.tensor([1, 7])
    )
    unquantized = outputs(model, call)
    exports.calibrate(model, tiny.Spec("", 0, {}, {}, keep=[]), lambda each: each(**call))
    exports.export_hf_checkpoint(model, export_dir=tmp_path)

    tables = [f"transformer_blocks.{i}.norm1.emb.class_embedder.embedding_table.weight" for i in range(2)]
    assert [(finding.severity, finding.tensor) for finding in check(tmp_path).findings] == [
        ("note", table) for table in tables
    ]
    found = outputs(load(tmp_path), call)
    assert_same(found, outputs(stock_twin(tmp_path), call))
    assert 0.01 < error(found, unquantized) < 0.3
