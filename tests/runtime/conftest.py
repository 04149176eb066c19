from types import SimpleNamespace

import pytest

from tests.runtime.models import FLUX, WAN, inputs_of, load, stock_twin


@pytest.fixture(params=[WAN, FLUX], ids=["wan", "flux"])
def folder(request, export):
    return export(request.param)


@pytest.fixture
def twins(folder):
    """A fresh model of ours, the stock model with the same weights, and inputs for both."""
    return SimpleNamespace(
        ours=load(folder), stock=stock_twin(folder), inputs=inputs_of(folder), folder=folder
    )
