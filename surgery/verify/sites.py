"""Compares the fused path with the unfused one, site by site and over a whole forward pass.

Each block runs twice. The unfused run takes notes. In the fused run every result is compared with
its note and then replaced by it, so each kernel is judged on the same input as its unfused
counterpart, and a fault shows at its own site and no other.
"""

import dataclasses
import math
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery import formats
from surgery.engine.attention import BoundAttention
from surgery.engine.linear import Linear, Packed
from surgery.engine.lora import Adapted
from surgery.engine.rope import AnyRope
from surgery.engine.run import Joining, Keys, Run, Unfused
from surgery.engine.sites import BoundSite
from surgery.errors import OptionError
from surgery.ops.qk import QKNorm, put_tokens
from surgery.ops.records import Epilogue, Modulation, Operand, Store
from surgery.ops.store import dequantize
from surgery.runtime.adopt import BINDING, binding_of
from surgery.runtime.binding import BoundModule
from surgery.runtime.configure import configure
from surgery.runtime.fused import FusedBinding
from surgery.runtime.loaded import loaded
from surgery.runtime.offload import Fetched
from surgery.verify.inputs import outputs_of
from surgery.verify.measures import activation_mode, clipped_share, cosine, relative_error

MIN_EQUAL_CODES = 0.995
# That many NVFP4 codes, each one step off, give 0.02. A few wholly wrong rows give more.
MAX_CODE_ERROR = 0.03
MAX_DENSE_ERROR = 2**-8  # half the spacing of BF16 values
EXPECTED_COSINE = 0.995
_OUTPUT = "output"  # the stream, after each branch has joined it and as the block returns it


@dataclass(frozen=True)
class SiteResult:
    block: str
    site: str  # a role of the plan, a QK-norm's name, or "output"
    format: str  # "nvfp4", "e4m3", or "dense"
    equal: float | None  # the share of equal codes
    error: float  # relative, L2
    clipped: float | None  # the share of values beyond the calibrated range

    @property
    def ok(self) -> bool:
        if self.equal is None:
            return self.error <= MAX_DENSE_ERROR
        return self.equal >= MIN_EQUAL_CODES and self.error <= MAX_CODE_ERROR


@dataclass(frozen=True)
class Agreement:
    activations: str
    sites: tuple[SiteResult, ...]
    cosine: float  # of the two whole forward passes; NaN if one is not finite

    @property
    def ok(self) -> bool:
        """The sites decide: rounding flips that add up over many blocks can lower a sound cosine."""
        return all(site.ok for site in self.sites) and math.isfinite(self.cosine)


@torch.no_grad()
def compare_paths(model: Any, inputs: dict[str, Any]) -> Agreement:
    """Runs a loaded transformer on `inputs` under its current options, which it has again afterwards."""
    state = loaded(model)
    if state.plan.family is None:
        raise OptionError(f"A {state.plan.model_class} has no fused blocks, so it has only one path.")
    for name in (name for site in state.plan.sites for name in site.consumers):
        if not isinstance(model.get_submodule(name), nn.Linear):
            raise OptionError(f"{name} is wrapped by an adapter. Unload it before verifying.")
    results: list[SiteResult] = []
    with ExitStack() as undo:
        undo.callback(configure, model, **dataclasses.asdict(state.options))
        outputs = []
        for fuse in (False, True):
            configure(model, fuse=fuse, cuda_graph=False)
            outputs.append(torch.cat([y.flatten() for y in outputs_of(model, inputs)]))
        if state.options.gemm == "auto":  # it may pick a back end for each path, and two round differently
            configure(model, gemm="fixed")
        for name in state.plan.blocks:
            block = model.get_submodule(name)
            undo.callback(setattr, block, BINDING, binding_of(block))
            setattr(block, BINDING, _BothPaths(binding_of(block), results))
        outputs_of(model, inputs)
    return Agreement(activation_mode(model), tuple(results), cosine(*outputs))


