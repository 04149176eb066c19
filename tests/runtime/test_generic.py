"""Classes without a recipe, beside their stock twins: loading, saving, and every kind of packed linear."""

import copy
import pickle
import re

import pytest
import torch
from safetensors.torch import load_file

import surgery
from surgery.checkpoint.cache import ensure_converted
from surgery.checkpoint.check import check
from surgery.runtime.linear import MergedSlice, PackedLinear
from tests.checkpoint.editing import WEIGHTS, assert_same_tensors, load_tensors
from tests.runtime import models
from tests.runtime.models import FLUX, ON_GPU, WAN, assert_same, cosine, error, load
from tests.support.generic import GENERIC, MODELS, export_as_fp8, inputs, outputs, stock_twin
from tests.support.gpu import MODES, USUAL_MODE
from tests.support.readback import DecodedLinear, tensors_below

AGREEMENT = {"nvfp4": 0.99, "fp8": 0.998, "bf16": 0.9995}  # those of the fused families, in test_modes.py
every_class = pytest.mark.parametrize("name", GENERIC)


def packed(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedLinear | MergedSlice)}


def rows_for(linear, dtype=torch.float32):
    return torch.randn(3, 5, linear.in_features, generator=torch.Generator().manual_seed(0)).to(dtype)


@every_class
def test_the_model_and_each_linear_equal_the_stock_twins(export, name):
    model, twin = load(export(name), activations="bf16"), stock_twin(export(name))
    assert type(model) is MODELS[name].model_class
    assert error(outputs(model, inputs(name)), outputs(twin, inputs(name))) < 1e-3
    scales = [key for key in load_file(export(name) / WEIGHTS) if key.endswith(".weight_scale")]
    assert {f"{path}.weight_scale" for path in packed(model)} == set(scales)
    for path, linear in packed(model).items():
        assert_same(linear(rows_for(linear)), twin.get_submodule(path)(rows_for(linear)))


@every_class
def test_nvfp4_mode_against_the_readback(export, name):
    """Each layer is given the input that it had in the step, so that no code flips."""
    model, twin = load(export(name), activations="nvfp4"), stock_twin(export(name))
    tensors, errors = load_file(export(name) / WEIGHTS), []
    unquantized = outputs(twin, inputs(name))
    for path, linear in packed(model).items():
        decoded = DecodedLinear(twin.get_submodule(path), tensors_below(path, tensors), swizzled=False)
        twin.set_submodule(path, decoded)
        linear.register_forward_hook(lambda _, args, y, other=decoded: errors.append(error(y, other(*args))))
    found, expected = outputs(model, inputs(name)), outputs(twin, inputs(name))
    assert max(errors) < 1e-5
    assert cosine(found, expected) > 0.999 and error(found, unquantized) > 0.01


@every_class
def test_explain_names_the_level_and_each_layer(export, name):
    model = load(export(name), activations="fp8")
    report, named, prefixes = surgery.explain(model), set(), []
    assert "level: generic" in report
    for line in report.splitlines():
        if blocks := re.fullmatch(r"(\S+) (\d+)(?:-(\d+))?:", line):
            prefixes = [f"{blocks[1]}.{i}." for i in range(int(blocks[2]), int(blocks[3] or blocks[2]) + 1)]
        elif line == "outside the blocks:":
            prefixes = [""]
        elif layer := re.match(r"  (\S+): W4A8 GEMM", line):
            named |= {prefix + layer[1] for prefix in prefixes}
    assert named == set(packed(model))


