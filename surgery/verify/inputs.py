"""The arguments of the forward call that is verified: seeded noise, or the user's own."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from surgery import families
from surgery.errors import OptionError, SurgeryError
from surgery.runtime.loaded import loaded, model_dtype

DEFAULT_TOKENS = 256
MAX_TOKENS = 2**18  # over three times the 75,600 of a 720p video
# The model reads these at full precision, or casts them itself.
_UNCAST = ("timestep", "guidance", "img_ids", "txt_ids")


def random_inputs(model: Any, tokens: int = DEFAULT_TOKENS) -> dict[str, Tensor]:
    """One image of at least `tokens` tokens, halfway through denoising."""
    name, dtype = loaded(model).plan.family, model_dtype(model)
    if name is None:
        raise OptionError(f"No input can be made up for a {type(model).__name__}. Pass one with --inputs.")
    if not 1 <= tokens <= MAX_TOKENS:
        raise OptionError(f"--tokens must be from 1 to {MAX_TOKENS}, not {tokens}.")
    width = math.isqrt(tokens - 1) + 1
    rng = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng).to(dtype)

    inputs = families.family(name).sample_inputs(model.config, -(-tokens // width), width, normal)
    return {key: tensor.to(model.device) for key, tensor in inputs.items()}


def read_inputs(model: Any, path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, once the model has shown that it can run on them."""
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise OptionError(f"--inputs: cannot read {path} as a safetensors file ({error}).") from error
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    inputs = {}
    for name, tensor in saved.items():
        if name not in names:
            raise OptionError(f"--inputs: {path} holds {name!r}. The arguments are {', '.join(names)}.")
        if not tensor.double().isfinite().all():
            raise OptionError(f"--inputs: {name} in {path} is not finite.")
        inputs[name] = tensor.to(model.device, tensor.dtype if name in _UNCAST else model_dtype(model))
    try:
        with torch.no_grad():
            model(**inputs)
    except (SurgeryError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError) as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        raise OptionError(
            f"--inputs: the model cannot run on {shapes or 'an empty file'}: {error}"
        ) from error
    return inputs
