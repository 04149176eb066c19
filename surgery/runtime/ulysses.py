"""Ulysses' exchange for 8-bit attention, which diffusers' closed list of back ends cannot run.

Each rank holds all heads of some tokens. One all-to-all gives it all tokens of some heads, and a
second one undoes that. Q and K travel as they are: one byte a value in `fp8` attention.
"""

from typing import Any

import torch
from torch import Tensor

from surgery.errors import OptionError


def ranks(parallel: Any) -> int:
    config = None if parallel is None else parallel.context_parallel_config
    return 1 if config is None else config.ulysses_degree * config.ring_degree


def split_heads(
    parallel: Any, head_dim: int, query: Tensor, key: Tensor, values: tuple[Tensor, ...]
) -> list[Tensor]:
    """Q, K and V, each from `[B, S, W]` to `[B, S x ranks, W / ranks]`."""
    config, count = parallel.context_parallel_config, ranks(parallel)
    if config.ring_degree > 1 or config.ulysses_anything:
        raise OptionError(
            "8-bit attention runs with ulysses_degree alone, not with ring_degree or ulysses_anything. "
            "Drop those, or choose attention='bf16'."
        )
    if (heads := query.shape[2] // head_dim) % count:
        raise OptionError(f"ulysses_degree={count} does not divide this model's {heads} attention heads.")
    value = values[0] if len(values) == 1 else torch.cat(values, 1)
    received = [_exchange(parallel, x.unflatten(2, (count, -1)).movedim(2, 0)) for x in (query, key, value)]
    return [x.movedim(0, 1).flatten(1, 2) for x in received]


def split_tokens(parallel: Any, out: Tensor) -> Tensor:
    """The inverse: `[B, S x ranks, W / ranks]` to `[B, S, W]`."""
    received = _exchange(parallel, out.unflatten(1, (ranks(parallel), -1)).movedim(1, 0))
    return received.movedim(0, 2).flatten(2, 3)


def _exchange(parallel: Any, x: Tensor) -> Tensor:
    """Sends `x[i]` to rank `i`."""
    import torch.distributed._functional_collectives as collectives  # traceable; not in every build of torch

    group = parallel.context_parallel_config._ulysses_mesh.get_group()
    received = collectives.all_to_all_single(x.contiguous(), None, None, group)
    return received.wait() if isinstance(received, collectives.AsyncCollectiveTensor) else received