class _BothPaths:
    """Stands in for a block's binding. The model goes on with the unfused result."""

    def __init__(self, binding: FusedBinding, results: list[SiteResult]) -> None:
        self.binding, self.results = binding, results

    def forward(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        binding, x = self.binding, args[0] if args else kwargs[self.binding.first_argument]
        apart = binding.precision._replace(fuse=False, activation_in_gemm=False)
        plain, bound = (binding.bind(block, each, x.device, x.dtype) for each in (apart, binding.precision))
        if not bound.recordable:
            reason = bound.reason or "its attention is hooked or has another processor"
            raise OptionError(
                f"{binding.block_name} does not run fused: {reason}. Undo that before verifying."
            )
        noting = _Noting()
        unfused = binding.compute(block, plain, args, kwargs, noting)
        comparing = _Comparing(binding, bound, noting.notes)
        fused = binding.compute(block, bound, args, kwargs, comparing)
        for pair in zip(fused, unfused, strict=True) if isinstance(fused, tuple) else [(fused, unfused)]:
            comparing.compare(_OUTPUT, "dense", *pair)
        self.results += comparing.results()
        return unfused


class _Noting(Unfused):
    """Notes, in order, what each linear reads, and what each branch, modulation and QK-norm produces."""

    def __init__(self) -> None:
        self.notes: deque[Tensor] = deque()

    def modulation(self, emb: Tensor, site: BoundSite, shape: tuple[int, int] | None = None) -> Modulation:
        rows = super().modulation(emb, site, shape)
        self.notes.append(rows.values)
        return rows

    def _multiply(
        self, h: Operand, site: BoundSite, linear: Linear, epilogue: Epilogue, to: Store
    ) -> Operand:
        self.notes.append(h.values)
        y = super()._multiply(h, site, linear, epilogue, to)
        if epilogue.residual is not None:
            self.notes.append(y.values)
        return y

    def _qk_norm(self, name: str, x: Tensor, how: QKNorm, out: Any, first: int, joining: Joining) -> Tensor:
        out = super()._qk_norm(name, x, how, out, first, joining)
        self.notes.append(_tokens(out, first, x.shape[1], joining.places))
        return out

    def join(
        self, y: Tensor, site: BoundSite, stream: Tensor | None, rows: Modulation | None = None
    ) -> Tensor:
        self.notes.append(super().join(y, site, stream, rows))
        return self.notes[-1]


class _Comparing(Run):
    """Takes the same steps on the kernels, compares each result with its note, and goes on with the note."""

    def __init__(self, binding: FusedBinding, bound: BoundModule, notes: deque[Tensor]) -> None:
        self.block, self.activations, self.notes = binding.block_name, bound.precision.activations, notes
        self.attentions = {
            path: getattr(bound.parts, name) for name, path in binding.layout.attentions.items()
        }
        self.attending = ""  # the path of the attention module whose norms run now
        self.found: dict[str, list[SiteResult]] = {}  # for each site, one result for each time it was read

    def results(self) -> list[SiteResult]:
        """A site's consumers may read different forms. A failure speaks for it, or else its codes."""
        worst = (max(r, key=lambda s: (not s.ok, s.equal is not None, s.error)) for r in self.found.values())
        return sorted(worst, key=lambda result: result.site == _OUTPUT)

    def compare(
        self, site: str, form: str, fused: Tensor, unfused: Tensor, clipped: float | None = None
    ) -> None:
        equal = None if form == "dense" else 1 - (fused != unfused).count_nonzero().item() / fused.numel()
        result = SiteResult(self.block, site, form, equal, relative_error(fused, unfused), clipped)
        self.found.setdefault(site, []).append(result)

    def modulation(self, emb: Tensor, site: BoundSite, shape: tuple[int, int] | None = None) -> Modulation:
        """SiLU and the quantization run inside the GEMV, so its result is what can be compared."""
        rows, noted, packed = super().modulation(emb, site, shape), self.notes.popleft(), _packed(site.linear)
        read = F.silu(emb) if site.descriptor.producer.kind == "silu" else emb
        clipped = None if packed is None else clipped_share(packed.weights, read, self.activations)
        self.compare(site.descriptor.role, "dense", rows.values, noted, clipped)
        return rows._replace(values=noted)

    def _multiply(
        self, h: Operand, site: BoundSite, linear: Linear, epilogue: Epilogue, to: Store
    ) -> Operand:
        noted = self.notes.popleft()
        self._compare_input(site.descriptor.role, linear, h, noted)
        y = super()._multiply(Operand(noted), site, linear, epilogue, to)
        return y if epilogue.residual is None else Operand(self._as_noted(y.values))

    def _compare_input(self, role: str, linear: Linear, h: Operand, noted: Tensor) -> None:
        packed, width = _packed(linear), noted.shape[2]
        if packed is None or (linear.needs_dense and linear.shared is not None):
            self.compare(role, "dense", h.values, noted)
        if packed is not None:
            read = h if packed.shared is not None and h.codes is not None else packed.quantize(h.values)
            found, expected = dequantize(read, width), dequantize(packed.quantize(noted), width)
            clipped = clipped_share(packed.weights, noted, self.activations)
            self.compare(role, packed.format or "dense", found, expected, clipped)

    def queries(self, attn: BoundAttention, rope: AnyRope, **parts: Tensor) -> Tensor:
        self._enter(attn)
        return super().queries(attn, rope, **parts)

    def keys_and_values(self, attn: BoundAttention, rope: AnyRope, **parts: tuple[Tensor, Tensor]) -> Keys:
        self._enter(attn)
        return super().keys_and_values(attn, rope, **parts)

    def _enter(self, attn: BoundAttention) -> None:
        """`attn` may be a copy that was made for this call. It shares the table of norms."""
        self.attending = next(path for path, bound in self.attentions.items() if bound.norms is attn.norms)

    def _qk_norm(self, name: str, x: Tensor, how: QKNorm, out: Any, first: int, joining: Joining) -> Tensor:
        out = super()._qk_norm(name, x, how, out, first, joining)
        site, written, noted = (
            f"{self.attending}.{name}",
            _tokens(out, first, x.shape[1], joining.places),
            self.notes.popleft(),
        )
        if out.dtype == torch.uint8:
            codes = formats.decode_e4m3(noted)
            saturated = (codes.abs() == formats.E4M3_MAX).float().mean().item()
            self.compare(site, "e4m3", formats.decode_e4m3(written), codes, saturated)
        else:
            self.compare(site, "dense", written, noted)
        put_tokens(out, noted, first, joining.places)
        return out

    def join(
        self, y: Tensor, site: BoundSite, stream: Tensor | None, rows: Modulation | None = None
    ) -> Tensor:
        return self._as_noted(super().join(y, site, stream, rows))

    def _as_noted(self, stream: Tensor) -> Tensor:
        noted = self.notes.popleft()
        self.compare(_OUTPUT, "dense", _saturated(stream), _saturated(noted))
        return noted


def _tokens(out: Tensor, first: int, count: int, places: Tensor | None) -> Tensor:
    """The inverse of `put_tokens`."""
    if places is None:
        return out.narrow(1, first, count)
    return out.take_along_dim(places.narrow(1, first, count).long()[..., None], 1)


def _packed(linear: Linear) -> Packed | None:
    """The packed layer that does the multiplying, if there is one."""
    if isinstance(linear, Fetched):
        return _packed(linear.inner)
    if isinstance(linear, Adapted):
        return _packed(linear.base)
    return linear if isinstance(linear, Packed) else None


def _saturated(stream: Tensor) -> Tensor:
    """A block may let an FP16 stream overflow, and clamp it afterwards."""
    largest = torch.finfo(torch.float16).max
    return stream.clamp(-largest, largest) if stream.dtype == torch.float16 else stream
