"""An empty SQLite or PostgreSQL database. `.ci/run` starts the server, and names its folder."""

import os
import secrets
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import sqlalchemy

SERVER = "TEST_POSTGRES"
NO_SERVER = SERVER not in os.environ and "CI" not in os.environ
POSTGRES = pytest.param(
    "postgresql", marks=pytest.mark.skipif(NO_SERVER, reason="run it under .ci/run")
)
KINDS = ["sqlite", POSTGRES]


@dataclass
class Database:
    engine: sqlalchemy.Engine
    heading: str
    folder: Path

    def execute(self, statement, rows=None):
        with self.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), rows)
            return result.all() if result.returns_rows else None

    def create(self, table, columns, rows):
        self.execute(f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))})")
        places = ", ".join(f":{name}" for name in columns)
        rows = [dict(zip(columns, row, strict=True)) for row in rows]
        self.execute(f"INSERT INTO {table} VALUES ({places})", rows)

    def query(self, statement, name="query.sql"):
        (path := self.folder / name).write_text(self.heading + statement)
        return path


@contextmanager
def new_database(kind, folder):
    if kind == "sqlite":
        engine = sqlalchemy.create_engine(
            f"sqlite:///{folder}/ward.db", poolclass=sqlalchemy.NullPool
        )
        yield Database(engine, "-- database: sqlite:///ward.db\n", folder)
        return
    assert SERVER in os.environ, "with CI set, run the tests under .ci/run, which starts PostgreSQL"
    server, name = Path(os.environ[SERVER]), f"test_{secrets.token_hex(8)}"
    url = f"postgresql://tester@/postgres?host={server}&options=-csearch_path={name}"
    opened = sqlalchemy.make_url(url).set(password=(server / "password").read_text().strip())
    engine = sqlalchemy.create_engine(opened, poolclass=sqlalchemy.NullPool)
    heading = f"-- database: {url}\n-- password-file: {server}/password\n"
    (database := Database(engine, heading, folder)).execute(f"CREATE SCHEMA {name}")
    yield database
    database.execute(f"DROP SCHEMA {name} CASCADE")
