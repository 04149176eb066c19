"""Notices stock blocks that no longer compute what their family's functions do, as after an upgrade.

A tiny model of the class runs once on the CPU, with random weights. Then its blocks are fused, and get the
same arguments again.
"""

import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

from surgery import families
from surgery.checkpoint.choice import Choice
from surgery.checkpoint.descriptors import Plan
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.recipe import recipe_for_class
from surgery.checkpoint.plan import plan_choice
from surgery.engine.rope import RopeTables
from surgery.engine.run import Unfused
from surgery.engine.tables import folded
from surgery.errors import CheckpointError
from surgery.options import Options
from surgery.runtime import attention_override
from surgery.runtime.adopt import binding_of, stock_forward
from surgery.runtime.binding import bind_parts
from surgery.runtime.configure import precision_of
from surgery.runtime.fusing import fuse_blocks
from surgery.runtime.layout import find
from surgery.runtime.stock import config_of
from surgery.torch_private import tree_leaves

_LIMIT = 1e-4  # relative, in FP32, where rounding gives 1e-6
_UNQUANTIZED = Choice("fp8", (), frozenset(), (), frozenset())


class _Call(NamedTuple):
    module: Any  # a block, or what makes RoPE's tables
    args: tuple
    kwargs: dict[str, Any]
    result: Any


def drifted_blocks(model: Any, plan: Plan) -> frozenset[type]:
    """The stock classes that differ. Warns of each, and raises if stock code cannot run in their place."""
    assert plan.family is not None
    family, kind = families.family(plan.family), getattr(diffusers, plan.model_class)
    config = config_of(model) | dict(family.tiny)
    tiny = json.dumps({key: config[key] for key in inspect.signature(kind).parameters if key in config})
    try:
        causes = _compare(kind, plan.family, tiny, _code_of(model))
    except CheckpointError:
        raise
    except Exception as error:  # stock code that has changed may fail in any way
        if attention_override.in_force():  # that attention need not run on the CPU
            return frozenset()
        causes = dict.fromkeys(family.blocks, f"could not be compared with ours ({error!r})")
    drifted = frozenset(causes) & {type(module) for module in model.modules()}
    for block in sorted(drifted, key=lambda block: block.__name__):
        warnings.warn(
            f"{block.__name__} of diffusers {diffusers.__version__} {causes[block]}. It runs at the generic "
            "level, which is right but slower. A later dit-surgery may fuse it again.",
            stacklevel=2,
        )
    return drifted


def _code_of(model: nn.Module) -> tuple[FunctionType, ...]:
    """Every function of the files that define the model's modules. The verdict holds while these do."""
    homes = dict.fromkeys(type(module).__module__ for module in model.modules())
    names = [value for home in homes for value in vars(sys.modules[home]).values()]
    classes = [value for value in names if isinstance(value, type) and value.__module__ in homes]
    members = [value for kind in classes for value in vars(kind).values()]
    found = (value.__func__ if isinstance(value, staticmethod) else value for value in (*names, *members))
    return tuple(value for value in found if isinstance(value, FunctionType))


@functools.lru_cache(maxsize=32)
def _compare(kind: Any, family_name: str, tiny: str, code: tuple) -> dict[type, str]:
    family, config, recipe = families.family(family_name), json.loads(tiny), recipe_for_class(kind.__name__)
    assert recipe is not None
    structure = describe_recipe(recipe, config, kind.__name__)
    plan = plan_choice(structure, _UNQUANTIZED)
    causes: dict[Any, str] = {}
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        twin, calls = _run_stock(kind, config, family, plan)
        rules = structure.tables.items()
        tables = {name: folded(twin.get_parameter(r.source), r.rows, r.scale_rows) for name, r in rules}
        fuse_blocks(twin, plan, family, family.blocks)
        twin.load_state_dict(tables, strict=False, assign=True)
        precision = precision_of(Options(fuse=False), plan).on(torch.device("cpu"), torch.float32)
        for binding in filter(None, map(binding_of, twin.modules())):
            binding.precision = precision._replace(attention=("bf16",) * len(binding.attention_names))
        for call in calls:
            if isinstance(call.module, RopeTables):
                if cause := _difference(call, lambda module, args, kwargs: module(*args, **kwargs)):
                    causes[call.module.stock_class] = f"no longer computes our tables ({cause})"
            elif cause := _difference(call, _fused):
                causes[call.module.stock_class] = f"no longer computes what our fused block does ({cause})"
                _require_stock_forward(call)
    return causes


def _run_stock(
    kind: Any, config: dict[str, Any], family: families.Family, plan: Plan
) -> tuple[Any, list[_Call]]:
    with torch.random.fork_rng(devices=[]):  # constructors draw from the global generator
        twin = kind.from_config(config).float().eval()
    generator, calls = torch.Generator().manual_seed(0), []

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    for parameter in twin.parameters():  # some start as zeros
        parameter.copy_(normal(*parameter.shape) / max(parameter[0].numel() ** 0.5, 2))
    tables = [module for module in twin.modules() if family.mixins.get(type(module)) is RopeTables]
    hooks = [
        module.register_forward_hook(lambda *call: calls.append(_Call(*call)), with_kwargs=True)
        for module in (*tables, *(find(twin, name) for name in plan.blocks))
    ]
    twin(**family.sample_inputs(twin.config, 2, 3, normal))
    for hook in hooks:
        hook.remove()
    return twin, calls


def _fused(block: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    binding = binding_of(block)
    return binding.function(
        bind_parts(block, binding.layout, binding.precision, []), Unfused(), *args, **kwargs
    )


def _difference(call: _Call, compute: Callable[[Any, tuple, dict[str, Any]], Any]) -> str:
    try:
        pairs = zip(tree_leaves(compute(*call[:3])), tree_leaves(call.result), strict=True)
        error = torch.stack([(ours - stock).norm() / stock.norm() for ours, stock in pairs]).max().item()
    except Exception as failure:
        return repr(failure)
    return "" if error <= _LIMIT else f"they differ by {error:.2%}"


def _require_stock_forward(call: _Call) -> None:
    """It runs on modules whose tables are folded, and a mixin may repeat arithmetic that has changed too."""
    if cause := _difference(call, stock_forward):
        raise CheckpointError(
            f"{type(call.module).__name__} of diffusers {diffusers.__version__} cannot run on this "
            f"checkpoint's folded tables ({cause}). Upgrade dit-surgery, or go back to an earlier diffusers."
        )
