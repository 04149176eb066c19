"""Binds a fused module's sites and attention to whatever stands in it now, for one precision."""

import functools
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from surgery import torch_private
from surgery.checkpoint.descriptors import Layer, Producer, Site
from surgery.engine import linear
from surgery.engine.attention import BoundAttention, why_no_kernel
from surgery.engine.guard import is_patched
from surgery.engine.lora import Adapted, Term, as_one_part
from surgery.engine.precision import Precision
from surgery.engine.sites import Affine, BoundSite, Entry, can_quantize, needs_variants
from surgery.engine.sparsity import Sparse, sparse_kind
from surgery.errors import OptionError
from surgery.ops import selftest_variants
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
    if layout.drift:
        return layout.drift
    if torch_private.has_global_hooks():
        return "a global hook expects every module's call"
    if is_patched(type(root)):
        return "its class's forward is patched"
    if reason := layout.disturbance(root):
        return reason
    for path in layout.attentions.values():
        kind = type(getattr(find(root, path), "processor", None))
        if path not in layout.standalone and (kind not in layout.processors or is_patched(kind, "__call__")):
            return f"{kind.__name__} is not the stock processor"
    return ""


def bind(root: Any, layout: Layout, precision: Precision) -> BoundModule:
    if reason := needs_stock_forward(root, layout) or layout.unfit * (precision.device.type == "cuda"):
        return BoundModule(precision, None, reason, [], False)
    modules = {path: find(root, path) for path in layout.standalone}
    called = [
        path for path, m in modules.items() if is_watched(m) or needs_stock_forward(m, binding_of(m).layout)
    ]
    read = [module for path, module in layout.skipped.items() if path not in called]
    for path, module in modules.items():
        read += [] if path in called else list(binding_of(module).layout.skipped.values())
    parts = bind_parts(root, layout, precision, called)
    return BoundModule(precision, parts, "", offload.hooks_of(read), not called)


def bind_parts(root: Any, layout: Layout, precision: Precision, called: list[str]) -> Parts:
    """The attention modules that have to be `called` keep their linears to themselves."""
    if precision.fuse and any([needs_variants(site) for site in layout.sites]):
        selftest_variants.producers(precision.device, precision.dtype)
        for kind in precision.layer_kinds:
            selftest_variants.gemms(
                precision.device, precision.dtype, precision.activations, precision.gemm, kind
            )
    parts = Parts()
    for index, (name, path) in enumerate(layout.attentions.items()):
        module = find(root, path)
        attention = bind_attention(module, precision, precision.attention[index], precision.sparse_at(index))
        setattr(parts, name, attention._replace(module=module) if path in called else attention)
    for index, site in enumerate(layout.sites):
        feeds_swiglu = any([s.producer.kind.endswith("swiglu") for s in layout.sites[index + 1 : index + 2]])
        setattr(parts, site.role, _site(root, layout, site, precision, called, feeds_swiglu))
    return parts


def _site(
    root: nn.Module, layout: Layout, site: Site, precision: Precision, called: list[str], feeds_swiglu: bool
) -> BoundSite:
    readers = site.fused if precision.share_quantization else site.fused[:1]
    if not precision.fuse or not can_quantize(site):
        readers = ()
    attentions = tuple([f"{path}." if path else "" for path in layout.attentions.values()])
    projections, other, codes, dense = {}, None, None, False
    for path in site.consumers:
        if any([path.startswith(f"{module}.") for module in called]):
            dense = True
            continue
        merged = layout.merged.get(path)
        bound = _linears(root, path, merged, precision, path in readers)
        takes_turns = merged is not None and merged.interleave > 0 and path in bound
        if not takes_turns and (feeds_swiglu or (site.branch is None and path.startswith(attentions))):
            projections.update(bound)
        else:
            other = bound[path]
        for each in bound.values():
            codes, dense = codes or each.shared, dense or each.needs_dense
    scale, table = _entry(root, site.scale), _entry(root, site.producer.table)
    affine = _affine(root, site.producer), _affine(root, None if site.branch is None else site.branch.norm)
    return BoundSite(site, layout.widths[site.role], projections, other, codes, dense, scale, table, *affine)


def _affine(root: nn.Module, norm: Producer | None) -> Affine:
    if norm is None or norm.module is None or not norm.affine:
        return Affine({})
    module = find(root, norm.module)
    return Affine(torch_private.parameters(module), _weight_offset(module))


def _weight_offset(norm: nn.Module) -> int:
    """A family's mixin declares one."""
    return getattr(norm, "weight_offset", 0)


def _entry(root: nn.Module, path: str | None) -> Entry | None:
    if path is None:
        return None
    owner, _, name = path.rpartition(".")
    return Entry(torch_private.parameters(find(root, owner)), name)


