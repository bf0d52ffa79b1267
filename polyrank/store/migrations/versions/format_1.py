"""Adapters, tenants, keys, usage and the audit log."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Integer, String, UniqueConstraint

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table("facts", Column("key", String, primary_key=True), Column("value", String, nullable=False))
    op.create_table("blobs", Column("digest", String, primary_key=True), Column("size", BigInteger, nullable=False))
    op.create_table(
        "contents",
        Column("digest", String, primary_key=True),
        Column("blob", String, ForeignKey("blobs.digest"), nullable=False, index=True),
        Column("manifest", JSON, nullable=False),
    )
    op.create_table(
        "names",
        Column("id", Integer, primary_key=True),
        Column("owner", String, nullable=False),
        Column("name", String, nullable=False),
        Column("suspended", Boolean, nullable=False),
        Column("current", Integer, nullable=False),
        Column("latest", Integer, nullable=False),
        Column("pinned", Boolean, nullable=False, index=True),
        Column("modality", String, index=True),
        Column("precedence", BigInteger, nullable=False),
        Column("launched", String),
        UniqueConstraint("owner", "name", name="names_owner_name"),
    )
    op.create_table(
        "versions",
        Column("name_id", Integer, ForeignKey("names.id"), primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("content", String, ForeignKey("contents.digest"), nullable=False, index=True),
        Column("tokenizer", String, ForeignKey("blobs.digest"), index=True),
        Column("kept", Boolean, nullable=False),
        Column("text", JSON),
        Column("details", JSON, nullable=False),
    )
    op.create_table(
        "tenants",
        Column("id", String, primary_key=True),
        Column("created", Double, nullable=False),
        Column("settings", JSON, nullable=False),
    )
    op.create_table(
        "keys",
        Column("id", String, primary_key=True),
        Column("tenant", String, ForeignKey("tenants.id"), nullable=False, index=True),
        Column("hash", String, nullable=False, index=True, unique=True),
        Column("created", Double, nullable=False),
        Column("expires", Double),
        Column("configured", Boolean, nullable=False),
    )
    op.create_table(
        "requests",
        Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("id", String, nullable=False, index=True),
        Column("time", Double, nullable=False, index=True),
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
    )
    op.create_table(
        "audit",
        Column("id", Integer, primary_key=True),
        Column("time", Double, nullable=False),
        Column("actor", String, nullable=False),
        Column("action", String, nullable=False),
        Column("tenant", String),
        Column("status", Integer, nullable=False),
        Column("details", JSON),
    )
