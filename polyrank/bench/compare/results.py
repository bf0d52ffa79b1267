"""A comparison's raw results as a JSON file. It names no folder and no host, so that it can be published."""

import contextlib
import datetime
import json
import platform
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from polyrank.bench.compare.cases import ARRIVALS
from polyrank.bench.compare.peers import cores
from polyrank.bench.serving.client import Report, Run
from polyrank.bench.serving.serve import summarise
from polyrank.errors import ConfigError

FORMAT = 1
RATE = "output_tokens_per_second"
REQUEST_RATE = "requests_per_second"

_FEATURES = "avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16"
_DIGITS = 4
_LINE_WIDTH = 200
_FOLDERS = re.compile(r"(?<![\w./])(?!/v1/)/(?:[^\s/,'\"]+/)+")
_ADDRESSES = re.compile(r"https?://[^\s'\"]+|(?<=host )\S+:\d+|\('[\w.:]+', \d+[^)]*\)")


def figure_of(section: str) -> str:
    """Returns the key of the figure by which a section compares servers."""
    return REQUEST_RATE if section == ARRIVALS else RATE


def _processor() -> str:
    with contextlib.suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        if "model name" in fields:
            known = [name for name in _FEATURES if name in fields["flags"].split()]
            return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}; {' '.join(known)})"
    return platform.processor() or platform.machine()


def heading() -> Report:
    return {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "cpu": _processor(),
        "cores": len(cores()),
        "memory_bytes": psutil.virtual_memory().total,
        "software": f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}",
    }


def one_run(run: Run, peak_memory_bytes: int | None) -> Report:
    summary = summarise([run])
    latencies = {name: summary[name] for name in ("first_token_ms", "between_tokens_ms")}
    return {"seconds": run.seconds, **latencies, "peak_memory_bytes": peak_memory_bytes}


def launch_line(words: Sequence[str], model: Path) -> str:
    """Returns a command without its address or folders. Of a list of files, only the first is given."""
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        if {before, word} & {"--host", "--port"}:
            continue
        name, equals, value = word.partition("=") if re.match(r"[\w-]+=", word) else ("", "", word)
        if value == str(model):
            value = "MODEL"
        elif value.startswith("/"):
            first, *others = value.split(",/")
            value = Path(first).name + (",..." if others else "")
        kept.append(name + equals + value)
    return shlex.join(kept)


def published(value: Any) -> Any:
    """Returns a report with its numbers rounded, and without the folders and addresses that errors may quote."""
    if isinstance(value, dict):
        return {key: published(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [published(item) for item in value]
    if isinstance(value, str):
        return _FOLDERS.sub("", _ADDRESSES.sub("ADDRESS", value))
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def as_json(value: Any, indent: str = "") -> str:
    """Returns JSON in which whatever is short stays on one line, as do the items of a list."""
    line = json.dumps(value)
    if len(line) <= _LINE_WIDTH or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    items = (f"{inner}{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def load(file: Path) -> Report:
    try:
        report = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file} cannot be read as JSON: {error}") from error
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ConfigError(f"{file} does not hold results of `polyrank bench compare` in format {FORMAT}")
    return report
