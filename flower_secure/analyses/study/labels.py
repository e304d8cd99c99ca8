"""The labels and units that a report shows in place of the names of columns and levels.

Analyses write names, as in results.json, and know nothing of labels. A name may also be a common
word, such as "time", so it is replaced only where the words around it show that it is a name.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

from flower_secure.errors import SettingError
from flower_secure.report.findings import Curves, Findings, Forest, Listing
from flower_secure.tables.schema import Column

_LEADS = "by|on|for|as|if|that|from|and|are|minus|Not:|regression of|values of|p-values:"
_BEFORE = rf"(?:^|“|\w\(|\. (?=[a-z])|(?:[,×]|\b(?:{_LEADS})) )"
_AFTER = r"(?=$|[,:”)]|\.(?:$| )| (?:[(×<>=≤≥\d]|(?:is|was|and|are|at|on|cut|used|minus)\b))"
_NO_WORD = re.compile(r"[^\W\d][_.\d]")


class Labels:
    """A schema's labels and units, and over them the plan's, which go by "column: level" too."""

    def __init__(
        self, columns: Iterable[Column], labels: Mapping[str, str], units: Mapping[str, str]
    ) -> None:
        named = {column.name: column for column in columns}
        self._labels = {name: labels.get(name, c.label) or name for name, c in named.items()}
        self._units = {name: units.get(name, c.unit) for name, c in named.items()}
        self._levels = {
            name: {v: labels.get(f"{name}: {v}") or c.labels.get(v) or v for v in c.levels}
            for name, c in named.items()
        }
        terms = {f"{name}: {level}" for name, own in self._levels.items() for level in own}
        # A draft may have pooled a level that the plan labels.
        pooled = tuple(f"{name}: " for name, column in named.items() if column.other)
        if odd := {key for key in labels if not key.startswith(pooled)} - named.keys() - terms:
            allowed = 'a column, or a level such as "sex: F", as the schema spells it'
            raise SettingError("labels", min(odd), allowed)
        if odd := units.keys() - named.keys():
            raise SettingError("units", min(odd), "a column, as the schema spells it")
        names, coded = _any_of(named), _any_of(filter(_NO_WORD.search, named))
        self._name = re.compile(
            rf"(?:{_BEFORE}(?=(?:{names}){_AFTER})|(?<![\w.])(?={coded}))"
            rf"(?P<name>{names})(?!\w|\.\w)"
        )
        self._level = cache(lambda name: rf"(?:{_any_of(self._levels[name])})(?![\w+]|\.\w)")

    def column(self, name: str) -> str:
        """Give a column's label."""
        return self._labels.get(name, name)

    def text(self, text: str, has_units: bool = False) -> str:
        """Label the names in a text, and the levels that follow them."""
        done, at = "", 0
        while found := self._name.search(text, at):
            name, levels = found["name"], self._levels[found["name"]]
            done, at = done + text[at : found.start("name")] + self._labels[name], found.end()
            level = self._level(name)
            if listed := re.match(rf"(?:: | is ){level}(?: or {level})*", text[at:]):
                start = 2 if listed[0].startswith(":") else 4
                labelled = " or ".join(levels[v] for v in re.findall(level, listed[0][start:]))
                done, at = done + listed[0][:start] + labelled, at + listed.end()
            elif (unit := self._units[name]) and (per := re.match(r" \(per [^)]+", text[at:])):
                done, at = f"{done}{per[0]} {unit}", at + per.end()
            elif unit and has_units and not text.startswith(":", at):
                done += f" ({unit})"
        return done + text[at:]

    def findings(self, found: Findings, by: str = "") -> Findings:
        """Label all that is shown but the warnings, which tell what to change in the plan."""
        axes = {chart.x_axis for chart in found.charts if isinstance(chart, Curves)}
        return replace(
            found,
            listings=[self._listing(listing, by, axes) for listing in found.listings],
            charts=[self._chart(chart) for chart in found.charts],
            methods=self.text(found.methods),
            excluded=[(self.text(reason, True), count) for reason, count in found.excluded],
        )

    def _listing(self, listing: Listing, by: str, axes: set[str]) -> Listing:
        """A level stands alone in a column of groups, or indented under its column's name."""
        rows, groups = [], self._levels.get(by, {})
        above: Mapping[str, str] = {}
        for first, *cells in listing.rows:
            if (bare := first.lstrip()) != first:
                parts = [bare] if bare in above else bare.split(" or ")
                shown = first.removesuffix(bare) + " or ".join(above.get(v, v) for v in parts)
            elif listing.header[0] == "Group" and first in groups:
                shown = groups[first]
            else:
                found = self._name.match(first)
                above, shown = self._levels[found["name"]] if found else {}, self.text(first, True)
            rows.append([shown, *cells])

        def heading(text: str) -> str:
            if pair := re.fullmatch(r"(SMD, )(.+) v (.+)", text):
                return pair[1] + " v ".join(groups.get(level, level) for level in pair.groups()[1:])
            # A column may be called "Events", and is then not what that header means.
            return self.text(text, True) if text in axes or ": " in text else text

        title, note = self.text(listing.title), self.text(listing.note)
        header = [heading(text) for text in listing.header]
        return replace(listing, title=title, header=header, rows=rows, note=note)

    def _chart(self, chart: Forest | Curves) -> Forest | Curves:
        title = self.text(chart.title)
        if isinstance(chart, Forest):
            rows = [(self.text(row[0], True), *row[1:]) for row in chart.rows]
            return replace(chart, title=title, rows=rows, axis=self.text(chart.axis))
        lines = [replace(line, label=self.text(line.label)) for line in chart.lines]
        across, up = self.text(chart.x_axis, True), self.text(chart.y_axis, True)
        return replace(chart, title=title, x_axis=across, y_axis=up, lines=lines)


def _any_of(texts: Iterable[str]) -> str:
    """Give a pattern for the longest of some texts. With none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
