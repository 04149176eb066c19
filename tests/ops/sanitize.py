"""Launches every kernel on ragged sizes, for compute-sanitizer. The tests check the values.

export PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer --tool memcheck --report-api-errors no python -m tests.ops.sanitize

Likewise racecheck, and synccheck with `--num-cuda-barriers 1024`. The API errors left out are
cuda-bindings asking the driver for functions that it may not have.
"""

import itertools

import torch

from surgery.ops.activation import activation
from surgery.ops.attention_wide import attention_wide
from surgery.ops.expand import expand
from surgery.ops.gemm import linear
from surgery.ops.gemv import gemv
from surgery.ops.norm import norm
from surgery.ops.operand import Modulation
from surgery.ops.qk import qk_norm
from tests.ops.compare import FORMS, normal, store_for
from tests.ops.gemm_cases import make_case, make_low_rank, make_weight, move, taped_pair
from tests.ops.test_attention import KINDS, attend

BF16 = torch.bfloat16


def gpu(value):
    return move(value, "cuda")


def producers():
    for form, (tokens, width) in itertools.product(FORMS, [(77, 336), (601, 1536)]):
        x, store = gpu(normal(2, tokens, width)), gpu(store_for(form))
        rows = Modulation(gpu(normal(2, 3, width)))
        norm(x, store, eps=1e-6, modulation=rows, shift=0, scale=1, branch=x, gate=2)
        norm(x + 9, store, eps=1e-6, modulation=rows, shift=0, scale=1)
        activation(x, store, gelu=True)
    x, angles = gpu(normal(2, 77, 384)), gpu(normal(77, 128).float())
    for group, scale in itertools.product((128, 384), (None, gpu(store_for("e4m3").scale))):
        qk_norm(x, gpu(normal(group)), 1e-6, 128, rope=(angles, angles), scale=scale)


def weights():
    weight = gpu(make_weight(150, 336, BF16))
    for dtype in (torch.uint8, BF16):
        expand(weight.codes, weight.block_scales, dtype)
    for samples in (1, 9):
        gemv(gpu(normal(samples, 336)), weight, silu=True, quantize=samples > 1)


def products():
    for form, backend in (("e4m3", "fixed"), ("e4m3", "triton"), ("nvfp4", "triton")):
        x, weight = gpu(make_case((form, "nvfp4"), (2, 129, 336), 256, BF16))
        linear(x, weight, BF16, backend=backend, gelu=True, store=gpu(store_for(form)))
        stream = dict(
            residual=gpu(normal(2, 129, 256)), modulation=Modulation(gpu(normal(2, 3, 256))), gate=2
        )
        linear(
            x, weight, BF16, backend=backend, low_rank=gpu(make_low_rank(2, 129, 256, 8, 1, BF16)), **stream
        )
    x, weight = gpu(make_case(("e4m3", "nvfp4"), (1, 1100, 128), 4096, BF16))  # two tiles a block
    linear(x, weight, BF16, backend="fixed")
    _, replay, _ = taped_pair(300, 384, 336)
    replay()


def attentions():
    for kind, (queries, keys, heads) in itertools.product(KINDS, [(77, 1100, 2), (8193, 129, 3)]):
        q, k = gpu((normal(1, queries, 128 * heads), normal(1, keys, 128 * heads)))
        store = gpu(store_for("nvfp4", dense=True))
        attend(kind, q, k, (k[:, :5], k[:, 5:]), store)
        attention_wide(q, k, k, store)


if __name__ == "__main__":
    for launches in (producers, weights, attentions, products):
        launches()
        torch.cuda.synchronize()
        print(f"{launches.__name__}: done", flush=True)
