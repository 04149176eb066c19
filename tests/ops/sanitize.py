"""Launches every kernel on ragged sizes, for compute-sanitizer. The tests check the values.

export PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer --tool memcheck --report-api-errors no python -m tests.ops.sanitize

Likewise racecheck, and synccheck with `--num-cuda-barriers 1024`. The API errors left out are
cuda-bindings asking the driver for functions that it may not have. Arguments name the parts to run:
producers, gates_and_masks, weights, attentions, sparse_attentions, products and decoders.
"""

import itertools
import sys

import torch

from surgery.ops import attention as ops_attention
from surgery.ops.activation import activation
from surgery.ops.attention import attention, run_portable
from surgery.ops.attention.sparse import Stages
from surgery.ops.attention.sparse_layout import Layout
from surgery.ops.expand import expand
from surgery.ops.gated import gated
from surgery.ops.gemv import gemv
from surgery.ops.key_places import key_places
from surgery.ops.norm import Norm, norm
from surgery.ops.qk import QKNorm, qk_norm
from surgery.ops.quantize_tokens import quantize_tokens
from surgery.ops.records import DENSE, Store
from tests.ops.compare import FORMS, modulation, normal, store_for
from tests.ops.gemm_cases import (
    GELU,
    SWIGLU,
    added_to,
    linear,
    make_case,
    make_low_rank,
    make_uncalibrated_case,
    make_weight,
    move,
    recorded_products,
)
from tests.ops.sparse_cases import clustered, sparse_problem
from tests.ops.test_attention import problem_of
from tests.ops.test_pixels import decoders

BF16, FP32 = torch.bfloat16, torch.float32


def producers(device):
    for form, (tokens, width) in itertools.product(FORMS, [(77, 336), (601, 1536)]):
        x, store, weight = move((normal(2, tokens, width), store_for(form), normal(width)), device)
        rows = move(
            modulation(2, tokens, width) if tokens < 100 else modulation(2, width, dtype=FP32), device
        )
        adaln = Norm("layer_norm", 1e-6, modulation=rows, shift=3, scale=4)
        norm(x, adaln, store)
        norm(x + 9, adaln, store)
        activation(x, store, GELU)
        if form != "dense":
            norm(x, adaln, Store(form))
            quantize_tokens(x, form)
        activation(x, store, added_to(x, rows, 5))
        if form == "dense":
            norm(x, Norm("rms_norm", 1e-6, weight), store)
            norm(x, Norm("layer_norm", 1e-6, weight.float(), weight.float()), store)
            activation(x, store, added_to(x), weight.float().view(torch.int32))

    x, scale = move((normal(2, 77, 384), store_for("e4m3").scale), device)
    for (group, leading), scales in itertools.product([(128, (2, 80, 1)), (384, (80,))], (None, scale)):
        weight, angles = move((normal(group), normal(*leading, 128).float()), device)
        out, values = (x.new_empty((2, 80, 384), dtype=dtype) for dtype in (torch.uint8, BF16))
        how = QKNorm(weight, 1e-6, 128, angles, angles, scales)
        if scales is None:
            qk_norm(x, how, torch.empty_like(values), 3, x, values)
        else:
            qk_norm(x, how, out, 3)


def gates_and_masks(device):
    x, weight, picks = move((normal(2, 77, 384), normal(384), torch.arange(77)[None] % 3), device)
    rows = move(modulation(1, 3, 384, dtype=FP32), device)._replace(picks=picks)
    for store in (*map(store_for, FORMS), Store("e4m3"), Store("nvfp4")):
        store = move(store, device)
        gated("sigmoid", x[..., :336], x[..., 48:], store)
        gated("silu", x, None, store)
        norm(x, Norm("rms_norm", 1e-6, weight, None, rows, None, 1, 1, 1), store)
    norm(x, Norm("rms_norm", 1e-6, weight, None, rows, None, 2, squash="tanh", stream=x), DENSE)
    activation(x, DENSE, added_to(x, rows, 5, "sigmoid"))

    places = key_places(x[:, :30, 0] > 0, 80).places
    for rope, turned in (("complex", 128), ("halves", 96), ("halves", 18), ("pairs", 20)):
        table = move(normal(77, turned).float(), device)
        how = QKNorm(weight[:128].float(), 1e-6, 128, table, None if rope == "complex" else table)
        qk_norm(
            x,
            how._replace(rope=rope, turned=turned, origin=3, weight_offset=1),
            x.new_empty(2, 80, 384),
            3,
            x,
            x.new_empty(2, 80, 384),
            places,
        )
    operand, layer = move(make_case(("e4m3", "nvfp4"), (2, 77, 336), 384, BF16), device)
    for backend in ("fixed", "triton"):
        for store in (DENSE, store_for("e4m3")):
            linear(operand, layer, BF16, backend, epilogue=SWIGLU, to=move(store, device))
        linear(operand, layer, BF16, backend, epilogue=added_to(x, rows, 5))


