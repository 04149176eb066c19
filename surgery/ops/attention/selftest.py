"""The self-tests of sparse attention and of shared heads. Each raises `KernelError`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surgery import formats
from surgery.cuda import rehearsal
from surgery.ops import selftest
from surgery.ops.attention import backend, order_reference, sparse_reference
from surgery.ops.attention.problem import Problem, Sparsity
from surgery.ops.attention.sparse_layout import BLOCK, Layout
from surgery.ops.records import DENSE
from surgery.ops.selftest import ATTENTION_LIMIT, DENSE_LIMIT, Check

# Enough for every build of `split`; and for a tail, several chosen steps and a ragged one.
ORDERED_TOKENS, ATTENDED_TOKENS = 4400, 1500
ORDER_LIMIT = 0.1
RANGES = (7.0, 8.0, 9.0)  # of Q, K and V
_REMEDY = "Leave attention_density unset"


@rehearsal.self_test
def sparse_kernels(
    device: torch.device,
    dtype: torch.dtype,
    kind: str,
    head_dim: int,
    lengths: bool = False,
    sharing: int = 1,
) -> None:
    kernel = backend(kind, device, head_dim, lengths, True)
    selftest.verify_all(sparse_checks(kernel, dtype, kind, head_dim, lengths, sharing), device)


@rehearsal.self_test
def shared_heads(
    device: torch.device, dtype: torch.dtype, kind: str, head_dim: int, lengths: bool, sharing: int
) -> None:
    selftest.verify_all(shared_head_checks(dtype, kind, head_dim, lengths, sharing), device)


def shared_head_checks(
    dtype: torch.dtype, kind: str, head_dim: int, lengths: bool, sharing: int
) -> Iterator[Check]:
    check = selftest.attention_check(dtype, kind, head_dim, lengths)
    (problem,) = check.arguments
    q = torch.cat([problem.q.roll(7 * turn, 1) for turn in range(sharing)], 2)
    yield check._replace(name=f"{check.name} with shared heads", arguments=(problem._replace(q=q),))


def clustered(
    batch: int,
    tokens: int,
    heads: int,
    key_heads: int,
    head_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
) -> tuple[Tensor, ...]:
    """Q, K and V as slices of one projection. Tokens are of eight kinds, and attend mostly to their own."""
    source: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(tokens), "device": device}
    kinds = torch.randint(8, (batch, tokens), **source)
    centres, values = torch.randn(2, 8, key_heads, head_dim, dtype=torch.float32, **source)
    centres *= (10 / head_dim) ** 0.25
    merged = torch.cat([centres.repeat_interleave(heads // key_heads, 1), centres, values], 1).flatten(1)[
        kinds
    ]
    merged.add_(torch.randn(merged.shape, dtype=torch.float32, **source), alpha=0.4)
    return merged.to(dtype).split([head_dim * count for count in (heads, key_heads, key_heads)], 2)


def problem_of(kind: str, q: Tensor, k: Tensor, v: Tensor, head_dim: int, sparsity: Sparsity) -> Problem:
    """For values within `RANGES`."""
    problem = Problem(q, k, v, head_dim, kind, sparsity=sparsity)
    if kind != "fp8":
        return problem
    scales = q.new_tensor(RANGES, dtype=torch.float32) / formats.E4M3_MAX
    q, k = formats.encode_e4m3(q.float() / scales[0]), formats.encode_e4m3(k.float() / scales[1])
    return problem._replace(q=q, k=k, scales=formats.to_bits(scales))


def coherence(problem: Problem, layout: Layout, order: Tensor) -> Tensor:
    """`[B, planes]`: the share of the picture's variance that its blocks' means keep, or NaN.

    NaN stands for an order that loses a token or misplaces the text.
    """
    shares = torch.full(order.shape[:2], torch.nan, dtype=torch.float32)
    for sample, length in enumerate(order_reference.lengths_of(problem)):
        for plane, tokens in enumerate(order[sample]):
            is_query = plane < layout.heads
            source, head = (problem.q, plane) if is_query else (problem.k, plane - layout.heads)
            picture = layout.picture(layout.tokens if is_query else length)
            expected = torch.arange(layout.slots, dtype=tokens.dtype, device=tokens.device)
            expected[: picture.stop] = expected[: picture.stop].roll(-picture.start)
            if torch.equal(torch.cat([tokens[: len(picture)].sort()[0], tokens[len(picture) :]]), expected):
                whole = tokens[: len(picture) // BLOCK * BLOCK]
                columns = source[sample].unflatten(1, (-1, layout.head_dim))[whole, head]
                (x,) = order_reference.planes_of(columns, layout.head_dim)
                shares[sample, plane] = x.unflatten(0, (-1, BLOCK)).mean(1).var(0).sum() / x.var(0).sum()
    return shares


def sparse_checks(
    kernel: str, dtype: torch.dtype, kind: str, head_dim: int, lengths: bool, sharing: int
) -> Iterator[Check]:
    """Each stage gets the reference's result of the one before, since rounding may change a choice."""
    from surgery.ops.attention.sparse import Stages  # a CPU build of torch has no Triton

    def case(q: Tensor, k: Tensor, v: Tensor) -> tuple[Problem, Layout]:
        tokens = q.shape[1]
        problem = problem_of(kind, q, k, v, head_dim, Sparsity(0.25, "regroup", 40, tokens - 100))
        if lengths:
            problem = problem._replace(key_lengths=torch.tensor([tokens - 130], dtype=torch.int32))
        return problem, Layout.of(problem)

    def ordered(problem: Problem, layout: Layout) -> Tensor:
        return coherence(problem, layout, Stages(problem, layout, kernel).order())

    def ranked(problem: Problem, layout: Layout, order: Tensor) -> Tensor:
        stages = Stages(problem, layout, kernel)
        return stages.rank(*stages.gather(order)).nan_to_num(torch.nan, posinf=0)

    def attended(problem: Problem, layout: Layout, order: Tensor, ranks: Tensor) -> Tensor:
        stages, out = Stages(problem, layout, kernel), DENSE.allocate(problem.q, problem.q.shape, dtype)
        blocks, pools = stages.gather(order)
        stages.rank(blocks, pools)
        stages.attend(order, blocks, stages.route(blocks, ranks), out)
        return out.operand.values

    def best_order(problem: Problem, layout: Layout) -> Tensor:
        return coherence(problem, layout, order_reference.order(problem, layout))

    clusters = case(*clustered(1, ORDERED_TOKENS, sharing, 1, head_dim, dtype))
    yield Check("sparse attention's order", _REMEDY, ORDER_LIMIT, best_order, clusters, ordered)
    # On noise every block counts, where on clusters a few would give nearly the whole result.
    widths, generator = [2 * head_dim * count for count in (sharing, 1, 1)], torch.Generator().manual_seed(0)
    noise = torch.randn(1, ATTENDED_TOKENS, sum(widths), generator=generator, dtype=torch.float32)
    problem, layout = case(*noise.to(dtype).split(widths, 2))
    given = problem, layout, order_reference.order(problem, layout)
    ranks = sparse_reference.rank(*given)
    yield Check(
        "sparse attention's ranking",
        _REMEDY,
        DENSE_LIMIT,
        lambda *_: ranks.nan_to_num(posinf=0),
        given,
        ranked,
    )
    yield Check(
        f"sparse {kind} attention",
        _REMEDY,
        ATTENTION_LIMIT,
        sparse_reference.attend,
        (*given, ranks),
        attended,
    )
