"""The step timer, on a made-up clock."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from scripts.benchmark import turns


class Chip:
    """Its steps take longer by `drift` with each one that it has run."""

    def __init__(self, drift=0.0):
        self.drift, self.order = drift, []

    def timer(self, name, *seconds):
        """The last of `seconds` repeats."""
        times = itertools.chain(seconds, itertools.repeat(seconds[-1]))

        def one_step():
            self.order.append(name)
            return 0.001, next(times) * (1 + self.drift * len(self.order))

        return lambda count: [one_step() for _ in range(count)]


def test_the_hosts_time_before_a_steps_first_launch_counts(monkeypatch):
    clock = SimpleNamespace(host=0.0, device=0.0)

    def step():
        clock.host += 5
        clock.device = max(clock.device, clock.host) + 25

    def synchronize(device):
        clock.host = max(clock.host, clock.device)

    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    monkeypatch.setattr(turns, "synchronize", synchronize)
    assert turns.time_steps(step, 3, torch.device("cuda"))[0] == [(5, 30)] * 3  # back to back it would be 25


@pytest.mark.parametrize(("seconds", "drift"), [(0.03, 0.002), (0.4, 0.005), (2.0, 0.005)])
def test_a_drifting_clock_cancels(seconds, drift):
    chip = Chip(drift)
    first, second = turns.take_turns([chip.timer("A", seconds), chip.timer("B", seconds)])
    assert first["ms"] == pytest.approx(second["ms"], rel=1e-9)
    assert first["repeats"] == second["repeats"] >= 2


def test_long_steps_run_twice_each():
    chip = Chip()
    records = turns.take_turns([chip.timer("A", 2.0), chip.timer("B", 2.5)])
    assert "".join(chip.order) == "ABBA" and [record["ms"] for record in records] == [2000, 2500]


def test_a_short_steps_fast_start_is_not_counted():
    chip = Chip()
    [record] = turns.take_turns([chip.timer("A", *[0.025] * 9, 0.03)])
    assert (record["ms"], record["spread"]) == (pytest.approx(30), 0) and record["repeats"] >= 17


@pytest.mark.parametrize(("ratio", "repeats"), [(1.0, 2), (1.015, 6), (1.025, 6), (1.1, 2)])
def test_a_ratio_near_the_bound_is_measured_for_longer(ratio, repeats):
    chip = Chip()
    ours, theirs = turns.take_turns([chip.timer("A", 2 * ratio), chip.timer("B", 2.0)])
    assert ours["repeats"] == repeats and ours["ms"] / theirs["ms"] == pytest.approx(ratio)


@pytest.mark.parametrize("ratio", [0.95, 1.1])
def test_noisy_steps_are_measured_for_longer_on_either_side_of_the_bound(ratio):
    def repeats(*times):
        chip = Chip()
        return turns.take_turns([chip.timer("A", *[ratio * t for t in times] * 20), chip.timer("B", 0.2)])[0][
            "repeats"
        ]

    assert repeats(0.14, 0.26) > repeats(0.2, 0.2)


def test_one_slow_long_step_does_not_decide():
    [record] = turns.take_turns([Chip().timer("A", 5.0, 2.0)])
    assert record["ms"] == 2000
