"""One step of each model, from BF16 weights through `optimize`, beside its peers.

A model has a process for each compiled peer and one for our rows. They compile side by side, on a model cut
to a few blocks. Once all are done, they take the GPU in turn, at full size.
"""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import surgery

from . import breakdown, models, peers, timing, turns
from .family import MAX_BLOCK_ERROR, block_error
from .family_models import MODELS, Inputs
from .results import Key, Record, Results, checked
from .runner import MAX_RECORDING_STEPS, recorded_blocks, release_memory, twin
from .settings import Settings

SECTION = "families"
EAGER, COMPILED = "bf16_eager", "bf16_compiled"
# Our rows: the format, and the attention.
OURS = {"default": ("fp8", "bf16"), "int8": ("fp8", "int8"), "nvfp4": ("nvfp4", "bf16")}
PROCESSES = ((EAGER, COMPILED), (peers.TORCHAO,), tuple(OURS))
ROWS = tuple(row for rows in PROCESSES for row in rows)
# The stock weights are not rounded. Narrow models of full depth reach 0.12 in FP8 and 0.26 in NVFP4.
MAX_ERROR = {"fp8": MAX_BLOCK_ERROR, "nvfp4": 2 * MAX_BLOCK_ERROR}
UNIT_GAIN = 3**0.5  # a linear with its initial weights times this keeps the size of its input
ROW_SECONDS = 1.5  # the rows cannot take turns, and the power limit swings the clock every half second
WARM_BLOCKS = 8  # two of each kind: a first block's inputs are laid out differently from a later one's


def step(model: Any, inputs: Inputs) -> Tensor:
    output = model(**inputs, return_dict=False)[0]
    return output[0] if isinstance(output, list) else output


