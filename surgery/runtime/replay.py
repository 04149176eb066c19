"""Runs a block from a tape of its launches, once it has seen the same call twice.

Short steps would otherwise wait for the host. The results are the same either way,
so wherever there is a doubt the block simply runs its Python.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as all_modules

from surgery.ops import tape
from surgery.options import Options
from surgery.runtime import backends
from surgery.runtime.hooks import is_bare
from surgery.runtime.snapshot import Snapshot, is_plain

# Recording keeps all of a block's intermediate tensors at once. With more values than this in the
# hidden states that would cost memory, and the GPU is the slower side anyway.
MAX_VALUES = 2**25
MAX_TAPES = 4
# Modules from elsewhere could launch kernels that a recording does not see.
_KNOWN = ("surgery.", "torch.nn.modules.", "diffusers.models.", "peft.tuners.lora.layer")
_MAX_PAUSE = 64


def status(options: Options, blocks: list[Any]) -> str:
    if not (options.replay_launches and options.fuse):
        return "off"
    recorded = sum(any(block.replayer.tapes.values()) for block in blocks)
    return f"on, {recorded} of {len(blocks)} blocks recorded"


def awaits_recording(model: torch.nn.Module) -> bool:
    """Whether some block has seen a call once, and would record it the next time."""
    replayers = (vars(module).get("replayer") for module in model.modules())
    return any(None in replayer.tapes.values() for replayer in replayers if replayer is not None)


def pays(x: Tensor) -> bool:
    return x.is_cuda and x.numel() <= MAX_VALUES


class Replayer:
    """One block's tapes, by the layout of its inputs. None stands for a call that was seen once."""

    def __init__(self) -> None:
        self.tapes: dict[Hashable, tape.Tape | None] = {}
        self.snapshot: Snapshot | None = None
        self.options: Options | None = None
        self.pause = self.next_pause = 0

    def __reduce__(self) -> tuple:
        return Replayer, ()

    def __call__(self, block: Any, *args: Any) -> Any:
        options = block.runtime.options
        wanted = options.replay_launches and options.fuse
        if torch.compiler.is_compiling() or not wanted or not pays(args[0]) or _is_observed():
            return block.compute(*args)
        inputs: list[Tensor] = []
        for value in args:
            if type(value) is tuple:
                inputs += value
            elif value is not None and (type(value) is not dict or value):
                inputs.append(value)
        if set(map(type, inputs)) != {Tensor}:
            return block.compute(*args)

        snapshot = self.snapshot
        if snapshot is None or options is not self.options or not snapshot.holds():
            self._start_afresh(block, options)
            if (snapshot := self.snapshot) is None:
                return block.compute(*args)

        starts: list[Any] = [x.data_ptr() - x.storage_offset() * x.itemsize for x in inputs]
        layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype, x.get_device()) for x in inputs]
        # Also which inputs share a storage, and how each is aligned.
        key = (
            *layouts,
            *map(starts.index, starts),
            *[start % 16 for start in starts],
            backends.none_chosen(),
        )
        if (recorded := self.tapes.get(key)) is not None:
            self.next_pause = 0
            return recorded(inputs, starts)
        if key not in self.tapes or (args[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            if len(self.tapes) >= MAX_TAPES:
                self.tapes = {}
            self.tapes[key] = None
            return block.compute(*args)

        weights = [functools.partial(owner.get, name) for owner, name in zip(*snapshot.tensors, strict=True)]
        result, self.tapes[key] = tape.record(functools.partial(block.compute, *args), inputs, weights)
        if self.tapes[key] is None:
            self.snapshot = None
        return result

    def _start_afresh(self, block: Any, options: Options) -> None:
        """Where the block keeps changing, as under offloading, this is tried ever more rarely."""
        self.tapes, self.snapshot = {}, None
        if options is not self.options:
            self.options, self.pause, self.next_pause = options, 0, 0
        if self.pause:
            self.pause -= 1
            return
        self.pause, self.next_pause = self.next_pause, min(2 * self.next_pause + 1, _MAX_PAUSE)
        if _is_recordable(block):
            self.snapshot = Snapshot(block, inside=True)


def _is_observed() -> bool:
    """Whether something outside the model expects to see, or to change, each call."""
    return bool(
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch.is_autocast_enabled("cuda")
    )


def _is_recordable(block: Any) -> bool:
    attentions = [block.get_submodule(name) for name in block.attentions]
    return (
        not block.parts.disturbed()
        and not any(a.needs_tensors() or a.processor._parallel_config is not None for a in attentions)
        and all(is_plain(tensor) for tensor in (*block.parameters(), *block.buffers()))
        and all(
            type(module).__module__.startswith(_KNOWN) and is_bare(module) and not module._compiled_call_impl
            for module in block.modules()
            if module is not block
        )
    )
