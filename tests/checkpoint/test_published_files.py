"""The FP8 and NVFP4 files of ComfyUI, LightX2V, compressed-tensors and torchao, rebuilt on tiny models.

What a file means is computed here, by torch's own FP8 casts and by tests/support/readback.py.
"""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import surgery
from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.files import tensors as tensor_files
from tests.checkpoint.editing import (
    INDEX,
    WEIGHTS,
    assert_close_weights,
    assert_same_tensors,
    decoded_weights,
    edit_json,
    findings,
    gather,
    load_config,
    load_plan,
    load_tensors,
    only,
)
from tests.checkpoint.test_plausibility import zero
from tests.checkpoint.test_single_files import (
    FFN,
    D,
    assert_means,
    flux_to_diffusers,
    mark,
    original_flux,
    original_wan,
    quantized,
    save,
    wan_to_diffusers,
)
from tests.support.readback import decoded_model
from tests.support.tiny import Spec, make_inputs

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PREFIX = "model.diffusion_model."
UP = "blocks.1.ffn.0"
FAMILIES = {"wan": (original_wan, wan_to_diffusers), "flux": (original_flux, flux_to_diffusers)}


def linears(model, start=""):
    found = (name for name, tensor in model.items() if name.endswith(".weight") and tensor.ndim == 2)
    return [name.removesuffix(".weight") for name in found if name.startswith(start)]


def scaled(model, names, leaf="scale_weight", top=448, shape=(), dtype=E4M3):
    """A file's tensors, and the values that they stand for. The shape (-1, 1) gives each row a scale."""
    stored, meant = dict(model), dict(model)
    for name in names:
        weight = model[f"{name}.weight"].float()
        scale = (weight.abs().amax(1, keepdim=True) if -1 in shape else weight.abs().max()) / top
        stored[f"{name}.weight"] = codes = (weight / scale).clamp(-top, top).to(dtype)
        stored[f"{name}.{leaf}"], meant[f"{name}.weight"] = scale.reshape(shape), codes.float() * scale
    return stored, meant


def marker(elements, dtype=E4M3):
    return {"scaled_fp8": torch.zeros(elements, dtype=dtype)}


def quietly(path, layout, **options):
    """The conversion of a sound file, which must raise no alarm."""
    out = path.parent / f"{path.stem}-out"
    report = convert(path, out, force=True, **options)
    assert report.findings == check(path, **options).findings
    assert [str(finding) for finding in report.findings if finding.severity != "note"] == []
    assert report.transformers[0].layout.name == layout
    return out


def notes(path):
    return " ".join(str(finding) for finding in findings(path, "note"))


def inputs_of(out):
    return {(layer.quantize_input, layer.calibrated) for layer in load_plan(out).layers}


STATIC, RUN_TIME, UNQUANTIZED = {(True, True)}, {(True, False)}, {(False, False)}


def assert_same_codes(out, stored):
    """`stored` is under diffusers' names."""
    tensors = load_tensors(out)
    found = gather(load_plan(out), lambda layer: tensors[f"{layer.name}.codes"][:, : layer.in_features])
    assert found.keys() == {name for name in linears(stored) if stored[f"{name}.weight"].dtype == torch.uint8}
    for name, codes in found.items():
        assert torch.equal(codes, stored[f"{name}.weight"]), name


def as_bytes(model, stored):
    return {
        name: stored[name].view(torch.uint8) if stored[name].dtype == E4M3 else model[name] for name in model
    }


def test_comfy_orgs_wan(tmp_path):
    model = {name: tensor.half() for name, tensor in original_wan()[0].items()}
    stored, meant = scaled(model, linears(model))
    stored |= {f"{name}.scale_input": torch.tensor(1.0) for name in linears(model)} | marker(0)
    out = quietly(path := save(tmp_path, stored), "ComfyUI fp8_scaled")
    assert_means(out, wan_to_diffusers(meant))
    assert_same_codes(out, wan_to_diffusers(as_bytes(model, stored)))
    assert inputs_of(out) == RUN_TIME and "32 of 32 quantized linears have no calibrated" in notes(path)


