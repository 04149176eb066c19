"""Writes a run's figures into the README and the manual, and redraws the chart.

A table stands between the lines `<!-- benchmark: NAME -->` and `<!-- /benchmark -->`.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import breakdown, cells, model_table, models, request_tables, steps
from .chart import chart
from .family_models import MODELS
from .report import axes
from .results import Results
from .targets import step_ms

PAGES = ("README.md", "docs/performance.md", "docs/models.md", "docs/decoders.md")
CHART = "docs/steps.png"
MARKED = re.compile(r"(?<=<!-- benchmark: )(\w+) -->\n.*?(?=<!-- /benchmark -->)", re.DOTALL)

CASE_TITLES = {
    "flux_512": "FLUX 512²",
    "flux_1024": "FLUX 1024²",
    "flux_2048": "FLUX 2048²",
    "wan_1560": "Wan 14B, 1 frame",
    "wan_32760": "Wan 14B, 81 frames",
}
# Each kind of attention has its own peer, so that like is compared with like.
SUMMARY_ROWS = {
    "16-bit attention": {
        "bf16_eager": "BF16",
        "bf16_compiled": "BF16, compiled, as a graph",
        "torchao_fp8": "torchao FP8, compiled, as a graph",
        "default": "**dit-surgery, default options**",
    },
    "8-bit attention": {
        "torchao_cudnn": "The same torchao, with cuDNN's FP8 attention",
        "int8_graph": "dit-surgery, with a graph and INT8 attention",
        "fp8_graph": "**dit-surgery, with a graph and FP8 attention**",
    },
}
STEP_ROWS = {
    "16-bit attention": {
        "bf16_eager": "BF16 eager",
        "bf16_compiled": "BF16 compiled",
        "torchao_fp8": "torchao FP8",
        "stock_attention": "`stock_attention=True`",
        "no_replay": "`replay_launches=False`",
        "default": "Default options",
        "graph": "`cuda_graph=True`",
        "expanded_graph": 'graph, `weights="expanded"`',
    },
    "8-bit attention": {
        "torchao_cudnn": "torchao FP8 with cuDNN's FP8 attention",
        "int8_graph": 'graph, `attention="int8"`',
        "fp8_graph": 'graph, `attention="fp8"`',
        "int8_expanded_graph": 'graph, expanded, `"int8"`',
        "fp8_expanded_graph": 'graph, expanded, `"fp8"`',
    },
}
FAMILY_ROWS = {
    "bf16_eager": "BF16 eager",
    "bf16_compiled": "BF16 compiled",
    "torchao_fp8": "torchao FP8",
    "default": "Default options",
    "int8": '`attention="int8"`',
    "nvfp4": '`format="nvfp4"`',
}
CLASS_TITLES = {
    "attention": "Attention",
    "attention inputs": "Its inputs",
    "gemm": "GEMM",
    "expand": "Expand",
    "gemv": "GEMV",
    "norm": "Norm",
    "qk": "QK",
    "activation": "Quantize, GELU",
    "other": "Other",
}
ATTENTION_TITLES = {
    "bf16": "cuDNN BF16",
    "our_bf16": "Our BF16",
    "cudnn_fp8": "cuDNN FP8",
    "fp8": '`"fp8"`',
    "int8": '`"int8"`',
}
KERNEL_TITLES = {
    "norm": "Norm + AdaLN",
    "residual": "Gate + residual",
    "gelu": "GELU",
    "quantize": "Quantize",
    "qk across heads": "QK-norm + RoPE, across heads",
    "qk per head": "QK-norm + RoPE, per head",
    "expand": "Expand",
}


def publish(results: Results, root: Path) -> list[str]:
    """Returns a line on each table. One whose figures the run lacks is left as it is."""
    if not results.setup.get("full_size"):
        raise SystemExit("Only figures of full-size models are published, and these are not.")
    notes, written = [], set()

    def rewritten(match: re.Match) -> str:
        name = match[1]
        try:
            table = TABLES[name](results)
        except cells.NotMeasured as missing:
            notes.append(f"The table `{name}` is left as it was: there is no sound figure for {missing}.")
            return match[0]
        notes.append(f"Wrote the table `{name}`.")
        written.add(name)
        return f"{name} -->\n\n{table}\n\n"

    for page in PAGES:
        path = root / page
        path.write_text(MARKED.sub(rewritten, path.read_text(encoding="utf-8")), encoding="utf-8")
    if "summary" in written:
        chart(results, root / CHART)
        notes.append(f"Drew {CHART}.")
    return notes


def _step_table(results: Results, groups: dict[str, dict[str, str]], titles: Iterable[str]) -> str:
    def cell(case: str, row: str, bold: bool) -> str:
        if row in steps.usual_rows(case):
            cells.needed(results, "steps", case, row)
        text = cells.ms(step_ms(results, case, [row]))
        return f"**{text}**" if bold else text

    rows = []
    for group, labels in groups.items():
        rows.append([f"*{group}*", *[""] * len(models.CASES)])
        for row, label in labels.items():
            rows.append([label, *(cell(case, row, label.startswith("**")) for case in models.CASES)])
    return cells.table(["", *titles], rows)


def _summary(results: Results) -> str:
    return _step_table(results, SUMMARY_ROWS, (CASE_TITLES[case] for case in models.CASES))


def _steps(results: Results) -> str:
    return _step_table(results, STEP_ROWS, models.CASES)


def _families(results: Results) -> str:
    rows = (
        [model.title, *(cells.ms(cells.needed(results, "families", name, row)) for row in FAMILY_ROWS)]
        for name, model in MODELS.items()
        if model.has_peers
    )
    return cells.table(["", *FAMILY_ROWS.values()], rows)


def _ladder(results: Results) -> str:
    def cell(case: str, rung: str) -> str:
        if rung not in steps.rungs_of(case):
            return ""
        text = cells.ms(cells.needed(results, "ladder", case, rung))
        if rung in steps.LADDER:
            text += f" ({cells.needed(results, 'launches', case, rung, 'launches'):,})"
        return text

    rows = (
        [rung[0].upper() + rung[1:], *(cell(case, rung) for case in steps.LADDER_CASES)]
        for rung in steps.LADDER | steps.SHORT_RUNGS
    )
    return cells.table(["", *steps.LADDER_CASES], rows)


def _profile(results: Results) -> str:
    def cell(ms: float | None = None, floor_ms: float | None = None, **_: Any) -> str:
        return cells.ms(ms) + (f" ({cells.ms(floor_ms)})" if floor_ms else "")

    rows = []
    for case in models.CASES:
        for row, options in breakdown.ROWS.items():
            classes = cells.needed(results, "profile", case, row, "classes")
            if options and "attention inputs" not in classes:  # too short for 8-bit attention
                continue
            record = results.records["profile", case, row]
            parts = [cell(**classes.get(name, {})) for name in CLASS_TITLES]
            whole = cell(record["kernel_ms"], record["floor_ms"])
            rows.append([case, options.get("attention", "bf16"), *parts, whole])
    return cells.table(["Case", "`attention`", *CLASS_TITLES.values(), "All"], rows, labels=2)


def _attention(results: Results) -> str:
    def cell(tokens: str, row: str) -> str:
        rate = cells.needed(results, "attention", tokens, row, "tflop_s")
        record = results.records["attention", tokens, row]
        if "with_inputs_us" in record:
            return f"{rate:,.0f} ({rate * record['us'] / record['with_inputs_us']:,.0f})"
        return f"{rate:,.0f}"

    def largest_error(row: str) -> str:
        return f"{max(cells.needed(results, 'attention', n, row, 'relative_error') for n in lengths):.1%}"

    def outlier_error(row: str) -> str:
        if row not in ("fp8", "int8"):
            return ""
        return f"{cells.needed(results, 'attention_error', 'outliers', row, 'relative_error'):.1%}"

    cases = [models.CASES[name] for name in ("wan_1560", "flux_1024", "flux_2048", "wan_32760")]
    lengths = {str(case.tokens): f"{case.tokens:,} x {models.HEADS[case.family]}" for case in cases}
    rows = [[title, *(cell(tokens, row) for row in ATTENTION_TITLES)] for tokens, title in lengths.items()]
    rows.append(["Error", *map(largest_error, ATTENTION_TITLES)])
    outliers = "Error when Q and K have outlier channels and K a shared offset"
    rows.append([outliers, *map(outlier_error, ATTENTION_TITLES)])
    return cells.table(["Tokens x heads", *ATTENTION_TITLES.values()], rows)


def _kernels(results: Results) -> str:
    def cell(name: str, size: str) -> str:
        if ("kernels", name, size) not in results.records:
            return ""
        us, share = (cells.needed(results, "kernels", name, size, field) for field in ("us", "of_copy"))
        return f"{us:.0f} ({share:.0%})"

    rows = []
    for kernel, title in KERNEL_TITLES.items():
        names = [f"{kernel} to {form}" for form in ("e4m3", "nvfp4", "bf16")]
        sizes = [size for size in axes(results, "kernels")[1] if any(cell(name, size) for name in names)]
        if not sizes:
            raise cells.NotMeasured(f"kernels {kernel}")
        for size in sizes:
            shown = " x ".join(f"{int(number):,}" for number in size.split(" x "))
            rows.append([title if size == sizes[0] else "", shown, *(cell(name, size) for name in names)])
    return cells.table(["Kernel", "Size", "To E4M3", "To NVFP4", "To BF16"], rows, labels=2)


def _workflows(results: Results) -> str:
    weights = [f"{cells.needed(results, 'weights', name, 'packed', 'gb'):.2f} GB" for name in ("flux", "wan")]
    lora = [
        f"{cells.needed(results, 'lora', case, 'rank 64', 'cost'):.1%}" for case in ("flux_1024", "wan_32760")
    ]
    cost, peak, reserved = (
        cells.needed(results, "offload", "wan_32760", "group, stream", field)
        for field in ("cost", "peak_gb", "reserved_gb")
    )
    rows = [
        ["Weights on the device", *weights],
        ["Time added by a rank-64 LoRA on every attention and MLP linear", *lora],
        ["Block-level group offload with a stream: time added", "", f"{cost:.1%}"],
        ["The same: peak device memory, allocated (reserved)", "", f"{peak:.1f} GB ({reserved:.1f})"],
    ]
    return cells.table(["", "FLUX (flux_1024)", "Wan (wan_32760)"], rows)


TABLES: dict[str, Callable[[Results], str]] = {
    "requests": request_tables.requests,
    "summary": _summary,
    "startup": request_tables.start_up,
    "steps": _steps,
    "families": _families,
    "ladder": _ladder,
    "profile": _profile,
    "attention": _attention,
    "kernels": _kernels,
    "workflows": _workflows,
    "models": model_table.table,
    "decoders": request_tables.decoders,
}
