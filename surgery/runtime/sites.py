"""A block's sites at run time: in which forms each producer has to write its activation."""

from typing import Any

from torch import nn

from surgery.checkpoint import descriptors
from surgery.ops.operand import DENSE, Store
from surgery.options import Options
from surgery.runtime.hooks import Parts, any_replaced, find_slot
from surgery.runtime.linear import PackedLinear, unloaded
from surgery.runtime.replay import Replayer
from surgery.runtime.state import Runtime


class Site:
    def __init__(self, block: nn.Module, descriptor: descriptors.Site) -> None:
        def local(name: str) -> str:
            return name.removeprefix(descriptor.block + ".")

        self.descriptor = descriptor
        self.scale = None if descriptor.scale is None else local(descriptor.scale)
        self.fused: tuple[Any, ...] = tuple(block.get_submodule(local(name)) for name in descriptor.fused)
        ports = [segment.name for linear in self.fused for segment in linear.layer.segments]
        self.slots = tuple(
            find_slot(block, local(name)) for name in dict.fromkeys([*descriptor.fused, *ports])
        )
        self.readers: tuple[PackedLinear, ...] = ()  # those of `fused` that the options let it serve
        self.serves_all = False

    def configure(self, options: Options) -> None:
        self.readers = self.fused if options.share_quantization else self.fused[:1]
        if not options.fuse or self.scale is None:
            self.readers = ()
        self.serves_all = len(self.readers) == len(self.descriptor.consumers)
        for linear in self.fused:
            linear.reads_codes = linear in self.readers


class FusedBlock(nn.Module):
    """What the Wan and FLUX blocks share. Each is made from a stock block whose linears are swapped.

    They keep the stock class names, by which diffusers finds the blocks to compile and not to split.
    """

    stream: str  # as `Options.fuses_gelu` names it
    attentions: tuple[str, ...]

    runtime: Runtime
    parts: Parts
    sites: dict[str, Site]
    replayer: Replayer

    @classmethod
    def adopt(cls, block: Any, runtime: Runtime, sites: list[descriptors.Site]) -> None:
        block.__class__ = cls
        block.runtime = runtime
        block.replayer = Replayer()
        block.swap_parts()
        block.parts = Parts(block, apart=cls.attentions)
        block.sites = {site.role: Site(block, site) for site in sites}
        for site in block.sites.values():
            if site.scale is not None:
                block.register_parameter(site.scale, unloaded(1))

    def swap_parts(self) -> None:
        """Replaces the children and tensors that the fused `forward` needs in another form."""
        raise NotImplementedError

    def compute(self, *args: Any) -> Any:
        """`forward` without gradients, and with its arguments in order."""
        raise NotImplementedError

    def store(self, role: str, activations: str, dense: bool = False) -> Store:
        """Codes for the consumers that the site serves; dense values for the others and for adapters."""
        site = self.sites[role]
        if not site.readers:
            return DENSE
        form, factor = site.readers[0].input_format(activations)
        if form is None:
            return DENSE
        dense = dense or not site.serves_all or any_replaced(site.slots)
        return Store(form, self._parameters[site.scale], factor, dense)  # type: ignore[index]
