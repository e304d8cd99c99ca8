"""The process that takes one task from a SuperNode, and runs it if the site approves of it."""

import logging
import sys
from pathlib import Path

from flwr.app import Context, Error, Message

from flower_secure.clients.mod_rules import RUNNING_BUNDLE, read_rules
from flower_secure.clients.node.bundle import Bundle
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.flower import envelope, node_task
from flower_secure.flower.error_codes import ErrorCode
from flower_secure.flower.node_task import NodeTask
from flower_secure.protocol.link import UNAPPROVED
from flower_secure.trust.policy import load_policy

_log = logging.getLogger("flwr.secure")


def _answer(task: NodeTask, policy: Path, folder: Path) -> Message:
    message, context = task.message, task.context

    def failure(code: int, reason: str) -> Message:
        return Message(Error(code, reason), reply_to=message)

    try:
        if not task.is_for_client_app:
            raise Refusal(UNAPPROVED, f"it runs ClientApps only, and was sent a {task.kind} task")
        # Read for each message, so that a withdrawn approval holds at once.
        approved = load_policy(policy).approved_bundles
        bundle = Bundle(task.bundle)
        app = bundle.load(approved, folder / "app")
        RUNNING_BUNDLE.set(bytes.fromhex(bundle.digest))
        # The SuperNode keeps one config for a series of runs, and may have it from another bundle.
        context.run_config = task.run_config()
    except Refusal as refusal:
        _log.warning("This site declines (%s): %s.", refusal.code, refusal.detail)
        _audit_refusal(message, context, refusal)
        return failure(ErrorCode.INVALID_FAB, f"{envelope.NAME}: {refusal}")
    except (FileError, SettingError) as problem:
        _log.error("This site cannot take part: %s", problem)
        return failure(ErrorCode.MOD_FAILED_PRECONDITION, f"{envelope.NAME}: site-error")
    except Exception:
        # An app may read its data on import, so the exception's text stays here.
        _log.exception("The app failed to load.")
        return failure(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, "the app failed to load")
    try:
        return app(message, context)
    except Exception as error:
        # Only what is raised outside `secure_mod` gets here. Flower reports it the same way.
        _log.exception("The app raised an exception.")
        return failure(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(error).__name__}: {error}")


def _audit_refusal(message: Message, context: Context, refusal: Refusal) -> None:
    try:
        audit = read_rules(context, allow=(), min_sites=2).audit
        audit.plain(message.metadata.message_type, refusal.code)
    except Exception as problem:
        _log.error("The refusal is in no audit log: %s", problem)


def _main(address: str, secret: str, policy: str, parent: str, folder: str) -> None:
    node_task.end_with_parent(int(parent))
    node_task.answer_next_task(
        address, Path(secret).read_bytes(), lambda task: _answer(task, Path(policy), Path(folder))
    )
    node_task.end_process()


if __name__ == "__main__":
    _main(*sys.argv[1:])
