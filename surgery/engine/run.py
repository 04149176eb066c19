"""The verbs that a block's function is written in. Each is a kernel; `Unfused` spells them out in PyTorch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery import formats
from surgery.cuda.recording import call_on_replay
from surgery.engine.attention import (
    KEY,
    QUERY,
    BoundAttention,
    as_e4m3,
    attend,
    attend_across_ranks,
    kept_keys_first,
)
from surgery.engine.linear import Linear, finish
from surgery.engine.rope import AnyRope
from surgery.engine.sites import BoundSite
from surgery.ops import selftest_variants
from surgery.ops.attention.problem import Problem
from surgery.ops.gated import gated, gated_reference
from surgery.ops.key_places import key_places
from surgery.ops.norm import Norm, norm
from surgery.ops.qk import QKNorm, put_tokens, qk_norm
from surgery.ops.records import DENSE, PLAIN, Epilogue, Modulation, Operand, Residual, Store

Named = dict[str, Tensor]


class Keys(NamedTuple):
    k: Tensor
    values: list[Tensor]  # one, or two that follow each other along tokens
    lengths: Tensor | None = None


class Joining(NamedTuple):
    """What K's kernel does besides: it copies `v` into `whole`, and sends both to their `places`."""

    v: Tensor | None = None
    whole: Tensor | None = None
    places: Tensor | None = None


_ALONE = Joining()


