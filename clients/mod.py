"""`secure_mod`: nothing that the app computes leaves the site, except inside a secure sum."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import cast

from flwr.app import ConfigRecord, Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import MessageTypeLegacy

from flower_secure.averaging.site import SUM_KINDS
from flower_secure.clients.app_call import AppCall, blank_model
from flower_secure.clients.clock import EXPIRED, Padding, dated_as, require_unexpired
from flower_secure.clients.mod_rules import ModRules, read_rules, unsigned_log
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.flower import envelope
from flower_secure.flower.envelope import Reply, Request
from flower_secure.flower.runtime import ErrorCode
from flower_secure.protocol.link import DATA_CHANGED, UNAPPROVED_JOB
from flower_secure.protocol.messages import Declined
from flower_secure.setting_checks import require_count
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import EVALUATE, Contribute, HandOver
from flower_secure.sums.site import Response, Site
from flower_secure.trust.audit.chain import ChainEnd
from flower_secure.trust.audit.writing import watching_data

_log = logging.getLogger("flwr.secure")

_FILES = "site-files"
_ONLY_SUMS = (
    "this site answers secure sums only. At the coordinator, wrap the strategy, as in "
    "SecretShareStrategy(FedAvg()) or PaillierStrategy(FedAvg())"
)


class SecureMod:
    """The client mod. `secure_mod` is the one with default settings.

    Parameters
    ----------
    allow
        Names that may leave the site in clear: extra records of a reply, a NumPyClient's text
        metrics, and message types other than train and evaluate, such as "query.status".
        The node config's `secure-allow`, a comma-separated list, adds to them.
    min_sites
        The site joins no sum that may be opened with fewer contributions. The node config's
        `secure-min-sites` can raise it.

    A policy file, named by the node config's `secure-policy`, selects the pinned level of trust.
    Its list of names then replaces `allow`.

    Each message gets a line in the site's audit log before its reply leaves. The policy names that
    file, or else the node config's `secure-audit-log`. By default it is under Flower's home.
    """

    def __init__(self, allow: Collection[str] = (), min_sites: int = 2) -> None:
        if isinstance(allow, str):
            raise SettingError("allow", allow, "a list of names")
        require_count("min_sites", min_sites, least=2)
        self._allow, self._min_sites = frozenset(allow), int(min_sites)

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """Answer one message."""
        return dated_as(message.metadata, self._answer(message, context, call_next))

    def _answer(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        message_type, request, rules = message.metadata.message_type, None, None
        padding = Padding()
        try:
            request = envelope.read_request(message.content)
            rules = read_rules(context, self._allow, self._min_sites)
            rules.require_approval()
            if request is not None:
                return _take_part(message, context, request, call_next, rules, padding)
            _check_plain(message_type, rules)
            # Recorded first, since even a failure can say something of the rows.
            Gate(rules.site, context.run_id).let_out("clear", [message_type])
            if (reply := call_next(message, context)).has_error():
                raise Refusal("site-error", f"the app returned an error: {reply.error.reason}")
            if message_type not in rules.site.allow:
                reply = Message(blank_model(reply.content), reply_to=message)
            padding.wait(rules.site.reply_seconds)
            rules.audit.plain(message_type, refusal=None)
            return reply
        except Refusal as refusal:
            _log.warning("This site declines (%s): %s.", refusal.code, refusal.detail)
            code = refusal.code
        except (FileError, SettingError) as problem:
            _log.error("This site cannot take part: %s", problem)
            code = _FILES if isinstance(problem, FileError) else "site-error"
        except Exception:
            # Flower would send the exception's text, which may quote a patient's data.
            _log.exception("The site raised an exception.")
            code = "site-error"
        # An expired request has read no row, and to wait would only make the next one late.
        if rules is not None and code != EXPIRED:
            padding.wait(rules.site.reply_seconds)
        _log_refusal(message_type, code, context, rules)
        return declining(message, request, code)


def declining(message: Message, request: Request | None, code: str) -> Message:
    """Return the reply that tells the coordinator a refusal's code."""
    if request is not None and code in (_FILES, EXPIRED, UNAPPROVED_JOB, DATA_CHANGED):
        # Unlike an error's reason, a frame reaches a legacy strategy too.
        declined = Response.to(request.frame, None, Declined(code=code))
        return _send(Reply(declined.frame), request, message)
    reason = f"{code}: {_ONLY_SUMS}" if code == "plain-request" else code
    error = Error(ErrorCode.MOD_FAILED_PRECONDITION, f"{envelope.NAME}: {reason}")
    return Message(error, reply_to=message)


