"""The `quantization_config` of a re-packed transformer. Blocks with equal descriptors share one entry."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from surgery.checkpoint.descriptors import Attention, Layer, Plan, Producer, Site
from surgery.checkpoint.files import hashing
from surgery.checkpoint.model.names import block_of, full_name, relative_name

Rename = Callable[[str], str]


@dataclass(frozen=True)
class Origin:
    """Where a re-packed transformer came from."""

    layout: str
    headers: str  # a checksum of the source's tensor names, dtypes and shapes
    algorithm: str | None = None
    modelopt: str | None = None
    repo_id: str | None = None
    revision: str | None = None
    component: str | None = None
    repaired_scales: int = 0


@dataclass(frozen=True)
class Checksums:
    descriptors: str
    identity: str
    quick: dict[str, str]
    full: dict[str, str]


@dataclass(frozen=True)
class LikeBlocks:
    """Descriptors that hold for each of `blocks`, with names relative to the block."""

    blocks: tuple[str, ...]
    layers: tuple[Layer, ...]
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class Config:
    quant_method: str
    format_version: int  # the file's, even once it has been migrated
    min_reader: str
    model_class: str
    family: str | None
    source: Origin
    architecture: dict[str, Any]
    blocks: tuple[str, ...]
    groups: tuple[LikeBlocks, ...]
    checksums: Checksums
    layers: tuple[Layer, ...] = ()  # those outside the blocks
    sites: tuple[Site, ...] = ()  # likewise
    attention: dict[str, tuple[float, float, float]] = field(default_factory=dict)

    def plan(self) -> Plan:
        groups = {block: group for group in self.groups for block in group.blocks}
        layers, sites = list(self.layers), list(self.sites)
        for block in self.blocks:
            rename = partial(full_name, block)
            layers += [_rename_layer(layer, rename) for layer in groups[block].layers]
            sites += [_rename_site(site, block, rename) for site in groups[block].sites]
        order = {block: position for position, block in enumerate(self.blocks)}
        names = sorted(self.attention, key=lambda name: (order.get(block_of(name, order), -1), name))
        attention = tuple(Attention(name, self.attention[name]) for name in names)
        return Plan(self.model_class, self.family, self.blocks, tuple(layers), tuple(sites), attention)

    def descriptors_checksum(self) -> str:
        keys = ("model_class", "family", "architecture", "blocks", "groups", "layers", "sites", "attention")
        return checksum_of_fields(self, keys)

    def sealed(self) -> "Config":
        """With the checksum that its descriptors have now."""
        return replace(self, checksums=replace(self.checksums, descriptors=self.descriptors_checksum()))

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


def checksum_of_fields(record: object, keys: tuple[str, ...]) -> str:
    entries = plain(record)
    return hashing.of_json({key: entries.get(key) for key in keys})


def plain(value: Any) -> Any:
    """JSON data, without the fields that have their default."""
    if dataclasses.is_dataclass(value):
        pairs = ((f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value))
        return {name: plain(item) for name, item, default in pairs if item != default}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def group_blocks(plan: Plan) -> tuple[LikeBlocks, ...]:
    """The descriptors inside the blocks, each different set once."""
    layers: dict[str, list[Layer]] = {block: [] for block in plan.blocks}
    sites: dict[str, list[Site]] = {block: [] for block in plan.blocks}
    for layer in plan.layers:
        if block := block_of(layer.name, layers):
            layers[block].append(_rename_layer(layer, partial(relative_name, block)))
    for site in plan.sites:
        if site.block:
            sites[site.block].append(_rename_site(site, "", partial(relative_name, site.block)))
    alike: dict[tuple[tuple[Layer, ...], tuple[Site, ...]], list[str]] = {}
    for block in plan.blocks:
        alike.setdefault((tuple(layers[block]), tuple(sites[block])), []).append(block)
    return tuple(LikeBlocks(tuple(blocks), *descriptors) for descriptors, blocks in alike.items())


def _rename_layer(layer: Layer, rename: Rename) -> Layer:
    segments = tuple(replace(segment, name=rename(segment.name)) for segment in layer.segments)
    return replace(layer, name=rename(layer.name), segments=segments)


def _rename_producer(producer: Producer, rename: Rename) -> Producer:
    module, table = producer.module, producer.table
    return replace(producer, module=module and rename(module), table=table and rename(table))


def _rename_site(site: Site, block: str, rename: Rename) -> Site:
    branch = site.branch
    if branch and branch.norm:
        branch = replace(branch, norm=_rename_producer(branch.norm, rename))
    return replace(
        site,
        block=block,
        producer=_rename_producer(site.producer, rename),
        consumers=tuple(map(rename, site.consumers)),
        fused=tuple(map(rename, site.fused)),
        scale=site.scale and rename(site.scale),
        branch=branch,
    )
