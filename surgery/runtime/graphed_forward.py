"""`cuda_graph=True`: a stand-in for the transformer's `forward`, and what it cannot work with."""

import re
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from surgery import families, torch_private
from surgery.engine.graphs import MAX_GRAPHS, StepGraphs
from surgery.engine.guard import has_other_forward, is_patched
from surgery.engine.sparsity import this_thread
from surgery.engine.steps import dense_steps
from surgery.errors import OptionError
from surgery.runtime import attention_override
from surgery.runtime.adopt import BoundBlock, binding_of
from surgery.runtime.diffusers_private import accelerate_hook, active_backend, diffusers_hooks
from surgery.runtime.layout import find
from surgery.runtime.loaded import loaded

_ATTRIBUTE = "_graphed_forward"
# Words in the names of diffusers' hooks.
_HOOKS = {"offloading": "offload", "a step cache": "cache|fbc_|broadcast", "context parallelism": "^cp_"}


def enable(model: nn.Module) -> None:
    """Makes `model` replay its steps while it is on a GPU."""
    graphed = vars(model).get(_ATTRIBUTE) or GraphedForward(model)
    graphed.refuse_obstacles()
    if _ATTRIBUTE not in vars(model):
        vars(model)[_ATTRIBUTE] = vars(model)["forward"] = graphed
    graphed.enabled = True


def disable(model: nn.Module) -> None:
    """Goes back to launching kernels one by one, and frees the graphs' memory."""
    if (graphed := vars(model).get(_ATTRIBUTE)) is None:
        return
    graphed.enabled = False
    graphed.graphs.clear()
    # A hook that was added later holds on to the stand-in, which then stays and passes calls on.
    if vars(model).get("forward") is graphed:
        del vars(model)["forward"], vars(model)[_ATTRIBUTE]


def status(model: nn.Module) -> str:
    graphed = vars(model).get(_ATTRIBUTE)
    if graphed is None or not graphed.enabled:
        return "off"
    if obstacle := graphed.obstacle():
        return f"cannot work with {obstacle}"
    if not next(model.parameters()).is_cuda:
        return "waiting: the model is not on a GPU"
    return f"on, {len(graphed.graphs.steps)} of at most {MAX_GRAPHS} steps captured"


class GraphedForward:
    """Stands in for a model's `forward`, as diffusers' and accelerate's hooks do. Later ones wrap it."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.graphs, self.enabled = model, StepGraphs(), False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled or torch.compiler.is_compiling():
            return self.run(args, kwargs)
        return self.graphs(self, args, kwargs)

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        return type(self.model).forward(self.model, *args, **kwargs)

    def setting(self) -> Hashable:
        cuda, options = torch.backends.cuda, loaded(self.model).options
        return (
            options,
            options.is_sparse and (dense_steps(options.dense_steps).now, this_thread.call.picture),
            attention_override.in_force(),
            active_backend(),
            torch.nn.functional.scaled_dot_product_attention,
            torch.nn.functional.linear,
            cuda.flash_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.is_inference_mode_enabled(),
            torch_private.has_global_hooks(),
        )

    def is_settled(self) -> bool:
        """A recording has fewer kernels than the Python that it stands for."""
        bindings = [binding_of(module) for module in self.model.modules() if isinstance(module, BoundBlock)]
        return all([binding.is_settled() for binding in bindings])

    def may_cache_tensors(self) -> bool:
        name = loaded(self.model).plan.family
        return name is None or families.family(name).caches_tensors

    def obstacle(self) -> str | None:
        """What needs Python to run in every step."""
        if torch_private.has_global_hooks():
            return "a global forward hook"
        for name, module in self.model.named_modules():
            where = f"on {name or 'the transformer'}"
            if accelerate_hook(module) is not None:
                return f"offloading or a device map (accelerate's hook {where})"
            for hook in diffusers_hooks(module):
                kind = next(
                    (kind for kind, words in _HOOKS.items() if re.search(words, hook)), "a diffusers hook"
                )
                return f"{kind} ({hook} {where})"
            if name and torch_private.has_hooks(module):
                return f"a forward hook ({where})"
            # What was wrapped around this stand-in does run in every step.
            if is_patched(type(module)) or (has_other_forward(module) and _ATTRIBUTE not in vars(module)):
                return f"a patched forward ({where})"
        for name, stock in loaded(self.model).block_classes.items():
            block = find(self.model, name)
            if block is not None and not isinstance(torch_private.uncompiled(block), stock):
                return f"a replaced block ({name} is a {type(block).__name__})"
        return None

    def refuse_obstacles(self) -> None:
        if obstacle := self.obstacle():
            raise OptionError(
                f"cuda_graph=True cannot work with {obstacle}: a replayed step runs no Python. "
                "Remove that, or load with cuda_graph=False."
            )
