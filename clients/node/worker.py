"""The process that takes one task from a SuperNode, and runs it if the site approves of it."""

import logging
import signal
import sys
import time
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.common.config import get_fused_config_from_fab
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, AcquireTaskResponse
from flwr.supercore.app_utils import start_parent_process_monitor
from flwr.supercore.constant import TaskType
from flwr.supercore.exit import ExitCode, flwr_exit
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from flower_secure.clients.mod_rules import read_rules
from flower_secure.clients.node.bundle import Bundle
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.flower import envelope
from flower_secure.protocol.link import UNAPPROVED
from flower_secure.trust.policy import load_policy

_log = logging.getLogger("flwr.secure")

_POLL_SECONDS = 0.5


def work(address: str, secret: bytes, policy: Path, folder: Path) -> None:
    """Wait for a task of the SuperNode at `address`, and answer its message."""
    acquired = _acquire(address, secret)
    client = _connect(address, RuntimeTokenHttpInterceptor(acquired.token))
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    heartbeat.start()
    message, context, run, fab = pull_task_input(client)
    reply = _answer(acquired.task.type, Bundle(fab.content), run, message, context, policy, folder)
    push_message(client, reply, context)
    heartbeat.stop()
    push_task_output(client, context, SubStatus.COMPLETED, "")


def _acquire(address: str, secret: bytes) -> AcquireTaskResponse:
    methods = frozenset({"/flwr.proto.Runtime/AcquireTask"})
    signer = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)
    # Every kind is taken, if only to refuse it: the SuperNode waits for each message's reply.
    request = AcquireTaskRequest(supported_task_types=list(TaskType))
    with _connect(address, signer) as client:
        while True:
            acquired = client.AcquireTask(request)
            # Also after a success, since the SuperNode lists a task before it stores the message.
            time.sleep(_POLL_SECONDS)
            if acquired.token:
                return acquired


def _connect(address: str, credential: ProtobufClientInterceptor) -> RuntimeHttpClient:
    return RuntimeHttpClient.from_server_address(
        server_address=address,
        insecure=True,
        root_certificates=None,
        interceptors=[credential],
        retry_invoker=make_simple_http_retry_invoker(),
    )


def _answer(
    kind: str,
    bundle: Bundle,
    run: Run,
    message: Message,
    context: Context,
    policy: Path,
    folder: Path,
) -> Message:
    def failure(code: int, reason: str) -> Message:
        return Message(Error(code, reason), reply_to=message)

    try:
        if kind != TaskType.CLIENT_APP:
            raise Refusal(UNAPPROVED, f"it runs ClientApps only, and was sent a {kind} task")
        # Read for each message, so that a withdrawn approval holds at once.
        approved = load_policy(policy).approved_bundles
        app = bundle.load(approved, folder / "app")
        # The SuperNode keeps one config for a series of runs, and may have it from another bundle.
        context.run_config = get_fused_config_from_fab(bundle.content, run)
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
    # Flower's monitor ends a process by SIGINT, which a shell's background jobs ignore.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start_parent_process_monitor(int(parent))
    work(address, Path(secret).read_bytes(), Path(policy), Path(folder))
    # This also ends an app that has left threads running.
    flwr_exit(ExitCode.SUCCESS, emit_telemetry=False)


if __name__ == "__main__":
    _main(*sys.argv[1:])