def test_comfy_orgs_flux_with_fp8_biases_and_calibrated_inputs(tmp_path):
    model, _ = original_flux()
    model |= {name: tensor.to(E4M3) for name, tensor in model.items() if name.endswith(".bias")}
    stored, meant = scaled(model, linears(model))
    stored |= {f"{name}.scale_input": torch.tensor(2.0**-5) for name in linears(model)} | marker(0)
    out = quietly(save(tmp_path, stored, prefix=PREFIX), "ComfyUI fp8_scaled")
    assert_means(out, flux_to_diffusers({name: tensor.float() for name, tensor in meant.items()}))
    assert inputs_of(out) == STATIC
    del stored["single_blocks.0.linear2.scale_input"]
    assert only(save(tmp_path, stored), "warning").tensor == "single_blocks.0.linear2.scale_input"
    stored["single_blocks.0.linear2.scale_input"] = torch.tensor(1.0)
    assert inputs_of(quietly(save(tmp_path, stored), "ComfyUI fp8_scaled")) == STATIC | RUN_TIME


@pytest.mark.parametrize(
    ("top", "shape", "dtype"),
    [(1, (1,), E4M3), (448, (-1, 1), E4M3), (1, (1,), E5M2)],
    ids=["Kijai", "LightX2V", "Kijai E5M2"],
)
def test_a_marker_of_two_elements_keeps_inputs_unquantized(tmp_path, top, shape, dtype):
    model, _ = original_wan()
    stored, meant = scaled(model, linears(model, "blocks."), top=top, shape=shape, dtype=dtype)
    out = quietly(path := save(tmp_path, stored | marker(2, dtype)), "ComfyUI fp8_scaled")
    assert_means(out, wan_to_diffusers(meant))
    assert inputs_of(out) == UNQUANTIZED and "marks 24 of 24" in notes(path)


def all_in_one(model, dtype):
    others = {"vae.decoder.conv_in.bias": torch.ones(8), "vae.decoder.conv_out.bias": torch.ones(8)}
    others |= {"text_encoders.t5xxl.o.weight": torch.ones(8, 8, dtype=torch.int8)}
    others |= {f"text_encoders.t5xxl.{name}": tensor for name, tensor in marker(2).items()}
    return {PREFIX + name: tensor.to(dtype) for name, tensor in model.items()} | others


@pytest.mark.parametrize(("family", "dtype"), [("flux", E4M3), ("wan", E4M3), ("wan", E5M2)])
def test_an_all_in_one_plain_cast_runs(tmp_path, family, dtype):
    original, to_diffusers = FAMILIES[family]
    model, _ = original()
    out = quietly(path := save(tmp_path, all_in_one(model, dtype)), "plain FP8 cast")
    meant = to_diffusers({name: tensor.to(dtype).float() for name, tensor in model.items()})
    assert_means(out, meant)
    assert inputs_of(out) == RUN_TIME
    assert {"vae.*", "text_encoders.*", None} == {finding.tensor for finding in check(path).findings}

    ours = surgery.load_transformer(out, device="cpu", dtype=torch.float32, activations="bf16")
    config = {key: value for key, value in ours.config.items() if key != "quantization_config"}
    stock = type(ours).from_config(config).eval()
    stock.load_state_dict(meant)
    shape = dict(batch=1, frames=1, height=4, width=4, text=512 if family == "wan" else 8, image=5)
    inputs = make_inputs(Spec(family, 0, config, shape, [], dtype="float32"), seed=0)
    with torch.no_grad():
        torch.testing.assert_close(ours(**inputs).sample, stock(**inputs).sample, rtol=1e-4, atol=1e-4)


def test_a_cast_may_underflow_but_not_have_holes(tmp_path):
    model, _ = original_wan()
    model = {name: tensor / 150 if tensor.ndim == 2 else tensor for name, tensor in model.items()}
    model["time_projection.1.bias"].zero_()
    model["head.head.weight"].zero_()
    model[f"{UP}.weight"][20:90] = 0
    stored = {name: tensor.to(E4M3) for name, tensor in model.items()}
    assert (stored["blocks.0.ffn.0.weight"].float() == 0).float().mean() > 0.8
    out = quietly(path := save(tmp_path, stored), "plain FP8 cast")
    assert_same_codes(out, wan_to_diffusers({name: t.view(torch.uint8) for name, t in stored.items()}))
    zero(path, "blocks.0.ffn.0.weight", 1060, 3000)
    assert only(path, "warning").tensor == "blocks.0.ffn.0.weight"


