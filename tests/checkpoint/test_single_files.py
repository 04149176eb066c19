"""Black Forest Labs', ComfyUI's and LightX2V's files.

Models are built under the original names here. diffusers' own single-file converters say which
diffusers tensor each one is, and comfy-kitchen's quantizer makes ComfyUI's bytes.
"""

import json

import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

import surgery
from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from tests.checkpoint.editing import (
    WEIGHTS,
    assert_same_tensors,
    decoded_weights,
    edit_tensors,
    findings,
    load_config,
    load_plan,
    load_tensors,
    only,
)
from tests.support.tiny import Spec, make_inputs

D, FFN = 128, 336
INPUT_SCALE = 2.0**-9


def random_model(linears, others):
    rng = torch.Generator().manual_seed(0)
    shapes = (
        others
        | {f"{n}.weight": s for n, s in linears.items()}
        | {f"{n}.bias": s[:1] for n, s in linears.items()}
    )
    return {name: (0.1 * torch.randn(shape, generator=rng)).bfloat16() for name, shape in shapes.items()}


def original_wan():
    """Two blocks with an image branch; the second is to be quantized."""
    linears = {"time_embedding.0": (D, 32), "time_embedding.2": (D, D), "time_projection.1": (6 * D, D)}
    linears |= {"text_embedding.0": (D, 48), "text_embedding.2": (D, D), "head.head": (64, D)}
    linears |= {"img_emb.proj.1": (32, 32), "img_emb.proj.3": (D, 32)}
    others = {
        "patch_embedding.weight": (D, 36, 1, 2, 2),
        "patch_embedding.bias": (D,),
        "head.modulation": (1, 2, D),
    }
    others |= {f"img_emb.proj.{i}.{leaf}": (n,) for i, n in ((0, 32), (4, D)) for leaf in ("weight", "bias")}
    for block in ("blocks.0", "blocks.1"):
        linears |= {f"{block}.{kind}_attn.{part}": (D, D) for kind in ("self", "cross") for part in "qkvo"}
        linears |= {f"{block}.cross_attn.{part}_img": (D, D) for part in "kv"}
        linears |= {f"{block}.ffn.0": (FFN, D), f"{block}.ffn.2": (D, FFN)}
        others |= {
            f"{block}.{kind}_attn.norm_{part}.weight": (D,) for kind in ("self", "cross") for part in "qk"
        }
        others |= {
            f"{block}.{name}": (D,) for name in ("cross_attn.norm_k_img.weight", "norm3.weight", "norm3.bias")
        }
        others[f"{block}.modulation"] = (1, 6, D)
    return random_model(linears, others), [name for name in linears if name.startswith("blocks.1")]


def original_flux():
    linears = {"img_in": (D, 64), "txt_in": (D, 48), "final_layer.linear": (64, D)}
    for name, width in (("time_in", 256), ("guidance_in", 256), ("vector_in", 32)):
        linears |= {f"{name}.in_layer": (D, width), f"{name}.out_layer": (D, D)}
    inner = {
        "_mod.lin": (6 * D, D),
        "_attn.qkv": (3 * D, D),
        "_attn.proj": (D, D),
        "_mlp.0": (4 * D, D),
        "_mlp.2": (D, 4 * D),
    }
    blocks = {
        f"double_blocks.0.{stream}{name}": shape for stream in ("img", "txt") for name, shape in inner.items()
    }
    single = {"modulation.lin": (3 * D, D), "linear1": (7 * D, D), "linear2": (D, 5 * D)}
    blocks |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    blocks["final_layer.adaLN_modulation.1"] = (2 * D, D)
    owners = ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0")
    others = {f"{owner}.norm.{part}_norm.scale": (D,) for owner in owners for part in ("query", "key")}
    return random_model(linears | blocks, others), [name for name in blocks if "txt_mlp" not in name]


