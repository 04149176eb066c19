"""Makes a `quantization_config` from a plan, and reads one of any format version back."""

import json
from typing import Any

from surgery.checkpoint.descriptors import FORMAT_VERSION, QUANT_METHOD, Plan
from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import SchemaError, brief, parse
from surgery.checkpoint.findings import CONVERT_AGAIN, fault
from surgery.checkpoint.format.migration import migrate
from surgery.checkpoint.format.records import Checksums, Config, Origin, group_blocks, plain
from surgery.checkpoint.model.names import block_of

# The first release that reads each format version. Checkpoints record it for the sake of older releases.
FIRST_READERS = {1: "0.1.0", 2: "0.2.0"}


def make_config(plan: Plan, settings: dict[str, Any], source: Origin, sums: Checksums) -> Config:
    """`sums.descriptors` is filled in here."""
    blocks = set(plan.blocks)
    return Config(
        quant_method=QUANT_METHOD,
        format_version=FORMAT_VERSION,
        min_reader=FIRST_READERS[FORMAT_VERSION],
        model_class=plan.model_class,
        family=plan.family,
        source=source,
        architecture=settings,
        blocks=plan.blocks,
        groups=group_blocks(plan),
        checksums=sums,
        layers=tuple(layer for layer in plan.layers if not block_of(layer.name, blocks)),
        sites=tuple(site for site in plan.sites if not site.block),
        attention={attention.name: attention.amax for attention in plan.attention},
    ).sealed()


def read_config(quantization_config: object, file: object = "config.json") -> Config:
    entries = quantization_config if isinstance(quantization_config, dict) else {}
    if entries.get("quant_method") != QUANT_METHOD:
        raise fault(file, None, "This checkpoint is not re-packed.", "Run `surgery convert` on it first.")
    entries = entries | {"quant_method": QUANT_METHOD}  # diffusers may hand it over as an enum
    version = entries.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        cause = f"The format version is {brief(version)}, and this release reads up to {FORMAT_VERSION}."
        reader = entries.get("min_reader")
        known = isinstance(reader, str) and reader not in FIRST_READERS.values()
        remedy = f"Install dit-surgery {reader} or later." if known else "Install the latest dit-surgery."
        raise fault(file, None, cause, remedy)
    try:
        config = migrate(entries) if version == 1 else parse(Config, entries, "quantization_config")
        if config.format_version < 1:
            raise SchemaError(f"there is no format version {config.format_version}")
        _check_blocks(config)
    except SchemaError as error:
        raise fault(file, None, f"The descriptors are not valid: {error}.", CONVERT_AGAIN) from None
    return config


def _check_blocks(config: Config) -> None:
    described = [block for group in config.groups for block in group.blocks]
    if len(set(described)) != len(described):
        raise SchemaError("a block is described twice")
    if sorted(described) != sorted(config.blocks):
        raise SchemaError("the groups do not describe exactly the model's blocks")
    # Each block repeats its group, so a small file could otherwise describe a huge plan.
    size = sum(len(g.blocks) * len(json.dumps(plain((g.layers, g.sites)))) for g in config.groups)
    if len(described) > limits.ALL_BLOCKS or size > limits.CONFIG_BYTES:
        limit = f"{limits.ALL_BLOCKS:,} blocks or {limits.CONFIG_BYTES:,} bytes"
        raise SchemaError(f"they are over the limit of {limit}")


def read_plan(quantization_config: dict[str, Any]) -> Plan:
    """The descriptors under their full names. `validate_for_load` compares them with the tensors."""
    return read_config(quantization_config).plan()
