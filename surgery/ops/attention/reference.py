"""Dense attention in PyTorch, in FP32. It rounds Q, K and V as the kernels do, and P not at all."""

import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.ops.attention.problem import TILE, Problem

_SMALLEST_RANGE = 1e-12


def through_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return formats.decode_e4m3(formats.encode_e4m3(x / scale)) * scale


def through_int8(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    step = x.abs().amax(dims, keepdim=True).clamp(min=_SMALLEST_RANGE) / 127
    return (x / step).round() * step


def channel_scales(v: Tensor) -> Tensor:
    """The scales of `[..., keys, channels]` in the kind "int8"."""
    return v.abs().amax(-2, keepdim=True).clamp(min=_SMALLEST_RANGE) / formats.E4M3_MAX


def attend(problem: Problem) -> Tensor:
    q, k, v = problem.q, problem.k, problem.whole_v()
    if problem.key_lengths is None:
        return _over_all_keys(problem, q, k, v)
    y = v.new_zeros(q.shape)
    for sample, keys in enumerate(problem.key_lengths.tolist()):
        if keys > 0:
            own = slice(sample, sample + 1)
            y[own] = _over_all_keys(problem, q[own], k[own, :keys], v[own, :keys])
    return y


def _over_all_keys(problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    head_dim, v = problem.head_dim, v.float()
    if problem.kind == "fp8":
        assert problem.scales is not None
        q_scale, k_scale, v_scale = formats.from_bits(problem.scales).split(1)
        q, k, v = formats.decode_e4m3(q) * q_scale, formats.decode_e4m3(k) * k_scale, through_e4m3(v, v_scale)
    elif problem.kind == "int8":
        batch, keys, width = k.shape
        v = through_e4m3(v, channel_scales(v))
        q = through_int8(q.float().unflatten(-1, (-1, head_dim)), (3,)).flatten(2)
        k = F.pad(k.float() - k.float().mean(1, keepdim=True), (0, 0, 0, -keys % TILE))
        # In each tile of 128 keys, those with equal `key % 8 // 2` share a scale.
        groups = k.reshape(batch, -1, 16, 4, 2, width // head_dim, head_dim)
        k = through_int8(groups, (2, 4, 6)).reshape(batch, -1, width)[:, :keys]
    q, k, v = (x.float().unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=problem.sharing > 1).transpose(1, 2).flatten(2)
