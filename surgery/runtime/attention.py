"""What Wan's and FLUX's attention modules share: QK-norm with RoPE, and the attention call itself."""

from typing import Any

import torch
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from surgery import formats
from surgery.ops import tape
from surgery.ops.attention import attention_fp8, attention_int8
from surgery.ops.attention_wide import attention_wide
from surgery.ops.operand import DENSE, Operand, Store
from surgery.ops.qk import qk_norm, qk_reference
from surgery.runtime import backends, ulysses
from surgery.runtime.hooks import Parts, diffusers_hooks, is_watched
from surgery.runtime.producers import dense, emit
from surgery.runtime.projections import Group
from surgery.runtime.state import Runtime

Rope = tuple[Tensor, Tensor]
QUERY, KEY = 0, 1  # places in `qkv_scale_bits`


class RMSNorm(nn.RMSNorm):
    """Given `rope` or None as its second argument, it is the QK-norm kernel; else the stock norm."""

    runtime: Runtime

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        rope: Any = ...,
        scale: Tensor | None = None,
        scale_index: int = 0,
        out: Tensor | None = None,
        row: int = 0,
        value: Tensor | None = None,
        value_out: Tensor | None = None,
    ) -> Tensor:
        if rope is ...:
            return super().forward(x)
        runtime = self.runtime
        weight: Any = self._parameters["weight"]
        eps: Any = self.eps
        if runtime.options.fuse:
            return qk_norm(
                x, weight, eps, runtime.head_dim, rope=rope, out=out, row=row,
                scale=scale, scale_index=scale_index, value=value, value_out=value_out,
            )  # fmt: skip
        y = qk_reference(x, weight, eps, runtime.head_dim, rope, row)
        if scale is not None:
            y = formats.encode_e4m3(y.float() / formats.from_bits(scale)[scale_index])
        if value is not None and value_out is not None:
            value_out.narrow(1, row, x.shape[1]).copy_(value)
        if out is None:
            return y
        out.narrow(1, row, x.shape[1]).copy_(y)
        return out


def _dispatch(
    q: Tensor, k: Tensor, v: Tensor, head_dim: int, mask: Any, backend: Any, parallel: Any
) -> Tensor:
    """diffusers' 16-bit attention, on whichever back end is in force."""
    batch, tokens, width = q.shape
    heads = (batch, -1, width // head_dim, head_dim)
    out = dispatch_attention_fn(
        q.view(heads), k.view(heads), v.view(heads), attn_mask=mask, backend=backend, parallel_config=parallel
    )
    out = out.reshape(batch, tokens, width)
    return out if out.dtype == q.dtype else out.to(q.dtype)


class FusedAttention(nn.Module):
    """Called with an `Operand` by a fused block, and with tensors by anyone else.

    Without an epilogue it returns what the stock module does: the output before gate and residual.
    """

    _supports_qkv_fusion = False  # they are merged already, and unfusing would delete the weights
    _default_processor_cls: Any

    processor: Any
    runtime: Runtime
    parts: Parts
    groups: tuple[Group, ...]
    kind: str  # "bf16", or the 8-bit form that the options and the checkpoint allow here
    min_tokens: int

    @classmethod
    def adopt(cls, attention: Any, runtime: Runtime, *groups: tuple[str, tuple[str, ...]]) -> None:
        attention.__class__ = cls
        attention.runtime = runtime
        attention.kind, attention.min_tokens = "bf16", 0
        for child in attention.children():
            if type(child) is nn.RMSNorm:
                child.__class__ = RMSNorm
                child.runtime = runtime  # type: ignore[assignment]
        attention.groups = tuple(Group(attention, merged, members) for merged, members in groups)
        attention.parts = Parts(attention)

    def needs_processor(self) -> bool:
        """Whether the processor has to run: it is not the default one, or hooks wait for its calls."""
        return type(self.processor) is not self._default_processor_cls or self.parts.disturbed()

    def needs_tensors(self) -> bool:
        return is_watched(self) or self.needs_processor()

    def require_ports(self) -> None:
        for group in self.groups:
            group.require_ports()

    def choose(self, query: Tensor, keys: int, mask: Tensor | None, parallel: Any) -> str:
        """The kind of attention for `keys` keys on this rank."""
        if self.kind == "bf16" or mask is not None or self._is_skipped():
            return "bf16"
        return "bf16" if query.is_cuda and keys * ulysses.ranks(parallel) < self.min_tokens else self.kind

    def _is_skipped(self) -> bool:
        """That hook works by intercepting PyTorch's attention."""
        return any(isinstance(hook, AttentionProcessorSkipHook) for hook in diffusers_hooks(self).values())

    def has_wide_kernel(self, device: torch.device) -> bool:
        """Whether 16-bit attention without a mask runs on our kernel, and not on diffusers' back end."""
        processor, runtime = self.processor, self.runtime
        return (
            not runtime.options.stock_attention
            and processor._attention_backend is None
            and processor._parallel_config is None
            and backends.ours_may_run(device, runtime.head_dim)
            and not self._is_skipped()
        )

    def qk_scales(self, kind: str) -> Tensor | None:
        return self._parameters["qkv_scale_bits"] if kind == "fp8" else None

    def attend(
        self,
        kind: str,
        query: Tensor,
        key: Tensor,
        values: tuple[Tensor, ...],
        store: Store = DENSE,
        mask: Tensor | None = None,
        parallel: Any = None,
    ) -> Operand:
        """Attention over `[B, S, H x D]` tensors. Only the 8-bit kinds take V in two parts."""
        fuse, head_dim = self.runtime.options.fuse, self.runtime.head_dim
        if kind == "bf16" and mask is None and self.has_wide_kernel(query.device):
            return attention_wide(query, key, values[0], store)
        if kind == "bf16":
            backend = self.processor._attention_backend
            return emit(
                fuse, tape.live(_dispatch, query, key, values[0], head_dim, mask, backend, parallel), store
            )
        if ulysses.ranks(parallel) > 1:
            query, key, value = ulysses.split_heads(parallel, head_dim, query, key, values)
            out = dense(self.attend(kind, query, key, (value,)))
            return emit(fuse, ulysses.split_tokens(parallel, out), store)
        if kind == "fp8":
            return attention_fp8(query, key, values, self.qk_scales(kind), head_dim, store)  # type: ignore[arg-type]
        return attention_int8(query, key, values, head_dim, store)
