"""`polyrank tenants`: a client of the admin routes."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from polyrank.cli.flags import count
from polyrank.cli.remote import add_remote, call, listing, show
from polyrank.tenants.settings import TenantLimits


def _limit(text: str) -> int | None:
    return None if text == "none" else count(text)


def _put(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    settings: dict[str, Any] = {name: given[name] for name in ("weight", "sharing", "suspended") if name in given}
    if "control_tokens" in given:
        settings["control_tokens"] = None if arguments.control_tokens == "server" else arguments.control_tokens
    limits = {name: given[name] for name in TenantLimits.model_fields if name in given}
    show(arguments, "PUT", "tenants", arguments.id, json=settings | {"limits": limits})


def _suspend_or_resume(arguments: argparse.Namespace) -> None:
    call(arguments, "GET", "tenants", arguments.id)  # or a mistyped id would make a tenant
    _put(arguments)


def _list(arguments: argparse.Namespace) -> None:
    print("ID\tWEIGHT\tSHARING\tSTATE\tLIMITS")
    for tenant in listing(arguments, "tenants", "id"):
        limits = json.dumps({name: value for name, value in tenant["limits"].items() if value is not None})
        print(
            tenant["id"],
            tenant["weight"],
            tenant["sharing"],
            "suspended" if tenant["suspended"] else "active",
            limits,
            sep="\t",
        )


def _new_key(arguments: argparse.Namespace) -> None:
    body = {"expire_others_in": arguments.expire_others_in}
    if arguments.label is not None:  # only if given, since a server of an earlier release refuses the field
        body["label"] = arguments.label
    show(arguments, "POST", "tenants", arguments.id, "keys", json=body)


def _label_key(arguments: argparse.Namespace) -> None:
    show(arguments, "PATCH", "tenants", arguments.id, "keys", arguments.key, json={"label": arguments.label or None})


def _usage(arguments: argparse.Namespace) -> None:
    params = {name: getattr(arguments, name) for name in ("tenant", "start", "end", "month", "by")}
    table = call(arguments, "GET", "usage", params=params | {"format": "csv"})
    if arguments.tenant is not None and len(table.splitlines()) == 1:
        _check_ever_existed(arguments)
    print(table, end="")


def _check_ever_existed(arguments: argparse.Namespace) -> None:
    """A removed tenant still has its usage. An id with neither a tenant nor usage is a typing mistake."""
    if not call(arguments, "GET", "usage", params={"tenant": arguments.tenant})["data"]:
        call(arguments, "GET", "tenants", arguments.tenant)


def add_tenants(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def of_one(name: str, text: str, run: Callable[[Any], object]) -> argparse.ArgumentParser:
        command = add_remote(commands, name, text, run)
        command.add_argument("id", metavar="ID")
        return command

    add = of_one("add", "create a tenant, or change those of its settings that are given", _put).add_argument
    add("--weight", type=float, default=argparse.SUPPRESS)
    add("--sharing", metavar="boundaries|private|group:NAME", default=argparse.SUPPRESS)
    add(
        "--control-tokens",
        choices=("tokens", "text", "server"),
        default=argparse.SUPPRESS,
        help="how those that are typed in its messages are read; server follows the server's flag",
    )
    for name in TenantLimits.model_fields:
        add(f"--{name.replace('_', '-')}", type=_limit, metavar="N|none", default=argparse.SUPPRESS)
    add_remote(commands, "list", "list the tenants", _list)
    of_one("show", "show a tenant and its keys' ids", lambda given: show(given, "GET", "tenants", given.id))
    of_one("remove", "delete it, its keys and its adapters", lambda given: show(given, "DELETE", "tenants", given.id))
    of_one("suspend", "abort its requests and refuse new ones", _suspend_or_resume).set_defaults(suspended=True)
    of_one("resume", "end a suspension", _suspend_or_resume).set_defaults(suspended=False)
    key = of_one("key", "make a key, which is shown only now", _new_key)
    key.add_argument("--expire-others-in", type=float, metavar="SECONDS", help="to rotate its keys")
    key.add_argument("--label", help="what the key is for")
    label = of_one("label", "change a key's label, or remove it with an empty one", _label_key)
    label.add_argument("key", metavar="KEY_ID")
    label.add_argument("label", metavar="LABEL")
    revoke = of_one(
        "revoke", "revoke a key", lambda given: show(given, "DELETE", "tenants", given.id, "keys", given.key)
    )
    revoke.add_argument("key", metavar="KEY_ID")
    usage = add_remote(commands, "usage", "print usage by tenant and adapter, as CSV", _usage)
    usage.add_argument("--tenant")
    usage.add_argument("--month", metavar="YYYY-MM", help="a month of UTC, in place of --start and --end")
    usage.add_argument("--start", metavar="TIME", help="a date, a time in ISO 8601, or a Unix time")
    usage.add_argument("--end", metavar="TIME", help="the first moment that is left out")
    usage.add_argument("--by", metavar="day,adapter,version,key", help="what divides each tenant's totals")
