"""Reads a `quantization_config` of format version 1 as one of version 2. The tensors are the same in both."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from surgery.checkpoint.descriptors import Layer, Producer, Site
from surgery.checkpoint.files.documents import SchemaError, brief, parse
from surgery.checkpoint.format.records import Checksums, Config, LikeBlocks, Origin, checksum_of_fields
from surgery.checkpoint.model.version1 import MODEL_CLASSES, site_change


@dataclass(frozen=True)
class _ProducerV1:
    kind: Literal["layer_norm", "identity", "gelu", "attention", "attention_gelu", "silu"]
    eps: float | None = None
    affine: bool = False
    table: str | None = None
    shift: int | None = None
    scale: int | None = None
    gate: int | None = None


@dataclass(frozen=True)
class _SiteV1:
    block: str
    role: str
    producer: _ProducerV1
    consumers: tuple[str, ...]
    fused: tuple[str, ...]
    scale: str | None
    reason: str = ""


@dataclass(frozen=True)
class _LikeBlocksV1:
    blocks: tuple[str, ...]
    layers: tuple[Layer, ...]
    sites: tuple[_SiteV1, ...]


@dataclass(frozen=True)
class _ConfigV1:
    quant_method: str
    format_version: int
    min_reader: str
    family: str
    source: Origin
    architecture: dict[str, Any]
    groups: tuple[_LikeBlocksV1, ...]
    checksums: Checksums
    layers: tuple[Layer, ...] = ()
    attention: dict[str, tuple[float, float, float]] = field(default_factory=dict)


def migrate(entries: dict[str, Any]) -> Config:
    """The result passes its descriptors' checksum if, and only if, the file passed its own."""
    old = parse(_ConfigV1, entries, "quantization_config")
    if old.family not in MODEL_CLASSES:
        raise SchemaError(f"format version 1 has no family {brief(old.family)}")
    config = Config(
        quant_method=old.quant_method,
        format_version=old.format_version,
        min_reader=old.min_reader,
        model_class=MODEL_CLASSES[old.family],
        family=old.family,
        source=old.source,
        architecture=old.architecture,
        blocks=_in_model_order([block for group in old.groups for block in group.blocks]),
        groups=tuple(_group(old.family, group) for group in old.groups if group.blocks),
        checksums=old.checksums,
        layers=old.layers,
        attention=old.attention,
    )
    found = checksum_of_fields(old, ("family", "architecture", "groups", "layers", "attention"))
    return config.sealed() if found == old.checksums.descriptors else config


def _in_model_order(blocks: list[str]) -> tuple[str, ...]:
    """Version 1 named every block `stack.N`, and listed the stacks in order."""
    stacks: dict[str, list[str]] = {}
    for block in blocks:
        stacks.setdefault(block.partition(".")[0], []).append(block)
    return tuple(block for stack in stacks.values() for block in sorted(stack, key=lambda b: (len(b), b)))


def _group(family: str, old: _LikeBlocksV1) -> LikeBlocks:
    return LikeBlocks(old.blocks, old.layers, tuple(_site(family, old.blocks[0], site) for site in old.sites))


def _site(family: str, block: str, old: _SiteV1) -> Site:
    change, was = site_change(family, block, old.role), old.producer
    module = change.module if was.kind == "layer_norm" else None
    producer = Producer(was.kind, was.eps, was.affine, module, was.table, was.shift, was.scale)
    if was.gate is not None and was.scale is None:  # it named the table for the gate alone
        producer = replace(producer, table=None)
    return Site(old.block, old.role, producer, old.consumers, old.fused, old.scale, change.branch, old.reason)
