"""A quick slice of scripts/mutate.py."""

from collections import Counter

from scripts import mutate
from surgery.checkpoint.check import check


def test_no_mutation_is_misjudged(export, tmp_path):
    outcomes = dict(mutate.run([export("wan22_nvfp4"), export("wan_small_sharded")], 32, 0, tmp_path))
    assert {change: found for change, found in outcomes.items() if found not in mutate.RIGHT} == {}
    tally = Counter(outcomes.values())
    assert tally["refused"] and tally["passed"]


def test_nor_in_the_families_with_split_rows_and_lists_of_outputs(export, tmp_path):
    outcomes = dict(mutate.run([export("minimax_h3"), export("z_image")], 16, 0, tmp_path))
    assert {change: found for change, found in outcomes.items() if found not in mutate.RIGHT} == {}


def test_another_output_counts_as_wrong(converted, tmp_path):
    expected = mutate.outputs(other := converted("wan_small_fp8"), check(other), tmp_path)
    assert mutate.judge(converted(), expected, tmp_path) == "the output changed unnoticed"
