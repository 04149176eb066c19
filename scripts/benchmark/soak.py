"""Requests from four threads on a small model: each must give what it gives alone, and memory must level off.

Two copies of the model share their weights, and each serves two threads. Between rounds, each copy gets other
LoRAs and options. So one model is called by two threads at once, while another calls the same kernels.
"""

import dataclasses
import gc
import hashlib
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import torch

import surgery
from surgery.cuda import background
from surgery.engine import replay
from surgery.options import Options

from . import models, timing, whole_pipelines
from .results import Record, Results, checked
from .runner import twin
from .settings import Settings

THREADS, COPIES, ROUNDS, EACH = 4, 2, 25, 5  # EACH: the requests of a thread in a round
STEPS, PROMPT_LENGTHS = 3, (5, 12, 77)
# Rows and columns of tokens. On a GPU the largest are tuned, and on both they are sparse.
SIZES = {"cuda": ((4, 6), (16, 17), (24, 24), (32, 40)), "cpu": ((2, 3), (4, 4), (4, 6), (16, 17))}
RANKS = {"style": 8, "detail": 4}
_INT8 = {"attention": "int8", "attention_min_tokens": 0}
# LoRAs with their strengths, and options. Both copies have met them all before half of the rounds are over.
CONFIGURATIONS: tuple[tuple[dict[str, float], dict[str, Any]], ...] = (
    ({}, {}),
    ({"style": 1.0}, _INT8),
    ({}, {"cuda_graph": True}),
    ({"style": 0.5, "detail": 1.0}, {"gemm": "fixed"}),
    ({}, _INT8 | {"attention_density": 0.5, "dense_steps": 1}),
    ({"style": 0.7}, {"cuda_graph": True}),
    ({"detail": 1.0}, {"fuse": False}),
)
# From the first half's peak to the second's. Python's objects show a leak long before the pages do.
MAX_GROWTH = {"python_objects": 5000, "host_mb": 32, "device_mb": 8, "reserved_mb": 128}


class Request(NamedTuple):
    configuration: int
    rows: int
    columns: int
    text: int
    seed: int


def soak(settings: Settings, results: Results) -> None:
    results.attempt(("soak", "flux, tiny", f"{THREADS} threads"), run, settings.device, settings.work)


