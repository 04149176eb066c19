"""The ways to run a checked GEMM: one kernel of ours, or a plain product and then the epilogue's kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from surgery.cuda.launch import Launched
from surgery.cuda.recording import call_on_replay
from surgery.ops.activation import activation
from surgery.ops.gemm import cublas, hopper, triton
from surgery.ops.gemm.problem import Call, Product, product_of
from surgery.ops.records import PLAIN, Destination, Store


class Method(NamedTuple):
    route: str
    tiling: hopper.Tiling | triton.Tiling | None  # None: the library
    fused: bool  # the product's kernel also does the low-rank term, the epilogue and the store
    packed: bool = False  # it also expands the NVFP4 weight

    @property
    def name(self) -> str:
        return "cublas" if self.tiling is None else self.tiling.name + ", packed" * self.packed

    def run(self, call: Call) -> Launched | None:
        product = product_of(call, self.route, fold_scale=self.tiling is None, packed=self.packed)
        if self.fused and self.tiling is not None and self.tiling.can_finish(call):
            return self.tiling.launch(product, call)
        out, columns = call.out, product.w.shape[0]
        rows = columns // product.segments
        finished = call.epilogue.activation is None and call.epilogue.residual is None and out.codes is None
        if rows % 16:  # which no back end takes
            parts = [
                self._product(call, product.segment(index))[..., :rows] for index in range(product.segments)
            ]
            y = torch.cat(parts, 2)
        else:
            whole = finished and out.dense is not None and out.dense.shape[2] == columns
            y = self._product(call, product, out.dense if whole else None)
        if call.low_rank is not None:
            call.low_rank.add_to(y)
        if not finished:
            activation(y, Store(into=out.operand, column=out.column), call.epilogue)
        elif out.dense is not None and y is not out.dense:
            out.dense[..., out.column : out.column + columns].copy_(y)
        return None

    def _product(self, call: Call, product: Product, y: Tensor | None = None) -> Tensor:
        if y is None:
            y = product.x.new_empty((*call.x.data.shape[:2], product.w.shape[0]), dtype=call.dtype)
        if self.tiling is None:
            call_on_replay(cublas.run, product, y.view(-1, y.shape[2]))
        else:
            self.tiling.launch(product, call._replace(low_rank=None, epilogue=PLAIN, out=Destination(y)))
        return y
