"""`quantize` on classes other than Wan and FLUX.1, with a recipe or without."""

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import surgery
from surgery.checkpoint.check import check
from surgery.checkpoint.model.names import block_of
from surgery.cli import main
from surgery.errors import OptionError, SurgeryError
from surgery.quantize.layers import choose_layers
from tests.support import families, generic, pipelines
from tests.support.pipelines import ForwardPipeline, generic_model

WEIGHTS = "diffusion_pytorch_model.safetensors"
# For each class: its lists of blocks, the linears in them that NVFP4 cannot hold, and a self-attention.
STRUCTURE = {
    "ltx2": (["transformer_blocks"], (), "transformer_blocks.0.attn1"),
    "hunyuan_video15": (["transformer_blocks"], (), "transformer_blocks.0.attn"),
    "qwen_image21_generic": (["transformer_blocks"], (), "transformer_blocks.0.attn"),
    "z_image_generic": (["noise_refiner", "context_refiner", "layers"], ("w2",), "layers.0.attention"),
    "flux2_generic": (["transformer_blocks", "single_transformer_blocks"], (), "transformer_blocks.0.attn"),
    "sd3": (["transformer_blocks"], (), "transformer_blocks.0.attn"),
    "pixart": (["transformer_blocks"], (), "transformer_blocks.0.attn1"),
    "wan_vace_generic": (["blocks", "vace_blocks"], (), "vace_blocks.0.attn1"),
}


def packed(folder):
    keys = load_file(folder / WEIGHTS)
    return {key.removesuffix(".weight_scale_2") for key in keys if key.endswith(".weight_scale_2")}


def linears_in(model, lists):
    modules = model.named_modules()
    return {name for name, m in modules if isinstance(m, torch.nn.Linear) and name.split(".")[0] in lists}


def forward_call(name, **changes):
    dtype = getattr(torch, generic.MODELS[name].dtype)
    return {"transformer": generic.inputs(name, dtype=dtype) | changes}


def quantize(pipe, folder, *calls, **options):
    """The report, and ModelOpt's export."""
    report = surgery.quantize_pipeline(pipe, folder / "out", calls, keep_export=True, **options)
    assert check(folder / "out").ok
    return report, folder / "out.modelopt"


@pytest.mark.parametrize("name", STRUCTURE)
def test_the_blocks_of_any_class_are_quantized(name, tmp_path):
    lists, too_narrow, attention = STRUCTURE[name]
    model, call = generic_model(name), forward_call(name)
    expected = {layer for layer in linears_in(model, lists) if not layer.endswith(too_narrow)}
    largest = max(model.get_submodule(f"{attention}.to_{part}").weight.abs().max().item() for part in "qkv")
    stock = generic.outputs(model, call["transformer"])

    _, export = quantize(ForwardPipeline(model), tmp_path, call)
    assert packed(export / "transformer") == expected
    # Left to itself, ModelOpt merges these for few classes, and raises for Qwen-Image 2.1.
    tensors = load_file(export / "transformer" / WEIGHTS)
    for part in "qkv":
        assert tensors[f"{attention}.to_{part}.weight_scale_2"].item() * 2688 == pytest.approx(largest)
    ours = generic.outputs(generic.stock_twin(export / "transformer"), generic.inputs(name))
    assert (ours - stock).norm() < 0.2 * stock.norm()


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("flux2_dev", "nvfp4"),
        ("z_image", "nvfp4"),
        ("qwen_image_edit", "nvfp4"),
        ("krea2", "nvfp4"),
        ("minimax_h3", "fp8"),
        ("wan_vace", "fp8"),
        ("wan_animate", "fp8"),
        ("skyreels_v2", "nvfp4"),
        ("chronoedit", "fp8"),
    ],
)
def test_a_fused_family_is_calibrated_into_fused_sites(name, format, tmp_path):
    model, call = generic_model(name), {"transformer": families.inputs(name, dtype=torch.bfloat16)}
    stock = generic.outputs(model, call["transformer"])
    report, export = quantize(ForwardPipeline(model), tmp_path, call, format=format, algorithm="max")
    plan = report.transformers[0].plan
    unfused = {site.role for site in plan.sites if site.fused != site.consumers}
    assert plan.sites and unfused == ({"modulation", "ff_hidden"} if name == "z_image" else set())
    assert all(block_of(layer.name, plan.blocks) and layer.calibrated for layer in plan.layers)
    assert any(len({part.name for part in layer.segments}) >= 3 for layer in plan.layers)
    ours = generic.outputs(generic.stock_twin(export / "transformer"), families.inputs(name))
    assert (ours - stock).norm() < 0.25 * stock.norm()


def test_only_linears_that_share_an_input_share_scales(tmp_path):
    _, export = quantize(ForwardPipeline(generic_model("pixart")), tmp_path, forward_call("pixart"))
    tensors = load_file(export / "transformer" / WEIGHTS)
    for scale in ("input_scale", "weight_scale_2"):
        q, k, v = (tensors[f"transformer_blocks.0.attn2.to_{part}.{scale}"] for part in "qkv")
        assert q != k and k == v
    assert tensors["transformer_blocks.0.attn2.q_bmm_quantizer._amax"] > 0


def test_linears_that_calibration_does_not_reach_are_spared_and_named(tmp_path):
    model = generic_model("ltx2")
    layers = linears_in(model, ["transformer_blocks"])
    between = {name for name in layers if "audio_to_video" in name or "video_to_audio" in name}
    report, export = quantize(ForwardPipeline(model), tmp_path, forward_call("ltx2", isolate_modalities=True))
    assert between and packed(export / "transformer") == layers - between
    warned = {finding.tensor for finding in report.findings if "no range" in finding.cause}
    assert warned == {f"transformer.{name}" for name in between}


