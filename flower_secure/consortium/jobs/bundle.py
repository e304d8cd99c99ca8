"""Any Flower app as a job."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from flwr.serverapp import ServerApp
from pydantic import Field

from flower_secure.analyses.study.plan import Members
from flower_secure.consortium.jobs.base import Checked, Job, holds_against
from flower_secure.consortium.records import JobRecord
from flower_secure.consortium.wording import explain_faults, quoted
from flower_secure.errors import FileError
from flower_secure.files import require_replaceable, write_output
from flower_secure.files.parsing import parse
from flower_secure.flower import fab
from flower_secure.flower.fab import Bundle
from flower_secure.privacy.sum_noise import Mode
from flower_secure.setting_checks import require_choice
from flower_secure.sums.messages import EVALUATE, TRAIN
from flower_secure.sums.round import RoundReport
from flower_secure.sums.rules import SiteRules
from flower_secure.tables.database import as_csv, is_query
from flower_secure.tables.formats import read_grid
from flower_secure.trust.approval import Config, JobTerms
from flower_secure.trust.documents import Fields

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session

_MODEL_FILE, _EVALUATIONS_FILE = "model.safetensors", "evaluations.json"


class _OwnKeys(Fields):
    """The `[tool.flower-secure]` table of an app's pyproject.toml, which its hash covers."""

    members: Members = ()
    max_weight: float | None = Field(
        None, alias="max-weight", gt=0, allow_inf_nan=False, strict=True
    )


class BundleJob(Job):
    """A bundle states no ε, so each site names the most that it may spend there, or none."""

    def __init__(self, app: Path) -> None:
        self._bundle = Bundle.build(app)
        self.terms = JobTerms(job=self._bundle.digest, title=self._bundle.title, epsilon=None)
        keys = parse(
            _OwnKeys, fab.own_keys_of(self._bundle.content), f"{app}: [tool.flower-secure]"
        )
        self.terms = self.terms.model_copy(update=dict(keys))
        self._overrides: Config = {}

    def allow(
        self, epsilon: float | None, noise: Mode, node_config: Config, rules: SiteRules
    ) -> None:
        """Set a site's own terms. Without `epsilon` they are exact."""
        assert rules.ledger is not None
        own = {"epsilon": epsilon, "noise": noise, "node_config": node_config}
        own |= {"delta": rules.ledger.delta, "colluders": rules.colluders}
        self.terms = JobTerms.model_validate(self.terms.model_dump() | own)

    def override(self, run_config: Config) -> None:
        """Set the coordinator's run config."""
        for key in run_config:
            require_choice(
                "a key of --run-config", key, tuple(fab.run_config_of(self._bundle.content))
            )
        self._overrides = run_config

    def describe(self) -> Iterator[str]:
        """List the code, and say what approving it means."""
        terms = self.terms
        yield f"It is code: this site will run {quoted(self._bundle.client_app)} from these files:"
        yield from (f"  {quoted(name)}" for name in self._bundle.files)
        yield (
            "Read them all. They run with the node's rights, and only if the ClientApp has "
            "secure_mod first and sends nothing by another way does the rest hold."
        )
        if terms.max_weight:
            yield f"If this site weighs over {terms.max_weight:,.12g}, it is named and left out."
        if (epsilon := terms.epsilon) is None:
            yield "Its updates and metrics leave without noise, in the secure sums of one run."
            yield (
                "The coordinator chooses its run config, its models and the number of rounds, and "
                "could work a patient out from the sums: it is trusted with the rows."
            )
            return
        yield "The coordinator chooses its run config. Only noised figures leave, in secure sums."
        yield f"All its runs together may spend ε = {terms.epsilon:g} (δ = {terms.delta:g})."
        # Group privacy, since nothing more is known of an app's noise.
        delta = min(1, terms.delta * (1 + math.exp(min(epsilon, 100))))
        yield f"A patient at two hospitals has up to ε = {2 * epsilon:g} (δ = {delta:.2g}) in all."
        yield holds_against(terms.noise, terms.colluders)

    def require_importable(self) -> None:
        """Refuse an app that this site's node could not load."""
        if failure := self._bundle.import_failure():
            raise FileError(
                f"{quoted(self._bundle.client_app)} cannot be imported here, so it is not "
                f"approved: {quoted(failure)}. A node installs nothing: install what it needs"
            )

    def check_data(self, path: Path) -> Checked:
        """An app reads a file by itself, perhaps with others beside it, so no copy would do."""
        if not is_query(path):
            return Checked([f"It reads {path} by itself, and is declined if that file changes."])
        grid = read_grid(path, ())
        line = f"It gets the {len(grid.columns[0].codes):,} rows of {path} as a CSV file."
        return Checked([line], pack=lambda: as_csv(grid))

    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Run its ServerApp here, and save the last model and the evaluations."""
        for name in (_MODEL_FILE, _EVALUATIONS_FILE):
            require_replaceable(out / name)
        with tempfile.TemporaryDirectory(prefix="flower-secure-") as folder:
            self._bundle.unpack(unpacked := Path(folder, "app"))
            reference = fab.component_of(self._bundle.content, "serverapp")
            if not isinstance(app := fab.load(reference, unpacked), ServerApp):
                raise FileError(f"the bundle's {reference} is not a ServerApp")
            try:
                session.attempt(self._bundle.content, self._overrides, app, least=None)
            finally:  # The rounds are paid for, even if the app then fails.
                _save(session, out)
        tried = [report for report in _reports(session) if report.purpose == EVALUATE]
        if not tried or session.membership.results.evaluations:
            return []
        last = tried[-1]
        faults = {last.names.get(node, f"node {node}"): code for node, code in last.faults.items()}
        return [f"every evaluation failed: {explain_faults(faults) or last.error}"]

    def shown_cost(self, session: "Session") -> dict[str, float | bool]:
        """It was exact if a site trained without an ε. Otherwise the highest ε counts."""
        reports = _reports(session)
        trained = (report for report in reports if report.purpose == TRAIN)
        if any(not each.public.get(site) for each in trained for site in each.counted):
            return {"exact": True}
        spent = max((report.metrics().get("dp-epsilon", 0) for report in reports), default=0)
        return {"epsilon": math.ceil(100 * spent) / 100} if spent else {}


def _reports(session: "Session") -> list[RoundReport]:
    return [report for each in session.membership.coordinators for report in each.reports]


def _save(session: "Session", out: Path) -> None:
    results = session.membership.results
    if not (results.model or results.evaluations):
        return
    if results.model:
        tensors = {name: np.asarray(each, order="C") for name, each in results.model.items()}
        write_output(out / _MODEL_FILE, safetensors.numpy.save(tensors))
        session.show(f"The last round's model is {out / _MODEL_FILE}")
    text = json.dumps(results.evaluations, indent=2)
    write_output(out / _EVALUATIONS_FILE, f"{text}\n".encode())
    if results.evaluations:
        last = results.evaluations[-1].items()
        figures = (f"{quoted(name)[1:-1]} {x:.4g}" for name, x in last if not isinstance(x, list))
        session.show(f"The last evaluation in {out / _EVALUATIONS_FILE}: {', '.join(figures)}")
