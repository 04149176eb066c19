"""Checks all that can be checked without weights, then loads, draws and writes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from surgery.calls import PARAMETERS, call_arguments, choose_device
from surgery.checkpoint.files.components import TRANSFORMERS
from surgery.errors import OptionError, SurgeryError
from surgery.generate import output, ranks
from surgery.generate.loras import Lora, find_loras, load_loras
from surgery.generate.memory import advice_on_memory, check_offload, enable_offload, is_out_of_memory
from surgery.generate.pipelines import Outline, read_outline
from surgery.options import HUB_OPTIONS
from surgery.runtime.loading import load_pipeline

# The Hub's options that hold for every repository. The others say where the checkpoint is in its own.
HUB_ACCESS = ("token", "cache_dir", "local_files_only")


def generate(
    checkpoint: str,
    prompt: str,
    out: Path,
    *,
    seed: int,
    fps: int | None,
    lora: Sequence[tuple[str, float]],
    lora_2: Sequence[tuple[str, float]],
    device: str | None,
    dtype: str,
    offload: str | None,
    cuda_graph: bool,
    **options: Any,
) -> bool:
    """Returns whether this rank wrote `out`. `options` are the call's settings, and `load_pipeline`'s."""
    settings = {name: options.pop(name) for name in PARAMETERS}
    loading = {name: value for name, value in options.items() if value is not None}
    access = _only(loading, HUB_ACCESS)

    output.check_destination(out)
    place = choose_device(device)
    check_offload(offload, place, cuda_graph)
    fetching = access if "base" in loading else _only(loading, HUB_OPTIONS)
    outline = read_outline(loading.get("base", checkpoint), settings["image"] is not None, **fetching)
    arguments = call_arguments(outline.kind, **settings)
    _check_medium(outline, out, settings["frames"], fps)
    loras = find_loras(dict(zip(TRANSFORMERS, (lora, lora_2), strict=True)), **access)
    _check_takes(outline, loras)

    with ranks.process_group(place) as rank, advice_on_memory(place, offload, cuda_graph):
        loading |= dict(
            device="cpu" if offload else place, dtype=getattr(torch, dtype), cuda_graph=cuda_graph
        )
        pipe = outline.adopt(_load(checkpoint, loading))
        load_loras(pipe, loras)
        ranks.share_steps(pipe, place)
        if offload:
            enable_offload(pipe, offload, place)
        result = _draw(pipe, outline, prompt, seed, arguments)
    if rank > 0:
        return False
    output.write(output.frames_of(result), out, fps or outline.fps)
    if any(getattr(result, name, None) is not None for name in ("audio", "sound")):
        _warn("The pipeline also made sound, which is not saved.")
    if "negative_prompt" in arguments and not getattr(pipe, "do_classifier_free_guidance", True):
        _warn("--negative-prompt had no effect, since guidance was off.")
    return True


def _only(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _check_medium(outline: Outline, out: Path, frames: int | None, fps: int | None) -> None:
    name = outline.kind.__name__
    if not outline.draws_video:
        output.check_suffix(out, output.PICTURE_SUFFIXES, f", since {name} draws a picture")
        if fps:
            raise OptionError(f"{name} draws a picture, so it does not take --fps.")
    elif frames != 1:
        output.check_suffix(out, output.VIDEO_SUFFIXES, f", since {name} draws a video")


def _check_takes(outline: Outline, loras: Sequence[Lora]) -> None:
    for lora in loras:
        if not hasattr(outline.kind, "load_lora_weights"):
            raise OptionError(f"diffusers cannot load a LoRA into a {outline.kind.__name__}.")
        if not outline.has(lora.component):
            raise OptionError(f"This pipeline has no {lora.component} to take a LoRA.")


def _load(checkpoint: str, options: dict[str, Any]) -> Any:
    try:
        return load_pipeline(checkpoint, **options)
    except ImportError as error:  # such as a tokenizer's library
        raise SurgeryError(f"The pipeline needs a package that is not installed. {error}") from error


def _draw(pipe: Any, outline: Outline, prompt: str, seed: int, arguments: dict[str, Any]) -> Any:
    # Noise from the CPU is the same on every rank and device.
    generator = torch.Generator().manual_seed(seed)
    try:
        return pipe(prompt=prompt, generator=generator, output_type="pil", **arguments)
    except SurgeryError:
        raise
    except ValueError as error:  # diffusers' word for a bad size or a missing input
        raise OptionError(f"{type(pipe).__name__} refused the call: {error}") from error
    except RuntimeError as error:
        if not outline.is_twin or is_out_of_memory(error):
            raise
        # No signature tells whether the model has the input channels that the twin gives its image.
        cause = f"{type(pipe).__name__} failed, perhaps because this model cannot start from --image."
        raise SurgeryError(f"{cause} {error}") from error


def _warn(message: str) -> None:
    print(f"surgery: warning: {message}", file=sys.stderr)
