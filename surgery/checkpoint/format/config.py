"""The `quantization_config` of a re-packed transformer. Blocks with equal descriptors share one entry."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from surgery.checkpoint.descriptors import FORMAT_VERSION, QUANT_METHOD, Attention, Layer, Plan, Site
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import SchemaError, brief, parse
from surgery.checkpoint.findings import CONVERT_AGAIN, fault
from surgery.checkpoint.format import checksums
from surgery.checkpoint.format.contents import block_of

# The first release that reads FORMAT_VERSION. Checkpoints record it for the sake of older releases.
FIRST_READER = "0.1.0"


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
class Group:
    """Descriptors that hold for each of `blocks`, with names relative to the block."""

    blocks: tuple[str, ...]
    layers: tuple[Layer, ...]
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class Config:
    quant_method: str
    format_version: int
    min_reader: str
    family: str
    source: Origin
    architecture: dict[str, Any]
    groups: tuple[Group, ...]
    checksums: Checksums
    layers: tuple[Layer, ...] = ()  # those outside the blocks
    attention: dict[str, tuple[float, float, float]] = field(default_factory=dict)

    def plan(self) -> Plan:
        groups = {block: group for group in self.groups for block in group.blocks}
        stacks = list(dict.fromkeys(block.partition(".")[0] for block in groups))
        layers, sites = list(self.layers), []

        def position(name: str) -> tuple[int, int, str]:
            stack, _, index = (block_of(name) or name).partition(".")
            return stacks.index(stack) if stack in stacks else -1, len(index), index

        for block in sorted(groups, key=position):
            rename = f"{block}.".__add__
            layers += [_rename_layer(layer, rename) for layer in groups[block].layers]
            sites += [_rename_site(site, block, rename) for site in groups[block].sites]
        names = sorted(self.attention, key=lambda name: (position(name), name))
        attention = tuple(Attention(name, self.attention[name]) for name in names)
        return Plan(self.family, tuple(layers), tuple(sites), attention)

    def descriptors_checksum(self) -> str:
        entries = self.to_dict()
        keys = ("family", "architecture", "groups", "layers", "attention")
        return checksums.of_json({key: entries.get(key) for key in keys})

    def to_dict(self) -> dict[str, Any]:
        return _plain(self)


def _plain(value: Any) -> Any:
    """JSON data, without the fields that have their default."""
    if dataclasses.is_dataclass(value):
        pairs = ((f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value))
        return {name: _plain(item) for name, item, default in pairs if item != default}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _rename_layer(layer: Layer, rename: Callable[[str], str]) -> Layer:
    segments = tuple(replace(segment, name=rename(segment.name)) for segment in layer.segments)
    return replace(layer, name=rename(layer.name), segments=segments)


def _rename_site(site: Site, block: str, rename: Callable[[str], str]) -> Site:
    return replace(
        site,
        block=block,
        producer=replace(site.producer, table=site.producer.table and rename(site.producer.table)),
        consumers=tuple(map(rename, site.consumers)),
        fused=tuple(map(rename, site.fused)),
        scale=site.scale and rename(site.scale),
    )


def make_config(plan: Plan, settings: dict[str, Any], source: Origin, sums: Checksums) -> Config:
    """`sums.descriptors` is filled in here."""

    def relative(name: str) -> str:
        return name.split(".", 2)[2]

    layers: dict[str, list[Layer]] = {}
    sites: dict[str, list[Site]] = {}
    for layer in plan.layers:
        block = block_of(layer.name)
        layers.setdefault(block, []).append(_rename_layer(layer, relative) if block else layer)
    for site in plan.sites:
        sites.setdefault(site.block, []).append(_rename_site(site, "", relative))
    alike: dict[tuple[tuple[Layer, ...], tuple[Site, ...]], list[str]] = {}
    for block in sites:
        alike.setdefault((tuple(layers.get(block, ())), tuple(sites[block])), []).append(block)
    config = Config(
        quant_method=QUANT_METHOD,
        format_version=FORMAT_VERSION,
        min_reader=FIRST_READER,
        family=plan.family,
        source=source,
        architecture=settings,
        groups=tuple(Group(tuple(blocks), *descriptors) for descriptors, blocks in alike.items()),
        checksums=sums,
        layers=tuple(layers.get("", ())),
        attention={attention.name: attention.amax for attention in plan.attention},
    )
    return replace(config, checksums=replace(sums, descriptors=config.descriptors_checksum()))


def read_config(quantization_config: object, file: object = "config.json") -> Config:
    entries = quantization_config if isinstance(quantization_config, dict) else {}
    if entries.get("quant_method") != QUANT_METHOD:
        raise fault(file, None, "This checkpoint is not re-packed.", "Run `surgery convert` on it first.")
    version = entries.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        cause = f"The format version is {brief(version)}, and this release reads up to {FORMAT_VERSION}."
        reader = entries.get("min_reader")
        known = isinstance(reader, str) and reader != FIRST_READER
        remedy = f"Install dit-surgery {reader} or later." if known else "Install the latest dit-surgery."
        raise fault(file, None, cause, remedy)
    try:
        config = parse(Config, entries | {"quant_method": QUANT_METHOD}, "quantization_config")
        if config.format_version < 1:
            raise SchemaError(f"there is no format version {config.format_version}")
        blocks = [block for group in config.groups for block in group.blocks]
        if len(set(blocks)) != len(blocks):
            raise SchemaError("a block is described twice")
        # Each block repeats its group, so a small file could otherwise describe a huge plan.
        size = sum(
            len(group.blocks) * len(json.dumps(_plain((group.layers, group.sites))))
            for group in config.groups
        )
        if len(blocks) > 2 * limits.BLOCKS or size > limits.CONFIG_BYTES:
            raise SchemaError(f"they are over the limit of {limits.BLOCKS} blocks of a kind")
    except SchemaError as error:
        raise fault(file, None, f"The descriptors are not valid: {error}.", CONVERT_AGAIN) from None
    return config


def read_plan(quantization_config: dict[str, Any]) -> Plan:
    """The descriptors under their full names. `validate_for_load` compares them with the tensors."""
    return read_config(quantization_config).plan()