def test_a_lost_scale_is_told_from_a_cast_among_scaled_layers(tmp_path):
    model, _ = original_wan()
    stored, meant = scaled(model, linears(model, "blocks."))
    stored["head.head.weight"] = model["head.head.weight"].to(E4M3)
    meant["head.head.weight"] = stored["head.head.weight"].float()
    assert_means(quietly(save(tmp_path, stored), "ComfyUI fp8_scaled"), wan_to_diffusers(meant))
    lost = {name: tensor for name, tensor in stored.items() if name != f"{UP}.scale_weight"}
    assert only(save(tmp_path, lost), "fault").tensor == f"{UP}.scale_weight"
    stored["head.head.weight"] = scaled(model, ["head.head"])[0]["head.head.weight"]
    assert "no scale, yet" in only(save(tmp_path, stored), "warning").cause


@pytest.mark.parametrize("leaf", ["scale_weight", "scale_input"])
def test_findings_use_the_files_own_names(tmp_path, leaf):
    model, names = original_wan()
    stored = scaled(model, names)[0] | {f"{name}.scale_input": torch.tensor(0.02) for name in names}
    for severity, factor in (("warning", 1e5), ("fault", -1)):
        spoiled = stored | {f"{UP}.{leaf}": stored[f"{UP}.{leaf}"] * factor}
        assert only(save(tmp_path, spoiled), severity).tensor == f"{UP}.{leaf}"


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("name", [f"{UP}.weight", f"{UP}.bias", "blocks.0.norm3.weight"])
def test_an_fp8_value_that_is_not_finite(tmp_path, name, dtype):
    model, _ = original_wan()
    model[name].view(-1)[-1] = torch.nan if dtype == E4M3 else -torch.inf
    finding = only(save(tmp_path, {key: tensor.to(dtype) for key, tensor in model.items()}), "fault")
    assert finding.tensor == name and str([size - 1 for size in model[name].shape]) in finding.cause


def test_e5m2_is_exact_within_16_binades_of_each_rows_largest(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 4096)
    model, _ = original_flux()
    name = "single_blocks.0.linear1"  # four linears in one tensor
    codes = torch.randint(0, 256, (7 * D, D), generator=torch.Generator().manual_seed(0))
    largest = torch.arange(7 * D)[:, None] % 0x7C  # every finite magnitude tops some row
    codes = (codes & 0x80 | (codes & 0x7F).minimum(largest)).to(torch.uint8).view(E5M2)
    stored = model | {f"{name}.weight": codes, f"{name}.weight_scale": torch.tensor(2.0**-4)}
    stored |= {f"{name}.comfy_quant": mark(format="float8_e5m2"), f"{name}.input_scale": torch.tensor(1e-4)}
    out = quietly(path := save(tmp_path, stored), "ComfyUI")
    parts, weights = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), decoded_weights(out)
    found = torch.cat([weights[f"single_transformer_blocks.0.{part}"] for part in parts])
    meant = codes.float() * 2.0**-4
    top = meant.abs().amax(1, keepdim=True)
    assert torch.equal(found[kept := meant.abs() >= top * 2.0**-15], meant[kept])
    assert ((found - meant).abs() <= top * 2.0**-18).all()
    assert (found != meant).any() and f"{int((found != meant).sum()):,} of them are rounded" in notes(path)
    assert inputs_of(out) == RUN_TIME


def test_an_attention_hint_is_a_note(tmp_path, converted):
    stored, _ = quantized(*original_wan())
    stored[f"{UP}.comfy_quant"] = mark(format="nvfp4")
    expected, hint = (
        load_tensors(converted(save(tmp_path, stored))),
        "blocks.0.self_attn.comfy_attention.config",
    )
    path = save(tmp_path, stored | {hint: mark(attention="comfy_kitchen_int8")})
    assert_same_tensors(load_tensors(quietly(path, "ComfyUI")), expected)
    assert hint in notes(path)


WAN_CONFIG = dict(_class_name="WanModel", dim=D, ffn_dim=FFN, freq_dim=32, in_dim=36, out_dim=16, eps=1e-5)
WAN_CONFIG |= dict(model_type="i2v", num_heads=1, num_layers=2, text_len=512)


