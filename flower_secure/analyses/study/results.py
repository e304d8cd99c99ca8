"""A study's results, and the files that hold them."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from flower_secure.analyses.registry import COHORT
from flower_secure.analyses.study import wording
from flower_secure.analyses.study.study import OwnFigures, Study
from flower_secure.errors import FileError
from flower_secure.files import remove_output, require_replaceable, write_atomically, write_output
from flower_secure.report.charts import svg_file
from flower_secure.report.findings import Findings
from flower_secure.report.page import REPORT_FILE, render
from flower_secure.tables.cells import name_key
from flower_secure.tables.export import csv_bytes
from flower_secure.tables.schema import schema_text

_log = logging.getLogger("flwr.secure")

FORMAT = 1
RESULTS_FILE = "results.json"
FLOW_FILE = "left-out.svg"
PRIVATE = "private"
"""The folder for what neither ε nor the check of an exact study covers."""
SCHEMA_FILE = f"{PRIVATE}/schema.toml"
OUTSIDE_PAGE, OUTSIDE_FILE = (f"{PRIVATE}/outside-epsilon.{end}" for end in ("html", "json"))


@dataclass(frozen=True)
class Outside:
    """What only a rehearsal knows, since it holds all the rows. No ε covers it.

    Attributes
    ----------
    forecast
        What ε was expected to do to each analysis, a sentence a line.
    comparisons
        By analysis: the pooled result, and any others that it compares with.
    own
        By site and analysis, the figures that a real site would keep on its own disk.
    """

    forecast: Sequence[str] = ()
    comparisons: Mapping[str, Sequence[Findings]] = field(default_factory=dict)
    own: Mapping[str, OwnFigures] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyResult:
    """What a study found. `analyses` has each one's entry in results.json, by name."""

    study: Study
    findings: Mapping[str, Findings]
    sums: int
    sites: int
    outside: Outside | None = None
    """Set by a rehearsal."""
    day: date = field(default_factory=lambda: datetime.now(UTC).date())

    @property
    def analyses(self) -> dict[str, Mapping[str, Any]]:
        """Each analysis's figures and `warnings`, or its `error`."""
        return {
            name: found.data if found.error else {**found.data, "warnings": list(found.warnings)}
            for name, found in self.findings.items()
            if name != COHORT
        }

    @property
    def cautions(self) -> list[str]:
        """The warnings about the study as a whole."""
        return wording.cautions(self.study, has_declarations=self.outside is None)

    @property
    def warnings(self) -> list[str]:
        """Every warning of the report, as the console and results.json give them."""
        names: dict[str, list[str]] = {}
        for name, found in self.findings.items():
            for warning in found.warnings:
                names.setdefault(warning, []).append(name)
        return [*self.cautions, *(f"{', '.join(own)}: {text}" for text, own in names.items())]

    @property
    def errors(self) -> dict[str, str]:
        """Why some analyses have no result."""
        return {name: found.error for name, found in self.findings.items() if found.error}

    def as_json(self) -> dict[str, Any]:
        """Return the content of results.json."""
        plan, protection = self.study.plan, self.study.protection
        noised = {
            "epsilon": protection.epsilon,
            "delta": protection.delta,
            "noise": protection.noise,
            "colluders": protection.colluders,
            "unit": "patient" if self.study.schema.patient_column else "row",
        }
        return {
            "format": FORMAT,
            "title": plan.title,
            "plan": plan.digest.hex(),
            "date": self.day.isoformat(),
            **(dict.fromkeys(noised) if protection.epsilon is None else noised),
            "drafted_schema": self.study.schema.drafted,
            "sites": self.sites,
            "sums": self.sums,
            "columns": self.study.columns,
            "warnings": self.warnings,
            "cohort": dict(self.findings[COHORT].data) if COHORT in self.findings else None,
            "analyses": self.analyses,
        }


def check_folder(folder: Path, study: Study, inputs: Iterable[Path | None]) -> None:
    """Refuse, before anything is spent, a folder in which results would be lost or do harm."""
    inputs = list(inputs)
    names = [REPORT_FILE, RESULTS_FILE, FLOW_FILE, OUTSIDE_PAGE, OUTSIDE_FILE]
    names += [SCHEMA_FILE] * (study.plan.schema_file is None)
    for path in [*(folder / name for name in names), *_outdated(folder, study)]:
        require_replaceable(path, inputs)


