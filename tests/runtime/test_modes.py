"""The 16-bit dtypes in every mode, on the GPU's kernels and on the CPU's references."""

import copy

import diffusers
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import surgery
from scripts.benchmark import models, synthetic
from surgery.checkpoint.convert import convert
from surgery.runtime import attention_override
from surgery.runtime.linear import MergedSlice, PackedLinear
from tests.runtime.models import FLUX, ON_GPU, WAN, cosine, error, inputs_of, load, run, stock_twin
from tests.support.gpu import ATTENTIONS, HAS_FP8, MODES, needs_hopper

# Against FP32 in the same mode. Rounding to 16 bits flips codes, the more so the coarser they are.
AGREEMENT = {"nvfp4": 0.99, "fp8": 0.998, "bf16": 0.9995}


@pytest.fixture(scope="module", params=["wan", "flux"])
def default_weights(request, tmp_path_factory):
    """An export with diffusers' default initialization and static attention scales, and a step's size."""
    architecture = models.tiny(request.param, blocks=4, num_attention_heads=2)
    folder = synthetic.export(
        models.build(architecture), architecture, tmp_path_factory.mktemp(request.param)
    )
    return folder, models.Case(request.param, 1, 11, 13, 77)


@pytest.mark.parametrize("activations", MODES)
def test_fused_against_unfused(default_weights, device, activations):
    folder, case = default_weights
    model = load(folder, device=device, dtype=torch.bfloat16, activations=activations, gemm="cublas")
    inputs = models.step_inputs(model, case)
    surgery.configure(model, fuse=False)
    unfused = run(model, inputs)
    for options in (dict(fuse=True), dict(gemm="triton"), dict(share_quantization=False, mlp_gelu="0")):
        surgery.configure(model, **options)
        assert cosine(run(model, inputs), unfused) >= 0.995, options


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_every_pair_of_modes_with_large_activations(default_weights, device, dtype):
    folder, case = default_weights
    exact, model = (
        load(folder),
        load(folder, device=device, dtype=dtype, gemm="cublas", attention_min_tokens=0),
    )
    reference, inputs = models.step_inputs(exact, case), models.step_inputs(model, case)
    for arguments in (reference, inputs):
        arguments["hidden_states"] *= 30
        arguments["encoder_hidden_states"] *= 10
    for activations in MODES:
        for attention in ATTENTIONS:
            for each in (exact, model):
                surgery.configure(each, activations=activations, attention=attention)
            assert cosine(run(model, inputs), run(exact, reference)) >= 0.995, (activations, attention)


@pytest.mark.parametrize(
    "name",
    [
        *("wan_small_fp8", "wan_small_mixed", "wan_small_awq", "wan_small_fp16", "wan_i2v", "wan_ti2v"),
        *("flux_nvfp4_svdquant", "flux_schnell"),
    ],
)
def test_every_kind_of_source(export, device, name):
    dtype = torch.float16 if "fp16" in name else torch.bfloat16
    exact, model = load(export(name)), load(export(name), device=device, dtype=dtype, gemm="cublas")
    inputs = inputs_of(export(name), device=device, dtype=dtype)
    for activations in MODES:
        for each in (exact, model):
            surgery.configure(each, activations=activations)
        expected = run(exact, inputs_of(export(name)))
        assert cosine(run(model, inputs), expected) >= AGREEMENT[activations], activations


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan_small_mixed", "wan_small_awq", "flux_nvfp4_svdquant", FLUX])
def test_each_linear_on_the_gpu_equals_its_reference(export, name):
    """Given the same input no code flips, so this is far stricter than a whole model's cosine."""
    reference = load(export(name), dtype=torch.bfloat16, gemm="cublas")
    model, rng = copy.deepcopy(reference).cuda(), torch.Generator().manual_seed(0)
    for activations in MODES:
        for each in (reference, model):
            surgery.configure(each, activations=activations)
        for path, linear in reference.named_modules():
            if isinstance(linear, PackedLinear | MergedSlice):
                x = torch.randn(3, 5, linear.in_features, generator=rng).bfloat16()
                assert error(model.get_submodule(path)(x.cuda()), linear(x)) < 0.01, (activations, path)


@pytest.mark.gpu
def test_expanded_weights_and_the_attention_threshold(folder):
    model, inputs = load(folder, **ON_GPU), inputs_of(folder, device="cuda", dtype=torch.bfloat16)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    expected = run(model, inputs)
    surgery.configure(model, weights="expanded", attention="int8")  # these sequences are too short for it
    assert torch.equal(run(model, inputs), expected)
    surgery.configure(model, attention_min_tokens=0)
    assert 0 < error(run(model, inputs), expected) < 0.06


