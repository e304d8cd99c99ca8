import numpy as np
import pandas as pd
import pytest

from flower_secure.errors import FileError
from flower_secure.tables.dates import check_layout, read_days
from flower_secure.tables.sheet import read_sheet

LEAP_DAY = 19782


def days(tmp_path, cells, layout=None, marks=("", "na"), ending="csv"):
    frame, path = pd.DataFrame({"id": range(len(cells)), "seen": cells}), tmp_path / f"a.{ending}"
    {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[ending](
        path, index=False
    )
    return read_days(read_sheet(path, ["seen"]), "seen", set(marks), layout)


@pytest.mark.parametrize(
    ("text", "layout", "expected"),
    [
        ("2024-02-29", None, LEAP_DAY),
        ("2024/2/29", None, LEAP_DAY),
        ("2024.02.29", None, LEAP_DAY),
        ("2024-02-29 06:00", None, LEAP_DAY + 0.25),
        ("2024-02-29T08:00:00+02:00", None, LEAP_DAY + 0.25),
        ("1969-12-31", None, -1),
        ("01/03/2024", "%d/%m/%Y", LEAP_DAY + 1),
        ("03/01/2024", "%m/%d/%Y", LEAP_DAY + 1),
        ("29Feb2024", "%d%b%Y", LEAP_DAY),
        ("20240229", "%Y%m%d", LEAP_DAY),
        *(
            (text, None, LEAP_DAY)
            for text in ("20240229", "29FEB2024", "Feb 29, 2024", "29 February 2024")
        ),
        ("01MAR2024:06:00:00", None, LEAP_DAY + 1.25),
    ],
)
def test_a_date_becomes_days_since_1970(tmp_path, text, layout, expected):
    read = days(tmp_path, [text, "", "NA", "1970-01-02"], layout)
    np.testing.assert_array_equal(read, [expected, np.nan, np.nan, 1])


@pytest.mark.parametrize("ending", ["xlsx", "parquet"])
def test_a_files_own_dates_need_no_layout(tmp_path, ending):
    cells = pd.to_datetime(["2024-03-01", None])
    read = days(tmp_path, cells, "%d/%m/%Y", ending=ending)
    np.testing.assert_array_equal(read, [LEAP_DAY + 1, np.nan])


def test_a_mark_that_looks_like_a_date_is_missing(tmp_path):
    read = days(tmp_path, ["1900-01-01", "1970-01-01"], marks=["1900-01-01"])
    np.testing.assert_array_equal(read, [np.nan, 0])


def test_a_column_without_any_date_is_missing(tmp_path):
    assert np.isnan(days(tmp_path, ["", "NA"], "%d/%m/%Y")).all()


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("01/02/2024", None),
        ("2023-02-29", None),
        ("45351", None),
        ("2024", None),
        ("01-FEB-24", None),
        ("02/29/2024", "%d/%m/%Y"),
        ("today", "%d/%m/%Y"),
    ],
)
def test_a_doubtful_date_is_refused_by_its_row_and_not_its_value(tmp_path, text, layout):
    with pytest.raises(FileError, match="row 3, column 'seen': not a date") as raised:
        days(tmp_path, ["2020-01-01", text], layout)
    assert text not in str(raised.value).partition("not a date")[0].partition("a.csv")[2]


@pytest.mark.parametrize("layout", ["%d/%M/%Y", "%d/%m", "dd/mm/yyyy", "mixed", "%Q", "%d%d%m%Y"])
def test_a_layout_that_loses_part_of_the_date_is_refused(layout):
    with pytest.raises(ValueError, match="the day, the month and the year"):
        check_layout(layout)


def test_no_cell_changes_how_another_is_read(tmp_path):
    cells = ["2024-02-29T08:00:00+10:00", "2024-02-29 06:00", "2024-02-29 07:00 -05", "2024-02-29"]
    cells += ["2024-02-29T06:00:00", "2024-02-29T08:00Z", "29 Feb 2024 09:00+03:00", "29 Feb 2024"]
    alone = np.array([days(tmp_path, [cell])[0] for cell in cells])
    for seed in range(10):
        order = np.random.default_rng(seed).permutation(len(cells))
        np.testing.assert_array_equal(days(tmp_path, np.array(cells)[order]), alone[order])