def _outdated(folder: Path, study: Study) -> list[Path]:
    """List an earlier run's files that would pass for this one's, or be shared along with them."""
    own = tuple(f"{planned.name}." for planned in study.plan.analysis)
    endings = (".csv", ".svg", ".safetensors")
    found = [p for p in folder.glob("*") if p.name.startswith(own) and p.suffix in endings]
    return [*found, *folder.glob("outside-epsilon.*")]


def write_results(folder: Path, result: StudyResult) -> None:
    """Save the figures first, so that a fault in drawing them loses nothing that was paid for."""
    for path in _outdated(folder, result.study):
        remove_output(path)
    for name, content in _files(result):
        write_output(folder / name, content, 0o600 if name.startswith(f"{PRIVATE}/") else 0o644)


def write_own_figures(folder: Path, own: OwnFigures) -> None:
    """Write a site's own figures into a folder of its own, as ANALYSIS.json."""
    for name, figures in own.items():
        try:
            content = _json({"format": FORMAT, "covered_by_epsilon": False, **figures})
            write_atomically(folder / f"{name}.json", content, mode=0o600)
        except (FileError, ValueError) as error:
            _log.error("The site's own figures are not saved: %s", error)


def _files(result: StudyResult) -> Iterator[tuple[str, bytes]]:
    yield RESULTS_FILE, _json(result.as_json())
    if result.study.plan.schema_file is None:
        yield SCHEMA_FILE, schema_text(result.study.given_schema).encode()
    for name, found in result.findings.items():
        yield from ((name + ending, content) for ending, content in found.files.items())
    study = result.study
    shown = {name: _labelled(study, name, found) for name, found in result.findings.items()}
    for name, found in shown.items():
        for listing in found.listings:
            frame = pd.DataFrame(listing.rows, columns=list(listing.header), dtype=object)
            yield ".".join(filter(None, (name, listing.name, "csv"))), csv_bytes(frame)
    for name, found in shown.items():
        for number, chart in enumerate(found.charts, 1):
            yield f"{name}.figure-{number}.svg", svg_file(chart)
    yield FLOW_FILE, svg_file(wording.flow(study, shown))
    yield REPORT_FILE, _report(result, shown)
    if (outside := result.outside) is not None:
        compared = {name: [f.data for f in found] for name, found in outside.comparisons.items()}
        figures = {"forecast": outside.forecast, "analyses": compared, "sites": outside.own}
        yield OUTSIDE_FILE, _json({"format": FORMAT, "covered_by_epsilon": False, **figures})
        sections = [
            (title, [_labelled(study, name, found) for found in outside.comparisons[name]])
            for name, title in wording.titles(study).items()
            if name in outside.comparisons
        ]
        title = study.plan.title
        yield OUTSIDE_PAGE, render("outside.html", title=title, outside=outside, sections=sections)


def _labelled(study: Study, name: str, found: Findings) -> Findings:
    analysis = study.analyses[name]
    by = name_key(getattr(analysis.options, "by", None) or "")
    spelled = (column.name for column in analysis.columns if name_key(column.name) == by)
    return study.labels.findings(found, next(spelled, ""))


def _report(result: StudyResult, shown: Mapping[str, Findings]) -> bytes:
    study, titles = result.study, wording.titles(result.study)
    # A warning that each of several analyses has is given once, at the top.
    first, *others = (shown[name].warnings for name in titles)
    common = [text for text in first if others and all(text in own for own in others)]
    own = {name: [text for text in shown[name].warnings if text not in common] for name in titles}
    return render(
        "study.html",
        result=result,
        guarantee=wording.guarantee(study, has_declarations=result.outside is None),
        cautions=[*result.cautions, *common],
        methods=wording.methods(study, result.sites, result.sums),
        cohort=shown.get(COHORT),
        sections=[(n, title, replace(shown[n], warnings=own[n])) for n, title in titles.items()],
        flow=wording.flow(study, shown),
    )


def _json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()
