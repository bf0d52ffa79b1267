"""The GPU kit's script, and the one that installs dependencies."""

import importlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.cuda_stand_in.build import environment

SCRIPTS = Path(__file__).parents[1] / "scripts"


def run_kit(folder, *arguments, missing=(), **options):
    """The kit's only wheel hides the `missing` packages. Returns the exit status and the stage's report."""
    (folder / "wheels").mkdir()
    with zipfile.ZipFile(folder / "wheels" / "hiding-1-py3-none-any.whl", "w") as wheel:
        for name in missing:
            wheel.writestr(f"{name}.py", f"raise ModuleNotFoundError('No module named {name}')")
    command = [sys.executable, SCRIPTS / "gpu_kit.py", *arguments, "--wheels", folder / "wheels", "--out", folder]
    status = subprocess.run(command, **options).returncode
    return status, json.loads((folder / f"{arguments[0]}.json").read_text())


def test_the_kit_checks_an_engine_and_a_server_on_the_stand_in(tmp_path, stand_in):
    arguments = "check", "--small", "--only", "sampler", "engine", "server"
    missing = "aiohttp", "alembic", "av", "psycopg", "ray"
    status, report = run_kit(tmp_path, *arguments, missing=missing, env=environment(stand_in, values=True))
    assert (status, report.get("failures")) == (0, None)
    assert list(report) == ["sampler checks", "engine against PEFT", "server over HTTP", "run"]
    assert report["engine against PEFT"]["bytes_held_after_close"] == 0


def test_the_kit_leaves_json_even_if_nothing_starts(tmp_path):
    status, report = run_kit(tmp_path, "tune", missing=["pydantic"])
    assert (status, report["run"]["complete"]) == (1, 0)
    assert "No module named pydantic" in report["failures"]["tune"]


@pytest.mark.install
def test_the_kit_packs_small_wheels_for_python_3_12(tmp_path):
    subprocess.run([sys.executable, SCRIPTS / "gpu_kit.py", "pack", "--wheels", tmp_path], check=True)
    wheels = list(tmp_path.iterdir())
    names = {wheel.name.split("-")[0].lower() for wheel in wheels}
    assert names >= {"pydantic_core", "sqlalchemy", "cachetools", "starlette", "peft", "pillow", "pytest"}
    assert names.isdisjoint({"torch", "triton", "transformers", "numpy", "av"})
    assert sum(wheel.stat().st_size for wheel in wheels) < 40 << 20
    assert any("-cp312-cp312-" in wheel.name for wheel in wheels)


def package_index(folder, *files):
    """An index that lists these wheels. They are never downloaded."""
    folder.mkdir()
    for file in files:
        (page := folder / file.split("-")[0]).mkdir(exist_ok=True)
        with (page / "index.html").open("a") as html:
            html.write(f'<a href="{file}-py3-none-any.whl">{file}</a>')
    return folder.as_uri()


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere PyPI's torch has no CUDA")
@pytest.mark.parametrize(
    ("gpu", "configured", "pytorch", "builds", "torchvision"),
    [
        (False, ["torch-3.0"], ["torch-2.9+cpu", "torch-2.12+cpu", "torchvision-0.27+cpu"], ["2.12", "0.27"], True),
        (False, ["torch-3.0", "torch-2.13+cpu", "torchvision-0.28"], ["torch-2.14+cpu"], ["2.13"], False),
        (False, ["torch-3.0"], [], [], True),
        (True, ["torch-2.13+cpu"], ["torch-2.14+cpu"], [], True),
    ],
    ids=["PyTorch's index", "pip's own sources come first", "none can be had", "a GPU"],
)
def test_serving_takes_a_cpu_torch_where_it_can(tmp_path, monkeypatch, gpu, configured, pytorch, builds, torchvision):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_INDEX_URL", package_index(tmp_path / "configured", *configured))
    monkeypatch.syspath_prepend(SCRIPTS)
    script = importlib.import_module("install")
    asked = []
    monkeypatch.setattr(script, "CPU_INDEX", package_index(tmp_path / "pytorch", *pytorch))
    monkeypatch.setattr(script, "has_gpu", lambda: gpu)
    monkeypatch.setattr(script, "install", lambda *arguments: asked.extend(arguments) or True)
    monkeypatch.setattr(script, "is_installed", lambda package: package in map(script.name_of, asked))
    assert script.install_for_serving()
    names = set(map(script.name_of, asked))
    assert [line.split("==")[1] for line in asked if "+cpu" in line] == [f"{version}+cpu" for version in builds]
    assert ("torchvision" in names) == torchvision
    assert names >= {"torch", "starlette", "llguidance"} and names.isdisjoint({"peft", "aiohttp", "ray", "pytest"})
