"""The options of a loaded transformer, their environment names, and their checks."""

import dataclasses
import difflib
import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

from surgery.errors import OptionError

Function = TypeVar("Function", bound=Callable[..., Any])

HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
CHOICES = {
    "activations": ("auto", "nvfp4", "fp8", "bf16"),
    "attention": ("bf16", "fp8", "int8"),
    "gemm": ("auto", "cublas", "triton", "fixed"),
    "mlp_gelu": ("full", "single", "dual", "1", "0"),
    "sparse_method": ("regroup", "topk"),
    "weights": ("packed", "expanded"),
}
# Ours first: it wins over the name that TensorRT-LLM uses.
DISABLE_FUSION = ("SURGERY_DISABLE_FUSION", "TRTLLM_DISABLE_NVFP4_LAYERNORM_FUSION")
FUSED_MLP_GELU = ("SURGERY_FUSED_MLP_GELU", "TRTLLM_FLUX_FUSED_MLP_GELU")


@dataclass(frozen=True)
class Options:
    """docs/runtime.md describes each one."""

    activations: str = "auto"
    attention: str = "bf16"
    attention_min_tokens: int | None = None
    attention_exempt: tuple[str, ...] = ()
    attention_density: float | None = None
    sparse_method: str = "regroup"
    dense_steps: int | float = 0.2
    stock_attention: bool = False
    gemm: str = "auto"
    fuse: bool = True
    share_quantization: bool = True
    mlp_gelu: str = "full"
    weights: str = "packed"
    cuda_graph: bool = False
    replay_launches: bool = True

    @classmethod
    def at_load(cls, **given: Any) -> "Options":
        """The defaults, overridden by the environment, overridden by `given`."""
        if "fuse" not in given and (found := _read(DISABLE_FUSION, ("0", "1"))):
            given["fuse"] = found == "0"
        if "mlp_gelu" not in given and (found := _read(FUSED_MLP_GELU, CHOICES["mlp_gelu"])):
            given["mlp_gelu"] = found
        return cls().changed(**given)

    def changed(self, **changes: Any) -> "Options":
        options = dataclasses.replace(self, **{name: _check(name, value) for name, value in changes.items()})
        if options.weights == "expanded" and options.activations not in ("auto", "fp8"):
            raise OptionError(
                f"weights='expanded' serves only 'fp8' mode, not activations={options.activations!r}. "
                "Choose activations='fp8' or weights='packed'."
            )
        if options.attention_density is not None and options.attention == "bf16":
            raise OptionError(
                f"attention_density={options.attention_density} needs 8-bit attention, not attention='bf16'. "
                "Choose attention='int8', or attention_density=None."
            )
        return options

    @property
    def is_sparse(self) -> bool:
        return self.attention_density is not None and self.attention_density < 1

    def exempts(self, block: str) -> bool:
        return any(fnmatchcase(block, pattern) for pattern in self.attention_exempt)


NAMES = tuple(field.name for field in dataclasses.fields(Options))


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that names the nearest of `known`, or nothing if none is near."""
    return "".join(
        f" Did you mean {near!r}?" for near in difflib.get_close_matches(name.lower(), list(known), 1)
    )


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    names = list(dict.fromkeys(known))
    for name in given:
        if name not in names:
            raise OptionError(
                f"There is no option {name!r}.{suggestion(name, names)} The options are {', '.join(names)}."
            )


def keywords(function: Callable[..., Any]) -> list[str]:
    """The arguments that `function` declares and that can be given by name."""
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self"
    ]


def also_takes(*names: str) -> Callable[[Function], Function]:
    """For a function with `**options`: refuses a keyword that is neither its own nor among `names`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            refuse_unknown(kwargs, (*keywords(function), *names))
            return function(*args, **kwargs)

        return cast(Function, checked)

    return decorate


def _read(names: tuple[str, ...], choices: tuple[str, ...]) -> str | None:
    for name in names:
        if value := os.environ.get(name, "").strip():
            return _choose(name, value, choices)
    return None


def _choose(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise OptionError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
    return value.lower()


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _check(name: str, value: Any) -> Any:
    refuse_unknown([name], NAMES)
    if name in CHOICES:
        return _choose(name, str(value) if type(value) is int else value, CHOICES[name])
    if name == "attention_min_tokens":
        if value is not None and (type(value) is not int or value < 0):
            raise OptionError(f"{name}={value!r} is neither None nor a whole number from 0 up.")
    elif name == "attention_density":
        if value is not None and not (_is_number(value) and 0 < value <= 1):
            raise OptionError(
                f"{name}={value!r} is not a share above 0 and at most 1. Give one such as 0.25 for a quarter "
                "of the key blocks, or None for dense attention."
            )
        return None if value is None else float(value)
    elif name == "dense_steps":
        is_count = isinstance(value, numbers.Integral)
        if not (_is_number(value) and value >= 0 and (is_count or value <= 1)):
            raise OptionError(
                f"{name}={value!r} is neither a count of steps, such as 3, nor a share from 0.0 to 1.0."
            )
        return int(value) if is_count else float(value)
    elif name == "attention_exempt":
        value = (value,) if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(isinstance(pattern, str) for pattern in value):
            raise OptionError(
                f"{name}={value!r} is not a list of block names such as ['blocks.3', 'blocks.2?']."
            )
        return tuple(value)
    elif not isinstance(value, bool):
        raise OptionError(f"{name}={value!r} is not one of True, False.")
    return value
