import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import FileError, SettingError
from flower_secure.tables.features import digest
from flower_secure.tables.schema import load_schema
from flower_secure.tables.table import read_table


def run(*arguments):
    return CliRunner().invoke(app, ["schema", *map(str, arguments)], catch_exceptions=False)


def test_a_draft_checks_its_own_file(frame, write, tmp_path):
    path, out = write(frame, "=1+1.csv"), tmp_path / "schema.toml"
    drafted = run(path, "--label", "outcome", "--drop", "cost", "--out", out)
    assert "'patient_id': Likely an identifier" in drafted.stderr
    assert "'cost': Dropped" in drafted.stderr
    assert run(path, "--label", "outcome", "--drop", "cost").stdout == out.read_text("utf-8")
    line = run(path, "--check", out).stdout
    assert line.startswith("Site '=1+1': 400 rows")
    assert digest(read_table(path, load_schema(out))) in line
    with pytest.raises(FileError, match="not overwritten"):
        run(path, "--out", out)
    with pytest.raises(SettingError):
        run(path, "--check", out, "--label", "sex")
