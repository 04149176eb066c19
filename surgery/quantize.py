"""Calibrates an unquantized pipeline with NVIDIA ModelOpt, and re-packs what it exports."""

import contextlib
import dataclasses
import importlib.util
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn
from tqdm.auto import tqdm

from surgery.calls import call_arguments, choose_device, read_prompts
from surgery.checkpoint.convert import prepare
from surgery.checkpoint.files import hub
from surgery.checkpoint.files.folders import TRANSFORMERS, Checkpoint, carried_files, open_checkpoint
from surgery.checkpoint.files.staging import DestinationError, check_destination, locked
from surgery.checkpoint.files.write import SHARD_BYTES
from surgery.checkpoint.findings import Findings, printable
from surgery.checkpoint.format import card
from surgery.checkpoint.model.recipe import load_recipe, recipe_for_class
from surgery.checkpoint.report import Report
from surgery.checkpoint.source.ignore import matches
from surgery.checkpoint.source.reading import Overrides
from surgery.errors import CheckpointError, OptionError, SurgeryError
from surgery.formats import BLOCK

NVFP4: dict[str, Any] = {
    "num_bits": (2, 1),
    "block_sizes": {-1: BLOCK, "type": "dynamic", "scale_bits": (4, 3)},
}
E4M3: dict[str, Any] = {"num_bits": (4, 3), "axis": None}
PACKED_BYTES_PER_WEIGHT = 0.5 + 1 / BLOCK


def quantize_pipeline(
    pipe: Any,
    out: str | os.PathLike[str],
    prompts: Sequence[str | Mapping[str, Any]],
    *,
    ignore: Sequence[str] = (),
    keep_export: bool = False,
    force: bool = False,
    recipe: str | Path | None = None,
    seed: int = 0,
    **arguments: Any,
) -> Report:
    """Calibrates a Wan or FLUX pipeline over whole denoising runs, and writes a re-packed checkpoint.

    ModelOpt packs the transformers in place, so `pipe` cannot run afterwards: load `out` instead.

    Args:
        prompts: one pipeline call each: a prompt, or that call's own keyword arguments.
        ignore: modules to spare besides the recipe's, such as `blocks.5` or `*.ffn.net.2`.
        keep_export: keep ModelOpt's own export, as `<out>.modelopt`.
        force: replace an earlier output.
        seed: call number i draws its noise with `seed + i`.
        arguments: passed to every call, such as `height` or `num_inference_steps`.
    """
    _require_modelopt()
    if isinstance(prompts, str | Mapping) or isinstance(ignore, str) or not prompts:
        raise OptionError("`prompts` must be a list with at least one entry, and `ignore` a list.")
    calls = [arguments | ({"prompt": call} if isinstance(call, str) else dict(call)) for call in prompts]
    experts = nn.ModuleDict({n: model for n in TRANSFORMERS if (model := getattr(pipe, n, None)) is not None})
    layers = _choose_layers(experts, recipe, ignore)
    source = Path(pipe.name_or_path) if pipe.name_or_path and os.path.isdir(pipe.name_or_path) else None
    target = _check_output(out, source, keep_export, force)

    with _workspace(target, _export_bytes(pipe, experts, layers)) as export:
        _calibrate(pipe, experts, layers, calls, seed)
        _export(pipe, export, source)
        kept = _export_path(target)
        if keep_export:
            export = export.rename(kept)
        try:
            # The licence and the revision to record are those of the unquantized model.
            location = dataclasses.replace(hub.resolve(source or export), path=export)
            job = prepare(location, None, Overrides.parse(recipe, None, None, False))
            return job.write(Path(out), force=force, shard_bytes=SHARD_BYTES, progress=True)
        except SurgeryError as error:
            if not keep_export:  # calibration can take hours
                kept = export.rename(tempfile.mkdtemp(prefix=f"{kept.name}-", dir=kept.parent))
            raise SurgeryError(
                f"{error}\nModelOpt's export is kept in {kept}, for `surgery convert`."
            ) from error


