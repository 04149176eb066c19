"""The large modules outside the blocks, made cheap for group offloading to move.

It pins the blocks' weights, but in every step sends these to fresh pageable memory and back: half
a gigabyte for Wan, which can take a fifth as long as the step itself.
"""

from typing import Any

import torch
from diffusers.models import embeddings, normalization
from diffusers.models.transformers import transformer_wan
from torch import nn


class _LeavesToPinnedMemory(nn.Module):
    def to(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Only a call on this very module gets here: moving the whole model does not."""
        source = next(self.parameters()).device
        if source.type != "cuda" or args != (torch.device("cpu"),) or kwargs != {"non_blocking": False}:
            return super().to(*args, **kwargs)
        super().to("cpu", non_blocking=True)  # such copies land in torch's cache of pinned memory
        torch.cuda.current_stream(source).synchronize()
        return self


class WanTimeTextImageEmbedding(_LeavesToPinnedMemory, transformer_wan.WanTimeTextImageEmbedding):
    pass


class CombinedTimestepTextProjEmbeddings(
    _LeavesToPinnedMemory, embeddings.CombinedTimestepTextProjEmbeddings
):
    pass


class CombinedTimestepGuidanceTextProjEmbeddings(
    _LeavesToPinnedMemory, embeddings.CombinedTimestepGuidanceTextProjEmbeddings
):
    pass


class AdaLayerNormContinuous(_LeavesToPinnedMemory, normalization.AdaLayerNormContinuous):
    pass


def adopt(model: nn.Module) -> None:
    ours = {kind.__bases__[1]: kind for kind in _LeavesToPinnedMemory.__subclasses__()}
    for child in model.children():
        child.__class__ = ours.get(type(child), type(child))
