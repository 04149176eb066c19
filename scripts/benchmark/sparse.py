"""Whole steps against `attention_density`, beside dense INT8 attention, and each density's PSNR."""

import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

import surgery

from . import cells, models, timing, turns
from .family import Family
from .results import Record, Results, checked
from .runner import release_memory, step
from .settings import Settings

ROOT = Path(__file__).resolve().parents[2]
DENSITIES = (0.5, 0.25, 0.125)
ROWS = {"dense": None} | {str(density): density for density in DENSITIES}
CASES = {
    "flux_2048": models.CASES["flux_2048"],
    "wan_32760": models.CASES["wan_32760"],
    "wan_75600": models.Case("wan", 21, 45, 80, 512),
}
H3, SCENES = "minimax_h3", "scenes-wan"
H3_TOKENS = {"text": 128, "audio": 400, "video": 14430}
PAGE, CHART = "docs/sparse.md", "docs/sparse.png"
MIN_STEP_COSINE = 0.98


def steps(family: Family) -> None:
    for case in family.cases:
        if case in CASES:
            _of_family(family, case)


def steps_at_720p(family: Family) -> None:
    if "wan_32760" in family.cases:
        _of_family(family, "wan_75600")


def _of_family(family: Family, name: str) -> None:
    case = models.Case(family.name, 1, 16, 32, 8) if family.settings.tiny else CASES[name]
    model = family.ours.using({"attention": "int8"})
    try:
        inputs = models.step_inputs(model, case)
        _record(family.results, name, functools.partial(measure, family.settings, model, inputs))
    finally:
        surgery.configure(model, attention_density=None, attention_min_tokens=None)


def _record(results: Results, case: str, measure_all: Callable[[], dict[str, Record]]) -> None:
    """The rows are measured together. If that fails, it is not tried again for each."""
    found: dict[str, Record] = {}

    def row(name: str) -> Record:
        if not found:
            found.update({each: {"error": "not measured, since the row before failed"} for each in ROWS})
            found.update(measure_all())
        return found[name]

    for name in ROWS:
        results.attempt(("sparse", case, name), row, name)


def measure(settings: Settings, model: Any, inputs: dict[str, Tensor]) -> dict[str, Record]:
    """`model` has INT8 attention. The densities take turns, so that a drift of the clock spares none."""
    from .sparse_detail import detail_kept  # a baseline's worker imports this module, and has other ops

    device, call = settings.device, functools.partial(step, model, inputs)
    surgery.configure(model, attention_min_tokens=0 if settings.tiny else None)
    details, timed, peaks = {}, defaultdict(list), {}

    def timer(density: float | None, count: int) -> list[turns.Sample]:
        surgery.configure(model, attention_density=density)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        samples, output = turns.time_steps(call, count, device)
        peaks[density] = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
        timed[density].append(output.cpu())
        return samples

    for density in ROWS.values():
        surgery.configure(model, attention_density=density)
        details[density] = detail_kept(call, 0 if settings.tiny else models.LONG_TOKENS)
    timers = [functools.partial(timer, density) for density in ROWS.values()]
    records = dict(zip(ROWS, turns.take_turns(timers, once=device.type != "cuda"), strict=True))

    for row, density in ROWS.items():
        output, detail, record = timed[density][-1], details[density], records[row]
        checks = [
            (bool(output.isfinite().all()), "wrong output: not finite"),
            (torch.equal(output, timed[density][0]), "wrong output: the same step gave other bits"),
        ]
        if density is not None:
            cosine = timing.cosine(output, timed[None][-1])
            record |= {
                "speedup": records["dense"]["ms"] / record["ms"],
                "extra_gb": (peaks[density] - peaks[None]) / 1e9,
                "cosine_dense": cosine,
                "detail": detail,
            }
            checks += [
                (detail is not None, "no attention was sparse"),
                (
                    (detail or 0) >= density**0.5 / 2,
                    "wrong output: attention has lost the dense one's detail",
                ),
                (cosine >= MIN_STEP_COSINE, f"wrong output: cosine {cosine:.4f} against dense attention"),
            ]
        records[row] = checked(record, *checks)
    return records


def minimax_h3(settings: Settings, results: Results) -> None:
    _record(results, H3, functools.partial(_minimax_h3, settings))
    release_memory()


