"""The tests for leaks, at a length that shows smaller ones."""

from tests.server.test_robustness import soak
from tests.store.test_storage import swap_under_load


def test_a_soak_of_ten_thousand_requests(lm):
    soak(lm, 10_000)


def test_a_thousand_swaps_under_load_keep_disk_and_memory_flat(start, lm, tmp_path):
    swap_under_load(start, lm, tmp_path, 1000)
