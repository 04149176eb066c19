"""Says which kernel serves each site of a loaded transformer, and why."""

import itertools
from collections import Counter, defaultdict
from typing import Any

import torch

from surgery.checkpoint.findings import printable
from surgery.ops import gemm_tuning
from surgery.ops.attention import backend
from surgery.runtime import graphs, replay
from surgery.runtime.configure import exemption, ignored_blocks, model_dtype
from surgery.runtime.linear import PackedLinear
from surgery.runtime.sites import FusedBlock, Site
from surgery.runtime.state import execution_device, resolve, runtime_of

_PRECISIONS = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}
_PRODUCERS = {
    "layer_norm": "norm kernel",
    "identity": "activation kernel",
    "attention": "attention output",
    "silu": "SiLU",
}
_STREAMS = {"wan": "feed-forward networks", "dual": "dual-stream blocks", "single": "single-stream blocks"}


def explain(model: Any) -> str:
    """A report on a transformer, or on each one of a pipeline, as it would run now."""
    components = getattr(model, "components", None)
    found = {name: part for name, part in (components or {}).items() if hasattr(part, "_surgery")}
    if found:
        return "\n\n".join(f"{name}: {explain(part)}" for name, part in found.items())
    return _Report(getattr(model, "_orig_mod", model)).text()


