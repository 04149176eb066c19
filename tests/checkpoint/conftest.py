import itertools

import pytest

from surgery.checkpoint.convert import convert
from tests.checkpoint.editing import copy_of


@pytest.fixture
def editable(export, tmp_path):
    """`editable(name)` is a private copy of an export."""
    numbers = itertools.count()
    return lambda name="wan_small_nvfp4": copy_of(export(name), tmp_path / f"source-{next(numbers)}")


@pytest.fixture
def converted(export, tmp_path):
    """`converted(name or path)` is a private conversion."""
    numbers = itertools.count()

    def run(source="wan_small_nvfp4", **options):
        out = tmp_path / f"converted-{next(numbers)}"
        convert(export(source) if isinstance(source, str) else source, out, **options)
        return out

    return run
