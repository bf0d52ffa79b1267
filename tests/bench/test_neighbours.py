"""The neighbours benchmark's verdicts."""

import pytest

from polyrank.bench.neighbours.measure import failures, measure, missed_targets
from polyrank.bench.serving.client import BenchError


def figures(gap, growth=0, **medians):
    return {"gap_seconds": gap, "growth_bytes": growth, "median_seconds": medians}


def test_each_target_is_judged_against_the_control():
    control = figures(0.01, schema=1, image=2, usage=4, health=1)
    assert missed_targets(figures(0.25, 9, schema=3, image=6, usage=12, health=99), control, budget=9) == []
    slow = figures(0.26, 10, schema=3.1, image=6.1, usage=12.1)
    assert missed_targets(slow, control, budget=9) == ["gap", "schema", "image", "usage", "memory"]
    assert [missed_targets(figures(gap), figures(0.1), 0) for gap in (0.49, 0.51)] == [[], ["gap"]]


def test_every_case_that_misses_is_a_failure():
    cases = {
        "metadata": {"missed": ["gap"]},
        "detokenize": {"missed": []},
        "own_tokenizer_grammar": {"missed": ["gap"]},
    }
    assert failures({"cases": cases, "exit_seconds": 12, "stated_exit_seconds": 11}) == [
        "metadata",
        "own_tokenizer_grammar",
        "SIGTERM",
    ]
    with pytest.raises(BenchError, match=r"no case 'nothing'.*metadata"):
        measure(["nothing"], 1, [])
