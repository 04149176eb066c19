"""A convolution's result, on its way to the kernel that adds its bias and its residual."""

from typing import Self

from torch import Tensor

from surgery.ops import pixels
from surgery.ops.pixels import selftest
from surgery.ops.pixels.records import GroupNorm, Sum, Transform


class Activation:
    """A reader that is told to `keep` the sum also stores it, in place if it can, and drops the terms."""

    def __init__(
        self, values: Tensor, bias: Tensor | None = None, folded: bool = False, padding: int = 0
    ) -> None:
        self.terms = Sum(values, bias, folded=folded, padding=padding)

    def plus(self, residual: Tensor, spread: int = 0) -> Self:
        self.terms = self.terms._replace(residual=residual, spread=spread)
        return self

    def values(self) -> Tensor:
        """The sum. It takes a pass of its own, unless a reader has kept it."""
        if not self._is_added():
            self.terms = Sum(self.transform(Transform()))
        return self.terms.values

    def transform(self, how: Transform, keep: bool = False) -> Tensor:
        self._test_transform()
        terms, total = self._take(keep)
        return pixels.transform(terms, how, total)

    def transform_after(self, past: Tensor | None, how: Transform, keep: bool) -> tuple[Tensor, Tensor]:
        self._test_transform()
        terms, total = self._take(keep)
        return pixels.transform_after(past, terms, how, total)

    def group_statistics(self, norm: GroupNorm) -> Transform:
        """Keeps the sum if that spares the next reader a second tensor."""
        terms, total = self._take(self.terms.folded or self.terms.residual is not None)
        if terms.values.is_cuda:
            selftest.statistics_kernels(terms.values.device, terms.values.dtype, terms.shape[4], norm.groups)
        return pixels.group_statistics(terms, norm, total)

    def _is_added(self) -> bool:
        return self.terms.bias is None and self.terms.residual is None and self._has_its_shape()

    def _has_its_shape(self) -> bool:
        return not (self.terms.folded or self.terms.padding)

    def _take(self, keep: bool) -> tuple[Sum, Tensor | None]:
        terms = self.terms
        if not keep or self._is_added():
            return terms, None
        self.terms = Sum(terms.values if self._has_its_shape() else terms.values.new_empty(terms.shape))
        return terms, self.terms.values

    def _test_transform(self) -> None:
        values, _, residual, _, spread, padding = self.terms
        if values.is_cuda:
            source = residual.shape[4] if residual is not None and spread else 0
            selftest.transform_kernel(
                values.device, values.dtype, self.terms.shape[4], spread, source, padding
            )
