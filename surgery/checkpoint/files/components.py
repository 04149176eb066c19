"""What a pipeline's model_index.json says about its components. Imports neither torch nor diffusers."""

import re
from typing import Any

from surgery.checkpoint.files.signatures import diffusers_folder

TRANSFORMERS = ("transformer", "transformer_2")  # the denoiser and its second expert, in most pipelines
# diffusers names its classes by their kind. A MultiControlNet is a list of models, with no config.
_CONVERTIBLE_CLASS = re.compile(r"(?!UNet|.*MultiControlNet|.*Vae$).*(Transformer|DiT|ControlNet)")


def listed_components(index: dict[str, Any]) -> dict[str, list[Any]]:
    """Each component's `[library, class]`, unchecked. The index's other entries are settings."""
    return {
        name: entry
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list) and not _is_numbers_or_nothing(entry)
    }


def _is_numbers_or_nothing(entry: list[Any]) -> bool:
    """A setting may be a list too, such as the layers that Krea 2 takes from its text encoder."""
    return entry == [None, None] or (bool(entry) and all(type(item) in (int, float) for item in entry))


def convertible_components(index: dict[str, Any]) -> list[str]:
    """The transformers and ControlNets among the components that a model_index.json lists.

    Any of them may be re-packed, and its config.json says whether it is: a ControlNet that was not
    quantized stays a stock model beside a re-packed transformer.
    """
    return [
        name
        for name, entry in listed_components(index).items()
        if name in TRANSFORMERS or (entry[:-1] == ["diffusers"] and _CONVERTIBLE_CLASS.match(str(entry[1])))
    ]


def is_stock_library(library: object) -> bool:
    """Whether it is diffusers, transformers, or a pipeline's own package inside diffusers, such as `ltx2`."""
    if library in ("diffusers", "transformers"):
        return True
    if not (isinstance(library, str) and re.fullmatch(r"\w{1,64}", library, re.ASCII)):
        return False
    folder = diffusers_folder()
    return folder is not None and (folder / "pipelines" / library / "__init__.py").is_file()
