import math
from xml.etree import ElementTree

import pytest

from flower_secure.report.charts import draw
from flower_secure.report.findings import INTERVAL, Columns, Curves, Forest, Line
from flower_secure.report.page import typeset

NAME = '<script>"&'


def marks(chart, tag):
    return ElementTree.fromstring(draw(chart)).findall(f"{{http://www.w3.org/2000/svg}}{tag}")


@pytest.mark.parametrize(
    "chart",
    [
        Forest(NAME, NAME, [(NAME, 2, 1, 4)], is_ratio=True),
        Curves(NAME, NAME, NAME, [Line(NAME, [0, 1], [1, math.nan], [0, 0], [1, 1])], steps=True),
        Columns(NAME, NAME, [NAME], [0]),
    ],
)
def test_a_chart_stands_as_a_file_and_a_name_stays_text(chart):
    assert NAME in [each.text for each in marks(chart, "text")]
    assert "<script" not in draw(chart)
    assert "nan" not in draw(chart)


def test_ratios_lie_on_a_log_scale_and_one_without_an_interval_is_drawn_alone():
    rows = [("half", 0.5, 0.25, 1), ("same", 1, math.nan, math.nan), ("twice", 2, 1, 4)]
    chart = Forest("", "", rows, is_ratio=True)
    half, same, twice = (float(each.get("x")) for each in marks(chart, "rect"))
    assert same - half == pytest.approx(twice - same, abs=0.2)
    assert half < same
    assert len([each for each in marks(chart, "line") if each.get("stroke-width")]) == 2


def test_a_curve_of_ratios_lies_on_a_log_scale():
    (line,) = marks(
        Curves("", "", "", [Line("", [0, 1, 2], [0.5, 1, 2])], is_ratio=True), "polyline"
    )
    half, same, twice = (float(point.split(",")[1]) for point in line.get("points").split())
    assert half - same == pytest.approx(same - twice, abs=0.2)


def test_a_ring_marks_each_rows_other_value():
    chart = Forest("", "", [("a", 0, 0, 0), ("b", 1, 1, 1)], is_ratio=False, rings=[1, math.nan])
    (ring,), (_, square) = marks(chart, "circle"), marks(chart, "rect")
    assert float(ring.get("cx")) == pytest.approx(float(square.get("x")) + 4)


def test_numbers_at_risk_stand_under_their_times_and_never_overlap():
    at_risk = [(0, "900"), (1, "899"), (50, "450"), (100, "12")]
    chart = Curves("", "", "", [Line("A", [0, 100], [1, 0.5], at_risk=at_risk)])
    places = {each.text: float(each.get("x")) for each in marks(chart, "text")}
    assert (places["900"], places["12"]) == (places["0"], places["100"])
    assert places["450"] == (places["40"] + places["60"]) / 2
    assert "899" not in places


def test_a_table_has_intervals_beside_estimates_and_margins_apart():
    header = ["Term", "All (n = 90 ± 5)", "Effect", *INTERVAL]
    rows = [
        ["-a ± 1", "56 ± 2 (39 ± 3 to 67 ± 4)", "-0.5", "-1.25", "0.25"],
        ["b", "29.9 ± 0.8 (‡)", "Reference", "", ""],
    ]
    heads, cells = typeset(header, rows)
    assert heads == [("Term", ""), ("All", "(n = 90 ± 5)"), ("Effect", "(95% interval)")]
    assert cells == [
        (("-a ± 1", ""), ("56 (39 to 67)", "± 2 (3, 4)"), ("−0.5 (−1.25 to 0.25)", "")),
        (("b", ""), ("29.9 (‡)", "± 0.8 (‡)"), ("Reference", "")),
    ]
