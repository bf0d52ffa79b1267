"""`polyrank verify`."""

import argparse
import sys
from pathlib import Path

from polyrank.cli.flags import add_engine_flags, add_expert_layout, engine_options, positive
from polyrank.core.config import EngineConfig

# These engine flags are left out, because the transformers + PEFT reference would not follow them.
_NOT_VERIFIED = """tokenizer chat_template served_model_name default_chat_template_kwargs tool_call_parser
    control_tokens reasoning_parser generation_config override_generation_config seed
    chat_template_content_format""".split()


def add_verify(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_verify)
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub id or folder of the base model")
    add("adapters", nargs="*", metavar="ADAPTER", help="hub id or folder of a PEFT adapter")
    add("--prompt", default="Describe what you have been given, in one sentence.")
    add("--image", type=Path, metavar="FILE", help="in place of a synthetic image")
    add("--audio", type=Path, metavar="FILE", help="in place of synthetic audio")
    add("--video", type=Path, metavar="FILE", help="in place of a synthetic video")
    add("--max-tokens", type=positive, default=8, metavar="N")
    add("--tolerance", type=float, default=2e-3, help="in log-probabilities; the default suits float32, as used here")
    add_expert_layout(parser)
    add_engine_flags(parser, *_NOT_VERIFIED)


def _verify(arguments: argparse.Namespace) -> None:
    import rich

    from polyrank.verify.compare import table, verify

    options = {"dtype": "float32", **engine_options(arguments)}
    config = EngineConfig.checked(options.pop("model"), options)
    if config.quantization == "w8a8":
        sys.exit("transformers + PEFT cannot follow --quantization w8a8, which rounds activations. Verify without it")
    given = {"image": arguments.image, "audio": arguments.audio, "video": arguments.video}
    files = {name: file for name, file in given.items() if file}
    findings = verify(
        config, arguments.adapters, arguments.prompt, files, arguments.max_tokens, arguments.expert_layout
    )
    rich.print(table(findings, arguments.tolerance))
    if failed := sum(not finding.passes(arguments.tolerance) for finding in findings):
        sys.exit(f"{failed} of {len(findings)} answers differ from transformers + PEFT by over {arguments.tolerance:g}")
    print(f"All {len(findings)} answers equal transformers + PEFT within {arguments.tolerance:g}")
