"""Binds a fused module's sites and attention to whatever stands in it now, for one precision."""

import functools
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from surgery import torch_private
from surgery.checkpoint.descriptors import Site
from surgery.engine import linear
from surgery.engine.attention import BoundAttention, why_no_kernel
from surgery.engine.guard import is_patched
from surgery.engine.lora import Adapted, Term
from surgery.engine.precision import Precision
from surgery.engine.sites import BoundSite, Entry, can_quantize
from surgery.engine.sparsity import Sparse
from surgery.errors import OptionError
from surgery.runtime import attention_override, diffusers_private, lora, offload
from surgery.runtime.adopt import binding_of
from surgery.runtime.hooks import is_watched
from surgery.runtime.layout import Layout, find
from surgery.runtime.linear import MergedSlice, PackedLinear
from surgery.runtime.ulysses import Ulysses

DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}


class Parts:
    """An attribute for each site, by its role, and for each attention module, by its name."""


class BoundModule(NamedTuple):
    precision: Precision
    parts: Parts | None  # None: the stock `forward` runs, for `reason`
    reason: str
    hooks: offload.Hooks  # of the small modules whose tensors the function reads
    recordable: bool  # it leaves nothing to a stock `forward` or a processor


def needs_stock_forward(root: Any, layout: Layout) -> str:
    """The reason, if there is one."""
    if torch_private.has_global_hooks():
        return "a global hook expects every module's call"
    if is_patched(type(root)):
        return "its class's forward is patched"
    if "" in layout.attentions.values():
        kind = type(root.processor)
        if not diffusers_private.has_default_processor(root) or is_patched(kind, "__call__"):
            return f"{kind.__name__} is not the stock processor"
    return layout.disturbance(root)


def bind(root: Any, layout: Layout, precision: Precision) -> BoundModule:
    if reason := needs_stock_forward(root, layout):
        return BoundModule(precision, None, reason, [], False)
    parts, called = Parts(), []
    read = [module for path, module in layout.skipped.items() if path not in layout.attentions]
    for index, (name, path) in enumerate(layout.attentions.items()):
        module = find(root, path)
        own = binding_of(module)
        attention = bind_attention(module, precision, precision.attention[index], precision.sparse_at(index))
        if path and (is_watched(module) or needs_stock_forward(module, own.layout)):
            attention = attention._replace(module=module)
            called.append(f"{path}.")
        elif path:
            read += [module, *own.layout.skipped.values()]
        setattr(parts, name, attention)
    for site in layout.sites:
        setattr(parts, site.role, _site(root, layout, site, precision, tuple(called)))
    return BoundModule(precision, parts, "", offload.hooks_of(read), not called)


def _site(
    root: nn.Module, layout: Layout, site: Site, precision: Precision, called: tuple[str, ...]
) -> BoundSite:
    """The consumers inside the `called` attention modules are left to those."""
    readers = site.fused if precision.share_quantization else site.fused[:1]
    if not precision.fuse or not can_quantize(site):
        readers = ()
    attentions = tuple([f"{path}." if path else "" for path in layout.attentions.values()])
    projections, other, codes, dense = {}, None, None, False
    for path in site.consumers:
        if path.startswith(called):
            dense = True
            continue
        bound = _linears(root, path, layout.merged.get(path, ()), precision, path in readers)
        if site.branch is None and path.startswith(attentions):
            projections.update(bound)
        else:
            other = bound[path]
        for each in bound.values():
            codes, dense = codes or each.shared, dense or each.needs_dense
    norm = None if site.producer.module is None else find(root, site.producer.module)
    affine = torch_private.parameters(norm) if norm is not None and site.producer.affine else {}
    scale, table = _entry(root, site.scale), _entry(root, site.producer.table)
    return BoundSite(site, projections, other, codes, dense, scale, table, affine)


def _entry(root: nn.Module, path: str | None) -> Entry | None:
    if path is None:
        return None
    owner, _, name = path.rpartition(".")
    return Entry(torch_private.parameters(find(root, owner)), name)


