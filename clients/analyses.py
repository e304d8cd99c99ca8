"""A site's answer to an analysis, from an `@app.query()` function behind `secure_mod`."""

from collections.abc import Collection

from flwr.app import Context, Message, MetricRecord, RecordDict
from pydantic import ValidationError

from flower_secure.analyses.programme import Agenda, Programme
from flower_secure.analyses.statistics import STATISTICS
from flower_secure.errors import Refusal, SettingError
from flower_secure.flower.envelope import AGENDA, SCHEMA, Keys
from flower_secure.sums import handoff
from flower_secure.sums.bounded.inquiry import Respondent
from flower_secure.tables.table import Table


def answer_statistics(message: Message, context: Context, table: Table) -> Message:
    """Answer `joint_statistics`, from an `@app.query()` function behind `secure_mod`."""
    return answer_agenda(message, table, [STATISTICS])


def answer_agenda(message: Message, table: Table, kinds: Collection[str]) -> Message:
    """Answer whatever the coordinator asks that needs no approval: one analysis of these kinds."""
    config = message.content.config_records[Keys.config]
    if config.get(SCHEMA) != table.schema.digest:
        raise Refusal("wrong-schema", "the coordinator's schema is not this site's")
    try:
        agenda = Agenda.model_validate_json(str(config.get(AGENDA)))
        # The site's rules go by the name, so it must not be the coordinator's to choose.
        if {item.kind for item in agenda.items.values()} != {agenda.name} & {*kinds}:
            raise Refusal("not-allowed", f"this site answers only {', '.join(kinds)}")
        programme = Programme(agenda, table.schema)
    except (ValidationError, SettingError):
        raise Refusal("not-allowed", "the question does not fit this site's schema") from None
    require_sound(table, programme)
    return hand_over(message, programme.respondent(table))


def require_sound(table: Table, programme: Programme) -> None:
    """Refuse a table on which the ε or the count of patients would not be what it says."""
    if (offer := handoff.current()) is None:
        return
    rules = offer.gate.rules
    # Only where a ledger vouches for it is the site's declaration held against its rows.
    if table.repeated_id is not None and (rules.ledger or not rules.one_row_per_patient):
        detail = f"{table.repeated_id!r} repeats in {table.path}: make it the patient_column"
        raise Refusal("no-patient-ids", detail)
    if rules.ledger and table.schema.drafted and programme.protection.epsilon is not None:
        raise Refusal("wrong-schema", "it was drafted from patients' rows, which no ε covers")


def hand_over(message: Message, respondent: Respondent) -> Message:
    """Give the rows to the mod. The reply that is returned holds nothing of them."""
    if (offer := handoff.current()) is None:
        raise Refusal("noise-mismatch", "analyses need ClientApp(mods=[secure_mod])")
    offer.respondent = respondent
    return Message(RecordDict({Keys.metrics: MetricRecord({Keys.weight: 1})}), reply_to=message)
