"""The number formats that calibration can write, and the ways to choose their weights' scales."""

from dataclasses import dataclass

from surgery.errors import OptionError

# The first of each is its default. FP8 has no block scales to search.
ALGORITHMS = {"nvfp4": ("hessian", "mse", "max"), "fp8": ("max",)}


@dataclass(frozen=True)
class Method:
    format: str
    algorithm: str


def choose_method(format: str, algorithm: str | None) -> Method:
    if not isinstance(format, str) or format not in ALGORITHMS:
        raise OptionError(f"format={format!r} is not one of {', '.join(map(repr, ALGORITHMS))}.")
    offered = ALGORITHMS[format]
    if algorithm is not None and algorithm not in offered:
        raise OptionError(
            f"The format {format} has no algorithm {algorithm!r}. It takes {', '.join(map(repr, offered))}."
        )
    return Method(format, algorithm or offered[0])
