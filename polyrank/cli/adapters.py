"""`polyrank adapters`: a client of the admin routes, and two commands that need no server."""

import argparse
import io
import json
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from polyrank.cli.flags import add_engine_flags, add_expert_layout, engine_options, positive
from polyrank.cli.remote import add_remote, call, listing, show
from polyrank.core.config import EngineConfig
from polyrank.errors import PolyrankError

# The engine's flags that bear on an adapter.
_CHECKED = {"revision", "dtype", "quantization", "model_impl", "max_lora_rank", "max_added_tokens"}


def _on_adapter(arguments: argparse.Namespace, method: str, *path: str, **options: Any) -> None:
    show(arguments, method, "adapters", arguments.name, *path, params={"tenant": arguments.tenant}, **options)


def _add(arguments: argparse.Namespace) -> None:
    from polyrank.lora.peft.sources import Source, list_files

    given = {"modality": arguments.modality, "pinned": arguments.pinned, "expert_layout": arguments.expert_layout}
    given["staged"] = arguments.stage or None
    options = {name: value for name, value in given.items() if value is not None}
    place = {"source": arguments.source, "revision": arguments.revision, "subfolder": arguments.subfolder}
    if arguments.on_server or not Path(arguments.source).is_dir():
        return _on_adapter(arguments, "PUT", json=place | options)
    with ExitStack() as stack:
        files = {
            name: (name, stack.enter_context(open_file()))
            for name, open_file in list_files(Source(*place.values())).items()
        }
        return _on_adapter(arguments, "PUT", files=files, data=options)


def _share(text: str) -> tuple[int, float]:
    version, _, weight = text.partition("=")
    try:
        return int(version), int(weight) if weight.isdecimal() else float(weight)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not VERSION=WEIGHT, such as 2=10") from None


def _split(arguments: argparse.Namespace) -> None:
    weights = dict(arguments.shares)
    if len(weights) < len(arguments.shares):
        raise PolyrankError("A version is given twice")
    _on_adapter(arguments, "PUT", "traffic", json={"weights": weights})


def _promote(arguments: argparse.Namespace) -> None:
    name, _, in_name = arguments.name.partition("@")
    given = [version for version in (in_name, arguments.number, arguments.version) if version]
    if len(given) != 1:
        raise PolyrankError("Give the version to promote once: NAME VERSION, NAME@VERSION or --version")
    arguments.name = name
    _on_adapter(arguments, "POST", "promote", json={"version": given[0]})


def _download(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise PolyrankError(f"{folder} is not an empty folder")
    params = {"tenant": arguments.tenant}
    adapter = call(arguments, "GET", "adapters", arguments.name, params=params)
    selector = f"{adapter['name']}@{adapter['version']}"
    archive = call(arguments, "GET", "adapters", selector, "download", params=params)
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    print(f"Wrote {selector} to {folder}")


def _list(arguments: argparse.Namespace) -> None:
    print("NAME\tVERSION\tRANK\tDIGEST\tSOURCE\tTIER")
    for adapter in listing(arguments, "adapters", "name", tenant=arguments.tenant):
        print(
            adapter["name"],
            adapter["version"],
            adapter["rank"],
            adapter["digest"][:12],
            adapter["source"],
            adapter["tier"],
            sep="\t",
        )


def _check(arguments: argparse.Namespace) -> None:
    from polyrank.core.frontend.adapter_inspection import inspect_adapter
    from polyrank.lora.peft.sources import Source

    source = Source(
        arguments.source, arguments.adapter_revision, arguments.subfolder, expert_layout=arguments.expert_layout
    )
    print(json.dumps(inspect_adapter(source, engine_options(arguments)), indent=2))


def _convert(arguments: argparse.Namespace) -> None:
    from polyrank.lora.peft.unpickle import convert

    convert(arguments.folder, arguments.new_folder)
    print(f"Wrote {arguments.new_folder}")


def add_adapters(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def remote(name: str, text: str, run: Any, named: bool = True) -> argparse.ArgumentParser:
        command = add_remote(commands, name, text, run)
        if named:
            command.add_argument("name", metavar="NAME")
        command.add_argument("--tenant", help="whose adapter it is (default: the operator's, which all may use)")
        return command

    adding = remote("add", "register an adapter, or its next version", _add)
    add_expert_layout(adding)
    add = adding.add_argument
    add("source", metavar="SOURCE", help="a folder, which is uploaded; or a hub id or URL, which the server fetches")
    add("--on-server", action="store_true", help="the folder is the server's")
    for flag in "--revision", "--subfolder", "--modality":
        add(flag)
    add("--pinned", action=argparse.BooleanOptionalAction, help="keep it in memory")
    add("--stage", action="store_true", help="store it as NAME@VERSION, without making it the current version")
    remote("list", "list the adapters", _list, named=False)
    remote("show", "show an adapter and its versions", lambda given: _on_adapter(given, "GET"))
    remote("remove", "delete an adapter, or NAME@VERSION alone", lambda given: _on_adapter(given, "DELETE"))
    remote(
        "suspend",
        "abort the requests of an adapter, or of NAME@VERSION alone, and refuse new ones",
        lambda given: _on_adapter(given, "PATCH", json={"suspended": True}),
    )
    remote("resume", "end a suspension", lambda given: _on_adapter(given, "PATCH", json={"suspended": False}))
    remote(
        "keep",
        "exempt NAME@VERSION from the limit on versions",
        lambda given: _on_adapter(given, "PATCH", json={"kept": not given.undo}),
    ).add_argument("--undo", action="store_true", help="end the exemption")
    downloading = remote("download", "save an adapter, or NAME@VERSION, as a PEFT folder", _download)
    downloading.add_argument("folder", metavar="FOLDER", type=Path)
    splitting = remote("split", "share an adapter's requests out among its versions", _split)
    splitting.add_argument("shares", metavar="VERSION=WEIGHT", nargs="+", type=_share)
    promoting = remote("promote", "make a version the current one, and end any split", _promote)
    promoting.add_argument("number", metavar="VERSION", nargs="?", type=positive)
    promoting.add_argument("--version", type=positive, help="the same as VERSION")
    remote(
        "rollback",
        "return to an earlier version, and end any split",
        lambda given: _on_adapter(given, "POST", "rollback", json={"version": given.version}),
    ).add_argument("--version", type=positive, help="default: the last that served before and was not rolled back")

    check = commands.add_parser("check", help="say what an adapter is, or what is wrong with it; needs no server")
    check.set_defaults(run=_check)
    check.add_argument("source", metavar="SOURCE", help="folder, hub id or URL")
    check.add_argument("--model", help="the base model (default: the one that the adapter names)")
    check.add_argument("--adapter-revision")
    check.add_argument("--subfolder")
    add_expert_layout(check)
    add_engine_flags(check, *EngineConfig.model_fields.keys() - _CHECKED)

    convert = commands.add_parser("convert", help="turn a pickled adapter that you trust into safetensors")
    convert.set_defaults(run=_convert)
    convert.add_argument("folder", metavar="FOLDER", type=Path)
    convert.add_argument("new_folder", metavar="NEW_FOLDER", type=Path)
