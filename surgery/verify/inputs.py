"""The arguments of the forward call that is verified: seeded noise, or the user's own."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surgery import families
from surgery.errors import OptionError, SurgeryError
from surgery.runtime.loaded import loaded, model_dtype
from surgery.torch_private import tree_leaves, tree_map_only
from surgery.verify.input_file import nested, read_entries

DEFAULT_TOKENS = 256
MAX_TOKENS = 2**18  # over three times the 75,600 of a 720p video
# The model reads these at full precision, or casts them itself.
_UNCAST = ("timestep", "guidance", "img_ids", "txt_ids")


def check_tokens(tokens: int) -> None:
    if not 1 <= tokens <= MAX_TOKENS:
        raise OptionError(f"--tokens must be from 1 to {MAX_TOKENS}, not {tokens}.")


def random_inputs(model: Any, tokens: int = DEFAULT_TOKENS) -> dict[str, Any]:
    """One image of at least `tokens` tokens, halfway through denoising."""
    name, dtype = loaded(model).plan.family, model_dtype(model)
    if name is None:
        raise OptionError(f"No input can be made up for a {type(model).__name__}. Pass one with --inputs.")
    check_tokens(tokens)
    width = math.isqrt(tokens - 1) + 1
    rng = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng).to(dtype)

    inputs = families.family(name).sample_inputs(model.config, -(-tokens // width), width, normal)
    return tree_map_only(Tensor, lambda tensor: tensor.to(model.device), inputs)


def read_inputs(model: Any, path: Path) -> dict[str, Any]:
    """The arguments in a safetensors file, once the model has shown that it can run on them."""
    tensors, others, tuples = read_entries(path)
    others.pop("return_dict", None)
    _check_entries(model, path, tensors, others)
    dtype, failures = model_dtype(model), []
    for cast in _casts(tensors, loaded(model).plan.family is not None):
        moved = {name: x.to(model.device, dtype if name in cast else x.dtype) for name, x in tensors.items()}
        inputs = nested(moved | others, tuples)
        try:
            outputs_of(model, inputs)
        except (SurgeryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a stock forward checks little, so it may fail in any way
            failures.append(error)
        else:
            return inputs
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    raise OptionError(
        f"--inputs: the model cannot run on {shapes or 'a file without tensors'}: {failures[0]}"
    ) from failures[0]


def _check_entries(model: Any, path: Path, tensors: dict[str, Tensor], others: dict[str, Any]) -> None:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name in (*tensors, *others):
        if name.partition(".")[0] not in names and not takes_any:
            raise OptionError(
                f"--inputs: {path} holds {name!r}. The arguments of {type(model).__name__} are "
                f"{', '.join(names)}."
            )
    for name, tensor in tensors.items():
        values = tensor if tensor.is_complex() else tensor.double()
        if "mask" in name:  # an additive mask leaves a key out with minus infinity
            values = values[values != -math.inf]
        if not values.isfinite().all():
            raise OptionError(f"--inputs: {name} in {path} is not finite.")


def _casts(tensors: dict[str, Tensor], fused: bool) -> list[set[str]]:
    """The tensors to cast to the model's dtype: the likeliest choice first, then any other to try."""
    floating = {name for name, x in tensors.items() if x.is_floating_point()}
    if fused:  # its masks are inside a dict, and its own arguments are all floating
        return [(floating | {name for name in tensors if "." not in name}) - set(_UNCAST)]
    # A 16-bit pipeline passes FP32 where the model wants it. In a file without 16 bits, only names tell.
    narrow = {name for name in floating if tensors[name].element_size() <= 2}
    likeliest = narrow or floating - set(_UNCAST)
    return [likeliest] if likeliest == floating else [likeliest, floating]


@torch.no_grad()
def outputs_of(model: Any, inputs: dict[str, Any]) -> list[Tensor]:
    """Runs the model on a copy of `inputs`, since a stock forward may write to them."""
    plain = (
        {"return_dict": False} if "return_dict" in inspect.signature(type(model).forward).parameters else {}
    )
    return floating_tensors(model(**copied(inputs) | plain), type(model).__name__)


def copied(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def floating_tensors(result: Any, source: str) -> list[Tensor]:
    """Those in what `source` returned, however they are nested in lists, tuples and dicts."""
    found = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not found:
        raise SurgeryError(f"{source} returned a {type(result).__name__} without a tensor to compare.")
    return found
