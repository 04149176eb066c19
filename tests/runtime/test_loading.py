"""The public functions: sources, options, the environment, and what they refuse."""

import json
import subprocess
import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import surgery
from surgery.checkpoint.convert import convert
from surgery.engine.precision import resolve
from surgery.options import DISABLE_FUSION, FUSED_MLP_GELU, Options
from surgery.runtime.loaded import loaded
from tests.runtime.models import FLUX, WAN, error, generate, inputs_of, load, run


@pytest.fixture
def converted(export, tmp_path):
    convert(export(WAN), tmp_path / "out")
    return tmp_path / "out"


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_loads_neither_torch_nor_diffusers():
    python("import sys, surgery; assert not {'torch', 'diffusers'} & set(sys.modules)")


@pytest.mark.parametrize("imports", ["surgery, diffusers", "diffusers.quantizers.auto, surgery"])
def test_from_pretrained_in_either_order_of_imports(converted, imports):
    code = "m = diffusers.AutoModel.from_pretrained(sys.argv[1]); assert 'and fused' in surgery.explain(m)"
    python(f"import sys, {imports}; {code}", converted)


def test_a_plain_pipeline_with_two_experts(export, tmp_path):
    convert(export("wan22_nvfp4"), tmp_path / "out")
    absent = dict(tokenizer=None, text_encoder=None, vae=None)
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", **absent)
    ours = surgery.load_pipeline(export("wan22_nvfp4"), device="cpu", dtype=torch.float32)
    assert type(plain) is type(ours) is diffusers.WanPipeline
    assert type(ours.transformer) is type(ours.transformer_2) is diffusers.WanTransformer3DModel
    assert torch.equal(generate(plain), generate(ours))
    assert surgery.explain(plain).count("activations: bf16 (auto") == 2


@pytest.mark.parametrize("name", ["wan22_nvfp4", "flux_nvfp4"])
def test_options_reach_every_transformer_of_a_pipeline(export, name):
    options = dict(activations="nvfp4", attention="int8", fuse=False)
    pipe = surgery.load_pipeline(export(name), device="cpu", dtype=torch.float16, **options)
    found = [part for key, part in pipe.components.items() if key.startswith("transformer")]
    assert len(found) == 1 + ("wan" in name)
    for model in found:
        assert loaded(model).options == Options(**options)
        assert model.dtype == torch.float16


def test_weights_stay_packed_and_norms_stay_fp32(converted):
    model = diffusers.WanTransformer3DModel.from_pretrained(
        converted, torch_dtype=torch.bfloat16, device_map={"": "cpu"}
    )
    stored = sum(
        tensor.nbytes for path in converted.glob("*.safetensors") for tensor in load_file(path).values()
    )
    assert sum(tensor.nbytes for tensor in model.parameters()) == stored
    assert model.dtype == torch.bfloat16
    assert model.blocks[1].norm2.weight.dtype == torch.float32


def test_a_source_is_converted_once(export, tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path))
    stamps = []
    for _ in range(2):
        load(export(WAN))
        stamps.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")})
    assert stamps[0] and stamps[0] == stamps[1]


