"""The current database tables. A change here needs a migration."""

from typing import Any

import sqlalchemy
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    TypeDecorator,
    UniqueConstraint,
)


class String(TypeDecorator[str]):
    """A text column that replaces NUL characters. PostgreSQL refuses them, and a path or a query may have one."""

    impl = sqlalchemy.String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\N{REPLACEMENT CHARACTER}")


metadata = MetaData()

facts = Table("facts", metadata, Column("key", String, primary_key=True), Column("value", String, nullable=False))

blobs = Table("blobs", metadata, Column("digest", String, primary_key=True), Column("size", BigInteger, nullable=False))

# Stored files that are being uploaded or deleted. Only these may be deleted when `blobs` does not list them.
loose_files = Table(
    "loose_files",
    metadata,
    Column("job", String, primary_key=True),  # the upload or the deletion
    Column("digest", String, primary_key=True),
    Column("time", Double, nullable=False),
)

# A content's digest covers what the adapter computes, and its owner if that is a tenant.
# Its blob's digest covers only the file's bytes, whoever sent it.
contents = Table(
    "contents",
    metadata,
    Column("digest", String, primary_key=True),
    Column("blob", String, ForeignKey("blobs.digest"), nullable=False, index=True),
    Column("manifest", JSON, nullable=False),
)

names = Table(
    "names",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("owner", String, nullable=False),  # a tenant, or empty for the operator
    Column("name", String, nullable=False),
    Column("suspended", Boolean, nullable=False),
    Column("current", Integer, nullable=False),  # 0 until a version is promoted, if the first was staged
    Column("latest", Integer, nullable=False),  # the highest version that it has ever had
    Column("pinned", Boolean, nullable=False, index=True),
    Column("modality", String, index=True),
    Column("precedence", BigInteger, nullable=False),  # of the names with one modality, the highest applies
    Column("launched", String),  # what the command line last registered under it
    Column("traffic", JSON(none_as_null=True)),  # during a split, each version's weight
    UniqueConstraint("owner", "name", name="names_owner_name"),
)

versions = Table(
    "versions",
    metadata,
    Column("name_id", Integer, ForeignKey("names.id"), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("content", String, ForeignKey("contents.digest"), nullable=False, index=True),
    Column("tokenizer", String, ForeignKey("blobs.digest"), index=True),
    Column("kept", Boolean, nullable=False),  # exempt from the limit on versions
    Column("text", JSON),
    Column("details", JSON, nullable=False),  # facts for display
    Column("status", String, nullable=False, server_default="promoted"),  # or "staged", or "rolled_back"
    Column("replaced", Integer, nullable=False, server_default="0"),  # highest for the last that ceased to be current
    Column("suspended_by", String),  # "operator" or "tenant", while this version alone is suspended
)

tenants = Table(
    "tenants",
    metadata,
    Column("id", String, primary_key=True),
    Column("created", Double, nullable=False),
    Column("settings", JSON, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, ForeignKey("tenants.id"), nullable=False, index=True),
    Column("hash", String, nullable=False, index=True, unique=True),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    Column("configured", Boolean, nullable=False),
    Column("label", String),
)

# `requests` and `audit` have no foreign keys, because they outlive the tenants and adapters that they name.
requests = Table(
    "requests",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String, nullable=False, index=True),
    Column("time", Double, nullable=False, index=True),  # when it ended
    Column("seconds", Double, nullable=False),
    Column("tenant", String, nullable=False, index=True),
    Column("key", String),
    Column("adapter", String),
    Column("adapters", JSON, nullable=False),
    Column("prompt_tokens", Integer, nullable=False),
    Column("cached_tokens", Integer, nullable=False),
    Column("completion_tokens", Integer, nullable=False),
    Column("media", JSON, nullable=False),
    Column("outcome", String, nullable=False),
    Column("version", String),  # of each name in `adapter`, joined likewise; null before format 3
)

# The totals of `requests` for each UTC day. They outlive records that are pruned.
usage_days = Table(
    "usage_days",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("day", Integer, primary_key=True, autoincrement=False, index=True),  # since 1970
    Column("digest", String, primary_key=True),  # of the next four, which may be null, or too long for an index
    Column("tenant_created", Double),  # tells apart tenants that had the same id; null for one that was already deleted
    Column("adapter", String),
    Column("version", String),
    Column("key", String),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("first_number", BigInteger, nullable=False),  # of the records that it totals
    Column("last_number", BigInteger, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    Column("actor", String, nullable=False),
    Column("action", String, nullable=False),
    Column("tenant", String),
    Column("status", Integer, nullable=False),
    Column("details", JSON),
)

# The remaining tables are how the processes that share the state communicate.
changes = Table(
    "changes",
    metadata,
    Column("kind", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("number", BigInteger, nullable=False, index=True),
)

# Contents and files that nothing has referred to since change number `since`. A request may still be using them.
orphans = Table(
    "orphans", metadata, Column("digest", String, primary_key=True), Column("since", BigInteger, nullable=False)
)

members = Table(
    "members",
    metadata,
    Column("id", String, primary_key=True),
    Column("beat", Double, nullable=False),
    Column("seen", BigInteger, nullable=False),  # the last change whose orphans this process has looked at
    Column("held", JSON, nullable=False),  # those of the orphans that its requests still use
    Column("reported", BigInteger),  # the last call for reports that it answered; null unless it is a server
    Column("report", JSON),
)

buckets = Table(
    "buckets",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("requests", Double, nullable=False),
    Column("tokens", Double, nullable=False),
    Column("time", Double, nullable=False),  # when the two amounts spent were last updated
)

# The open quota reservations of tenants that have a limit on concurrent or queued requests.
tickets = Table(
    "tickets",
    metadata,
    Column("id", String, primary_key=True),
    Column("member", String, nullable=False),
    Column("tenant", String, nullable=False, index=True),
    Column("queued", Boolean, nullable=False),
)
