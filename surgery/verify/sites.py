"""Compares the fused path with the unfused one, site by site and over a whole forward pass.

Each block runs twice. The unfused run is recorded. In the fused run every result is compared with
the record and then replaced by it, so each kernel is judged on the same input as its unfused
counterpart, and a fault shows at its own site and no other.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery import formats
from surgery.errors import OptionError
from surgery.ops.operand import Operand
from surgery.ops.store import dequantize
from surgery.runtime.attention import RMSNorm
from surgery.runtime.configure import apply_fusion, configure
from surgery.runtime.hooks import operand_aware
from surgery.runtime.linear import PackedLinear
from surgery.runtime.producers import dense
from surgery.runtime.sites import FusedBlock
from surgery.runtime.state import runtime_of
from surgery.verify.measures import clipped_share, cosine, relative_error

MIN_EQUAL_CODES = 0.995
# That many NVFP4 codes, each one step off, give 0.02. A few wholly wrong rows give more.
MAX_CODE_ERROR = 0.03
MAX_DENSE_ERROR = 2**-8  # half the spacing of BF16 values
EXPECTED_COSINE = 0.995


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
def compare_paths(model: Any, inputs: dict[str, Tensor]) -> Agreement:
    """Runs a loaded transformer on `inputs` under its current options, which it has again afterwards."""
    runtime = runtime_of(model)
    results: list[SiteResult] = []
    with ExitStack() as undo:
        undo.callback(configure, model, **dataclasses.asdict(runtime.options))
        outputs = []
        for fuse in (True, False):
            configure(model, fuse=fuse, cuda_graph=False)
            outputs.append(model(**inputs, return_dict=False)[0])
        activations = runtime.activations(outputs[0])
        if runtime.options.gemm == "auto":  # it may pick a back end for each path, and two round differently
            configure(model, gemm="fixed")
        for name, block in model.named_modules():
            if isinstance(block, FusedBlock):
                check = _BlockCheck(model, name, activations, results)
                undo.enter_context(block.register_forward_pre_hook(check.before, with_kwargs=True))
                undo.enter_context(block.register_forward_hook(check.after, with_kwargs=True))
                undo.enter_context(check.hooks)
        model(**inputs)
    return Agreement(activations, tuple(results), cosine(*outputs))


def _set_fusion(block: FusedBlock, fuse: bool) -> None:
    """`configure` for the one block that is running: walking the whole model each time would take longer."""
    block.runtime.options = block.runtime.options.changed(fuse=fuse)
    apply_fusion(block, block.runtime.options)


class _BlockCheck:
    def __init__(self, model: nn.Module, name: str, activations: str, results: list[SiteResult]) -> None:
        self.model, self.name, self.activations, self.results = model, name, activations, results
        self.hooks = ExitStack()
        self.record: dict[nn.Module, Tensor] = {}  # what each module read or wrote in the unfused run
        self.found: dict[str, list[SiteResult]] = {}  # for each site, one result for each consumer
        self.clipped: dict[nn.Module, float | None] = {}
        self.fused = False

    def before(self, block: FusedBlock, args: tuple, kwargs: dict[str, Any]) -> None:
        def hook(register: Callable[..., Any], method: Callable[..., Any], site: str) -> None:
            self.hooks.enter_context(register(operand_aware(functools.partial(method, site))))

        for role, site in block.sites.items():
            for name in site.descriptor.consumers:
                linear = self.model.get_submodule(name)
                if not isinstance(linear, nn.Linear):
                    raise OptionError(f"{name} is wrapped by an adapter. Unload it before verifying.")
                if site.descriptor.producer.kind == "silu":
                    hook(linear.register_forward_hook, self._modulation, role)
                else:
                    hook(linear.register_forward_pre_hook, self._consumer, role)
        for name, module in block.named_modules():
            if isinstance(module, RMSNorm):
                hook(module.register_forward_hook, self._qk, name)

    def after(self, block: FusedBlock, args: tuple, kwargs: dict[str, Any], unfused: Any) -> None:
        self.fused = True
        _set_fusion(block, True)
        fused = block.forward(*args, **kwargs)
        _set_fusion(block, False)
        self.hooks.close()
        for pair in zip(fused, unfused, strict=True) if isinstance(fused, tuple) else [(fused, unfused)]:
            self._note("output", "dense", *pair)
        # A site's consumers may read different forms. A failure speaks for it, or else its codes.
        self.results += (
            max(r, key=lambda s: (not s.ok, s.equal is not None, s.error)) for r in self.found.values()
        )
        self.record.clear()

    def _note(
        self, site: str, form: str, fused: Tensor, unfused: Tensor, clipped: float | None = None
    ) -> None:
        equal = None if form == "dense" else 1 - (fused != unfused).count_nonzero().item() / fused.numel()
        result = SiteResult(self.name, site, form, equal, relative_error(fused, unfused), clipped)
        self.found.setdefault(site, []).append(result)

    def _consumer(self, site: str, linear: nn.Module, args: tuple) -> tuple | None:
        x: Any = args[0]
        if not self.fused:
            self.record[linear] = dense(x) if isinstance(x, Operand) else x
            return None
        unfused = self.record[linear]
        if not isinstance(linear, PackedLinear) or not isinstance(x, Operand):
            self._note(site, "dense", x, unfused)
            return unfused, *args[1:]
        store = linear.input_store(self.activations)
        if x.codes is None or not linear.reads_codes:
            x = linear.quantize(dense(x))
        found, expected = (dequantize(y, store, linear.in_features) for y in (x, linear.quantize(unfused)))
        clipped = clipped_share(linear, unfused, self.activations)
        self._note(site, store.format or "dense", found, expected, clipped)
        return Operand(unfused), *args[1:]

    def _modulation(self, site: str, linear: nn.Module, args: tuple, rows: Tensor) -> Tensor | None:
        """SiLU and the quantization run inside the GEMV, so its result is what can be compared."""
        if not self.fused:
            self.record[linear] = rows
            return None
        packed = isinstance(linear, PackedLinear)
        clipped = clipped_share(linear, F.silu(args[0]), self.activations) if packed else None  # type: ignore[arg-type]
        self._note(site, "dense", rows, self.record[linear], clipped)
        return self.record[linear]

    def _qk(self, site: str, norm: nn.Module, args: tuple, out: Tensor) -> None:
        # `out` may be the joint buffer of text and image, of which this call wrote some rows.
        written = out.narrow(1, args[5] if len(args) > 5 else 0, args[0].shape[1])
        if not self.fused:
            self.record[norm] = written
        elif out.dtype == torch.uint8:
            codes = formats.decode_e4m3(self.record[norm])
            saturated = (codes.abs() == formats.E4M3_MAX).float().mean().item()
            self._note(site, "e4m3", formats.decode_e4m3(written), codes, saturated)
        else:
            self._note(site, "dense", written, self.record[norm])
        written.copy_(self.record[norm])
