"""Runs the attention calls of a model without a recipe on our kernels, where the call allows.

Every stock processor ends in PyTorch's `scaled_dot_product_attention`. That call is intercepted while an
attention module's `forward` runs, and nothing else about the module changes.
"""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surgery import torch_private
from surgery.engine.attention import as_e4m3, kept_keys_first, why_no_kernel
from surgery.engine.precision import Precision
from surgery.engine.sparsity import Interleaving, Sparse, sparse_kind
from surgery.ops.attention import attention, backend
from surgery.ops.attention.problem import Problem, Sparsity
from surgery.ops.records import DENSE
from surgery.runtime import attention_override, diffusers_private
from surgery.runtime.adopt import stock_forward
from surgery.runtime.ulysses import Ulysses


def is_attention(module: Any) -> bool:
    return hasattr(module, "processor") or "Attention" in type(module).__name__


def _processor_of(module: Any) -> type:
    return type(getattr(module, "processor", None))


class GenericAttention:
    """The binding of one attention module. `configure` sets its precision."""

    precision: Precision

    def __init__(self, module: Any, block_name: str, name: str) -> None:
        self.block_name, self.attention_names = block_name, (name,)
        self.calibrated_with = _processor_of(module)
        self.arguments = list(inspect.signature(module.forward).parameters)
        self.last_calls: list[str] = []  # what served them, for `explain`

    def kinds(self, module: Any) -> list[str]:
        """The kinds that may run on our kernels, the preferred one first."""
        if attention_override.skips_scores(module):
            return []
        stock = (
            self.precision.stock_attention
            or attention_override.in_force()
            or attention_override.on_module(module)
        )
        # The static scales know nothing of what another processor, such as an IP-Adapter's, attends to.
        unfit = ("bf16",) if _processor_of(module) is self.calibrated_with else ("bf16", "fp8")
        return [kind for kind in self.precision.attention if kind not in unfit] + ["bf16"] * (not stock)

    def forward(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        kinds = self.kinds(module)
        calls: list[str] = []
        if not torch.compiler.is_compiling():
            self.last_calls = calls
        precision = self.precision
        sparse = precision.in_this_step().sparse_at(0) if precision.sparse else None
        if not kinds and (sparse is None or attention_override.skips_scores(module)):
            return stock_forward(module, args, kwargs)
        tokens = None if sparse is None else self._tokens(module, sparse, args, kwargs)
        with _Intercepting(
            kinds, precision.attention_min_tokens, torch_private.parameters(module), calls, tokens
        ):
            return stock_forward(module, args, kwargs)

    def _tokens(self, module: Any, sparse: Sparse, args: tuple, kwargs: dict[str, Any]) -> "_Tokens":
        call = dict(zip(self.arguments, args, strict=False)) | kwargs
        own, text = call[self.arguments[0]].shape[1], call.get("encoder_hidden_states")
        parallel = diffusers_private.parallel_config(getattr(module, "processor", None))
        ulysses, processor, obstacle = parallel and Ulysses(parallel), _processor_of(module), ""
        if processor is not self.calibrated_with or not processor.__module__.startswith("diffusers."):
            obstacle = "another processor may put text among the keys"
        elif ulysses and not ulysses.is_even and sparse.text != "absent":
            obstacle = "the ranks may hold unequal shares of the text"
        picture = None if text is None and sparse.joined else own
        return _Tokens(sparse, picture, ulysses.ranks if ulysses else 1, obstacle)


class _Pooling(NamedTuple):
    note: str = ""  # for `explain`
    sparsity: Sparsity | None = None
    interleaving: Interleaving | None = None


class _Tokens(NamedTuple):
    """What a sparse module's own call shows."""

    sparse: Sparse
    picture: int | None
    ranks: int
    obstacle: str

    def pooling(self, queries: int, keys: int) -> _Pooling:
        if self.obstacle or queries != keys:
            return _Pooling(f", dense: {self.obstacle or 'not self-attention'}")
        if keys < self.sparse.min_tokens:
            return _Pooling(", dense: too few keys")
        if (sparsity := self.sparse.among(keys, self.picture, self.ranks)) is None:
            return _Pooling(", dense: the text's tokens are not known")
        return _Pooling(", sparse", sparsity, self.sparse.interleaving(sparsity, keys, self.ranks))


class _Intercepting(TorchFunctionMode):
    def __init__(
        self,
        kinds: list[str],
        min_tokens: int,
        tensors: dict[str, Any],
        calls: list[str],
        tokens: _Tokens | None,
    ) -> None:
        super().__init__()
        self.kinds, self.min_tokens, self.tensors, self.calls = kinds, min_tokens, tensors, calls
        self.tokens = tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # torch 2.11 cannot compile this method when a mode calls it
            func = torch.unflatten
        out = self._attend(*args, **kwargs) if func is torch_private.own_attention else None
        return func(*args, **kwargs) if out is None else out

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
    ) -> Any:
        """`[B, H, S, D]` tensors. None if PyTorch has to do it."""
        reason = _beyond_our_kernels(query, key, value, attn_mask, *rest, **named)
        masked = attn_mask is not None
        for kind, pooling in [] if reason else self._choices(query.shape[2], key.shape[2]):
            needs = int(query.shape[3]), masked, pooling.sparsity is not None
            if refusal := self._refusal(kind, query, key, needs):
                reason = reason or refusal
                continue
            if not torch.compiler.is_compiling():
                kernel = f"{kind} attention, {backend(kind, query.device, *needs)} kernel"
                self.calls.append(
                    kernel + " with key lengths" * masked + pooling.note + f": {reason}" * bool(reason)
                )
            return self._run(kind, query, key, value, attn_mask, pooling)
        if not torch.compiler.is_compiling():
            self.calls.append("PyTorch's attention" + f": {reason}" * bool(reason))
        return None

    def _choices(self, queries: int, keys: int) -> list[tuple[str, _Pooling]]:
        """The kinds that may serve a call, each with its pooling, the preferred one first."""
        pooling = _Pooling() if self.tokens is None else self.tokens.pooling(queries, keys)
        choices = [(kind, _Pooling() if kind == "bf16" else pooling) for kind in self.kinds]
        if pooling.sparsity is not None and self.kinds in ([], ["bf16"]):
            return [(sparse_kind("bf16"), pooling), *choices]
        return choices

    def _refusal(self, kind: str, query: Tensor, key: Tensor, needs: tuple[int, bool, bool]) -> str:
        if kind != "bf16" and query.is_cuda and key.shape[2] < self.min_tokens:
            return f"fewer than {self.min_tokens:,} keys"
        sharing = int(query.shape[1]) // int(key.shape[1])
        if kind == "bf16" and sharing > 1:
            return "fewer heads in K than in Q"
        return why_no_kernel(kind, query.device, query.dtype, *needs, sharing)

    def _run(
        self, kind: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, pooling: _Pooling
    ) -> Tensor:
        _, sparsity, interleaving = pooling
        _, heads, _, head_dim = query.shape
        q, k, v = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
        scales = lengths = None
        kept = None if mask is None else _in_full(mask, query, key)[:, 0, 0]
        if interleaving is not None:
            q, k, v = [interleaving.undo(x) for x in (q, k, v)]
            kept = None if kept is None else interleaving.undo(kept)
        if kept is not None:  # text that comes first stays before the picture's span, so it stays exact
            k, v, lengths = kept_keys_first(kept, k, v)
        if kind == "fp8":
            scales = self.tensors["qkv_scale_bits"]
            q, k = as_e4m3(q, k, scales)
        y = attention(Problem(q, k, v, head_dim, kind, None, scales, lengths, sparsity), DENSE).values
        y = y if interleaving is None else interleaving.redo(y)
        return y.unflatten(2, (heads, head_dim)).transpose(1, 2)


def _in_full(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A view `[B, H, queries, keys]`, as PyTorch broadcasts it."""
    return mask.expand(*q.shape[:3], k.shape[2])


def _beyond_our_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str:
    """What the call asks for that they do not compute; empty if nothing."""
    if dropout_p or is_causal:
        return "dropout or a causal mask"
    if q.ndim != 4 or k.shape != v.shape or (*k.shape[:1], *k.shape[3:]) != (q.shape[0], q.shape[3]):
        return "K and V differ from Q in their samples or width"
    if not k.numel() or not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        return "no keys, or mixed dtypes or devices"
    if q.shape[1] % k.shape[1] or (k.shape[1] not in (1, q.shape[1]) and not enable_gqa):
        return "K's heads do not fit Q's"
    if scale is not None and not math.isclose(scale, q.shape[3] ** -0.5, rel_tol=1e-6):
        return "its own softmax scale"
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return "gradients are wanted"
    if mask is None:
        return ""
    if mask.dtype != torch.bool:
        return "an additive mask"
    mask = _in_full(mask, q, k)
    same_for_all = all([mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2)])
    return "" if same_for_all else "a mask that differs among queries or heads"
