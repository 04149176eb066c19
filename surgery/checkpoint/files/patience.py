"""Bounds the waits that the Hub's client leaves unbounded: those for a revision and for a listing."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import huggingface_hub as client

Answer = TypeVar("Answer")
LISTING_REQUESTS = 6  # a large repository's listing comes in pages


def in_time(ask: Callable[[], Answer], requests: int = 1) -> Answer:
    """`ask()`, or `TimeoutError` after HF_HUB_ETAG_TIMEOUT for each request, even if bytes trickle in."""
    seconds = client.constants.HF_HUB_ETAG_TIMEOUT * requests
    answer: Future[Answer] = Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)  # so that a stalled request cannot delay the exit
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"no answer in {seconds} s; HF_HUB_ETAG_TIMEOUT sets the limit")
    return answer.result()


@contextmanager
def default_timeout() -> Iterator[None]:
    """Gives a time limit to this thread's requests that have none. A long download is not cut short."""
    thread, hooks = threading.current_thread(), client.get_session().event_hooks["request"]

    def limit(request: Any) -> None:
        if threading.current_thread() is thread:
            request.extensions["timeout"] = {
                step: seconds or client.constants.HF_HUB_ETAG_TIMEOUT
                for step, seconds in request.extensions["timeout"].items()
            }

    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)
