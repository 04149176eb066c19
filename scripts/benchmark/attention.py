"""Our attention beside cuDNN's FP8 and BF16 kernels, and what converting inputs to 8 bits costs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.ops import attention as ours
from surgery.ops.activation import activation
from surgery.ops.attention import cudnn, hopper, inputs
from surgery.ops.qk import QKNorm, qk_norm
from surgery.ops.records import DENSE, Store

from . import timing
from .family import Settings
from .results import Record, Results, checked

HEAD = 128
HEADS = {"wan_1560": 40, "flux_1024": 24, "flux_2048": 24, "wan_32760": 40}
CHECKED_QUERIES = 128
# A wrong kernel is off by about 1; the roundings of an all-E4M3 one add up to 0.06.
MAX_ERROR = 0.1
MAX_16BIT_ERROR = 0.003  # rounding P and the output to BF16
SECONDS = 0.3


class Problem:
    """Self-attention at batch 1. Q, K and V are `[1, S, H * 128]`."""

    def __init__(self, settings: Settings, case: str, outliers: bool = False) -> None:
        self.device, self.tokens = settings.device, settings.case(case).tokens
        self.heads = 1 if settings.tiny else HEADS[case]
        rng = torch.Generator(self.device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=self.device)
        q, k, v = normal(3, 1, self.tokens, self.heads * HEAD)
        if outliers:  # as in trained models: a few large channels, and an offset that all keys share
            gains = torch.where(torch.arange(self.heads * HEAD, device=self.device) % 32 == 0, 3.0, 1.0)
            q, k = q * gains, k * gains + 4 * normal(self.heads * HEAD)
        self.q, self.k, self.v = (x.bfloat16() for x in (q, k, v))
        scales = torch.stack([x.abs().max().float() for x in (self.q, self.k, self.v)]) / formats.E4M3_MAX
        self.scales = formats.to_bits(scales)
        self.q8, self.k8, self.v8 = (
            formats.encode_e4m3(x.float() / s) for x, s in zip((self.q, self.k, self.v), scales, strict=True)
        )
        self.e4m3 = Store("e4m3", self.scales[2:].clone(), dense=False)
        self.on_hopper = ours.backend("int8", self.device, HEAD) == "hopper"
        self.rows = torch.linspace(0, self.tokens - 1, CHECKED_QUERIES, device=self.device).long()
        q, k, v = (self.by_head(x).float() for x in (self.q[:, self.rows], self.k, self.v))
        self.expected = ((q @ k.mT / HEAD**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, HEAD)).transpose(1, 2)

    def error(self, output: Tensor) -> float:
        """Against FP32 attention, on queries spread over the whole length. E4M3 output has V's scale."""
        values = output[:, self.rows]
        if values.dtype == torch.uint8:
            values = formats.decode_e4m3(values) * formats.from_bits(self.scales)[2]
        return timing.relative_error(values, self.expected)

    def time(self, call: Callable[[], Any]) -> tuple[float, Any]:
        return timing.time_kernel(call, self.device, SECONDS if self.tokens > 10_000 else SECONDS / 3)

    def record(self, us: float, output: Tensor, **more: float) -> Record:
        error = self.error(output)
        rate = 4 * self.tokens**2 * self.heads * HEAD / us / 1e6
        record = {"us": us, "tflop_s": rate, "relative_error": error, **more}
        return checked(record, (error <= MAX_ERROR, "wrong output"))

    def of_kind(self, kind: str) -> ours.Problem:
        if kind == "fp8":
            return ours.Problem(self.q8, self.k8, self.v, HEAD, kind, scales=self.scales)
        return ours.Problem(self.q, self.k, self.v, HEAD, kind)

    def run(self, kind: str, store: Store) -> Tensor:
        return ours.attention(self.of_kind(kind), store).data


def attention(settings: Settings, results: Results) -> None:
    for case in HEADS:
        if case not in settings.cases:
            continue
        problem = Problem(settings, case)
        length = str(problem.tokens)
        results.attempt(("attention", length, "bf16"), _bf16, problem)
        if problem.on_hopper:
            results.attempt(("attention", length, "our_bf16"), _our_bf16, problem)
        if settings.device.type == "cuda":
            results.attempt(("attention", length, "cudnn_fp8"), _cudnn, problem)
        for form in ("fp8", "int8"):
            results.attempt(("attention", length, form), _ours, problem, form)
        if case == "flux_2048":
            results.attempt(("conversion", case, "fp8"), _conversion, problem, results)
    problem = Problem(settings, "flux_1024", outliers=True)
    for form in ("fp8", "int8"):
        results.attempt(("attention_error", "outliers", form), _error, problem, form)


def _bf16(problem: Problem) -> Record:
    q, k, v = map(problem.by_head, (problem.q, problem.k, problem.v))
    us, output = problem.time(functools.partial(F.scaled_dot_product_attention, q, k, v))
    return problem.record(us, output.transpose(1, 2).flatten(2))


def _our_bf16(problem: Problem) -> Record:
    record = problem.record(*problem.time(functools.partial(problem.run, "bf16", DENSE)))
    return checked(record, (record["relative_error"] <= MAX_16BIT_ERROR, "wrong output"))


def _cudnn(problem: Problem) -> Record:
    q, k, v = (x.unflatten(2, (-1, HEAD)) for x in (problem.q8, problem.k8, problem.v8))
    out = torch.empty_like(q)
    us, _ = problem.time(functools.partial(cudnn.run, q, k, v, problem.scales, out, problem.e4m3.scale))
    return problem.record(us, out.flatten(2))


def _ours(problem: Problem, form: str) -> Record:
    """`us` is like cuDNN's: 8-bit inputs ready, E4M3 output. The error is that of BF16 output."""
    whole_us, codes = problem.time(functools.partial(problem.run, form, problem.e4m3))
    us = whole_us
    if problem.on_hopper:
        call, out = problem.of_kind(form), problem.e4m3.allocate(problem.v, problem.v.shape, torch.bfloat16)
        us, codes = problem.time(functools.partial(hopper.run, call, out, inputs.convert(call)))[0], out.codes
    record = problem.record(us, problem.run(form, DENSE), with_inputs_us=whole_us)
    return checked(record, (problem.error(codes) <= MAX_ERROR, "wrong E4M3 output"))


def _error(problem: Problem, form: str) -> Record:
    error = problem.error(problem.run(form, DENSE))
    return checked({"relative_error": error}, (error < 1, "wrong output"))


def _conversion(problem: Problem, results: Results) -> Record:
    """QK-norm to E4M3 plus V's conversion, against QK-norm to BF16 with V left where it is."""
    weight = problem.q.new_ones(HEAD)
    angles = torch.randn(problem.tokens, HEAD // 2, device=problem.device).repeat_interleave(2, -1)
    rope = angles.cos(), angles.sin()

    def produce(scale: Tensor | None) -> None:
        for index, x in enumerate((problem.q, problem.k)):
            out = torch.empty_like(x, dtype=x.dtype if scale is None else torch.uint8)
            qk_norm(x, QKNorm(weight, 1e-6, HEAD, *rope, scale, index), out)
        if scale is not None and problem.on_hopper:
            inputs.convert(problem.of_kind("fp8"))
        elif scale is not None:
            activation(problem.v, problem.e4m3)

    bf16, fp8 = (
        timing.time_kernel(functools.partial(produce, s), problem.device)[0] for s in (None, problem.scales)
    )
    whole = results.value("attention", str(problem.tokens), "fp8", "us")
    return {"bf16_us": bf16, "fp8_us": fp8, "attention_us": whole, "cost": (fp8 - bf16) / whole}
