"""The checksums in a re-packed transformer's config.

It has two for each block, over the integer tensors alone, so they survive `save_pretrained` in any
dtype and sharding: `quick` reads little and is verified at every load, `full` reads everything and
is verified by `check` and by the first load.
"""

from collections.abc import Iterable, Mapping, Sequence

from surgery.checkpoint.files.hashing import new, of_json
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.format.records import Checksums
from surgery.checkpoint.model.names import block_of

OUTSIDE_BLOCKS = "model"
SAMPLE_BYTES = 1024


def sample(tensor: Stored) -> str:
    """Of a whole `_bits` tensor, or of the first bytes of codes and block scales."""
    return new(tensor.read(0, SAMPLE_BYTES if tensor.dtype == "U8" else None).data).hexdigest()


def by_block(checksums: Mapping[str, str], blocks: Iterable[str]) -> dict[str, str]:
    known = set(blocks)
    found: dict[str, dict[str, str]] = {}
    for name, checksum in checksums.items():
        found.setdefault(block_of(name, known) or OUTSIDE_BLOCKS, {})[name] = checksum
    return {block: of_json(members) for block, members in found.items()}


def for_config(tensors: Mapping[str, Stored], sums: Mapping[str, str], blocks: Sequence[str]) -> Checksums:
    """`sums` has the checksum of each tensor. That of the descriptors is left to `Config.sealed`."""
    integers = [name for name, tensor in tensors.items() if is_integer(tensor)]
    quick = by_block({name: sample(tensors[name]) for name in integers}, blocks)
    return Checksums("", of_json(sums), quick, by_block({name: sums[name] for name in integers}, blocks))


def with_dtypes(
    checksums: Mapping[str, str], tensors: Mapping[str, Stored], blocks: Iterable[str]
) -> dict[str, str]:
    """For each block, over the dtypes and the data of all its tensors."""
    return by_block({name: f"{tensors[name].dtype} {value}" for name, value in checksums.items()}, blocks)


def is_integer(tensor: Stored) -> bool:
    return tensor.dtype in ("U8", "I32") and tensor.nbytes > 0
