"""A progress bar over bytes, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from surgery.progress import logged


@contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the bytes just done."""
    if not shown:
        yield lambda size: None
        return
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5  # a log needs few lines
    with (
        logged(label),
        tqdm(desc=label, total=total, unit="B", unit_scale=True, mininterval=interval, leave=False) as bar,
    ):
        yield bar.update
