"""The Markdown tables that a run prints."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .request_targets import request_targets
from .results import Results
from .targets import beside_baseline, ratio, step_ms, targets

# Rows with 16-bit attention, then rows with 8-bit attention. Each kind has its own torchao peer.
SIXTEEN_BIT_LABELS = {
    "bf16_eager": "BF16 eager",
    "bf16_compiled": "BF16 compiled",
    "torchao_fp8": "torchao FP8",
    "default": "ours",
    "no_replay": "ours, launches not replayed",
    "graph": "ours + graph",
    "expanded_graph": "ours + graph, expanded",
    "own_attention": "ours + our BF16 attention",
    "stock_attention": "ours, with diffusers' attention",
    "runtime_scales": "ours, input scales removed",
    "fp8_from_bf16": "ours, from BF16 with format=fp8",
    "fp8_from_bf16_spared": "ours, from BF16 with format=fp8, the peers' blocks spared",
}
EIGHT_BIT_LABELS = {
    "torchao_cudnn": "torchao FP8 + cuDNN's FP8 attention",
    "int8_graph": "ours + graph + INT8 attention",
    "fp8_graph": "ours + graph + FP8 attention",
    "int8_expanded_graph": "ours + graph + INT8 attention, expanded",
    "fp8_expanded_graph": "ours + graph + FP8 attention, expanded",
}
LABELS = SIXTEEN_BIT_LABELS | EIGHT_BIT_LABELS
# The sections that are plain lists: title, and the fields to show.
LISTS = {
    "ceilings": ("Ceilings", "tb_s tflop_s"),
    "kernels": ("Memory-bound kernels", "us tb_s of_copy"),
    "attention": ("Attention alone", "us with_inputs_us tflop_s relative_error"),
    "sparse_stages": (
        "Sparse attention alone",
        "us order_us gather_us route_us attend_us extra_gb relative_error",
    ),
    "attention_error": ("Attention error on Q and K with outliers", "relative_error"),
    "conversion": ("Converting Q, K and V for FP8 attention", "bf16_us fp8_us attention_us cost"),
    "weights": ("Weights on the device", "gb"),
    "agreement": ("Fused against unfused", "cosine sites least_equal_codes largest_dense_error"),
    "lora": ("LoRA", "plain_ms ms cost"),
    "sparse": ("Sparse attention", "ms speedup extra_gb cosine_dense detail psnr"),
    "offload": ("Offload", "plain_ms ms cost peak_gb reserved_gb"),
    "decoder_profile": ("A decoder's time by kernel and by convolution", "launches ms share tflop_s"),
    "decoders": ("Decoders", "ms stock_ms speedup psnr stock_psnr peak_gb stock_peak_gb warming_s"),
    "optimize": ("Quantizing in memory", "seconds extra_gb extra_reserved_gb freed_gb weight_error"),
    "convert": ("Conversion", "gb seconds copy_seconds ratio peak_gb load_peak_gb"),
    "load": ("The first load", "seconds baseline_seconds ratio"),
}
LISTS["requests"] = ("Whole requests of four steps: seconds", "text steps decoder rest seconds speedup")
# Those that a run with --tiny leaves out.
NAMED_LISTS = {
    "startup": ("Start-up", "import_seconds load_seconds seconds new_size_seconds process_seconds cores"),
    "soak": (
        "Soak",
        "requests wrong python_objects_growth host_mb_growth device_mb_growth reserved_mb_growth",
    ),
}


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value).replace("|", "\\|")


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in rows]
    if lines:
        yield "\n".join([f"### {title}", "", f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines, ""])


def axes(results: Results, section: str) -> tuple[list[str], list[str]]:
    keys = results.section(section)
    return list(dict.fromkeys(case for case, _ in keys)), list(dict.fromkeys(row for _, row in keys))


def _steps(results: Results) -> Iterator[str]:
    cases, rows = axes(results, "steps")

    def cell(case: str, row: str, peer: str) -> str | None:
        ms = step_ms(results, case, [row])
        if ms is None:
            return "failed" if ("steps", case, row) in results.records else None
        speedup = ratio(step_ms(results, case, [peer]), ms)
        return _cell(ms) + (f" ({speedup:.2f}x)" if speedup else "")

    for bits, labels, peer in (
        (16, SIXTEEN_BIT_LABELS, "torchao_fp8"),
        (8, EIGHT_BIT_LABELS, "torchao_cudnn"),
    ):
        body = ([labels[row], *(cell(case, row, peer) for case in cases)] for row in labels if row in rows)
        title = f"One step with {bits}-bit attention: ms (speed against {LABELS[peer]})"
        yield from _table(title, ["", *cases], body)


def _families(results: Results) -> Iterator[str]:
    fields = ("ms", "host_ms", "weights_gb", "step_gb", "block_error", "ready_seconds")
    body = ([*key, *map(record.get, fields)] for key, record in results.section("families").items())
    yield from _table("One step of each model", ["", "", *fields], body)


def _baseline(results: Results) -> Iterator[str]:
    fields = ("ms", "baseline_ms", "against_baseline", "cosine_baseline")
    body = ([" ".join(key), *map(record.get, fields)] for key, record in beside_baseline(results).items())
    yield from _table("Against the baseline", ["", "ms", "baseline's ms", "ratio", "cosine"], body)


def _ladder(results: Results) -> Iterator[str]:
    cases, rungs = axes(results, "ladder")

    def cell(case: str, rung: str) -> str:
        launches = results.value("launches", case, rung, "launches")
        return _cell(results.value("ladder", case, rung)) + (f" ({launches})" if launches else "")

    body = ([rung, *(cell(case, rung) for case in cases)] for rung in rungs)
    yield from _table("The ladder: ms (kernels a step)", ["", *cases], body)


def _profiles(results: Results, kernels: bool) -> Iterator[str]:
    records = {key: record for key, record in results.section("profile").items() if "error" not in record}
    if kernels:
        for key, record in records.items():
            body = ([top["kernel"][:70], top["launches"], top["ms"]] for top in record["top"])
            yield from _table(f"Top kernels: {', '.join(key)}", ["kernel", "launches", "ms"], body)
    classes = list(dict.fromkeys(name for record in records.values() for name in record["classes"]))

    def cell(ms: float | None = None, floor_ms: float | None = None, **_: Any) -> str | None:
        return None if ms is None else f"{ms:.1f}" + (f" ({floor_ms:.1f})" if floor_ms else "")

    def row(record: dict[str, Any]) -> list[Any]:
        parts = [cell(**record["classes"].get(name, {})) for name in classes]
        return [*parts, cell(record["kernel_ms"], record.get("floor_ms")), cell(record.get("host_ms"))]

    head = ["case", "mode", *classes, "all", "host"]
    rows = ([*key, *row(record)] for key, record in records.items())
    yield from _table("Time by kernel class: ms (floor)", head, rows)


def markdown(results: Results, *, kernels: bool = False) -> str:
    """The most important tables come last, where a terminal leaves them in view."""
    parts = list(_profiles(results, kernels))
    for section, (title, fields) in (LISTS | NAMED_LISTS).items():
        body = ([*key, *map(r.get, fields.split())] for key, r in results.section(section).items())
        parts += _table(title, ["", "", *fields.split()], body)
    parts += [*_ladder(results), *_baseline(results), *_steps(results), *_families(results)]
    judged = [target for target in (*targets(results), *request_targets(results)) if target.value is not None]
    rows = ([t.name, t.value, f"{t.comparison} {t.bound}", t.verdict] for t in judged)
    cut = " (set for full-size models, which these are not)" * (not results.setup.get("full_size"))
    parts += _table(f"Targets on an H200{cut}", ["", "measured", "target", ""], rows)
    failures = ([" ".join(key), error] for key, error in results.failures().items())
    parts += _table("FAILED", ["measurement", "cause"], failures)
    return "\n".join([*parts, ", ".join(f"{name}: {value}" for name, value in results.setup.items())])
