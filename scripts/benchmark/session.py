"""Runs the chosen sections in the order that shares the most between them."""

import gc
import importlib.metadata

import torch

import surgery

from . import attention, breakdown, conversion, kernels, models, peers, steps, warming, workflows
from .family import Family, Settings
from .results import Record, Results

# The profiler slows later launches, and `offload` uses up the models.
FAMILY_SECTIONS = {
    "steps": steps.steps,
    "agreement": steps.agreement,
    "lora": workflows.lora,
    "ladder": steps.ladder,
    "profile": breakdown.profile,
    "offload": workflows.offload,
}


def describe(settings: Settings) -> Record:
    on_gpu = settings.device.type == "cuda"
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name(settings.device) if on_gpu else "a CPU",
        "full_size": not (settings.tiny or settings.blocks),
        "surgery": surgery.__version__,
        **{
            name: installed[name] for name in ("torch", "triton", "diffusers", "torchao") if name in installed
        },
    }


def _jobs(settings: Settings, sections: list[str]) -> list[tuple[str, str]]:
    """What to compile ahead. A cut-down run has too little of ours for another process to pay."""
    jobs = []
    if "steps" in sections:
        chosen = [peer for peer in peers.COMPILED if settings.rows is None or peer in settings.rows]
        jobs += [(case, peer) for case in settings.cases for peer in chosen]
    if settings.blocks is None:
        jobs += [(case, "auto") for case in settings.cases]
        if "agreement" in sections:
            small = [case for case in settings.cases if case in steps.SMALL_CASES.values()]
            jobs += [(case, mode) for case in small for mode in ("nvfp4", "bf16")]
    return jobs


def _prepare(family: Family) -> Record:
    family.prepare()
    return {"gb": sum(file.stat().st_size for file in family.folder.iterdir()) / 1e9}


def _release() -> None:
    gc.collect()
    torch.compiler.reset()
    torch.cuda.empty_cache()


def run(settings: Settings, sections: list[str], results: Results, *, warm: bool) -> None:
    chosen = [section for name, section in FAMILY_SECTIONS.items() if name in sections]
    names = list(dict.fromkeys(models.CASES[case].family for case in settings.cases)) if chosen else []
    with warming.warming(settings, _jobs(settings, sections) if warm and chosen else [], results):
        for name in names:
            results.attempt(("checkpoint", name, "converted"), _prepare, Family(name, settings, results))
    _release()

    if {"kernels", "profile"} & set(sections):
        kernels.ceilings(settings, results)
    if "kernels" in sections:
        kernels.kernels(settings, results)
    if "attention" in sections:
        attention.attention(settings, results)
    _release()
    for name in names:
        if results.value("checkpoint", name, "converted", "gb"):
            family = Family(name, settings, results)
            for section in chosen:
                section(family)
            del family
            _release()
    if "convert" in sections:
        conversion.conversion(settings, results)
