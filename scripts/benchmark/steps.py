"""The sections that time whole steps: beside the peers, and as a ladder of our own fusions."""

from . import models, timing, uncalibrated
from .family import MIN_COSINE_SAME_WEIGHTS, Family
from .peers import PEERS, TORCHAO, TORCHAO_CUDNN, Peers
from .results import Record, checked
from .runner import Options
from .settings import Settings

GRAPH = {"cuda_graph": True}
EXPANDED = GRAPH | {"weights": "expanded"}
OURS: dict[str, Options] = {
    "default": {},
    "no_replay": {"replay_launches": False},
    "graph": GRAPH,
    "fp8_graph": GRAPH | {"attention": "fp8"},
    "int8_graph": GRAPH | {"attention": "int8"},
    "expanded_graph": EXPANDED,
    "fp8_expanded_graph": EXPANDED | {"attention": "fp8"},
    "int8_expanded_graph": EXPANDED | {"attention": "int8"},
    "own_attention": {"stock_attention": False},  # the default's timing, so it is listed only on request
    "stock_attention": {"stock_attention": True},
}
ROWS = (*PEERS, *OURS, *uncalibrated.ROWS)
SHORT_ROWS = ("graph", *(row for row in OURS if "expanded" in row))
QUICK_CASE, QUICK_ROWS = "flux_512", ("default", "no_replay")

SMALL_CASES = {"flux": "flux_512", "wan": "wan_1560"}
LADDER_CASES = ("flux_512", "flux_2048", "wan_1560")
LADDER: dict[str, Options] = {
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
    "GEMM + GELU, launches not replayed": OURS["no_replay"],
}


def usual_rows(case: str) -> list[str]:
    left_out = {"own_attention", *uncalibrated.ROWS} - set(uncalibrated.usual_rows(case))
    if case != QUICK_CASE:
        left_out.add("no_replay")
    if models.CASES[case].tokens > models.LONG_TOKENS:
        left_out.update(SHORT_ROWS)
    return [row for row in ROWS if row not in left_out]


def rows_of(settings: Settings, case: str) -> list[str]:
    chosen = settings.rows or usual_rows(case)
    return [row for row in ROWS if row in chosen and (settings.peers or row not in PEERS)]


def rungs_of(case: str) -> dict[str, Options]:
    if case not in LADDER_CASES:
        return {}
    return LADDER | (SHORT_RUNGS if models.CASES[case].tokens <= models.LONG_TOKENS else {})


def steps(family: Family) -> None:
    results, peers = family.results, Peers(family)
    for case in family.cases:
        rows = rows_of(family.settings, case)
        for row in rows:
            if row in PEERS:
                results.attempt(("steps", case, row), peers.measure, case, row)
            elif row in uncalibrated.ROWS:
                results.attempt(("steps", case, row), uncalibrated.measure, family, case, row)
            else:
                results.attempt(("steps", case, row), family.measure, case, OURS[row])
            peers.calls.pop((case, "bf16_compiled"), None)  # its graph holds memory
        # The chip warms up over a run. Timed before and after our rows, the faster figure counts.
        for peer in (TORCHAO, TORCHAO_CUDNN):
            if (case, peer) in peers.calls and results.value("steps", case, peer) and set(rows) - set(PEERS):
                results.attempt(("steps", case, f"{peer}_again"), peers.measure, case, peer)
        peers.calls.clear()


def agreement(family: Family) -> None:
    """Fused against unfused at this depth and width, on the family's smallest case."""
    for mode in ("fp8", "nvfp4", "bf16"):
        family.results.attempt(("agreement", family.name, mode), fused_against_unfused, family, mode)


def fused_against_unfused(family: Family, mode: str) -> Record:
    from surgery.verify.sites import compare_paths  # slow to import, and most runs do without it

    inputs = family.ours.inputs(SMALL_CASES[family.name])
    found = compare_paths(family.ours.using({"activations": mode}), inputs)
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
    for case in family.cases:
        for rung, options in rungs_of(case).items():
            family.results.attempt(("ladder", case, rung), family.measure, case, options)


def launches(family: Family) -> None:
    for case in family.cases:
        for rung, options in LADDER.items() if case in LADDER_CASES else ():
            family.results.attempt(("launches", case, rung), _launches, family, case, options)


def _launches(family: Family, case: str, options: Options) -> Record:
    """The kernels and copies that the GPU runs in a step. A graph runs the same ones from one launch."""
    kernels = timing.trace(family.settled(case, options | {"cuda_graph": False}), family.device)
    return {"launches": sum(count for count, _ in kernels.values())}
