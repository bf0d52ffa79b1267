"""A program written against a release keeps working: nothing in released_surface.json goes away."""

import json
from pathlib import Path

import pytest

from tests.support.surface import surface

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def accepts_all_calls_of(released, current):
    """Every argument keeps its name and its position, and none that could be left out is now needed."""
    old, new = released.split(), current.split()
    old_positions, new_positions = ([name.rstrip("=") for name in names if name[0] != "*"] for names in (old, new))
    old_needed, new_needed = ({name.lstrip("*") for name in names if name[-1] != "="} for names in (old, new))
    old_names, new_names = ({name.strip("*=") for name in names} for names in (old, new))
    return new_positions[: len(old_positions)] == old_positions and new_needed <= old_needed and old_names <= new_names


def test_all_that_was_released_is_still_offered(lm):
    current = surface(lm.source)
    assert sorted(RELEASED.keys() - current.keys()) == []
    changed = {
        name: (arguments, current[name])
        for name, arguments in RELEASED.items()
        if arguments is not None and (current[name] is None or not accepts_all_calls_of(arguments, current[name]))
    }
    assert changed == {}


@pytest.mark.parametrize(
    ("current", "accepted"),
    [
        ("a b= *c=", True),
        ("a= b= d= c=", True),
        ("a d= b= *c=", False),
        ("a b *c=", False),
        ("a b=", False),
        ("a b= *c= *d", False),
        ("a *b= *c=", False),
    ],
)
def test_which_changes_of_arguments_break_a_caller(current, accepted):
    assert accepts_all_calls_of("a b= *c=", current) == accepted
