from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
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
        ("Feb 29th, 2024 6:00 PM", None, LEAP_DAY + 0.75),
        ("2024/2/29 12:00 am UTC", None, LEAP_DAY),
        ("20240229T060000Z", None, LEAP_DAY + 0.25),
        *((text, "%d/%m/%Y", 157_113) for text in ("2400-02-29", "29/02/2400", "29FEB2400")),
    ],
)
def test_a_date_becomes_days_since_1970(tmp_path, text, layout, expected):
    read = days(tmp_path, [text, "", "NA", "1970-01-02"], layout)
    np.testing.assert_array_equal(read, [expected, np.nan, np.nan, 1])


@pytest.mark.parametrize("ending", ["xlsx", "parquet"])
def test_a_files_own_dates_need_no_layout(tmp_path, ending):
    cells = pd.to_datetime(["2024-03-01", None])
    read = days(tmp_path, cells, "%Y-%d-%m %H:%M:%S", ending=ending)
    np.testing.assert_array_equal(read, [LEAP_DAY + 1, np.nan])


def test_a_mark_that_looks_like_a_date_is_missing(tmp_path):
    read = days(tmp_path, ["1900-01-01", "1970-01-01"], marks=["1900-01-01"])
    np.testing.assert_array_equal(read, [np.nan, 0])


@pytest.mark.parametrize("end", ["9999-12-31", "2999-12-31", "2099-12-31", "1900-01-01"])
def test_an_open_end_is_named_unless_it_is_listed_as_missing(tmp_path, end):
    cells = ["2020-01-01", f"{end} 23:59:59"]
    with pytest.raises(FileError, match=f"row 3, column 'seen': {end} stands for an open end"):
        days(tmp_path, cells)
    assert np.isnan(days(tmp_path, cells, marks=[end])).tolist() == [False, True]


def test_a_round_day_is_real_among_shifted_dates_and_a_far_one_never(tmp_path):
    assert np.diff(days(tmp_path, ["2199-12-31", "2200-01-30"])) == 30
    with pytest.raises(FileError, match="row 2 and 1 more, column 'seen': it is before 1700 or"):
        days(tmp_path, ["8888-08-08", "0202-03-01"])


def test_parquets_int96_holds_any_year(tmp_path):
    table = pa.table({"seen": pa.array([datetime(2400, 2, 29)], pa.timestamp("us"))})
    pq.write_table(table, path := tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert read_days(read_sheet(path, ["seen"]), "seen", set(), None) == 157_113


SINCE_1960 = (date(2023, 7, 1) - date(1960, 1, 1)).days


@pytest.mark.parametrize(
    ("ending", "count", "formats"),
    [
        ("dta", SINCE_1960, "%td %tdnn/dd/CCYY %-tddd-Mon-YY %dM_d,_CY"),
        ("dta", SINCE_1960 * 864e5, "%tc %tcCCYY-NN-DD_HH:MM:SS %tC"),
        ("dta", 63 * 12 + 6, "%tm %tmCCYY-NN"),
        ("dta", 63 * 4 + 2, "%tq"),
        ("dta", 63 * 2 + 1, "%th"),
        ("xpt", SINCE_1960, "DATE9. WORDDATE18. NLDATE20. DDMMYYP10. MONYY7. EURDFDE9. YYQ6."),
        ("xpt", SINCE_1960 * 86400, "DATETIME22.3 NLDATM20. E8601DN10. DTDATE9. DATEAMPM19."),
        ("sav", (date(2023, 7, 1) - date(1582, 10, 14)).days * 86400, "ADATE10 MOYR8 QYR8"),
    ],
)
def test_a_packages_dates_are_dates_in_any_display_format(tmp_path, ending, count, formats):
    shown = {f"d{at}": each for at, each in enumerate(formats.split())}
    frame = pd.DataFrame({name: [count, np.nan] for name in shown} | {"plain": [7.0, 8.0]})
    write = getattr(pyreadstat, f"write_{ending.replace('xpt', 'xport')}")
    own = {"plain": "YEARGRP."} if ending == "xpt" else {}
    write(frame, path := tmp_path / f"a.{ending}", variable_format=shown | own)
    sheet = read_sheet(path, [])
    assert sheet.column("plain").by_row() == ["7", "8"]
    for name in shown:
        np.testing.assert_array_equal(read_days(sheet, name, {""}, None), [19539, np.nan])


def test_a_packages_time_of_day_stays_one(tmp_path):
    path = tmp_path / "a.xpt"
    pyreadstat.write_xport(pd.DataFrame({"at": [3600.0]}), path, variable_format={"at": "TIME8."})
    assert read_sheet(path, []).column("at").by_row() == ["01:00:00.000000"]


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
