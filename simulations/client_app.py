"""The site's half of the Flower app."""

import copy
import logging

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from flower_secure.clients import secure_mod
from flower_secure.errors import FlowerSecureError, Refusal
from flower_secure.records import envelope
from flower_secure.simulations.dataset import Patients, hold_out, split_among_sites
from flower_secure.simulations.ledgers import ledger_keys
from flower_secure.simulations.nhanes import RECIPE, load_nhanes
from flower_secure.simulations.settings import Settings

PARTITION_KEYS = {"partition-id", "num-partitions"}


def is_virtual(context: Context) -> bool:
    """Whether this site has a part of the public data and nothing of its own.

    Only such a site joins the unprotected baselines, or takes its ledger from the simulation. The
    node config decides, because the run config is the coordinator's. Any key that Flower's
    simulation does not set counts against it.
    """
    return set(context.node_config) == PARTITION_KEYS


def site_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """`secure_mod`, except that a virtual site gets a ledger and may join the plain baseline."""
    if not is_virtual(context):
        return secure_mod(message, context, call_next)
    try:
        settings = Settings.from_run_config(context.run_config)
        keys = ledger_keys(settings, context.run_id, int(context.node_config["partition-id"]))
    except FlowerSecureError as error:
        logging.getLogger("flwr").warning("This site declines: %s.", error)
        reason = f"{envelope.NAME}: site-error"
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
    # Flower keeps the context for the next message, in which the site must still be virtual.
    equipped = copy.copy(context)
    equipped.node_config = {**context.node_config, **keys}
    if settings.aggregation == "plain":
        return call_next(message, equipped)
    return secure_mod(message, equipped, call_next)


app = ClientApp(mods=[site_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    # Loading torch takes seconds. The coordinator's process and the other exchanges skip it.
    from flower_secure.simulations import site_training

    settings = Settings.from_run_config(context.run_config)
    if settings.noise == "off" and not is_virtual(context):
        raise Refusal("noise-required", "only a virtual site trains without noise")
    patients = _own_patients(context, settings.seed)
    return site_training.train_round(message, context, patients, settings, RECIPE)


def _own_patients(context: Context, seed: int) -> Patients:
    if not set(context.node_config) >= PARTITION_KEYS:
        raise Refusal("no-data", "the node config needs partition-id and num-partitions")
    training, _ = hold_out(load_nhanes(), seed)
    sites = split_among_sites(training, int(context.node_config["num-partitions"]))
    return sites[int(context.node_config["partition-id"])]
