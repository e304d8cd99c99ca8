"""The kind `validation`: a frozen risk model, judged by a histogram of risk, outcome and time.

The histogram has a line for each bin of risk, and the horizon is cut into T times. A line
has the events in each time, and then those who were followed through 0 to T times without one.
A yes-or-no outcome is the case of one time, through which everyone is followed.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import Field, model_validator
from scipy.special import expit

from flower_secure.analyses.analysis import Analysis, Coordination, Role, Size, StudyOptions
from flower_secure.analyses.conditions import Condition, Event, Values
from flower_secure.analyses.covariates import included_codes
from flower_secure.analyses.derive import lineage
from flower_secure.analyses.disclosure import is_small, require_patients
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.prediction import report
from flower_secure.analyses.prediction.model import FORMAT, RiskModel
from flower_secure.analyses.query import Parameter, Query
from flower_secure.errors import AnalysisError, FileError, SettingError
from flower_secure.files import read_tensors
from flower_secure.models.design import Floats, Indices, Marks
from flower_secure.models.metrics import RiskBins, TimedHistogram, Z, group_starts
from flower_secure.models.noised import row_products
from flower_secure.report.findings import Curves, Findings, Line, Listing, show_count
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.sums.bounded.rows import Bins, Rows
from flower_secure.tables.cells import name_key
from flower_secure.tables.outcomes import further_causes
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import MISSING, Table

# An approval keeps the model in the plan's text, which has a limit of its own.
_MOST_BYTES = 2**18
# The first sum counts the log odds from -12 to 12, and chooses the second's bins.
_REACH, _GRID_SHARE = 12, 0.1
# Patients with no outcome, with several rows, and with a negative time.
_FAULTS = 3
# In deviations of the noise: a cell that is taken for patients, and a fault that stops it.
_SEEN, _SURELY = 2.5, 4.5
# The figures are so many equations in the bins that the printed groups join.
_EQUATIONS, _MOST_AUC_LOST, _GROUPS, _FEW_RISKS = 8, 0.01, 10, 3
_FIGURES = {
    "auc": ("AUC", ".3f"),
    "c": ("Harrell's C", ".3f"),
    "brier": ("Brier score", ".3f"),
    "calibration_slope": ("Calibration slope", ".2f"),
    "observed": ("Observed risk", ".1%"),
}


@dataclass(frozen=True)
class _Grain:
    """The cells of risk and of time in the first sum, and the most bins of each in the second."""

    grid: int
    moments: int
    bins: int
    times: int


_EXACT, _NOISED = _Grain(2400, 7200, 100, 200), _Grain(48, 120, 40, 24)


def model_content(path: Path) -> str:
    """Read a study's model file as text that a plan can hold, or raise FileError."""
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise FileError(f"{path} is over {_MOST_BYTES:,} bytes, which is the limit for validation")
    if "curves" not in read_tensors(path, "model file", FORMAT)[1]:
        raise FileError(f'{path} must be a model that an analysis of kind = "prediction" saved')
    return base64.b64encode(path.read_bytes()).decode()


