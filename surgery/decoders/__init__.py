"""The fused decoders. Each design is a function of the stock decoder's modules."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from surgery.decoders import causal, group_norm


class Design(NamedTuple):
    function: Callable[..., Tensor]  # takes the stock decoder, a `Run`, and the arguments of its `forward`
    miniature: Callable[[dict[str, Any]], dict[str, Any]]  # a config like the given one, with few channels
    sample: tuple[int, ...]  # a latent's axes after its channels, for trying the design out


CAUSAL = Design(causal.decoder, causal.miniature, (3, 2, 3))
GROUP_NORM = Design(group_norm.decoder, group_norm.miniature, (2, 3))

# By the name of the VAE's class in diffusers.
DESIGNS = {
    "AutoencoderKL": GROUP_NORM,
    "AutoencoderKLFlux2": GROUP_NORM,
    "AutoencoderKLQwenImage": CAUSAL,
    "AutoencoderKLWan": CAUSAL,
}
