"""The attention of a block with two streams, which several families share."""

from typing import Any

from torch import Tensor

from surgery.engine.rope import AnyRope
from surgery.engine.run import Run
from surgery.ops.records import Operand


def joint_attention(
    b: Any,
    run: Run,
    h: Operand,
    c_h: Operand,
    rope: AnyRope,
    mask: Tensor | None = None,
    kept: Tensor | None = None,
) -> tuple[Operand, Operand]:
    """Over [text, image], from `c_h` and `h`. Each norm writes its own tokens, so nothing is concatenated."""
    q, k, v = run.project(h, b.attn_in)
    c_q, c_k, c_v = run.project(c_h, b.context_attn_in)
    tokens = c_k.shape[1], k.shape[1]
    attn = b.attn.for_call(sum(tokens), mask, kept=kept, picture=tokens[1])
    q = run.queries(attn, rope, norm_added_q=c_q, norm_q=q)
    keys = run.keys_and_values(attn, rope, norm_added_k=(c_k, c_v), norm_k=(k, v))
    c_y, y = run.attention(attn, q, keys).values.split_with_sizes(tokens, 1)
    return run.store(y, to=b.attn_out), run.store(c_y, to=b.context_attn_out)
