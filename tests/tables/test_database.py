"""A query in place of a file, on SQLite and on a real PostgreSQL."""

import logging
import traceback

import pandas as pd
import pytest
import sqlalchemy

from flower_secure.analyses import rehearse_study
from flower_secure.errors import FileError, SettingError
from flower_secure.tables import limits
from flower_secure.tables.database import read_query
from flower_secure.tables.schema import parse_schema
from flower_secure.tables.table import Reading, read_columns
from tests.consortium.parties import command
from tests.databases import KINDS, POSTGRES, new_database

TYPES = {
    "mrn": "BIGINT",
    "dose": "NUMERIC(8, 3)",
    "weight": "REAL",
    "stage": "NUMERIC(3, 1)",
    "seen": "DATE",
    "gone": "TIMESTAMP",
    "died": "BOOLEAN",
    "ward": "TEXT",
}
# As floats, the first two ids would be one.
ROWS = [
    (2**53, 1.234, 70.1, 2, "2024-02-01", "2024-02-03 12:00:00", True, "Süd, 100%"),
    (2**53 + 1, 20, 1e-7, 2.5, "2301-12-13", "2301-12-14 06:00:00", False, "west"),
    (2**63 - 1, None, None, None, None, None, None, None),
]
CLEAN = """mrn,dose,weight,stage,seen,gone,died,ward
9007199254740992,1.234,70.1,2,2024-02-01,2024-02-03 12:00:00,{1},"Süd, 100%"
9007199254740993,20,0.0000001,2.5,2301-12-13,2301-12-14 06:00:00,{0},west
9223372036854775807,,,,,,,
"""
SCHEMA = """format = 1
patient_column = "mrn"
columns = [
  { name = "mrn", type = "unused", tier = "identifier" },
  { name = "dose", type = "number", range = [0, 50] },
  { name = "weight", type = "number", range = [0, 200] },
  { name = "stage", type = "category", categories = ["2", "2.5"], as_text = true },
  { name = "seen", type = "unused" },
  { name = "gone", type = "unused" },
  { name = "died", type = "category", categories = ["0", "1"] },
  { name = "ward", type = "category", categories = ["Süd, 100%", "west"] },
]
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i, i + 1 FROM n"
SECRET = "hunter2"


@pytest.fixture(params=KINDS)
def database(request, tmp_path):
    with new_database(request.param, tmp_path) as made:
        made.create("visits", TYPES, ROWS)
        yield made


def read(path, schema=SCHEMA):
    table = read_columns(path, parse_schema(schema), Reading(list(TYPES), ["seen", "gone"]))
    return table.values().assign(patients=table.patients)


def clean(folder, *booleans):
    (path := folder / "clean.csv").write_text(CLEAN.format(*booleans), encoding="utf-8")
    return path


def failure_of(path):
    with pytest.raises(FileError) as failure:
        read_query(path)
    return "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("keys", ["", 'decimal = ","\ndate_format = "%Y-%m-%d"\n'])
def test_a_databases_types_give_the_clean_files_result(database, keys):
    query = database.query("SELECT * FROM visits WHERE ':x%' LIKE ':%' ORDER BY mrn;\n-- The end")
    expected = read(clean(database.folder, 0, 1))
    assert expected["patients"].nunique() == 3
    pd.testing.assert_frame_equal(read(query, keys + SCHEMA), expected, check_exact=True)


@pytest.mark.parametrize("database", [POSTGRES], indirect=True)
def test_a_boolean_may_go_by_its_words_and_a_time_by_its_zone(database):
    schema = SCHEMA.replace('"0", "1"', '"false", "true"')
    columns = ", ".join(TYPES).replace("gone", "gone AT TIME ZONE 'UTC' AS gone")
    query = database.query(f"SELECT {columns} FROM visits ORDER BY mrn")
    assert read(query, schema).equals(read(clean(database.folder, "false", "true"), schema))


def test_each_value_of_a_mixed_column_is_read_by_its_own_type(tmp_path):
    with new_database("sqlite", tmp_path) as database:
        database.create("doses", {"dose": ""}, [(1.234,), ("1.234",), ("2,5",), (7,)])
    schema = (
        'format = 1\ndecimal = ","\ncolumns = [{name = "dose", type = "number", range = [0, 2e3]}]'
    )
    query = database.query("SELECT dose FROM doses")
    table = read_columns(query, parse_schema(schema), Reading(["dose"]))
    assert table.numbers("dose").tolist() == [1.234, 1234, 2.5, 7]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM visits",
        "DELETE FROM visits RETURNING mrn",
        "SELECT 1; COMMIT; DELETE FROM visits; COMMIT; SELECT 1",
    ],
)
def test_a_query_changes_nothing(database, statement):
    assert "the query failed" in failure_of(database.query(statement))
    assert database.execute("SELECT count(*) FROM visits") == [(3,)]


@pytest.mark.parametrize("database", [POSTGRES], indirect=True)
def test_nor_does_a_function_that_it_calls(database):
    database.execute("CREATE SEQUENCE calls")
    assert "read-only transaction" in failure_of(database.query("SELECT nextval('calls')"))


@pytest.mark.parametrize(("limit", "unit"), [("ROWS", "rows"), ("BYTES", "bytes")])
def test_an_endless_query_is_stopped_at_a_limit(database, monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 40_000)
    assert f"more than 40,000 {unit}" in failure_of(database.query(ENDLESS))


def test_a_fault_is_named_and_quotes_no_value(database):
    assert "nowhere" in failure_of(database.query("SELECT nowhere FROM visits"))
    is_sqlite = database.engine.name == "sqlite"
    quoting = "json_extract('{}', ward)" if is_sqlite else "CAST(ward AS INTEGER)"
    statement = f"SELECT {quoting} FROM visits"
    with pytest.raises(sqlalchemy.exc.DBAPIError, match="Süd"):
        database.execute(statement)
    assert "Süd" not in (said := failure_of(database.query(statement)))
    assert "in your SQL client" in said
    with pytest.raises(FileError, match="has no rows"):
        read(database.query("SELECT * FROM visits WHERE mrn < 0"))


@pytest.mark.parametrize(
    ("heading", "said"),
    [
        (f"database: postgresql://ann:{SECRET}@/ward?host=HERE", "`-- password-file: FILE`"),
        (f"database: postgresql:///ward?host=HERE&password={SECRET}", "`-- password-file: FILE`"),
        (f"database: postgresql:///?host=HERE&odbc=UID%3Dann%3BPWD%3D{SECRET}", "has a password"),
        (f"database: postgresql:///ann/{SECRET}@ward?host=HERE", "has a password"),
        (f"database: postgresql://:{SECRET}/ward?host=HERE", "must begin with the database's URL"),
        (f"database: sqlite:///a.db\n-- password-file: {SECRET}", "cannot be read"),
        ("database: sqlite:///a.db\n-- database: sqlite:///b.db", "two lines"),
        ("database: sqlite:///missing.db", "cannot be opened"),
        ("database: nosuch:///ward", "cannot be opened"),
        ("the cohort", "must begin with the database's URL"),
    ],
)
def test_a_wrong_heading_is_named_without_its_password(tmp_path, heading, said):
    heading = heading.replace("HERE", str(tmp_path))
    (query := tmp_path / "query.sql").write_text(f"-- {heading}\nSELECT 1")
    assert said in (failure := failure_of(query))
    assert SECRET not in failure
    assert list(tmp_path.iterdir()) == [query]


@pytest.mark.parametrize("database", [POSTGRES], indirect=True)
def test_a_wrong_password_reaches_no_error_or_log(database, caplog):
    caplog.set_level(logging.DEBUG)
    (database.folder / "wrong").write_text(SECRET)
    database.heading = database.heading.splitlines()[0] + "\n-- password-file: wrong\n"
    assert "password authentication failed" in (said := failure_of(database.query("SELECT 1")))
    assert SECRET not in said + caplog.text


@pytest.mark.parametrize(
    "words", [["schema"], ["stats", "--exact"], ["simulate", "--label", "died", "--data"]]
)
def test_a_url_in_place_of_a_file_is_refused_and_not_repeated(words, tmp_path):
    with pytest.raises(FileError, match=r"name a \.sql file") as failure:
        command(*words, f"postgresql://ann:{SECRET}@/ward?host={tmp_path}")
    assert SECRET not in str(failure.value)


def test_a_command_that_drafts_and_reads_runs_the_query_once(database):
    rows = [(at, at % 50, at % 2) for at in range(200)]
    database.create("people", {"mrn": "INTEGER", "age": "INTEGER", "site": "INTEGER"}, rows)
    query, sent = database.query("SELECT age, site FROM people"), []
    (plan := database.folder / "plan.toml").write_text(
        'format = 1\nepsilon = "exact"\nsite-column = "site"\n'
        'analysis = [{ name = "ages", kind = "describe", columns = ["age"] }]'
    )

    def note(_connection, _cursor, statement, *_):
        sent.append(statement)

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note)
    try:
        assert not rehearse_study(plan, [query]).errors
        assert 'name = "age"' in command("schema", query)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", note)
    assert sum("FROM people" in statement for statement in sent) == 2
    with pytest.raises(SettingError, match="no query"):
        command("simulate", "--data", query, "--label", "age")
