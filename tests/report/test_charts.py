import math
from xml.etree import ElementTree

import pytest

from flower_secure.report.charts import draw
from flower_secure.report.findings import Columns, Curves, Forest, Line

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
