"""A run whose coordinator is this process, in place of `flwr run` and its ServerApp."""

import hashlib
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import httpx
from flwr.app import Context, UserConfig
from flwr.common import serde
from flwr.common.config import get_fused_config_from_fab
from flwr.common.constant import SubStatus
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from flower_secure.errors import LinkError
from flower_secure.flower.uplink import Client, client_over

_BEAT_SECONDS, _REQUEST_SECONDS = 5, 120


class OwnGrid(HttpGrid):
    """Flower's grid, which gives up on a SuperLink that has gone. It lists only `names`."""

    names: Collection[str] = ()

    def __init__(self, client: RuntimeHttpClient, token: str) -> None:
        super().__init__(token=token)
        self._client = client

    def get_nodes(self) -> list[NodeInfo]:
        """List the job's members that are connected."""
        return [node for node in super().get_nodes() if node.name in self.names]

    def members(self) -> dict[int, tuple[str, str]]:
        """Give each connected node's name, and the time at which it connected."""
        return {node.node_id: (node.name, node.last_activated_at) for node in self.get_nodes()}


@contextmanager
def own_run(
    address: str, bundle: bytes, overrides: UserConfig
) -> Iterator[tuple[OwnGrid, Context]]:
    """Start a run at a SuperLink on loopback. Raises LinkError if that is lost in the block."""
    with losing_the_link():
        token = _start(address, bundle, overrides)
        with _connect(RuntimeHttpClient, address, RuntimeTokenHttpInterceptor(token)) as client:
            given = client.PullTaskInput(runtime.PullTaskInputRequest())
            grid, context = OwnGrid(client, token), serde.context_from_proto(given.context)
            grid.set_run(serde.run_from_proto(given.run))
            context.run_config = get_fused_config_from_fab(bundle, grid.run)
            TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
            TaskIdentity.node_id = context.node_id
            stopped, status = threading.Event(), SubStatus.FAILED
            threading.Thread(target=_beat, args=(client, stopped), daemon=True).start()
            try:
                yield grid, context
                status = SubStatus.COMPLETED
            finally:
                stopped.set()
                with suppress(httpx.HTTPError):
                    client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=status))


@contextmanager
def losing_the_link() -> Iterator[None]:
    """Turn a failed request into LinkError."""
    try:
        yield
    except httpx.HTTPError as error:
        raise LinkError(f"the SuperLink was lost ({type(error).__name__})") from None


def _start(address: str, bundle: bytes, overrides: UserConfig) -> str:
    fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
    request = StartRunRequest(fab=fab, override_config=serde.user_config_to_proto(overrides))
    with _connect(ControlHttpClient, address) as control:
        run = control.StartRun(request).run_id
    wanted = runtime.AcquireTaskRequest(agentapp_fab_hashes=[fab.hash_str])
    with _connect(RuntimeHttpClient, address) as client:
        # An earlier command may have been killed before it took its task.
        while (acquired := client.AcquireTask(wanted)).token:
            if acquired.task.run_id == run:
                return str(acquired.token)
    raise LinkError("the SuperLink did not start the run")


def _connect(kind: type[Client], address: str, *credentials: ProtobufClientInterceptor) -> Client:
    # A proxy that the environment names would carry even these requests off the machine.
    http = httpx.Client(trust_env=False, verify=False, timeout=_REQUEST_SECONDS)
    return client_over(http, kind, f"http://{address}", *credentials)


def _beat(client: RuntimeHttpClient, stopped: threading.Event) -> None:
    while not stopped.wait(_BEAT_SECONDS):
        with suppress(httpx.HTTPError, RuntimeError):  # The next request meets the same fault.
            client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
