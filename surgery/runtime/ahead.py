"""Starts compiling a model's kernels before its weights are there, by rehearsing a step on meta tensors."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surgery import families, torch_private
from surgery.cuda import rehearsal
from surgery.engine.attention import why_no_kernel
from surgery.engine.precision import Precision
from surgery.options import Options
from surgery.runtime.adopt import binding_of
from surgery.runtime.configure import apply_options
from surgery.runtime.linear import PackedLinear
from surgery.runtime.loaded import loaded, model_dtype

# The sides of square grids of tokens: a likely one, and one past the sizes at which attention changes its
# kernels. A GEMM sees to its other sizes by itself.
_SIDES = (64, 192)


def compile_ahead(model: Any, device: torch.device, kept_in_fp32: Sequence[str]) -> None:
    """`model` has its modules, and need not have weights. It is not changed, and nothing runs on the GPU."""
    if device.type == "cuda":
        gpu = torch.cuda.current_device() if device.index is None else device.index
        rehearsal.run(gpu, _rehearse, model, gpu, kept_in_fp32)


def _rehearse(model: Any, gpu: int, kept_in_fp32: Sequence[str]) -> None:
    twin, options = _cut_down(model), loaded(model).options.changed(cuda_graph=False, weights="packed")
    for path, parameter in twin.named_parameters():  # as diffusers will load them
        if parameter.is_floating_point() and not set(kept_in_fp32).isdisjoint(path.split(".")):
            parameter.data = parameter.data.float()
    if (name := loaded(model).plan.family) is None:
        _place(twin, options, gpu)
        _rehearse_layers(twin, options, gpu)
        return
    (family := families.family(name)).prepare_rehearsal(twin)
    for side, variant in itertools.product(_SIDES, _variants(options)):
        _place(twin, variant, gpu)
        rehearsal.run(gpu, _step, twin, family, side, spare=side != _SIDES[0])


def _variants(options: Options) -> list[Options]:
    """8-bit attention gives way to other kernels for short inputs, and sparse attention in some steps."""
    if options.attention == "bf16":
        return [options]
    dense = options.changed(attention_density=None)
    long = [each.changed(attention_min_tokens=0) for each in (dense, options)]
    return list(dict.fromkeys([*long, dense.changed(attention="bf16"), options]))


@torch.no_grad()
def _step(twin: Any, family: families.Family, side: int) -> None:
    def noise(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=model_dtype(twin), device="meta")

    inputs = family.sample_inputs(twin.config, side, side, noise)
    twin(**torch_private.tree_map_only(Tensor, lambda x: x.to("meta"), inputs))


@torch.no_grad()
def _rehearse_layers(twin: Any, options: Options, gpu: int) -> None:
    """Nothing says how a class without a family is called. But its kernels see only one module at a time."""
    layers = (m for m in twin.modules() if isinstance(m, PackedLinear) and not m.weights.exact)
    for layer in layers:
        layer(torch.empty(_SIDES[0] ** 2, layer.in_features, dtype=layer.dtype, device="meta"))
    device, head_dim = torch.device("cuda", gpu), twin.config.get("attention_head_dim")
    kinds = {options.attention} | (set() if options.stock_attention else {"bf16"})
    for kind, masked in itertools.product(kinds if head_dim else (), (False, True)):
        rehearsal.run(gpu, why_no_kernel, kind, device, model_dtype(twin), head_dim, masked, spare=masked)


def _cut_down(model: Any) -> Any:
    """A copy on the meta device, with the first and the middle block of each kind."""
    plan = loaded(model).plan
    copies: dict[int, Any] = {id(plan): plan}
    kinds = defaultdict(list)
    for path in plan.blocks:
        stack, block = path.rpartition(".")[0], model.get_submodule(path)
        kinds[stack, *((name, x.shape, x.dtype) for name, x in block.named_parameters())].append(block)
    for alike in kinds.values():  # options tend to single out the blocks at the ends
        copies |= {id(block): None for index, block in enumerate(alike) if index not in (0, len(alike) // 2)}
    twin = copy.deepcopy(model, copies)
    for module in list(twin.modules()):
        if isinstance(module, nn.ModuleList):
            for index in reversed([index for index, child in enumerate(module) if child is None]):
                del module[index]
        elif isinstance(module, PackedLinear):
            module.weights.mark_derived()  # deriving reads values
    return twin.to_empty(device="meta")


class _OnGpu(Precision):
    """It binds for its own device, wherever the call's tensors are."""

    def on(self, device: torch.device, dtype: torch.dtype) -> Precision:
        return super().on(self.device, dtype)


def _place(twin: Any, options: Options, gpu: int) -> None:
    apply_options(twin, options)
    for binding in filter(None, map(binding_of, twin.modules())):
        binding.precision = _OnGpu(*binding.precision._replace(device=torch.device("cuda", gpu)))
