"""A pytest plugin that fails a test if an engine hid a failure during it.

The engine retries a failed step one sequence at a time, and runs eagerly if its graphs are bad, so the answers may be
right while batching is broken. Each such event is logged. A test that causes one on purpose says so:

    @pytest.mark.expects_failure(STEP_FAILED)
"""

import logging
import re

import pytest

STEP_FAILED = r"A step of \d+ sequences failed"
ENGINE_DIED = r"The engine has died"
RANK_DIED = r"Rank .* has died"
BAD_GRAPH = r"A CUDA graph has failed the self-check"
_WATCHED = re.compile(f"{STEP_FAILED}|{ENGINE_DIED}|{RANK_DIED}|{BAD_GRAPH}")

_unreported = []


class _Collector(logging.Handler):
    def emit(self, record):
        if _WATCHED.match(record.getMessage()):
            _unreported.append(self.format(record))


def collect_from_log(text):
    """Takes the failures in the log of a server that ran as a process."""
    for found in _WATCHED.finditer(text):
        _unreported.append(text[found.start() : found.start() + 4000])


def _take_unexpected(item):
    """Returns the new failures that the test does not expect, and whether there were any that it does."""
    failures = _unreported.copy()
    del _unreported[: len(failures)]
    marker = item.get_closest_marker("expects_failure")
    unexpected = [text for text in failures if not (marker and re.match(marker.args[0], text))]
    return unexpected, len(unexpected) < len(failures)


def _fail_on(unexpected):
    if unexpected:
        pytest.fail(f"The engine logged {len(unexpected)} unexpected failures. The first:\n{unexpected[0]}", False)


def pytest_configure(config):
    config.addinivalue_line("markers", "expects_failure(pattern): the engine must log this failure, and no other")
    logging.getLogger("polyrank").addHandler(_Collector())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    finally:
        unexpected, saw_expected = _take_unexpected(item)
    _fail_on(unexpected)
    if item.get_closest_marker("expects_failure") and not saw_expected:
        pytest.fail("The engine did not log the failure that this test expects", False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Engines and servers that are fixtures may fail as they stop."""
    result = yield
    _fail_on(_take_unexpected(item)[0])
    return result
