"""The study's figures. A hollow marker at the end of a dotted line is an extrapolated point."""

import io
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullLocator

from flower_secure.simulations.overhead.cost import TITLES

FILES = ("size.png", "expansion.png", "time.png", "computing-and-transfer.png")

Point = Mapping[str, Any]
Reading = Callable[[Point], float]

# Colours that stay apart under colour blindness, and markers for print.
_COLOURS = ("#777777", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00")
_LOOKS = dict(zip(TITLES, zip(_COLOURS, "os^DvP", strict=True), strict=True))
_AXES = {
    "values": "Values in the model",
    "key_bits": "Key bits (1024 for comparison only)",
    "sites": "Sites",
}
_FIXED = {
    "values": "{sites} sites, {key_bits}-bit key",
    "key_bits": "{sites} sites, {values:,} values, cryptography alone",
    "sites": "{values:,} values, {key_bits}-bit key",
}


def draw(study: Mapping[str, Any]) -> dict[str, Figure]:
    """Return each figure by its file's name."""
    network = (
        "{bandwidth:g} Mbit/s a site, {coordinator_bandwidth:g} Mbit/s at the coordinator, "
        "{latency:g} s an exchange"
    ).format(**study["network"])
    figures: dict[str, tuple[str, dict[str, Reading]]] = {
        "size": ("What a site sends in a round", {"Bytes up": lambda at: at["bytes_up"]}),
        "expansion": ("Expansion", {"Bytes up / float32": lambda at: at["expansion"]}),
        "time": (
            "CPU time in a round, without training or key set-up",
            {
                "A site, seconds": lambda at: at["site_seconds"],
                "The coordinator, seconds": lambda at: at["coordinator_seconds"],
            },
        ),
        "computing-and-transfer": (
            f"Computing against transfer, calculated for {network}",
            {
                "Both together, seconds": lambda at: at["round_seconds"],
                "Computing / transfer": lambda at: at["computing_seconds"] / at["transfer_seconds"],
            },
        ),
    }
    return {
        f"{name}.png": _figure(study["points"], title, rows)
        for name, (title, rows) in figures.items()
    }


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def _figure(points: Sequence[Point], title: str, rows: Mapping[str, Reading]) -> Figure:
    sweeps = list(dict.fromkeys(point["sweep"] for point in points))
    figure = Figure(figsize=(13, 1 + 3.4 * len(rows)), layout="constrained")
    figure.suptitle(f"{title} (generated updates)")
    grid = figure.subplots(len(rows), len(sweeps), squeeze=False)
    for panels, (label, reading) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(label)
        for panel, sweep in zip(panels, sweeps, strict=True):
            _panel(panel, sweep, [point for point in points if point["sweep"] == sweep], reading)
            if "/" in label:
                panel.axhline(1, color="black", linewidth=0.6, zorder=1)
    keys = [
        Line2D([], [], color=colour, marker=marker, label=TITLES[method])
        for method, (colour, marker) in _LOOKS.items()
    ]
    keys.append(
        Line2D([], [], color="black", marker="o", mfc="white", ls=":", label="Extrapolated")
    )
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _panel(panel: Axes, sweep: str, points: Sequence[Point], reading: Reading) -> None:
    for method, (colour, marker) in _LOOKS.items():
        series = [point for point in points if point["method"] == method]
        for pair in pairwise(series):
            style = ":" if any(point["extrapolated"] for point in pair) else "-"
            places = [point[sweep] for point in pair]
            panel.plot(places, [reading(point) for point in pair], color=colour, linestyle=style)
        for point in series:
            fill = "white" if point["extrapolated"] else colour
            panel.plot(point[sweep], reading(point), color=colour, marker=marker, mfc=fill)
    panel.set(xscale="log", yscale="log", xlabel=_AXES[sweep])
    panel.set_title(_FIXED[sweep].format(**points[0]), fontsize=10)
    steps = sorted({point[sweep] for point in points})
    name = EngFormatter(sep="") if sweep == "values" else str
    panel.set_xticks(steps, [name(step) for step in steps])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.grid(alpha=0.25)
