"""The checksum of everything that we write: 64-bit XXH3.

It catches damage and mix-ups at memory speed; it is no signature.
"""

import json

import xxhash

# The entries of a shard's header: a checksum for each of its tensors, and one for the whole model.
TENSORS_KEY = "dit-surgery.checksums"
IDENTITY_KEY = "dit-surgery.identity"
PLACEHOLDER = "0" * 16
new = xxhash.xxh3_64


def of_json(value: object) -> str:
    return new(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
