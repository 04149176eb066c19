"""Reports as plain text. Whatever came from a checkpoint passes through `printable`."""

import itertools
from collections import Counter

from surgery.checkpoint.descriptors import Layer, Plan, Site
from surgery.checkpoint.findings import SEVERITIES, describe, printable
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.report import Report, Summary

SIZE_NAMES = {
    "codes": "codes",
    "block_scales": "block scales",
    "folded": "folded",
    "unquantized": "unquantized",
}
LEVELS = {
    "fused": "{0.model_class} has the {0.family} recipe",
    "generic": "no recipe, so the packed linears run inside the stock forward",
}


def checked(report: Report) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    tally = ", ".join(_count(counts[severity], severity) for severity in SEVERITIES)
    lines = [line for summary in report.transformers for line in _heading(summary)]
    verdict = "is sound" if report.ok else "is NOT sound"
    return _join(lines, describe(report.findings), [f"{printable(report.path)} {verdict}: {tally}."])


def inspected(report: Report) -> str:
    parts = [_heading(summary) + _totals(summary) + _tables(summary.plan) for summary in report.transformers]
    return _join(*parts, describe(report.findings))


def converted(report: Report) -> str:
    parts = [_heading(summary) + _totals(summary) + _unfused(summary.plan) for summary in report.transformers]
    return _join(describe(report.findings), *parts, [f"Wrote {printable(report.path)}"])


def _join(*paragraphs: list[str]) -> str:
    return "\n\n".join("\n".join(printable(line, 4000) for line in lines) for lines in paragraphs if lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _bytes(size: int) -> str:
    unit, factor = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / factor:.2f} {unit}"


def _heading(summary: Summary) -> list[str]:
    lines = [
        f"{summary.name or 'transformer'} ({summary.family or summary.model_class})",
        f"  level      {summary.level}: {LEVELS[summary.level].format(summary)}",
        f"  layout     {summary.layout}",
        f"  evidence   {'; '.join(summary.layout.evidence)}",
    ]
    if origin := summary.origin:
        hub = f"{origin.repo_id} at {origin.revision}; " if origin.repo_id else ""
        repairs = (
            f"; {_count(origin.repaired_scales, 'NaN scale')} repaired" if origin.repaired_scales else ""
        )
        lines.append(f"  source     {hub}{origin.layout}{repairs}")
    return lines


def _totals(summary: Summary) -> list[str]:
    if (plan := summary.plan) is None or summary.sizes is None:
        return []
    blocks = set(plan.blocks)
    packed = blocks & {block_of(layer.name, plan.blocks) for layer in plan.layers}
    linears = Counter(
        {part.name: layer.format.upper() for layer in plan.layers for part in layer.segments}.values()
    )
    merged = sum(len(layer.segments) > 1 for layer in plan.layers)
    fused, shared = (sum(len(site.fused) > least for site in plan.sites) for least in (0, 1))
    formats = ", ".join(f"{count} {name}" for name, count in linears.items()) or "none packed"
    sizes = ", ".join(f"{SIZE_NAMES[kind]} {_bytes(size)}" for kind, size in summary.sizes.items())
    kinds = Counter({part.name: _input(layer) for layer in plan.layers for part in layer.segments}.values())
    inputs = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    attention = f"static E4M3 scales for {_count(len(plan.attention), 'module')}" if plan.attention else ""
    sites = f"{fused} of {len(plan.sites)} fused with quantization; {shared} shared"
    return [
        f"  size       {_bytes(sum(summary.sizes.values()))}: {sizes}",
        f"  blocks     {len(packed)} quantized, {len(blocks - packed)} unquantized",
        f"  linears    {formats}; {_count(merged, 'merged group')}",
        f"  inputs     {inputs or 'none quantized'}",
        f"  sites      {sites if plan.family else 'none without a recipe'}",
        f"  attention  {attention or 'no static scales'}",
    ]


def _input(layer: Layer) -> str:
    if not layer.quantize_input:
        return "unquantized"
    return "with a static scale" if layer.calibrated else "with run-time scales"


