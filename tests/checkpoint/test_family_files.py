"""Single files of the newer families, without a config.

A file is made under the names that the recipe gives as its authors'. diffusers' own converter must make
the stock class's state dict of it, and conversion must find the same tensors.
"""

import json

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import save_file

from surgery.checkpoint.check import check
from surgery.checkpoint.files.tensors import read_files
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.source import inferring, naming
from tests.checkpoint.editing import (
    INDEX,
    assert_close_weights,
    assert_same_tensors,
    decoded_weights,
    load_config,
    load_tensors,
    only,
)
from tests.checkpoint.test_single_files import mark, quantized, save
from tests.support import generic
from tests.support.families import MODELS

# What diffusers' converters expect, and what shows the parts that a config may switch on.
CHANGES = {
    "wan_animate": dict(
        motion_encoder_size=512, motion_encoder_channel_sizes={str(2**n): 4 for n in range(2, 10)}
    ),
    "wan_vace": dict(num_layers=4, vace_layers=[0, 2]),
    "qwen_image": dict(use_additional_t_cond=True, use_layer3d_rope=True),
    "skyreels_v2": dict(inject_sample_info=True, num_frame_per_block=1),
}
# Names from the authors' code. A converter would pass a name of diffusers' through, unnoticed.
SAMPLES = {
    "flux2_dev": (
        "double_blocks.0.txt_mlp.0.weight",
        "single_blocks.0.linear1.weight",
        "guidance_in.in_layer.weight",
    ),
    "z_image_omni": (
        "layers.0.attention.qkv.weight",
        "siglip_refiner.0.attention.q_norm.weight",
        "x_embedder.bias",
    ),
    "qwen_image": ("transformer_blocks.1.img_mod.1.weight",),
    "qwen_image21": ("transformer_blocks.1.img_mlp.gate_up.weight",),
    "krea2": ("blocks.1.mod.lin", "txtfusion.refiner_blocks.0.attn.wk.weight", "last.modulation.lin"),
    "minimax_h3": ("blocks.1.mlp.fc1.weight", "token_refiner.blocks.0.attn.qkv_proj.weight"),
    "wan_vace": ("vace_blocks.0.before_proj.weight", "vace_blocks.1.self_attn.q.weight"),
    "wan_animate": (
        "face_adapter.fuser_blocks.0.linear1_kv.bias",
        "motion_encoder.enc.net_app.convs.7.skip.1.weight",
    ),
    "skyreels_v2": ("fps_projection.2.weight", "blocks.0.cross_attn.o.weight"),
    "chronoedit": ("blocks.0.cross_attn.k_img.weight",),
}
NEED_A_CONFIG = ("wan_animate", "chronoedit")  # for its toy motion encoder; it has Wan's tensors


def stock_of(name, **changes):
    with torch.device("meta"):
        return MODELS[name].model_class(**MODELS[name].config | CHANGES.get(name, {}) | changes)


def described(stock):
    return describe_model(type(stock).__name__, dict(stock.config), "config.json")


def original_file(stock):
    model, rng = described(stock), torch.Generator().manual_seed(0)
    shapes = {model.original_tensors[n]: model.original_shapes.get(n, s) for n, s in model.tensors.items()}
    for name, home in model.original_linears.items():
        shapes[f"{home.name}.weight"] = (home.total, model.linears[name][1])
        if name not in model.without_bias:
            shapes[f"{home.name}.bias"] = (home.total,)
    return {name: (0.1 * torch.randn(shape, generator=rng)).bfloat16() for name, shape in shapes.items()}


def by_diffusers(stock, tensors):
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(stock).__name__]["checkpoint_mapping_fn"]
    state = convert(checkpoint=dict(tensors), config=stock.config)
    # Only diffusers' conversion script for SkyReels-V2 knows these two.
    state = {
        key.replace("fps_projection.0", "fps_projection.net.0.proj").replace(
            "fps_projection.2", "fps_projection.net.2"
        ): x
        for key, x in state.items()
    }
    assert {key: x.shape for key, x in state.items()} == {
        key: x.shape for key, x in stock.state_dict().items()
    }
    return state


@pytest.mark.parametrize("name", SAMPLES)
def test_a_bf16_file_gives_what_its_diffusers_folder_gives(name, tmp_path, converted):
    stock = stock_of(name)
    tensors, folder = original_file(stock), tmp_path / "folder"
    assert set(SAMPLES[name]) <= tensors.keys()
    stock.save_config(folder)
    state = {key: x.contiguous().clone() for key, x in by_diffusers(stock, tensors).items()}
    save_file(state, folder / "diffusion_pytorch_model.safetensors")

    file = save(tmp_path, tensors, prefix="model.diffusion_model.")
    out = converted(file, format="fp8", config=folder if name in NEED_A_CONFIG else None)
    assert_same_tensors(load_tensors(out), load_tensors(converted(folder, format="fp8")))
    found = load_config(out)["quantization_config"]
    differing = {
        key for key, value in described(stock).settings.items() if found["architecture"][key] != value
    }
    assert found["model_class"] == type(stock).__name__
    assert differing <= {"axes_lens", "n_kv_heads", "out_channels"}  # they change no result


