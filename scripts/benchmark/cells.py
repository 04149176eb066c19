"""What the manual's tables are made of."""

from collections.abc import Iterable, Sequence
from typing import Any

from .results import Results


class NotMeasured(Exception):
    """The results lack a figure that the table needs."""


def table(head: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)

    rule = "|---" * labels + "|--:" * (len(head) - labels) + "|"
    return "\n".join([line(head), rule, *map(line, rows)])


def ms(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 200 else f"{value:,.0f}"


def needed(results: Results, section: str, case: str, row: str, field: str = "ms") -> Any:
    if (value := results.value(section, case, row, field)) is None:
        raise NotMeasured(f"{section} {case} {row}")
    return value
