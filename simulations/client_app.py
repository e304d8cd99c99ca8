"""The site's half of the Flower app."""

from typing import cast

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from flower_secure.clients import secure_mod
from flower_secure.errors import Refusal
from flower_secure.simulations.dataset import Patients, hold_out, split_among_sites
from flower_secure.simulations.nhanes import load_nhanes
from flower_secure.simulations.settings import Settings

PARTITION_KEYS = {"partition-id", "num-partitions"}


def is_virtual(context: Context) -> bool:
    """Whether this site has a part of the public data and nothing of its own.

    Only such a site joins the unprotected baselines. The node config decides, because the run
    config is the coordinator's. Any key that Flower's simulation does not set counts against it.
    """
    return set(context.node_config) == PARTITION_KEYS


def secure_unless_baseline_mod(
    message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    if is_virtual(context) and context.run_config.get("aggregation") == "plain":
        return call_next(message, context)
    return secure_mod(message, context, call_next)


app = ClientApp(mods=[secure_unless_baseline_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    # Loading torch takes seconds. The coordinator's process and the other exchanges skip it.
    from flower_secure.simulations import site_training

    settings = Settings.from_run_config(context.run_config)
    if settings.noise == "off" and not is_virtual(context):
        raise Refusal("noise-required", "only a virtual site trains without noise")
    patients = _own_patients(context, settings.seed)
    received = message.content.array_records["arrays"]
    server_round = cast(int, message.content.config_records["config"]["server-round"])
    rate = site_training.learning_rate_in(server_round, settings.rounds)
    if settings.noise == "off":
        arrays, metrics = site_training.train_without_dp(received, patients, rate)
    else:
        arrays, metrics = site_training.train_with_dp(received, patients, rate, settings, context)
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def _own_patients(context: Context, seed: int) -> Patients:
    if not set(context.node_config) >= PARTITION_KEYS:
        raise Refusal("no-data", "the node config needs partition-id and num-partitions")
    training, _ = hold_out(load_nhanes(), seed)
    sites = split_among_sites(training, int(context.node_config["num-partitions"]))
    return sites[int(context.node_config["partition-id"])]
