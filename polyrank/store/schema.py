"""The tables as they are today. A change here needs a migration."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Integer, MetaData, String, Table, UniqueConstraint

metadata = MetaData()

facts = Table("facts", metadata, Column("key", String, primary_key=True), Column("value", String, nullable=False))

blobs = Table("blobs", metadata, Column("digest", String, primary_key=True), Column("size", BigInteger, nullable=False))

# An adapter's digest is of its maths. Its blob's is of the file, which could hold the same values in other types.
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
    Column("name", String, nullable=False),
    Column("current", Integer, nullable=False),
    Column("latest", Integer, nullable=False),  # the highest version that it has ever had
    Column("pinned", Boolean, nullable=False, index=True),
    Column("modality", String, index=True),
    Column("precedence", BigInteger, nullable=False),  # of the names with one modality, the highest acts
    Column("launched", String),  # what the command line last registered under it
    UniqueConstraint("name", name="names_name"),
)

versions = Table(
    "versions",
    metadata,
    Column("name_id", Integer, ForeignKey("names.id"), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("content", String, ForeignKey("contents.digest"), nullable=False, index=True),
    Column("tokenizer", String, ForeignKey("blobs.digest"), index=True),
    Column("kept", Boolean, nullable=False),  # whatever the retention limit
    Column("text", JSON),
    Column("details", JSON, nullable=False),  # what is only shown
)
