"""`polyrank adapters`: a client of the admin routes, and two commands that need no server."""

import argparse
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

from polyrank.cli.flags import add_engine_flags, engine_options, positive
from polyrank.core.config import EngineConfig
from polyrank.errors import PolyrankError

_CHECKED = {"revision", "dtype", "max_lora_rank", "max_added_tokens"}  # the engine's flags that bear on an adapter


def _call(arguments: argparse.Namespace, method: str, suffix: str = "", **options: Any) -> Any:
    import httpx

    name = f"/{quote(arguments.name, safe='')}" if "name" in arguments else ""
    url = f"{arguments.url.rstrip('/').removesuffix('/v1')}/admin/adapters{name}{suffix}"
    headers = {"authorization": f"Bearer {arguments.admin_key}"} if arguments.admin_key else {}
    try:
        response = httpx.request(method, url, headers=headers, timeout=httpx.Timeout(None, connect=10), **options)
        reply = response.json()
        if response.is_error:
            raise PolyrankError(reply["error"]["message"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise PolyrankError(f"No Polyrank server answers at {arguments.url}: {error}") from error
    return reply


def _print(record: Any) -> None:
    print(json.dumps(record, indent=2))


def _add(arguments: argparse.Namespace) -> None:
    from polyrank.lora.sources import Source, list_files

    options = {name: value for name in ("modality", "pinned") if (value := getattr(arguments, name)) is not None}
    place = {"source": arguments.source, "revision": arguments.revision, "subfolder": arguments.subfolder}
    if arguments.on_server or not Path(arguments.source).is_dir():
        return _print(_call(arguments, "PUT", json=place | options))
    with ExitStack() as stack:
        files = {
            name: (name, stack.enter_context(each())) for name, each in list_files(Source(*place.values())).items()
        }
        return _print(_call(arguments, "PUT", files=files, data=options))


def _list(arguments: argparse.Namespace) -> None:
    print("NAME\tVERSION\tRANK\tDIGEST\tSOURCE")
    page: dict[str, Any] = {"data": [{"name": ""}], "has_more": True}
    while page["has_more"]:
        page = _call(arguments, "GET", params={"after": page["data"][-1]["name"]})
        for each in page["data"]:
            print(each["name"], each["version"], each["rank"], each["digest"][:12], each["source"], sep="\t")


def _check(arguments: argparse.Namespace) -> None:
    from polyrank.core.inspection import inspect_adapter
    from polyrank.lora.sources import Source

    source = Source(arguments.source, arguments.adapter_revision, arguments.subfolder)
    _print(inspect_adapter(source, engine_options(arguments)))


def _convert(arguments: argparse.Namespace) -> None:
    from polyrank.lora.unpickle import convert

    convert(arguments.folder, arguments.new_folder)
    print(f"Wrote {arguments.new_folder}")


def add_adapters(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def remote(name: str, text: str, run: Any, named: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text)
        command.set_defaults(run=run)
        if named:
            command.add_argument("name", metavar="NAME")
        command.add_argument("--url", default=os.environ.get("POLYRANK_URL", "http://127.0.0.1:8000"))
        command.add_argument("--admin-key", default=os.environ.get("POLYRANK_ADMIN_KEY"))
        return command

    add = remote("add", "register an adapter, or its next version", _add).add_argument
    add("source", metavar="SOURCE", help="a folder, which is uploaded; or a hub id or URL, which the server fetches")
    add("--on-server", action="store_true", help="the folder is the server's")
    for flag in "--revision", "--subfolder", "--modality":
        add(flag)
    add("--pinned", action=argparse.BooleanOptionalAction, help="keep it in memory")
    remote("list", "list the adapters", _list, named=False)
    remote("show", "show an adapter and its versions", lambda arguments: _print(_call(arguments, "GET")))
    remote("remove", "delete an adapter and its versions", lambda arguments: _print(_call(arguments, "DELETE")))
    remote(
        "rollback",
        "make an earlier version the current one",
        lambda arguments: _print(_call(arguments, "POST", "/rollback", json={"version": arguments.version})),
    ).add_argument("--version", type=positive, help="default: the one before the current")

    check = commands.add_parser("check", help="say what an adapter is, or what is wrong with it; needs no server")
    check.set_defaults(run=_check)
    check.add_argument("source", metavar="SOURCE", help="folder, hub id or URL")
    check.add_argument("--model", help="the base model (default: the one that the adapter names)")
    check.add_argument("--adapter-revision")
    check.add_argument("--subfolder")
    add_engine_flags(check, *EngineConfig.model_fields.keys() - _CHECKED)

    convert = commands.add_parser("convert", help="turn a pickled adapter that you trust into safetensors")
    convert.set_defaults(run=_convert)
    convert.add_argument("folder", metavar="FOLDER", type=Path)
    convert.add_argument("new_folder", metavar="NEW_FOLDER", type=Path)
