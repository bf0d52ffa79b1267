"""Checks, tunes and measures Polyrank on a GPU machine that has torch, Triton and transformers, but no network.

On any machine with a network, `make gpu-kit` packs the other wheels into .gpu-kit. Copy the checkout with that folder,
and run a stage there. Nothing is installed: the wheels are unpacked into a temporary folder.

    python scripts/gpu_kit.py check|tune|figures [--out FOLDER] [flags of `polyrank bench gpu`]
    python scripts/gpu_kit.py pytest [pytest's arguments]

This script needs only the standard library.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from requirements import ROOT, dependencies, name_of

MOST_BYTES = 40 << 20
STAGES = "check", "tune", "figures"
STAGE_SECONDS = 475  # `polyrank bench gpu` ends itself before this, unless it hangs outside its parts

# The GPU machine's own: torch and transformers, and what they bring.
_PRESENT = "torch transformers huggingface-hub tokenizers safetensors numpy jinja2 pyyaml tqdm filelock fsspec".split()
_UNUSED = "av soundfile soxr aiohttp".split()  # by any stage: they are for audio, and for the load client
_NEEDING_TORCH = "peft accelerate torchvision".split()  # packed without their dependencies
_TORCHVISION = "torchvision==0.26.*"  # it is compiled against one version of torch: this one against 2.11
_FOR_TESTS = "pytest pytest-timeout".split()
_TARGET = ["--python-version=3.12", "--only-binary=:all:"]
_TARGET += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_31", "_2_28", "_2_27", "_2_24", "_2_17", "2014")]


def pack(folder: Path) -> None:
    wanted = [line.replace("[standard]", "") for line in dependencies() if name_of(line) not in _PRESENT + _UNUSED]
    alone = [line for line in wanted if name_of(line) in _NEEDING_TORCH]
    others = [line for line in wanted if line not in alone]
    for old in folder.glob("*.whl"):
        old.unlink()
    download = [sys.executable, "-m", "pip", "download", "--quiet", *_TARGET, f"--dest={folder}"]
    subprocess.run([*download, *others, *_FOR_TESTS], check=True)
    subprocess.run([*download, "--no-deps", *alone, _TORCHVISION], check=True)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all, are in {folder}")
    if sum(sizes) >= MOST_BYTES:
        sys.exit(f"The kit must stay under {MOST_BYTES >> 20} MiB")


def unpack(folder: Path, site: Path) -> dict[str, str]:
    """Returns an environment in which Python finds the checkout and the wheels."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        print(f"{folder} has no wheels, so only this machine's packages are used; see `make gpu-kit`", file=sys.stderr)
    if sys.version_info[:2] != (3, 12) and any("-cp312-cp312-" in wheel.name for wheel in wheels):
        sys.exit(
            f"The wheels in {folder} are for Python 3.12. Elsewhere, install Polyrank and run `polyrank bench gpu`"
        )
    for wheel in wheels:
        if wheel.name.startswith("torchvision-") and importlib.util.find_spec("torchvision"):
            continue  # the machine's own fits its torch
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    paths = [str(ROOT), str(site), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_OFFLINE": "1"}


def run_stage(stage: str, out: Path, flags: list[str], environment: dict[str, str]) -> int:
    """Leaves STAGE.json and STAGE.log in `out`. A table that `tune` has left there is used by the later stages."""
    tiles = out / "tuned"
    tiles.mkdir(parents=True, exist_ok=True)
    report_path = out / f"{stage}.json"
    log_path = out / f"{stage}.log"
    report_path.unlink(missing_ok=True)
    command = [sys.executable, "-m", "polyrank", "bench", "gpu", f"--stage={stage}", f"--json={report_path}"]
    command += [f"--tiles-dir={tiles}", *flags]
    own_limit = any(flag.startswith("--seconds") for flag in flags)
    print(f"Running the stage {stage}. Its log is {log_path}", flush=True)
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command,
            env={"POLYRANK_TILES_DIR": str(tiles), **environment},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(None if own_limit else STAGE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a server that a stopped part left behind, too
    status = process.wait()

    text = log_path.read_text(errors="replace")
    report = json.loads(report_path.read_text()) if report_path.exists() else {"run": {"complete": 0}}
    if status and "failures" not in report:
        report["failures"] = {stage: f"It ended with the status {status}:\n{text[-4000:]}"}
        report_path.write_text(json.dumps(report, indent=2) + "\n")
    print(text[-10000:])
    return int(bool(status) or not report["run"]["complete"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("command", choices=("pack", *STAGES, "pytest"))
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="default: gpu-results")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".gpu-kit", help="default: .gpu-kit in the checkout")
    arguments, flags = parser.parse_known_args()
    if arguments.command == "pack":
        if flags:
            parser.error(f"pack takes no {flags[0]}")
        pack(arguments.wheels)
        return 0
    with tempfile.TemporaryDirectory(prefix="polyrank-kit-") as site:
        environment = unpack(arguments.wheels, Path(site))
        if arguments.command == "pytest":
            return subprocess.run([sys.executable, "-m", "pytest", *flags], env=environment, cwd=ROOT).returncode
        return run_stage(arguments.command, arguments.out.absolute(), flags, environment)


if __name__ == "__main__":
    sys.exit(main())
