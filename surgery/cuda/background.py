"""Threads that compile while the program goes on. They never touch the GPU.

Not a `ThreadPoolExecutor`, which has no priorities, and would keep a process from ending until all is done.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from surgery.errors import OptionError
from surgery.progress import log

VARIABLE = "SURGERY_COMPILE_THREADS"
_MOST_THREADS = 16
_NICENESS = 10  # the program's own threads go first
_TORCH_THREADS = 4  # beside ours

Job = Callable[[], object]
_likely: deque[Job] = deque()
_spare: deque[Job] = deque()
_workers: set[threading.Thread] = set()
_lock = threading.Lock()


def threads() -> int:
    """With none, each kernel is compiled when it is first needed."""
    if not (given := os.environ.get(VARIABLE, "").strip()):
        return min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    if not (given.isascii() and given.isdigit()):
        raise OptionError(f"{VARIABLE}={given!r} is not a whole number from 0 up.")
    return int(given)


def submit(job: Job, spare: bool) -> None:
    """A `spare` job waits for the others. No job may matter: it can fail unseen, or never run."""
    if not (most := threads()) or not threading.main_thread().is_alive():
        return
    with _lock:
        (_spare if spare else _likely).append(job)
        if len(_workers) < most:
            worker = threading.Thread(target=_work, name="surgery-compiler", daemon=False)
            worker.start()
            _workers.add(worker)


def is_busy() -> bool:
    return bool(_workers)


def finish() -> None:
    """Waits until every job has run."""
    while workers := list(_workers):
        workers[0].join()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """For torch's work on the CPU. Its threads wait for each other, and so for any that has lost its core."""
    usual = torch.get_num_threads()
    if not is_busy() or usual <= _TORCH_THREADS:
        yield
        return
    torch.set_num_threads(_TORCH_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _work() -> None:
    os.nice(_NICENESS)  # on Linux, of this thread alone
    while job := _next():
        try:
            job()
        except Exception:
            log.debug("Compiling ahead failed", exc_info=True)


def _next() -> Job | None:
    with _lock:
        if (queue := _likely or _spare) and threading.main_thread().is_alive():
            return queue.popleft()
        _workers.discard(threading.current_thread())
        return None
