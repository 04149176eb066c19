"""Which tokens of an attention call may be pooled. Only the picture's are: the text's stay exact."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery.ops.attention.problem import Sparsity

# With fewer keys than this, ordering and choosing blocks would eat most of what they save.
MIN_SPARSE_TOKENS = 8192


Arguments = dict[str, Any]  # of the model's call, by name


class TokenOrder(NamedTuple):
    """Which of a class's modules attend among the picture, and where its text stands."""

    stacks: tuple[str, ...]  # in the order in which they run
    attentions: tuple[str, ...]  # by their names in a block
    text: str = "absent"  # or "first", or "last"
    # The picture's tokens, for modules that get one joined sequence. Without it, they get the two streams
    # apart, or else the picture alone.
    picture_tokens: Callable[[Arguments], int | None] | None = None
    # For a class that places its tokens by index: the same call, with the picture in one piece.
    rearranged: Callable[[Arguments], Arguments] | None = None


def rows_of_input(call: Arguments) -> int:
    return call["hidden_states"].shape[1]


TEXT_FIRST = TokenOrder(
    ("transformer_blocks", "single_transformer_blocks"), ("attn",), "first", rows_of_input
)


def sparse_kind(kind: str) -> str:
    """Sparse kernels have 8 bits. A module that calibration left in 16 takes INT8, which needs no scales."""
    return "int8" if kind == "bf16" else kind


class ModelCall:
    """The host fills this in while the model runs, for the blocks that get one joined sequence."""

    def __init__(self) -> None:
        self.picture: int | None = None  # its tokens, on all ranks together


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call = ModelCall()  # an object of its own: torch.compile loses writes to a `local`'s subclass


this_thread = _Thread()


class Sparse(NamedTuple):
    """The options, and the order of the tokens, for one attention module."""

    density: float
    method: str
    min_tokens: int
    text: str  # where it stands among the keys: "first", "last", or "absent"
    joined: bool  # a module that gets one sequence gets the text in it
    # Each rank holds a slice of the joined sequence. Otherwise it joins its slices of the text and picture.
    joined_before_split: bool

    def among(self, keys: int, picture: int | None, ranks: int) -> Sparsity | None:
        """For `keys` keys on all ranks together, of which this rank's `picture` are not text. None: dense."""
        if keys < self.min_tokens:
            return None
        if self.text == "absent":
            return Sparsity(self.density, self.method, 0, keys)
        tokens = this_thread.call.picture if picture is None else picture * ranks
        if tokens is None or tokens > keys:
            if not torch.compiler.is_compiling():
                message = "Attention stays dense, since this call does not show which of its tokens are text."
                warnings.warn(message, stacklevel=2)
            return None
        start = keys - tokens if self.text == "first" else 0
        return Sparsity(self.density, self.method, start, start + tokens)

    def interleaving(self, sparsity: Sparsity, keys: int, ranks: int) -> "Interleaving | None":
        """How the text lies among the picture once the ranks' tokens have been gathered, if it does."""
        if ranks == 1 or self.joined_before_split or sparsity.stop - sparsity.start == keys:
            return None
        return Interleaving(ranks, sparsity.start or sparsity.stop)


class Interleaving(NamedTuple):
    """Two streams that alternate along tokens, a slice of each from every rank."""

    ranks: int
    first: int  # tokens of the stream that comes first

    def undo(self, x: Tensor) -> Tensor:
        """`[a0, b0, a1, b1]` to `[a0, a1, b0, b1]`."""
        streams = torch.unflatten(x, 1, (self.ranks, -1)).tensor_split([self.first // self.ranks], 2)
        return torch.cat([stream.flatten(1, 2) for stream in streams], 1)

    def redo(self, x: Tensor) -> Tensor:
        streams = x.tensor_split([self.first], 1)
        return torch.cat([torch.unflatten(stream, 1, (self.ranks, -1)) for stream in streams], 2).flatten(
            1, 2
        )
