"""Reads the project's requirements, for the scripts that install or pack only some of them."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0]


def dependencies(*extras: str) -> list[str]:
    """The package's own, and those of these extras. An extra may name others, as `polyrank[a,b]`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found: list[str] = list(project["dependencies"])
    waiting = list(extras)
    while waiting:
        for line in project["optional-dependencies"][waiting.pop()]:
            if name_of(line) == project["name"]:
                waiting += re.findall(r"\w+", line)[1:]
            else:
                found.append(line)
    return found
