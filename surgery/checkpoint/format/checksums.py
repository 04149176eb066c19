"""XXH3 checksums. They catch damage and mix-ups at memory speed; they are no signature.

A shard's header has one for each of its tensors. The config has two for each block, over the
integer tensors alone, so those survive `save_pretrained` in any dtype and sharding: `quick`
reads little and is verified at every load, `full` reads everything and is verified by `check`.
"""

import json
from collections.abc import Iterable, Mapping

import xxhash

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.model.names import block_of

TENSORS_KEY = "dit-surgery.checksums"
IDENTITY_KEY = "dit-surgery.identity"
OUTSIDE_BLOCKS = "model"
SAMPLE_BYTES = 1024
PLACEHOLDER = "0" * 16
new = xxhash.xxh3_64


def of_json(value: object) -> str:
    return new(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def sample(tensor: Stored) -> str:
    """Of a whole `_bits` tensor, or of the first bytes of codes and block scales."""
    return new(tensor.read(0, SAMPLE_BYTES if tensor.dtype == "U8" else None).data).hexdigest()


def by_block(checksums: Mapping[str, str], blocks: Iterable[str]) -> dict[str, str]:
    known = set(blocks)
    found: dict[str, dict[str, str]] = {}
    for name, checksum in checksums.items():
        found.setdefault(block_of(name, known) or OUTSIDE_BLOCKS, {})[name] = checksum
    return {block: of_json(members) for block, members in found.items()}


def is_integer(tensor: Stored) -> bool:
    return tensor.dtype in ("U8", "I32") and tensor.nbytes > 0
