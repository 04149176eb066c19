"""Ulysses' exchange for 8-bit attention, which diffusers' closed list of back ends cannot run.

Each rank holds all heads of some tokens. One all-to-all gives it all tokens of some heads, and a
second one undoes that. Q and K travel as they are: one byte a value in `fp8` attention.
"""

from typing import Any

from torch import Tensor

from surgery import torch_private
from surgery.errors import OptionError
from surgery.runtime.diffusers_private import ulysses_group


class Ulysses:
    def __init__(self, parallel: Any) -> None:
        self.parallel, self._config = parallel, parallel.context_parallel_config
        self.ranks = 1 if self._config is None else self._config.ulysses_degree * self._config.ring_degree

    @property
    def is_even(self) -> bool:
        """Whether the exchange is Ulysses' alone, among ranks that hold equally many tokens."""
        return self._config is None or not (self._config.ring_degree > 1 or self._config.ulysses_anything)

    def split_heads(self, head_dim: int, *tensors: Tensor) -> list[Tensor]:
        """Each from `[B, S, W]` to `[B, S x ranks, W / ranks]`."""
        if not self.is_even:
            raise OptionError(
                "8-bit attention runs with ulysses_degree alone, not with ring_degree or ulysses_anything. "
                "Drop those, or choose attention='bf16'."
            )
        if (heads := tensors[0].shape[2] // head_dim) % self.ranks:
            raise OptionError(
                f"ulysses_degree={self.ranks} does not divide this model's {heads} attention heads."
            )
        received = [self._exchange(x.unflatten(2, (self.ranks, -1)).movedim(2, 0)) for x in tensors]
        return [x.movedim(0, 1).flatten(1, 2) for x in received]

    def split_tokens(self, out: Tensor) -> Tensor:
        """The inverse: `[B, S x ranks, W / ranks]` to `[B, S, W]`."""
        return self._exchange(out.unflatten(1, (self.ranks, -1)).movedim(1, 0)).movedim(0, 2).flatten(2, 3)

    def _exchange(self, x: Tensor) -> Tensor:
        return torch_private.all_to_all(x, ulysses_group(self._config))