class _Report:
    def __init__(self, model: Any) -> None:
        self.model, self.runtime = model, runtime_of(model)
        self.options = self.runtime.options
        self.device, self.dtype = execution_device(model), model_dtype(model)
        self.mode = resolve(self.device, self.dtype, self.options.activations)
        self.precision = _PRECISIONS[self.dtype]
        self.ignored = ignored_blocks(self.runtime.plan)
        self.blocks = {
            name: module for name, module in model.named_modules() if isinstance(module, FusedBlock)
        }
        self.linears = {m.layer.name: m for m in model.modules() if isinstance(m, PackedLinear)}

    def text(self) -> str:
        alike = defaultdict(list)
        for name, block in self.blocks.items():
            alike[name.rpartition(".")[0], *self.describe_block(name, block)].append(name)
        lines = [*self.settings(), *self.counts()]
        for (stack, *rows), names in alike.items():
            lines += ["", f"{stack} {_ranges([int(name.rpartition('.')[2]) for name in names])}:", *rows]
        inside = {name for site in self.runtime.plan.sites for name in site.consumers}
        if outside := [name for name in self.linears if name not in inside]:
            lines += ["", "outside the blocks:", *(f"  {name}: {self.consumer(name)}" for name in outside)]
        return "\n".join(map(printable, lines))

    def settings(self) -> list[str]:
        options, cuda = self.options, self.device.type == "cuda"
        where = torch.cuda.get_device_name(self.device) if cuda else "the CPU, through the PyTorch references"
        mode = self.mode
        if options.activations == "auto":
            mode += " (auto: follows the device that runs the model)"
        if self.mode == "nvfp4" and cuda and torch.cuda.get_device_capability(self.device) < (10, 0):
            mode += "; this GPU has no FP4 tensor cores, so the codes are decoded to 16 bits, exactly"
        gemm = options.gemm
        if cuda and gemm == "auto" and (chosen := gemm_tuning.choices()):
            tally = Counter(choice.split()[0] for choice in chosen.values())
            gemm += "; shapes timed in this process: " + ", ".join(f"{n} {name}" for name, n in tally.items())
        size = sum(parameter.nbytes for parameter in self.model.parameters())
        return [
            f"{type(self.model).__name__} in {self.precision} on {where}",
            f"activations: {mode}",
            f"attention: {options.attention}",
            f"gemm: {gemm}",
            f"weights: {options.weights}, {size / 1e6:,.0f} MB",
            f"cuda_graph: {graphs.status(self.model)}",
            f"replay_launches: {replay.status(options, list(self.blocks.values()))}",
        ]

    def counts(self) -> list[str]:
        states: Counter[str] = Counter()
        total: Counter[str] = Counter()
        gelu: Counter[str] = Counter()
        shared = 0
        for name, block in self.blocks.items():
            total[block.stream] += 1
            if name in self.ignored:
                states[f"in {self.precision}"] += 1
                continue
            stock = block.parts.disturbed()
            states["quantized and fused" if self.options.fuse and not stock else "quantized, unfused"] += 1
            if not stock:
                gelu[block.stream] += self.gelu_in_gemm(block)
                site = block.sites.get("attn_in")
                shared += block.stream == "single" and self.quantizes(site) and site.serves_all  # type: ignore[union-attr]
        lines = [
            "blocks: "
            + ", ".join(f"{count} {state}" for state, count in sorted(states.items(), reverse=True))
        ]
        for stream, count in total.items():
            line = f"{_STREAMS[stream]} ({count}): {gelu[stream]} fused GEMM + GELU"
            lines.append(line + (f", {shared} shared-quantization" if stream == "single" else ""))
        return lines

    def quantizes(self, site: Site | None) -> bool:
        return site is not None and any(linear.input_format(self.mode)[0] for linear in site.readers)

    def gelu_in_gemm(self, block: Any, role: str | None = None) -> bool:
        """Whether the GELU before the site `role`, or every GELU of `block`, is its GEMM's epilogue."""
        first = {
            "ffn_hidden": "ffn.net.0.proj",
            "ff_hidden": "ff.net.0.proj",
            "context_ff_hidden": "ff_context.net.0.proj",
            "proj_out_in": "proj_mlp",
        }
        linears = [
            block.get_submodule(first[name]) for name in first if name in block.sites and role in (None, name)
        ]
        return all(
            type(linear) is PackedLinear and linear.fuses_gelu and not linear.layer.rank for linear in linears
        )

    def describe_block(self, name: str, block: Any) -> list[str]:
        if block.parts.disturbed():
            return ["  diffusers' own forward on the packed linears: a module inside is hooked or replaced"]
        rows = []
        for role, site in block.sites.items():
            consumers = (
                f"{consumer.removeprefix(name + '.')} [{self.consumer(consumer, site)}]"
                for consumer in site.descriptor.consumers
            )
            rows.append(f"  {role:<20}{self.producer(block, site)} -> {', '.join(consumers)}")
            if reason := self.reason(site):
                rows[-1] += f" ({reason.replace(name + '.', '')})"
        for attention in block.attentions:
            rows.append(f"  {attention:<20}{self.attention(name, getattr(block, attention))}")
        return rows

    def producer(self, block: Any, site: Site) -> str:
        kind = site.descriptor.producer.kind
        if not self.options.fuse:
            return f"{kind.replace('_', ' ')} in PyTorch"
        if kind in _PRODUCERS:
            text = _PRODUCERS[kind]
        else:
            text = "GEMM + GELU" if self.gelu_in_gemm(block, site.descriptor.role) else "GELU kernel"
            text = f"attention output and {text}" if kind == "attention_gelu" else text
        if not self.quantizes(site):
            return text
        return f"{text}, stores {str(site.readers[0].input_format(self.mode)[0]).upper()}"

    def reason(self, site: Site) -> str:
        if self.options.fuse and len(site.readers) < len(site.fused) and site.scale:
            return "share_quantization=False"
        return site.descriptor.reason

    def consumer(self, name: str, site: Site | None = None) -> str:
        linear = self.linears.get(name)
        if linear is None:
            text, names = f"{self.precision} linear", [name]
        else:
            layer, form = linear.layer, linear.input_format(self.mode)[0]
            bits = {"nvfp4": 4, "e4m3": 8, None: 16}[form]
            kernel = "GEMV" if linear.modulates and layer.format == "nvfp4" else "GEMM"
            text = f"W{4 if layer.format == 'nvfp4' else 8}A{bits} {kernel}"
            if form and kernel == "GEMM" and (site is None or linear not in site.readers):
                text += " after its own quantize kernel"
            text += " + low rank" * bool(layer.rank)
            if layer.reason and site is None:
                text += f"; {layer.reason}"
            names = [name, *(segment.name for segment in layer.segments)]
        adapted = any(hasattr(self.model.get_submodule(path), "base_layer") for path in names)
        return text + " + LoRA" * adapted

    def attention(self, block: str, module: Any) -> str:
        if module.needs_processor():
            return f"{type(module.processor).__name__}: another processor, or hooks inside attention"
        if module.kind == "bf16":
            asked = self.options.attention != "bf16"
            why = f": {exemption(self.options, block, block in self.ignored, module)}" if asked else ""
            kernel = "hopper kernel" if module.has_wide_kernel(self.device) else "by diffusers' back end"
            return f"{self.precision} attention, {kernel}{why}"
        text = f"{module.kind} attention, {backend(module.kind, self.device, self.runtime.head_dim)} kernel"
        if self.device.type == "cuda" and module.min_tokens:
            text += f"; {self.precision} under {module.min_tokens:,} keys"
        return text


def _ranges(numbers: list[int]) -> str:
    """`[0, 1, 2, 37]` as "0-2, 37"."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