def flux_to_diffusers(model):
    """diffusers splits `linear1` at the real model's width, so that one is widened for it and cut back."""
    widened = dict(model)
    for leaf in ("weight", "bias"):
        name = f"single_blocks.0.linear1.{leaf}"
        widened[name] = model[name].repeat_interleave(3072 // D, 0)
    found = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(widened)
    split = tuple(
        f"single_transformer_blocks.0.{name}." for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    )
    return {
        name: tensor[:: 3072 // D] if name.startswith(split) else tensor for name, tensor in found.items()
    }


def high_first(weight, scale):
    codes, scales = formats.quantize_nvfp4(weight, scale)
    return codes << 4 | codes >> 4, formats.swizzle(scales).view(torch.float8_e4m3fn), decode(weight, scale)


def decode(weight, scale):
    codes, scales = formats.quantize_nvfp4(weight, scale)
    return formats.decode_nvfp4(codes, formats.swizzle(scales)) * scale


def quantized(model, names, quantize=high_first):
    """A file's tensors, and the values that they stand for."""
    stored, meant = dict(model), dict(model)
    for name in names:
        weight = model[f"{name}.weight"]
        scale = weight.abs().max().float() / 2688
        stored[f"{name}.weight"], stored[f"{name}.weight_scale"], meant[f"{name}.weight"] = quantize(
            weight, scale
        )
        stored |= {f"{name}.weight_scale_2": scale, f"{name}.input_scale": torch.tensor(INPUT_SCALE)}
    return stored, meant


def mark(**entries):
    return torch.tensor(list(json.dumps(entries).encode()), dtype=torch.uint8)


def save(tmp_path, tensors, metadata=None, prefix=""):
    path = tmp_path / "model.safetensors"
    save_file({prefix + name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path


def assert_means(out, expected):
    """The re-packed model holds exactly the diffusers state dict `expected`."""
    found, plan = load_tensors(out), load_plan(out)
    found |= {f"{name}.weight": weight for name, weight in decoded_weights(out).items()}
    for layer in plan.layers:
        if layer.bias:
            parts = found[f"{layer.name}.bias"].chunk(len(layer.segments))
            found |= {
                f"{segment.name}.bias": part for segment, part in zip(layer.segments, parts, strict=True)
            }
    for name, tensor in expected.items():
        if name not in found:
            table = name.removesuffix("scale_shift_table").removesuffix("linear.bias") + "modulation_bits"
            found[name] = formats.from_bits(found[table]).clone()
            found[name][1::3] -= 1
        torch.testing.assert_close(
            found[name].float().flatten(), tensor.float().flatten(), rtol=1e-6, atol=2e-7, msg=name
        )
    assert check(out).findings == ()


def wan_to_diffusers(model):
    return single_file_utils.convert_wan_transformer_to_diffusers(dict(model))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("marks", ["tensors", "header"])
def test_comfyui_wan_from_comfy_kitchens_quantizer(tmp_path, converted, prefix, marks):
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")

    def quantize(weight, scale):
        codes, scales = kitchen.quantize_nvfp4(weight, scale, pad_16x=True)
        return codes, scales, kitchen.dequantize_nvfp4(codes, scale, scales, torch.float32)

    model, names = original_wan()
    stored, meant = quantized(model, names, quantize)
    header = {"_quantization_metadata": json.dumps({"layers": {name: {"format": "nvfp4"} for name in names}})}
    if marks == "tensors":
        stored |= {f"{name}.comfy_quant": mark(format="nvfp4") for name in names}
    path = save(tmp_path, stored, header if marks == "header" else None, prefix)
    assert str(check(path).transformers[0].layout) == "ComfyUI, high nibble first, swizzled block scales"
    assert not findings(path, "warning")
    out = converted(path)
    assert_means(out, wan_to_diffusers(meant))
    sizes = dict(num_layers=2, num_attention_heads=1, ffn_dim=FFN, in_channels=36, image_dim=32, text_dim=48)
    assert load_config(out).items() >= sizes.items()
    assert all(site.fused for site in load_plan(out).sites if site.block == "blocks.1")


def test_comfyui_files_mix_formats(tmp_path, converted):
    model, _ = original_wan()
    up, down = "blocks.1.ffn.0", "blocks.1.ffn.2"
    stored, meant = quantized(model, [up])
    stored[f"{up}.comfy_quant"] = mark(format="nvfp4", full_precision_matrix_mult=True)
    stored[f"{down}.weight"] = codes = (model[f"{down}.weight"] * 512).to(torch.float8_e4m3fn)
    stored |= {
        f"{down}.weight_scale": torch.tensor([1 / 512]),
        f"{down}.comfy_quant": mark(format="float8_e4m3fn"),
    }
    meant[f"{down}.weight"] = codes.float() / 512
    out = converted(save(tmp_path, stored))
    assert_means(out, wan_to_diffusers(meant))
    assert [layer.quantize_input for layer in load_plan(out).layers] == [False, True]
    stored[f"{down}.comfy_quant"] = mark(format="mxfp8")
    assert "mxfp8" in only(save(tmp_path, stored), "fault").cause


def test_black_forest_labs_flux(tmp_path, converted):
    stored, meant = quantized(*original_flux())
    path = save(tmp_path, stored)
    assert (
        str(check(path).transformers[0].layout)
        == "Black Forest Labs, high nibble first, swizzled block scales"
    )
    out = converted(path)
    assert_means(out, flux_to_diffusers(meant))
    assert load_config(out)["guidance_embeds"] is True
    shared = next(
        s for s in load_plan(out).sites if (s.block, s.role) == ("single_transformer_blocks.0", "attn_in")
    )
    assert len(shared.fused) == 2
    renamed = {name.replace("_norm.scale", "_norm.weight"): tensor for name, tensor in stored.items()}
    assert_same_tensors(load_tensors(converted(save(tmp_path, renamed))), load_tensors(out))


@pytest.mark.parametrize("spelling", ["absmax", "alpha"])
def test_lightx2v_reciprocal_scales(tmp_path, converted, spelling):
    model, names = original_wan()
    stored, meant = quantized(model, names)
    for name in names:
        codes, scale = stored[f"{name}.weight"], stored.pop(f"{name}.weight_scale_2")
        stored[f"{name}.weight"], input_scale = codes << 4 | codes >> 4, stored.pop(f"{name}.input_scale")
        if spelling == "absmax":
            stored |= {f"{name}.weight_global_scale": 1 / scale, f"{name}.input_absmax": input_scale * 2688}
        else:
            stored |= {f"{name}.input_global_scale": 1 / input_scale, f"{name}.alpha": input_scale * scale}
    path = save(tmp_path, stored)
    assert str(check(path).transformers[0].layout) == "LightX2V, low nibble first, swizzled block scales"
    out = converted(path)
    assert_means(out, wan_to_diffusers(meant))
    assert formats.from_bits(load_tensors(out)["blocks.1.ffn_in_scale_bits"]) == INPUT_SCALE


@pytest.mark.parametrize("nibbles", ["low", "high"])
def test_all_16_codes_in_a_file_that_does_not_say_its_nibble_order(tmp_path, converted, nibbles):
    stored, _ = quantized(original_wan()[0], [name := "blocks.1.ffn.0"])
    even, odd = torch.arange(0, 16, 2, dtype=torch.uint8), torch.arange(1, 16, 2, dtype=torch.uint8)
    stored[f"{name}.weight"][0, :8] = even | odd << 4 if nibbles == "low" else even << 4 | odd
    stored[f"{name}.weight_scale"][0, 0], stored[f"{name}.weight_scale_2"] = 1.0, torch.tensor(1.0)
    path = save(tmp_path, stored)
    assert "--nibbles low" in only(path, "fault").remedy
    row = decoded_weights(converted(path, nibbles=nibbles))["blocks.1.ffn.net.0.proj"][0, :16]
    assert row.tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def test_scales_that_show_no_order_are_refused_until_told(tmp_path, converted):
    stored, _ = quantized(original_wan()[0], [name := "blocks.1.self_attn.o"])
    noise = torch.randint(8, 100, (D, D // 16), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    stored[f"{name}.weight_scale"] = noise.view(torch.float8_e4m3fn)
    path = save(tmp_path, stored)
    assert "--scales" in only(path, "fault", nibbles="low").remedy
    for order, expected in (("linear", formats.swizzle(noise)), ("swizzled", noise)):
        out = converted(path, nibbles="low", scales=order)
        assert torch.equal(load_tensors(out)["blocks.1.attn1.to_out.0.block_scales"], expected)


def test_a_layer_that_shows_no_order_follows_the_others(editable, converted):
    source, name = editable("flux_nvfp4_swizzled"), "transformer_blocks.0.ff.net.2"
    with edit_tensors(source) as tensors:
        tensors[f"{name}.weight"].fill_(0x77)
    assert "1 like the other layers" in check(source).transformers[0].layout.evidence[-1]
    found = load_tensors(converted(source))[f"{name}.block_scales"]
    assert torch.equal(found, tensors[f"{name}.weight_scale"].view(torch.uint8))


def test_overrides_that_contradict_the_file_are_reported(export):
    source = export("flux_nvfp4_swizzled")
    assert "contradicts" in only(source, "warning", nibbles="high").cause
    assert len(findings(source, "warning", scales="linear")) == 20
    assert all("shape" in f.cause for f in findings(export("wan_small_nvfp4"), "fault", scales="swizzled"))
    assert not check(export("wan_small_nvfp4"), scales="swizzled").ok


def test_modelopt_weights_without_their_folder(export, converted, tmp_path):
    expected = load_tensors(converted())
    assert_same_tensors(load_tensors(converted(export("wan_small_nvfp4") / WEIGHTS)), expected)
    path = tmp_path / "lone.safetensors"
    path.write_bytes((export("wan_small_header") / WEIGHTS).read_bytes())
    assert_same_tensors(load_tensors(converted(path)), expected)
    path.write_bytes((export("wan_small_nvfp4") / WEIGHTS).read_bytes())
    assert "--nibbles" in only(path, "fault").remedy
    convert(path, tmp_path / "out", config=export("wan_small_nvfp4") / "config.json")
    assert_same_tensors(load_tensors(tmp_path / "out"), expected)
    assert load_config(tmp_path / "out")["rope_max_seq_len"] == 64


def test_sglangs_swap_flag_is_not_believed(export, converted, tmp_path):
    flat = load_config(export("wan_small_nvfp4"))["quantization_config"] | {"swap_weight_nibbles": True}
    path = save(
        tmp_path, load_tensors(export("wan_small_nvfp4")), {"_quantization_metadata": json.dumps(flat)}
    )
    assert "--nibbles high" in only(path, "warning").remedy
    assert_same_tensors(load_tensors(converted(path)), load_tensors(converted()))


def test_another_kind_of_model_is_refused(tmp_path):
    path = save(tmp_path, {"model.layers.0.weight": torch.ones(4)})
    assert "not those of a known family: flux, " in only(path, "fault").cause


@pytest.mark.parametrize("family", ["wan", "flux"])
def test_a_single_file_runs_like_the_stock_model_with_its_decoded_weights(tmp_path, family):
    model, names = original_wan() if family == "wan" else original_flux()
    # Unlike ModelOpt's example, these files may quantize the embedders too.
    embedders = (
        ["time_embedding.2", "text_embedding.0"] if family == "wan" else ["time_in.out_layer", "txt_in"]
    )
    stored, meant = quantized(model, names + embedders)
    ours = surgery.load_transformer(
        save(tmp_path, stored | {f"{names[0]}.comfy_quant": mark(format="nvfp4")}),
        device="cpu",
        dtype=torch.float32,
        activations="bf16",
    )
    config = {key: value for key, value in ours.config.items() if key != "quantization_config"}
    stock = type(ours).from_config(config).eval()
    stock.load_state_dict((wan_to_diffusers if family == "wan" else flux_to_diffusers)(meant))
    shape = dict(batch=1, frames=1, height=4, width=4, text=512 if family == "wan" else 8, image=5)
    inputs = make_inputs(Spec(family, 0, config, shape, [], dtype="float32"), seed=0)
    with torch.no_grad():
        torch.testing.assert_close(ours(**inputs).sample, stock(**inputs).sample, rtol=1e-4, atol=1e-4)
