"""A site's answer to a question, with its noise and its charge."""

from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.noise import add_noise
from flower_secure.simulations.statistics.question import METRIC, Question, Tally
from flower_secure.sums.messages import Metrics
from flower_secure.tables.table import Table


def noise_multiplier(question: Question) -> float:
    """Return each site's noise, in sensitivities, or 0 without DP."""
    return (
        0.0
        if question.epsilon is None
        else calibrate_noise(question.epsilon, question.delta, 1.0, 1)
    )


def site_answer(question: Question, table: Table, ledger: Ledger | None, run_id: int) -> Metrics:
    """Return the metrics that go into the sum. The spend is on disk before they exist."""
    tally = Tally(question, table.schema)
    if question.epsilon is None:
        return {METRIC: tally.of_site(table).tolist()}
    multiplier = noise_multiplier(question)
    if ledger is not None:
        ledger.charge(run_id, [GaussianEvent(multiplier)], unit="patient", mode="local")
    noised = add_noise(tally.of_site(table), multiplier * tally.sensitivity)
    settings = {"dp-epsilon": question.epsilon, "dp-delta": question.delta}
    return {METRIC: noised.tolist(), **settings, "dp-noise-multiplier": multiplier}
