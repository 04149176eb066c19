"""The kernels have no backward pass. This makes asking for one an error instead of a wrong gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from surgery.torch_private import tree_leaves, tree_map_only


# An op, because torch.compile traces a backward pass even if it never runs.
@torch.library.custom_op("surgery::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor, source: Tensor) -> Tensor:
    raise RuntimeError(
        "Gradients do not flow through a re-packed transformer, which is for inference. "
        "Train on the BF16 model, and load the resulting LoRA here."
    )


_refuse.register_fake(lambda gradient, source: torch.empty_like(source))


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*sources)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[_refuse(gradient, source) for source in ctx.saved_tensors]


def without_gradients(module: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
    """`forward(*args)`. The result depends on whatever needs a gradient, and refuses to give one."""
    with torch.no_grad():
        result = forward(*args)
    tensors = [*tree_leaves(args), *module.parameters()]
    sources = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.requires_grad]
    if not sources:
        return result
    return tree_map_only(Tensor, lambda output: _Barrier.apply(output, *sources), result)
