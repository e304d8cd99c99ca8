import shutil
from pathlib import Path

import pytest

from flower_secure.errors import FileError
from flower_secure.files import require_replaceable, write_output


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results" / "a b\n.csv"


def test_an_untouched_result_is_replaced(path):
    for content in (b"first", b"second", b"first"):
        require_replaceable(path)
        write_output(path, content)
    assert [file.read_bytes() for file in path.parent.glob("*.csv")] == [b"first"]


def test_an_edited_result_is_refused(path):
    write_output(path, b"first")
    path.write_bytes(b"fir5t")
    with pytest.raises(FileError, match="was changed after"):
        require_replaceable(path)


def test_a_copy_that_a_person_put_by_is_refused(path):
    write_output(path, b"first")
    with pytest.raises(FileError, match="exists already"):
        require_replaceable(shutil.copy(path, path.with_name("final.csv")))


def test_what_is_edited_after_the_check_is_kept(tmp_path, caplog):
    for edit in (b"one edit", b"another"):
        (tmp_path / "figures.csv").write_bytes(edit)
        write_output(tmp_path / "figures.csv", b"result")
    assert {file.name: file.read_bytes() for file in tmp_path.glob("*.csv")} == {
        "figures.csv": b"result",
        "figures.kept-1.csv": b"one edit",
        "figures.kept-2.csv": b"another",
    }
    assert "kept as figures.kept-2.csv" in caplog.text


def test_a_stored_record_still_vouches(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/2/results", tmp_path / "copy")
    require_replaceable(path := folder / "joint figures.csv")
    path.write_text("edited")
    with pytest.raises(FileError, match="was changed after"):
        require_replaceable(path)