def lightx2v_folder(folder, stored, by_block):
    folder.mkdir()
    homes = {name: "converted.safetensors" for name in stored}
    if by_block:
        blocks = {name: name.split(".")[1] for name in stored if name.startswith("blocks.")}
        homes = {
            n: f"block_{blocks[n]}.safetensors" if n in blocks else "non_block.safetensors" for n in stored
        }
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": homes}))
    for home in set(homes.values()):
        save_file({name: stored[name].contiguous() for name in stored if homes[name] == home}, folder / home)
    (folder / "config.json").write_text(json.dumps(WAN_CONFIG))
    (folder / "calib.pt").write_bytes(b"\x80 would not even unpickle")
    return folder


@pytest.mark.parametrize("by_block", [True, False])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_lightx2vs_folders(tmp_path, format, by_block):
    model, _ = original_wan()
    names = linears(model, "blocks.")
    if format == "fp8":
        stored, meant = scaled(model, names, "weight_scale", shape=(-1, 1))
    else:
        stored, meant = quantized(model, names)
        for name in names:
            codes, _ = stored[f"{name}.weight"], stored.pop(f"{name}.input_scale")
            stored[f"{name}.weight"] = codes << 4 | codes >> 4
            stored[f"{name}.weight_global_scale"] = 1 / stored.pop(f"{name}.weight_scale_2")
    folder = lightx2v_folder(tmp_path / "source", stored, by_block)
    out = quietly(folder, "LightX2V" if format == "nvfp4" else "scaled FP8")
    assert_means(out, wan_to_diffusers(meant))
    assert load_config(out).items() >= {"_class_name": "WanTransformer3DModel", "eps": 1e-5}.items()
    assert inputs_of(out) == RUN_TIME and "calib.pt" in notes(folder)
    with edit_json(folder / "config.json") as config:
        config["num_layers"] = 3
    assert all(finding.tensor.startswith("blocks.2.") for finding in findings(folder, "fault"))
    assert not check(folder).ok


@pytest.mark.parametrize(("family", "dtype"), [("wan", torch.float16), ("flux", torch.float32)])
def test_an_unquantized_file_in_its_authors_names(tmp_path, converted, family, dtype):
    original, to_diffusers = FAMILIES[family]
    model = {name: tensor.to(dtype) for name, tensor in original()[0].items()}
    path = save(tmp_path, model, prefix=PREFIX)
    assert "--format" in only(path, "fault").remedy
    out, meant = quietly(path, "unquantized", format="fp8"), to_diffusers(model)
    weights = decoded_weights(out)
    assert len(weights) == (24 if family == "wan" else 20)
    for name, weight in weights.items():
        wanted = meant[f"{name}.weight"].float()
        assert ((weight - wanted).abs() <= wanted.abs() / 16 + 1e-5).all(), name  # half a step of E4M3
    assert_means(out, meant | {f"{name}.weight": weight for name, weight in weights.items()})


def respelled(source, change, entries, metadata=None):
    """A ModelOpt export as another tool writes it: `change(a quantized layer's tensors, by leaf)`."""
    tensors = load_tensors(source)
    for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        leaves = ("weight", "weight_scale", "weight_scale_2", "input_scale")
        own = {leaf: tensors.pop(f"{layer}.{leaf}") for leaf in leaves if f"{layer}.{leaf}" in tensors}
        tensors |= {f"{layer}.{leaf}": tensor.contiguous() for leaf, tensor in change(own).items()}
    layers = [name.removesuffix("._weight_qdata") for name in tensors if name.endswith("qdata")]
    save_file(tensors, source / WEIGHTS, {f"{layer}.weight": json.dumps(metadata) for layer in layers})
    with edit_json(source / "config.json") as config:
        config["quantization_config"] = entries
    return source


def assert_weights_of(out, export):
    meant = decoded_model(export)
    weights = decoded_weights(out)
    assert_close_weights(weights, {name: meant.get_submodule(name).weight for name in weights})


def compressed_config(inputs=True, **changes):
    nvfp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    fp8 = {"num_bits": 8, "type": "float", "strategy": "channel", "group_size": None}
    groups = {
        "group_0": {"weights": nvfp4 | changes, "input_activations": nvfp4 if inputs else None},
        "group_1": {"weights": fp8, "input_activations": fp8 | {"dynamic": True, "strategy": "token"}},
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["re:blocks.[02].*"]}


