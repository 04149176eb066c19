"""`quantize`'s formats and searches, judged by the bytes that ModelOpt exports."""

import pytest
import torch
from safetensors.torch import load_file

import surgery
from surgery.checkpoint import choice
from surgery.checkpoint.check import check
from surgery.cli import arguments, main
from surgery.errors import OptionError
from surgery.quantize import method
from surgery.quantize.inputs import BAND_ROWS, watch_inputs
from surgery.quantize.layers import choose_layers
from tests.project import calibrated_quality
from tests.support import generic, pipelines
from tests.support.readback import E2M1, decode_weight, tensors_below

WEIGHTS = "diffusion_pytorch_model.safetensors"
ATTENTION = "transformer_blocks.0.attn"
LAYERS = [f"{ATTENTION}.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0")]
ROWS = 8  # of each layer, for the slow oracle


def without_ties(device):
    """BF16 weights often lie halfway between two codes, where the last bit of a division decides."""
    model, rng = pipelines.generic_model("sd3").float(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + 0.01 * torch.randn(weight.shape, generator=rng)
    return model.to(device)


def call_of(model):
    return {name: x.to(model.device) for name, x in generic.inputs("sd3", dtype=model.dtype).items()}


def calibrated(model, folder, **options):
    """The export's tensors, with only one attention's image projections quantized."""
    pipe = pipelines.ForwardPipeline(model)
    others = [name for name in choose_layers(pipe, None, [])["transformer"] if name not in LAYERS]
    calls = [{"transformer": call_of(model)}]
    surgery.quantize_pipeline(pipe, folder / "out", calls, ignore=others, keep_export=True, **options)
    return load_file(folder / "out.modelopt/transformer" / WEIGHTS)


def inputs_of(model):
    seen = {}
    for name in LAYERS:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0].flatten(0, -2).double()})
        )
    generic.outputs(model, call_of(model))
    return seen


def block_errors(error, x):
    """For `[..., blocks, 16]`: squared, or with inputs `x`, the damped error in the output."""
    plain = error.square().sum(-1)
    if x is None:
        return plain
    x = x.unflatten(1, (-1, 16))
    output = torch.einsum("...bi,tbi->...bt", error, x).square().mean(-1)
    return output / x.square().mean((0, 2)) + 0.01 * plain


@pytest.mark.parametrize("algorithm", ["max", "mse", None])
def test_the_export_holds_the_best_scale_of_every_block(algorithm, device, tmp_path):
    pytest.importorskip("modelopt")
    stock = without_ties(device)
    seen = inputs_of(stock)
    tensors = calibrated(without_ties(device), tmp_path, algorithm=algorithm)
    assert len({tensors[f"{name}.weight_scale_2"].item() for name in LAYERS[:3]}) == 1

    every_scale = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    for name in LAYERS:
        weight, own = stock.get_submodule(name).weight.detach().cpu(), tensors_below(name, tensors)
        blocks = weight[:ROWS].double().unflatten(1, (-1, 16))
        x = None if algorithm else seen[name].cpu()
        exported = decode_weight(own, *weight.shape, swizzled=False)[:ROWS].view_as(blocks)
        grids = (every_scale[:, None] * own["weight_scale_2"] * E2M1).view(-1, 1, 1, 1, 16)
        misses = blocks[..., None] - grids
        candidates = misses.gather(-1, misses.abs().argmin(-1, keepdim=True))[..., 0]
        excess = block_errors(blocks - exported, x).sum() / block_errors(candidates, x).amin(0).sum()
        if algorithm == "max":
            assert excess > 1.1, name
        else:
            assert excess.item() == pytest.approx(1, abs=1e-3), name


def test_weights_whose_inputs_were_idle_survive_the_search(tmp_path):
    model = pipelines.generic_model("sd3")
    for tensor in model.get_submodule(ATTENTION).to_v.parameters():
        tensor.data[:16] = 0
    for tensor in model.get_submodule(ATTENTION).add_v_proj.parameters():
        tensor.data[:16] = 0
    assert not inputs_of(model)[LAYERS[-1]][:, :16].any()
    weight = model.get_submodule(LAYERS[-1]).weight.detach().float()
    exported = decode_weight(tensors_below(LAYERS[-1], calibrated(model, tmp_path)), *weight.shape, False)
    assert (exported - weight)[:, :16].norm() < 0.1 * weight[:, :16].norm()


def test_hessians_sum_over_every_call_and_band():
    layer, x = torch.nn.Linear(32, 1), torch.randn(2, BAND_ROWS + 5, 32, generator=torch.manual_seed(0))
    with watch_inputs([layer], with_hessians=True) as inputs:
        for sample in x:
            layer(sample)
    layer(x)
    blocks = x.double().reshape(-1, 2, 16)
    expected = torch.einsum("tbi,tbj->bij", blocks, blocks)
    assert (inputs.hessians[layer] - expected).norm() < 1e-5 * expected.norm()


def test_fp8_serves_a_class_without_a_recipe(tmp_path):
    tensors = calibrated(pipelines.generic_model("sd3"), tmp_path, format="fp8")
    stock = pipelines.generic_model("sd3")
    for name, x in inputs_of(stock).items():
        own, weight = tensors_below(name, tensors), stock.get_submodule(name).weight.float()
        assert own["weight"].dtype == torch.float8_e4m3fn
        assert own["input_scale"].item() * 448 == pytest.approx(x.abs().max().item())
        assert (decode_weight(own, *weight.shape, False) - weight).norm() < 0.03 * weight.norm()


def test_the_command_writes_fp8_for_every_block(tmp_path):
    pipelines.wan_pipeline(blocks=1).save_pretrained(tmp_path / "src")
    (tmp_path / "prompts.txt").write_text("a red ball\n")
    command = ["quantize", tmp_path / "src", tmp_path / "out", "--prompts", tmp_path / "prompts.txt"]
    flags = "--format fp8 --steps 4 --height 16 --width 16 --frames 1 --guidance 1 --device cpu"
    assert main([*map(str, command), *flags.split()]) == 0
    report = check(tmp_path / "out")
    assert not report.findings and len(report.transformers) == 2
    for expert in report.transformers:
        assert len(expert.plan.layers) == 7
        assert all(x.format == "fp8" and x.calibrated and x.quantize_input for x in expert.plan.layers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(format="int4"), "not one of 'nvfp4', 'fp8'"),
        (dict(algorithm="awq"), "no algorithm 'awq'"),
        (dict(format="fp8", algorithm="hessian"), "fp8 has no algorithm 'hessian'. It takes 'max'"),
    ],
)
def test_a_method_that_does_not_exist_is_refused_first(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        surgery.quantize_pipeline(None, tmp_path / "out", ["a red ball"], **options)


def test_the_flags_offer_what_the_functions_take():
    assert set(arguments.FORMATS) == set(method.ALGORITHMS) == set(choice.FORMATS)
    assert method.ALGORITHMS["nvfp4"] == arguments.ALGORITHMS


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "least"), [("nvfp4", 36), ("fp8", 40)])
def test_calibrated_quality(format, least, tmp_path):
    pytest.importorskip("modelopt")
    assert calibrated_quality.psnr(format, None, "cuda", tmp_path) >= least
