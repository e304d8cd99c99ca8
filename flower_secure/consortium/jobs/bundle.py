"""Any Flower app as a job."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.serverapp import ServerApp

from flower_secure.consortium.jobs.base import Checked, Job, holds_against
from flower_secure.consortium.records import JobRecord
from flower_secure.consortium.wording import quoted
from flower_secure.errors import FileError
from flower_secure.flower import fab
from flower_secure.flower.fab import Bundle
from flower_secure.privacy.sum_noise import Mode
from flower_secure.setting_checks import require_choice
from flower_secure.sums.rules import SiteRules
from flower_secure.tables.database import as_csv, is_query
from flower_secure.tables.formats import read_grid
from flower_secure.trust.approval import Config, JobTerms

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session


class BundleJob(Job):
    """A bundle states no ε, so each site names the most that it may spend there."""

    def __init__(self, app: Path) -> None:
        self._bundle = Bundle.build(app)
        self.terms = JobTerms(job=self._bundle.digest, title=app.resolve().name, epsilon=None)
        self._overrides: Config = {}

    def allow(self, epsilon: float, noise: Mode, node_config: Config, rules: SiteRules) -> None:
        """Set a site's own terms."""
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
        yield "The coordinator chooses its run config. Only noised figures leave, in secure sums."
        yield f"All its runs together may spend ε = {terms.epsilon:g} (δ = {terms.delta:g})."
        # Group privacy, since nothing more is known of an app's noise.
        epsilon = terms.epsilon or 0
        delta = min(1, terms.delta * (1 + math.exp(min(epsilon, 100))))
        yield f"A patient at two hospitals has up to ε = {2 * epsilon:g} (δ = {delta:.2g}) in all."
        yield holds_against(terms.noise, terms.colluders)

    def check_data(self, path: Path) -> Checked:
        """An app reads a file by itself, perhaps with others beside it, so no copy would do."""
        if not is_query(path):
            return Checked([f"It reads {path} by itself, and is declined if that file changes."])
        grid = read_grid(path, ())
        line = f"It gets the {len(grid.columns[0].codes):,} rows of {path} as a CSV file."
        return Checked([line], pack=lambda: as_csv(grid))

    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Run its ServerApp here. The app decides where its results go."""
        with tempfile.TemporaryDirectory(prefix="flower-secure-") as folder:
            self._bundle.unpack(unpacked := Path(folder, "app"))
            reference = fab.component_of(self._bundle.content, "serverapp")
            if not isinstance(app := fab.load(reference, unpacked), ServerApp):
                raise FileError(f"the bundle's {reference} is not a ServerApp")
            session.attempt(self._bundle.content, self._overrides, app, least=None)
        return []
