"""One GEMM as the GPU back ends see it: operands that the tensor cores multiply, and an epilogue."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from surgery import formats


class Product(NamedTuple):
    """`factor x alpha x (x @ w.T) + bias`. Both matrices have 16-byte-aligned rows."""

    operands: str  # "dense" (16 bits), "e4m3" or "nvfp4"
    x: Tensor  # [M, K]; NVFP4 has K/2 bytes a row
    w: Tensor  # [N, K or more]
    alpha: Tensor | None  # int32 [segments]; None if it was folded into `w`
    segments: int  # 1 if the first alpha serves all rows
    bias: Tensor | None
    factor: float = 1.0
    x_scales: Tensor | None = None
    w_scales: Tensor | None = None

    def addresses(self, epilogue: "Epilogue") -> list[int]:
        """What a prepared launch takes; 0 stands for no tensor."""
        tensors = (
            self.x, self.w, self.x_scales, self.w_scales,
            epilogue.dense, epilogue.codes, epilogue.block_scales,
            self.alpha, self.bias, epilogue.scale, epilogue.residual, epilogue.modulation, epilogue.table,
        )  # fmt: skip
        factors = (epilogue.low, epilogue.up) if epilogue.rank else ()
        return [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *factors)]

    def segment(self, index: int) -> "Product":
        """The product for one alpha, with N padded to a multiple of 16."""
        rows = self.w.shape[0] // self.segments
        start, stop = index * rows, (index + 1) * rows
        w, scales = self.w[start:stop], self.w_scales
        bias = None if self.bias is None else self.bias[start:stop]
        if padding := -rows % 16:
            w = F.pad(w, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))
        if scales is not None and rows % formats.TILE_ROWS:
            scales = formats.swizzle(formats.unswizzle(scales)[start:stop])
        elif scales is not None:
            scales = scales[start:stop]
        alpha = None if self.alpha is None else self.alpha[index : index + 1]
        return self._replace(w=w, alpha=alpha, segments=1, bias=bias, w_scales=scales)


class Epilogue(NamedTuple):
    """What happens to the rounded product, and where it goes. `gemm.linear` describes the fields."""

    gelu: bool = False
    residual: Tensor | None = None
    modulation: Tensor | None = None
    table: Tensor | None = None
    gate: int | None = None
    dense: Tensor | None = None
    codes: Tensor | None = None
    block_scales: Tensor | None = None
    scale: Tensor | None = None
    factor: float = 1.0
    column: int = 0
    low: Tensor | None = None  # `LowRank`'s, which joins the product before it is rounded
    up: Tensor | None = None

    @property
    def store(self) -> tuple[Any, ...]:
        return self.dense, self.codes, self.block_scales, self.scale, self.factor, self.column

    @property
    def rank(self) -> int:
        return 0 if self.up is None else self.up.shape[1]

    @property
    def parts(self) -> int:
        return 1 if self.low is None else self.low.shape[2] // self.rank

    @property
    def format(self) -> str | None:
        if self.codes is None:
            return None
        return "e4m3" if self.block_scales is None else "nvfp4"

    @property
    def plain(self) -> bool:
        return not self.gelu and self.residual is None and self.codes is None
