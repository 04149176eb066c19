"""One of two Ulysses ranks, started by torchrun. Each compares its result with a run of its own alone."""

import sys
from pathlib import Path

import diffusers
import pytest
import torch

import surgery
from tests.runtime.models import error, inputs_of, load, run, stock_twin
from tests.runtime.snippets import ranks_on_the_cpu


def compare(folder):
    model, inputs = load(folder), inputs_of(folder)
    kinds = ["bf16", "int8"] + ["fp8"] * ("fp8attn" in folder.name)
    alone = {}
    for kind in kinds:
        surgery.configure(model, attention=kind)
        alone[kind] = run(model, inputs)
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    for kind in kinds:
        surgery.configure(model, attention=kind)
        found = run(model, inputs)
        if kind == "bf16":
            assert error(found, alone[kind]) < 1e-5, folder
            assert error(found, run(stock_twin(folder), inputs)) < 1e-5, folder
        else:
            # FLUX's keys arrive in another order, so INT8 groups other keys under one scale.
            share = 1 if kind == "int8" and "flux" in folder.name else 0.2
            assert error(found, alone[kind]) < share * error(alone["bf16"], alone[kind]), (folder, kind)


def refuse_uneven_splits(folder):
    model, inputs = load(folder, attention="int8"), inputs_of(folder)
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2, ulysses_anything=True))
    with pytest.raises(ValueError, match="ulysses_degree alone"):
        run(model, inputs)


if __name__ == "__main__":
    ranks_on_the_cpu()
    torch.distributed.init_process_group("gloo")
    for path in sys.argv[1:]:
        compare(Path(path))
        print("agrees:", path, flush=True)
    refuse_uneven_splits(Path(sys.argv[-1]))
    torch.distributed.destroy_process_group()
