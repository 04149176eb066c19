"""Which attention calls of a class without a recipe reach our kernels, and what they give."""

import diffusers
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import surgery
from surgery.runtime import generic_attention
from tests.checkpoint.editing import WEIGHTS
from tests.runtime.models import ON_GPU, assert_same, cosine, error, load
from tests.support.generic import GENERIC, inputs, outputs, stock_twin
from tests.support.gpu import needs_hopper
from tests.support.readback import round_fp8

OURS, WITH_LENGTHS = "int8 attention, reference kernel", "int8 attention, reference kernel with key lengths"
ADDITIVE = "PyTorch's attention: an additive mask"
SQUARE = "PyTorch's attention: a mask that differs among queries or heads"
CALLS = {
    "ltx2": {OURS, ADDITIVE},
    "hunyuan_video15": {SQUARE},
    "qwen_image21_generic": {SQUARE, WITH_LENGTHS},
    "z_image_generic": {WITH_LENGTHS},
    "pixart": {OURS, ADDITIVE},
    "wan_vace_generic": {OURS, "PyTorch's attention: PyTorch's is the reference"},  # one block is ignored
}


def last_calls(model):
    lines = [line.partition("last call: ")[2] for line in surgery.explain(model).splitlines()]
    return {call for line in lines if line for call in line.split("; ")}


@pytest.mark.parametrize("name", GENERIC)
def test_int8_changes_the_result_a_little_wherever_the_call_allows(export, name):
    model = load(export(name))
    exact = outputs(model, inputs(name))
    surgery.configure(model, attention="int8")
    change = error(outputs(model, inputs(name)), exact)
    assert last_calls(model) == CALLS.get(name, {OURS})
    assert change == 0 if name == "hunyuan_video15" else 1e-4 < change < 0.02


def test_fp8_rounds_with_the_static_scales(export, monkeypatch):
    name = "flux_controlnet"
    model, twin = load(export(name), attention="fp8"), stock_twin(export(name))
    found, exact = outputs(model, inputs(name)), outputs(twin, inputs(name))
    assert last_calls(model) == {"fp8 attention, reference kernel"} and 1e-4 < error(found, exact) < 0.02

    tensors, stock = load_file(export(name) / WEIGHTS), F.scaled_dot_product_attention
    modules = [path for path, _ in twin.named_modules() if path.endswith(".attn")]  # in the order of a step

    def rounding(query, key, value, **rest):
        path = modules.pop(0)
        scales = [tensors[f"{path}.{part}_bmm_quantizer._amax"].float() / 448 for part in "qkv"]
        return stock(*map(round_fp8, (query, key, value), scales), **rest)

    monkeypatch.setattr(F, "scaled_dot_product_attention", rounding)
    assert error(found, outputs(twin, inputs(name))) < 0.1 * error(found, exact)
    with pytest.raises(surgery.OptionError, match="needs static Q/K/V scales"):
        load(export("flux2_generic"), attention="fp8")


def test_exempt_blocks_keep_16_bits(export):
    model, call = load(export("flux2_generic")), inputs("flux2_generic")
    exact = outputs(model, call)
    surgery.configure(model, attention="int8")
    everywhere = outputs(model, call)
    surgery.configure(model, attention_exempt="single_*")
    some = outputs(model, call)
    assert error(some, exact) > 1e-4 and error(some, everywhere) > 1e-4
    assert surgery.explain(model).count("listed in attention_exempt") == 1
    surgery.configure(model, attention_exempt="*")
    assert torch.equal(outputs(model, call), exact)


def test_our_16_bit_attention_steps_aside_when_asked(export, monkeypatch):
    """On the CPU, with the op's reference standing in for the kernel."""
    monkeypatch.setattr(generic_attention, "why_no_kernel", lambda *_: "")
    model, call = load(export("z_image_generic")), inputs("z_image_generic")
    expected = outputs(stock_twin(export("z_image_generic")), call)
    assert_same(outputs(model, call), expected)
    assert last_calls(model) == {"bf16 attention, reference kernel with key lengths"}
    monkeypatch.setattr(generic_attention, "attention", lambda *_: pytest.fail("our kernel ran"))
    with diffusers.attention_backend("_native_math"):
        assert_same(outputs(model, call), expected)
    surgery.configure(model, stock_attention=True)
    assert_same(outputs(model, call), expected)
    assert "attention: stock attention" in surgery.explain(model) and not last_calls(model)


class Plain:
    """A processor that is PyTorch's call and nothing else."""

    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask):
        return F.scaled_dot_product_attention(*hidden_states, attention_mask, **encoder_hidden_states)