def _minimax_h3(settings: Settings) -> dict[str, Record]:
    """FP8 weights from `optimize`, with the tokens in the order of a text-to-video request."""
    config: dict[str, Any] = {"num_layers": max(2, settings.blocks)} if settings.blocks else {}
    counts, device = H3_TOKENS, settings.device
    if settings.tiny:
        config = {"num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 1, "hidden_size": 128}
        config |= dict.fromkeys(("ffn_dim", "text_dim", "time_embed_hidden_dim", "time_embed_dim"), 64)
        counts = {"text": 8, "audio": 8, "video": 512}
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            model = diffusers.MiniMaxH3Transformer3DModel(**config).eval()
    finally:
        torch.set_default_dtype(default)

    places = torch.arange(sum(counts.values()), device=device)
    text, audio, video = places.split(list(counts.values()))
    tags = torch.zeros_like(places).index_fill(0, text, 1).index_fill(0, audio, 2)
    widths = {
        "hidden_states": (video, model.proj_in.in_features),
        "audio_hidden_states": (audio, model.audio_proj_in.in_features),
        "encoder_hidden_states": (text, model.context_embedder.in_features),
    }
    inputs = {
        name: torch.randn(1, len(rows), width, device=device, dtype=torch.bfloat16)
        for name, (rows, width) in widths.items()
    }
    inputs |= {"text_indices": text, "audio_indices": audio, "video_indices": video, "token_tags": tags}
    inputs |= {
        "timestep": torch.tensor([0.5], device=device),
        "timestep_indices": torch.zeros_like(places),
        "position_ids": torch.stack([places // 390, places // 26 % 15, places % 26], 1).float(),
    }
    return measure(settings, surgery.optimize(model, attention="int8"), inputs)


def quality(settings: Settings, results: Results) -> None:
    """The trained sample's videos, against its own with dense 16-bit attention. A toy run leaves them out."""
    if settings.tiny:
        return
    sys.path.append(str(ROOT))
    from tests.support import sparse

    score = functools.cache(lambda: sparse.scorer(settings.device))
    for row, density in ROWS.items():
        results.attempt(("sparse", SCENES, row), lambda density: {"psnr": score()(density)}, density)


def publish(results: Results, root: Path) -> str:
    """Rewrites the manual's table and chart, if the run has every figure for them."""
    cases = [*CASES, H3]
    needed = [*itertools.product(cases, ROWS, ["ms"]), *itertools.product([SCENES], ROWS, ["psnr"])]
    if missing := [key for key in needed if results.value("sparse", *key) is None]:
        return f"{PAGE} is left as it was: there is no sound figure for {' '.join(missing[0])}."

    def cell(case: str, row: str) -> str:
        ms, speedup = (results.value("sparse", case, row, field) for field in ("ms", "speedup"))
        return f"{ms:,.0f}" + (f" ({speedup:.2f}x)" if speedup else "")

    def extra(case: str) -> float:
        return max(results.value("sparse", case, str(density), "extra_gb") for density in DENSITIES)

    head = [f"One step on {results.setup['device']}, ms", *ROWS, "More memory, GB"]
    rows = ([case, *(cell(case, row) for row in ROWS), f"{extra(case):.2f}"] for case in cases)
    lines = [cells.table(head, rows), "", f"![Time and PSNR against density]({Path(CHART).name})"]
    page, marked = root / PAGE, re.compile(r"(?<=<!-- benchmark: sparse -->).*?(?=<!-- /benchmark -->)", re.S)
    text = marked.sub(lambda _: "\n".join(["", "", *lines, "", ""]), page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    chart(results, cases, root / CHART)
    return f"Wrote the table `sparse`, and drew {CHART}."


def chart(results: Results, cases: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    times = figure.subplots()
    places = [density or 1 for density in ROWS.values()]
    for case in cases:
        found = [results.value("sparse", case, row) for row in ROWS]
        times.plot(places, [100 * ms / found[0] for ms in found], "o-", label=case)
    scores = times.twinx()
    psnr = [results.value("sparse", SCENES, row, "psnr") for row in ROWS]
    scores.plot(places, psnr, "s--", color="black", label=f"PSNR on {SCENES}, a tiny model")
    times.set(
        xscale="log", ylim=(0, 105), xlabel="attention_density", ylabel="a step's time, % of dense INT8"
    )
    times.set_xticks(places, list(ROWS))
    times.set_title(f"Sparse attention on {results.setup['device']}")
    times.minorticks_off()
    scores.set_ylabel("PSNR against dense 16-bit attention, dB")
    figure.legend(loc="outside lower center", ncols=5, fontsize=8, frameon=False)
    figure.savefig(path, dpi=130)