@every_class
def test_from_pretrained_saving_and_copies(export, name, tmp_path):
    folder, kind, dtype = ensure_converted(export(name)), MODELS[name].model_class, MODELS[name].dtype
    dtype = getattr(torch, dtype)
    model, call = kind.from_pretrained(folder, torch_dtype=dtype), inputs(name, dtype=dtype)
    expected = outputs(model, call)
    assert cosine(expected, outputs(stock_twin(export(name)), inputs(name))) >= AGREEMENT["bf16"]
    model.save_pretrained(tmp_path)
    assert check(tmp_path).ok
    assert_same_tensors(load_tensors(tmp_path), load_tensors(folder))
    assert_same(outputs(load(tmp_path, dtype=dtype), call), expected)

    surgery.configure(model, activations="fp8", attention="int8")
    expected = outputs(model, call)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for parameter in model.parameters():
        parameter.zero_()
    for other in copies:
        assert_same(outputs(other, call), expected)


@pytest.mark.parametrize("name", ["wan_vace_generic", WAN, FLUX])
def test_a_weight_scale_for_each_row(export, device, name, tmp_path):
    """In the fused families `to_k` has one scale, and is merged with linears that have many."""
    generic = name in GENERIC
    twin = stock_twin(export(name)) if generic else models.stock_twin(export(name))
    layers = [path for path, m in twin.named_modules() if type(m) is torch.nn.Linear and "blocks." in path]
    row_scales = [path for path in layers if generic or not path.endswith("to_k")]
    folder = export_as_fp8(twin, tmp_path / "rows", layers, row_scales)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = load(folder, device=device, dtype=dtype, activations="bf16", gemm="cublas")

    def step(each, **where):
        return outputs(each, inputs(name, **where) if generic else models.inputs_of(export(name), **where))

    for _ in range(3):  # a fused block is recorded, and then replayed
        found = step(model, device=device, dtype=dtype)
        if device == "cpu":
            assert_same(found, step(twin))
        assert cosine(found, step(twin)) >= AGREEMENT["bf16"]
    assert any(isinstance(linear, MergedSlice) for linear in packed(model).values()) != generic
    for path in layers if device == "cpu" else ():
        ours, theirs = model.get_submodule(path), twin.get_submodule(path)
        if "norm" not in path:  # AdaLN's biases have moved into tables
            assert_same(ours(rows_for(ours)), theirs(rows_for(ours)))
    assert "in FP32" not in surgery.explain(model).partition("\n")[2]
    surgery.configure(model, activations=USUAL_MODE, gemm="fixed")
    assert cosine(step(model, device=device, dtype=dtype), step(twin)) >= AGREEMENT["fp8"]


def test_a_layer_that_the_class_keeps_in_fp32_runs_exactly(export, device, tmp_path):
    twin, path = stock_twin(export("wan_vace_generic")), "condition_embedder.time_embedder.linear_2"
    folder = export_as_fp8(twin, tmp_path / "fp32", [path, "blocks.1.attn1.to_q"])
    model = load(folder, device=device, dtype=torch.bfloat16, activations="fp8", gemm="cublas")
    linear = model.get_submodule(path)
    assert_same(linear(rows_for(linear).to(device)), twin.get_submodule(path)(rows_for(linear)))
    found = outputs(model, inputs("wan_vace_generic", device, torch.bfloat16))
    assert cosine(found, outputs(twin, inputs("wan_vace_generic"))) >= AGREEMENT["fp8"]
    report = surgery.explain(model)
    assert f"{path}: decoded and multiplied in FP32: the model keeps it in FP32" in report
    assert "in BF16 on" in report and "attn1.to_q: W8A8 GEMM" in report


def test_a_linear_without_bias_shows_stock_code_the_models_dtype(export):
    model = load(export("flux2_generic"), dtype=torch.bfloat16)
    linear = model.transformer_blocks[0].attn.to_q
    assert linear.bias is None
    for dtype in (torch.bfloat16, torch.float16):
        model.to(dtype)
        assert next(linear.parameters()).dtype == linear.weight.dtype == dtype
        assert next(model.single_transformer_blocks.parameters()).dtype == dtype
    model.load_state_dict(load_tensors(ensure_converted(export("flux2_generic"))))
    assert_same(linear.decode(), stock_twin(export("flux2_generic")).transformer_blocks[0].attn.to_q.weight)


