"""`surgery.json`: what a conversion wrote. It is optional, since `save_pretrained` leaves it behind."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

from surgery.checkpoint.files.documents import SchemaError, brief, parse, read_json, write_json
from surgery.checkpoint.files.tensors import is_plain_name
from surgery.checkpoint.findings import CONVERT_AGAIN, fault

MANIFEST = "surgery.json"


@dataclass(frozen=True)
class Manifest:
    files: tuple[str, ...]  # all that `--force` may replace
    transformers: dict[str, str]  # each one's identity, by folder
    checksums: dict[str, str]  # of the other components' weights


def list_files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def write_manifest(folder: Path, transformers: dict[str, str], checksums: dict[str, str]) -> None:
    files = tuple(sorted([*list_files(folder), MANIFEST]))
    write_json(folder / MANIFEST, asdict(Manifest(files, transformers, checksums)))


def read_manifest(folder: Path) -> Manifest | None:
    if not os.path.lexists(file := folder / MANIFEST):
        return None
    try:
        manifest = parse(Manifest, read_json(file), "manifest")
        for name in manifest.checksums:
            if not all(map(is_plain_name, name.split("/"))):
                raise SchemaError(f"{brief(name)} is not inside the folder")
    except SchemaError as error:
        raise fault(file, None, f"The file is not valid: {error}.", CONVERT_AGAIN) from None
    return manifest
