"""Adapters: their names, versions, contents and files."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Integer, String, UniqueConstraint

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
        Column("name", String, nullable=False),
        Column("current", Integer, nullable=False),
        Column("latest", Integer, nullable=False),
        Column("pinned", Boolean, nullable=False, index=True),
        Column("modality", String, index=True),
        Column("precedence", BigInteger, nullable=False),
        Column("launched", String),
        UniqueConstraint("name", name="names_name"),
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