class Run:
    """`to` is the site that a result goes to. A verb that multiplies takes `h` and its site."""

    def modulation(self, emb: Tensor, site: BoundSite, shape: tuple[int, int] | None = None) -> Modulation:
        """AdaLN's rows, from the conditioning vector. They have that `shape`, or else the site's table's."""
        table = None if site.table is None else site.table.get()
        rows = self._modulate(emb, site.linear, table, site.descriptor.producer.kind == "silu")
        return Modulation(rows.view(-1, *(shape or site.table.get().shape)))

    def norm(self, x: Tensor, rows: Modulation | None = None, *, to: BoundSite) -> Operand:
        how = to.norm(rows)
        return self.store(x, to=to) if how is None else self._norm(x, how, to.store())

    def store(self, x: Tensor, plus: Tensor | None = None, *, to: BoundSite) -> Operand:
        return self._finish(x, PLAIN if plus is None else Epilogue(None, Residual(plus)), to.store())

    def project(self, h: Operand, site: BoundSite) -> list[Tensor]:
        """The inputs of attention or of a gate: a tensor for each of the stock linears, merged or not."""
        results: list[Tensor] = []
        for linear in site.projections.values():
            y = self._multiply(h, site, linear, PLAIN, DENSE).values
            results += y.split_with_sizes(linear.widths, 2) if len(linear.widths) > 1 else [y]
        return results

    def activate(self, h: Operand, site: BoundSite, *, to: BoundSite) -> Operand:
        """The site's linear, and the activation that produces `to`."""
        if site.linear is None:  # SwiGLU, whose halves do not take turns in one layer
            return self.swiglu(*self.project(h, site), to=to)
        return self._multiply(h, site, site.linear, to.activation(), to.store())

    def swiglu(self, *halves: Tensor, to: BoundSite) -> Operand:
        """Of two tensors, or of one's two halves."""
        first, second = halves if len(halves) == 2 else halves[0].chunk(2, 2)
        gate, x = (second, first) if to.descriptor.producer.silu_second else (first, second)
        return self._gated("silu", gate, x, to.store())

    def gate(self, x: Tensor, gate: Tensor, *, to: BoundSite) -> Operand:
        """`x` times the sigmoid of `gate`."""
        return self._gated("sigmoid", gate, x, to.store())

    def output(
        self, h: Operand, site: BoundSite, stream: Tensor | None, rows: Modulation | None = None
    ) -> Tensor:
        """The linear that ends a branch, gated and added to `stream` if there is one."""
        branch = site.descriptor.branch
        if branch is not None and branch.norm is not None:  # which needs whole rows
            return self.join(self._multiply(h, site, site.linear, PLAIN, DENSE).values, site, stream, rows)
        return self._multiply(h, site, site.linear, site.branch(stream, rows), DENSE).values

    def join(
        self, y: Tensor, site: BoundSite, stream: Tensor | None, rows: Modulation | None = None
    ) -> Tensor:
        """The rest of `output`, once the linear has run."""
        if (how := site.branch_norm(stream, rows)) is not None:
            return self._norm(y, how, DENSE).values
        return self._finish(y, site.branch(stream, rows), DENSE).values

    def queries(self, attn: BoundAttention, rope: AnyRope, **parts: Tensor) -> Tensor:
        """QK-norm and RoPE. Each keyword names a norm, and the parts follow each other along tokens."""
        return self._qk_norms(attn, QUERY, rope, parts, {}, None, None)

    def keys_and_values(self, attn: BoundAttention, rope: AnyRope, **parts: tuple[Tensor, Tensor]) -> Keys:
        """Likewise for K. Its kernel copies V along, to join it for 16 bits or to move the padding last."""
        keys, values = (
            {name: k for name, (k, _) in parts.items()},
            {name: v for name, (_, v) in parts.items()},
        )
        kept = None if attn.kept is None or attn.is_split() else attn.kept
        if kept is None and (attn.kind != "bf16" or len(parts) == 1):
            return Keys(self._qk_norms(attn, KEY, rope, keys, {}, None, None), list(values.values()))
        whole = _room_for(list(values.values()), False)
        if kept is None:
            return Keys(self._qk_norms(attn, KEY, rope, keys, values, whole, None), [whole])
        selftest_variants.padding(whole.device, whole.dtype)
        places, lengths = key_places(kept.expand(whole.shape[0], -1), whole.shape[1])
        return Keys(self._qk_norms(attn, KEY, rope, keys, values, whole, places), [whole], lengths)

    def _qk_norms(
        self,
        attn: BoundAttention,
        role: int,
        rope: AnyRope,
        parts: Named,
        values: Named,
        whole: Tensor | None,
        places: Tensor | None,
    ) -> Tensor:
        apart = len(parts) == 1 and places is None
        out: Any = None if apart else _room_for(list(parts.values()), attn.kind == "fp8")
        first = 0
        for name, x in parts.items():
            joining = _ALONE if whole is None else Joining(values[name], whole, places)
            out = self._qk_norm(name, x, attn.qk_norm(name, role, rope, first), out, first, joining)
            first += x.shape[1]
        return out

    def attention(
        self, attn: BoundAttention, q: Tensor, keys: Keys, *, to: BoundSite | None = None
    ) -> Operand:
        store, (k, (v, *more), lengths) = DENSE if to is None else to.store(), keys
        if attn.kind == "bf16" and not (attn.own_16bit and attn.mask is None):
            y = call_on_replay(attn.stock, q, k, v, attn.head_dim, attn.mask, attn.exchange)
            return self._finish(y, PLAIN, store)
        more_v, scales = more[0] if more else None, attn.static_scales()
        problem = Problem(q, k, v, attn.head_dim, attn.kind, more_v, scales, lengths, attn.sparsity)
        if attn.exchange is not None and attn.is_split():
            return self._finish(attend_across_ranks(attn, problem), PLAIN, store)
        return attend(problem, store)

    def attention_of(
        self, attn: BoundAttention, q: Tensor, k: Tensor, v: Tensor, *, to: BoundSite | None = None
    ) -> Operand:
        """For Q and K that are cut or joined after their norms, and so are neither quantized nor moved."""
        lengths, scales = None, attn.static_scales()
        if attn.kept is not None:
            k, v, lengths = kept_keys_first(attn.kept.expand(k.shape[:2]), k, v)
        if scales is not None:
            q, k = as_e4m3(q, k, scales)
        return self.attention(attn, q, Keys(k, [v], lengths), to=to)

    def _modulate(self, emb: Tensor, linear: Linear, table: Tensor | None, silu: bool) -> Tensor:
        return linear.modulate(emb, table, silu)

    def _norm(self, x: Tensor, how: Norm, to: Store) -> Operand:
        return norm(x, how, to)

    def _gated(self, squash: str, gate: Tensor, x: Tensor, to: Store) -> Operand:
        if x.shape[2] % formats.BLOCK:  # no kernel stores such rows; their reader pads them
            return _stored(gated_reference(squash, gate, x), to)
        return gated(squash, gate, x, to)

    def _multiply(
        self, h: Operand, site: BoundSite, linear: Linear, epilogue: Epilogue, to: Store
    ) -> Operand:
        return linear(h, epilogue, to)

    def _finish(self, y: Tensor, epilogue: Epilogue, to: Store) -> Operand:
        return finish(y, epilogue, to)

    def _qk_norm(self, name: str, x: Tensor, how: QKNorm, out: Any, first: int, joining: Joining) -> Tensor:
        """Writes `out` from token `first` on, or else a new tensor, and returns it."""
        out = _room_for([x], how.scales is not None) if out is None else out
        qk_norm(x, how, out, first, *joining)
        return out


