"""Moves a checkpoint's packed weights to the GPU through a pinned buffer.

Their tensors are views of a mapped file. A plain copy has the driver fault in every page on one thread,
whereas torch fills the buffer on several cores.
"""

import torch
from torch import Tensor

from surgery.cuda import background

BUFFER_BYTES = 2**25
SMALL_BYTES = 2**20  # a tensor under this size has too few pages to share out


def upload(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Floating tensors stay. They may yet be cast, and the GPU would then hold both forms."""
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")

    def moved(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.nbytes < SMALL_BYTES:
            return tensor
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        pieces = (each.flatten().view(torch.uint8).split(BUFFER_BYTES) for each in (tensor, result))
        for source, target in zip(*pieces, strict=True):
            target.copy_(buffer[: len(source)].copy_(source))  # which returns once the buffer has been read
        return result

    with background.sharing_cores():
        return {name: moved(tensor) for name, tensor in tensors.items()}