def _linears(
    root: nn.Module, path: str, slices: tuple[str, ...], precision: Precision, shares: bool
) -> dict[str, linear.Linear]:
    """The linear at `path`. If other code stands in for one of its `slices`, each of those instead."""
    module = find(root, path)
    base, adapters, bypassed = lora.unwrap(module)
    members = [lora.unwrap(find(root, name)) for name in slices]
    if not all([_is_slice_of(member.base, module, index) for index, member in enumerate(members)]):
        require_slices(root, path, slices)
        return {name: _called(find(root, name), precision) for name in slices}

    bound: linear.Linear
    if type(base) is PackedLinear and not is_watched(base):
        bound, bypassed = linear.bind(base.weights, precision, shares), [*bypassed, base]
    else:
        bound = _called(base, precision, tuple([member.base.out_features for member in members]))
    for parts in ([adapters], [member.adapters for member in members]):
        if any([len(part) > 0 for part in parts]):
            bound = Adapted(bound, functools.partial(_terms, parts, precision.dtype))
    hooks = offload.hooks_of([*bypassed, *[m for member in members for m in (*member.bypassed, member.base)]])
    return {path: offload.Fetched(bound, hooks) if hooks else bound}


def _is_slice_of(module: Any, merged: Any, index: int) -> bool:
    if type(module) is not MergedSlice or is_watched(module):
        return False
    return module.index == index and module.merged is getattr(merged, "base_layer", merged)


def _called(module: nn.Module, precision: Precision, widths: tuple[int, ...] = ()) -> linear.Linear:
    plain = type(module) is nn.Linear and not is_watched(module)
    text = f"{DTYPE_NAMES[precision.dtype]} linear" if plain else "its own forward: it is hooked or replaced"
    return linear.Called(module, text, widths)


def _terms(parts: list[list[lora.Adapter]], dtype: torch.dtype) -> list[list[Term]]:
    return [[adapter.term(dtype) for adapter in part] for part in parts]


def require_slices(root: nn.Module, path: str, slices: tuple[str, ...]) -> None:
    """A slice runs the merged layer that was loaded, and would miss whatever has been put around that."""
    if type(find(root, path)) is not PackedLinear:
        raise OptionError(
            f"An adapter on the merged layer {path} cannot be combined with another attention processor, or "
            f"with hooks or other kinds of adapter inside attention. Target {', '.join(slices)} instead."
        )


def bind_attention(
    module: Any, precision: Precision, kind: str, sparse: Sparse | None = None
) -> BoundAttention:
    device, dtype, head_dim = precision.device, precision.dtype, module.inner_dim // module.heads
    kind = "bf16" if attention_override.skips_scores(module) else kind
    sparse = None if kind == "bf16" else sparse
    if kind != "bf16" and (reason := why_no_kernel(kind, device, dtype, head_dim, False, sparse is not None)):
        raise OptionError(reason)
    stock = precision.stock_attention or attention_override.on_module(module)
    norms: dict[str, Any] = {
        name: (Entry(torch_private.parameters(norm), "weight"), norm.eps)
        for name, norm in torch_private.children(module).items()
        if isinstance(norm, nn.RMSNorm)
    }
    parallel = diffusers_private.parallel_config(module.processor)
    return BoundAttention(
        kind=kind,
        min_tokens=precision.attention_min_tokens if device.type == "cuda" and kind != "bf16" else 0,
        head_dim=head_dim,
        own_16bit=not stock and not why_no_kernel("bf16", device, dtype, head_dim, False),
        stock=functools.partial(_dispatch, diffusers_private.chosen_backend(module.processor)),
        norms=norms,
        scales=_entry(module, "qkv_scale_bits") if kind == "fp8" else None,
        exchange=None if parallel is None else Ulysses(parallel),
        sparse=sparse,
    )


def _dispatch(
    backend: Any, q: Tensor, k: Tensor, v: Tensor, head_dim: int, mask: Any, exchange: Any
) -> Tensor:
    """diffusers' 16-bit attention, on whichever back end is in force."""
    q, k, v = (x.view(*x.shape[:2], -1, head_dim) for x in (q, k, v))
    parallel = None if exchange is None else exchange.parallel
    out = dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend, parallel_config=parallel)
    return out.flatten(2).to(q.dtype)
