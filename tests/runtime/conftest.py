from types import SimpleNamespace

import pytest

# The fixtures import `models` themselves, since it asks what the GPU is, and `--as-gpu` has yet to say.


@pytest.fixture(params=["wan", "flux"])
def folder(request, export):
    from tests.runtime.models import FLUX, WAN

    return export({"wan": WAN, "flux": FLUX}[request.param])


@pytest.fixture
def twins(folder):
    """A fresh model of ours, the stock model with the same weights, and inputs for both."""
    from tests.runtime.models import inputs_of, load, stock_twin

    return SimpleNamespace(
        ours=load(folder), stock=stock_twin(folder), inputs=inputs_of(folder), folder=folder
    )