@pytest.fixture
def attend(export, device):
    """Makes one call inside an attention module. Gives the result, PyTorch's own, and what served it."""
    model = load(export("sd3"), **ON_GPU | dict(device=device), attention="int8", attention_min_tokens=0)
    module, rng = model.transformer_blocks[0].attn, torch.Generator().manual_seed(0)
    module.set_processor(Plain())

    @torch.no_grad()
    def attend(mask=None, queries=70, kv_heads=2, **options):
        shapes = (2, queries), (kv_heads, 150), (kv_heads, 150)
        qkv = [torch.randn(3, *shape, 128, generator=rng).bfloat16() for shape in shapes]
        found = module([x.to(device) for x in qkv], options, None if mask is None else mask.to(device))
        if mask is not None:
            mask = mask.cpu().float() if mask.is_floating_point() else mask.cpu()
        expected = F.scaled_dot_product_attention(*(x.float() for x in qkv), mask, **options)
        (call,) = last_calls(model)
        return found, expected, call

    return attend


def test_key_masks_with_holes_and_with_nothing_kept(attend, device):
    kept = torch.rand(3, 1, 1, 150, generator=torch.Generator().manual_seed(1)).to(device) < 0.5
    kept[2] = False
    for mask in (kept, kept.expand(3, 2, 70, 150), kept[:1], kept[0, 0]):
        found, expected, call = attend(mask)
        assert call.startswith("int8") and call.endswith("with key lengths")
        assert 0.005 < error(found, expected) < 0.06
        assert found[2].any() == (len(mask) == 1)


def test_grouped_heads(attend):
    found, expected, call = attend(kv_heads=1, enable_gqa=True)
    assert call.startswith("int8") and 0.005 < error(found, expected) < 0.06


def test_a_call_without_queries(attend):
    found, expected, call = attend(queries=0)
    assert found.shape == expected.shape and call.startswith("int8")


def test_what_our_kernels_do_not_compute_stays_with_pytorch(attend):
    rng = torch.Generator().manual_seed(1)
    for reason, arguments in {
        "an additive mask": dict(mask=torch.randn(3, 1, 1, 150, generator=rng).bfloat16()),
        "differs among queries or heads": dict(mask=torch.rand(3, 1, 70, 150, generator=rng) < 0.5),
        "or heads": dict(mask=torch.rand(3, 2, 1, 150, generator=rng) < 0.5),
        "a causal mask": dict(is_causal=True),
        "its own softmax scale": dict(scale=0.05),
    }.items():
        found, expected, call = attend(**arguments)
        assert call.startswith("PyTorch's attention") and reason in call
        assert error(found, expected) < 0.01, reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flux2_generic", "z_image_generic", "qwen_image21_generic"])
def test_heads_of_128_run_on_the_hopper_kernels(export, name):
    needs_hopper()
    model = load(export(name), **ON_GPU | dict(activations="bf16"), stock_attention=True)
    call, lengths = inputs(name, "cuda", torch.bfloat16), " with key lengths" * (name != "flux2_generic")
    stock = outputs(model, call)
    surgery.configure(model, stock_attention=False)
    ours = outputs(model, call)
    assert last_calls(model) - {SQUARE} == {f"bf16 attention, hopper kernel{lengths}"}
    assert cosine(ours, stock) >= 0.9995
    surgery.configure(model, attention="int8")  # these sequences are too short for it
    assert torch.equal(outputs(model, call), ours) and "fewer than 2,048 keys" in surgery.explain(model)
    surgery.configure(model, attention_min_tokens=0)
    assert 0 < error(outputs(model, call), ours) < 0.06
    assert last_calls(model) - {SQUARE} == {f"int8 attention, hopper kernel{lengths}"}


@pytest.mark.gpu
def test_fp8_attention_on_the_gpu(export):
    needs_hopper()
    name = "flux_controlnet"
    model = load(export(name), **ON_GPU | dict(activations="bf16"), attention="fp8", attention_min_tokens=0)
    found = outputs(model, inputs(name, "cuda", torch.bfloat16))
    assert last_calls(model) == {"fp8 attention, hopper kernel"}
    assert cosine(found, outputs(load(export(name), attention="fp8"), inputs(name))) >= 0.9995


@pytest.mark.gpu
def test_heads_that_no_kernel_takes_stay_with_pytorch(export):
    model = load(export("pixart"), **ON_GPU, attention="int8", attention_min_tokens=0)
    call = inputs("pixart", "cuda", torch.bfloat16)
    found = outputs(model, call)
    assert "needs heads of 64 or 128, not 72" in surgery.explain(model)
    surgery.configure(model, attention="bf16", stock_attention=True)
    assert torch.equal(found, outputs(model, call))


def test_static_scales_do_not_serve_another_processor(export):
    model = load(export("flux_controlnet"), attention="fp8")
    stock = type(model.transformer_blocks[0].attn.processor)
    model.set_attn_processor(type("Other", (stock,), {})())
    outputs(model, inputs("flux_controlnet"))
    assert last_calls(model) and not any("fp8" in call for call in last_calls(model))
