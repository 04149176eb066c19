"""Makes a torch op of a kernel and its reference."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("surgery", "FRAGMENT")

# The trailing arguments of every producer: `*operand, store.scale, store.factor, store.column`.
STORE_SCHEMA = (
    "Tensor(x!)? dense, Tensor(y!)? codes, Tensor(z!)? block_scales, Tensor? scale, float factor, int column"
)


def define(schema: str, *, cpu: Callable[..., None], cuda: Callable[..., None]) -> Callable[..., None]:
    """Registers `surgery::<name>` and returns the function to call.

    Ops return nothing and write into tensors that the caller allocated, so they need no shape
    function. The first argument is a tensor and decides the device. Eager CUDA calls skip the
    dispatcher, which would cost as much as the launch.
    """
    name = schema[: schema.index("(")]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, cpu, "CPU")
    _LIBRARY.impl(name, cuda, "CUDA")
    torch.library.register_fake(f"surgery::{name}", lambda *args: None, lib=_LIBRARY)
    op = getattr(torch.ops.surgery, name).default

    def call(first: torch.Tensor, *rest: Any) -> None:
        if torch.compiler.is_compiling() or type(first) not in (torch.Tensor, torch.nn.Parameter):
            op(first, *rest)
        elif first.is_cuda:
            cuda(first, *rest)
        else:
            with torch.no_grad():
                op(first, *rest)

    return call