class Unfused(Run):
    """`fuse=False`. Its sites store no codes, so each packed linear quantizes its own input."""

    def _modulate(self, emb: Tensor, linear: Linear, table: Tensor | None, silu: bool) -> Tensor:
        return linear.modulate(F.silu(emb) if silu else emb, table, False)

    def _norm(self, x: Tensor, how: Norm, to: Store) -> Operand:
        return Operand(how.applied_to(x))

    def _gated(self, squash: str, gate: Tensor, x: Tensor, to: Store) -> Operand:
        return _stored(gated_reference(squash, gate, x), to)

    def _multiply(
        self, h: Operand, site: BoundSite, linear: Linear, epilogue: Epilogue, to: Store
    ) -> Operand:
        return self._finish(linear(h).values, epilogue, to)

    def _finish(self, y: Tensor, epilogue: Epilogue, to: Store) -> Operand:
        if epilogue.activation is not None:
            y = (
                F.gelu(y, approximate="tanh")
                if epilogue.activation == "gelu"
                else gated_reference("silu", y, None)
            )
        return _stored(y if epilogue.residual is None else epilogue.residual.added_to(y), to)

    def _qk_norm(self, name: str, x: Tensor, how: QKNorm, out: Any, first: int, joining: Joining) -> Tensor:
        y = how.applied_to(x, first)
        if out is None:
            return y
        put_tokens(out, y, first, joining.places)
        if joining.v is not None and joining.whole is not None:
            put_tokens(joining.whole, joining.v, first, joining.places)
        return out


def _stored(y: Tensor, to: Store) -> Operand:
    """For a site without codes."""
    if to.into is None:
        return Operand(y)
    to.into.values.narrow(2, to.column, y.shape[2]).copy_(y)
    return to.into


def clipped(x: Tensor) -> Tensor:
    """In place, as the stock blocks keep an FP16 stream finite."""
    return x.clamp_(-65504, 65504) if x.dtype == torch.float16 else x


def broadcast(first: Tensor, second: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """Two streams, with as many samples as stock code gives them when it broadcasts all these tensors."""
    batch = max([x.shape[0] for x in (first, second, *others)])
    if first.shape[0] == batch and second.shape[0] == batch:
        return first, second
    return first.expand(batch, -1, -1), second.expand(batch, -1, -1)


def _room_for(parts: list[Tensor], as_bytes: bool) -> Tensor:
    """For all `parts`, one after the other along tokens."""
    batch, _, width = parts[0].shape
    tokens = sum([part.shape[1] for part in parts])
    return parts[0].new_empty(batch, tokens, width, dtype=torch.uint8 if as_bytes else None)
