"""Answers one task, in a process of its own, if the site approves of it."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from pydantic import BaseModel, ConfigDict, Field

from flower_secure.clients import clock
from flower_secure.clients.mod import declining, record_failure
from flower_secure.clients.mod_rules import APPROVAL, RUNNING_BUNDLE, read_rules
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.flower import envelope, fab
from flower_secure.flower.fab import Bundle
from flower_secure.flower.node_task import NodeTask
from flower_secure.flower.runtime import ErrorCode
from flower_secure.protocol import wire
from flower_secure.protocol.link import UNAPPROVED
from flower_secure.protocol.messages import Declined
from flower_secure.sums.messages import Contribution, HandedOver
from flower_secure.sums.rules import SecureKeys
from flower_secure.trust.approval import (
    JOB_KEY,
    Approval,
    Config,
    DataFile,
    data_changed,
    find_approval,
    reply_seconds,
)
from flower_secure.trust.identity import PASSPHRASE_VARIABLE, STRETCHED, Stretched
from flower_secure.trust.policy import Policy, load_policy

_log = logging.getLogger("flwr.secure")

AFTERWARDS: ContextVar[list[Callable[[], None]]] = ContextVar("afterwards")
"""Work that no reply waits for. It is done only if the task is answered."""

_OWNER = "flower-secure.owner"


class Order(BaseModel):
    """What a node tells a worker, besides the task.

    `folder` is the task's own. `passphrase` is set unless the policy names a file for it.
    With `failed_start`, a worker that was given the task at that `time.monotonic` has died, and
    this one only records that.
    """

    model_config = ConfigDict(
        frozen=True, hide_input_in_errors=True, ser_json_bytes="hex", val_json_bytes="hex"
    )

    policy: Path
    node_config: Config
    folder: Path
    failed_start: float | None = None
    passphrase: bytes | None = Field(default=None, repr=False)
    stretched: Stretched | None = Field(default=None, repr=False)


@dataclass
class _Admission:
    """Whose the task's state is, its reply's time, and its data. No app can reach them here."""

    owner: ConfigRecord | None
    seconds: float = 0.0
    data: DataFile | None = None
    stamp: tuple[int, ...] = ()


def answer(written_order: bytes, written_task: bytes, send: Callable[[bytes], object]) -> None:
    """Give `send` the `Answer` to a `NodeTask`."""
    order, task = Order.model_validate_json(written_order), NodeTask.from_bytes(written_task)
    started = clock.now() if order.failed_start is None else order.failed_start
    if order.passphrase is not None:
        os.environb[PASSPHRASE_VARIABLE.encode()] = order.passphrase
    STRETCHED.set(order.stretched)
    AFTERWARDS.set([])
    message, context = task.open(order.node_config)
    admission = _Admission(cast(ConfigRecord | None, context.state.pop(_OWNER, None)))
    reply = clock.dated_as(message.metadata, _reply(task, order, message, context, admission))
    if admission.owner is not None:
        context.state[_OWNER] = admission.owner
    later = AFTERWARDS.get() if AFTERWARDS.get() and _contributes(message, reply) else []
    packed = task.answer(reply, context.state)
    send(replace(packed, leaves_at=clock.leaving_time(started, admission.seconds)).to_bytes())
    for work in later:
        work()


def _reply(
    task: NodeTask, order: Order, message: Message, context: Context, admission: _Admission
) -> Message:
    def failure(code: int, reason: str) -> Message:
        # An app may read its data on import or in a lifespan, so no exception's text is sent.
        record_failure(message, context, order.failed_start)
        return Message(Error(code, reason), reply_to=message)

    if order.failed_start is not None:
        # The approval gives the reply's time, and the data set whose record it is.
        with suppress(Refusal, FileError, SettingError):
            APPROVAL.set(_admit(task, order, context, admission)[1])
        return failure(ErrorCode.MOD_FAILED_PRECONDITION, f"{envelope.NAME}: site-error")
    try:
        app = _load(task, order, context, admission)
    except Refusal as refusal:
        return _decline(message, context, refusal)
    except (FileError, SettingError) as problem:
        _log.error("This site cannot take part: %s", problem)
        return failure(ErrorCode.MOD_FAILED_PRECONDITION, f"{envelope.NAME}: site-error")
    except Exception:
        _log.exception("The app failed to load.")
        return failure(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, "the app failed to load")
    try:
        reply = app(message, context)
    except Exception:
        # Only what is raised outside `secure_mod` gets here.
        _log.exception("The app raised an exception.")
        return failure(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{envelope.NAME}: site-error")
    # An app reads its file by itself, and might have read one that took its place meanwhile.
    if admission.data is not None and admission.data.stamp_now() != admission.stamp:
        return _decline(message, context, data_changed(admission.data))
    return reply


def _admit(
    task: NodeTask, order: Order, context: Context, admission: _Admission
) -> tuple[Policy, Approval | None]:
    """Find the task's approval, if the policy has any, and give the context its state and time."""
    if not task.is_for_client_app:
        raise Refusal(UNAPPROVED, "it runs ClientApps only, and was sent another kind of task")
    # Read for each message, so that a withdrawn approval holds at once.
    policy, approval, owner = load_policy(order.policy), None, Bundle(task.bundle).digest
    due = reply_seconds(policy)
    if policy.approvals is not None:
        approval = find_approval(policy.approvals, str(task.overrides.get(JOB_KEY, owner)))
        owner, due = approval.nonce, reply_seconds(policy, approval.terms, approval.reply_seconds)
    # The coordinator chooses which runs share a series, and so would choose who inherits a state.
    if admission.owner != (mark := ConfigRecord({"name": owner})):
        context.state, admission.owner = RecordDict(), mark
    admission.seconds = max(SecureKeys.from_node_config(order.node_config).reply_seconds or 0, due)
    context.node_config["secure-reply-seconds"] = admission.seconds
    return policy, approval


