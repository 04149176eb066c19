"""Writes the model card of a re-packed checkpoint, and carries the source's licence over."""

import json
import re
import shutil
from pathlib import Path

import yaml

from surgery.checkpoint.files.index import is_pipeline
from surgery.checkpoint.files.notices import BASE_PREFIX, CARD, SOURCE_CARD, is_notice
from surgery.checkpoint.findings import printable

MAX_METADATA_BYTES = 1 << 16
# The terms under which the weights were given stay with them.
INHERITED = re.compile(r"license(_name|_link)?|extra_gated_\w+|pipeline_tag|base_model")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|\Z)", re.DOTALL)
LINK = re.compile(r"(https?://|(?![^/]*:))[^\s<>\"]+")  # a web address or a relative path, never a script

BODY = """\
# {title}

A quantized diffusion checkpoint, re-packed by dit-surgery. {origin}

It needs the dit-surgery package. With the path or Hub id of this folder:

```python
import surgery

{usage}
```

`surgery check` verifies the files, and `surgery inspect` shows what is fused.

## Licence

{terms}
"""


def write_card(
    source_root: Path,
    out: Path,
    *,
    repo_id: str | None = None,
    revision: str | None = None,
    base: Path | None = None,
) -> None:
    """Give `out`, which already holds the weights, a README.md and the notices in `source_root`.

    The source's own card is kept as SOURCE_README.md. Nothing here depends on the time or on a local path.
    The notices in `base`, the pipeline that gave the other components, get the prefix `BASE_`.
    """
    notices = {SOURCE_CARD if path.name == CARD else path.name: path for path in _notices(source_root)}
    notices |= {BASE_PREFIX + path.name: path for path in (_notices(base) if base else ())}
    for name, path in notices.items():
        # A link that was carried over with the other files must not be written through.
        (out / name).unlink(missing_ok=True)
        shutil.copyfile(path, out / name)

    metadata = _inherited(source_root / CARD)
    if repo_id:
        metadata["base_model"] = repo_id
    if "base_model" in metadata:
        metadata["base_model_relation"] = "quantized"
    metadata |= {"library_name": "diffusers", "tags": ["dit-surgery", "quantized"]}

    links = ", ".join(f"[`{name}`]({name})" for name in sorted(notices))
    pipeline = is_pipeline(out)
    body = BODY.format(
        title=f"{_code(repo_id)}, re-packed" if repo_id else "Re-packed checkpoint",
        origin=f"The source is {_code(repo_id)} at revision {_code(revision)}."
        if repo_id
        else "The source was a local copy.",
        usage='pipe = surgery.load_pipeline("PATH_OR_HUB_ID", device="cuda")'
        if pipeline
        else 'transformer = surgery.load_transformer("PATH_OR_HUB_ID", device="cuda")',
        terms=f"The source's terms apply. See {links}."
        if notices
        else "The source's terms apply. It came with no licence file: add one before you publish this.",
    )
    (out / CARD).unlink(missing_ok=True)
    (out / CARD).write_text(
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---\n\n{body}", encoding="utf-8"
    )


def _notices(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if is_notice(path.name) and path.is_file()]


def _code(text: object) -> str:
    """A Markdown code span that `text` cannot end."""
    return "`" + printable(text).replace("`", "'") + "`"


def _inherited(card: Path) -> dict[str, object]:
    """A card whose metadata does not parse, as plain data, passes none on; it is still kept whole."""
    if not card.is_file():
        return {}
    with card.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        header = FRONT_MATTER.match(file.read(MAX_METADATA_BYTES))
    try:
        # A few aliases can stand for gigabytes.
        if header is None or any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(header[1])):
            return {}
        kept = {
            key: value for key, value in yaml.safe_load(header[1]).items() if INHERITED.fullmatch(str(key))
        }
        json.dumps(kept)
        yaml.safe_dump(kept)
    except Exception:  # PyYAML lets the errors of its constructors through, whatever their class
        return {}
    if "license_link" in kept and not LINK.fullmatch(str(kept["license_link"])):
        del kept["license_link"]
    return kept
