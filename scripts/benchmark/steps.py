"""The sections that time whole steps: beside the peers, and as a ladder of our own fusions."""

from typing import Any

from surgery.verify.sites import compare_paths

from . import models, timing
from .family import MIN_COSINE_SAME_WEIGHTS, Family
from .peers import PEERS, Peers
from .results import Record, checked

GRAPH = {"cuda_graph": True}
EXPANDED = GRAPH | {"weights": "expanded"}
OURS: dict[str, dict[str, Any]] = {
    "default": {},
    "graph": GRAPH,
    "fp8_graph": GRAPH | {"attention": "fp8"},
    "int8_graph": GRAPH | {"attention": "int8"},
    "expanded_graph": EXPANDED,
    "fp8_expanded_graph": EXPANDED | {"attention": "fp8"},
    "int8_expanded_graph": EXPANDED | {"attention": "int8"},
    "own_attention": {"stock_attention": False},  # the default's timing, so it is listed only on request
    "stock_attention": {"stock_attention": True},
}
ROWS = (*PEERS, *OURS)
SHORT_ROWS = ("graph", *(row for row in OURS if "expanded" in row))

SMALL_CASES = {"flux": "flux_512", "wan": "wan_1560"}
LADDER_CASES = ("flux_512", "flux_2048", "wan_1560")
LADDER: dict[str, dict[str, Any]] = {
    "unfused": {"fuse": False},
    "+ norm and GELU fusion": {"share_quantization": False, "mlp_gelu": "0"},
    "+ shared quantization": {"mlp_gelu": "0"},
    "+ GEMM + GELU": {},
    "+ FP8 attention": {"attention": "fp8"},
    "+ graph": OURS["fp8_graph"],
}
# Short steps can wait for the host, which would flatter fusion. These tell the two effects apart.
SHORT_RUNGS = {
    "unfused, as a graph": GRAPH | {"fuse": False},
    "GEMM + GELU, as a graph": GRAPH,
    "GEMM + GELU, launches not replayed": {"replay_launches": False},
}


def steps(family: Family) -> None:
    results, chosen = family.results, family.settings.rows
    peers = Peers(family)
    for case in family.cases:
        long = models.CASES[case].tokens > models.LONG_TOKENS
        left_out = ("own_attention", *(SHORT_ROWS if long else ()))
        rows = [row for row in ROWS if (row in chosen if chosen else row not in left_out)]
        for row in rows:
            if row in PEERS:
                results.attempt(("steps", case, row), peers.measure, case, row)
            else:
                results.attempt(("steps", case, row), family.measure, case, OURS[row])
        # The chip warms up over a run. Timed before and after our rows, the faster figure counts.
        if results.value("steps", case, "torchao_fp8") and set(rows) & set(OURS):
            results.attempt(("steps", case, "torchao_fp8_again"), peers.measure, case, "torchao_fp8")
        peers.calls.clear()


def agreement(family: Family) -> None:
    """Fused against unfused at this depth and width, on the family's smallest case."""
    for mode in ("fp8", "nvfp4", "bf16"):
        family.results.attempt(("agreement", family.name, mode), _agreement, family, mode)


def _agreement(family: Family, mode: str) -> Record:
    inputs = family.inputs(SMALL_CASES[family.name])
    found = compare_paths(family.using(activations=mode), inputs)
    record = {
        "cosine": found.cosine,
        "sites": len(found.sites),
        "least_equal_codes": min(
            (site.equal for site in found.sites if site.equal is not None), default=None
        ),
        "largest_dense_error": max(site.error for site in found.sites if site.equal is None),
    }
    failed = [site for site in found.sites if not site.ok]
    return checked(
        record,
        (not failed, f"{len(failed)} sites disagree: {failed[:2]}"),
        (found.cosine >= MIN_COSINE_SAME_WEIGHTS, "the whole forward passes disagree"),
    )


def ladder(family: Family) -> None:
    cases = [case for case in family.cases if case in LADDER_CASES]
    for case in cases:
        for rung, options in (
            LADDER | (SHORT_RUNGS if models.CASES[case].tokens <= models.LONG_TOKENS else {})
        ).items():
            family.results.attempt(("ladder", case, rung), family.measure, case, options)
    for case in cases:  # afterwards, since launches are slower once the profiler has attached
        for rung, options in LADDER.items():
            family.results.attempt(("launches", case, rung), _launches, family, case, options)


def _launches(family: Family, case: str, options: dict[str, Any]) -> Record:
    """The kernels and copies that the GPU runs in a step. A graph runs the same ones from one launch."""
    kernels = timing.trace(family.settled(case, options | {"cuda_graph": False}), family.device)
    return {"launches": sum(count for count, _ in kernels.values())}
