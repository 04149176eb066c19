"""Every fused family beside its stock class: batch 2, unequal prompts and masks, from ModelOpt's exports."""

import contextlib
import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import surgery
from surgery.checkpoint.check import check
from surgery.engine import replay
from surgery.runtime import fused
from surgery.runtime.adopt import BoundBlock, binding_of
from surgery.runtime.linear import MergedSlice, PackedLinear
from surgery.runtime.loaded import loaded
from surgery.verify.inputs import random_inputs
from surgery.verify.sites import compare_paths
from tests.checkpoint.editing import WEIGHTS
from tests.cuda.pretended import pretended
from tests.cuda.stand_in import stand_in
from tests.runtime.models import ON_GPU, assert_same, cosine, error, load
from tests.support.families import FUSED, MODELS, inputs
from tests.support.generic import outputs, stock_twin
from tests.support.gpu import MODES, USUAL_MODE
from tests.support.readback import DecodedLinear, tensors_below
from tests.support.recorded_graphs import recorded_graphs

__all__ = ["pretended", "stand_in"]

BF16 = torch.bfloat16
# One of each block function with new arithmetic.
MAIN = ("flux2_dev", "z_image_wide", "qwen_image_edit", "krea2", "minimax_h3", "qwen_image21")
every_model = pytest.mark.parametrize("name", FUSED)
each_family = pytest.mark.parametrize("name", MAIN)


@contextlib.contextmanager
def only_fused_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            fused, "stock_forward", lambda module, *_: pytest.fail(f"stock {type(module).__name__}")
        )
        yield


@every_model
def test_fused_unfused_and_stock_code_equal_the_stock_class(export, name):
    model, twin, call = load(export(name), activations="bf16"), stock_twin(export(name)), inputs(name)
    expected = outputs(twin, call)
    assert type(model) is MODELS[name].model_class and "level: fused family" in surgery.explain(model)
    with only_fused_blocks():
        for fuse in (True, False):
            surgery.configure(model, fuse=fuse)
            assert_same(outputs(model, call), expected)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_same(outputs(model, call), expected)
    for path, linear in model.named_modules():
        if isinstance(linear, MergedSlice):
            assert_same(linear.weight.clone(), twin.get_submodule(path).weight)


@every_model
def test_stock_code_keeps_a_16_bit_stream(export, device, name):
    dtype = torch.float16 if FUSED.index(name) % 2 else BF16
    model, call = (
        load(export(name), device=device, dtype=dtype, activations="bf16"),
        inputs(name, device, dtype),
    )
    expected, streams = outputs(model, call), set()

    def note(module, args, result):
        if isinstance(module, BoundBlock):
            streams.update(x.dtype for x in tree_leaves(result))

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert cosine(outputs(model, call), expected) > 0.9995
    assert streams == {dtype}


@every_model
def test_nvfp4_mode_against_the_readback(export, name):
    model, twin = load(export(name), activations="nvfp4"), stock_twin(export(name))
    tensors, unquantized = load_file(export(name) / WEIGHTS), outputs(twin, inputs(name))
    for path in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        assert isinstance(model.get_submodule(path), PackedLinear | MergedSlice)
        twin.set_submodule(path, DecodedLinear(twin.get_submodule(path), tensors_below(path, tensors), False))
    found, expected = outputs(model, inputs(name)), outputs(twin, inputs(name))
    assert cosine(found, expected) > 0.999 and error(found, expected) < error(found, unquantized)


@pytest.mark.parametrize(
    ("name", "device", "activations"),
    [(name, "cpu", ("fp8", "nvfp4")[index % 2]) for index, name in enumerate(FUSED)]
    + [pytest.param(name, "cuda", mode, marks=pytest.mark.gpu) for name in FUSED for mode in MODES],
)
def test_fused_equals_unfused_site_by_site(export, name, device, activations):
    model = load(export(name), device=device, dtype=BF16, activations=activations, gemm="triton")
    found = compare_paths(model, inputs(name, device, BF16))
    assert [site for site in found.sites if not site.ok] == []
    assert {(s.block, s.role) for s in loaded(model).plan.sites} < {(s.block, s.site) for s in found.sites}
    assert compare_paths(model, random_inputs(model, 16)).ok


@pytest.mark.gpu
@every_model
@pytest.mark.parametrize("attention", ["bf16", "int8"])
def test_the_default_kernels_and_their_replay_agree_with_the_stock_class(export, name, attention):
    """What E4M3 costs differs ninefold among these models, so the CPU's references say how much it may be."""
    options = dict(dtype=BF16, attention=attention, attention_min_tokens=0)
    model, expected = (
        load(export(name), device="cuda", **options),
        outputs(stock_twin(export(name)), inputs(name)),
    )
    steps = [outputs(model, inputs(name, "cuda", BF16)) for _ in range(4)]
    reference = outputs(load(export(name), activations=USUAL_MODE, **options), inputs(name, dtype=BF16))
    assert cosine(steps[0], expected) >= 0.997
    assert error(steps[0], expected) <= 1.1 * error(reference, expected) + torch.finfo(BF16).eps / 2
    assert all(torch.equal(step, steps[0]) for step in steps)
    assert all(binding_of(model.get_submodule(block)).recordings() for block in loaded(model).plan.blocks)


