"""A site's answer to an analysis, from an `@app.query()` function behind `secure_mod`."""

from flwr.app import Context, Message, MetricRecord, RecordDict
from pydantic import TypeAdapter, ValidationError

from flower_secure.analyses.statistics import Question, of_question
from flower_secure.analyses.study.study import Study
from flower_secure.errors import Refusal, SettingError
from flower_secure.flower.envelope import QUESTION, SCHEMA, Keys
from flower_secure.sums import handoff
from flower_secure.sums.bounded.inquiry import Respondent
from flower_secure.tables.table import Table


def answer_statistics(message: Message, context: Context, table: Table) -> Message:
    """Answer `joint_statistics`, from an `@app.query()` function behind `secure_mod`."""
    config = message.content.config_records[Keys.config]
    if config.get(SCHEMA) != table.schema.digest:
        raise Refusal("wrong-schema", "the coordinator's schema is not this site's")
    try:
        question = TypeAdapter(Question).validate_json(str(config.get(QUESTION)))
        study = of_question(question, table.schema)
    except (ValidationError, SettingError):
        raise Refusal("not-allowed", "the question does not fit this site's schema") from None
    require_sound(table, study)
    return hand_over(message, study.respondent(table))


def require_sound(table: Table, study: Study) -> None:
    """Refuse a table on which the ε or the count of patients would not be what it says."""
    if (offer := handoff.current()) is None:
        return
    rules = offer.gate.rules
    # Only where a ledger vouches for it is the site's declaration held against its rows.
    if table.repeated_id is not None and (rules.ledger or not rules.one_row_per_patient):
        detail = f"{table.repeated_id!r} repeats in {table.path}: make it the patient_column"
        raise Refusal("no-patient-ids", detail)
    if rules.ledger and table.schema.drafted and study.protection.epsilon is not None:
        raise Refusal("wrong-schema", "it was drafted from patients' rows, which no ε covers")


def hand_over(message: Message, respondent: Respondent) -> Message:
    """Give the rows to the mod. The reply that is returned holds nothing of them."""
    if (offer := handoff.current()) is None:
        raise Refusal("noise-mismatch", "analyses need ClientApp(mods=[secure_mod])")
    offer.respondent = respondent
    return Message(RecordDict({Keys.metrics: MetricRecord({Keys.weight: 1})}), reply_to=message)