class Contest:
    """One model's rows."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.model, self.settings, self.device = MODELS[name], settings, settings.device
        self.case = self.model.case.shrunk(8) if settings.tiny else self.model.case
        config = self.model.config(settings.blocks, settings.tiny)
        self.stock = models.build_class(self.model.class_name, config, self.device)
        # With torch's initial weights the gates are so small that BF16's rounding would hide the blocks.
        for module in self.stock.modules():
            if isinstance(module, nn.Linear):
                module.weight.mul_(UNIT_GAIN)
        self.packed: dict[str, Any] = {}  # by format

    def inputs(self, seed: int = 0) -> Inputs:
        rng = torch.Generator().manual_seed(seed)

        def noise(*shape: int) -> Tensor:
            return torch.randn(1, *shape, generator=rng).bfloat16()

        inputs = self.model.inputs(self.stock.config, self.case, noise)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), inputs)

    def ready(self, row: str, gemm: str = "auto") -> Callable[[], Tensor]:
        """The row's step, with nothing left to compile, tune or record."""
        model = self._ours(row, gemm) if row in OURS else self._peer(row)
        # Another input than the timed one, so that a stale replay would be noticed.
        warm_up, before = functools.partial(step, model, self.inputs(seed=1)), None
        warm_up()
        for _ in range(MAX_RECORDING_STEPS if row in OURS else 0):
            warm_up()
            if (recorded := recorded_blocks(model)) in (before, len(self._blocks())):
                break
            before = recorded
        return functools.partial(step, model, self.inputs())

    def _blocks(self) -> list[str]:
        lists = (pair for pair in self.stock.named_children() if isinstance(pair[1], nn.ModuleList))
        return [f"{name}.{index}" for name, blocks in lists for index in range(len(blocks))]

    def _peer(self, row: str) -> Any:
        if row == EAGER:
            return self.stock
        rest = tuple(name for name, m in self.stock.named_children() if not isinstance(m, nn.ModuleList))
        return peers.compiled(self.stock, models.Architecture("", {}, rest), fp8=row == peers.TORCHAO)

    def _ours(self, row: str, gemm: str) -> Any:
        format, attention = OURS[row]
        if format not in self.packed:
            mode = "auto" if self.device.type == "cuda" else "fp8"
            self.packed[format] = surgery.optimize(twin(self.stock), format, activations=mode, gemm=gemm)
        surgery.configure(self.packed[format], attention=attention)
        return self.packed[format]

    @functools.cached_property
    def _reference(self) -> Tensor:
        return step(self.stock, self.inputs())

    def measure(self, row: str) -> Record:
        start = time.perf_counter()
        call, outputs = self.ready(row), []
        ready_seconds, on_gpu = time.perf_counter() - start, self.device.type == "cuda"

        def timer(count: int) -> list[turns.Sample]:
            samples, output = turns.time_steps(call, count, self.device)
            outputs[:] = [output]
            return samples

        if self.case.tokens > models.LONG_TOKENS:
            turns.heat(self.device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            resting = torch.cuda.memory_allocated()
        [record] = turns.take_turns([timer], once=not on_gpu, length=ROW_SECONDS)
        record["ready_seconds"] = ready_seconds
        if on_gpu:
            record["step_gb"] = (torch.cuda.max_memory_allocated() - resting) / 1e9
        if row in OURS:
            record["weights_gb"] = sum(p.nbytes for p in self.packed[OURS[row][0]].parameters()) / 1e9
        return record if row == EAGER else self._checked(row, record, outputs[0])

    def _checked(self, row: str, record: Record, output: Tensor) -> Record:
        bound = MAX_ERROR[OURS[row][0] if row in OURS else "fp8"]
        error = block_error(self.stock, lambda model: step(model, self.inputs()), output, self._reference)
        record |= {"cosine_bf16": timing.cosine(output, self._reference), "block_error": error}
        return checked(record, (error <= bound, f"wrong output: the blocks are off by {error:.0%}"))

    def profile(self, row: str) -> Record:
        return breakdown.by_class(timing.trace(self.ready(row), self.device))


@functools.cache
def _contest(name: str, settings: Settings) -> Contest:
    return Contest(name, settings)


def _start(device: torch.device, compile_threads: int) -> None:
    """This and the next two run in a model's own process."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(compile_threads)
    torch.set_grad_enabled(False)
    if device.index is not None:
        torch.cuda.set_device(device)


def _warm(name: str, settings: Settings, rows: list[str]) -> None:
    """What our GEMMs tuned while others share the GPU would be wrong, so they keep their fixed tilings."""
    blocks = WARM_BLOCKS if len(MODELS[name].depths) > 1 else 2
    contest = Contest(name, replace(settings, blocks=min(blocks, settings.blocks or blocks)))
    for row in rows:
        contest.ready(row, gemm="fixed")
    del contest
    release_memory()


def _perform(name: str, settings: Settings, key: Key) -> Record:
    contest, (section, _, row) = _contest(name, settings), key
    return contest.measure(row) if section == SECTION else contest.profile(row)


def _work(name: str, rows: tuple[str, ...], settings: Settings) -> list[Key]:
    """Launches are slower once the profiler has attached, so the profiles come last."""
    left_out = set(ROWS) - set(settings.rows or ROWS)
    left_out |= set() if settings.peers else set(peers.PEERS)
    left_out |= set() if settings.device.type == "cuda" else {peers.TORCHAO}
    chosen = [row for row in rows if row not in left_out]
    return [(SECTION, name, row) for row in chosen] + [("profile", name, r) for r in chosen if r in OURS]


def families(settings: Settings, names: list[str], results: Results, *, warm: bool) -> None:
    every = [
        _work(name, rows, settings)
        for name, model in MODELS.items()
        if name in names
        for rows in (PROCESSES if model.has_peers else [(EAGER, "default")])
    ]
    jobs = list(filter(None, ([key for key in keys if key not in results.records] for keys in every)))
    threads = max(1, len(os.sched_getaffinity(0)) // max(1, len(jobs)))
    context, arguments = multiprocessing.get_context("spawn"), (settings.device, threads)
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context, _start, arguments)) for _ in jobs]
        warming = [
            worker.submit(
                _warm, keys[0][1], settings, [row for section, _, row in keys if section == SECTION]
            )
            for worker, keys in zip(workers, jobs, strict=True)
            if warm
        ]
        for future, keys in zip(warming, jobs, strict=False):
            outcome = f"failed: {error}"[:600] if (error := future.exception()) else "compiled"
            results.log(f"{' '.join(keys[0][1:])}: {outcome}")
        for worker, keys in zip(workers, jobs, strict=True):
            for key in keys:
                results.attempt(key, _ask, worker, settings, key)
            worker.shutdown()


def _ask(worker: ProcessPoolExecutor, settings: Settings, key: Key) -> Record:
    return worker.submit(_perform, key[1], settings, key).result()
