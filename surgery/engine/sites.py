"""A site, bound: how its activation is produced and stored, and the linears that read it."""

from typing import Any, NamedTuple

from torch import Tensor

from surgery.checkpoint.descriptors import Site
from surgery.engine.linear import Linear
from surgery.ops.norm import Norm
from surgery.ops.records import DENSE, PLAIN, Epilogue, Modulation, Operand, Residual, Store


class Entry(NamedTuple):
    """A tensor by its place in a module's table, so that it may move between calls."""

    table: dict[str, Any]
    name: str

    def get(self) -> Tensor:
        return self.table[self.name]


class BoundSite(NamedTuple):
    descriptor: Site
    projections: dict[str, Linear]  # the consumers whose results go into attention, by name
    linear: Any  # the other consumer, if there is one
    codes: tuple[str, float] | None  # their format and factor, if a consumer reads them
    dense: bool
    scale: Entry | None  # None: the producer computes one for each token
    table: Any  # an `Entry`, if the producer names one
    affine: dict[str, Any]  # the norm's own tensors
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
        """For a block whose rows come from outside: `values`, plus the table that the descriptor names."""
        return Modulation(values, self.table.get())

    def norm(self, rows: Modulation | None) -> Norm | None:
        """None if the producer only passes its input on."""
        how = self.descriptor.producer
        if how.eps is None or how.kind == "identity":
            return None
        weight, bias = self.affine.get("weight"), self.affine.get("bias")
        if how.shift is None or how.scale is None:
            return Norm(how.kind, how.eps, weight, bias)
        return Norm(how.kind, how.eps, weight, bias, rows, how.shift, how.scale)

    def activation(self) -> Epilogue:
        """That of the linear before this site."""
        return Epilogue(self.descriptor.producer.kind.removeprefix("attention_"))

    def branch(self, stream: Tensor | None, rows: Modulation | None) -> Epilogue:
        """The epilogue by which this site's consumer joins `stream`."""
        if stream is None:
            return PLAIN
        assert self.descriptor.branch is not None
        gate = self.descriptor.branch.gate
        return Epilogue(None, Residual(stream) if gate is None else Residual(stream, rows, gate))


def can_quantize(site: Site) -> bool:
    """Whether the producer has a static scale, or sees the whole rows from which to compute theirs."""
    return site.scale is not None or site.producer.kind in ("layer_norm", "rms_norm", "identity")


def unsupported(site: Site) -> str | None:
    """What the format can say of a site, but no kernel of this version computes."""
    producer, branch = site.producer, site.branch
    if producer.kind.endswith("swiglu"):
        return "SwiGLU"
    if (producer.shift is None) != (producer.scale is None) or (
        producer.scale is not None and not producer.table
    ):
        return "modulation without a shift, a scale or a table"
    if branch is not None and (branch.squash or branch.norm):
        return "a branch with a norm or a squashed gate"
    return None
