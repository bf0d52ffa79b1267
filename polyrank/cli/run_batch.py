"""`polyrank run-batch`."""

import argparse
import asyncio
import logging
from contextlib import closing
from pathlib import Path

from polyrank.cli.flags import add_engine_flags, engine_options, positive
from polyrank.cli.serve import lora_module, with_engine_process
from polyrank.errors import ConfigError
from polyrank.server.batch.files import BatchFiles

logger = logging.getLogger(__name__)


def add_run_batch(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_batch)
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub id or folder of the base model; also --model MODEL")
    add("-i", "--input-file", type=Path, required=True, metavar="FILE", help="requests, in OpenAI's batch format")
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="answers; a rerun keeps the good ones")
    add("--max-inflight", type=positive, default=512, metavar="N", help="requests open at once (default: 512)")
    add("--strict-fields", action="store_true", help="refuse a request's unknown fields, rather than ignore them")
    add("--lora-modules", nargs="+", action="extend", default=[], type=lora_module, metavar="NAME=SOURCE")
    add_engine_flags(parser)


def _run_batch(arguments: argparse.Namespace) -> None:
    for notice in arguments.notices:
        logger.warning("%s", notice)
    if len(dict(arguments.lora_modules)) < len(arguments.lora_modules):
        raise ConfigError("--lora-modules gives one name twice")
    with closing(BatchFiles(arguments.input_file, arguments.output_file, arguments.model)) as files:
        total = len(files.rows)
        remaining = len(files.unanswered())
        if remaining < total:
            logger.info("An earlier run has answered %d of the %d requests", total - remaining, total)
        if remaining:
            _answer(arguments, files)
        files.finish()
        failed = len(files.unanswered())
    logger.info("%s has %d answers and %d errors", arguments.output_file, total - failed, failed)


def _answer(arguments: argparse.Namespace, files: BatchFiles) -> None:
    from polyrank.core.engine import Engine
    from polyrank.server.app import launch_adapters, tune_process
    from polyrank.server.batch.runner import BatchRunner

    with Engine(**with_engine_process(engine_options(arguments))) as engine:
        launch_adapters(engine, arguments.lora_modules)
        tune_process(engine)
        asyncio.run(BatchRunner(engine, files, arguments.max_inflight, arguments.strict_fields).run())
