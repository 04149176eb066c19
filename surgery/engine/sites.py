"""A site, bound: how its activation is produced and stored, and the linears that read it."""

from typing import Any, NamedTuple

from torch import Tensor

from surgery.checkpoint.descriptors import Producer, Site
from surgery.engine.linear import Linear
from surgery.ops.norm import Norm
from surgery.ops.records import DENSE, PLAIN, Epilogue, Modulation, Operand, Residual, Store


class Entry(NamedTuple):
    """A tensor by its place in a module's table, so that it may move between calls."""

    table: dict[str, Any]
    name: str

    def get(self) -> Tensor:
        return self.table[self.name]


class Affine(NamedTuple):
    """A norm module's own tensors, by name, and what it adds to its weight."""

    tensors: dict[str, Any]
    offset: int = 0

    def norm(
        self, how: Producer, rows: Modulation | None, shift: int | None, scale: int | None, **steps: Any
    ) -> Norm:
        assert how.eps is not None
        weight, bias = self.tensors.get("weight"), self.tensors.get("bias")
        rows = None if scale is None else rows
        return Norm(how.kind, how.eps, weight, bias, rows, shift, scale or 0, self.offset, **steps)


class BoundSite(NamedTuple):
    descriptor: Site
    width: int
    projections: dict[str, Linear]  # the consumers whose results go into attention or a gate, by name
    linear: Any  # the other consumer, if there is one
    codes: tuple[str, float] | None  # their format and factor, if a consumer reads them
    dense: bool
    scale: Entry | None  # None: the producer computes one for each token
    table: Any  # an `Entry`, if the producer names one
    affine: Affine
    branch_affine: Affine
    into: Operand | None = None
    column: int = 0

    def store(self) -> Store:
        if self.codes is None:
            return DENSE if self.into is None else Store(into=self.into, column=self.column)
        scale = None if self.scale is None else self.scale.get()
        return Store(self.codes[0], scale, self.codes[1], self.dense, self.into, self.column)

    def side_by_side(self, x: Tensor, left: int, right: int) -> tuple["BoundSite", "BoundSite"]:
        """For two producers that fill `left` and `right` columns of one operand, with `x`'s rows."""
        both = self.store().allocate(x, (*x.shape[:2], left + right), x.dtype).operand
        return BoundSite(*self[:-2], both, 0), BoundSite(*self[:-2], both, left)

    def modulation(self, values: Tensor) -> Modulation:
        """For a block whose rows come from outside: `values`, plus any table that the descriptor names."""
        return Modulation(values, None if self.table is None else self.table.get())

    def norm(self, rows: Modulation | None) -> Norm | None:
        """None if the producer only passes its input on."""
        how = self.descriptor.producer
        if how.eps is None or how.kind == "identity":
            return None
        adds_one = how.scale is not None and how.table is None
        return self.affine.norm(how, rows, how.shift, how.scale, scale_offset=int(adds_one))

    def activation(self) -> Epilogue:
        """That of the linear before this site."""
        return Epilogue(self.descriptor.producer.kind.removeprefix("attention_"))

    def branch(self, stream: Tensor | None, rows: Modulation | None) -> Epilogue:
        """The epilogue by which this site's consumer joins `stream`."""
        if stream is None:
            return PLAIN
        branch = self.descriptor.branch
        assert branch is not None
        gated = () if branch.gate is None else (rows, branch.gate, branch.squash)
        return Epilogue(None, Residual(stream, *gated))

    def branch_norm(self, stream: Tensor | None, rows: Modulation | None) -> Norm | None:
        """What joins `stream` in place of `branch`, if the consumer's output has a norm."""
        branch = self.descriptor.branch
        if stream is None or branch is None or branch.norm is None:
            return None
        return self.branch_affine.norm(
            branch.norm, rows, None, branch.gate, squash=branch.squash, stream=stream
        )


def needs_variants(site: Site) -> bool:
    """Whether it is of a kind that the self-test of every model does not cover."""
    how = site.producer
    return how.kind in ("rms_norm", "swiglu", "gated_attention") or (
        how.scale is not None and how.table is None
    )


def can_quantize(site: Site) -> bool:
    """Whether the producer has a static scale, or sees the whole rows from which to compute theirs."""
    return site.scale is not None or site.producer.kind in (
        "layer_norm",
        "rms_norm",
        "identity",
        "gated_attention",
    )
