"""The report's curves, as images. No text of the user's enters them."""

import base64
import io
from collections.abc import Mapping
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from flower_secure.simulations.report.quality import FALSE_POSITIVE_RATES, Quality

_LINES = {
    "This run": ("#0b6e75", "-", 3),
    "Pooled": ("#b4651b", "--", 2),
    "Plain FedAvg": ("#6b7280", ":", 2),
}


def roc_chart(qualities: Mapping[str, Quality]) -> str:
    axes = _square("False positives", "True positives", 1.0)
    for name, quality in qualities.items():
        colour, dashes, layer = _LINES[name]
        rates = [0, *FALSE_POSITIVE_RATES], [0, *quality.true_positive_rates]
        axes.plot(*rates, dashes, color=colour, zorder=layer, label=name, clip_on=False)
    return _as_image(axes, "lower right")


def calibration_chart(qualities: Mapping[str, Quality]) -> str:
    most = max(max(each.predicted.max(), each.observed.max()) for each in qualities.values())
    axes = _square("Predicted", "Observed", min(1.0, 1.1 * most))
    for name, quality in qualities.items():
        colour, dashes, layer = _LINES[name]
        points = quality.predicted, quality.observed
        axes.plot(*points, f".{dashes}", color=colour, zorder=layer, label=name, clip_on=False)
    return _as_image(axes, "upper left")


def _square(across: str, up: str, limit: float) -> Axes:
    axes = Figure(figsize=(4.4, 3.5), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up, xlim=(0, limit), ylim=(0, limit))
    axes.plot((0, limit), (0, limit), color="#d5d9de", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return axes


def _as_image(axes: Axes, legend_place: Literal["lower right", "upper left"]) -> str:
    axes.legend(loc=legend_place, frameon=False)
    figure, svg = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
