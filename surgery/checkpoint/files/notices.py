"""Recognizes the licences and model cards that travel with a checkpoint."""

import re
from pathlib import Path

CARD = "README.md"
SOURCE_CARD = "SOURCE_README.md"
BASE_PREFIX = "BASE_"  # of the notices of a base pipeline
NOTICE = re.compile(r"(?i)([\w-]+[_-])?(licen[cs]es?|notices?|copying|policy)([_.-][\w.-]*)?")
NOTICE_SUFFIXES = ("", ".md", ".txt", ".rst", ".pdf", ".html")


def is_notice(name: str) -> bool:
    """Whether a file of this name is a licence, a notice or a model card."""
    suffix = Path(name).suffix.lower()
    document = suffix in NOTICE_SUFFIXES or suffix[1:].isdigit()  # LICENSE-2.0
    return name.removeprefix(BASE_PREFIX) in (CARD, SOURCE_CARD) or (
        document and bool(NOTICE.fullmatch(name))
    )