def _load(task: NodeTask, order: Order, context: Context, admission: _Admission) -> ClientApp:
    """Find the app that the site allows for this task, and complete its context."""
    (policy, approval), bundle = _admit(task, order, context, admission), Bundle(task.bundle)
    approved = policy.approved_bundles
    if approval is not None:
        assert policy.approvals is not None
        admission.data = data = approval.file_to_read(policy.approvals)
        admission.stamp = data.stamp_now()
        approval.require_valid(policy.roster.fingerprint, policy.approvals)
        APPROVAL.set(approval)
        _equip(context, approval, data, order.folder)
        if (terms := approval.terms).app:
            # The code and all its settings are the site's own. The bundle is not opened.
            RUNNING_BUNDLE.set(bytes.fromhex(terms.job))
            context.run_config = dict(terms.run_config)
            return fab.load_client_app(terms.installed_app, order.folder)
        approved = (terms.job,)
    app = bundle.load(approved, order.folder / "app")
    RUNNING_BUNDLE.set(bytes.fromhex(bundle.digest))
    context.run_config = task.run_config()
    return app


def _contributes(message: Message, reply: Message) -> bool:
    request = envelope.read_request(message.content)
    if request is None or reply.has_error() or not (sent := envelope.read_reply(reply.content)):
        return False
    kinds, asked = (Contribution, HandedOver, Declined), wire.digest_of(request.frame)
    return not isinstance(wire.decode(sent.frame, *kinds, reply_to=asked), Declined)


def _equip(context: Context, approval: Approval, data: DataFile, folder: Path) -> None:
    context.node_config.update({"data": data.path, **approval.terms.node_config})
    for key, text in approval.terms.files.items():
        (path := folder / f"{key}.toml").write_text(text, encoding="utf-8")
        context.node_config[key] = str(path)


def _decline(message: Message, context: Context, refusal: Refusal) -> Message:
    _log.warning("This site declines (%s): %s.", refusal.code, refusal.detail)
    try:
        audit = read_rules(context).audit
        audit.plain(message.metadata.message_type, refusal.code)
    except Exception as problem:
        _log.error("The refusal is in no audit log: %s", problem)
    if refusal.code == UNAPPROVED:
        error = Error(ErrorCode.INVALID_FAB, f"{envelope.NAME}: {refusal}")
        return Message(error, reply_to=message)
    return declining(message, envelope.read_request(message.content), refusal.code)
