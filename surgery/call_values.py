"""Reads a value for a pipeline's call from the command line: pictures, videos and plain settings."""

import inspect
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from surgery.errors import OptionError
from surgery.resources import user_path

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")  # ffmpeg reads these, and Pillow all others
_PLAIN: dict[str, Any] = {
    "str": str,
    "float": float,
    "int": int,
    "bool": {"true": True, "false": False}.__getitem__,
}


def read_value(parameter: inspect.Parameter, texts: Sequence[str]) -> Any:
    """What `--arg NAME=TEXT`, given once or more, means for a parameter. Its annotation decides."""
    annotation, flag = str(parameter.annotation), f"--arg {parameter.name}"
    words = [
        word
        for word in re.findall(r"\w+", annotation)
        if word not in ("typing", "Optional", "Union", "class")
    ]
    if "Image" in words or "PipelineImageInput" in words:
        frames = [frame for text in texts for frame in read_frames(user_path(text))]
        if len(frames) == 1 and words[0].lower() != "list":
            return frames[0]
        if {"list", "List", "PipelineImageInput"}.isdisjoint(words):
            raise OptionError(f"{flag} takes one picture, not {len(frames)}.")
        return frames
    if words[0] not in _PLAIN:
        raise OptionError(f"{flag} is no picture, video, number or text, so pass it from Python.")
    if len(texts) > 1:
        raise OptionError(f"{flag} takes one value, not {len(texts)}.")
    try:
        value = _PLAIN[words[0]](texts[0])
        if words[0] != "float" or math.isfinite(value):
            return value
    except (ValueError, KeyError):
        pass
    expected = {"float": "a finite number", "int": "an integer", "bool": "true or false"}[words[0]]
    raise OptionError(f"{flag} takes {expected}, not {texts[0]!r}.")


def read_image(path: Path) -> Image.Image:
    return _read_pictures(path, animated=False)[0]


def read_frames(path: Path) -> list[Image.Image]:
    """The frames of a video or an animation, or the one picture."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return _read_pictures(path, animated=True)
    from diffusers.utils import load_video

    if not path.is_file():
        raise OptionError(f"The video {path} cannot be read: there is no such file.")
    try:
        frames: Any = load_video(str(path.absolute()))
    except (ImportError, AttributeError):
        raise OptionError(
            f"Reading {path} needs the video extra: pip install imageio imageio-ffmpeg."
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise OptionError(f"The video {path} cannot be read: {str(error).strip().splitlines()[-1]}") from None
    if not frames:
        raise OptionError(f"The video {path} has no frames.")
    return frames


def _read_pictures(path: Path, animated: bool) -> list[Image.Image]:
    try:
        with Image.open(path) as image:
            # The further pictures of a camera's JPEG are previews.
            frames = ImageSequence.Iterator(image) if animated and image.format != "MPO" else [image]
            return [_in_rgb(ImageOps.exif_transpose(frame)) for frame in frames]
    except (OSError, Image.DecompressionBombError) as error:
        raise OptionError(f"The image {path} cannot be read: {error}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    """Pillow clips wider values at 255, which would turn a depth map white."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise OSError("its values have no fixed range. Save it as a PNG of 8 or 16 bits.")
    return image.convert("RGB")
