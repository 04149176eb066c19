"""What the descriptors say of one fused module, and what stood inside it when it was loaded."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from surgery.checkpoint.descriptors import Layer, Site
from surgery.runtime.hooks import is_watched
from surgery.torch_private import children, parameters


class Layout(NamedTuple):
    """All names are paths from the module, so that equal blocks share their compiled code."""

    sites: tuple[Site, ...]
    merged: dict[str, tuple[str, ...]]  # a merged layer's slices
    attentions: dict[
        str, str
    ]  # by their names in the block. In an attention module's own layout the path is "".
    # The modules whose work the fused function does, and their settings. Linears are looked up when binding.
    skipped: dict[str, nn.Module]
    settings: dict[str, dict[str, Any]]
    members: dict[str, list[str]]

    def disturbance(self, root: nn.Module) -> str:
        """Why the stock `forward` has to run; empty if it need not."""
        for path, module in self.skipped.items():
            if find(root, path) is not module or (path not in self.attentions and is_watched(module)):
                return f"{path} is hooked or replaced"
        for path, settings in self.settings.items():
            module = find(root, path)
            if path and path not in self.attentions and _members_of(module) != self.members[path]:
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
    root: nn.Module, name: str, sites: Iterable[Site], layers: Iterable[Layer], attentions: dict[str, str]
) -> Layout:
    """`name` is the module's own in the model. Whatever `sites` name outside it is left out."""

    def inside(*paths: str | None) -> tuple[str, ...]:
        return tuple(path.removeprefix(f"{name}.") for path in paths if path and path.startswith(f"{name}."))

    def local(path: str | None) -> str | None:
        return next(iter(inside(path)), None)

    own = tuple(
        dataclasses.replace(
            site,
            block="",
            producer=dataclasses.replace(
                site.producer, module=local(site.producer.module), table=local(site.producer.table)
            ),
            consumers=inside(*site.consumers),
            fused=inside(*site.fused),
            scale=local(site.scale),
            reason=site.reason.replace(f"{site.block}.", ""),
        )
        for site in sites
        if inside(*site.consumers)
    )
    merged = {
        path: inside(*(s.name for s in layer.segments))
        for layer in layers
        if len(layer.segments) > 1
        for path in inside(layer.name)
    }
    # An attention module inside a block answers for its own parts.
    apart = tuple(f"{path}." for path in attentions.values() if path)
    modules = {
        path: m
        for path, m in root.named_modules()
        if not isinstance(m, nn.Linear) and not path.startswith(apart)
    }
    settings = {path: settings_of(module) for path, module in modules.items()}
    members = {path: _members_of(module) for path, module in modules.items()}
    return Layout(
        own, merged, attentions, {path: m for path, m in modules.items() if path}, settings, members
    )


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
