import shutil
import sys
from dataclasses import replace

import pytest

from flower_secure.cli.main import main
from tests.consortium_files import make_consortium


@pytest.fixture(autouse=True)
def _no_passphrase_from_outside(monkeypatch):
    monkeypatch.delenv("FLOWER_SECURE_PASSPHRASE", raising=False)


@pytest.fixture(scope="session")
def _first_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return make_consortium(folder, ["a", "b", "c", "d"], colluders=1, light={"tiny": "a"})


@pytest.fixture
def files(_first_files, tmp_path):
    shutil.copytree(_first_files.folder, tmp_path, dirs_exist_ok=True)
    return replace(_first_files, folder=tmp_path)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `flower-secure keys ...` in the test's folder. Give its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["flower-secure", "keys", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def keys(run):
    """Run a command that must succeed, and give its output."""

    def keys(command):
        status, output, errors = run(command)
        assert (status, errors) == (0, "")
        return output

    return keys


@pytest.fixture
def refused(run, tmp_path):
    """Run a command that must fail in one line and change no file, and give that line."""

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def refused(command):
        before = contents()
        status, output, errors = run(command)
        assert status != 0
        assert output == ""
        assert contents() == before
        (line,) = errors.splitlines()
        return line

    return refused
