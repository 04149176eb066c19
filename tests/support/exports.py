"""Makes tiny checkpoints with the real ModelOpt calibrator and exporter, on the CPU.

    python -m tests.support.exports OUT [NAME ...]

For a model of tests/support/generic.py or families.py, OUT/NAME holds only what ModelOpt wrote.
For Wan and FLUX it also holds `fixture.json` (the spec and versions), and
`expected.safetensors`, whose keys are, for each transformer C:

    C.input.<argument>         one forward call that calibration did not see
    C.output.unquantized       the model before quantization, in its load dtype
    C.output.fakequant         ModelOpt's modules before the export merges q/k/v weight scales
    C.output.fakequant_merged  the same after that merge, which is what the files hold
    C.output.readback_fp32     stock diffusers in FP32 on what `readback` decodes from the files
    C.probe.<layer>.input, .input_qdq, .weight_qdq
                               one quantized linear, as `fakequant_merged` saw it

Tests reach these through the `export` fixture.
"""

import argparse
import contextlib
import copy
import dataclasses
import json
import re
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
from diffusers.models.attention_processor import Attention
from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
from modelopt.torch.opt.config_loader import load_config
from modelopt.torch.quantization import tensor_quant
from modelopt.torch.quantization.nn import QuantModuleRegistry
from modelopt.torch.quantization.nn.modules import quant_conv
from safetensors.torch import save_file

from tests.support import families, generic
from tests.support.readback import read_back, round_nvfp4
from tests.support.tiny import Spec, bare_pipeline, build_model, flux, make_inputs, wan


def small_wan(**rest):
    """One model in many layouts. Its FFN is no multiple of 64 wide, so padding shows."""
    return wan(30, heads=1, layers=3, ffn=336, **rest)


BARE = generic.MODELS | families.MODELS
HEADER = dict(enable_layerwise_quant_metadata=True)
SWIZZLE = dict(enable_swizzle_layout=True)
SHARDS = dict(max_shard_size="80KB")  # small enough to split a layer's tensors between two files
IMAGE_BRANCH = dict(in_channels=36, image_dim=32, added_kv_proj_dim=256)
SPECS = {
    "wan22_nvfp4": wan(1, 1, 5, 384, experts=2, pipeline=dict(boundary_ratio=0.875)),
    "wan21_nvfp4": wan(3, 2, 4, 512),
    # Wan takes the last 512 context tokens for text, whatever it was given.
    "wan_i2v": wan(5, 2, 3, 512, IMAGE_BRANCH, dict(text=512, image=17)),
    "wan_ti2v": wan(6, 2, 3, 512, dict(in_channels=48, out_channels=48), dict(batch=2, per_token_time=True)),
    "flux_nvfp4": flux(10, 2, 2, 2, pipeline={}),
    "flux_nvfp4_fp8attn": flux(10, 2, 2, 2, fp8_attention=True),
    "flux_nvfp4_svdquant": flux(12, 1, 1, 1, algorithm=dict(method="svdquant", lowrank=16)),
    "flux_nvfp4_swizzled": flux(13, 1, 1, 1, export=SWIZZLE),
    "flux_schnell": flux(14, 1, 1, 1, guidance=False),
    "wan_small_nvfp4": small_wan(),
    "wan_small_sharded": small_wan(export=SHARDS),
    "wan_small_sharded_swizzled": small_wan(export=SWIZZLE | SHARDS),
    "wan_small_header": small_wan(export=HEADER),
    "wan_small_padded": small_wan(export=dict(padding_strategy="row_col")),
    "wan_small_swizzled": small_wan(export=SWIZZLE | HEADER | dict(padding_strategy="row")),
    "wan_small_awq": small_wan(algorithm="awq_lite"),
    "wan_small_mixed": small_wan(fp8_layers="*attn2*"),
    "wan_small_fp16": small_wan(dtype="float16"),
    "wan_small_fp8": small_wan(preset="fp8"),
    "wan_small_fp8attn": small_wan(
        preset="nvfp4_fp8_mha", fp8_attention=True, export=dict(export_attention_quantizers=True)
    ),
}


def allow_cpu():
    """Stand in for ModelOpt's NVFP4 fake-quantization op, which needs CUDA.

    Max calibration and the export never call it, so those files are ModelOpt's own bytes.
    AWQ and SVDQuant call it while they search.
    """

    def stand_in(inputs, block_size, amax, *_):
        assert block_size == 16
        return round_nvfp4(inputs, amax.float().amax() / (6 * 448))

    tensor_quant.dynamic_block_quantize_op = stand_in
    # A Conv3d that the NVFP4 rule once matched takes a CUDA kernel even when disabled.
    quant_conv._QuantConv3d._should_use_implicit_gemm = lambda self: False


def calibrate(model, spec, forward_loop):
    """Follow NVIDIA's example: apply a preset to everything, then switch off what is spared."""
    preset = load_config(f"configs/ptq/presets/diffusers/{spec.preset}", schema_type=mtq.QuantizeConfig)
    config = preset.model_dump(exclude_unset=True) | {"algorithm": spec.algorithm}
    if spec.fp8_layers:
        config["quant_cfg"] += [
            {
                "quantizer_name": f"{spec.fp8_layers}{role}_quantizer",
                "cfg": {"num_bits": (4, 3), "axis": None},
            }
            for role in ("weight", "input")
        ]
    if spec.algorithm != "max":  # the others rewrite weights, so they must not see spared layers
        config["quant_cfg"] += [{"quantizer_name": f"{name}.*", "enable": False} for name in spec.keep]
    mtq.quantize(model, config, forward_loop)

    # No checkpoint records the softmax and output quantizers, so no expected output may use them.
    unused = r"(softmax|bmm2_output)_quantizer$" + ("" if spec.fp8_attention else r"|_bmm_quantizer$")
    spared = tuple(f"{name}." for name in spec.keep)
    mtq.disable_quantizer(model, lambda name: name.startswith(spared) or bool(re.search(unused, name)))


