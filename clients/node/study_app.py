"""The app that answers an approved study. Its plan, schema and rows are those of the approval."""

from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flower_secure.analyses.study.plan import read_plan
from flower_secure.analyses.study.results import write_own_figures
from flower_secure.analyses.study.study import RULES, Study
from flower_secure.clients.analyses import hand_over
from flower_secure.clients.mod import secure_mod
from flower_secure.clients.mod_rules import APPROVAL
from flower_secure.clients.node.worker import AFTERWARDS
from flower_secure.errors import Refusal
from flower_secure.protocol.link import UNAPPROVED_JOB
from flower_secure.sums.bounded.inquiry import Ask
from flower_secure.tables.schema import load_schema
from flower_secure.tables.snapshot import load_table
from flower_secure.tables.table import Table
from flower_secure.trust.audit.writing import note_dataset

app = ClientApp(mods=[secure_mod])


@app.query()
def query(message: Message, context: Context) -> Message:
    if (approval := APPROVAL.get()) is None:
        raise Refusal(UNAPPROVED_JOB, "this app runs only under `flower-secure site start`")
    if approval.terms.node_config.get("rules") != RULES:
        detail = "this release asks a study for other sums than were approved: approve it again"
        raise Refusal(UNAPPROVED_JOB, detail)
    plan, schema, data, results = (
        Path(str(context.node_config[key])) for key in ("plan", "schema", "data", "results")
    )
    study = Study(read_plan(plan), load_schema(schema))
    asks: list[Ask] = []

    @cache
    def table() -> Table:
        """The engine asks for a part only after it has charged, so a refusal has read no row."""
        approval.require_snapshot(data)
        return load_table(data, study.schema)

    def keep_own_figures() -> None:
        if asks:
            write_own_figures(results, study.own_figures(table(), asks))

    note_dataset(approval.allowance.data)
    AFTERWARDS.get().append(keep_own_figures)
    return hand_over(message, study.lazy_respondent(table, asks.append))