@pytest.mark.parametrize("name", ["qwen_image", "krea2", "z_image_wide"])
def test_a_padding_mask_stays_on_our_attention(export, device, name, monkeypatch):
    model = load(export(name), device=device, dtype=BF16, attention="int8", attention_min_tokens=0)
    call, expected = inputs(name, device, BF16), outputs(stock_twin(export(name)), inputs(name))
    monkeypatch.setattr("surgery.runtime.binding.dispatch_attention_fn", None)
    with only_fused_blocks():
        found = outputs(model, call)
    assert cosine(found, expected) > 0.997
    if name != "z_image_wide":  # which makes its padding itself
        call["encoder_hidden_states"][1, 13:] *= -3
        assert torch.equal(outputs(model, call), found)


@pytest.mark.parametrize("name", ["qwen_image", "krea2", "qwen_image21"])
def test_a_mask_may_have_holes(export, name):
    model, call = load(export(name), attention="int8"), inputs(name)
    key = next(key for key in call if "mask" in key)
    before, call[key][0, 1:-1:2] = outputs(model, call), 0
    expected = outputs(stock_twin(export(name)), call)
    assert error(outputs(model, call), expected) < 0.3 * error(before, expected)


@pytest.mark.parametrize("name", [*MAIN, "wan_vace", "skyreels_v2"])
def test_blocks_are_recorded_and_replayed(export, name, monkeypatch):
    monkeypatch.setattr(replay, "pays", lambda x: True)
    model = load(export(name), dtype=BF16, activations="fp8", attention="int8", replay_launches=False)
    calls = [inputs(name, dtype=BF16, seed=seed) for seed in range(3)]
    expected = outputs(model, calls[-1])
    surgery.configure(model, replay_launches=True)
    assert torch.equal([outputs(model, call) for call in calls][-1], expected)
    assert all(binding_of(model.get_submodule(block)).recordings() for block in loaded(model).plan.blocks)


@pytest.mark.parametrize("name", ["flux2_dev", "krea2", "minimax_h3"])
def test_a_step_is_replayed_as_a_graph(export, device, name):
    model = load(export(name), **ON_GPU | dict(device=device))
    calls = [inputs(name, device, BF16, seed) for seed in range(2)]
    expected = [outputs(model, call) for call in calls]
    with recorded_graphs() if device == "cpu" else contextlib.nullcontext():
        surgery.configure(model, cuda_graph=True)
        for call, result in zip(calls, expected, strict=True):
            assert torch.equal(outputs(model, call), result)
        assert len(model.forward.graphs.steps) == 1


@each_family
def test_saving_and_copies(export, name, tmp_path):
    model, call = load(export(name), dtype=BF16, activations="fp8"), inputs(name, dtype=BF16)
    expected = outputs(model, call)
    model.save_pretrained(tmp_path)
    assert check(tmp_path).ok
    others = load(tmp_path, dtype=BF16, activations="fp8"), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert all(torch.equal(outputs(other, call), expected) for other in others)


@each_family
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_from_16_bit_weights(export, device, name, format):
    twin = stock_twin(export(name))
    expected = outputs(twin, inputs(name))
    model = surgery.optimize(twin.to(device, BF16), format, activations=USUAL_MODE)
    with only_fused_blocks():
        assert (
            cosine(outputs(model, inputs(name, device, BF16)), expected)
            > {"fp8": 0.998, "nvfp4": 0.99}[format]
        )
    assert ("run-time scales" in surgery.explain(model)) == (USUAL_MODE != "bf16")


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("flux2_dev", ["attention output and GEMM + SwiGLU, stores E4M3", "attn.gate_up [W4A8 GEMM"]),
        ("z_image_wide", ["as it comes -> adaLN_modulation.0 [W4A16 GEMV]", "static scale], norm kernel"]),
        ("z_image", ["0 fused GEMM + SwiGLU", "feed_forward.w1 [W4A8", "feed_forward.w3 [W4A8"]),
        ("krea2", ["attention output, gate kernel, stores E4M3", "attn.to_qkv_gate [W4A8"]),
    ],
)
def test_explain_says_what_is_bound(export, name, lines):
    report = surgery.explain(load(export(name), activations="fp8"))
    assert [line for line in lines if line not in report] == [], report


@pytest.mark.parametrize("pretended", [90, 120], indirect=True)
@pytest.mark.parametrize("name", [*MAIN, "z_image"])
def test_the_gpus_launch_code_takes_every_call(export, pretended, name):
    model = load(export(name), dtype=BF16, attention="int8", attention_min_tokens=0)
    with only_fused_blocks(), pretended.holding_tensors():
        outputs(pretended.place(model), inputs(name, dtype=BF16))
    kernels = {kernel.partition("(")[0] for kernel in pretended.ahead + pretended.on_demand}
    assert {"norm_rows", "qk_norm", "gated"} <= kernels