def compressed(own, inputs=True):
    if "weight_scale_2" not in own:
        return {"weight": own["weight"], "weight_scale": own["weight_scale"].expand(len(own["weight"]), 1)}
    leaves = {"weight_packed": own["weight"], "weight_scale": own["weight_scale"]}
    leaves["weight_global_scale"] = 1 / own["weight_scale_2"].reshape(1)
    return leaves | ({"input_global_scale": 1 / own["input_scale"].reshape(1)} if inputs else {})


@pytest.mark.parametrize(("inputs", "expected"), [(True, STATIC), (False, UNQUANTIZED)])
def test_compressed_tensors_with_nvfp4_and_fp8(editable, export, converted, inputs, expected):
    name = "wan_small_mixed"
    source = respelled(editable(name), lambda own: compressed(own, inputs), compressed_config(inputs))
    out = quietly(source, "compressed-tensors")
    assert_weights_of(out, export(name))
    assert inputs_of(out) == expected | RUN_TIME
    if inputs:
        scale = "blocks.1.ffn.net.2.input_scale_bits"
        found, wanted = (load_tensors(folder)[scale].view(torch.float32) for folder in (out, converted(name)))
        torch.testing.assert_close(found, wanted, rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (compressed_config(group_size=32), "4-bit 'float' weights in groups of 32"),
        (compressed_config(type="int"), "4-bit 'int' weights"),
        (compressed_config() | {"transform_config": {"config_groups": {"v": {}}}}, "rotates the weights"),
        (compressed_config() | {"config_groups": [1]}, "should be a table"),
    ],
)
def test_other_schemes_of_compressed_tensors_are_refused(editable, config, words):
    assert words in only(respelled(editable(), compressed, config), "fault").cause


