"""What the commands that call a server's admin routes share."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from polyrank.errors import PolyrankError


def add_remote(
    commands: Any, name: str, text: str, run: Callable[[argparse.Namespace], object]
) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=text)
    command.set_defaults(run=run)
    command.add_argument("--url", default=os.environ.get("POLYRANK_URL", "http://127.0.0.1:8000"))
    command.add_argument("--admin-key", default=os.environ.get("POLYRANK_ADMIN_KEY"))
    return command


def _escaped(segment: str) -> str:
    """Escapes dots too, or the client would resolve `..` and call another route."""
    return quote(segment, safe="").replace(".", "%2E")


def call(
    arguments: argparse.Namespace, method: str, *path: str, params: dict[str, Any] | None = None, **options: Any
) -> Any:
    """Calls the route at `path` below /admin, and returns its JSON, the text of CSV, or the bytes of a zip."""
    import httpx

    url = "/".join([arguments.url.rstrip("/").removesuffix("/v1"), "admin", *map(_escaped, path)])
    options["headers"] = {"authorization": f"Bearer {arguments.admin_key}"} if arguments.admin_key else {}
    params = {name: value for name, value in (params or {}).items() if value is not None}
    try:
        response = httpx.request(method, url, params=params, timeout=httpx.Timeout(None, connect=10), **options)
        if response.is_error:
            raise PolyrankError(response.json()["error"]["message"])
        if response.headers.get("content-type") == "application/zip":
            return response.content
        return response.text if params.get("format") == "csv" else response.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise PolyrankError(f"No Polyrank server answers at {arguments.url}: {error}") from error


def show(arguments: argparse.Namespace, method: str, *path: str, **options: Any) -> None:
    print(json.dumps(call(arguments, method, *path, **options), indent=2))


def listing(arguments: argparse.Namespace, route: str, key: str, **params: Any) -> Iterator[dict[str, Any]]:
    page: dict[str, Any] = {"data": [{key: ""}], "has_more": True}
    while page["has_more"]:
        page = call(arguments, "GET", route, params={"after": page["data"][-1][key], **params})
        yield from page["data"]
