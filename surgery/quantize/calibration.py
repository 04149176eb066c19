"""Runs a pipeline's calls under ModelOpt's quantizers, which record the range of every input."""

import contextlib
import importlib.util
import io
from typing import Any

import diffusers
import torch
from torch import nn
from tqdm.auto import tqdm

from surgery.errors import OptionError, SurgeryError
from surgery.formats import BLOCK
from surgery.quantize.inputs import watch_inputs
from surgery.quantize.method import Method
from surgery.quantize.scales import search_block_scales, share_scales

NVFP4: dict[str, Any] = {
    "num_bits": (2, 1),
    "block_sizes": {-1: BLOCK, "type": "dynamic", "scale_bits": (4, 3)},
}
E4M3: dict[str, Any] = {"num_bits": (4, 3), "axis": None}
QUANTIZERS = {"nvfp4": NVFP4, "fp8": E4M3}


def require_modelopt() -> None:
    # Without onnx, ModelOpt silently leaves attention uncalibrated.
    if missing := [name for name in ("modelopt", "onnx") if importlib.util.find_spec(name) is None]:
        raise SurgeryError(
            f"Quantizing needs nvidia-modelopt and onnx, and {missing[0]} is not installed. "
            'In a clone of dit-surgery, run: pip install ".[quantize]"'
        )
    if not hasattr(torch.jit, "script"):
        raise SurgeryError(
            f"nvidia-modelopt cannot be imported with torch {torch.__version__}, which has no "
            'torch.jit.script. In a clone of dit-surgery, pip install ".[quantize]" installs an older torch.'
        )


def calibrate(
    pipe: Any, layers: dict[str, list[str]], calls: list[dict[str, Any]], seed: int, method: Method
) -> list[str]:
    """Runs every step unquantized while the ranges are recorded, as NVIDIA's example does, then sets scales.

    Returns the linears that are left unquantized for want of a range, as `component.name`.
    """
    import modelopt.torch.quantization as mtq
    import modelopt.torch.quantization.plugins.diffusion.diffusers  # noqa: F401  ModelOpt hides its failure

    models = nn.ModuleDict({component: getattr(pipe, component) for component in layers})
    linears = {
        f"{component}.{name}": models[component].get_submodule(name)
        for component, names in layers.items()
        for name in names
    }
    # Layers are named one by one: a wildcard would also give a Conv3d a rule that needs CUDA.
    own = {name: [f"{name}.{role}_quantizer" for role in ("weight", "input")] for name in linears}
    parents = (name.rpartition(".") for name in linears)
    attention = {
        parent: [f"{parent}.{part}_bmm_quantizer" for part in "qkv"]
        for parent, _, leaf in parents
        if leaf.startswith("to_q")
    }
    rules = [
        {"quantizer_name": quantizer, "cfg": number_format}
        for owners, number_format in ((own, QUANTIZERS[method.format]), (attention, E4M3))
        for names in owners.values()
        for quantizer in names
    ]
    config = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *rules], "algorithm": "max"}
    watch = watch_inputs(linears.values(), with_hessians=method.algorithm == "hessian")
    with watch as inputs, contextlib.redirect_stdout(io.StringIO()):
        mtq.quantize(models, config, lambda _: _denoise(pipe, models, calls, seed))

    modules = dict(models.named_modules())
    # ModelOpt gives quantizers only to the attention classes that it knows.
    attention = {parent: names for parent, names in attention.items() if names[0] in modules}
    without_range = set()
    for owner, names in (own | attention).items():
        quantizers = [modules[name] for name in names]
        if any(quantizer.amax is None or quantizer.amax == 0 for quantizer in quantizers):
            without_range.add(owner)
            for quantizer in quantizers:
                quantizer.disable()
    for component, names in layers.items():
        if all(f"{component}.{name}" in without_range for name in names):
            raise SurgeryError(f"No linear of the {component} saw an input, so nothing was written.")
    if method.format == "nvfp4":
        quantized = {layer: name for name, layer in linears.items() if name not in without_range}
        share_scales(inputs.readers, quantized)
        if method.algorithm != "max":
            for layer in tqdm(quantized, desc="Searching scales", unit="layer", disable=None):
                search_block_scales(layer, inputs.hessians.get(layer), inputs.devices[layer])
    return [name for name in linears if name in without_range]


def _denoise(pipe: Any, models: nn.ModuleDict, calls: list[dict[str, Any]], seed: int) -> None:
    ran: set[nn.Module] = set()
    output_type = "pt" if isinstance(pipe, diffusers.ModularPipeline) else "latent"  # some always decode
    with contextlib.ExitStack() as stack:
        for model in models.values():
            stack.enter_context(model.register_forward_pre_hook(lambda module, _: ran.add(module)))
        for index, call in enumerate(tqdm(calls, desc="Calibrating", unit="prompt", disable=None)):
            defaults = {"generator": torch.Generator().manual_seed(seed + index), "output_type": output_type}
            try:
                pipe(**defaults | call)
            except ValueError as error:
                raise OptionError(f"{type(pipe).__name__} refused call {index + 1}: {error}") from error
            except AssertionError as error:
                if "values in amax" not in str(error):  # ModelOpt's words for NaN and infinity
                    raise
                raise SurgeryError(
                    f"Call {index + 1} met values that are not finite, so nothing was written. "
                    "Check that the pipeline runs as it is; in FP16, try BF16."
                ) from error
            # Later calls with the same schedule would not reach the missing model either.
            steps = call.get("num_inference_steps")
            if all(later.get("num_inference_steps") == steps for later in calls[index + 1 :]):
                for name, model in models.items():
                    if model not in ran:
                        raise OptionError(f"No denoising step reached the {name}. Calibrate with more steps.")
