"""Installed away from the checkout, the package serves an adapter. Only its dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polyrank.kernels.cpu.library import best_instruction_set, instruction_set_for
from tests.support.oracle import TOLERANCE
from tests.support.serving import launched

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
TUNED = f"Kernels: cpu ({instruction_set_for(torch.float32, best_instruction_set())})"


@pytest.fixture
def source(tmp_path):
    """The project's files, with nothing that a build left behind."""
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "polyrank", tmp_path / "source" / "polyrank", ignore=built)
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def install_and_serve(requirement, lm, folder, **environment):
    """Returns the server's log."""
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir", "--target", site]
    subprocess.run([*pip, requirement], check=True, env=os.environ | environment)
    # -S keeps the checkout's editable install out of sight; the dependencies are put back by path.
    paths = [str(site), *(path for path in sys.path if path.endswith("site-packages"))]
    command = [sys.executable, "-S", site / "bin" / "polyrank", "serve", lm.source, "--device", "cpu"]
    command += ["--lora-modules", f"A={lm.adapters['A']}"]
    body = {"model": "A", "prompt": [1, 2, 3], "temperature": 0, "logprobs": 0, "return_token_ids": True}
    with launched(command, folder / "log", cwd=site, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}) as http:
        (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    expected = lm.logprobs("A", [1, 2, 3], choice["token_ids"]).amax(1).tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
    assert len(list(site.glob("polyrank/demo/adapters/*/*.safetensors"))) == 3
    return (folder / "log").read_text()


def test_from_a_wheel_built_from_the_source_distribution(source, lm, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--quiet", source], check=True)
    (wheel,) = (source / "dist").glob("*-abi3-*.whl")
    assert TUNED in install_and_serve(wheel, lm, tmp_path, CC="false", CXX="false")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.slow
def test_from_a_git_url(source, lm, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "All"]:
        subprocess.run([*git, *command], check=True)
    assert TUNED in install_and_serve(f"git+{source.as_uri()}", lm, tmp_path)


def test_without_a_compiler_it_runs_on_the_reference_and_says_so(source, lm, tmp_path):
    log = install_and_serve(source, lm, tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    assert "Install a C++ compiler" in log
    assert "Kernels: reference" in log
