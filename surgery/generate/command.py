"""Checks all that can be checked without weights, then loads, draws and writes."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from surgery.options import HUB_OPTIONS, NAMES, Options
from surgery.runtime.loading import load_pipeline
from surgery.runtime.modular import idle_transformers

# The Hub's options that hold for every repository. The others say where the checkpoint is in its own.
HUB_ACCESS = ("token", "cache_dir", "local_files_only")


class Setup:
    """How a command was told to load its pipeline. `options` are `load_pipeline`'s, or None if not given."""

    outline: Outline

    def __init__(
        self,
        checkpoint: str,
        *,
        lora: Sequence[tuple[str, float]],
        lora_2: Sequence[tuple[str, float]],
        device: str | None,
        dtype: str,
        offload: str | None,
        cuda_graph: bool = False,
        **options: Any,
    ) -> None:
        self.checkpoint, self.device = checkpoint, choose_device(device)
        check_offload(offload, self.device, cuda_graph)
        self.offload, self.cuda_graph = offload, cuda_graph
        self.wanted_loras = dict(zip(TRANSFORMERS, (lora, lora_2), strict=True))
        self.loading = {name: value for name, value in options.items() if value is not None}
        self.loading |= dict(
            device="cpu" if offload else self.device, dtype=getattr(torch, dtype), cuda_graph=cuda_graph
        )
        Options.at_load(**_only(self.loading, NAMES))

    def read_outline(self, from_image: bool) -> Outline:
        fetching = _only(self.loading, HUB_ACCESS if "base" in self.loading else HUB_OPTIONS)
        self.outline = read_outline(self.loading.get("base", self.checkpoint), from_image, **fetching)
        return self.outline

    @contextmanager
    def pipeline(self, arguments: dict[str, Any]) -> Iterator[tuple[Any, int]]:
        """The pipeline, ready for calls with such `arguments`, and this process's rank."""
        loading = self.loading | idle_transformers(self.outline.index, arguments)
        loras = find_loras(self.wanted_loras, **_only(self.loading, HUB_ACCESS))
        _check_takes(self.outline, loras)
        place = self.device
        with ranks.process_group(place) as rank, advice_on_memory(place, self.offload, self.cuda_graph):
            pipe = self.outline.adopt(_load(self.checkpoint, loading))
            load_loras(pipe, loras)
            ranks.share_steps(pipe, place)
            if self.offload:
                enable_offload(pipe, self.offload, place)
            yield pipe, rank

    def draw(self, pipe: Any, prompt: str, seed: int, arguments: dict[str, Any]) -> Any:
        return _draw(pipe, self.outline, prompt, seed, arguments)


def generate(checkpoint: str, prompt: str, out: Path, *, seed: int, fps: int | None, **options: Any) -> bool:
    """Returns whether this rank wrote `out`. `options` are the call's settings, and those of `Setup`."""
    settings = {name: options.pop(name) for name in PARAMETERS}
    output.check_destination(out)
    setup = Setup(checkpoint, **options)
    outline = setup.read_outline(settings["image"] is not None)
    arguments = call_arguments(outline.kind, **settings)
    _check_medium(outline, out, settings["frames"], fps)
    for name, count in arguments.items():
        if name.endswith("_per_prompt") and count != 1:
            raise OptionError(
                f"--out holds one result, so `{name}` must be 1. Run again with another --seed."
            )
    if with_sound := outline.gives_sound and out.suffix.lower() == ".mp4":
        output.check_sound(fps, outline.fps)
    with setup.pipeline(arguments) as (pipe, rank), _refusing_nan():
        result = setup.draw(pipe, prompt, seed, arguments)
    if rank > 0:
        return False
    sound = (result.audio[0], result.sampling_rate) if with_sound else None
    output.write(output.frames_of(result), out, fps or outline.fps, sound)
    if not with_sound and any(getattr(result, name, None) is not None for name in ("audio", "sound")):
        _warn(
            "The pipeline also made sound, which is not saved." + " MP4 would hold it." * outline.gives_sound
        )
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


@contextmanager
def _refusing_nan() -> Iterator[None]:
    """diffusers turns NaN into black pixels, and the only sign of that is a warning from NumPy."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "invalid value encountered in cast", RuntimeWarning)
            yield
    except RuntimeWarning as error:
        raise SurgeryError(
            "The pipeline drew NaN in place of pixels, so nothing was written. FP16 may overflow, a LoRA's "
            "strength or the guidance may be too large, or the VAE or a text encoder may be damaged."
        ) from error


def _warn(message: str) -> None:
    print(f"surgery: warning: {message}", file=sys.stderr)
