"""One site that answers every contender, so that they can take turns within a run."""

from collections.abc import Sequence

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from flwr.common import NDArrays, Scalar
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS

from benchmarks import workload
from flower_secure.clients import secure_mod
from flower_secure.flower import envelope


def train(message: Message, context: Context) -> Message:
    model = message.content.array_records["arrays"].to_numpy_ndarrays()
    if rows := int(context.run_config.get("rows", 0)):
        workload.train_an_epoch(model, rows)
    arrays = ArrayRecord(workload.trained(model, context.node_id))
    metrics = MetricRecord({"num-examples": workload.weight_of(context.node_id)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


class LegacySite(NumPyClient):
    """The twin of `train`, for SecAgg+, which has only the legacy API."""

    def __init__(self, site: int) -> None:
        self._site = site

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        return workload.trained(parameters, self._site), workload.weight_of(self._site), {}


def legacy_site(context: Context) -> Client:
    return LegacySite(context.node_id).to_client()


def build_app(inner_mods: Sequence[Mod] = ()) -> ClientApp:
    """Pick the mod by the request. No real site may: it would answer a plain request in clear."""
    plain, secure = ClientApp(mods=[*inner_mods]), ClientApp(mods=[secure_mod, *inner_mods])
    plain.train()(train)
    secure.train()(train)
    secagg = ClientApp(client_fn=legacy_site, mods=[secaggplus_mod, *inner_mods])
    switch = ClientApp()

    @switch.train()
    def answer(message: Message, context: Context) -> Message:
        if RECORD_KEY_CONFIGS in message.content:
            return secagg(message, context)
        return (secure if envelope.NAME in message.content else plain)(message, context)

    switch.query()(lambda message, context: Message(RecordDict(), reply_to=message))
    return switch


app = build_app()
