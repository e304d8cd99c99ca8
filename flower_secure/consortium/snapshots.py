"""Snapshots that `site approve` does not make: for earlier approvals, and for sites with none."""

import logging
import tempfile
from pathlib import Path

from flower_secure.analyses.study.plan import read_plan
from flower_secure.analyses.study.study import Study
from flower_secure.consortium.jobs.base import Checked
from flower_secure.consortium.jobs.study import check_study
from flower_secure.consortium.jobs.training import check_table
from flower_secure.consortium.wording import quoted
from flower_secure.errors import FileError, SettingError
from flower_secure.files import require_writable, write_atomically
from flower_secure.tables.schema import load_schema, parse_schema, require_reviewed
from flower_secure.tables.snapshot import pack_features
from flower_secure.training.images.backbone import load_stored
from flower_secure.trust import documents
from flower_secure.trust.approval import (
    STUDY_APP,
    Approval,
    approval_file,
    changing_approvals,
    snapshot_mode,
    write_snapshot,
)
from flower_secure.trust.policy import Policy

_log = logging.getLogger("flwr.secure")

# Where release 0.1.0 noted the file of an image training's features.
_FEATURES = "features"


def snapshot_table(data: Path, schema_file: Path, out: Path) -> list[str]:
    """Write a table's snapshot for the packaged app, and return the lines that describe it."""
    documents.require_absent(out)
    require_writable(out)
    require_reviewed(schema := load_schema(schema_file), schema_file)
    checked = check_table(schema, "logistic", data)
    checked.require_separate_patients(data, "make it the schema's patient_column")
    assert checked.pack is not None
    write_atomically(out, checked.pack(), snapshot_mode(data))
    return [*checked.lines, f"Give the node config data={str(out.absolute())!r}."]


def snapshot_earlier_approvals(policy: Policy) -> None:
    """Give each approval of release 0.1.0 its snapshot, before the node connects.

    One whose file cannot be read as it was approved stays without, and its job is declined.
    """
    if (folder := policy.approvals) is None:
        return
    with changing_approvals(folder):
        for path in sorted(folder.glob("*.json")):
            title = str(path)
            try:
                approval = documents.read(path, Approval)
                title = f"{quoted(approval.terms.title)} ({approval.terms.job[:12]})"
                if approval.lacks_snapshot:
                    _add_snapshot(folder, approval)
            except (FileError, SettingError) as error:
                _log.error("%s is declined until it is approved again: %s", title, error)


def _add_snapshot(folder: Path, approval: Approval) -> None:
    source, stamp = approval.data, approval.data.stamp_now()
    changed = FileError(f"{source.path} is not as it was at the approval")
    if not source.has_its_digest:
        raise changed
    checked = _read_again(approval)
    if source.stamp_now() != stamp:
        raise changed
    checked.require_separate_patients(Path(source.path), "the plan must name it")
    assert checked.pack is not None
    snapshot = write_snapshot(folder, approval, checked.pack())
    # The nonce stays, and with it what the ledger knows of this approval.
    added = {"snapshot": snapshot, "reply_seconds": checked.reply_seconds()}
    documents.replace(
        {approval_file(folder, approval.terms.job): approval.model_copy(update=added)}
    )
    if _FEATURES in approval.terms.node_config:
        Path(str(approval.terms.node_config[_FEATURES])).unlink()


def _read_again(approval: Approval) -> Checked:
    terms, data = approval.terms, Path(approval.data.path)
    if _FEATURES in terms.node_config:
        content = pack_features(*load_stored(Path(str(terms.node_config[_FEATURES]))))
        return Checked(pack=lambda: content)
    schema = parse_schema(terms.files["schema"])
    if terms.epsilon is not None:
        require_reviewed(schema, None)
    if terms.app != STUDY_APP:
        return check_table(schema, str(terms.node_config["model"]), data)
    with tempfile.TemporaryDirectory(prefix="flower-secure-") as copies:
        (plan := Path(copies, "plan.toml")).write_text(terms.files["plan"], encoding="utf-8")
        return check_study(Study(read_plan(plan), schema), data)
