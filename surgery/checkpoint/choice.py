"""Chooses the linears that `format=` quantizes, for a conversion and for `optimize` alike."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.format.tiles import BLOCK
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.model.recipe import recipe_for_class
from surgery.checkpoint.source.ignore import Names
from surgery.errors import OptionError

Format = Literal["fp8", "nvfp4"]
FORMATS: tuple[Format, ...] = ("fp8", "nvfp4")
Patterns = str | Sequence[str] | None


@dataclass(frozen=True)
class Choice:
    """What becomes of one model's linears."""

    format: Format
    linears: tuple[str, ...]  # those to quantize
    ignored: frozenset[str]
    too_narrow: tuple[str, ...]  # would be quantized, if their width were a multiple of 16
    matched: frozenset[str]  # the user's patterns that cover a linear

    @property
    def algorithm(self) -> str:
        return f"{self.format.upper()} without data"


@dataclass(frozen=True)
class Request:
    """The user's `format` and `ignore`."""

    format: Format
    ignore: tuple[str, ...] = ()

    @classmethod
    def parse(cls, format: object, ignore: Patterns) -> "Request":
        patterns = (ignore,) if isinstance(ignore, str) else () if ignore is None else ignore
        if not isinstance(patterns, Collection) or not all(isinstance(item, str) for item in patterns):
            raise OptionError(
                f"ignore={brief(ignore)} is not a pattern such as 'blocks.0', or a list of them."
            )
        if len(patterns) > limits.IGNORE_PATTERNS:
            raise OptionError(f"The ignore patterns are over the limit of {limits.IGNORE_PATTERNS:,}.")
        if format is None and patterns:
            raise OptionError("ignore spares layers from being quantized, so it needs format (--format) too.")
        for known in FORMATS:
            if isinstance(format, str) and format.lower() == known:
                return cls(known, tuple(sorted(set(patterns))))
        raise OptionError(f"format must be {' or '.join(FORMATS)}, not {brief(format)}.")

    def choose(self, model: Architecture, component: str) -> Choice:
        """`component` is the model's name in its pipeline, with which a pattern may begin."""
        names = Names(model.linears)
        ignored, matched = spared_by_recipe(model, self.format), set()
        for pattern in self.ignore:
            own = "*" if component and pattern == component else pattern.removeprefix(f"{component}.")
            if covered := names.match(_with_children([own]))[0]:
                ignored |= covered
                matched.add(pattern)
        blocks, spared = set(model.blocks), ignored | model.sensitive
        wanted = [name for name in model.linears if block_of(name, blocks) and name not in spared]
        return Choice(
            self.format,
            linears=tuple(name for name in wanted if not model.linears[name][1] % BLOCK),
            ignored=frozenset(ignored),
            too_narrow=tuple(name for name in wanted if model.linears[name][1] % BLOCK),
            matched=frozenset(matched),
        )

    def objection(self, choices: Collection[Choice]) -> str:
        """Why the request cannot be what the user meant, given what it does to each unquantized model."""
        matched = {pattern for choice in choices for pattern in choice.matched}
        linears = [name for choice in choices for name in choice.linears]
        for pattern in self.ignore:
            if pattern not in matched:
                example = f" Those have names like {linears[-1]!r}." if linears else ""
                return f"The ignore pattern {brief(pattern)} matches no unquantized linear.{example}"
        if choices and not linears:
            return f"{self.format} leaves nothing to quantize: no block has a linear that is not spared."
        return ""


def spared_by_recipe(model: Architecture, format: str) -> set[str]:
    """FP8 is exact enough for every block, so it spares only what a recipe file adds to its family's."""
    if model.recipe is None:
        return set()
    names, usual, blocks = Names(model.linears), recipe_for_class(model.model_class), set(model.blocks)
    added = [pattern for pattern in model.recipe.ignore if not usual or pattern not in usual.ignore]
    spared = names.match(_with_children(list(model.recipe.ignore)))[0]
    # Block numbers are those of a full-size model. In a shallow one, they may leave nothing to quantize.
    too_shallow = all(name in spared for name in model.linears if block_of(name, blocks))
    if format == "fp8" or (too_shallow and model.recipe.or_generic):
        return names.match(_with_children(added))[0]
    return spared


def _with_children(patterns: list[str]) -> list[str]:
    return [*patterns, *(f"{pattern}.*" for pattern in patterns)]
