"""`surgery quantize`: loads an unquantized pipeline from a folder or the Hub, and quantizes it."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch

from surgery.calls import call_arguments, choose_device, lacks_text_encoder, read_prompts
from surgery.checkpoint.files import hub
from surgery.checkpoint.files.components import listed_components
from surgery.checkpoint.files.folders import Checkpoint, carried_files, open_checkpoint
from surgery.checkpoint.files.index import INDEX, index_file, is_modular, is_pipeline, read_index
from surgery.checkpoint.findings import Finding, Findings, printable
from surgery.checkpoint.model.from_class import find_class
from surgery.checkpoint.report import Report
from surgery.errors import CheckpointError, SurgeryError
from surgery.families import component_dtypes
from surgery.options import HUB_OPTIONS, also_takes
from surgery.quantize.calibration import require_modelopt
from surgery.quantize.method import choose_method
from surgery.quantize.pipeline import check_output, quantize_pipeline
from surgery.resources import user_path
from surgery.runtime import modular


@also_takes(*HUB_OPTIONS)
def quantize_source(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    prompts: Path,
    format: str = "nvfp4",
    algorithm: str | None = None,
    ignore: Sequence[str] = (),
    keep_export: bool = False,
    force: bool = False,
    recipe: str | Path | None = None,
    steps: int | None = None,
    height: int | None = None,
    width: int | None = None,
    frames: int | None = None,
    guidance: float | None = None,
    negative_prompt: str | None = None,
    image: Path | None = None,
    control_image: Path | None = None,
    arg: Sequence[tuple[str, str]] | None = None,
    seed: int = 0,
    device: str | None = None,
    offload: bool = False,
    **download: Any,
) -> Report:
    """`quantize_pipeline` for a folder or Hub id and a file of prompts. The pipeline runs in BF16."""
    require_modelopt()
    choose_method(format, algorithm)
    lines = read_prompts(user_path(prompts))
    place = choose_device(device)
    check_output(out, user_path(src) if os.path.exists(user_path(src)) else None, keep_export, force)
    outline = hub.resolve(src, without=listed_components, **download)
    if not is_pipeline(path := outline.path):
        raise CheckpointError(f"{path} has no {INDEX}. Calibration runs a whole pipeline.")
    pipeline_class = _pipeline_class(index := read_index(path))
    arguments = call_arguments(
        pipeline_class,
        steps=steps,
        height=height,
        width=width,
        frames=frames,
        guidance=guidance,
        negative_prompt=negative_prompt,
        image=image,
        control_image=control_image,
        arg=arg,
    )
    download["revision"] = outline.revision
    idle = modular.idle_transformers(index, arguments)
    checkpoint = _open_unquantized(hub.resolve(src, without=idle, **download).path, idle)
    pipe = _load(pipeline_class, checkpoint)
    try:
        if offload:
            modular.enable_model_offload(pipe, place)
        else:
            pipe.to(place)
        options: dict[str, Any] = dict(ignore=ignore, keep_export=keep_export, force=force, recipe=recipe)
        report = quantize_pipeline(
            pipe, out, lines, format=format, algorithm=algorithm, seed=seed, **options, **arguments
        )
    except torch.OutOfMemoryError as error:
        raise SurgeryError(f"{place} ran out of memory. Try --offload, or a smaller size.") from error
    cause, remedy = (
        "These calls do not use it, so it is left out.",
        "`convert --format` quantizes it without data.",
    )
    left_out = [Finding("warning", str(out), name, cause, remedy) for name in idle]
    return dataclasses.replace(report, findings=(*report.findings, *left_out))


def _open_unquantized(path: Path, without: Collection[str]) -> Checkpoint:
    """Refuses pickles, custom code, unknown classes and quantized weights before anything is loaded."""
    findings = Findings()
    checkpoint = open_checkpoint(path, None, findings, given=dict.fromkeys(without))
    carried_files(checkpoint, findings)
    findings.raise_faults()
    for transformer in checkpoint.transformers:
        find_class((checkpoint.index or {})[transformer.name][1], index_file(path))
        if (transformer.config or {}).get("quantization_config"):
            raise CheckpointError(
                f"{transformer.path} is already quantized. Give the BF16 model, or use `convert`."
            )
    return checkpoint


def _pipeline_class(index: dict[str, Any]) -> Any:
    if is_modular(index):
        return type(modular.empty_pipeline(index))
    name = str(index.get("_class_name"))
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
        raise CheckpointError(f"{printable(name)} is not one of diffusers' pipelines.")
    return found


def _load(pipeline_class: Any, checkpoint: Checkpoint) -> Any:
    index = checkpoint.index or {}
    dtypes = component_dtypes(index, torch.bfloat16)  # each component is saved as it is loaded
    absent = {key: None for key, entry in index.items() if entry == [None, None]}
    try:
        if is_modular(index):
            modular.require_folders(checkpoint.path, index, absent)
            pipe = modular.assemble(checkpoint.path, index, torch.bfloat16, absent)
        else:
            pipe = pipeline_class.from_pretrained(
                checkpoint.path, dtype=dtypes, use_safetensors=True, **absent
            )
    except (
        OSError,
        ValueError,
        ImportError,
        AttributeError,
    ) as error:  # the last, for a class that a library lacks
        raise CheckpointError(f"diffusers cannot load {checkpoint.path}: {printable(error, 2000)}") from error
    if lacks_text_encoder(pipe):
        raise CheckpointError(
            f"{checkpoint.path} has no text encoder. Give `quantize_pipeline` the embeddings."
        )
    return pipe
