"""Checks the output file before a run, and writes it whole or not at all."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffusers.modular_pipelines import PipelineState
from diffusers.utils.export_utils import encode_video, export_to_video
from PIL import Image

from surgery.checkpoint.files.staging import DestinationError
from surgery.errors import OptionError, SurgeryError

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
VIDEO_SUFFIXES = (".mp4", ".webp", ".gif")
WORK_PREFIX = ".surgery-"
Sound = tuple[Any, int]  # a tensor of channels by samples, and the samples of a second


def check_destination(out: Path) -> None:
    """Refuses now what would otherwise fail after the whole run. Leaves nothing behind."""
    check_suffix(out, (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES))
    if out.suffix.lower() == ".mp4" and not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise OptionError(
            "MP4 needs the video extra: pip install imageio imageio-ffmpeg. WebP and GIF need nothing."
        )
    target = Path(os.path.realpath(out))
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OptionError(f"{out} exists, and is not a file that can be replaced.")
        nearest = next(folder for folder in target.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=WORK_PREFIX, dir=nearest) as work:
            Path(work, target.name).touch()
    except OSError as error:
        raise OptionError(f"{out} cannot be written: {error.strerror}.") from None


def check_sound(fps: int | None, own_fps: int) -> None:
    if importlib.util.find_spec("av") is None:
        raise OptionError("MP4 with sound needs the video extra: pip install av. WebP and GIF need nothing.")
    if fps not in (None, own_fps):
        raise OptionError(
            f"The sound is made for {own_fps} frames a second, so --fps would put it out of step."
        )


def check_suffix(out: Path, suffixes: Sequence[str], reason: str = "") -> None:
    if out.suffix.lower() not in suffixes:
        raise OptionError(
            f"--out must be a file ending in one of {', '.join(dict.fromkeys(suffixes))}{reason}."
        )


def frames_of(result: Any) -> list[Image.Image]:
    """What a pipeline drew for one prompt. Standard ones name and nest it differently, but put it first."""
    frames = result.get("videos", result.get("images")) if isinstance(result, PipelineState) else result[0]
    while isinstance(frames, list) and frames and isinstance(frames[0], list):
        frames = frames[0]
    if not (isinstance(frames, list) and frames and isinstance(frames[0], Image.Image)):
        raise SurgeryError("The pipeline returned no picture and no video, so call it from Python.")
    return frames


def write(frames: list[Image.Image], out: Path, fps: int, sound: Sound | None = None) -> None:
    target = Path(os.path.realpath(out))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=WORK_PREFIX, dir=target.parent) as work:
            partial = Path(work, f"partial{out.suffix.lower()}")
            _encode(frames, partial, fps, sound)
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise DestinationError(f"Cannot write {out}: {error.strerror or error}") from error


def _encode(frames: list[Image.Image], path: Path, fps: int, sound: Sound | None) -> None:
    if sound is not None:
        encode_video(frames, fps, str(path), *sound)
    elif path.suffix == ".mp4":
        _encode_mp4(frames, path, fps)
    elif len(frames) == 1:
        frames[0].save(path, quality=95)
    elif path.suffix in (".jpg", ".jpeg"):
        raise OSError(f"The pipeline drew {len(frames)} pictures, and JPEG holds one. Choose PNG or WebP.")
    else:
        duration = max(1, round(1000 / fps))
        frames[0].save(
            path, save_all=True, append_images=frames[1:], duration=duration, loop=0, lossless=True
        )


def _encode_mp4(frames: list[Image.Image], path: Path, fps: int) -> None:
    import imageio_ffmpeg

    try:
        # By default, sides are stretched to a multiple of 16. H.264 only needs them even.
        export_to_video(frames, str(path), fps=fps, macro_block_size=2)
        # imageio does not read ffmpeg's exit status, so a full disk would pass unnoticed.
        written, _ = imageio_ffmpeg.count_frames_and_secs(path)
    except RuntimeError as error:
        raise OSError(f"ffmpeg failed. {error}") from error
    if written != len(frames):
        raise OSError(f"ffmpeg wrote {written} of {len(frames)} frames.")