class ValidationOptions(StudyOptions):
    """docs/reference/prediction.md explains each key. The plan sets `content` from the file."""

    model: str
    content: Annotated[str, Field(repr=False)] = ""
    columns: dict[str, str] = Field(default_factory=dict)
    outcome: str | None = None
    time: str | None = None
    event: str | None = None
    horizon: Annotated[float, Field(ge=1e-6, le=1e12, strict=True)] | None = None
    positive: Values = ()
    censored: Values = ()
    rows: Literal["one", "first"] = "one"

    @cached_property
    def frozen(self) -> tuple[RiskModel, str]:
        """The model, and its file's SHA-256."""
        try:
            tensors = safetensors.numpy.load(file := base64.b64decode(self.content, validate=True))
        except (ValueError, LookupError, TypeError, safetensors.SafetensorError):
            raise FileError(f"the plan does not hold the model {self.model!r}") from None
        return RiskModel.read(tensors, Path(self.model)), hashlib.sha256(file).hexdigest()

    def features(self) -> list[tuple[Column, str]]:
        """List the columns that the model reads, each with the name of the study's."""
        given = {name_key(theirs): ours for theirs, ours in self.columns.items()}
        read = self.frozen[0].schema.feature_columns
        return [(column, given.get(name_key(column.name), column.name)) for column in read]

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = {self.time: "number"} if self.time else {}
        roles |= {name: "category" if c.levels else "number" for c, name in self.features()}
        return {str(self.outcome or self.event): "any", **roles}

    def follow_up(self) -> Sequence[str]:
        return [name for name in (self.outcome, self.time, self.event) if name]

    @model_validator(mode="after")
    def _check(self) -> Self:
        timed = self.time, self.event, self.horizon
        if any((*timed, self.censored)) if self.outcome else not all(timed):
            raise ValueError("it needs either outcome, or time, event and horizon")
        known = {name_key(column.name) for column, _ in self.features()}
        if odd := [name for name in self.columns if name_key(name) not in known]:
            raise ValueError(f"columns names {odd[0]!r}, which the model does not read")
        return self


