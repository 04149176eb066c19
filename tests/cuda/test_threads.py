import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _python_dispatch as modes

from surgery.cuda import background, recording


@pytest.mark.parametrize("locked", [True, False])
def test_threads_that_record_together_leave_torchs_flags_as_they_were(monkeypatch, locked):
    """Without the lock, the second thread restores what it found while the first was recording."""
    for name in [name for name, value in vars(modes).items() if isinstance(value, bool)]:
        monkeypatch.setattr(modes, name, getattr(modes, name))
    if not locked:
        monkeypatch.setattr(recording, "ONE_AT_A_TIME", contextlib.nullcontext())
    inside, first_is_done = [threading.Event(), threading.Event()], threading.Event()

    def record(thread):
        def work():
            inside[thread].set()
            (first_is_done if thread else inside[1]).wait(0.2 if locked else 20)

        if thread:
            inside[0].wait(20)
        recording.record(work, [torch.zeros(1)], [])
        first_is_done.set()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(record, range(2)))
    assert modes.is_in_torch_dispatch_mode() != locked


def test_compiling_threads_give_way_and_torch_takes_fewer_beside_them(monkeypatch):
    threads, seen, done = [16], [], threading.Event()
    monkeypatch.setenv(background.VARIABLE, "1")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    background.finish()
    own = os.nice(0)
    with background.sharing_cores():
        assert threads == [16]
    background.submit(lambda: (seen.append(os.nice(0)), done.wait(20)), spare=False)
    with pytest.raises(ZeroDivisionError), background.sharing_cores():
        done.set()
        raise ZeroDivisionError
    background.finish()
    assert threads == [16, 4, 16] and seen == [min(own + 10, 19)] and os.nice(0) == own
