"""Turns command-line settings into pipeline calls: the prompts, the arguments and the device."""

import codecs
import inspect
import os
import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from surgery.errors import OptionError

MAX_PROMPT_FILE_BYTES = 16 << 20
PARAMETERS = {
    "steps": "num_inference_steps",
    "height": "height",
    "width": "width",
    "frames": "num_frames",
    "guidance": "guidance_scale",
    "negative_prompt": "negative_prompt",
    "image": "image",
}


def read_prompts(path: Path) -> list[str]:
    """One prompt a line, in UTF-8 or, with its byte order mark, UTF-16. Blank lines are skipped."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_PROMPT_FILE_BYTES + 1)
        if len(data) > MAX_PROMPT_FILE_BYTES:
            raise OptionError(f"The prompt file {path} is larger than {MAX_PROMPT_FILE_BYTES >> 20} MiB.")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise OptionError(f"The prompt file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise OptionError(f"The prompt file {path} is not UTF-8 text, at byte {error.start}.") from None
    # Not `splitlines`, which also breaks at separators that a prompt may contain.
    prompts = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]
    if not prompts:
        raise OptionError(f"The prompt file {path} is empty. Write one prompt a line.")
    return prompts


def call_arguments(pipeline_class: type, **settings: Any) -> dict[str, Any]:
    """The keywords for those `settings` that are not None. One that the pipeline lacks is an error."""
    accepted = inspect.signature(pipeline_class.__call__).parameters
    arguments = {}
    for name, value in settings.items():
        flag, parameter = "--" + name.replace("_", "-"), accepted.get(PARAMETERS[name])
        if value is None:
            if parameter and parameter.default is parameter.empty:
                raise OptionError(f"{pipeline_class.__name__} needs {flag}.")
            continue
        if parameter is None:
            raise OptionError(f"{pipeline_class.__name__} does not take {flag}.")
        if isinstance(value, int) and name != "guidance" and value < 1:
            raise OptionError(f"{flag} must be at least 1, not {value}.")
        arguments[parameter.name] = _read_image(value) if name == "image" else value
    return arguments


def choose_device(name: str | None) -> torch.device:
    """By default a GPU if there is one: under torchrun, this rank's."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise OptionError(f"--device {name!r} is not a device, such as cpu or cuda:0.") from None
    if device.type not in ("cpu", "cuda"):
        raise OptionError(f"--device must be cpu or cuda, not {name!r}.")
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise OptionError(f"There is no {device}: this machine has {torch.cuda.device_count()} GPUs.")
        torch.cuda.set_device(device)
    return device


def _read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise OptionError(f"The image {path} cannot be read: {error}") from None
