"""One of two Ulysses ranks, started by torchrun. Each compares its result with a run of its own alone."""

import sys
from pathlib import Path

import diffusers
import pytest
import torch
import torch.distributed._functional_collectives as collectives

import surgery
from tests.runtime.models import error, inputs_of, load, run, stock_twin
from tests.runtime.snippets import ranks_on_the_cpu
from tests.support import generic, sparse
from tests.support.gpu import HAS_FP8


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


def compare_sparse(model, call, kind):
    """`model` is sparse. Rounding may tip a token into another block, so outputs are only equally good."""

    def results():
        found = {}
        for name, attention, density in (("16", "bf16", None), ("8", kind, None), ("sparse", kind, 0.25)):
            surgery.configure(model, attention=attention, attention_density=density)
            with sparse.attention_calls() as calls:
                found[name] = generic.outputs(model, call)
        return found, [each for each in calls if each.sparsity and each.k.shape[1] < 1000]  # no self-test's

    alone, whole = results()
    plan = model._cp_plan or diffusers.FluxTransformer2DModel._cp_plan  # which fits Chroma, a generic class
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2), cp_plan=plan)
    found, halves = results()
    noise = error(found["16"], alone["16"])
    assert noise < (0.02 if alone["16"].is_cuda else 1e-5), noise
    for name in ("8", "sparse"):
        ours, theirs = error(found[name], alone["16"]), error(alone[name], alone["16"])
        assert error(found[name], found["16"]) > 0 and ours < 1.5 * (theirs + noise), (
            name,
            ours,
            theirs,
            noise,
        )
    # Each rank has its heads of the same tokens, in the same order, and pools the same ones.
    assert whole and [each.sparsity for each in halves] == [each.sparsity for each in whole]
    expected = whole[0].v if whole[0].more_v is None else torch.cat([whole[0].v, whole[0].more_v], 1)
    assert error(halves[0].v, expected.chunk(2, 2)[torch.distributed.get_rank()]) < 0.1


def compare_all_sparse(device, with_scales):
    subjects = [(name, "int8") for name in ("wan", "flux2", "chroma", "qwen_image", "minimax_h3")]
    for name, kind in [*subjects, ("flux", "fp8" if HAS_FP8 else "int8")]:
        call = sparse.inputs(name, device)
        if kind == "int8":
            model = sparse.build(name, device, dict(num_attention_heads=2), replay_launches=False)
        else:
            options = dict(activations="bf16", gemm="cublas", attention_min_tokens=0, replay_launches=False)
            model = load(with_scales, device=device, dtype=call["hidden_states"].dtype, **options)
            call["guidance"] = call["timestep"]
        compare_sparse(model, call, kind)
        print("sparse too:", name, kind, flush=True)


def exchange_through_the_host():
    """NCCL refuses two ranks on one GPU, and gloo's support for its tensors differs among collectives."""

    def staged(collective):
        def on_the_host(x, *args, **kwargs):
            result = collective(x.cpu(), *args, **kwargs)
            return (result.wait() if hasattr(result, "wait") else result).to(x.device)

        return on_the_host

    for name in ("all_to_all_single", "all_gather_tensor"):
        setattr(collectives, name, staged(getattr(collectives, name)))


if __name__ == "__main__":
    device, *folders = sys.argv[1], *map(Path, sys.argv[2:])
    if device == "cpu":
        ranks_on_the_cpu()
    torch.distributed.init_process_group("gloo")
    if device == "cpu":
        for folder in folders:
            compare(folder)
            print("agrees:", folder, flush=True)
        refuse_uneven_splits(folders[-1])
    exchange_through_the_host()
    compare_all_sparse(device, folders[-1])
    torch.distributed.destroy_process_group()
