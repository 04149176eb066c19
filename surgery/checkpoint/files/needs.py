"""The files that the folder of a text encoder, a VAE or a tokenizer must have."""

import re
from pathlib import Path

from surgery.checkpoint.files.tensors import WEIGHTS_STEM

_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|.*\.(model|tiktoken)")
_WEIGHTS = re.compile(rf"(model|{WEIGHTS_STEM})\.safetensors(\.index\.json)?")


def lacks_vocabulary(folder: Path, entry: list[str]) -> bool:
    """transformers then builds a tokenizer that knows no word, and says nothing. ByT5's works on bytes."""
    needs_one = entry[0] == "transformers" and "Tokenizer" in entry[1] and "ByT5" not in entry[1]
    return needs_one and not any(_VOCABULARY.fullmatch(path.name) for path in folder.glob("*"))


def lacking(folder: Path, entry: list[str]) -> str:
    """What the folder lacks, if anything. `entry` is its `[library, class]`."""
    names = [path.name for path in folder.iterdir()]
    if not names:
        return "files"
    if lacks_vocabulary(folder, entry):
        return "vocabulary"
    if entry[0] == "transformers" and re.search("Tokenizer|Processor", entry[1]):
        return ""
    if any(map(_WEIGHTS.fullmatch, names)):
        return "" if "config.json" in names else "config.json"
    if "config.json" in names and "Processor" not in entry[1]:
        return (
            f"{'model' if entry[0] == 'transformers' else WEIGHTS_STEM}.safetensors, nor an index of shards"
        )
    return ""
