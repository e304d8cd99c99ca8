"""Takes a task from a SuperNode over its runtime API, as `flwr-clientapp` would."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Context, Message, UserConfig
from flwr.common.config import get_fused_config_from_fab
from flwr.common.constant import SubStatus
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

_POLL_SECONDS = 0.5


@dataclass(frozen=True, repr=False)
class NodeTask:
    """One message, and the bundle that the coordinator wants it answered by."""

    kind: str
    bundle: bytes
    message: Message
    context: Context
    _run: Run

    @property
    def is_for_client_app(self) -> bool:
        """Whether it is the kind of task that a ClientApp answers."""
        return self.kind == TaskType.CLIENT_APP

    def run_config(self) -> UserConfig:
        """Return this bundle's own config, with the run's overrides."""
        return get_fused_config_from_fab(self.bundle, self._run)


def answer_next_task(address: str, secret: bytes, answer: Callable[[NodeTask], Message]) -> None:
    """Wait for a task of the SuperNode at `address`, and hand back the answer and the context."""
    acquired = _acquire(address, secret)
    client = _connect(address, RuntimeTokenHttpInterceptor(acquired.token))
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    heartbeat.start()
    message, context, run, fab = pull_task_input(client)
    reply = answer(NodeTask(acquired.task.type, fab.content, message, context, run))
    push_message(client, reply, context)
    heartbeat.stop()
    push_task_output(client, context, SubStatus.COMPLETED, "")


def end_with_parent(parent: int) -> None:
    """Have this process end when that one does."""
    # Flower's monitor ends a process by SIGINT, which a shell's background jobs ignore.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start_parent_process_monitor(parent)


def end_process() -> None:
    """Exit, even if an app has left threads running."""
    flwr_exit(ExitCode.SUCCESS, emit_telemetry=False)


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