@pytest.mark.parametrize("name", ["flux2_dev", "minimax_h3"])
def test_comfyuis_nvfp4_rows_are_split_and_swapped_as_diffusers_does(name, tmp_path, converted):
    stock = stock_of(name)
    model, tensors = described(stock), original_file(stock)
    linears = {home.name for linear, home in model.original_linears.items() if "blocks." in linear}
    stored, meant = quantized(tensors, linears)
    stored |= {f"{linear}.comfy_quant": mark(format="nvfp4") for linear in linears}
    expected = {key.removesuffix(".weight"): x for key, x in by_diffusers(stock, meant).items()}
    assert_close_weights(decoded_weights(converted(save(tmp_path, stored))), expected)


def test_the_published_wan_animate_is_recognized_and_inferred(tmp_path):
    changes = dict(motion_encoder_channel_sizes=None, num_layers=10, inject_face_latents_blocks=5)
    stock = stock_of("wan_animate", **changes)
    toy = original_file(stock_of("wan_animate", num_layers=10, inject_face_latents_blocks=5))
    tensors = read_files([file := save(tmp_path, toy)]).tensors
    recipe, names = naming.recognize(tensors, None, file)
    config = inferring.infer_config(recipe, names, tensors, file)
    assert describe_model(config["_class_name"], config, file).settings == described(stock).settings


def test_what_the_tensors_cannot_show_is_said(tmp_path, converted):
    report = check(save(tmp_path, original_file(stock_of("chronoedit"))), format="fp8")
    assert report.transformers[0].model_class == "WanTransformer3DModel"
    assert any("ChronoEdit" in finding.remedy for finding in report.findings)

    tensors = original_file(stock_of("qwen_image_edit"))
    assert "zero_cond_t" in only(save(tmp_path, tensors), "note", format="fp8").remedy
    assert not load_config(converted(save(tmp_path, tensors), format="fp8"))["zero_cond_t"]
    file = save(tmp_path, tensors | {"__index_timestep_zero__": torch.empty(0)})
    assert load_config(converted(file, format="fp8"))["zero_cond_t"] is True


@pytest.mark.parametrize(
    ("name", "base", "expected"),
    [
        ("flux2_dev", dict(mlp_ratio=1.0), [("mlp_ratio", 0.75, 1.0)]),
        ("wan_vace", dict(vace_layers=[0, 1, 2, 3]), [("vace_layers", [0, 2], [0, 1, 2, 3])]),
        ("krea2", dict(num_key_value_heads=2), [("num_key_value_heads", 1, 2)]),
        ("qwen_image_edit", {}, []),
    ],
)
def test_a_file_is_compared_with_its_base_in_config_values(name, base, expected, tmp_path):
    tensors = read_files([file := save(tmp_path, original_file(stock_of(name)))]).tensors
    wanted = described(stock_of(name, **base))
    assert inferring.differences(wanted, naming.find_naming(tensors, wanted, file), tensors) == expected


def test_minimaxs_own_shards_are_refused(tmp_path):
    stock = stock_of("minimax_h3")
    tensors = original_file(stock)
    homes = {name: f"{name.startswith('blocks.'):d}.safetensors" for name in tensors}
    for shard in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}))
    stock.save_config(tmp_path)
    assert "head by head" in only(tmp_path, "fault", format="fp8").cause


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *(
            (model.class_name, model.config)
            for name, model in generic.MODELS.items()
            if not name.endswith("_generic")
        ),
        ("ChromaTransformer2DModel", dict(num_layers=1, num_single_layers=1)),
        ("Lumina2Transformer2DModel", dict(num_layers=1)),
        ("MiniMaxH3ImageTransformer2DModel", dict(num_layers=1)),
        ("QwenImageControlNetModel", dict(num_layers=1)),
        ("WanAnimate2Transformer3DModel", dict(num_layers=1)),
    ],
)
def test_another_class_is_not_taken_for_a_family(name, config, tmp_path):
    with torch.device("meta"):
        state = getattr(diffusers, name)(**config).state_dict()
    file = save(tmp_path, {key: torch.ones([min(size, 2) for size in x.shape]) for key, x in state.items()})
    assert "--config" in only(file, "fault", format="fp8").remedy