def test_an_edited_checkpoint_fails_at_load(converted):
    path = next(converted.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["blocks.1.ffn_in_scale_bits"] += 1
    save_file(tensors, path)
    for loader in (load, diffusers.WanTransformer3DModel.from_pretrained):
        with pytest.raises(surgery.CheckpointError, match="ffn_in_scale_bits"):
            loader(converted)


def test_a_newer_format_is_refused(converted):
    config = json.loads((converted / "config.json").read_text())
    config["quantization_config"] |= {"format_version": 99, "min_reader": "9.0"}
    (converted / "config.json").write_text(json.dumps(config))
    with pytest.raises(surgery.CheckpointError, match=r"dit-surgery 9\.0"):
        load(converted)


def test_another_architecture_is_refused(converted):
    with pytest.raises(surgery.CheckpointError, match="disagree on the block"):
        diffusers.WanTransformer3DModel.from_pretrained(converted, num_layers=9)


def test_wrong_kinds_of_argument(export):
    with pytest.raises(surgery.CheckpointError, match="load_transformer"):
        surgery.load_pipeline(export(WAN), device="cpu")
    with pytest.raises(surgery.CheckpointError, match="transformer_3"):
        load(export("wan22_nvfp4"), "transformer_3")
    with pytest.raises(ValueError, match="not a transformer loaded"):
        surgery.explain(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(activations="int4"), "'auto', 'nvfp4', 'fp8', 'bf16'"),
        (dict(attention=None), "'bf16', 'fp8', 'int8'"),
        (dict(gemm="cutlass"), "'auto', 'cublas', 'triton', 'fixed'"),
        (dict(mlp_gelu="both"), "'full', 'single', 'dual', '1', '0'"),
        (dict(weights="dense"), "'packed', 'expanded'"),
        (dict(weights="expanded", activations="nvfp4"), "only 'fp8' mode"),
        (dict(fuse="no"), "True, False"),
        (dict(attention_min_tokens=-1), "whole number"),
        (dict(attention_exempt=[1]), "list of block names"),
        (dict(attention_exempt=["blocks.77"]), "matches none"),
        (dict(attention="fp8"), "surgery quantize"),
        (dict(activation="fp8"), "no option 'activation'"),
    ],
)
def test_bad_options_name_the_choices_and_change_nothing(export, options, message):
    with pytest.raises(ValueError, match=message):
        load(export(WAN), **options)
    model = load(export(WAN))
    report = surgery.explain(model)
    with pytest.raises(ValueError, match=message):
        surgery.configure(model, **dict(share_quantization=False, mlp_gelu="0") | options)
    assert surgery.explain(model) == report


@pytest.mark.parametrize(
    "options", [dict(device="gpu"), dict(device="meta"), dict(device=99), dict(dtype="bf16")]
)
def test_bad_devices_and_dtypes_are_refused_before_the_source_is_read(options):
    with pytest.raises(surgery.OptionError):
        load("no such folder", **options)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((8, 0), "bf16"),
        ((8, 6), "bf16"),
        ((8, 9), "fp8"),
        ((9, 0), "fp8"),
        ((10, 0), "nvfp4"),
        ((12, 1), "nvfp4"),
    ],
)
def test_auto_follows_the_gpu(monkeypatch, capability, expected):
    answers = dict(is_available=True, device_count=1, get_device_name="It")
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    monkeypatch.setattr("surgery.cuda.driver.capability", lambda device: 10 * capability[0] + capability[1])
    gpu = torch.device("cuda")
    assert resolve(gpu, torch.bfloat16, "auto") == expected
    with pytest.raises(ValueError, match="float32 is for the CPU"):
        resolve(gpu, torch.float32, "auto")
    if expected == "bf16":
        with pytest.raises(ValueError, match="no FP8"):
            resolve(gpu, torch.bfloat16, "fp8")


@pytest.mark.parametrize("name", DISABLE_FUSION)
def test_the_kill_switch(converted, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert "quantized, unfused" in surgery.explain(diffusers.WanTransformer3DModel.from_pretrained(converted))
    assert "quantized and fused" in surgery.explain(load(converted, fuse=True))
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=name):
        load(converted)


@pytest.mark.parametrize("name", FUSED_MLP_GELU)
def test_mlp_gelu_from_the_environment(converted, monkeypatch, name):
    monkeypatch.setenv(name, "Dual")
    assert Options.at_load().mlp_gelu == "dual"
    monkeypatch.setenv(name, "2")
    with pytest.raises(ValueError, match=name):
        load(converted)
    assert loaded(load(converted, mlp_gelu="SINGLE")).options.mlp_gelu == "single"


def test_our_environment_names_win(monkeypatch):
    for names, values in ((DISABLE_FUSION, "01"), (FUSED_MLP_GELU, ("dual", "0"))):
        for name, value in zip(names, values, strict=True):
            monkeypatch.setenv(name, value)
    assert Options.at_load() == Options(fuse=True, mlp_gelu="dual")


def test_exempt_and_ignored_blocks_keep_16_bit_attention(export):
    for name, exempt in ((WAN, "blocks.1"), (FLUX, ["*_blocks.?"])):
        model, inputs = load(export(name)), inputs_of(export(name))
        exact = run(model, inputs)
        surgery.configure(model, attention="int8", attention_min_tokens=10**6)  # which the CPU ignores
        assert error(run(model, inputs), exact) > 1e-4
        surgery.configure(model, attention_exempt=exempt)
        assert torch.equal(run(model, inputs), exact)
        assert "listed in attention_exempt" in surgery.explain(model)
