"""Captures a transformer's step as a CUDA graph, once for each input shape, and replays it.

A graph holds addresses and constants, not modules. So every call first checks that the model is
still the one that was captured (`Snapshot`), and any change starts the captures afresh.
"""

import gc
import re
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from surgery.errors import KernelError, OptionError
from surgery.runtime import backends, replay
from surgery.runtime.snapshot import Snapshot

# Per model. The graphs share one memory pool, so each adds only its inputs and its output.
MAX_GRAPHS = 8

_ATTRIBUTE = "_graphed_forward"
# Words in the names of diffusers' hooks.
_HOOKS = {"offloading": "offload", "a step cache": "cache|fbc_|broadcast", "context parallelism": "^cp_"}


def enable(model: nn.Module) -> None:
    """Makes `model` replay its steps while it is on a GPU. Drops whatever was captured before."""
    _refuse_obstacles(model)
    if _ATTRIBUTE not in vars(model):
        vars(model)[_ATTRIBUTE] = vars(model)["forward"] = _GraphedForward(model)
    graphed = vars(model)[_ATTRIBUTE]
    graphed.enabled = True
    graphed.captures.clear()


def disable(model: nn.Module) -> None:
    """Goes back to launching kernels one by one, and frees the graphs' memory."""
    if _ATTRIBUTE not in vars(model):
        return
    graphed: _GraphedForward = vars(model)[_ATTRIBUTE]
    graphed.enabled = False
    graphed.captures.clear()
    # A hook that was added later holds on to the wrapper, which then stays and passes calls on.
    if vars(model).get("forward") is graphed:
        del vars(model)["forward"], vars(model)[_ATTRIBUTE]
        if graphed.previous is not None:
            vars(model)["forward"] = graphed.previous


def status(model: nn.Module) -> str:
    graphed = vars(model).get(_ATTRIBUTE)
    if graphed is None or not graphed.enabled:
        return "off"
    if obstacle := _find_obstacle(model):
        return f"cannot work with {obstacle}"
    if not next(model.parameters()).is_cuda:
        return "waiting: the model is not on a GPU"
    return f"on, {len(graphed.captures.steps)} of at most {MAX_GRAPHS} input shapes captured"


def _find_obstacle(model: nn.Module) -> str | None:
    """What needs Python to run in every step."""
    for name, module in model.named_modules():
        where = f"on {name or 'the transformer'}"
        if "_hf_hook" in vars(module):
            return f"offloading or a device map (accelerate's hook {where})"
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            kind = next(
                (kind for kind, words in _HOOKS.items() if re.search(words, hook)), "a diffusers hook"
            )
            return f"{kind} ({hook} {where})"
        if name and (module._forward_hooks or module._forward_pre_hooks):
            return f"a forward hook ({where})"
    return None


def _refuse_obstacles(model: nn.Module) -> None:
    if obstacle := _find_obstacle(model):
        raise OptionError(
            f"cuda_graph=True cannot work with {obstacle}: a replayed step runs no Python. "
            "Remove that, or load with cuda_graph=False."
        )


def _describe(value: Any, tensors: list[Tensor]) -> tuple:
    """The part of an argument that a capture bakes in. Its tensors are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if value is None or isinstance(value, bool | int | float | str):
        return type(value), value
    if type(value) in (list, tuple):
        return type(value), *(_describe(item, tensors) for item in value)
    if type(value) is dict:
        return dict, *((key, _describe(item, tensors)) for key, item in value.items())
    raise OptionError(
        f"cuda_graph=True cannot tell when an argument of type {type(value).__name__} has changed. "
        "Pass tensors, numbers, strings, lists and dicts, or load with cuda_graph=False."
    )


def _substitute(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of `value` with other tensors, taken in `_describe`'s order."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return type(value)(_substitute(item, tensors) for item in value)
    if isinstance(value, dict):
        return {key: _substitute(item, tensors) for key, item in value.items()}
    return value


def _can_capture(device: torch.device) -> bool:
    """Inside the caller's own capture, the step simply becomes a part of that graph."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _global_switches() -> Hashable:
    cuda = torch.backends.cuda
    return (
        backends.none_chosen(),
        _AttentionBackendRegistry._active_backend,
        cuda.flash_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_inference_mode_enabled(),
    )


