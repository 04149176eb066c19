"""Prints what each module of a loaded transformer is bound to."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from surgery import formats, torch_private
from surgery.checkpoint.findings import printable
from surgery.cuda import driver
from surgery.engine.attention import BoundAttention
from surgery.engine.precision import resolve, why_slower
from surgery.engine.sites import BoundSite
from surgery.engine.sparsity import sparse_kind
from surgery.ops.attention import backend
from surgery.ops.gemm import tuning
from surgery.runtime import graphed_forward, sparse
from surgery.runtime.adopt import Bound, BoundBlock, binding_of
from surgery.runtime.attention_override import skips_scores
from surgery.runtime.binding import DTYPE_NAMES, BoundModule, needs_stock_forward
from surgery.runtime.configure import exemption
from surgery.runtime.decoder import explain_decoder, is_vae, vaes_of
from surgery.runtime.layout import find
from surgery.runtime.linear import PackedLinear
from surgery.runtime.loaded import execution_device, ignored_blocks, is_loaded, loaded, model_dtype

_PRODUCERS = {"identity": "activation kernel", "attention": "attention output", "silu": "SiLU"}
_PRODUCERS |= {"conditioning": "as it comes", "gated_attention": "attention output, gate kernel"}
_ACTIVATIONS = {"gelu": "GELU", "swiglu": "SwiGLU"}


def explain(model: Any) -> str:
    """A report on a transformer or a VAE, or on each one of a pipeline, as it would run now."""
    components = getattr(model, "components", None)
    found = {name: part for name, part in (components or {}).items() if is_loaded(part)}
    if components and (found := found | vaes_of(model)):
        return "\n\n".join(f"{name}: {explain(part)}" for name, part in found.items())
    model = torch_private.uncompiled(model)
    lines = explain_decoder(model).splitlines() if is_vae(model) else _Report(model).lines()
    return "\n".join(map(printable, lines))


class _Report:
    def __init__(self, model: Any) -> None:
        self.model, self.plan, self.options = model, loaded(model).plan, loaded(model).options
        self.device, self.dtype = execution_device(model), model_dtype(model)
        self.unquantized, self.ignored = DTYPE_NAMES[self.dtype], ignored_blocks(self.plan)
        modules = dict(model.named_modules())
        self.linears = {name: m for name, m in modules.items() if isinstance(m, PackedLinear)}
        self.attentions = {name: m for name, m in modules.items() if isinstance(m, Bound)}
        self.fused: dict[str, tuple[Any, BoundModule]] = {}
        for name, block in modules.items():
            if isinstance(block, BoundBlock):
                binding = binding_of(block)
                self.fused[name] = block, binding.bind(block, binding.precision, self.device, self.dtype)
        self.blocks = tuple(self.plan.blocks if self.plan.family is None else self.fused)

    def lines(self) -> Iterator[str]:
        yield from self.settings()
        yield from self.counts()
        alike = defaultdict(list)
        for name in self.blocks:
            stack, _, number = name.rpartition(".")
            rows = self.fused_block(*self.fused[name]) if name in self.fused else self.generic_block(name)
            alike[stack, *rows].append(number)
        for (stack, *rows), numbers in alike.items():
            yield from ("", f"{stack} {_ranges(numbers)}:", *rows)
        inside = tuple(f"{block}." for block in self.blocks)
        if outside := [name for name in self.linears if not name.startswith(inside)]:
            yield from ("", "outside the blocks:", *(f"  {self.linear(name, '')}" for name in outside))

    def settings(self) -> Iterator[str]:
        options, cuda = self.options, self.device.type == "cuda"
        where = torch.cuda.get_device_name(self.device) if cuda else "the CPU, through the PyTorch references"
        mode = resolve(self.device, self.dtype, options.activations)
        note = " (auto: follows the device that runs the model)" * (options.activations == "auto")
        yield f"{type(self.model).__name__} in {self.unquantized} on {where}"
        yield f"activations: {mode}{note}{self.slowness('activations')}"
        yield f"attention: {options.attention}{self.slowness('attention')}"
        yield from sparse.summary(options)
        yield f"gemm: {options.gemm}"
        sizes = {(m.out_features, formats.padded_width(m.in_features)) for m in self.linears.values()}
        for shape, choice in sorted(tuning.choices().items()) if options.gemm == "auto" else ():
            if shape.gpu == where and (shape.columns, shape.depth) in sizes:
                layer = f"{shape.depth} to {shape.columns}, {shape.epilogue}"
                yield f"  {layer}, up to {shape.most_rows:,} rows: {choice}"
        yield f"weights: {options.weights}, {sum(p.nbytes for p in self.model.parameters()) / 1e6:,.0f} MB"
        yield f"cuda_graph: {graphed_forward.status(self.model)}"
        if self.plan.family is None:
            yield "level: generic (the stock forward, on packed linears)"
            return
        recorded = sum(binding_of(block).recordings() > 0 for block, _ in self.fused.values())
        replays = options.replay_launches and options.fuse
        yield "replay_launches: " + (
            f"on, {recorded} of {len(self.fused)} blocks recorded" if replays else "off"
        )
        drifted = [bool(binding_of(block).layout.drift) for block, _ in self.fused.values()]
        if drifted and all(drifted):
            yield f"level: generic, since diffusers' blocks are not those of the {self.plan.family} family"
        else:
            yield f"level: fused family {self.plan.family}" + f", with {sum(drifted)} generic blocks" * any(
                drifted
            )

    def slowness(self, option: str) -> str:
        if self.device.type != "cuda":
            return ""
        reason = why_slower(driver.capability(self.device.index or 0), option, getattr(self.options, option))
        return f"; slower than the default: {reason}" * bool(reason)

    def counts(self) -> Iterator[str]:
        states: Counter[str] = Counter()
        kinds: dict[str, list[list[BoundSite]]] = defaultdict(list)
        for name in self.blocks:
            block, bound = self.fused.get(name, (None, None))
            fused = bound is not None and bound.parts is not None and self.options.fuse
            state = "quantized and fused" if fused else "quantized, unfused"
            states[f"in {self.unquantized}" if name in self.ignored else state] += 1
            if bound is not None:
                kinds[binding_of(block).block.label].append([] if name in self.ignored else _sites(bound))
        yield "blocks: " + ", ".join(
            f"{count} {state}" for state, count in sorted(states.items(), reverse=True)
        )
        for label, blocks in kinds.items():
            name = next(
                (_activation(site) for sites in blocks for site in sites if _activation(site)), "GELU"
            )
            line = f"{label} ({len(blocks)}): {sum(map(_activation_in_gemm, blocks))} fused GEMM + {name}"
            if any(
                binding_of(block).block.label == label and _has_shared_site(block)
                for block, _ in self.fused.values()
            ):
                shared = sum(
                    any(s.linear and s.projections and s.codes and not s.dense for s in b) for b in blocks
                )
                line += f", {shared} shared-quantization"
            yield line

    def fused_block(self, block: Any, bound: BoundModule) -> list[str]:
        if bound.parts is None:
            return [f"  diffusers' own forward on the packed linears: {bound.reason}"]
        rows, sites = [], _sites(bound)
        for site in sites:
            descriptor = site.descriptor
            other = [name for name in descriptor.consumers if name not in site.projections][-1:]
            linears = site.projections | ({} if site.linear is None else {other[0]: site.linear})
            consumers = [f"{name} [{linear.describe()}]" for name, linear in linears.items()]
            reason = descriptor.reason
            if self.options.fuse and not self.options.share_quantization and len(descriptor.fused) > 1:
                reason = "share_quantization=False"
            text = f"{self.producer(site, sites)} -> {', '.join(consumers) or 'the attention module'}"
            text += ", norm kernel" * bool(descriptor.branch and descriptor.branch.norm)
            rows.append(f"  {descriptor.role:<20}{text}" + f" ({reason})" * bool(reason))
        for name in binding_of(block).layout.attentions:
            rows.append(f"  {name:<20}{self.attention(find(block, name), getattr(bound.parts, name))}")
        return rows

    def producer(self, site: BoundSite, sites: list[BoundSite]) -> str:
        kind = site.descriptor.producer.kind
        if not self.options.fuse:
            return f"{kind.replace('_', ' ')} in PyTorch"
        if name := _activation(site):
            text = f"GEMM + {name}" if _in_gemm(site, sites) else f"{name} kernel"
            text = f"attention output and {text}" if kind.startswith("attention_") else text
        else:
            text = _PRODUCERS.get(kind, "norm kernel")
        return text if site.codes is None else f"{text}, stores {site.codes[0].upper()}"

    def attention(self, module: Any, bound: BoundAttention) -> str:
        if bound.module is not None and (reason := needs_stock_forward(module, binding_of(module).layout)):
            return f"{type(module.processor).__name__} on the packed linears: {reason}"
        if bound.kind == "bf16":
            kernel = "hopper kernel" if bound.own_16bit else "by diffusers' back end"
            text = f"{self.unquantized} attention, {kernel}{self.exemption(module)}"
        else:
            text = f"{bound.kind} attention, {backend(bound.kind, self.device, bound.head_dim)} kernel"
            text += f"; {self.unquantized} under {bound.min_tokens:,} keys" * bool(bound.min_tokens)
        text += self.sparsity(module)
        return text + "; the module is hooked, so it takes and returns tensors" * (bound.module is not None)

    def exemption(self, attention: Any) -> str:
        reason = exemption(self.options, binding_of(attention).block_name, self.ignored, attention)
        return f": {reason}" * bool(reason)

    def sparsity(self, attention: Any) -> str:
        binding = binding_of(attention)
        if not self.options.is_sparse or self.options.exempts(binding.block_name) or skips_scores(attention):
            return ""
        if reason := sparse.why_dense(self.plan, binding.block_name, *binding.attention_names):
            return f"; dense: {reason}"
        (kind,) = binding.precision.attention
        return "; sparse" + f" in {sparse_kind(kind)}" * (kind != sparse_kind(kind))

    def generic_block(self, block: str) -> list[str]:
        rows = [f"  {self.linear(name, block)}" for name in self.linears if name.startswith(f"{block}.")]
        for name, module in self.attentions.items():
            if f"{name}.".startswith(f"{block}."):
                binding = binding_of(module)
                kinds = " or ".join(binding.kinds(module))
                text = (
                    f"{kinds} attention on our kernels where the call allows" if kinds else "stock attention"
                )
                text += self.exemption(module) + self.sparsity(module)
                last = "; ".join(dict.fromkeys(binding.last_calls))
                rows.append(f"  {name.removeprefix(block + '.')}: {text}")
                rows += [f"    last call: {last}"] * bool(last)
        return rows or ["  no packed linear"]

    def linear(self, path: str, block: str) -> str:
        module, name = self.linears[path], path.removesuffix(".base_layer")
        text = binding_of(module).bound(module.weights, self.device, self.dtype, None).describe()
        reason = next((layer.reason for layer in self.plan.layers if layer.name == name), "")
        return f"{name}: {text}{f'; {reason}' * bool(reason)}{' + LoRA' * (name != path)}".replace(
            f"{block}.", "" if block else "."
        )


def _sites(bound: BoundModule) -> list[BoundSite]:
    return (
        []
        if bound.parts is None
        else [part for part in vars(bound.parts).values() if isinstance(part, BoundSite)]
    )


def _activation(site: BoundSite) -> str:
    return _ACTIVATIONS.get(site.descriptor.producer.kind.removeprefix("attention_"), "")


def _in_gemm(site: BoundSite, sites: list[BoundSite]) -> bool:
    """A recipe lists an activation's site after the one that feeds its linear."""
    roles = [each.descriptor.role for each in sites]
    linear = sites[roles.index(site.descriptor.role) - 1].linear
    return linear is not None and linear.activation_in_gemm


def _activation_in_gemm(sites: list[BoundSite]) -> bool:
    fused = [_in_gemm(site, sites) for site in sites if _activation(site)]
    return bool(fused) and all(fused)


def _has_shared_site(block: Any) -> bool:
    return any(site.producer.kind.startswith("attention_") for site in binding_of(block).layout.sites)


def _ranges(names: list[str]) -> str:
    """`["0", "1", "2", "37"]` as "0-2, 37"."""
    if not all(name.isdecimal() for name in names):
        return ", ".join(names)
    groups = itertools.groupby(enumerate(map(int, names)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