def run(device: torch.device, work: Path, rounds: int = ROUNDS, each: int = EACH) -> Record:
    narrow = {} if device.type == "cuda" else {"attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)}
    stock = models.build(models.tiny("flux", blocks=2, **narrow))
    with (
        TemporaryDirectory(dir=work) as folder,
        mock.patch.dict(os.environ, {background.VARIABLE: ""}),
        mock.patch.object(replay, "pays", lambda x: True),  # so that the CPU records too
    ):
        surgery.optimize(twin(stock), "nvfp4").save_pretrained(folder)
        server = _Server(surgery.load_transformer(folder, device=device), _loras(stock), device)
        found, memory = server.serve(rounds, each)
        alone = server.alone(sorted(found))
    wrong = [request for request in found if found[request] != alone[request]]
    half = len(memory) // 2 + 1
    growth = {
        name: max(sample[name] for sample in memory[half:]) - max(sample[name] for sample in memory[:half])
        for name in memory[0]
    }
    record = {"requests": len(found), "distinct_results": len(set(found.values())), "wrong": len(wrong)}
    return checked(
        record | {f"{name}_growth": value for name, value in growth.items()} | {"memory": memory},
        (not wrong, f"results differ from those of the requests alone, first {wrong[:1]}"),
        (record["distinct_results"] == len(found), "different requests gave the same result"),
        *((value <= MAX_GROWTH[name], f"memory keeps growing: {name}") for name, value in growth.items()),
    )


def _loras(stock: torch.nn.Module) -> dict[str, dict[str, torch.Tensor]]:
    rng, loras = torch.Generator().manual_seed(0), {name: {} for name in RANKS}
    for path, module in stock.named_modules():
        if isinstance(module, torch.nn.Linear) and "blocks." in path:
            for name, rank in RANKS.items():
                for factor, shape in (("A", (rank, module.in_features)), ("B", (module.out_features, rank))):
                    loras[name][f"transformer.{path}.lora_{factor}.weight"] = (
                        torch.randn(shape, generator=rng) / 16
                    )
    return loras


class _Server:
    def __init__(self, model: Any, loras: dict[str, Any], device: torch.device) -> None:
        self.model, self.loras, self.device = model, loras, device

    def configure(self, model: Any, configuration: int) -> None:
        strengths, options = CONFIGURATIONS[configuration]
        pipe = whole_pipelines.pipeline("flux", model)
        pipe.unload_lora_weights()
        for name in strengths:
            model.load_lora_adapter(dict(self.loras[name]), adapter_name=name)
        if strengths:
            pipe.set_adapters(list(strengths), list(strengths.values()))
        surgery.configure(model, **dataclasses.asdict(Options()) | options)
        timing.synchronize(self.device)

    def draw(self, model: Any, request: Request) -> str:
        """A digest of the latents."""
        rng, config = torch.Generator().manual_seed(request.seed), model.config

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(1, *shape, generator=rng).to(self.device, torch.bfloat16)

        latents = whole_pipelines.pipeline("flux", model)(
            prompt_embeds=normal(request.text, config.joint_attention_dim),
            pooled_prompt_embeds=normal(config.pooled_projection_dim),
            height=16 * request.rows,
            width=16 * request.columns,
            num_inference_steps=STEPS,
            generator=rng,
            output_type="latent",
        )[0].cpu()
        if not latents.isfinite().all():
            raise RuntimeError(f"{request} is not finite")
        return hashlib.sha256(latents.float().numpy().tobytes()).hexdigest()

    def serve(self, rounds: int, each: int) -> tuple[dict[Request, str], list[Record]]:
        copies, memory = [twin(self.model) for _ in range(COPIES)], []
        found: dict[Request, str] = {}

        def configuration(copy: int, turn: int) -> int:
            return (turn + 3 * copy) % len(CONFIGURATIONS)

        def between_rounds() -> None:
            background.finish()
            for copy, model in enumerate(copies):
                surgery.configure(model, cuda_graph=False)
                self.configure(model, configuration(copy, len(memory)))
            memory.append(_memory(self.device))

        def work(thread: int) -> None:
            copy = thread % COPIES
            stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else nullcontext()
            try:
                for turn in range(rounds):
                    barrier.wait()
                    # Like rounds get like sizes, so that they end with as many recordings.
                    rng = random.Random(configuration(copy, turn) * THREADS + thread)
                    for index in range(each):
                        size, text = rng.choice(SIZES[self.device.type]), rng.choice(PROMPT_LENGTHS)
                        seed = (turn * each + index) * THREADS + thread
                        request = Request(configuration(copy, turn), *size, text, seed)
                        with stream:
                            found[request] = self.draw(copies[copy], request)
                barrier.wait()
            except threading.BrokenBarrierError:
                pass  # the thread that failed says why
            except BaseException:
                barrier.abort()
                raise

        barrier = threading.Barrier(THREADS, between_rounds)
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, range(THREADS)))
        return found, memory

    def alone(self, requests: list[Request]) -> dict[Request, str]:
        """On this thread, with a fresh copy for each configuration, and neither recordings nor graphs."""
        results, copies = {}, {}
        for request in requests:
            if request.configuration not in copies:
                copies[request.configuration] = model = twin(self.model)
                self.configure(model, request.configuration)
                surgery.configure(model, replay_launches=False, cuda_graph=False)
            results[request] = self.draw(copies[request.configuration], request)
        return results


def _memory(device: torch.device) -> Record:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    sample = {"python_objects": sys.getallocatedblocks(), "host_mb": pages * os.sysconf("SC_PAGE_SIZE") / 1e6}
    if device.type == "cuda":
        # One for each pair of a thread and a stream, whenever those first meet. No graph is alive now.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        sample["device_mb"] = torch.cuda.memory_allocated(device) / 1e6
        sample["reserved_mb"] = torch.cuda.memory_reserved(device) / 1e6
    return sample
