"""Launches sparse attention, stage by stage. `sparse_layout` defines the terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery.cuda import driver
from surgery.cuda.parameters import address
from surgery.errors import KernelError
from surgery.ops.attention import hopper, sparse_builds, triton_kernels, unfused_store
from surgery.ops.attention.problem import Problem
from surgery.ops.attention.sparse_builds import BUILDS, Build, Form
from surgery.ops.attention.sparse_layout import BLOCK, FEATURES, STEP, STEP_WORDS, Blocks, Layout
from surgery.ops.checks import aligned
from surgery.ops.records import Destination

# The layout's sizes that kernels take, under the same names.
_SIZES = (
    *(
        "has_lengths",
        "heads",
        "key_heads",
        "tokens",
        "start",
        "stop",
        "share",
        "slots",
        "ranked",
        "tile",
        "tiles",
    ),
    *("sparse_tiles", "tail_steps", "sparse_steps", "dense_steps", "plane_steps", "plane_blocks"),
)
# A node takes the smallest build of `split` that covers it in so many chunks.
_CHUNKS_OF_A_NODE = 8


class Pools(NamedTuple):
    """FP32 means. Those of the queries hold every factor of a score."""

    pooled_queries: Tensor  # [B, H, tiles, D]
    pooled: Tensor  # [B, K's heads, plane blocks, (K, V), D]


class Stages:
    """One checked problem's launches. `backend` is "hopper" or "triton"."""

    def __init__(
        self, problem: Problem, layout: Layout, backend: str, builds: Mapping[str, Build] = BUILDS
    ) -> None:
        self.problem, self.layout, self.builds = problem, layout, builds
        self.form = Form(
            problem.v.dtype, layout.head_dim, problem.kind == "fp8", layout.has_lengths, backend == "hopper"
        )
        self.sources = {"q": aligned(problem.q), "k": aligned(problem.k), "v": aligned(problem.whole_v())}
        self.known: dict[str, Any] = {name: int(getattr(layout, name)) for name in _SIZES}
        self.known |= {"scales": address(problem.scales), "lengths": address(problem.key_lengths)}
        self.known |= {"softmax_scale": layout.head_dim**-0.5}
        for name, x in self.sources.items():
            self.known |= self._strided(name, x)

    def run(self, out: Destination) -> None:
        order = self.order()
        blocks, pools = self.gather(order)
        self.attend(order, blocks, self.route(blocks, self.rank(blocks, pools)), out)

    def order(self) -> Tensor:
        """As `order_reference.order`."""
        layout = self.layout
        planes = layout.heads + layout.key_heads
        order = self._new(torch.int32, planes, layout.slots)
        spare = torch.empty_like(order) if layout.regroups else order
        self.start("raster", layout.slots // STEP, planes, order=order, spare=spare)
        if not layout.regroups:
            return order
        features, positions = self._features(planes), self._new(torch.float16, planes, layout.slots)
        for level in range(layout.levels):
            size = (layout.stop - layout.start >> level) / _CHUNKS_OF_A_NODE
            fitting = (name for name in ("split_small", "split_medium") if size <= self.builds[name].chunk)
            tensors = {"order": order, "spare": spare, "features": features, "positions": positions}
            self.start(next(fitting, "split_large"), 2**level, planes, level=level, **tensors)
            order, spare = spare, order
        return order

    def _features(self, planes: int) -> Tensor:
        layout, width = self.layout, self.layout.head_dim
        moments = {
            "covariances": self._new(torch.float32, planes, width, width),
            "means": self._new(torch.float32, planes, width),
        }
        basis = {
            "axes": self._new(torch.float16, planes, FEATURES, width),
            "shifts": self._new(torch.float32, planes, 2, FEATURES),
        }
        features = self._new(torch.float16, planes, layout.slots, FEATURES)
        self.start("moments", 1, planes, **moments)
        self.start("basis", 1, planes, **moments, **basis)
        chunks = -(-(layout.stop - layout.start) // self.builds["project"].chunk)
        self.start("project", planes, chunks, features=features, **basis)
        return features

    def gather(self, order: Tensor) -> tuple[Blocks, Pools]:
        """The tail's blocks are still to be written, by `rank`."""
        layout, width, splits = self.layout, self.layout.head_dim, triton_kernels.SPLITS.value
        heads, key_heads, count = layout.heads, layout.key_heads, layout.plane_blocks
        has_e4m3 = driver.capability(order.get_device()) >= 89
        blocks = Blocks(
            q_codes=self._new(torch.uint8, heads, layout.slots, width),
            q_scales=self._new(torch.float32, heads, layout.slots),
            k_codes=self._new(torch.uint8, key_heads, count, BLOCK, width),
            k_scales=self._new(torch.float32, key_heads, count),
            v_codes=self._new(torch.uint8 if has_e4m3 else self.form.dtype, key_heads, count, width, BLOCK),
            v_scales=self._new(torch.float32, key_heads, width),
        )
        pools = Pools(
            self._new(torch.float32, heads, layout.tiles, width),
            self._new(torch.float32, key_heads, count, 2, width),
        )
        tensors = {
            "order": order,
            "partials": self._new(torch.float32, key_heads, splits, 2, width),
            "key_means": self._new(torch.float32, key_heads, width),
            **blocks._asdict(),
            **pools._asdict(),
        }
        if not self.form.static:
            self.start("statistics", splits, key_heads, keys=layout.tokens, **tensors)
        self.start("totals", 1, key_heads, **tensors)
        self.start("gather_keys", layout.slots // BLOCK, key_heads, **tensors)
        self.start("gather_queries", layout.tiles, heads, **tensors)
        return blocks, pools

    def rank(self, blocks: Blocks, pools: Pools) -> Tensor:
        """As `sparse_reference.rank`."""
        layout = self.layout
        ranks = self._new(torch.float16, layout.heads, layout.tiles, layout.ranked)
        self.start(
            "rank",
            layout.ranked // BLOCK,
            layout.key_heads,
            ranks=ranks,
            **blocks._asdict(),
            **pools._asdict(),
        )
        return ranks

    def route(self, blocks: Blocks, ranks: Tensor) -> Tensor:
        layout = self.layout
        routes = self._new(torch.int32, layout.heads, layout.plane_steps, STEP_WORDS)
        self.start("route", layout.tiles, layout.heads, ranks=ranks, routes=routes, k_scales=blocks.k_scales)
        return routes

    def attend(self, order: Tensor, blocks: Blocks, routes: Tensor, out: Destination) -> None:
        if self.form.hopper:
            hopper.run_sparse(self.problem, self.layout, order, blocks, routes, out)
            return
        with unfused_store.values_for(self.problem, out) as y:
            if aligned(y) is not y:
                raise KernelError("Attention needs a result with 16-byte-aligned rows")
            fields = {"order": order, "routes": routes, **blocks._asdict(), **self._strided("out", y)}
            self.start(
                "attend", -(-self.layout.tokens // triton_kernels.QUERIES.value), self.layout.heads, **fields
            )

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.problem.q.new_empty((self.layout.batch, *shape), dtype=dtype)

    def _strided(self, name: str, x: Tensor) -> dict[str, int]:
        steps = {"batch": x.stride(0), "token": x.stride(1), "head": self.layout.head_dim}
        return {name: x.data_ptr()} | {f"{name}_{axis}": step for axis, step in steps.items()}

    def start(self, stage: str, x: int, y: int, /, **given: Any) -> None:
        """The kernel's parameters come by name from `given`, or from what is known of the problem."""
        build, values = self.builds[stage], self.known | given
        fields = {name: values[name] for name in build.kernel.arg_names if name.islower()}
        fields = {
            name: value.data_ptr() if isinstance(value, Tensor) else value for name, value in fields.items()
        }
        sparse_builds.loaded(self.problem.q.get_device(), build, self.form)(
            (x, y, self.layout.batch), **fields
        )