def _spans(blocks: list[str]) -> str:
    """Such as `blocks.0-2, 37-39`."""
    stacks: dict[str, list[int]] = {}
    parts = []
    for block in blocks:
        stack, _, index = block.rpartition(".")
        if index.isdecimal():
            stacks.setdefault(stack, []).append(int(index))
        else:
            parts.append(block or "outside the blocks")
    for stack, indices in stacks.items():
        groups = itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
        runs = [[index for _, index in group] for _, group in groups]
        parts.append(
            f"{stack}." + ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        )
    return "; ".join(parts)


def _by_block(plan: Plan) -> dict[str, list[Site]]:
    blocks: dict[str, list[Site]] = {}
    for site in plan.sites:
        blocks.setdefault(site.block, []).append(site)
    return blocks


def _unfused(plan: Plan | None) -> list[str]:
    if plan is None:
        return []
    if plan.family is None:
        return [f"  unquantized input  {layer.name}: {layer.reason}" for layer in plan.layers if layer.reason]
    packed = {block_of(layer.name, plan.blocks) for layer in plan.layers}
    causes: dict[str, list[str]] = {}
    for block, sites in _by_block(plan).items():
        if block not in packed:
            ignored = all(site.reason == "ignored" for site in sites)
            causes.setdefault("ignored" if ignored else "not quantized", []).append(block)
            continue
        for reason in dict.fromkeys(site.reason for site in sites if site.reason):
            roles = ", ".join(site.role for site in sites if site.reason == reason)
            causes.setdefault(f"{roles}: {reason}", []).append(block)
    return [f"  not fused  {_spans(blocks)}: {cause}" for cause, blocks in causes.items()] + _outside(plan)


def _outside(plan: Plan) -> list[str]:
    read = {name for site in plan.sites for name in site.consumers}
    layers = [layer for layer in plan.layers if layer.name not in read]
    return [f"  not fused  {layer.name}: {layer.reason or 'outside the blocks'}" for layer in layers]


def _tables(plan: Plan | None) -> list[str]:
    """Each block's sites, or its layers if there is no recipe. Blocks that read alike share a table."""
    if plan is None:
        return []
    layers = {layer.name: layer for layer in plan.layers}
    rows: dict[str, list[str]] = {}
    for site in plan.sites:
        rows.setdefault(site.block, []).append(_site_row(site, layers))
    for layer in plan.layers if plan.family is None else ():
        block = block_of(layer.name, plan.blocks)
        rows.setdefault(block, []).append(_layer_row(layer, block))
    tables: dict[tuple[str, ...], list[str]] = {}
    for block, table in rows.items():
        tables.setdefault(tuple(table), []).append(block)
    lines = _outside(plan) if plan.family else []
    for alike, blocks in tables.items():
        lines += ["", f"  {_spans(blocks)}", *alike]
    return lines


def _layer_row(layer: Layer, block: str) -> str:
    shape = f"{layer.out_features} x {layer.in_features}"
    note = f", unquantized input: {layer.reason}" if layer.reason else f" {_input(layer)}"
    return f"    {layer.name.removeprefix(f'{block}.'):<46} {shape:<15} {layer.format.upper()}{note}"


def _site_row(site: Site, layers: dict[str, Layer]) -> str:
    producer = site.producer
    steps = [producer.kind] + ["affine"] * producer.affine
    steps += ["AdaLN"] * (producer.scale is not None)
    outcome = []
    if site.fused:
        names = " + ".join(name.removeprefix(f"{site.block}.") for name in site.fused)
        state = "shared by" if len(site.fused) > 1 else "fused for"
        first = layers[site.fused[0]]
        outcome.append(f"{first.format.upper()}, {state} {names} {_input(first)}")
    if site.reason:
        outcome.append(f"{'but' if site.fused else 'not fused:'} {site.reason}")
    return f"    {site.role:<19}{' + '.join(steps):<28}{'; '.join(outcome)}"
