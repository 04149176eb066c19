"""Runs the chosen sections in the order that shares the most between them."""

import importlib.metadata
from collections.abc import Callable
from contextlib import closing, suppress

import torch

import surgery

from . import (
    baseline,
    breakdown,
    conversion,
    decoders,
    first_load,
    models,
    sparse,
    startup,
    steps,
    uncalibrated,
    warming,
    workflows,
)
from .family import Family
from .results import Record, Results
from .runner import release_memory
from .settings import Settings


def _requests(family: Family) -> None:
    from . import requests  # it reaches into the package, which differs in a baseline

    requests.requests(family)


TIMED = {"steps": steps.steps, "agreement": steps.agreement, "lora": workflows.lora, "ladder": steps.ladder}
TIMED |= {"sparse": sparse.steps, "sparse_720p": sparse.steps_at_720p}
TIMED |= {"requests": _requests, "startup": startup.startup}
# Launches are slower once the profiler has attached, so these wait until every family has been timed.
PROFILED = {"ladder": steps.launches, "profile": breakdown.profile}
FAMILY_SECTIONS = tuple(dict.fromkeys([*TIMED, *PROFILED, "offload"]))
# With so few warming processes left, the GPU has room for a family's models beside them.
FEW_JOBS = 6


def describe(settings: Settings) -> Record:
    on_gpu = settings.device.type == "cuda"
    setup = {
        "device": torch.cuda.get_device_name(settings.device) if on_gpu else "a CPU",
        "full_size": not (settings.tiny or settings.blocks),
        "surgery": surgery.__version__,
    }
    for name in ("torch", "triton", "diffusers", "torchao"):
        with suppress(importlib.metadata.PackageNotFoundError):
            setup[name] = importlib.metadata.version(name)
    return setup | ({"baseline": settings.baseline.name} if settings.baseline else {})


def run(settings: Settings, sections: list[str], results: Results, *, warm: bool) -> None:
    if "decoders" in sections:
        decoders.decoders(settings, results)
    if set(sections) & set(FAMILY_SECTIONS):
        with baseline.started(settings) as worker:
            names = dict.fromkeys(models.CASES[case].family for case in settings.cases)
            families = [Family(name, settings, results, worker) for name in names]
            jobs = warming.plan(settings, sections, results) if warm else []
            with closing(warming.Warming(settings, sections, jobs, results)) as background:
                families = _prepare(families, background)
            _each(TIMED, sections, families)
            _kernels(settings, sections, results)
            _each(PROFILED, sections, families)
            # Offloading reports the whole process's peak, so the other families have to be gone by then.
            for family in sorted(families, key=lambda family: workflows.OFFLOAD_CASE in family.cases):
                if "offload" in sections:
                    workflows.offload(family)
                family.drop_all()
    else:
        _kernels(settings, sections, results)
    if "sparse_h3" in sections:
        sparse.minimax_h3(settings, results)
    if "sparse" in sections:
        sparse.quality(settings, results)
    if "optimize" in sections:
        uncalibrated.optimizing(settings, results)
    if "convert" in sections:
        conversion.conversion(settings, results)
    if "load" in sections:
        first_load.first_load(settings, results)
    if "soak" in sections:
        from . import soak  # as for `requests`

        soak.soak(settings, results)
    if "decoders" in sections:
        decoders.profiles(settings, results)


def _prepare(families: list[Family], background: warming.Warming) -> list[Family]:
    """Does beside the warming all that times nothing. Returns the families that have a checkpoint."""

    def checkpoint(family: Family) -> Record:
        family.prepare()
        return {"gb": sum(file.stat().st_size for file in family.folder.iterdir()) / 1e9}

    for family in reversed(families):  # Wan needs the most room on the disk, so it goes first
        key = ("checkpoint", family.name, "converted")
        if family.results.value(*key, "gb"):  # the run is resumed, perhaps without its files
            del family.results.records[key]
        family.results.attempt(key, checkpoint, family)
    ready = [f for f in families if f.results.value("checkpoint", f.name, "converted", "gb")]
    background.wait(leaving=FEW_JOBS)
    if ready:
        with suppress(Exception):  # the first row meets the same error, and records it
            _ = ready[0].stock, ready[0].ours
    background.wait()
    return ready


def _each(phase: dict[str, Callable[[Family], None]], sections: list[str], families: list[Family]) -> None:
    for family in families:
        for name, section in phase.items():
            if name in sections:
                section(family)
        family.drop_stock()


def _kernels(settings: Settings, sections: list[str], results: Results) -> None:
    """These sections call the ops, which differ in a baseline. So its worker must not import them."""
    if {"kernels", "profile"} & set(sections):
        from . import kernels

        kernels.ceilings(settings, results)
        if "kernels" in sections:
            kernels.kernels(settings, results)
    if "attention" in sections:
        from . import attention

        attention.attention(settings, results)
    if "sparse_stages" in sections:
        from . import sparse_stages

        sparse_stages.sparse_stages(settings, results)
    release_memory()
