"""The checksum of everything that we write: 64-bit XXH3.

It catches damage and mix-ups at memory speed; it is no signature.
"""

import json

import xxhash

# The entries of a shard's header: a checksum for each of its tensors, and one for the whole model.
TENSORS_KEY = "dit-surgery.checksums"
IDENTITY_KEY = "dit-surgery.identity"
DTYPES_KEY = "dit-surgery.dtypes"  # of its floating tensors, which the descriptors leave open
BLOCKS_KEY = "dit-surgery.blocks"  # in place of all those, after `save_pretrained`: a checksum for each block
PLACEHOLDER = "0" * 16
new = xxhash.xxh3_64


def of_json(value: object) -> str:
    return new(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
