"""Names inside and outside the blocks, as recipes and `quantization_config` spell them."""

import itertools
import re
from collections.abc import Container

ROOT = "/"  # starts a name that a block gives from the transformer's root, such as a shared table's


def block_of(name: str, blocks: Container[str]) -> str:
    """The one of `blocks` that holds the module or tensor `name`; the empty string if none does."""
    parents = itertools.accumulate(name.split(".")[:-1], "{}.{}".format)
    return next((parent for parent in parents if parent in blocks), "")


def full_name(block: str, name: str) -> str:
    """`name`, which is relative to `block`, from the transformer's root."""
    return f"{block}.{name}" if block and not name.startswith(ROOT) else name.removeprefix(ROOT)


def relative_name(block: str, name: str) -> str:
    """The inverse of `full_name`."""
    return name.removeprefix(f"{block}.") if name.startswith(f"{block}.") else ROOT + name


def role_of(name: str) -> str:
    """A layer's name without the number of its block."""
    return re.sub(r"\.[0-9]+\.", ".", name, count=1)
