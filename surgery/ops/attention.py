"""8-bit attention: what it computes, and which kernel runs it on each GPU."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.errors import KernelError, OptionError
from surgery.ops import attention_hopper, attention_inputs, launch, tape
from surgery.ops import store as stores
from surgery.ops.activation import activation
from surgery.ops.operand import Operand, Store
from surgery.ops.registry import STORE_SCHEMA, define

# With fewer keys than this, converting the inputs costs more than 8 bits save.
MIN_TOKENS = {"fp8": 512, "int8": 2048}
_SMALLEST_RANGE = 1e-12


@functools.cache
def backend(kind: str, device: torch.device, head_dim: int) -> str:
    """The kernel that runs `kind` ("fp8" or "int8"): "hopper", "cudnn", "triton" or "reference"."""
    if torch.device(device).type != "cuda":
        return "reference"
    capability = torch.cuda.get_device_capability(device)
    if capability[0] == 9 and head_dim == attention_inputs.TILE:
        return "hopper"
    if kind == "fp8" and capability < (8, 9):
        raise OptionError('attention="fp8" needs an Ada, Hopper or Blackwell GPU; use "int8" or "bf16"')
    if kind == "fp8" and capability[0] in (9, 10):
        if importlib.util.find_spec("cudnn") is None:
            raise OptionError(
                'attention="fp8" runs through cuDNN on this GPU: install the `cudnn` extra '
                '(nvidia-cudnn-frontend), or use "int8" or "bf16"'
            )
        return "cudnn"
    if head_dim not in (64, 128):
        raise OptionError(f'attention="{kind}" needs heads of 64 or 128, not {head_dim}; use "bf16"')
    return "triton"


def attend(q: Tensor, k: Tensor, v: Tensor, head_dim: int) -> Tensor:
    heads = (x.unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def _joined(first: Tensor, second: Tensor | None) -> Tensor:
    return first if second is None else torch.cat([first, second], 1)


def _through_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return formats.decode_e4m3(formats.encode_e4m3(x.float() / scale)) * scale


def _through_int8(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    step = x.abs().amax(dims, keepdim=True).clamp(min=_SMALLEST_RANGE) / 127
    return (x / step).round() * step


def _reference(
    q: Tensor, k: Tensor, v: Tensor, more_v: Tensor | None, scales: Tensor | None, head_dim: int, *store: Any
) -> None:
    """Rounds Q, K and V as the kernels do, and P not at all."""
    dtype, v = v.dtype, _joined(v, more_v).float()
    if scales is not None:
        q_scale, k_scale, v_scale = formats.from_bits(scales).split(1)
        q, k = formats.decode_e4m3(q) * q_scale, formats.decode_e4m3(k) * k_scale
    else:
        batch, keys, width = k.shape
        v_scale = v.abs().amax(1, keepdim=True).clamp(min=_SMALLEST_RANGE) / formats.E4M3_MAX
        q = _through_int8(q.float().unflatten(-1, (-1, head_dim)), (3,)).flatten(2)
        k = F.pad(k.float() - k.float().mean(1, keepdim=True), (0, 0, 0, -keys % attention_inputs.TILE))
        # In each tile of 128 keys, those with equal `key % 8 // 2` share a scale.
        groups = k.reshape(batch, -1, 16, 4, 2, width // head_dim, head_dim)
        k = _through_int8(groups, (2, 4, 6)).reshape(batch, -1, width)[:, :keys]
    stores.write_reference(attend(q, k, _through_e4m3(v, v_scale), head_dim).to(dtype), *store)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, more_v: Tensor | None, scales: Tensor | None, head_dim: int, *store: Any
) -> None:
    (batch, queries, width), int8 = q.shape, scales is None
    values = (v,) if more_v is None else (v, more_v)
    keys = sum(part.shape[1] for part in values)
    codes = v.dtype if int8 else torch.uint8
    launch.require(v, "Q", q, (batch, queries, width), codes)
    launch.require(v, "K", k, (batch, keys, width), codes)
    for part in values:
        launch.require(q, "V", part, (batch, part.shape[1], width), v.dtype)
    if scales is not None:
        launch.require(q, "The attention scales", scales, (3,), torch.int32)
    if not keys or width % head_dim:
        raise KernelError(f"Attention needs keys and whole heads of {head_dim}, but K is {list(k.shape)}")
    if not q.numel():
        return
    if (kernel := backend("int8" if int8 else "fp8", q.device, head_dim)) != "hopper":
        run_portable(kernel, q, k, _joined(v, more_v), scales, head_dim, *store)
    elif scales is None:
        attention_hopper.run(attention_inputs.for_int8(q, k, values), True, v.dtype, *store)
    else:
        attention_hopper.run(attention_inputs.for_fp8(q, k, values, scales), False, v.dtype, *store)


def run_portable(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, scales: Tensor | None, head_dim: int, *store: Any
) -> None:
    """Attention by "cudnn" or "triton", then the store as a kernel of its own."""
    dense, codes, block_scales, scale, factor, column = store
    width = q.shape[2]
    out = v.new_empty(q.shape) if dense is None else dense[..., column : column + width]

    def heads(*tensors: Tensor) -> list[Tensor]:
        return [x.unflatten(-1, (-1, head_dim)) for x in tensors]

    if kernel == "cudnn":
        from surgery.ops import attention_cudnn

        assert scales is not None
        v_codes = activation(v, Store("e4m3", scales[2:], dense=False)).codes
        assert v_codes is not None
        q, k, v, result = heads(q, k, v_codes[..., :width], out)
        tape.live(attention_cudnn.run, q, k, v, scales, result)
    else:
        from surgery.ops import attention_triton  # a CPU-only torch has no Triton

        q, k, v, result = heads(q, k, v, out)
        attention_triton.run(q, k, v, result, scales)
    if codes is not None:
        activation(out, Store(None, scale, factor, into=Operand(None, codes, block_scales), column=column))


_op = define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? more_v, Tensor? scales, int head_dim, "
    f"{STORE_SCHEMA}) -> ()",
    cpu=_reference,
    cuda=_launch,
)


def _attention(
    q: Tensor, k: Tensor, values: Sequence[Tensor], scales: Tensor | None, head_dim: int, store: Store
) -> Operand:
    if len(values) not in (1, 2):
        raise ValueError(f"V comes in one or two parts, not {len(values)}")
    out = store.allocate(q, q.shape, values[0].dtype)
    more_v = values[1] if len(values) == 2 else None
    _op(q, k, values[0], more_v, scales, head_dim, *out, store.scale, store.factor, store.column)
    return out


def attention_fp8(
    q: Tensor, k: Tensor, values: Sequence[Tensor], scales: Tensor, head_dim: int, store: Store
) -> Operand:
    """Attention with static E4M3 scales, the bits `[3]` of Q's, K's and V's.

    `q` and `k` are E4M3 bytes `[B, S, H * head_dim]`. `values` is V, unquantized, in one part or in
    two that follow each other along tokens.
    """
    return _attention(q, k, values, scales, head_dim, store)


def attention_int8(q: Tensor, k: Tensor, values: Sequence[Tensor], head_dim: int, store: Store) -> Operand:
    """Attention with INT8 Q and K and E4M3 V, scaled at run time. All inputs are unquantized."""
    return _attention(q, k, values, None, head_dim, store)
