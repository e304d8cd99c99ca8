"""`flower-secure ledger`"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, echo

if TYPE_CHECKING:
    from flower_secure.privacy.ledger_statement import Statement

_TRUST = {
    "distributed": "ε holds only against those who see no more than the secure sum.",
    "central": "ε does not hold against the coordinator, who saw sums without noise.",
}


def ledger(
    path: Annotated[Path, Argument(help="The file that the node config's dp-ledger names.")],
) -> None:
    """Show the privacy that a site has spent, by which run, and what is left."""
    from flower_secure.privacy.ledger_statement import read_statements

    sections = ["\n".join(_describe(statement)) for statement in read_statements(path)]
    # Plain echo, so that brackets in a name are not read as markup.
    echo("\n\n".join(sections) or "Nothing is spent.")


def _describe(statement: "Statement") -> Iterator[str]:
    from flower_secure.privacy.accounting import spent_epsilon

    def show(epsilon: float) -> str:
        return f"ε = {epsilon:.3f} per {statement.unit}, δ = {statement.delta:g}"

    spent = statement.epsilon
    yield f"Data set {statement.dataset!r}"
    yield f"  Cap    {show(statement.cap)}"
    yield f"  Spent  {show(spent)}"
    yield f"  Left   {show(max(statement.cap - spent, 0))}"
    for run in statement.runs:
        steps = sum(event.steps for event in run.events)
        yield f"  Run {run.run_id}, from {run.started}, {' and '.join(run.modes)} noise"
        yield (
            f"         {show(spent_epsilon(run.events, statement.delta))} by itself, "
            f"in {steps} noised sum{'s' * (steps != 1)}"
        )
    if len(statement.runs) > 1:
        yield "  Runs are composed, not added: the total is usually less than their sum."
    for mode, warning in _TRUST.items():
        if any(mode in run.modes for run in statement.runs):
            yield f"  With {mode} noise, {warning}"
