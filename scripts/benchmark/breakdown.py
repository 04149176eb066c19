"""Each step's time by kernel class, beside the least that this GPU could need for that work."""

import functools
import re
from collections import Counter
from typing import Any

from . import models, timing, turns
from .family import Family
from .results import Record
from .runner import Options
from .settings import Settings

ROWS: dict[str, Options] = {"default": {}, "fp8": {"attention": "fp8"}, "int8": {"attention": "int8"}}
# The first pattern that a kernel's name matches gives its class.
CLASSES = {
    "attention inputs": r"^attention_(inputs|statistics)",
    "attention": r"attention|sdpa|fmha|flash",
    "gemv": r"^gemv",
    "gemm": r"gemm|nvjet|cutlass|xmma|cublas",
    "expand": r"^expand$",
    "norm": r"^norm_rows",
    "qk": r"^qk_",
    "activation": r"^activation$",
    "other": "",
}
TOP_KERNELS = 14
PACKED_BYTES = 0.5 + 1 / 16


def rows_of(settings: Settings) -> dict[str, Options]:
    chosen = settings.rows or tuple(ROWS)
    return {row: options for row, options in ROWS.items() if any(name.startswith(row) for name in chosen)}


def profile(family: Family) -> None:
    for case in family.cases:
        for row, options in rows_of(family.settings).items():
            family.results.attempt(("profile", case, row), _profile, family, case, options)


def classify(kernel: str) -> str:
    return next(name for name, pattern in CLASSES.items() if re.search(pattern, kernel, re.IGNORECASE))


def _profile(family: Family, case: str, options: Options) -> Record:
    call, record = family.settled(case, options), {}
    if not family.settings.is_long(case):  # longer steps fill the launch queue and wait
        record["host_ms"] = 1e3 * min(host for host, _ in turns.time_steps(call, 4, family.device)[0])
    record |= by_class(timing.trace(call, family.device))

    ceiling = functools.partial(family.results.value, "ceilings")
    rates = {"bytes": ceiling("copy", "read + write", "tb_s")}
    rates |= {form: ceiling("gemm", form, "tflop_s") for form in ("bf16", "fp8")}
    floors: Counter[str] = Counter()
    eight_bit = bool(options) and "attention inputs" in record["classes"]
    needed = work(family.ours.model.config, family.architecture, family.settings.case(case), eight_bit)
    for (name, unit), amount in needed.items():
        floors[name] += amount / rates[unit] / 1e9
    for name, entry in record["classes"].items():
        entry["floor_ms"] = floors.get(name)
    return record | {"floor_ms": floors.total()}


def by_class(kernels: dict[str, tuple[int, float]]) -> Record:
    """The summary of a `timing.trace`."""
    times: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for name, (count, ms) in kernels.items():
        times[classify(name)] += ms
        launches[classify(name)] += count
    top = sorted(kernels.items(), key=lambda item: -item[1][1])[:TOP_KERNELS]
    return {
        "kernel_ms": times.total(),
        "launches": launches.total(),
        "classes": {
            name: {"ms": times[name], "launches": launches[name]} for name in CLASSES if launches[name]
        },
        "top": [{"kernel": name[:120], "launches": count, "ms": ms} for name, (count, ms) in top],
    }


def work(
    config: Any, architecture: models.Architecture, case: models.Case, eight_bit: bool
) -> Counter[tuple[str, str]]:
    """The blocks' work in `fp8` mode, by kernel class and unit: operations in "fp8" or "bf16", or "bytes".

    Bytes count each input and output once. Gates and residuals are left to the GEMMs' epilogues.
    """
    total: Counter[tuple[str, str]] = Counter()
    width = config.num_attention_heads * config.attention_head_dim
    tokens, text = case.tokens, case.text

    def linears(rows: int, weights: int, packed: bool) -> None:
        total["gemm", "fp8" if packed else "bf16"] += 2 * rows * weights
        total["expand", "bytes"] += packed * round(weights * (PACKED_BYTES + 1))

    def attention(keys: int, packed: bool, narrow: bool) -> None:
        total["attention", "fp8" if narrow else "bf16"] += 4 * tokens * keys * width
        total["qk", "bytes"] += (tokens + keys) * width * (4 - narrow)
        total["attention inputs", "bytes"] += narrow * keys * width * 3

    if architecture.family == "wan":
        for index in range(config.num_layers):
            packed = architecture.quantizes(f"blocks.{index}")
            linears(tokens, 6 * width**2 + 2 * width * config.ffn_dim, packed)
            linears(text, 2 * width**2, packed)
            attention(tokens, packed, packed and eight_bit)
            attention(text, packed, False)
            total["norm", "bytes"] += 3 * tokens * width * (4 - packed)
        return total
    for streams in [2] * config.num_layers + [1] * config.num_single_layers:
        linears(tokens, 12 * width**2, True)
        linears(0, (streams - 1) * 12 * width**2, True)  # the text rows have weights of their own
        attention(tokens, True, eight_bit)
        total["norm", "bytes"] += streams * tokens * width * 3
        total["activation", "bytes"] += (streams - 1) * tokens * width * 3  # each stream has its own scale
        total["gemv", "bytes"] += round((12 if streams == 2 else 3) * width**2 * PACKED_BYTES)
    return total
