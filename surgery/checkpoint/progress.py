"""A progress bar over bytes, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the bytes just done. Work that ends within a second shows nothing."""
    if not shown:
        yield lambda size: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=label, total=total, unit="B", unit_scale=True, delay=1, mininterval=0.5, leave=False
    ) as bar:
        yield bar.update
