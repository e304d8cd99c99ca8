import os
import resource
from pathlib import Path

import pytest

from flower_secure.errors import FileError
from flower_secure.files import require_distinct, require_writable

SPELLINGS = ["north.csv", "sub/../north.csv", "here/north.csv", "soft.csv", "hard.csv"]


@pytest.fixture(autouse=True)
def north(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("north.csv").write_text("age\n61\n")
    Path("sub").mkdir()
    os.symlink(".", "here")
    os.symlink("north.csv", "soft.csv")
    os.link("north.csv", "hard.csv")
    return tmp_path / "north.csv"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_given_twice_is_refused(north, spelling):
    with pytest.raises(FileError, match="is given twice"):
        require_distinct([north, Path(spelling)])


def test_a_copy_is_refused_and_another_file_of_its_size_is_not(north):
    Path("south.csv").write_text("age\n62\n")
    Path("copy.csv").write_text("age\n61\n")
    require_distinct([north, Path("south.csv"), Path("missing.csv"), Path("sub")])
    with pytest.raises(FileError, match=r"copy\.csv is a copy of .*north\.csv"):
        require_distinct([north, Path("south.csv"), Path("copy.csv")])


@pytest.mark.parametrize("spelling", [*SPELLINGS, "new/../hard.csv"])
def test_an_input_is_not_writable(north, spelling):
    with pytest.raises(FileError, match="is also an input"):
        require_writable(Path(spelling), [None, north])


def test_an_input_that_is_yet_to_be_made_is_not_writable():
    with pytest.raises(FileError, match="is also an input"):
        require_writable(Path("here/ledger.db"), [Path("ledger.db")])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sub", "it is a folder"),
        ("pipe", "not an ordinary file"),
        ("north.csv", "read-only"),
        ("north.csv/out.csv", "Not a directory"),
        ("x" * 300, "File name too long"),
        ("new/" + "x" * 300, "File name too long"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unwritable_path_is_refused_with_its_cause(north, name, cause):
    os.mkfifo("pipe")
    north.chmod(0o444)
    with pytest.raises(FileError, match=f"{name} cannot be written: .*{cause}"):
        require_writable(Path(name))


def test_the_room_is_tried_and_the_trial_leaves_nothing():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        require_writable(Path("sub/model"), size=1 << 19)
        with pytest.raises(FileError, match="File too large"):
            require_writable(Path("sub/model"), size=1 << 21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir("sub") == []
