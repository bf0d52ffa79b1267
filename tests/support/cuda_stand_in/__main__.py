"""Runs a command on the stand-in."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.support.cuda_stand_in.build import Unavailable, build, environment

parser = argparse.ArgumentParser(prog="python -m tests.support.cuda_stand_in", description=__doc__)
parser.add_argument("--values", action="store_true", help="compute results on the CPU; only for small models")
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if not arguments.command:
    parser.error("name a command")
try:
    library = build(Path(tempfile.mkdtemp(prefix="cuda-stand-in-")))
except Unavailable as error:
    sys.exit(str(error))
os.execvpe(arguments.command[0], arguments.command, environment(library, arguments.values))
