"""The results of `verify` as text, as JSON values, and as a plot."""

import dataclasses
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from surgery.engine.sparsity import MIN_SPARSE_TOKENS
from surgery.verify.densities import Drawing
from surgery.verify.layers import LayerAgreement, LayerCheck
from surgery.verify.measures import worst
from surgery.verify.ranking import SUGGESTED_CLIPPING, Ranking
from surgery.verify.sites import EXPECTED_COSINE, Agreement, SiteResult

_MAX_FAILURES = 20


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.3%}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    lines = [head, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        yield "  " + "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def _kind(site: SiteResult) -> tuple[str, str]:
    return f"{site.block.rpartition('.')[0]}.*  {site.site}", site.format


def agreement_lines(agreement: Agreement) -> Iterator[str]:
    kinds: dict[tuple[str, str], list[SiteResult]] = {}
    for site in agreement.sites:
        kinds.setdefault(_kind(site), []).append(site)

    def figures(sites: list[SiteResult]) -> list[str]:
        return [
            _percent(min((site.equal for site in sites if site.equal is not None), default=None)),
            f"{worst(site.error for site in sites):.1e}",
            _percent(max((site.clipped for site in sites if site.clipped is not None), default=None)),
        ]

    yield "Fused against unfused, the worst block of each site:"
    yield from _table(
        ["site", "format", "blocks", "equal codes", "error", "clipped", ""],
        (
            [*kind, str(len(sites)), *figures(sites), "ok" if all(site.ok for site in sites) else "FAILS"]
            for kind, sites in kinds.items()
        ),
    )
    if failures := [site for site in agreement.sites if not site.ok]:
        yield ""
        yield f"{len(failures)} of {len(agreement.sites)} sites disagree:"
        rows = ([f"{s.block}  {s.site}", *figures([s])[:2]] for s in failures[:_MAX_FAILURES])
        yield from _table(["site", "equal codes", "error"], rows)
        yield "Load with fuse=False until this is fixed, and report it with the output of `surgery doctor`."
    yield ""
    if not math.isfinite(agreement.cosine):
        yield "Whole forward pass: the output is NOT finite."
    else:
        low = agreement.ok and agreement.cosine < EXPECTED_COSINE
        note = " Every site agrees, so the rest is rounding that added up over the blocks."
        yield f"Whole forward pass: cosine {agreement.cosine:.6f}.{note * low}"


def layer_lines(agreement: LayerAgreement) -> Iterator[str]:
    kinds: dict[tuple[str, str, str], list[LayerCheck]] = {}
    for layer in agreement.layers:
        name = re.sub(r"\.\d+\.", ".*.", layer.name, count=1)
        kinds.setdefault((name, layer.format, layer.input), []).append(layer)
    yield "Packed layers against FP32, the worst layer of each kind:"
    yield from _table(
        ["layer", "format", "input", "layers", "error", "clipped", ""],
        (
            [
                *kind,
                str(len(layers)),
                f"{worst(layer.error for layer in layers):.1e}",
                _percent(max((layer.clipped for layer in layers if layer.clipped is not None), default=None)),
                "ok" if all(layer.ok for layer in layers) else "FAILS",
            ]
            for kind, layers in kinds.items()
        ),
    )
    if failures := [layer for layer in agreement.layers if not layer.ok]:
        yield ""
        yield f"{len(failures)} of {len(agreement.layers)} layers disagree:"
        yield from _table(["layer", "error"], ([f.name, f"{f.error:.1e}"] for f in failures[:_MAX_FAILURES]))
        yield "Try another --gemm or --activations, and report it with the output of `surgery doctor`."
    yield ""
    if agreement.finite is None:
        yield (
            "No whole forward pass was run, and so no attention: this class has no recipe to make up its "
            "arguments. Save a real step as docs/verify.md shows, and pass it with --inputs."
        )
    else:
        yield f"Whole forward pass: the output is {'finite' if agreement.finite else 'NOT finite'}."


def verdict(agreement: Agreement | LayerAgreement) -> str:
    if isinstance(agreement, Agreement):
        return "Fused and unfused agree." if agreement.ok else "Fused and unfused DO NOT agree."
    if not all(layer.ok for layer in agreement.layers):
        return "The packed layers and FP32 DO NOT agree."
    return "The packed layers and FP32 agree" + ("." if agreement.ok else ", but the output is NOT finite.")


def ranking_lines(ranking: Ranking, top: int) -> Iterator[str]:
    yield f"Against the reference, the whole forward pass is off by {ranking.error:.2%}."
    yield f"The {min(top, len(ranking.layers))} of {len(ranking.layers)} layers that add the most error:"
    rows = (
        [
            layer.name,
            _percent(layer.added),
            f"{ranking.share(layer.name):.1%}",
            f"{layer.output_error:.1%}",
            f"{layer.weight_error:.1%}",
            _percent(layer.clipped),
        ]
        for layer in ranking.layers[:top]
    )
    yield from _table(["layer", "added", "share", "own output", "weight", "clipped"], rows)
    yield ""
    if not ranking.suggested:
        yield "No layer stands out, so ignoring a few would not help much."
        return
    extra = sum(layer.extra_bytes for layer in ranking.layers if layer.name in ranking.suggested)
    yield (
        f"Ignoring {len(ranking.suggested)} of them would remove {ranking.share(*ranking.suggested):.0%} "
        f"of the squared error, for {extra / 1e6:.1f} MB more. Add to `surgery quantize`:"
    )
    for name in ranking.suggested:
        yield f"  --ignore {shlex.quote(name)}" + " \\" * (name != ranking.suggested[-1])


def density_lines(drawings: Sequence[Drawing]) -> Iterator[str]:
    dense, *others = drawings

    def quality(drawing: Drawing) -> str:
        if not drawing.finite:
            return "NOT finite"
        return (
            f"{drawing.psnr:.1f} dB" if drawing.psnr < math.inf else "-" if drawing is dense else "identical"
        )

    if paths := list(dict.fromkeys(path for drawing in others for path in drawing.errors)):
        yield "The error of each sparse attention module's output, in its model's first sparse step:"
        rows = ([path, *(f"{each.errors.get(path, 0):.1%}" for each in others)] for path in paths)
        yield from _table(["density", *(each.label for each in others)], rows)
        yield ""
    yield "The whole request, against dense attention from the same seed:"
    yield from _table(
        ["density", "PSNR", "seconds", "speed"],
        ([d.label, quality(d), f"{d.seconds:.2f}", f"{dense.seconds / d.seconds:.2f}x"] for d in drawings),
    )
    yield ""
    if not any(error for drawing in others for error in drawing.errors.values()):
        yield "No attention was sparse: the steps were all dense, the sequence too short, or its mask unfit."
    yield (
        f"A loaded model keeps attention over fewer than {MIN_SPARSE_TOKENS:,} keys dense, "
        "unless it is given attention_min_tokens."
    )


def drawing_as_json(drawing: Drawing) -> dict[str, Any]:
    errors = {path: _if_finite(error) for path, error in drawing.errors.items()}
    figures = {name: getattr(drawing, name) for name in ("density", "seconds", "finite")}
    return figures | {"psnr": _if_finite(drawing.psnr), "attention_errors": errors}


def _if_finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(agreement: Agreement | LayerAgreement, ranking: Ranking | None) -> dict[str, Any]:
    def fields(record: Any) -> dict[str, Any]:
        return {field.name: _if_finite(getattr(record, field.name)) for field in dataclasses.fields(record)}

    key = "sites" if isinstance(agreement, Agreement) else "layers"
    checks = [fields(check) | {"ok": check.ok} for check in getattr(agreement, key)]
    reference = ranking and fields(ranking) | {"layers": list(map(fields, ranking.layers))}
    return {"ok": agreement.ok} | fields(agreement) | {key: checks, "reference": reference}


def plot(rankings: dict[str, Ranking], top: int, path: Path) -> None:
    """For each transformer, its worst layers' added error beside their clipped share."""
    from matplotlib.figure import Figure

    shown = [ranking.layers[:top] for ranking in rankings.values()]
    heights = [1.2 + 0.22 * len(layers) for layers in shown]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(shown), 2, squeeze=False, sharey="row", height_ratios=heights, width_ratios=(3, 1)
    )
    for (name, ranking), layers, (errors, clipping) in zip(rankings.items(), shown, grid, strict=True):
        places = range(len(layers))
        colours = ["#d94801" if layer.name in ranking.suggested else "#4292c6" for layer in layers]
        errors.barh(places, [100 * layer.added for layer in layers], color=colours)
        errors.set_yticks(places, [layer.name for layer in layers], fontsize=8, parse_math=False)
        errors.invert_yaxis()
        errors.set_title(name, loc="left", parse_math=False)
        errors.set_xlabel("error added to the block's output, % (orange: worth ignoring)")
        clipping.barh(places, [100 * (layer.clipped or 0) for layer in layers], color=colours)
        clipping.axvline(100 * SUGGESTED_CLIPPING, color="grey", linestyle=":")
        clipping.set_xlabel("input clipped, %")
    figure.savefig(path, dpi=130)
