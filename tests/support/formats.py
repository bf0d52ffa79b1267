"""Gives a database the tables of an earlier format, so that a test can open it as a new release would."""

import sqlalchemy
from alembic import command
from alembic.config import Config


def downgrade(url, revision):
    """Builds the tables anew with the migrations up to `revision`, and keeps the values that they have columns for."""
    engine = sqlalchemy.create_engine(url.replace("postgresql://", "postgresql+psycopg://"))
    with engine.begin() as connection:
        later = sqlalchemy.MetaData()
        later.reflect(connection)
        rows = {name: connection.execute(table.select()).mappings().all() for name, table in later.tables.items()}
        later.drop_all(connection)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "polyrank.store:migrations")
        command.upgrade(config, revision)
        earlier = sqlalchemy.MetaData()
        earlier.reflect(connection)
        for table in earlier.sorted_tables:
            if table.name != "alembic_version" and rows[table.name]:
                names = table.c.keys()
                connection.execute(table.insert(), [{name: row[name] for name in names} for row in rows[table.name]])
        if "usage_days" not in earlier.tables:  # these facts say what that table has totalled
            connection.execute(sqlalchemy.text("DELETE FROM facts WHERE substr(key, 1, 6) = 'usage_'"))
    engine.dispose()
