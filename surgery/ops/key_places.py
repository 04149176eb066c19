"""Turns a padding mask into an order of the keys and a length for each sample (kernels/key_places.cu)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.cuda.launch import Launched
from surgery.cuda.nvrtc import Kernel
from surgery.cuda.parameters import INTEGER, POINTER, Rows, structure
from surgery.errors import KernelError
from surgery.ops.registry import Op

_Params = structure("Params", kept=Rows, masked=INTEGER, keys=INTEGER, places=POINTER, lengths=POINTER)
_KERNEL = Kernel("key_places.cu", "key_places", _Params, threads=1024)


class KeyPlaces(NamedTuple):
    places: Tensor  # int32 [B, keys]: where each key goes. The kept ones come first, in their order.
    lengths: Tensor  # int32 [B]: how many are kept


def key_places(kept: Tensor, keys: int) -> KeyPlaces:
    """`kept` is a boolean `[B, keys or fewer]`; the keys past its end are kept. The host never reads it."""
    if kept.dtype != torch.bool or kept.ndim != 2 or kept.shape[1] > keys:
        raise KernelError(f"A mask of {keys} keys cannot be {kept.dtype} {list(kept.shape)}")
    batch = kept.shape[0]
    out = KeyPlaces(kept.new_empty(batch, keys, dtype=torch.int32), kept.new_empty(batch, dtype=torch.int32))
    _op.on(kept)(kept, out)
    return out


def _reference(kept: Tensor, out: KeyPlaces) -> None:
    kept = F.pad(kept, (0, out.places.shape[1] - kept.shape[1]), value=True)
    out.lengths.copy_(kept.sum(1))
    out.places.copy_(torch.where(kept, kept.cumsum(1), out.lengths[:, None] + (~kept).cumsum(1)) - 1)


def _launch(kept: Tensor, out: KeyPlaces) -> Launched | None:
    return _KERNEL.on(kept.get_device())(
        (kept.shape[0], 1, 1),
        kept=Rows(kept.data_ptr(), *kept.stride()),
        masked=kept.shape[1],
        keys=out.places.shape[1],
        places=out.places.data_ptr(),
        lengths=out.lengths.data_ptr(),
    )


_op = Op("key_places", _reference, _launch, ("out_places", "out_lengths"))


def variants() -> Iterator[Kernel]:
    yield _KERNEL
