"""States of both kinds with no engine, and made-up usage records."""

import itertools

from sqlalchemy import insert

from polyrank.store import schema

_IDS = itertools.count()


def new_place(request, kind, folder):
    """Returns the options that name an empty state: `sqlite`, `postgres` with a folder, or PostgreSQL with `s3`."""
    if kind == "sqlite":
        return {"state_dir": folder}
    storage = str(folder)
    if kind == "s3":
        request.getfixturevalue("s3")
        storage = f"s3://bucket/{folder.name}"
    return {"database_url": request.getfixturevalue("postgres").new_database(), "storage_url": storage}


def state_arguments(place):
    return place.get("state_dir"), place.get("database_url"), place.get("storage_url")


def flags(place):
    return [f"--{name.replace('_', '-')}={value}" for name, value in place.items()]


def record(tenant, time, prompt_tokens=3, completion_tokens=4, **fields):
    return {
        "id": f"made-{next(_IDS)}",
        "time": time,
        "seconds": 0.5,
        "tenant": tenant,
        "key": None,
        "adapter": None,
        "version": None,
        "adapters": [],
        "prompt_tokens": prompt_tokens,
        "cached_tokens": prompt_tokens // 2,
        "completion_tokens": completion_tokens,
        "media": {},
        "outcome": "completed",
        **fields,
    }


def write_records(database, records):
    """Writes them as another process would."""
    with database.write() as connection:
        connection.execute(insert(schema.requests), records)
