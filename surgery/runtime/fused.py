"""Runs a family's function in place of a stock module's `forward`, and keeps its bindings and recordings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surgery import torch_private
from surgery.engine import replay
from surgery.engine.gradients import without_gradients
from surgery.engine.guard import Guard
from surgery.engine.precision import Precision
from surgery.engine.run import Run, Unfused
from surgery.engine.sparsity import this_thread
from surgery.families import Block
from surgery.runtime import attention_override, diffusers_private, lora, offload
from surgery.runtime.adopt import BINDING, stock_forward
from surgery.runtime.binding import BoundModule, bind, require_slices
from surgery.runtime.hooks import is_bare
from surgery.runtime.layout import Layout, find

_MAX_BINDINGS = 16
# Modules from elsewhere could keep state, or launch kernels, that a recording does not see.
_KNOWN = ("surgery.", "torch.nn.modules.", "diffusers.models.", "peft.tuners.lora.layer")
_FUSED, _UNFUSED = Run(), Unfused()


class _Kept:
    """All that holds for as long as the guard sees the module unchanged."""

    def __init__(self, module: Any, layout: Layout) -> None:
        self.guard = Guard(module, BINDING, lora.settings_of)
        self.bound: dict[tuple, BoundModule] = {}
        self.replayer = replay.Replayer(self.guard)
        processors = [getattr(find(module, path), "processor", None) for path in layout.attentions.values()]
        self.recordable = not any(map(diffusers_private.parallel_config, processors)) and all(
            type(inner).__module__.startswith(_KNOWN)
            and is_bare(inner)
            and not torch_private.is_compiled(inner)
            for inner in module.modules()
            if inner is not module
        )


class FusedBinding:
    """For a fused block, or for an attention module in one. `configure` sets the first two attributes."""

    precision: Precision
    replays = False

    def __init__(
        self, function: Callable[..., Any], layout: Layout, block_name: str, block: Block | None = None
    ) -> None:
        self.function, self.layout, self.block_name, self.block = function, layout, block_name, block
        self.first_argument = list(inspect.signature(function).parameters)[2]  # has the device and dtype
        self._kept: _Kept | None = None

    @property
    def attention_names(self) -> tuple[str, ...]:
        """In the block."""
        return tuple(self.layout.attentions)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def forward(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            return without_gradients(module, functools.partial(self.forward, module), args, kwargs)
        x: Tensor = args[0] if args else kwargs[self.first_argument]
        precision = self.precision
        if precision.sparse:
            precision = precision.in_this_step()
        if torch.compiler.is_compiling():  # the compiler guards all that binding reads
            return self.compute(module, self.bind(module, precision, x.device, x.dtype), args, kwargs)

        kept = self._kept
        if kept is None or kept.guard.modules_changed(module):
            kept = self._kept = _Kept(module, self.layout)
        setting = (
            precision,
            x.device,
            x.dtype,
            attention_override.in_force(),
            torch_private.has_global_hooks(),
            torch.nn.functional.linear,
        )
        bound = kept.bound.get(setting)
        if bound is None:
            if len(kept.bound) >= _MAX_BINDINGS:
                kept.bound = {}
            bound = kept.bound[setting] = self.bind(module, precision, x.device, x.dtype)
        if (
            not (self.replays and kept.recordable and bound.recordable and replay.pays(x))
            or replay.is_observed()
        ):
            return self.compute(module, bound, args, kwargs)
        return kept.replayer(
            (setting, this_thread.call.picture) if precision.sparse else setting,
            functools.partial(self.compute, module, bound, args, kwargs),
            (args, kwargs),
        )

    def bind(
        self, module: Any, precision: Precision, device: torch.device, dtype: torch.dtype
    ) -> BoundModule:
        if attention_override.in_force():
            precision = precision._replace(stock_attention=True)
        return bind(module, self.layout, precision.on(device, dtype))

    def compute(
        self, module: Any, bound: BoundModule, args: tuple, kwargs: dict[str, Any], run: Run | None = None
    ) -> Any:
        if bound.parts is not None:
            run = run or (_FUSED if bound.precision.fuse else _UNFUSED)
            if bound.hooks:
                result = offload.with_tensors_of(
                    bound.hooks, self.function, bound.parts, run, *args, **kwargs
                )
            else:
                result = self.function(bound.parts, run, *args, **kwargs)
            if result is not NotImplemented:
                return result
        for path, merged in self.layout.merged.items():  # stock code is about to call the slices
            if not any([path.startswith(f"{own}.") for own in self.layout.standalone]):
                require_slices(module, merged)
        return stock_forward(module, args, kwargs)

    def is_settled(self) -> bool:
        self.recordings()
        return self._kept is None or not self._kept.replayer.awaits_recording()

    def recordings(self) -> int:
        """How many are in use, once those on trial have been judged."""
        return 0 if self._kept is None else self._kept.replayer.settle()
