"""The `polyrank` command. Each command imports what it needs, so that `--help` is quick."""

import argparse
import gc
import sys
from collections.abc import Sequence

from polyrank import __version__
from polyrank.cli.adapters import add_adapters
from polyrank.cli.bench import add_bench
from polyrank.cli.launch_lines import translate
from polyrank.cli.logs import start_logging
from polyrank.cli.run_batch import add_run_batch
from polyrank.cli.serve import add_demo, add_serve
from polyrank.cli.state import add_state
from polyrank.cli.tenants import add_tenants
from polyrank.cli.verify import add_verify
from polyrank.errors import PolyrankError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="polyrank", description="Serve many LoRA fine-tunes of one model.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_serve(commands.add_parser("serve", help="serve a model and its adapters", allow_abbrev=False))
    add_run_batch(commands.add_parser("run-batch", help="answer a file of requests", allow_abbrev=False))
    add_demo(commands.add_parser("demo", help="serve SmolVLM with three example adapters, and show a mixed batch"))
    add_verify(commands.add_parser("verify", help="check a model and its adapters against transformers + PEFT"))
    add_adapters(commands.add_parser("adapters", help="manage a server's adapters, or check and convert folders"))
    add_tenants(commands.add_parser("tenants", help="manage a server's tenants and keys"))
    add_state(commands.add_parser("state", help="back up, restore or move adapters, tenants and usage"))
    add_bench(commands.add_parser("bench", help="measure a server"))
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    argv = list(words)
    notices: list[str] = []
    if argv[:1] in (["serve"], ["run-batch"]):
        flags, notices = translate(argv[1:])
        argv = [argv[0], *flags]
    return build_parser().parse_args(argv, argparse.Namespace(argv=argv, notices=notices))


def main(argv: Sequence[str] | None = None) -> None:
    start_logging()
    gc.set_threshold(20_000)  # collections take a quarter of the time of importing torch and transformers
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        arguments.run(arguments)
    except (PolyrankError, OSError) as error:
        sys.exit(f"polyrank: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"polyrank: This command needs a package that is not installed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