def test_a_linear_that_only_sees_zeros_is_spared(tmp_path):
    model = generic_model("qwen_image21_generic")
    model.transformer_blocks[0].attn.to_v.weight.data.zero_()
    report, export = quantize(ForwardPipeline(model), tmp_path, forward_call("qwen_image21_generic"))
    spared = {"transformer_blocks.0.attn.to_v", "transformer_blocks.0.attn.to_out.0"}
    assert packed(export / "transformer") == linears_in(model, ["transformer_blocks"]) - spared
    assert sum("no range" in finding.cause for finding in report.findings) == 2


def test_an_overflow_during_calibration_is_named(tmp_path):
    call = forward_call("sd3")
    call["transformer"]["hidden_states"][0, 0, 0, 0] = float("inf")
    with pytest.raises(SurgeryError, match="Call 1 met values that are not finite"):
        quantize(ForwardPipeline(generic_model("sd3")), tmp_path, call)
    assert not list(tmp_path.iterdir())


def test_the_command_quantizes_a_transformer_and_its_controlnet(tmp_path, capsys):
    pipe = pipelines.flux_controlnet_pipeline()
    pipe.save_pretrained(tmp_path / "src")
    (tmp_path / "prompts.txt").write_text("a red ball\n")
    Image.linear_gradient("L").save(tmp_path / "edges.png")
    command = ["quantize", tmp_path / "src", tmp_path / "out", "--prompts", tmp_path / "prompts.txt"]
    command += ["--steps", 2, "--height", 16, "--width", 16, "--device", "cpu", "--keep-export"]
    assert main(list(map(str, command))) == 2
    assert "needs --control-image" in capsys.readouterr().err
    assert main(list(map(str, [*command, "--control-image", tmp_path / "edges.png"]))) == 0

    report = check(tmp_path / "out")
    assert report.ok and {summary.name for summary in report.transformers} == {"transformer", "controlnet"}
    for component in ("transformer", "controlnet"):
        blocks = linears_in(getattr(pipe, component), ["transformer_blocks", "single_transformer_blocks"])
        assert packed(tmp_path / "out.modelopt" / component) == blocks


def test_a_controlnet_is_saved_without_what_it_borrows(tmp_path):
    model = generic_model("z_image_generic")
    config = {key: value for key, value in model.config.items() if key in ("dim", "n_heads", "n_kv_heads")}
    config |= dict(control_layers_places=[0], control_refiner_layers_places=[0], control_in_dim=16)
    controlnet = diffusers.ZImageControlNetModel(**config, n_refiner_layers=1).eval().bfloat16()
    own = set(controlnet.state_dict())
    controlnet = controlnet.from_transformer(controlnet, model)  # as Z-Image's pipeline does
    call = forward_call("z_image_generic")
    call["controlnet"] = call["transformer"] | dict(control_context=call["transformer"]["x"])

    _, export = quantize(ForwardPipeline(model, controlnet), tmp_path, call)
    assert {
        key for key in load_file(export / "controlnet" / WEIGHTS) if key.endswith((".weight", ".bias"))
    } == own
    assert "control_layers.0.attention.to_q" in packed(export / "controlnet")
    assert "noise_refiner.0.attention.to_q" in packed(export / "transformer")


def test_a_pattern_may_name_its_component():
    pipe = pipelines.flux_controlnet_pipeline()
    whole = choose_layers(pipe, None, [])
    assert choose_layers(pipe, None, ["controlnet"]) == {"transformer": whole["transformer"]}
    single = [name for name in whole["controlnet"] if name.startswith("single")]
    assert choose_layers(pipe, None, ["controlnet.transformer_blocks"]) == whole | {"controlnet": single}
    assert choose_layers(pipe, None, ["transformer*"])["controlnet"] == single
    with pytest.raises(OptionError, match="Every model of the pipeline is ignored"):
        choose_layers(pipe, None, ["controlnet", "transformer"])
    with pytest.raises(OptionError, match="does not describe a FluxControlNetModel"):
        choose_layers(pipe, "flux", [])


def custom_class():
    class SD3Transformer2DModel(diffusers.SD3Transformer2DModel):
        pass

    return ForwardPipeline(SD3Transformer2DModel(**generic.MODELS["sd3"].config))


def custom_pipeline():
    class OwnPipeline(diffusers.DiffusionPipeline):
        def __init__(self, transformer):
            self.register_modules(transformer=transformer)

    return OwnPipeline(generic_model("sd3"))


def merged_projections():
    model = generic_model("sd3")
    model.fuse_qkv_projections()
    return ForwardPipeline(model)


def unet():
    blocks = dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(32,))
    return diffusers.UNet2DModel(**blocks)


def two_controlnets():
    both = diffusers.FluxMultiControlNetModel([generic_model("flux_controlnet")] * 2)
    return ForwardPipeline(generic_model("sd3"), both)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (custom_class, "Custom code cannot be quantized"),
        (custom_pipeline, "OwnPipeline derives from none of diffusers' pipelines"),
        (merged_projections, "without merged projections"),
        (lambda: ForwardPipeline(unet()), "UNet2DModel, which is no transformer"),
        (
            lambda: diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()),
            "DDPMPipeline has no transformer",
        ),
        (two_controlnets, "one ControlNet at a time"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_refused(tmp_path, build, message):
    with pytest.raises(OptionError, match=message):
        surgery.quantize_pipeline(build(), tmp_path / "out", ["a red ball"])
    assert not list(tmp_path.iterdir())
