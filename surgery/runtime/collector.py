"""Keeps Python's garbage collector out of a load.

A large model is some 70,000 new objects, enough to bring on a full collection. That walks every object of
torch, diffusers and transformers too, takes half a second, and frees nothing.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from surgery.cuda import background

_IMMORTAL = 1000  # Python 3.12 freezes up to this many objects by itself


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """They end up in the oldest generation, unless the program manages the collector itself."""
    if not gc.isenabled() or gc.get_freeze_count() > _IMMORTAL:
        yield
        return
    gc.collect(1)  # or young garbage would go there with them
    gc.disable()
    try:
        yield
        if background.is_busy():  # the first step will wait for kernels anyway, and this puts off the next
            gc.collect()
        else:
            gc.freeze()
            gc.unfreeze()
    finally:
        gc.enable()