class Validation(Analysis[ValidationOptions]):
    """How a saved model ranks and predicts the outcomes of other patients."""

    options_type = ValidationOptions

    def __init__(self, options: ValidationOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        self.model, self._digest = options.frozen
        key, self._grain = (
            "event" if options.time else "outcome",
            _EXACT if self.is_exact else _NOISED,
        )
        column = self.use(key, str(options.outcome or options.event))
        self.event = Event(column, options.positive, has_censoring=bool(options.time))
        self.time = self.use("time", options.time, "number") if options.time else None
        self._features = [
            (theirs, ours, self._codes(theirs, ours))
            for theirs, name in options.features()
            for ours in [self.use("model", name, "category" if theirs.levels else "number")]
        ]
        read = [self.time, *lineage(ours for _, ours, _ in self._features)]
        if column in read or (self.time and self.time in read[1:]):
            raise SettingError(key, column.name, "apart from the time and the model's columns")
        if self.time:
            self._require_one_cause()
        self.releases = (
            f"counts of patients by the risk that the model {options.model!r} gives them, by "
            f"outcome{' and time' * bool(self.time)}, which in an exact study may be of one "
            f"patient. That file holds only data, and its SHA-256 is {self._digest}"
        )
        grain, times = self._grain, self._grain.times if self.time else 1
        length = grain.grid + _FAULTS + (grain.moments + 1) * bool(self.time)
        self._grid = Query(
            "risks", {0: _GRID_SHARE}, self._grid_cells, length, 2**0.5 if self.time else 1
        )
        self._histogram = Query(
            "outcomes",
            {1: 1 - _GRID_SHARE},
            self._cells,
            lambda cuts, splits, **_: (cuts + 1) * (2 * splits + 4),
            RiskBins.bound,
            {
                "cuts": Parameter(0, grain.bins - 1, is_whole=True),
                "edges": Parameter(0, 1, ("cuts",)),
                "splits": Parameter(0, times - 1, is_whole=True),
                "ends": Parameter(0, 1, ("splits",)),
            },
            check=lambda edges, ends, **_: all(RiskBins(e).halves.min() > 0 for e in (edges, ends)),
        )
        self.queries = [self._grid, self._histogram]
        self.size = Size(max(grain.bins * (2 * times + 2), length), terms=len(self.model.design))
        self.bases = [Basis(self._is_used, f"risks of {column.name}", (), self._has_event)]

    def _codes(self, theirs: Column, ours: Column) -> Indices:
        """Give the model's code for each of the study's, and a last one for a missing value."""
        known = {theirs.key(level): code for code, level in enumerate(theirs.levels)}
        other = len(theirs.categories) if theirs.other else MISSING
        codes = [known.get(theirs.key(level), other) for level in ours.levels]
        for code in included_codes(ours, self.options.include) if ours.levels else ():
            if codes[code] == MISSING:
                levels = ", ".join(map(repr, theirs.levels))
                allowed = f"left out by include, or merged into one of the model's: {levels}"
                raise SettingError(f"a value of {ours.name!r}", ours.levels[code], allowed)
        return np.array([*codes, MISSING], np.int32)

    def _require_one_cause(self) -> None:
        event, column, listed = self.event, self.event.column, self.options.censored
        is_open = event.is_known & ~event.of_levels()
        others = further_causes(
            column, [n for n, o in zip(column.levels, is_open, strict=True) if o]
        )
        if listed:
            is_open &= ~Condition("censored", column, listed).of_levels()
        if odd := [name for name in others if is_open[column.levels.index(name)]]:
            allowed = "listed under positive or under censored, since it may be another cause"
            raise SettingError(f"a value of {column.name!r}", odd[0], allowed)

    def _logits(self, table: Table) -> Floats:
        values = {
            theirs.name: codes[table.codes(ours.name)] if ours.levels else table.numbers(ours.name)
            for theirs, ours, codes in self._features
        }
        matrix = self.model.matrix(table.with_values(self.model.schema, values))
        return np.nan_to_num(row_products(matrix, self.model.weights)).clip(-30, 30)

    def _follow_up(self, table: Table) -> Floats:
        """Give each row's time as a share of the horizon, or NaN if it lacks that or the event."""
        times = table.numbers(self.time.name) / (self.options.horizon or 1) if self.time else 1.0
        return np.where(np.isnan(self.event.of(table)), np.nan, times)

    def _has_event(self, table: Table) -> Marks:
        return np.asarray((self.event.of(table) == 1) & (self._follow_up(table) <= 1))

    def _is_used(self, table: Table) -> Marks:
        return table.is_first_row() & (self._follow_up(table) >= 0)

    def _grid_cells(self, table: Table) -> Rows:
        """Count each patient by log odds or by what is wrong, and by when their follow-up ends."""
        size, is_first, times = self._grain.grid, table.is_first_row(), self._follow_up(table)
        places = ((self._logits(table) / _REACH + 1) * size / 2).clip(0, size - 1).astype(np.intp)
        repeats = np.isin(table.patients, table.patients[~is_first]) & (self.options.rows == "one")
        faults = [~is_first, repeats, np.isnan(times), times < 0]
        places = np.select(faults, [-1, size + 1, size, size + 2], places)
        moments = np.searchsorted(np.arange(1, self._grain.moments) / self._grain.moments, times)
        moments[(times >= 1) & ~self._has_event(table)] = self._grain.moments
        is_timed = self._is_used(table) & bool(self.time)
        return Bins(np.column_stack([places, np.where(is_timed, size + _FAULTS + moments, -1)]))

    def _cells(self, table: Table, cuts: int, edges: Floats, splits: int, ends: Floats) -> Rows:
        """Count each patient in the histogram, whose last column has the risks' places in a bin.

        One who leaves within a time is followed through that part of it.
        """
        bins, positions = RiskBins(edges).place(expit(self._logits(table)))
        followed, width = np.nan_to_num(self._follow_up(table)).clip(0, 1), 2 * splits + 4
        last, has_event = np.searchsorted(ends, followed), self._has_event(table)
        part = (followed - np.append(0, ends)[last]) / np.diff(ends, prepend=0, append=1)[last]
        part, cell = np.where(has_event, 1, part), np.where(has_event, last, last + splits + 2)
        places = np.column_stack([cell, cell - 1, np.full(len(table), width - 1)])
        places = np.where(self._is_used(table)[:, None], places + bins[:, None] * width, -1)
        return Bins(places, np.column_stack([part, 1 - part, positions]))

    def coordinate(self) -> Coordination[Findings]:
        """Find where risks and times lie, then count the outcomes in bins of about equal size."""
        (first,) = yield [self._grid.ask()]
        parts = np.split(first.values.round(4), [self._grain.grid, self._grain.grid + _FAULTS])
        sizes, (missing, *faults), moments = parts
        causes = 'several rows: to use each one\'s first, set rows = "first"', "a negative time"
        for count, cause in zip(faults, causes, strict=True):
            if count > max(_SURELY * first.deviation, 0.5):
                raise AnalysisError(f"some patients have {cause}")
        edges, usual, times = self._bins(sizes, first.deviation)
        ends, ties = np.zeros(0), np.ones(1)
        if self.time:
            self._require(moments[-1], first.deviation, "been followed to the horizon")
            ends, ties = _time_bins(moments, first.deviation, times)
        bins: dict[str, Any] = {
            "cuts": len(edges),
            "edges": edges,
            "splits": len(ends),
            "ends": ends,
        }
        (total,) = yield [self._histogram.ask(**bins)]
        lines, noise = total.values.reshape(len(usual), -1), total.deviation
        counts = lines[:, :-1].round(7)
        noises = np.full(counts.shape, noise**2)
        if not self.time:
            counts[:, 1] = noises[:, 1] = 0
        for what, cells in {
            "the outcome": slice(len(ties)),
            "been spared it": slice(-1, None),
        }.items():
            self._require(counts[:, cells].sum(), noises[:, cells].sum() ** 0.5, what)
        risks = RiskBins(edges).mean_risks(counts.sum(axis=1), lines[:, -1], noise, usual)
        histogram = TimedHistogram(counts, noises, risks)
        data = self._figures(histogram, np.append(0, edges), ties)
        lacking = show_count(self.disclosure.count(missing), self.options.min_cell, first.deviation)
        return self._findings(data, histogram, lacking)

    def _require(self, count: float, noise: float, what: str) -> None:
        advice = "check positive, and any horizon"
        if self.is_exact:
            require_patients(count, self.options.min_cell, what, advice)
        elif count < 2 * noise:
            raise AnalysisError(f"too few patients have {what} to tell from the noise: {advice}")

    def _bins(self, sizes: Floats, noise: float) -> tuple[Floats, Floats, int]:
        """Choose the inner edges of risk, each bin's likely mean, and the most times."""
        grain, sizes = self._grain, np.where(sizes > _SEEN * noise, sizes, 0)
        grid, totals = np.linspace(-_REACH, _REACH, grain.grid + 1), np.append(0, sizes.cumsum())
        if not totals[-1]:
            raise AnalysisError("too few patients have a known outcome")
        if self.is_exact:
            # Each of few risks has its own bin, by which `_printable` knows what could be solved.
            filled = np.flatnonzero(sizes)
            if len(filled) > grain.bins:
                filled = filled[group_starts(totals[-1] / grain.bins, sizes[filled])]
            return expit(grid[filled[1:]]), np.zeros(len(filled)), grain.times
        # More bins lose less of the ranking, and gather more noise.
        clarity = (totals[-1] / (noise * _GRID_SHARE**0.5)) ** 0.5
        bins = int(np.clip(clarity / 2, 5, grain.bins))
        ranks = np.arange(1, 20 * bins + 1) / (20 * bins + 1) * totals[-1]
        risks = expit(np.interp(ranks, totals, grid)).reshape(bins, -1)
        edges = (risks[1:, 0] + risks[:-1, -1]) / 2
        return edges, risks.mean(axis=1), int(np.clip(clarity / 4, 3, grain.times))

    def _printable(self, fine: TimedHistogram) -> tuple[TimedHistogram, TimedHistogram, Indices]:
        """Give the bins for the figures, the groups that may be printed, and where those start."""
        if not self.is_exact:
            return fine, fine, np.arange(len(fine.risks))
        least, sizes = self.options.min_cell, fine.sizes
        starts = report.printable_starts(fine.counted(), least)
        starts = starts[group_starts(0.7 * sizes.sum() / _GROUPS, np.add.reduceat(sizes, starts))]
        groups = fine.merged(starts)
        for at, own in enumerate(np.split(np.arange(len(sizes)), starts[1:])):
            # The mean of a few known risks would give the count of a rare one.
            common = [each for each in own if not is_small(sizes[each], least)]
            if len(own) <= _FEW_RISKS and sizes[common].sum():
                groups.risks[at] = np.average(fine.risks[common], weights=sizes[common])
        if len(sizes) - len(starts) >= _EQUATIONS:
            return fine, groups, starts
        if abs(groups.weighed().auc()[0] - fine.weighed().auc()[0]) > _MOST_AUC_LOST:
            raise AnalysisError(
                f"the model gives few different risks, and at some of them fewer than {least} "
                "patients (min-cell) have the outcome or lack it"
            )
        return groups, groups, starts

    def _figures(self, fine: TimedHistogram, edges: Floats, ties: Floats) -> dict[str, Any]:
        """Give the entry of results.json. Each figure that has an interval is `_named`."""
        bins, groups, starts = self._printable(fine)
        weighed, count = bins.weighed(), self.disclosure.count
        noises = groups.noises.sum(axis=1) ** 0.5
        calibration = [
            {
                "n": count(size),
                "predicted": float(groups.risks[at]),
                **_observed(groups, at, at + 1),
            }
            for at, size in enumerate(groups.sizes)
            if size > 3 * noises[at]
        ]
        overall = _observed(groups, 0, None)
        decisions = [
            {
                "threshold": float(edge),
                **_ranged(*groups.net_benefit(at, edge)),
                "treat_all": float((overall["observed"] - edge) / (1 - edge)),
            }
            for at, edge in enumerate(edges[starts])
            if at and groups.sizes[at:].sum() > 3 * np.linalg.norm(noises[at:])
        ]
        data = {
            "model_sha256": self._digest,
            "n": count(fine.sizes.sum()),
            "events": count(fine.counted().events.sum()),
            "auc": _named(weighed.auc_interval()),
            "c": _named(bins.concordance(ties)) if self.time else None,
            "brier": _ranged(*weighed.brier(), 0, 1),
            "calibration_slope": (slope := weighed.slope()) and _ranged(*slope),
            "observed": _named(overall.values()),
            "mean_risk": float(np.average(groups.risks, weights=groups.sizes.clip(1e-9))),
            "calibration": calibration,
            "decision_curve": decisions,
        }
        is_rounded = self.is_exact and self.is_published
        return {k: report.as_printed(k, v) if is_rounded else v for k, v in data.items()}

    def _findings(self, data: dict[str, Any], histogram: TimedHistogram, lacking: str) -> Findings:
        options, times = self.options, histogram.times
        by = f" by {options.time} {options.horizon:g}" if self.time else ""

        def shown(count: float, noises: Floats) -> str:
            return show_count(count, options.min_cell, noises.sum() ** 0.5)

        def ranged(figure: Mapping[str, float], form: str, key: str = "estimate") -> list[str]:
            return [f"{figure[key]:{form}}", f"{figure['low']:{form}} to {figure['high']:{form}}"]

        rows = [
            ["Patients", shown(data["n"], histogram.noises), ""],
            [f"With the outcome{by}", shown(data["events"], histogram.noises[:, :times]), ""],
            *(
                [name, *ranged(data[key], form)]
                for key, (name, form) in _FIGURES.items()
                if data[key]
            ),
            ["Mean predicted risk", f"{data['mean_risk']:.1%}", ""],
        ]
        groups, decisions, interval = data["calibration"], data["decision_curve"], "95% interval"
        listings = [
            Listing("", f"The model's performance{by}", ("Figure", "Value", interval), rows),
            Listing(
                "calibration",
                "Calibration, by group of risk",
                ("Patients", "Predicted risk", "Observed risk", interval),
                [
                    [
                        shown(each["n"], histogram.noises[0]),
                        f"{each['predicted']:.1%}",
                        *ranged(each, ".1%", "observed"),
                    ]
                    for each in groups
                ],
            ),
            Listing(
                "decisions",
                "Net benefit of treating from a risk upwards",
                ("Threshold", "By the model", interval, "Treating all"),
                [
                    [f"{each['threshold']:.1%}", *ranged(each, ".3f"), f"{each['treat_all']:.3f}"]
                    for each in decisions
                ],
                "It is the true positives for each patient, less the false ones at the threshold's "
                "odds. Treating nobody has 0.",
            ),
        ]
        # As is usual, treating all leaves the chart where it does clear harm.
        useful = [each for each in decisions if each["treat_all"] > -0.05]
        benefits = [
            _line("By the model", decisions, "threshold", "estimate", "low", "high"),
            _line("Treating all", useful, "threshold", "treat_all"),
        ]
        observed = _line("Patients", groups, "predicted", "observed", "low", "high")
        charts = [
            Curves("Calibration", "Predicted risk", "Observed risk", [observed], diagonal=True),
            Curves("Decision curve", "Threshold", "Net benefit", [b for b in benefits if b.x]),
        ]
        methods = (
            f"The frozen model {options.model} (SHA-256 {self._digest}) was validated for the risk "
            f"that {self.event}{by}. It took a missing covariate as in its training. All figures "
            f"come from a histogram of the patients in {len(histogram.risks)} bins of risk, with "
            f"delta-method intervals{' that include the noise' * (not self.is_exact)}."
        ) + (
            f" Follow-up was cut into {times} times. Observed risks are Kaplan-Meier "
            "estimates. The AUC, Brier score and slope weigh patients by the inverse chance of "
            "being uncensored, which was taken to be the same at all risks."
        ) * bool(self.time)
        charts = [chart for chart in charts if chart.lines and chart.lines[0].x]
        return Findings(data, listings, charts, methods, [("Patients with no outcome", lacking)])

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Set the width of the AUC's interval beside the pooled one."""
        pooled, *widths = (f.data["auc"]["high"] - f.data["auc"]["low"] for f in (exact, *noised))
        return [f"the AUC's interval will be {np.median(widths):.2f} wide, not {pooled:.2f}."]


def _time_bins(moments: Floats, noise: float, most: int) -> tuple[Floats, Floats]:
    """Give the inner ends of the times, and each one's share of ties.

    A time ends just after a moment that many share, as with yearly visits.
    """
    sizes, reached = moments[:-1], moments[-1]
    is_faint = sizes <= _SEEN * noise
    faint = float(sizes @ is_faint / max(is_faint.sum(), 1))
    sizes = np.where(is_faint, max(faint, 1e-9), sizes)
    # Where few are left, each of them weighs more, and so a time must hold fewer.
    totals = np.cumsum(sizes / (reached + sizes[::-1].cumsum()[::-1]) ** 0.5)
    starts = 1 + np.searchsorted(totals, np.arange(1, most) / most * totals[-1])
    if not noise:
        # So that one who leaves shortly before the horizon is not partly taken to reach it.
        starts[-1] = len(sizes) - 1
    starts = np.unique(np.append(0, starts[starts < len(sizes)]))
    patients, tied = (np.add.reduceat(each, starts) for each in (sizes, sizes * (sizes - 1)))
    return starts[1:] / len(sizes), (tied / (patients * (patients - 1)).clip(1)).clip(0, 1)


def _ranged(
    value: float, error: float, low: float = -np.inf, high: float = np.inf
) -> dict[str, float]:
    ends = np.clip(value + Z * error * np.array([0, -1, 1]), low, high)
    return _named(ends.tolist())


def _named(figures: Iterable[float]) -> dict[str, float]:
    return dict(zip(("estimate", "low", "high"), figures, strict=True))


def _observed(groups: TimedHistogram, start: int, end: int | None) -> dict[str, float]:
    """Give some groups' risk, with Wilson's interval for as many patients as its error implies."""
    risk, error = groups.risk(start, end)
    inner, size = (
        min(max(risk, error), 1 - error) if error < 0.5 else 0.5,
        groups.sizes[start:end].sum(),
    )
    size = min(size, inner * (1 - inner) / error**2) if error > 1e-9 else size
    return report.observed_rate(size, risk * size, 0.0)


def _line(label: str, points: Sequence[Mapping[str, float]], *keys: str) -> Line:
    series: list[Any] = [[point[key] for point in points] for key in keys]
    return Line(label, *series)
