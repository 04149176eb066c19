import pytest

from surgery.ops import attention, gemm


@pytest.fixture(autouse=True)
def no_prepared_launches():
    """Some tests change which kernel these two ops choose."""
    gemm._op.prepared.clear()
    attention._op.prepared.clear()