def in_torchaos_tiles(scales):
    """`[32 x row tiles, 16 x column tiles]`, in the order that the tensor cores read."""
    rows, blocks = -(-scales.shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    row, block = torch.arange(scales.shape[0])[:, None], torch.arange(scales.shape[1])
    places = (row // 128 * (blocks // 4) + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    flat = torch.zeros(rows * blocks, dtype=torch.uint8)
    flat[places] = scales.view(torch.uint8)
    return flat.reshape(rows // 4, blocks * 4).view(E4M3)


def torchao_entry(parts, dynamic, swizzled=False):
    inputs = {"_type": "QuantizeTensorToNVFP4Kwargs", "_data": {"use_dynamic_per_tensor_scale": dynamic}}
    data = {"is_swizzled_scales": swizzled, "act_quant_kwargs": None if dynamic is None else inputs}
    return {"_type": "NVFP4Tensor", "_data": data, "_tensor_data_names": parts}


@pytest.mark.parametrize(
    ("swizzled", "dynamic", "expected"),
    [(True, False, STATIC), (True, True, RUN_TIME), (False, None, UNQUANTIZED)],
)
def test_torchao(editable, export, swizzled, dynamic, expected):
    def flattened(own):
        scales = in_torchaos_tiles(own["weight_scale"]) if swizzled else own["weight_scale"]
        parts = {"qdata": own["weight"], "scale": scales, "per_tensor_scale": own["weight_scale_2"]}
        parts |= {"act_per_tensor_scale": own["input_scale"]} if dynamic is False else {}
        return {f"_weight_{part}": tensor for part, tensor in parts.items()}

    entry = torchao_entry(["qdata", "scale", "per_tensor_scale"], dynamic, swizzled)
    out = quietly(respelled(editable(), flattened, {"quant_method": "torchao"}, entry), "torchao")
    assert_weights_of(out, export("wan_small_nvfp4"))
    assert inputs_of(out) == expected


def test_torchao_may_leave_the_tensor_scale_out_if_it_says_so(editable):
    def flattened(own):
        scales = (own["weight_scale"].float() * own["weight_scale_2"]).to(E4M3)
        return {"_weight_qdata": own["weight"], "_weight_scale": scales}

    source = respelled(editable(), flattened, None, torchao_entry(["qdata", "scale"], None))
    bits = load_tensors(quietly(source, "torchao"))["blocks.1.ffn.net.2.weight_scale_bits"]
    assert bits.view(torch.float32).tolist() == [1]
    source = respelled(
        editable(), flattened, None, torchao_entry(["qdata", "scale", "per_tensor_scale"], None)
    )
    assert {f.tensor.rpartition(".")[2] for f in findings(source, "fault")} == {"_weight_per_tensor_scale"}


@pytest.mark.parametrize(
    ("codes", "scales", "entries", "words"),
    [
        (E4M3, torch.uint8, {"format": "mxfp8"}, "MXFP8"),
        (E4M3, torch.float8_e8m0fnu, None, "MXFP8"),
        (torch.int8, torch.float32, {"format": "int8_tensorwise", "convrot": True}, "rotated INT8"),
        (torch.int8, torch.float32, None, "INT8"),
        (torch.uint8, E4M3, {"format": "nvfp4", "convrot": True}, "rotated 'nvfp4'"),
        (torch.int8, torch.float32, {"format": "convrot_w4a4"}, "'convrot_w4a4'"),
    ],
)
def test_other_formats_are_refused_by_name_and_once(tmp_path, codes, scales, entries, words):
    stored, names = original_wan()
    for name in names:
        stored[f"{name}.weight"] = stored[f"{name}.weight"].to(codes)
        stored[f"{name}.weight_scale"] = torch.ones(len(stored[f"{name}.weight"]), 1).to(scales)
        stored |= {f"{name}.comfy_quant": mark(**entries)} if entries else {}
    finding = only(save(tmp_path, stored), "fault")
    assert words in finding.cause and "download" not in finding.remedy.lower()


def test_a_folder_of_gguf_files_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K.gguf").write_bytes(b"GGUF\x03" + bytes(100))
    assert "GGUF" in only(tmp_path, "fault").cause


def test_recoding_fp8_needs_no_torch(tmp_path):
    path = save(tmp_path, all_in_one(original_wan()[0], E5M2))
    script = "import sys; from surgery.checkpoint.convert import convert; convert(*sys.argv[1:]); "
    script += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, path, tmp_path / "out"]).returncode == 0


@pytest.mark.parametrize(
    ("listed", "prefix", "tensors_too"),
    [(PREFIX + "{}", "", False), ("diffusion_model.{}.weight", PREFIX, False), ("{}", "", True)],
)
def test_the_headers_marks_hold_however_it_names_the_layers(tmp_path, listed, prefix, tensors_too):
    model, names = original_wan()
    stored, _ = quantized(model, names)
    stored |= {f"{name}.comfy_quant": mark(format="nvfp4") for name in names if tensors_too}

    def saved(flag):
        layers = {listed.format(name): {"format": "nvfp4", flag: True} for name in names}
        return save(tmp_path, stored, {"_quantization_metadata": json.dumps({"layers": layers})}, prefix)

    assert "ConvRot" in only(saved("convrot"), "fault").cause
    out = quietly(saved("full_precision_matrix_mult"), "ComfyUI")
    assert inputs_of(out) == {(False, True)}  # unquantized, though the file has input scales


def test_comfyuis_header_without_a_list_is_not_modelopts_config(tmp_path):
    stored = quantized(*original_wan())[0] | {f"{UP}.comfy_quant": mark(format="nvfp4")}
    quietly(save(tmp_path, stored, {"_quantization_metadata": '{"format_version": "1.0"}'}), "ComfyUI")


@pytest.mark.parametrize("said", [True, False])
def test_torchaos_swizzled_scales_in_the_usual_shape(editable, export, said):
    def flattened(own):
        scales = formats.swizzle(own["weight_scale"].view(torch.uint8)).view(E4M3)
        parts = {"qdata": own["weight"], "scale": scales, "per_tensor_scale": own["weight_scale_2"]}
        return {f"_weight_{part}": tensor for part, tensor in parts.items()}

    entry = torchao_entry(["qdata", "scale", "per_tensor_scale"], None, said)
    out = quietly(respelled(editable(), flattened, {"quant_method": "torchao"}, entry), "torchao")
    assert_weights_of(out, export("wan_small_nvfp4"))


def test_scales_that_no_other_block_misses_are_missed(tmp_path):
    model, _ = original_wan()
    stored = scaled(model, linears(model, "blocks."), top=1)[0] | marker(2)
    lost = {name: tensor for name, tensor in stored.items() if not name.endswith("ffn.0.scale_weight")}
    assert {f.tensor for f in findings(save(tmp_path, lost), "warning")} == {
        f"blocks.{block}.ffn.0.weight" for block in (0, 1)
    }
    name = "patch_embedding.weight"
    stored[name] = scaled(model, ["patch_embedding"])[0][name]
    assert only(save(tmp_path, stored), "warning").tensor == name