def quantize_source(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    prompts: Path,
    ignore: Sequence[str] = (),
    keep_export: bool = False,
    force: bool = False,
    recipe: str | Path | None = None,
    steps: int | None = None,
    height: int | None = None,
    width: int | None = None,
    frames: int | None = None,
    guidance: float | None = None,
    image: Path | None = None,
    seed: int = 0,
    device: str | None = None,
    offload: bool = False,
    **download: Any,
) -> Report:
    """`quantize_pipeline` for a folder or Hub id and a file of prompts. The pipeline runs in BF16."""
    _require_modelopt()
    lines = read_prompts(prompts)
    place = choose_device(device)
    _check_output(out, Path(src) if os.path.exists(src) else None, keep_export, force)
    checkpoint = _open_unquantized(hub.resolve(src, **download).path)
    name = (checkpoint.index or {})["_class_name"]
    pipeline_class = getattr(diffusers, name, None)
    if not (isinstance(pipeline_class, type) and issubclass(pipeline_class, diffusers.DiffusionPipeline)):
        raise CheckpointError(f"{printable(name)} is not one of diffusers' pipelines.")
    settings = dict(steps=steps, height=height, width=width, frames=frames, guidance=guidance, image=image)
    arguments = call_arguments(pipeline_class, **settings)

    # The VAE is saved as it is loaded, and Wan's needs FP32.
    dtypes = {"default": torch.bfloat16} | ({"vae": torch.float32} if name.startswith("Wan") else {})
    absent = {key: None for key, entry in (checkpoint.index or {}).items() if entry == [None, None]}
    try:
        pipe = pipeline_class.from_pretrained(checkpoint.path, dtype=dtypes, use_safetensors=True, **absent)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"diffusers cannot load {checkpoint.path}: {printable(error, 2000)}") from error
    if pipe.text_encoder is None:
        raise CheckpointError(
            f"{checkpoint.path} has no text encoder. Give `quantize_pipeline` the embeddings."
        )
    try:
        if offload:
            pipe.enable_model_cpu_offload(device=place)
        else:
            pipe.to(place)
        options: dict[str, Any] = dict(ignore=ignore, keep_export=keep_export, force=force, recipe=recipe)
        return quantize_pipeline(pipe, out, lines, seed=seed, **options, **arguments)
    except torch.OutOfMemoryError as error:
        raise SurgeryError(f"{place} ran out of memory. Try --offload, or a smaller size.") from error


def _require_modelopt() -> None:
    # Without onnx, ModelOpt silently leaves attention uncalibrated.
    if missing := [name for name in ("modelopt", "onnx") if importlib.util.find_spec(name) is None]:
        raise SurgeryError(
            f"Quantizing needs nvidia-modelopt and onnx, and {missing[0]} is not installed. "
            'In a clone of dit-surgery, run: pip install ".[quantize]"'
        )


def _open_unquantized(path: Path) -> Checkpoint:
    """Refuses pickles, remote code and quantized weights before anything is loaded."""
    findings = Findings()
    checkpoint = open_checkpoint(path, None, findings)
    carried_files(checkpoint, findings)
    findings.raise_faults()
    if checkpoint.index is None:
        raise CheckpointError(f"{path} has no model_index.json. Calibration runs a whole pipeline.")
    for transformer in checkpoint.transformers:
        if (transformer.config or {}).get("quantization_config"):
            raise CheckpointError(
                f"{transformer.path} is already quantized. Give the BF16 model, or use `convert`."
            )
    return checkpoint


def _choose_layers(experts: nn.ModuleDict, recipe: str | Path | None, ignore: Sequence[str]) -> list[str]:
    """The linears to quantize, named from `experts`."""
    if not experts:
        raise OptionError("The pipeline has no transformer. Give a Wan 2.x or FLUX.1 pipeline.")
    layers: list[str] = []
    unused = set(ignore)
    for expert, model in experts.items():
        kind = type(model).__name__
        chosen = load_recipe(recipe) if recipe else recipe_for_class(kind)
        if chosen is None or chosen.model_class != kind:
            raise OptionError(f"The recipe does not describe a {kind}. Wan 2.x and FLUX.1 are supported.")
        if getattr(model, "peft_config", None):
            raise OptionError("The pipeline holds a LoRA. Call fuse_lora() and unload_lora_weights() first.")
        if getattr(model, "fused_projections", False) or any(
            n.endswith("to_qkv") for n, _ in model.named_modules()
        ):
            raise OptionError(f"The {expert} has merged projections. Give the stock, unquantized model.")
        before = len(layers)
        for name, module in model.named_modules():
            if not isinstance(module, nn.Linear):
                continue
            if type(module) is not nn.Linear:
                raise OptionError(
                    f"{expert}.{name} is already quantized. Load the unquantized pipeline again."
                )
            spared = {p for p in (*chosen.ignore, *ignore) if matches(p, name) or matches(f"{p}.*", name)}
            unused -= spared
            if not spared and module.in_features % BLOCK:
                raise OptionError(f"{name} is not a multiple of {BLOCK} wide, so it must be ignored.")
            layers += [] if spared else [f"{expert}.{name}"]
        if len(layers) == before:
            raise OptionError(f"Every linear of the {expert} is ignored, so there is nothing to quantize.")
    if unused:
        raise OptionError(f"The pattern {min(unused)!r} matches no linear. They have names like {name!r}.")
    return layers