def _linears(
    root: nn.Module, path: str, merged: Layer | None, precision: Precision, shares: bool
) -> dict[str, linear.Linear]:
    """The linear at `path`. If other code stands in for one of its slices, each of those instead."""
    module, segments = find(root, path), () if merged is None else merged.segments
    base, adapters, bypassed = lora.unwrap(module)
    members = [lora.unwrap(find(root, segment.name)) for segment in segments]
    if merged and not all([_is_slice_of(member.base, module, index) for index, member in enumerate(members)]):
        require_slices(root, merged)
        return {segment.name: _called(find(root, segment.name), precision) for segment in segments}

    bound: linear.Linear
    if type(base) is PackedLinear and not is_watched(base):
        bound, bypassed = linear.bind(base.weights, precision, shares), [*bypassed, base]
    else:
        bound = _called(base, precision, tuple([segment.rows for segment in segments]))
    if adapters:
        bound = Adapted(bound, functools.partial(_terms, adapters, precision.dtype))
    if merged and any([len(member.adapters) > 0 for member in members]):
        of_slices = [member.adapters for member in members]
        bound = Adapted(bound, functools.partial(_terms_of_slices, of_slices, merged, precision.dtype))
    if segments:  # a linear's two halves are one module
        members = list(
            {segment.name: member for segment, member in zip(segments, members, strict=True)}.values()
        )
    hooks = offload.hooks_of([*bypassed, *[m for member in members for m in (*member.bypassed, member.base)]])
    return {path: offload.Fetched(bound, hooks) if hooks else bound}


def _is_slice_of(module: Any, merged: Any, index: int) -> bool:
    if type(module) is not MergedSlice or is_watched(module):
        return False
    base = getattr(merged, "base_layer", merged)
    return any([layer is base and segment == index for layer, segment in module.pieces])


def _called(module: nn.Module, precision: Precision, widths: tuple[int, ...] = ()) -> linear.Linear:
    plain = type(module) is nn.Linear and not is_watched(module)
    text = f"{DTYPE_NAMES[precision.dtype]} linear" if plain else "its own forward: it is hooked or replaced"
    return linear.Called(module, text, widths)


def _terms(adapters: list[lora.Adapter], dtype: torch.dtype) -> list[list[Term]]:
    return [[adapter.term(dtype) for adapter in adapters]]


def _terms_of_slices(slices: list[list[lora.Adapter]], merged: Layer, dtype: torch.dtype) -> list[list[Term]]:
    parts = [
        [each.term(dtype, rows) for each in own] for own, rows in zip(slices, merged.segments, strict=True)
    ]
    widths = tuple([segment.rows for segment in merged.segments])
    regular = not merged.interleave and min(widths) == max(widths)
    return parts if regular else as_one_part(parts, widths, merged.interleave)


def require_slices(root: nn.Module, merged: Layer) -> None:
    """A slice runs the merged layer that was loaded, and would miss whatever has been put around that."""
    if type(find(root, merged.name)) is not PackedLinear:
        slices = ", ".join(dict.fromkeys([segment.name for segment in merged.segments]))
        raise OptionError(
            f"An adapter on the merged layer {merged.name} cannot be combined with another attention "
            f"processor, or with hooks or other kinds of adapter beside it. Target {slices} instead."
        )


def head_dim_of(attention: Any) -> int:
    return getattr(attention, "head_dim", None) or attention.inner_dim // attention.heads


def qk_norms_of(attention: nn.Module) -> dict[str, Any]:
    children = torch_private.children(attention).items()
    return {name: child for name, child in children if type(child).__name__.endswith("RMSNorm")}


def bind_attention(
    module: Any, precision: Precision, kind: str, sparse: Sparse | None = None
) -> BoundAttention:
    device, dtype, head_dim = precision.device, precision.dtype, head_dim_of(module)
    if attention_override.skips_scores(module):
        kind, sparse = "bf16", None
    needed = kind if sparse is None else sparse_kind(kind)
    if needed != "bf16" and (
        reason := why_no_kernel(needed, device, dtype, head_dim, False, sparse is not None)
    ):
        raise OptionError(reason)
    stock = precision.stock_attention or attention_override.on_module(module)
    norms: dict[str, Any] = {
        name: (Entry(torch_private.parameters(norm), "weight"), norm.eps, _weight_offset(norm))
        for name, norm in qk_norms_of(module).items()
    }
    parallel = diffusers_private.parallel_config(module.processor)
    return BoundAttention(
        kind=kind,
        min_tokens=precision.attention_min_tokens if device.type == "cuda" and kind != "bf16" else 0,
        head_dim=head_dim,
        own_16bit=not stock and not why_no_kernel("bf16", device, dtype, head_dim, False),
        stock=functools.partial(_dispatch, backend=diffusers_private.chosen_backend(module.processor)),
        norms=norms,
        scales=_entry(module, "qkv_scale_bits") if kind == "fp8" else None,
        exchange=None if parallel is None else Ulysses(parallel),
        sparse=sparse,
    )


def _dispatch(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, mask: Any, exchange: Any, *, backend: Any
) -> Tensor:
    """diffusers' 16-bit attention, on whichever back end is in force."""
    q, k, v = (x.view(*x.shape[:2], -1, head_dim) for x in (q, k, v))
    if (sharing := q.shape[2] // k.shape[2]) > 1:  # not every back end takes shared heads
        k, v = k.repeat_interleave(sharing, 2), v.repeat_interleave(sharing, 2)
    parallel = None if exchange is None else exchange.parallel
    out = dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend, parallel_config=parallel)
    return out.flatten(2).to(q.dtype)