def test_a_model_that_has_lost_a_packed_layer_is_not_saved(export, tmp_path):
    model = load(export("flux2_generic"))
    model.transformer_blocks[0].attn.to_q = torch.nn.Linear(128, 128)
    with pytest.raises(surgery.OptionError, match=r"no longer has 'transformer_blocks\.0\.attn\.to_q\."):
        model.save_pretrained(tmp_path)


def test_a_width_that_is_no_multiple_of_16(export, device, tmp_path):
    twin, path = stock_twin(export("z_image_generic")), "layers.0.feed_forward.w2"
    folder = export_as_fp8(twin, tmp_path / "odd", [path])
    stock, tensors = twin.get_submodule(path), tensors_below(path, load_file(folder / WEIGHTS))
    assert stock.in_features == 341
    x = rows_for(stock, torch.bfloat16)
    for activations, other in (("bf16", stock), ("fp8", DecodedLinear(stock, tensors, swizzled=False))):
        model = load(folder, device=device, dtype=torch.bfloat16, activations=activations, gemm="cublas")
        assert error(model.get_submodule(path)(x.to(device)), other(x.float())) < 0.01


def test_a_single_output_and_empty_inputs(export, device):
    model = load(export("ltx2"), **ON_GPU | dict(device=device))
    path = "transformer_blocks.0.attn1.to_gate_logits"
    linear, stock = model.get_submodule(path), stock_twin(export("ltx2")).get_submodule(path)
    assert linear.out_features == 1
    x = rows_for(linear, torch.bfloat16)
    for activations in MODES:
        surgery.configure(model, activations=activations)
        for shape in ((0,), (2, 0), (0, 7)):
            assert linear(x.new_empty(*shape, 128, device=device)).shape == (*shape, 1)
    assert error(linear(x.to(device)), stock(x.float())) < 0.01
    assert linear(x[0, 0].to(device)).shape == (1,)


@every_class
def test_both_16_bit_dtypes_in_every_mode(export, device, name):
    exact = load(export(name))
    halves = [load(export(name), device=device, dtype=d, gemm="cublas") for d in (torch.bfloat16, torch.half)]
    for activations in MODES:
        for each in (exact, *halves):
            surgery.configure(each, activations=activations)
        expected = outputs(exact, inputs(name))
        for model, dtype in zip(halves, (torch.bfloat16, torch.half), strict=True):
            found = outputs(model, inputs(name, device, dtype))
            assert cosine(found, expected) >= AGREEMENT[activations], (activations, dtype)


def assert_linears_agree(model, reference):
    """Given the same input no code flips, so this is far stricter than a whole model's cosine."""
    shapes = {(m.in_features, m.out_features, m.bias is None): path for path, m in packed(reference).items()}
    for path in shapes.values():
        linear = reference.get_submodule(path)
        x = rows_for(linear, torch.bfloat16)
        assert error(model.get_submodule(path)(x.cuda()), linear(x)) < 0.01, path


@pytest.mark.gpu
@every_class
def test_each_shape_of_linear_on_the_gpu_equals_its_reference(export, name):
    reference = load(export(name), dtype=torch.bfloat16, gemm="cublas")
    model = copy.deepcopy(reference).cuda()
    for activations in MODES:
        for each in (reference, model):
            surgery.configure(each, activations=activations)
        assert_linears_agree(model, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ltx2", "flux2_generic"])
def test_our_own_gemm_kernels(export, name):
    model = load(export(name), **ON_GPU | dict(gemm="fixed"))
    assert_linears_agree(model, load(export(name), **ON_GPU | dict(device="cpu")))
    expected = outputs(load(export(name), activations="fp8"), inputs(name))
    assert cosine(outputs(model, inputs(name, "cuda", torch.bfloat16)), expected) >= AGREEMENT["fp8"]