def with_merged_scales(model):
    twin = copy.deepcopy(model)
    unified_export_hf._fuse_qkv_linears_diffusion(twin)
    return twin


def quantize_and_record(spec, seed):
    """A calibrated model, the inputs of one call, and what that call gave at each stage."""
    model, inputs = build_model(spec, seed), make_inputs(spec, 1000 * seed + 999)
    record = {f"input.{name}": value for name, value in inputs.items()}
    record["output.unquantized"] = model(**inputs).sample
    calibrate(model, spec, lambda m: [m(**make_inputs(spec, 1000 * seed + step)) for step in range(8)])
    record["output.fakequant"] = model(**inputs).sample

    twin = with_merged_scales(model)
    keys = ((name, layer) for name, layer in twin.named_modules() if name.endswith("to_k"))
    name, layer = next(pair for pair in keys if pair[1].weight_quantizer.is_enabled)
    record[f"probe.{name}.weight_qdq"] = layer.weight_quantizer(layer.weight)

    def probe(_, args, result):
        record[f"probe.{name}.input"] = args[0][:1, :16]
        record[f"probe.{name}.input_qdq"] = result[:1, :16]

    layer.input_quantizer.register_forward_hook(probe)
    record["output.fakequant_merged"] = twin(**inputs).sample
    return model, inputs, record, name


@torch.no_grad()
def make(spec, target):
    parts = ("transformer", "transformer_2")[: spec.experts]
    made = {part: quantize_and_record(spec, spec.seed + index) for index, part in enumerate(parts)}
    models = {part: made[part][0] for part in parts}
    bare = spec.pipeline is None
    whole = models["transformer"] if bare else bare_pipeline(spec.family, **models, **spec.pipeline)
    export_hf_checkpoint(whole, export_dir=target, **spec.export)

    expected = {}
    for part, (_, inputs, record, probed) in made.items():
        decoded, record["output.readback_fp32"] = read_back(
            target if bare else target / part,
            inputs,
            swizzled=spec.export.get("enable_swizzle_layout", False),
            fp8_attention=spec.fp8_attention,
        )
        ours, theirs = decoded.get_submodule(probed).weight, record[f"probe.{probed}.weight_qdq"]
        cosine = torch.cosine_similarity(ours.double().flatten(), theirs.double().flatten(), 0)
        assert cosine > 0.9999, f"{probed} does not decode to ModelOpt's weight"
        expected |= {f"{part}.{key}": value.contiguous().clone() for key, value in record.items()}
    save_file(expected, target / "expected.safetensors")
    versions = {name: version(name) for name in ("nvidia-modelopt", "diffusers", "torch")}
    notes = {"recipe": dataclasses.asdict(spec), "versions": versions}
    (target / "fixture.json").write_text(json.dumps(notes, indent=1) + "\n")


@torch.no_grad()
def make_bare(name, target):
    spec = BARE[name]
    model = build_model(spec, spec.seed)
    calls = [spec.call(dtype=getattr(torch, spec.dtype), seed=seed) for seed in (1, 2)]
    # The preset would take convolutions and embeddings too. NVFP4 needs whole blocks of 16 along K.
    spared = [
        layer
        for layer, module in model.named_modules()
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d | torch.nn.Embedding)
        or getattr(module, "in_features", 0) % 16
    ]
    preset = "nvfp4_fp8_mha" if spec.fp8_attention else "nvfp4"
    recipe = Spec("", 0, {}, {}, [*spec.keep, *spared], preset, fp8_attention=spec.fp8_attention)
    calibrate(model, recipe, lambda m: [m(**call) for call in calls])
    weights = {
        layer: round_nvfp4(module.weight.float(), module.weight_quantizer.amax.float() / (6 * 448))
        for layer, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module.weight_quantizer.is_enabled
    }
    # ModelOpt runs a dummy call to merge the scales of q, k and v. Where it has none for a class, the
    # scales stay apart, as users have them. For Qwen-Image 2.1 it raises, so that one gets a real call.
    real_call = mock.patch.object(
        unified_export_hf, "generate_diffusion_dummy_forward_fn", lambda m: lambda: m(**calls[0])
    )
    with real_call if name.startswith("qwen_image21") else contextlib.nullcontext():
        export_hf_checkpoint(model, export_dir=target, export_attention_quantizers=spec.fp8_attention)

    twin = generic.stock_twin(target)
    for layer, weight in weights.items():
        cosine = torch.cosine_similarity(twin.get_submodule(layer).weight.flatten(), weight.flatten(), 0)
        assert cosine > 0.99, f"{layer} of {name} does not decode to the weight that was quantized"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, metavar="OUT")
    known = [*SPECS, *BARE]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(known)}")
    parser.add_argument(
        "--unless-in", nargs="*", type=Path, default=[], metavar="FOLDER", help="skip what these have"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no such export: {', '.join(sorted(unknown))}")
    if Attention not in QuantModuleRegistry:
        raise SystemExit("ModelOpt's diffusers plugin did not load; it needs the onnx package")
    torch.set_num_threads(1)  # so that sums do not depend on the core count
    allow_cpu()
    for name in args.names or known:
        if any((folder / name).is_dir() for folder in (args.out, *args.unless_in)):
            continue
        args.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=args.out.resolve()) as work:
            if name in SPECS:
                make(SPECS[name], Path(work, name))
            else:
                make_bare(name, Path(work, name))
            Path(work, name).rename(args.out / name)


if __name__ == "__main__":
    main()
