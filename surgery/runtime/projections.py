"""Calls a block's linears, whatever stands in their place now: packed, dense, or wrapped by an adapter."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from surgery import formats
from surgery.errors import OptionError
from surgery.ops.operand import Modulation, Operand, Store
from surgery.runtime import lora
from surgery.runtime.hooks import any_replaced, find_slot, is_watched
from surgery.runtime.linear import PackedLinear, Port
from surgery.runtime.producers import NOTHING, Epilogue, dense, finish


def project(fuse: bool, linear: Any, x: Operand, epilogue: Epilogue = NOTHING) -> Operand:
    if type(linear) is PackedLinear:
        return linear(x, epilogue)
    source = dense(x)
    terms = lora.terms(linear, source.dtype)
    if terms is None:
        return finish(fuse, linear(source), epilogue)
    if not terms:
        return project(fuse, linear.base_layer, x, epilogue)
    if _takes_factors(linear.base_layer) and (low_rank := lora.factors(source, [terms])) is not None:
        return linear.base_layer(x, epilogue, low_rank=low_rank)
    y = dense(project(fuse, linear.base_layer, x)).contiguous()
    lora.add_terms(y, source, terms)
    return finish(fuse, y, epilogue)


def _takes_factors(linear: Any) -> bool:
    return type(linear) is PackedLinear and not linear.layer.rank


def feed_forward(
    fuse: bool, mlp: Any, x: Operand, store: Store, residual: Tensor, modulation: Modulation, gate: int
) -> Tensor:
    """`residual + down(GELU(up(x))) x row[gate]` for a diffusers `FeedForward`."""
    net = mlp._modules["net"]._modules
    hidden = project(fuse, net["0"]._modules["proj"], x, Epilogue(True, store))
    return dense(
        project(fuse, net["2"], hidden, Epilogue(residual=residual, modulation=modulation, gate=gate))
    )


def modulate(linear: Any, emb: Tensor, offset: Tensor) -> Tensor:
    """AdaLN's `linear(silu(emb)) + offset`, as FP32 `[B, N]`."""
    if type(linear) is PackedLinear:
        return linear(emb, offset=offset)
    terms = lora.terms(linear, emb.dtype)
    if terms is None:
        return linear(F.silu(emb)) + formats.from_bits(offset).flatten()
    rows = modulate(linear.base_layer, emb, offset)
    lora.add_terms(rows, F.silu(emb), terms)
    return rows


class Group:
    """The linears of an attention module that read one input: one GEMM, if they were merged."""

    def __init__(self, attention: nn.Module, merged: str, members: tuple[str, ...]) -> None:
        self.children: dict[str, Any] = attention._modules
        self.members = members
        self.merged = merged if merged in self.children else None
        self.ports = tuple(find_slot(attention, name) for name in members) if self.merged else ()

    def __call__(self, fuse: bool, x: Operand) -> Any:
        if self.merged is None:
            return [dense(project(fuse, self.children[name], x)) for name in self.members]
        merged = self.children[self.merged]
        if any_replaced(self.ports) or "forward" in self.ports[0][2].__dict__:
            return self._through_ports(fuse, merged, x)
        return dense(project(fuse, merged, x)).chunk(len(self.members), 2)

    def _through_ports(self, fuse: bool, merged: Any, x: Operand) -> list[Tensor]:
        width: Any = self.ports[0][2].out_features
        modules = [self.children[name] for name in self.members]
        found = [
            None if type(module) is Port else lora.terms(module, dense(x).dtype, index * width)
            for index, module in enumerate(modules)
        ]
        if all(found) and _takes_factors(merged) and (low_rank := lora.factors(dense(x), found)) is not None:
            y = dense(merged(x, low_rank=low_rank))
        else:
            y = dense(project(fuse, merged, x))
            if any(found):
                lora.add_terms(y, dense(x), [term for terms in found if terms for term in terms])
        parts = list(y.chunk(len(modules), 2))
        for index, (module, terms, (_, _, port)) in enumerate(zip(modules, found, self.ports, strict=True)):
            if terms is not None:
                module = module.base_layer
            wraps_port = getattr(module, "base_layer", None) is port and not is_watched(module)
            if module is not port and not wraps_port:
                parts[index] = module(dense(x))
            elif wraps_port or "forward" in port.__dict__:  # prefetching expects every linear to be called
                parts[index] = module(x.dense, product=parts[index])
        return parts

    def require_ports(self) -> None:
        """A stock processor calls the ports, and would miss an adapter on the merged layer."""
        if self.merged is not None and type(self.children[self.merged]) is not PackedLinear:
            raise OptionError(
                f"An adapter on the merged layer {self.merged} cannot be combined with another attention "
                f"processor or with hooks inside attention. Target {', '.join(self.members)} instead."
            )