def test_our_16_bit_attention_takes_the_place_of_diffusers(twins, monkeypatch):
    """On the CPU, with the op's reference standing in for the kernel."""
    monkeypatch.setattr("surgery.runtime.binding.why_no_kernel", lambda *_: "")
    surgery.configure(twins.ours, stock_attention=False)
    expected = run(twins.stock, twins.inputs)
    with monkeypatch.context() as patch:
        patch.setattr("surgery.runtime.binding.dispatch_attention_fn", None)
        assert error(run(twins.ours, twins.inputs), expected) < 1e-5
        traced = torch.compile(twins.ours, fullgraph=True, backend="eager")
        assert error(run(traced, twins.inputs), expected) < 1e-5
    monkeypatch.setattr("surgery.engine.run.attend", None)
    for chosen in (sdpa_kernel(SDPBackend.MATH), diffusers.attention_backend("_native_math")):
        with chosen:
            assert error(run(twins.ours, twins.inputs), expected) < 1e-5


def test_intercepting_pytorchs_attention_counts_as_choosing_a_back_end():
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    with torch.device("cpu"):
        assert not attention_override.in_force()
        with Watching():
            assert attention_override.in_force()


@pytest.mark.gpu
def test_our_16_bit_attention_steps_aside_for_a_chosen_back_end(folder, monkeypatch):
    needs_hopper()
    model = load(folder, **ON_GPU, stock_attention=False)
    inputs = inputs_of(folder, device="cuda", dtype=torch.bfloat16)
    ours = [run(model, inputs) for _ in range(3)][-1]  # recorded by now
    assert "attention, hopper kernel" in surgery.explain(model)
    monkeypatch.setattr("surgery.engine.run.attend", lambda *_: pytest.fail("our kernel ran"))
    for chosen in (sdpa_kernel(SDPBackend.MATH), diffusers.attention_backend("_native_math")):
        with chosen:
            assert 0 < error(run(model, inputs), ours) < 0.03
            assert "hopper kernel" not in surgery.explain(model)
    surgery.configure(model, stock_attention=True)
    assert error(run(model, inputs), ours) < 0.03


@pytest.mark.gpu
def test_from_pretrained_then_to_the_gpu(export, tmp_path):
    convert(export(WAN), tmp_path / "out")
    plain = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "out", torch_dtype=torch.bfloat16)
    surgery.configure(plain, gemm="cublas")
    assert "activations: bf16" in surgery.explain(plain)
    direct = surgery.load_transformer(tmp_path / "out", gemm="cublas")
    inputs = inputs_of(export(WAN), device="cuda", dtype=torch.bfloat16)
    assert torch.equal(run(plain.to("cuda"), inputs), run(direct, inputs))
    assert surgery.explain(plain) == surgery.explain(direct)


@pytest.mark.gpu
def test_a_failed_self_test_stops_the_load(export, monkeypatch):

    from surgery.ops import selftest

    def fail(*args):
        raise surgery.KernelError("planted")

    monkeypatch.setattr(selftest, "layers", fail)
    with pytest.raises(surgery.KernelError, match="planted"):
        load(export(WAN), **ON_GPU)
    model = load(export(WAN), **ON_GPU | dict(device="cpu")).cuda()
    with pytest.raises(surgery.KernelError, match="planted"):
        run(model, inputs_of(export(WAN), device="cuda", dtype=torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("tensor", ["bias", "weight_scale_bits", "codes", "expanded"])
def test_a_half_moved_layer_is_refused_before_any_launch(export, tensor):
    weights = "expanded" if HAS_FP8 or tensor == "expanded" else "packed"
    model = load(export(WAN), **ON_GPU | dict(gemm="fixed", weights=weights))
    inputs = inputs_of(export(WAN), device="cuda", dtype=torch.bfloat16)
    expected = [run(model, inputs) for _ in range(4)][-1]
    parameter = model.blocks[1].attn1.to_qkv.get_parameter(tensor)
    parameter.data = parameter.data.cpu()
    with pytest.raises(surgery.KernelError, match="cpu"):
        run(model, inputs)
    parameter.data = parameter.data.cuda()
    assert torch.equal(run(model, inputs), expected)


def test_each_sample_may_have_its_own_rope(export, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    ours, stock = load(export(WAN), device=device, dtype=dtype, activations="bf16"), stock_twin(export(WAN))
    width, rng = stock.blocks[1].norm1.normalized_shape[0], torch.Generator().manual_seed(0)
    x, angles = torch.randn(2, 20, width, generator=rng), torch.randn(2, 20, 1, 64, generator=rng) * 3
    rope = angles.cos().repeat_interleave(2, 3), angles.sin().repeat_interleave(2, 3)
    with torch.no_grad():
        expected = stock.blocks[1].attn1(x, None, None, rope)
        found = ours.blocks[1].attn1(x.to(device, dtype), None, None, tuple(t.to(device) for t in rope))
    assert error(found, expected) < (1e-5 if device == "cpu" else 0.02)
