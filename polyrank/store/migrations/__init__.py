"""Alembic's scripts. A revision's id is the state folder's format version."""