def _export_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.modelopt")


def _check_output(out: str | os.PathLike[str], source: Path | None, keep_export: bool, force: bool) -> Path:
    if not os.fspath(out):
        raise OptionError("The output is empty. Name a new folder.")
    check_destination(Path(out), [source] if source else [], force)
    target = Path(os.path.realpath(out))
    if keep_export and os.path.lexists(_export_path(target)):
        raise DestinationError(
            f"{_export_path(target)} exists, and an export is never replaced. Move it away."
        )
    return target


def _export_bytes(pipe: Any, experts: nn.ModuleDict, layers: list[str]) -> float:
    models = [part for part in pipe.components.values() if isinstance(part, nn.Module)]
    weights = [experts.get_parameter(f"{name}.weight") for name in layers]
    saved = sum(weight.nbytes - weight.numel() * PACKED_BYTES_PER_WEIGHT for weight in weights)
    return sum(parameter.nbytes for model in models for parameter in model.parameters()) - saved


@contextlib.contextmanager
def _workspace(out: Path, size: float) -> Iterator[Path]:
    """A hidden place beside `out` for ModelOpt's export. The next run clears what a killed one left."""
    work = out.with_name(f".{out.name}.surgery-export")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with locked(work.with_name(f"{work.name}.lock"), wait=False):
            shutil.rmtree(work, ignore_errors=True)
            if (free := shutil.disk_usage(out.parent).free) < 2 * size:
                raise DestinationError(
                    f"{out} and its export need {2 * size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free."
                )
            try:
                yield work
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except BlockingIOError:
        raise DestinationError(
            f"Another run is quantizing into {out}. Wait, or choose another folder."
        ) from None
    except OSError as error:
        raise DestinationError(f"Quantizing into {out} failed: {error}") from error


def _calibrate(
    pipe: Any, experts: nn.ModuleDict, layers: list[str], calls: list[dict[str, Any]], seed: int
) -> None:
    """Max calibration, as in NVIDIA's example: every step runs unquantized while the ranges are recorded."""
    import modelopt.torch.quantization as mtq

    # Layers are named one by one: a wildcard would also give Wan's Conv3d a rule that needs CUDA.
    quantizers = {f"{name}.{role}_quantizer": NVFP4 for name in layers for role in ("weight", "input")}
    attention = {name.removesuffix(".to_q") for name in layers if name.endswith(".to_q")}
    quantizers |= {f"{name}.{part}_bmm_quantizer": E4M3 for name in sorted(attention) for part in "qkv"}
    rules = [{"quantizer_name": name, "cfg": number_format} for name, number_format in quantizers.items()]
    ran: set[nn.Module] = set()

    def denoise(_: nn.Module) -> None:
        for index, call in enumerate(tqdm(calls, desc="Calibrating", unit="prompt", disable=None)):
            try:
                pipe(
                    **{"generator": torch.Generator().manual_seed(seed + index), "output_type": "latent"}
                    | call
                )
            except ValueError as error:
                raise OptionError(f"{type(pipe).__name__} refused call {index + 1}: {error}") from error
            # Later calls with the same schedule would not reach the missing expert either.
            steps = call.get("num_inference_steps")
            if all(later.get("num_inference_steps") == steps for later in calls[index + 1 :]):
                for name, model in experts.items():
                    if model not in ran:
                        raise OptionError(f"No denoising step reached the {name}. Calibrate with more steps.")

    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        for model in experts.values():
            stack.enter_context(model.register_forward_pre_hook(lambda module, _: ran.add(module)))
        config = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *rules], "algorithm": "max"}
        mtq.quantize(experts, config, denoise)

    found = dict(experts.named_modules())
    if missing := [name for name in quantizers if getattr(found.get(name), "amax", None) is None]:
        raise SurgeryError(f"ModelOpt did not calibrate {missing[0]}, so nothing was written.")


def _export(pipe: Any, folder: Path, source: Path | None) -> None:
    from modelopt.torch.export import export_hf_checkpoint

    pipe.remove_all_hooks()
    for name in TRANSFORMERS:
        if (model := getattr(pipe, name, None)) is not None:
            model.to(model.device)  # under offload, ranges are recorded on the GPU
    with contextlib.redirect_stdout(io.StringIO()):
        export_hf_checkpoint(pipe, export_dir=folder, export_attention_quantizers=True)
    pipe.save_config(folder)  # ModelOpt copies the source's index, which misses a replaced scheduler
    for path in source.iterdir() if source else ():
        if card.is_notice(path.name) and path.is_file():
            shutil.copyfile(path, folder / path.name)
