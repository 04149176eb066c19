"""What the descriptors say of one fused module, and what stood inside it when it was loaded."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from surgery.checkpoint.descriptors import Layer, Producer, Site
from surgery.runtime.hooks import is_watched
from surgery.torch_private import children, parameters


class Layout(NamedTuple):
    """All names are paths from the module, so that equal blocks share their compiled code."""

    sites: tuple[Site, ...]
    widths: dict[str, int]  # by role
    merged: dict[str, Layer]  # those whose segments' linears are slices
    # By their names in the block. In an attention module's own layout the path is "".
    attentions: dict[str, str]
    # Those of them that have a function and a layout of their own. Any other is a part of the block.
    standalone: tuple[str, ...]
    processors: tuple[type, ...]  # the stock ones
    # The modules whose work the fused function does, and their settings. Linears are looked up when binding.
    skipped: dict[str, nn.Module]
    settings: dict[str, dict[str, Any]]
    members: dict[str, list[str]]
    # Why the stock `forward` always has to run, and why it has to on a GPU.
    drift: str = ""
    unfit: str = ""

    def disturbance(self, root: nn.Module) -> str:
        """Why the stock `forward` has to run; empty if it need not."""
        for path, module in self.skipped.items():
            if find(root, path) is not module or (path not in self.standalone and is_watched(module)):
                return f"{path} is hooked or replaced"
        for path, settings in self.settings.items():
            module = find(root, path)
            if path and path not in self.standalone and _members_of(module) != self.members[path]:
                return f"{path} has gained or lost a module or a parameter"
            for name, value in settings.items():
                if getattr(module, name, None) != value:
                    return f"{path}.{name} has changed".removeprefix(".")
        return ""


def find(root: nn.Module, path: str) -> Any:
    """The module that stands at `path` now, or None."""
    module: Any = root
    for name in path.split(".") if path else ():
        module = None if module is None else children(module).get(name)
    return module


def layout_of(
    root: nn.Module,
    name: str,
    sites: Iterable[Site],
    layers: Iterable[Layer],
    attentions: dict[str, str],
    standalone: tuple[str, ...],
    processors: tuple[type, ...],
) -> Layout:
    """`name` is the module's own in the model. Whatever `sites` name outside it is left out."""

    def inside(*paths: str | None) -> tuple[str, ...]:
        return tuple(path.removeprefix(f"{name}.") for path in paths if path and path.startswith(f"{name}."))

    def local(path: str | None) -> str | None:
        return next(iter(inside(path)), None)

    def local_norm(norm: Producer) -> Producer:
        return replace(norm, module=local(norm.module), table=local(norm.table))

    own = tuple(
        replace(
            site,
            block="",
            producer=local_norm(site.producer),
            branch=site.branch
            and replace(site.branch, norm=site.branch.norm and local_norm(site.branch.norm)),
            consumers=inside(*site.consumers),
            fused=inside(*site.fused),
            scale=local(site.scale),
            reason=site.reason.replace(f"{site.block}.", ""),
        )
        for site in sites
        if inside(*site.consumers)
    )
    merged = {
        path: replace(
            layer, name=path, segments=tuple(replace(s, name=inside(s.name)[0]) for s in layer.segments)
        )
        for layer in layers
        if layer.name != layer.segments[0].name
        for path in inside(layer.name)
    }
    apart = tuple(f"{path}." for path in standalone)
    modules = {
        path: m
        for path, m in root.named_modules()
        if not isinstance(m, nn.Linear) and not path.startswith(apart)
    }
    settings = {path: settings_of(module) for path, module in modules.items()}
    for norm in norms_of(own):
        settings[str(norm.module)]["eps"] = norm.eps
    members = {path: _members_of(module) for path, module in modules.items()}
    skipped = {path: m for path, m in modules.items() if path}
    widths = {site.role: find(root, site.consumers[0]).in_features for site in own}
    return Layout(own, widths, merged, attentions, standalone, processors, skipped, settings, members)


def norms_of(sites: Iterable[Site]) -> list[Producer]:
    """Those that stand for a module, at a site or at the end of its branch."""
    producers = [each for site in sites for each in (site.producer, site.branch and site.branch.norm)]
    return [producer for producer in producers if producer and producer.module is not None]


def _members_of(module: nn.Module) -> list[str]:
    return [
        name for table in (children(module), parameters(module)) for name in table if table[name] is not None
    ]


def settings_of(module: nn.Module) -> dict[str, Any]:
    """A QK-norm's eps is read when binding."""
    free = ("training", "eps") if isinstance(module, nn.RMSNorm) else ("training",)
    scalars = {
        name: value for name, value in vars(module).items() if isinstance(value, bool | int | float | str)
    }
    return {name: value for name, value in scalars.items() if name[0] != "_" and name not in free}
