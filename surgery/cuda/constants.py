"""FP32 scalars on the device, for libraries that take every scale by address."""

import torch
from torch import Tensor

_constants: dict[tuple[torch.device, float], Tensor] = {}


def constant(device: torch.device, value: float) -> Tensor:
    """FP32 `[1]`, filled once and never freed, so that graphs may keep its address."""
    tensor = _constants.get((device, value))
    if tensor is None:
        tensor = torch.full((1,), value, dtype=torch.float32, device=device)
        # During capture the fill is only recorded, so the tensor is of no use outside that graph.
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()  # any stream may read it from now on
            tensor = _constants.setdefault((device, value), tensor)  # another thread's may be in use
    return tensor
