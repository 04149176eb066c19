"""The README's chart."""

from pathlib import Path

from .report import LABELS, axes
from .results import Results
from .targets import ratio, step_ms

# Greys and blue have 16-bit attention. Brown and the oranges have 8-bit attention.
COLOURS = {
    "bf16_eager": "#c8c8c8",
    "bf16_compiled": "#909090",
    "torchao_fp8": "#505050",
    "default": "#4292c6",
    "torchao_cudnn": "#7f5539",
    "int8_graph": "#fd8d3c",
    "fp8_graph": "#d94801",
}


def chart(results: Results, path: Path) -> None:
    """Each case's speed against compiled BF16, with packed weights."""
    from matplotlib.figure import Figure

    cases = [case for case in axes(results, "steps")[0] if step_ms(results, case, ["bf16_compiled"])]
    rows = {
        row: colour for row, colour in COLOURS.items() if any(step_ms(results, case, [row]) for case in cases)
    }
    if not rows:
        raise SystemExit("The chart needs the `steps` section, with its bf16_compiled row.")
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    plot = figure.subplots()
    width = 0.88 / len(rows)
    for index, (row, colour) in enumerate(rows.items()):
        speeds = [ratio(*(step_ms(results, case, [r]) for r in ("bf16_compiled", row))) for case in cases]
        places = [place + (index - (len(rows) - 1) / 2) * width for place in range(len(cases))]
        bars = plot.bar(places, [speed or 0 for speed in speeds], width, color=colour, label=LABELS[row])
        plot.bar_label(bars, [f"{speed:.2f}" if speed else "" for speed in speeds], fontsize=7)
    plot.set_xticks(range(len(cases)), cases)
    plot.set_ylabel("speed against compiled BF16")
    plot.set_title(f"One transformer step on {results.setup['device']}; higher is faster")
    plot.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.savefig(path, dpi=130)
