"""A load has a full garbage collection only if there is time for one, and restores the collector."""

import gc
import weakref

import pytest

from surgery.cuda import background
from surgery.runtime import collector


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def unfrozen():
    background.finish()
    gc.unfreeze()
    yield
    gc.freeze()  # as conftest.py has it


def test_new_objects_grow_old_without_a_collection(unfrozen):
    earlier_garbage = weakref.ref(Cycle())
    with collector.making_lasting_objects():
        before = gc.get_stats()
        kept = [Cycle() for _ in range(20_000)]
        assert gc.get_stats() == before
    assert gc.isenabled() and earlier_garbage() is None
    assert any(each is kept[0] for each in gc.get_objects(2))
    later_garbage = weakref.ref(kept.pop())
    gc.collect()
    assert later_garbage() is None


def test_while_kernels_compile_there_is_time_for_a_full_collection(unfrozen, monkeypatch):
    monkeypatch.setattr(background, "is_busy", lambda: True)
    with collector.making_lasting_objects():
        garbage = weakref.ref(Cycle())
    assert gc.isenabled() and garbage() is None


def test_what_a_failed_load_leaves_stays_young(unfrozen):
    with pytest.raises(ZeroDivisionError), collector.making_lasting_objects():
        garbage = weakref.ref(Cycle())
        raise ZeroDivisionError
    gc.collect(0)
    assert gc.isenabled() and garbage() is None


def test_a_disabled_collector_stays_so(unfrozen):
    gc.disable()
    try:
        with collector.making_lasting_objects():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_frozen_objects_stay_so(unfrozen):
    gc.freeze()
    with collector.making_lasting_objects():
        pass
    assert gc.get_freeze_count() > 100_000
