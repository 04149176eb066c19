"""16-bit attention with a store, for Hopper and heads of 128 (kernels/attention_wide.cu)."""

import functools
from typing import Any

import torch
from torch import Tensor

from surgery.errors import KernelError
from surgery.ops import attention_hopper, launch
from surgery.ops.attention import attend
from surgery.ops.attention_inputs import TILE as HEAD_DIM
from surgery.ops.operand import Operand, Store
from surgery.ops.registry import STORE_SCHEMA, define
from surgery.ops.store import write_reference


@functools.cache
def available(device: torch.device, head_dim: int) -> bool:
    return (
        device.type == "cuda" and head_dim == HEAD_DIM and torch.cuda.get_device_capability(device) == (9, 0)
    )


def _reference(q: Tensor, k: Tensor, v: Tensor, *store: Any) -> None:
    write_reference(attend(q.float(), k.float(), v.float(), HEAD_DIM).to(q.dtype), *store)


def _launch(q: Tensor, k: Tensor, v: Tensor, *store: Any) -> None:
    (batch, _, width), keys = q.shape, k.shape[1]
    launch.require(q, "K", k, (batch, keys, width), q.dtype)
    launch.require(q, "V", v, k.shape, q.dtype)
    if not keys or width % HEAD_DIM or not available(q.device, HEAD_DIM):
        raise KernelError(
            f"This attention needs Hopper, keys and whole heads of {HEAD_DIM}; K is {list(k.shape)}"
        )
    if q.numel():
        attention_hopper.run_wide(q, k, v, *store)


_op = define(
    f"attention_wide(Tensor q, Tensor k, Tensor v, {STORE_SCHEMA}) -> ()", cpu=_reference, cuda=_launch
)


def attention_wide(q: Tensor, k: Tensor, v: Tensor, store: Store) -> Operand:
    """Attention over `[B, S, H * 128]` tensors in the model's dtype."""
    out = store.allocate(q, q.shape, q.dtype)
    _op(q, k, v, *out, store.scale, store.factor, store.column)
    return out
