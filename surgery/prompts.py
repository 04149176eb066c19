"""Reads prompt files, and turns command-line settings into the arguments of a pipeline call."""

import codecs
import inspect
import re
from pathlib import Path
from typing import Any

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


def _read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise OptionError(f"The image {path} cannot be read: {error}") from None
