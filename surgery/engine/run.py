"""The verbs that a block's function is written in. Each is a kernel; `Unfused` spells them out in PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.cuda.recording import call_on_replay
from surgery.engine.attention import KEY, QUERY, BoundAttention, Rope, attend_gathered
from surgery.engine.linear import Linear, finish
from surgery.engine.sites import BoundSite
from surgery.ops.attention import attention
from surgery.ops.attention.problem import Problem
from surgery.ops.norm import norm
from surgery.ops.qk import QKNorm, qk_norm
from surgery.ops.records import DENSE, PLAIN, Epilogue, Modulation, Operand, Residual, Store

Named = dict[str, Tensor]


class Run:
    """`to` is the site that a result goes to. A verb that multiplies takes `h` and its site."""

    def modulation(self, emb: Tensor, site: BoundSite) -> Modulation:
        """AdaLN's rows, from the conditioning vector."""
        table = site.table.get()
        return Modulation(site.linear.modulate(emb, table, True).view(-1, *table.shape))

    def norm(self, x: Tensor, rows: Modulation | None = None, *, to: BoundSite) -> Operand:
        how = to.norm(rows)
        return self.store(x, to=to) if how is None else norm(x, how, to.store())

    def store(self, x: Tensor, plus: Tensor | None = None, *, to: BoundSite) -> Operand:
        return self._finish(x, PLAIN if plus is None else Epilogue(None, Residual(plus)), to.store())

    def project(self, h: Operand, site: BoundSite) -> list[Tensor]:
        """The inputs of attention: a tensor for each of the stock linears, merged or not."""
        results: list[Tensor] = []
        for linear in site.projections.values():
            y = self._multiply(h, site, linear, PLAIN, DENSE).values
            results += y.split_with_sizes(linear.widths, 2) if len(linear.widths) > 1 else [y]
        return results

    def activate(self, h: Operand, site: BoundSite, *, to: BoundSite) -> Operand:
        """The site's linear, and the activation that produces `to`."""
        return self._multiply(h, site, site.linear, to.activation(), to.store())

    def output(
        self, h: Operand, site: BoundSite, stream: Tensor | None, rows: Modulation | None = None
    ) -> Tensor:
        """The linear that ends a branch, gated and added to `stream` if there is one."""
        return self._multiply(h, site, site.linear, site.branch(stream, rows), DENSE).values

    def join(
        self, y: Tensor, site: BoundSite, stream: Tensor | None, rows: Modulation | None = None
    ) -> Tensor:
        """The rest of `output`, where a module has run the linear."""
        return self._finish(y, site.branch(stream, rows), DENSE).values

    def queries(self, attn: BoundAttention, rope: Rope | None, **parts: Tensor) -> Tensor:
        """QK-norm and RoPE. Each keyword names a norm, and the parts follow each other along tokens."""
        return self._qk_norms(attn, QUERY, rope, parts, {}, None)

    def keys_and_values(
        self, attn: BoundAttention, rope: Rope | None, **parts: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Likewise for K. 16-bit attention needs V in one piece, so K's kernel copies it along."""
        keys, values = (
            {name: k for name, (k, _) in parts.items()},
            {name: v for name, (_, v) in parts.items()},
        )
        if attn.kind != "bf16" or len(parts) == 1:
            return self._qk_norms(attn, KEY, rope, keys, {}, None), list(values.values())
        whole = _room_for(list(values.values()), False)
        return self._qk_norms(attn, KEY, rope, keys, values, whole), [whole]

    def _qk_norms(
        self,
        attn: BoundAttention,
        role: int,
        rope: Rope | None,
        parts: Named,
        values: Named,
        whole: Tensor | None,
    ) -> Tensor:
        out: Any = _room_for(list(parts.values()), attn.kind == "fp8") if len(parts) > 1 else None
        first = 0
        for name, x in parts.items():
            out = self._qk_norm(name, x, attn.qk_norm(name, role, rope), out, first, values.get(name), whole)
            first += x.shape[1]
        return out

    def attention(
        self, attn: BoundAttention, q: Tensor, k: Tensor, values: list[Tensor], *, to: BoundSite | None = None
    ) -> Operand:
        store, exchange = DENSE if to is None else to.store(), attn.exchange
        if attn.kind == "bf16" and not (attn.own_16bit and attn.mask is None):
            y = call_on_replay(attn.stock, q, k, values[0], attn.head_dim, attn.mask, exchange)
            return self._finish(y, PLAIN, store)
        more = values[1] if len(values) > 1 else None
        problem = Problem(
            q, k, values[0], attn.head_dim, attn.kind, more, attn.static_scales(), None, attn.sparsity
        )
        if exchange is None or exchange.ranks == 1:
            return attention(problem, store)
        q, k, v = exchange.split_heads(attn.head_dim, q, k, problem.whole_v())
        y = attend_gathered(problem._replace(q=q, k=k, v=v, more_v=None), attn.interleaving)
        return self._finish(exchange.split_tokens(y), PLAIN, store)

    def _multiply(
        self, h: Operand, site: BoundSite, linear: Linear, epilogue: Epilogue, to: Store
    ) -> Operand:
        return linear(h, epilogue, to)

    def _finish(self, y: Tensor, epilogue: Epilogue, to: Store) -> Operand:
        return finish(y, epilogue, to)

    def _qk_norm(self, name: str, x: Tensor, how: QKNorm, out: Any, first: int, v: Any, v_out: Any) -> Tensor:
        """Writes `out` from token `first` on, or else a new tensor, and returns it."""
        out = _room_for([x], how.scales is not None) if out is None else out
        qk_norm(x, how, out, first, v, v_out)
        return out


class Unfused(Run):
    """`fuse=False`. Its sites store no codes, so each packed linear quantizes its own input."""

    def modulation(self, emb: Tensor, site: BoundSite) -> Modulation:
        table = site.table.get()
        return Modulation(site.linear.modulate(F.silu(emb), table, False).view(-1, *table.shape))

    def norm(self, x: Tensor, rows: Modulation | None = None, *, to: BoundSite) -> Operand:
        how = to.norm(rows)
        return Operand(x if how is None else how.applied_to(x))

    def _multiply(
        self, h: Operand, site: BoundSite, linear: Linear, epilogue: Epilogue, to: Store
    ) -> Operand:
        return self._finish(linear(h).values, epilogue, to)

    def _finish(self, y: Tensor, epilogue: Epilogue, to: Store) -> Operand:
        if epilogue.activation is not None:
            y = F.gelu(y, approximate="tanh")
        if epilogue.residual is not None:
            y = epilogue.residual.added_to(y)
        if to.into is None:
            return Operand(y)
        to.into.values.narrow(2, to.column, y.shape[2]).copy_(y)
        return to.into

    def _qk_norm(self, name: str, x: Tensor, how: QKNorm, out: Any, first: int, v: Any, v_out: Any) -> Tensor:
        y = how.applied_to(x, first)
        if out is None:
            return y
        out.narrow(1, first, x.shape[1]).copy_(y)
        if v is not None and v_out is not None:
            v_out.narrow(1, first, x.shape[1]).copy_(v)
        return out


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
