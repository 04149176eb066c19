"""The figures that the project holds itself to on an H200, judged against one run."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import decoders, uncalibrated
from .models import CASES
from .peers import PEERS
from .results import Key, Record, Results
from .turns import MAX_AGAINST_BASELINE

COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
COMPARED_SECTIONS = ("steps", "ladder", "lora", "offload")
EIGHT_BIT = ("fp8_graph", "int8_graph")
EIGHT_BIT_EXPANDED = ("fp8_expanded_graph", "int8_expanded_graph")
EIGHT_BIT_FLOORS = {"flux2_klein_9b": 1.15, "z_image": 1.15, "krea2": 1.15, "minimax_h3": 1.25}


class Target(NamedTuple):
    name: str
    value: float | None
    comparison: str
    bound: float

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        return "met" if COMPARISONS[self.comparison](self.value, self.bound) else "MISSED"


def step_ms(results: Results, case: str, rows: Iterable[str]) -> float | None:
    """The fastest of `rows`, counting a second timing of one."""
    times = [results.value("steps", case, name) for row in rows for name in (row, f"{row}_again")]
    return min(filter(None, times), default=None)


def ratio(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a / b


def beside_baseline(results: Results) -> dict[Key, Record]:
    """The rows that took turns with a baseline, and with them those of ours that failed."""
    rows = {
        key: record
        for key, record in results.records.items()
        if key[0] in COMPARED_SECTIONS and key[2].removesuffix("_again") not in PEERS
    }
    if not any(record.keys() & {"against_baseline", "baseline_error"} for record in rows.values()):
        return {}
    failed = results.failures()
    return {key: record for key, record in rows.items() if "against_baseline" in record or key in failed}


def _no_row_is_slower(results: Results) -> Target:
    """A row that failed, in either tree, counts as infinitely slow."""
    failed, rows = results.failures(), beside_baseline(results)
    ratios = [math.inf if key in failed else record["against_baseline"] for key, record in rows.items()]
    name = f"no row more than {MAX_AGAINST_BASELINE - 1:.0%} slower than the baseline: worst of {len(rows)}"
    return Target(name, max(ratios, default=None), "<=", MAX_AGAINST_BASELINE)


def _families(results: Results) -> Iterator[Target]:
    def against(model: str, row: str, other: str) -> float | None:
        return ratio(results.value("families", model, other), results.value("families", model, row))

    floors = [(model, "default", "torchao_fp8", 1.08) for model in EIGHT_BIT_FLOORS]
    floors += [(model, "int8", "torchao_fp8", bound) for model, bound in EIGHT_BIT_FLOORS.items()]
    floors += [
        ("qwen_image", "default", "bf16_compiled", 1.55),
        ("qwen_image", "default", "torchao_fp8", 1.0),
    ]
    floors += [("qwen_image21", "default", "bf16_eager", 1.25)]
    for model, row, peer, bound in floors:
        yield Target(f"{model}: {row} / {peer}", against(model, row, peer), ">=" if bound > 1 else ">", bound)
    for model in (*EIGHT_BIT_FLOORS, "qwen_image"):
        yield Target(f"{model}: aim, int8 / torchao_fp8", against(model, "int8", "torchao_fp8"), ">=", 1.3)
        yield Target(f"{model}: NVFP4's time / FP8's", against(model, "default", "nvfp4"), "<=", 1.08)


def _sparse(results: Results) -> Iterator[Target]:
    for case, bounds in (("wan_32760", (1.40, 1.55)), ("wan_75600", (1.80, 2.05))):
        speedup = results.value("sparse", case, "0.25", "speedup")
        for label, bound in zip(("", "aim, "), bounds, strict=True):
            yield Target(f"{case}: {label}a quarter of the keys / dense INT8", speedup, ">=", bound)
    for density, bound in (("0.5", 34), ("0.25", 29.5), ("0.125", 25)):
        psnr = results.value("sparse", "scenes-wan", density, "psnr")
        yield Target(f"scenes-wan at a density of {density}: dB", psnr, ">=", bound)


def targets(results: Results) -> Iterator[Target]:
    value = results.value

    def speedup(case: str, label: str, rows: Iterable[str], peer: str, bound: float) -> Target:
        found = ratio(step_ms(results, case, [peer]), step_ms(results, case, rows))
        return Target(f"{case}: {label} / {peer}", found, ">=" if bound > 1 else ">", bound)

    yield _no_row_is_slower(results)
    yield from _families(results)
    yield from _sparse(results)
    for case, bound in (("flux_2048", 1.10), ("flux_1024", 1.10), ("flux_512", 1.10), ("wan_32760", 1.05)):
        yield speedup(case, "default", ["default"], "torchao_fp8", bound)
    yield Target("flux_512: launches not replayed, ms", step_ms(results, "flux_512", ["no_replay"]), "<=", 45)
    for case in CASES:
        yield speedup(case, "8-bit + graph", EIGHT_BIT, "torchao_cudnn", 1.0)
    yield speedup("flux_2048", "8-bit + graph", EIGHT_BIT, "bf16_compiled", 1.69)
    for case in ("flux_1024", "wan_32760"):
        yield speedup(case, "8-bit + graph", EIGHT_BIT, "torchao_fp8", 1.30)
    for case in ("flux_512", "wan_1560"):
        yield speedup(case, "default", ["default"], "bf16_eager", 1.0)
        yield speedup(case, "8-bit + graph", EIGHT_BIT, "torchao_fp8", 1.05)
        yield speedup(case, "8-bit + graph, expanded", EIGHT_BIT_EXPANDED, "torchao_fp8", 1.15)
    for case, bound in (("flux_2048", 2.0), ("wan_32760", 1.8)):
        yield speedup(case, "aim, 8-bit + graph", EIGHT_BIT, "bf16_compiled", bound)

    for case in uncalibrated.CASES:
        cost = value("steps", case, uncalibrated.RUNTIME_SCALES, "cost")
        yield Target(f"{case}: cost of run-time scales", cost, "<=", 0.06)
        yield speedup(case, "format=fp8", [uncalibrated.FROM_BF16], "torchao_fp8", 1.15)
    yield Target("optimize: seconds", value("optimize", "flux", "fp8", "seconds"), "<=", 5)
    for format in ("fp8", "nvfp4"):
        yield Target(
            f"optimize to {format}: GB over BF16", value("optimize", "flux", format, "extra_gb"), "<=", 2
        )

    for family, bound in (("flux", 7.2), ("wan", 12.0)):
        yield Target(f"{family}: weights, GB", value("weights", family, "packed", "gb"), "<=", bound)
        cosines = [value("agreement", family, mode, "cosine") for mode in ("fp8", "nvfp4", "bf16")]
        worst = None if None in cosines else min(cosines)
        yield Target(f"{family}: fused against unfused, least cosine", worst, ">=", 0.995)
    graphs = (value("ladder", "flux_512", f"{rung}, as a graph") for rung in ("unfused", "GEMM + GELU"))
    yield Target("flux_512: GEMM + GELU / unfused, as graphs", ratio(*graphs), ">=", 1.15)

    for form, bound in (("e4m3", 0.85), ("nvfp4", 0.60)):
        share = value("kernels", f"norm to {form}", "32760 x 5120", "of_copy")
        yield Target(f"norm to {form} / copy", share, ">=", bound)
    for tokens in ("16896", "32760"):
        for form, bound in (("fp8", 1.05), ("int8", 1.0)):
            times = (value("attention", tokens, row, "us") for row in ("cudnn_fp8", form))
            yield Target(f"attention at {tokens}: {form} / cudnn_fp8", ratio(*times), ">=", bound)
    errors = [
        r.get("relative_error") for (_, row), r in results.section("attention").items() if row == "int8"
    ]
    yield Target("int8 error, normal data", max(filter(None, errors), default=None), "<=", 0.045)
    outliers = (value("attention_error", "outliers", form, "relative_error") for form in ("int8", "fp8"))
    yield Target("int8 error / fp8 error, outliers", ratio(*outliers), "<", 0.5)
    yield Target("Q/K/V conversion / attention", value("conversion", "flux_2048", "fp8", "cost"), "<=", 0.03)

    for case, bound in (("flux_1024", 0.30), ("wan_32760", 0.12)):
        yield Target(f"{case}: cost of a LoRA", value("lora", case, "rank 64", "cost"), "<=", bound)
    yield Target("offload: peak, GB", value("offload", "wan_32760", "group, stream", "peak_gb"), "<", 10)
    yield Target("offload: cost", value("offload", "wan_32760", "group, stream", "cost"), "<=", 0.10)

    peaks = [value("convert", "wan", blocks, "peak_gb") for blocks in ("all blocks", "4 blocks")]
    yield Target("convert / (cp + sync)", value("convert", "wan", "all blocks", "ratio"), "<=", 1.5)
    yield Target("convert: peak, GB", peaks[0], "<=", 2)
    yield Target("convert: peak at 40 blocks / at 4", ratio(*peaks), "<=", 1.1)
    loading, size = (value("convert", "wan", "all blocks", field) for field in ("load_peak_gb", "gb"))
    yield Target("load: host memory beyond the weights, GB", loading and size and loading - size, "<=", 2)
    yield Target("first load / the baseline's", value("load", "wan", "first", "ratio"), "<=", 1.3)
    yield Target("convert to fp8 / (cp + sync)", value("convert", "flux", "to fp8, cpu", "ratio"), "<=", 4)
    yield Target("convert to fp8: peak, GB", value("convert", "flux", "to fp8, cpu", "peak_gb"), "<=", 3)
    yield Target("surgery --help, seconds", value("convert", "surgery --help", "start", "seconds"), "<=", 0.5)
    yield from (Target(*each) for each in decoders.targets(results))
