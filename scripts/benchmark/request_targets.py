"""The floors and aims of whole requests and of the start-up, on an H200."""

from collections.abc import Iterator

from .results import Results
from .targets import Target


def request_targets(results: Results) -> Iterator[Target]:
    def of_wan(row: str, field: str) -> float | None:
        return results.value("requests", "wan_32760", row, field)

    def of_flux(row: str, field: str) -> float | None:
        return results.value("startup", "flux_512", row, field)

    yield Target("Wan request, INT8 attention / stock", of_wan("int8", "speedup"), ">=", 2.1)
    yield Target("Wan request, a quarter density / stock", of_wan("int8_sparse", "speedup"), ">=", 2.6)
    yield Target("aim, Wan request, a quarter density, seconds", of_wan("int8_sparse", "seconds"), "<=", 5)
    first = "FLUX load to the first step"
    yield Target(f"{first}, empty cache, seconds", of_flux("empty cache", "seconds"), "<=", 12)
    yield Target(f"aim, {first}, empty cache, seconds", of_flux("empty cache", "seconds"), "<=", 8)
    yield Target(f"{first}, after surgery warm, seconds", of_flux("after surgery warm", "seconds"), "<=", 4)
    for row in ("empty cache", "after surgery warm"):
        yield Target(f"extra seconds at a new size, {row}", of_flux(row, "new_size_seconds"), "<=", 0.5)
        # The aim is none, and this much is within the noise of two requests.
        yield Target(f"aim, extra seconds at a new size, {row}", of_flux(row, "new_size_seconds"), "<=", 0.02)