def record_failure(message: Message, context: Context, started: float | None) -> None:
    """Put a failure outside the mod in the ledger and the audit log, as far as they can be had.

    `started` is given for a task that died, and so could not wait out its own padding.
    """
    code, rules = "site-error", None
    try:
        rules = read_rules(context)
        Gate(rules.site, context.run_id).let_out("refusal", [code])
    except Exception as problem:
        _log.error("The refusal is in no ledger: %s", problem)
    if rules is not None and started is not None:
        Padding(started).wait(rules.site.reply_seconds)
    _log_refusal(message.metadata.message_type, code, context, rules)


def _take_part(
    message: Message,
    context: Context,
    request: Request,
    call_next: ClientAppCallable,
    rules: ModRules,
    padding: Padding,
) -> Message:
    def app(task: Message) -> Message:
        rules.check_weight_key(request.keys.weight)
        return call_next(task, context)

    call = AppCall(message, request, app, rules.site.allow)
    memory = cast(dict[str, bytes], dict(context.state.get(envelope.NAME, {})))
    # Flower carries the state over to the next run of a series. Keys must not follow.
    if memory.get("run") != (run := context.run_id.to_bytes(8)):
        memory = {"run": run}
    require_unexpired(message.metadata, memory)
    site = Site(context.run_id, context.node_id, memory, rules.site, SUM_KINDS)
    rules.audit.require_ready(with_key=rules.site.ledger is not None)
    task = call.task(pinned=rules.policy is not None)
    with watching_data() as data:
        response = site.respond(request.frame, task)
    context.state[envelope.NAME] = ConfigRecord({**memory})
    reply = Reply(response.frame)
    # Beside a noised figure, the names and extras of the app's reply would show how it fared.
    is_exact = call.purpose == EVALUATE and rules.site.evaluate != "noised"
    if (is_exact or not rules.site.needs_noise) and not isinstance(response.answer, Declined):
        if call.shared:
            Gate(rules.site, context.run_id).let_out("clear", sorted(call.shared))
        reply = replace(reply, keys=call.keys, shared=call.shared)
    # Before the line is written: it holds the time, and the coordinator gets its hash.
    if isinstance(response.request, Contribute | HandOver):
        padding.wait(rules.site.reply_seconds)
    seen = ChainEnd.from_bytes(request.head)
    head = rules.audit.answered(response.request, response.answer, seen, data, task.model)
    return _send(replace(reply, head=head.to_bytes()), request, message)


def _send(reply: Reply, request: Request, message: Message) -> Message:
    if request.legacy:
        purpose = message.metadata.message_type.partition(".")[0]
        return Message(envelope.write_legacy_reply(reply, purpose), reply_to=message)
    return Message(envelope.write_reply(reply), reply_to=message)


def _log_refusal(message_type: str, code: str, context: Context, rules: ModRules | None) -> None:
    """Log a refusal where that is still possible. It is sent in any case."""
    if rules is not None:
        with suppress(Exception):
            return rules.audit.plain(message_type, code)
    try:
        unsigned_log(context).plain(message_type, code)
    except Exception as problem:
        _log.error("The refusal is in no audit log: %s", problem)


def _check_plain(message_type: str, rules: ModRules) -> None:
    """Refuse a message that is no part of a secure sum, unless the site allows its type."""
    if message_type.partition(".")[0] in ("train", "evaluate"):
        raise Refusal("plain-request", _ONLY_SUMS)
    # A legacy server with no initial parameters asks a site for a model: a blank one may leave.
    unguarded = rules.policy is None and rules.site.ledger is None
    if message_type == MessageTypeLegacy.GET_PARAMETERS and unguarded:
        return
    if message_type not in rules.site.allow:
        detail = f"to answer {message_type!r} messages in clear, the site must allow that name"
        raise Refusal("not-allowed", detail)


secure_mod = SecureMod()