def weights(device):
    weight, scale = move((make_weight(150, 336, BF16, gains=(1.0, 2.0)), store_for("nvfp4").scale), device)
    for dtype in (torch.uint8, BF16):
        expand(weight.codes, weight.block_scales, dtype)
    expand(weight.codes, weight.block_scales, BF16, weight.scale)
    for samples, input_scale in ((1, None), (9, scale)):
        gemv(move(normal(samples, 336), device), weight, silu=True, input_scale=input_scale)
    gemv(*move((normal(9, 336), make_weight(150, 336, BF16, "fp8")), device), silu=True)


def attentions(device):
    store = move(store_for("nvfp4", dense=True), device)
    sizes = [(77, 1100, 2, [1100, 0, 130, 5000]), (8193, 129, 1, [3, 129])]
    for kind, (queries, keys, heads, lengths) in itertools.product(("bf16", "fp8", "int8"), sizes):
        for key_lengths in (None, torch.tensor(lengths, dtype=torch.int32)):
            batch = 1 if key_lengths is None else len(lengths)
            q, k = normal(batch, queries, 128 * heads), normal(batch, keys, 128 * heads)
            problem = problem_of(kind, q, k, (k[:, :5], k[:, 5:]))._replace(key_lengths=key_lengths)
            problem = move(problem, device)
            attention(problem, store)
            if kind != "bf16" and queries < 100:
                run_portable("triton", problem, DENSE.allocate(problem.q, q.shape, BF16))


def sparse_attentions(device):
    """Also dense attention with shared heads. The longer case needs every build of `split`."""
    store = move(store_for("nvfp4", dense=True), device)
    for kind, method, tile, tokens, lengths in (
        ("int8", "regroup", 128, 4301, None),
        ("fp8", "regroup", 256, 601, [601, 0, 130]),
        ("int8", "topk", 256, 601, [5000, 333]),
    ):
        tensors = clustered(len(lengths or [0]), tokens, 2, 1)
        problem = move(sparse_problem(kind, *tensors, 0.25, method, (20, tokens - 9), lengths), device)
        attention(problem._replace(sparsity=None), store)
        for backend in {"triton", ops_attention.backend(kind, problem.q.device, 128, True, True)}:
            Stages(problem, Layout.of(problem, tile), backend).run(
                store.allocate(problem.q, problem.q.shape, BF16)
            )
    attention(move(problem_of("bf16", *tensors[:2], tensors[2:]), device), store)


def products(device):
    residual = move(added_to(normal(2, 129, 256), modulation(2, 256, dtype=FP32), 5), device)
    low_rank = move(make_low_rank(2, 129, 256, 8, 1, BF16), device)
    for form, backend in (("e4m3", "fixed"), ("e4m3", "triton"), ("nvfp4", "triton")):
        x, weight = move(make_case((form, "nvfp4"), (2, 129, 336), 256, BF16, gains=(1.0, 2.0)), device)
        linear(x, weight, BF16, backend, epilogue=GELU, to=move(store_for(form), device))
        linear(x, weight, BF16, backend, epilogue=residual)
        linear(x, weight, BF16, backend, epilogue=residual, low_rank=low_rank)
    # An input with no scale; then two tiles a block.
    for route, shape, columns in (
        ((None, "nvfp4"), (1, 77, 336), 144),
        (("e4m3", "nvfp4"), (1, 1100, 128), 4096),
    ):
        linear(*move(make_case(route, shape, columns, BF16), device), BF16, "fixed")
    for backend, (tokens, columns) in itertools.product(("fixed", "triton"), [(77, 256), (1100, 4096)]):
        case = make_uncalibrated_case(("e4m3", "fp8"), (1, tokens, 128), columns, BF16)
        linear(*move(case, device), BF16, backend)
    for tokens, columns in ((77, 8448), (200, 17152)):  # the kernel expands these weights itself
        linear(*move(make_case(("e4m3", "nvfp4"), (1, tokens, 1216), columns, BF16), device), BF16, "fixed")
    _, replay, _ = recorded_products(300, 384, 336, device)
    replay()


WORKLOADS = {
    launches.__name__: launches
    for launches in (producers, gates_and_masks, weights, attentions, sparse_attentions, products, decoders)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        WORKLOADS[name]("cuda")
        torch.cuda.synchronize()
        print(f"{name}: done", flush=True)
