"""Decides which attention modules are sparse, and tells them what they need to know of the model's call."""

import inspect
from typing import Any

import torch
from torch import nn

from surgery.checkpoint.descriptors import Plan
from surgery.engine.sparsity import MIN_SPARSE_TOKENS, Sparse, this_thread
from surgery.engine.steps import ALWAYS, DenseSteps, dense_steps
from surgery.errors import OptionError
from surgery.options import Options
from surgery.runtime import pipeline_loops
from surgery.runtime.loaded import loaded
from surgery.runtime.token_orders import token_orders

_ATTRIBUTE = "_call_reader"


def check_class(plan: Plan, options: Options) -> None:
    if options.is_sparse and plan.model_class not in token_orders():
        raise OptionError(
            f"attention_density cannot be used with a {plan.model_class}: this version does not know which "
            "of its tokens are the picture's, and would pool the prompt. Choose attention_density=None."
        )


def why_dense(plan: Plan, block: str, attention: str) -> str:
    """Why this module's 8-bit attention is dense whatever the density; empty if it is not."""
    if block.rpartition(".")[0] not in token_orders()[plan.model_class].stacks:
        return "outside the main blocks"
    if not _attends_to_picture(plan, block, attention):
        return "not the picture's self-attention"
    return "the first block" * (block == _first_block(plan))


def _attends_to_picture(plan: Plan, block: str, attention: str) -> bool:
    order = token_orders()[plan.model_class]
    return block.rpartition(".")[0] in order.stacks and attention in order.attentions


def _first_block(plan: Plan) -> str:
    stacks = token_orders()[plan.model_class].stacks
    return next(name for stack in stacks for name in plan.blocks if name.rpartition(".")[0] == stack)


def dense_steps_of(options: Options, plan: Plan, block: str) -> DenseSteps:
    """The first block is always in a dense step, so it shares the others' compiled code."""
    return dense_steps(ALWAYS if block == _first_block(plan) else options.dense_steps)


def sparse_of(options: Options, plan: Plan, block: str, attention: str) -> Sparse | None:
    if not options.is_sparse or options.exempts(block) or not _attends_to_picture(plan, block, attention):
        return None
    assert options.attention_density is not None
    order = token_orders()[plan.model_class]
    return Sparse(
        options.attention_density,
        options.sparse_method,
        min_tokens(options),
        order.text,
        order.picture_tokens is not None,
        order.rearranged is not None,
    )


def min_tokens(options: Options) -> int:
    return MIN_SPARSE_TOKENS if options.attention_min_tokens is None else options.attention_min_tokens


def summary(options: Options) -> list[str]:
    """For `explain`."""
    if not options.is_sparse:
        return ["attention_density: 1, which is dense attention"] * (options.attention_density is not None)
    amount, fewest = options.dense_steps, min_tokens(options)
    dense = [f"in the first {amount if type(amount) is int else f'{100 * amount:g}%'} of a request's steps"]
    dense = dense * bool(amount) + [f"under {fewest:,} keys"] * bool(fewest)
    line = f"attention_density: {options.attention_density:g}, by {options.sparse_method}"
    return [line + f"; dense {', and '.join(dense)}" * bool(dense)]


def follow_calls(model: nn.Module) -> None:
    """Once for each model. The hooks outlast the option, since removing them would drop its graphs."""
    if _ATTRIBUTE not in vars(model):
        reader = vars(model)[_ATTRIBUTE] = _CallReader(model)
        model.register_forward_pre_hook(reader.before, with_kwargs=True)
        model.register_forward_hook(reader.after, always_call=True)


class _CallReader:
    def __init__(self, model: nn.Module) -> None:
        self.order = token_orders()[loaded(model).plan.model_class]
        self.names = list(inspect.signature(type(model).forward).parameters)[1:]
        pipeline_loops.count_steps()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pipeline_loops.count_steps()  # this may be another process

    def before(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        options, order = model._surgery.options, self.order
        if not options.is_sparse:
            return None
        if not torch.compiler.is_compiling() and options.dense_steps:
            pipeline_loops.warn_if_uncounted()
        if order.picture_tokens is None:
            return None
        call = dict(zip(self.names, args, strict=False)) | kwargs
        this_thread.call.picture = order.picture_tokens(call)
        # In dense steps too: a step cache carries tokens over from one step to the next.
        return None if order.rearranged is None else ((), order.rearranged(call))

    def after(self, model: Any, args: tuple, output: Any) -> None:
        this_thread.call.picture = None
