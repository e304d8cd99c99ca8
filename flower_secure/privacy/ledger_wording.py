"""A ledger's statement in plain words. Names are quoted, so that none can pass for a line of it."""

from collections.abc import Iterator, Sequence

from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.privacy.ledger_statement import Run, Spend, Statement

_UNITS = {"patient": "one patient", "site": "this whole site"}
_PURPOSES = {"train": "Training", "evaluate": "Evaluation"}
_IDS = {
    True: "per patient id",
    False: "per row (no patient ids)",
    None: "per row or patient id (unknown)",
}
_EXACT = {
    "evaluation": "exact evaluation metrics",
    "changed-update": "tensors that the app changed after the noise",
    "analysis": "an exact sum",
    "clear": "records or messages in clear",
    "refusal": "a refusal that may depend on the rows",
}


def describe(statement: Statement) -> Iterator[str]:
    """Give the lines that `flower-secure ledger` prints for one data set."""
    spent = statement.epsilon
    yield f"Data set {statement.dataset!r}"
    if statement.other_spellings:
        yield f"  Also spelt {', '.join(map(ascii, statement.other_spellings))}"
    yield f"  Unit   {_UNITS[statement.unit]}"
    yield f"  Cap    {_budget(statement.cap, statement)}"
    yield f"  Spent  {_budget(spent, statement)}"
    yield f"  Left   {_budget(max(statement.cap - spent, 0), statement)}"
    if statement.runs:
        yield f"  In total, ε holds {_against(statement.spends)}."
    if statement.unit == "patient":
        yield from _missing_ids(statement.spends)
    if statement.exact:
        yield "  Exact figures also left, and ε does not cover them. They are listed below."
    for run in statement.runs:
        yield from _run(run, statement)
    if len(statement.runs) > 1:
        yield "  Runs are composed, not added: the total is usually less than their sum."
    yield from _exact(statement)


def _run(run: Run, statement: Statement) -> Iterator[str]:
    epsilon = spent_epsilon(run.events, statement.delta)
    yield f"  Run {run.run_id}, from {run.started}"
    yield f"    {_budget(epsilon, statement)} by itself"
    yield f"    It holds {_against(run.spends)}."
    for spend in run.spends:
        purpose = _PURPOSES.get(spend.purpose, f"For {spend.purpose!r}")
        sums = _count(sum(event.steps for event in spend.events), "sum")
        ids = f", {_IDS[spend.has_ids]}" if statement.unit == "patient" else ""
        yield f"    {purpose}: {sums} with {spend.mode} noise{ids}"


def _against(spends: Sequence[Spend]) -> str:
    """Say whom all of these spends hold against: the weakest of them decides."""
    allowed = [spend.colluders for spend in spends if spend.mode == "distributed"]
    known = [colluders for colluders in allowed if colluders is not None]
    if len(known) < len(allowed):
        sites = "an unknown number of other sites, perhaps none"
    elif fewest := min(known, default=0):
        sites = f"at most {_count(fewest, 'other site')}"
    else:
        sites = "no other site"
    if any(spend.mode == "central" for spend in spends):
        among = f" (with the help of {sites})" if allowed else ""
        return f"only against those who get the model{among}, not against the coordinator"
    return f"against the coordinator together with {sites}" if allowed else "against everyone"


def _missing_ids(spends: Sequence[Spend]) -> Iterator[str]:
    if any(spend.has_ids is False for spend in spends):
        yield "  Some spends had no patient ids: a patient with several rows is protected less."
    if any(spend.has_ids is None for spend in spends):
        yield "  It is unknown whether some spends had patient ids: their ε may be per row."


def _exact(statement: Statement) -> Iterator[str]:
    if statement.exact_since is None:
        yield "  Whether exact figures left is unknown: this ledger has not begun to record them."
        return
    since = f"since the ledger began to record them, at {statement.exact_since}"
    yield f"  Exact figures {since}:" if statement.exact else f"  No exact figure has left {since}."
    for figure in statement.exact:
        names = f": {', '.join(map(repr, figure.names))}" if figure.names else ""
        yield f"    In run {figure.run_id}, {_EXACT[figure.kind]}{names}"
        if figure.times == 1:
            yield f"      once, at {figure.first}"
        else:
            yield f"      {figure.times} times, from {figure.first} to {figure.last}"


def _budget(epsilon: float, statement: Statement) -> str:
    return f"ε = {epsilon:.3f} per {statement.unit}, δ = {statement.delta:g}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
