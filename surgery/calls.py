"""Turns command-line settings into pipeline calls: the prompts, the arguments and the device."""

import functools
import inspect
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import torch

from surgery.call_values import read_image, read_value
from surgery.errors import OptionError
from surgery.options import suggestion

MAX_PROMPT_FILE_BYTES = 16 << 20
ENCODINGS = ["utf_8", "utf_16", "utf_32"]
# Each setting goes to the first of these parameters that the pipeline has.
PARAMETERS = {
    "steps": ("num_inference_steps",),
    "height": ("height",),
    "width": ("width",),
    "frames": ("num_frames", "frames"),
    "guidance": ("guidance_scale", "true_cfg_scale"),
    "negative_prompt": ("negative_prompt",),
    "image": ("image",),
    "control_image": ("control_image",),
    "arg": (),  # pairs of any other parameter's name and a text
}
_OURS = ("self", "prompt", "generator", "output_type", "return_dict")


def read_prompts(path: Path) -> list[str]:
    """One prompt a line, in UTF-8 or, with a byte order mark, UTF-16 or UTF-32. Blank lines are skipped."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_PROMPT_FILE_BYTES + 1)
    except OSError as error:
        raise OptionError(f"The prompt file {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_PROMPT_FILE_BYTES:
        raise OptionError(f"The prompt file {path} is larger than {MAX_PROMPT_FILE_BYTES >> 20} MiB.")
    # Nothing is guessed: the library tries the wide forms only after their mark, which is not valid UTF-8.
    # Without a threshold, it takes any text that decodes, however odd it looks.
    decoded = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=ENCODINGS).best()
    if decoded is None:
        raise OptionError(f"The prompt file {path} is not UTF-8 text. Save it as UTF-8.")
    text = str(decoded)
    if "\0" in text:
        message = f"The prompts in {path} hold NUL characters. If the file is UTF-16, save it as UTF-8."
        warnings.warn(message, stacklevel=2)
    # Not `splitlines`, which also breaks at separators that a prompt may contain.
    prompts = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]
    if not prompts:
        raise OptionError(f"The prompt file {path} is empty. Write one prompt a line.")
    return prompts


def is_modular_class(pipeline_class: Any) -> bool:
    return hasattr(pipeline_class, "default_blocks_name")


def call_parameters(pipeline_class: Any) -> Mapping[str, inspect.Parameter]:
    """Those of the pipeline's call. A modular pipeline declares them in its blocks."""
    if is_modular_class(pipeline_class):
        return _inputs_of_blocks(pipeline_class)
    return inspect.signature(pipeline_class.__call__).parameters


@functools.cache
def _inputs_of_blocks(pipeline_class: Any) -> Mapping[str, inspect.Parameter]:
    blocks, parameters = pipeline_class().blocks, {}
    made = {output.name for output in blocks.intermediate_outputs}  # one step gives these to another
    for one in blocks.inputs:
        needed = one.required and one.default is None and one.name not in made
        if name := one.name or one.kwargs_type:
            default = inspect.Parameter.empty if needed else one.default
            parameters[name] = inspect.Parameter(
                name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=one.type_hint
            )
    return parameters


def parameter_for(pipeline_class: type, setting: str) -> inspect.Parameter | None:
    """The parameter of the pipeline's call that takes a key of `PARAMETERS`."""
    accepted = call_parameters(pipeline_class)
    found = [accepted[name] for name in PARAMETERS[setting] if name in accepted]
    # Where `guidance_scale` has no default, it serves only distilled models, and the others ignore it.
    if setting == "guidance" and len(found) > 1 and found[0].default is None:
        return found[1]
    return next(iter(found), None)


def call_arguments(pipeline_class: type, **settings: Any) -> dict[str, Any]:
    """The keywords, besides the prompt, for those `settings` that are not None.

    It is an error if the pipeline lacks or would ignore one, or needs something else.
    """
    kind, accepted = pipeline_class.__name__, call_parameters(pipeline_class)
    if "prompt" not in accepted:
        raise OptionError(f"{kind} takes no prompt, so it can only be called from Python.")
    arguments = _named_arguments(pipeline_class, settings.pop("arg", None) or ())
    for name, value in settings.items():
        flag, parameter = "--" + name.replace("_", "-"), parameter_for(pipeline_class, name)
        if parameter and parameter.name in arguments:
            if value is not None:
                raise OptionError(f"{flag} and --arg {parameter.name} set the same thing. Give one of them.")
            continue
        if value is None:
            # A control image defaults to None, but no standard pipeline that takes one runs without it.
            controlled = name == "control_image" and not is_modular_class(pipeline_class)
            if parameter and (parameter.default is parameter.empty or controlled):
                raise OptionError(f"{kind} needs {flag}.")
            continue
        if parameter is None:
            raise OptionError(f"{kind} does not take {flag}.")
        if isinstance(value, int) and name != "guidance" and value < 1:
            raise OptionError(f"{flag} must be at least 1, not {value}.")
        arguments[parameter.name] = read_image(value) if name in ("image", "control_image") else value

    for name, parameter in accepted.items():
        required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if required and name not in ("self", "prompt", *arguments):
            raise OptionError(
                f"{kind} needs `{name}`, which has no flag. Give --arg {name}=..., or call it from Python."
            )
    if "negative_prompt" in arguments and "true_cfg_scale" in accepted:
        scale = arguments.get("true_cfg_scale", accepted["true_cfg_scale"].default)
        if scale is not None and scale <= 1:
            raise OptionError(f"{kind} would ignore --negative-prompt, since its true_cfg_scale is {scale}.")
    if arguments.get("true_cfg_scale", 1) > 1 and "negative_prompt" not in arguments:
        raise OptionError(
            f"{kind} heeds a --guidance above 1 only with a --negative-prompt, which may be a space."
        )
    return arguments


def _named_arguments(pipeline_class: type, pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    accepted, texts = call_parameters(pipeline_class), dict[str, list[str]]()
    for name, text in pairs:
        if name in _OURS:
            raise OptionError(f"--arg cannot set `{name}`, which the command sets itself.")
        if name not in accepted:
            raise OptionError(f"{pipeline_class.__name__} takes no {name!r}.{suggestion(name, accepted)}")
        texts.setdefault(name, []).append(text)
    return {name: read_value(accepted[name], given) for name, given in texts.items()}


def lacks_text_encoder(pipe: Any) -> bool:
    """Whether the pipeline has places for text encoders, and all of them are empty."""
    encoders = [part for name, part in pipe.components.items() if name.startswith("text_encoder")]
    return bool(encoders) and all(encoder is None for encoder in encoders)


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
