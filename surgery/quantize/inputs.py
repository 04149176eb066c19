"""Watches what the linears read during calibration. No input is kept alive."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from surgery.formats import BLOCK

BAND_ROWS = 4096  # bounds the FP32 copy of a long video's tokens


@dataclass
class Inputs:
    readers: list[list[nn.Module]] = field(default_factory=list)  # of each tensor, in their first calls
    devices: dict[nn.Module, torch.device] = field(default_factory=dict)  # under offload, not the weight's
    hessians: dict[nn.Module, Tensor] = field(default_factory=dict)  # XᵀX of each block: [K/16, 16, 16]


@contextlib.contextmanager
def watch_inputs(linears: Iterable[nn.Module], with_hessians: bool) -> Iterator[Inputs]:
    seen, readers = Inputs(), WeakIdKeyDictionary()

    def watch(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0]
        if layer not in seen.devices:
            seen.devices[layer] = x.device
            if x not in readers:
                seen.readers.append(readers.setdefault(x, []))
            readers[x].append(layer)
        if with_hessians:
            seen.hessians[layer] = seen.hessians.get(layer, 0) + _block_hessians(x)

    with contextlib.ExitStack() as hooks:
        for layer in linears:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        yield seen


@torch.no_grad()
def _block_hessians(x: Tensor) -> Tensor:
    count = x.shape[-1] // BLOCK
    total = torch.zeros(count, BLOCK, BLOCK, dtype=torch.float32, device=x.device)
    for band in x.reshape(-1, count, BLOCK).split(BAND_ROWS):
        blocks = band.float().transpose(0, 1)
        total.baddbmm_(blocks.mT, blocks)
    return total