@dataclass(frozen=True)
class _Step:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any


class _Captures:
    """One model's graphs, the least recently used first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.steps: OrderedDict[Hashable, _Step] = OrderedDict()
        self.snapshot: Snapshot | None = None
        self.weight: weakref.ref | None = None
        self.stream: torch.cuda.Stream | None = None  # where captures are made
        self.last_stream: torch.cuda.Stream | None = None  # where the last step ran

    def clear(self, *_: object) -> None:
        self.steps.clear()
        self.snapshot = self.weight = self.last_stream = None

    def watch(self, model: nn.Module) -> None:
        self.snapshot = Snapshot(model)
        # Moving the model off the GPU should free the graphs' memory then, not at the next call.
        weight = next(parameter for parameter in model.parameters() if parameter.numel())
        self.weight = weakref.ref(weight.untyped_storage(), self.clear)

    def follow_last_step(self) -> None:
        """Steps share their buffers, so one that runs on another stream waits for the one before."""
        stream = torch.cuda.current_stream()
        if self.last_stream is not None and self.last_stream != stream:
            stream.wait_stream(self.last_stream)
        self.last_stream = stream

    def replay(self, key: Hashable, tensors: list[Tensor]) -> Any:
        self.steps.move_to_end(key)
        step = self.steps[key]
        for static, given in zip(step.inputs, tensors, strict=True):
            static.copy_(given)
        step.graph.replay()
        return step.output

    def capture(self, key: Hashable, model: nn.Module, run: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Returns the result of an ordinary run, which also does all compiling and tuning."""
        current = torch.cuda.current_stream()
        if self.stream is None or self.stream.device != current.device:
            self.stream = torch.cuda.Stream()
        self.stream.wait_stream(current)
        pool = next(iter(self.steps.values())).graph.pool() if self.steps else None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream), ExitStack() as undo:
            # Autocast's cached casts would be freed while the graph still points to them.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            result = run()
            if replay.awaits_recording(model):  # a tape has fewer kernels than the Python it stands for
                run()
            if gc.isenabled():  # collecting some other graph in the middle of a capture would break it
                undo.callback(gc.enable)
                gc.disable()
            try:
                with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                    output = run()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise KernelError(
                    f"The step could not be captured as a CUDA graph; load with cuda_graph=False. {error}"
                ) from error
        current.wait_stream(self.stream)
        self.steps[key] = _Step(graph, inputs, output)
        if len(self.steps) > MAX_GRAPHS:
            self.steps.popitem(last=False)
        return result


class _GraphedForward:
    """Stands in for a model's `forward`, as diffusers' and accelerate's hooks do."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.previous = vars(model).get("forward")
        self.enabled = True
        self.captures = _Captures()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"captures": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, captures=_Captures())

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.previous or types.MethodType(type(self.model).forward, self.model)

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled or torch.compiler.is_compiling():
            return self._run(args, kwargs)
        captures = self.captures
        with captures.lock:
            if captures.snapshot is None or not captures.snapshot.holds():
                captures.clear()
                _refuse_obstacles(self.model)
                captures.watch(self.model)
            device = next(self.model.parameters()).device
            if not _can_capture(device):
                return self._run(args, kwargs)
            with torch.cuda.device(device), torch.no_grad():
                # The next step overwrites the graph's output, and guidance needs two at once.
                return tree_map_only(Tensor, torch.clone, self._step(device, (args, kwargs)))

    def _step(self, device: torch.device, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        tensors: list[Tensor] = []
        key = _describe(arguments, tensors), _global_switches()
        self.captures.follow_last_step()
        if key in self.captures.steps:
            return self.captures.replay(key, tensors)
        inputs = [tensor.to(device, copy=True) for tensor in tensors]
        result = self.captures.capture(
            key, self.model, lambda: self._run(*_substitute(arguments, iter(inputs))), inputs
        )
        # diffusers undoes a per-call LoRA scale by dividing, which can move a scaling's last bit.
        self.captures.watch(self.model)
        return result
