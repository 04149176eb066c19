"""Python runs this first in each process that the tests start, since conftest.py puts it on the path.

A process that imports torch and diffusers otherwise spends two fifths of its life collecting garbage.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
