"""The app of a site that the simulation made, which has a part of the run's data."""

import copy
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from flower_secure.clients import secure_mod
from flower_secure.errors import FileError, FlowerSecureError, Refusal
from flower_secure.flower import envelope
from flower_secure.flower.runtime import ErrorCode, send_as
from flower_secure.simulations.ledgers import ledger_keys
from flower_secure.simulations.plain import TRAIN_SECONDS
from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint, load_problem
from flower_secure.tables.patients import Patients
from flower_secure.training.choices import PARTITION_KEYS
from flower_secure.training.problem import Problem
from flower_secure.training.settings import Settings, names_study

# `site_mod` marks a virtual site for the app, because its ledger's keys make it look real.
VIRTUAL_KEY = "virtual-site"


_RUN, _COORDINATOR, _FIRST_SITE = 1, 1, 101


def is_virtual(context: Context) -> bool:
    """Whether this site has a part of the simulation's data and nothing of its own.

    Only such a site joins the unprotected baselines, or takes its ledger or its files from the
    simulation. The node config decides, because the run config is the coordinator's. Any key that
    Flower's simulation does not set counts against it.
    """
    return set(context.node_config) == PARTITION_KEYS


def site_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """`secure_mod`, except that a virtual site gets a ledger and may join the plain baseline."""
    if not is_virtual(context):
        return secure_mod(message, context, call_next)
    site, is_plain = int(context.node_config["partition-id"]), False
    try:
        if names_study(context.run_config):
            from flower_secure.simulations.study import StudyRun

            keys = StudyRun.from_run_config(context.run_config).ledger_keys(site)
        else:
            settings = Settings.from_run_config(context.run_config)
            keys = ledger_keys(settings, context.run_id, site)
            is_plain = settings.aggregation == "plain"
    except FlowerSecureError as error:
        logging.getLogger("flwr").warning("This site declines: %s.", error)
        reason = f"{envelope.NAME}: site-error"
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
    # Flower keeps the context for the next message, in which the site must still be virtual.
    equipped = copy.copy(context)
    equipped.node_config = {**context.node_config, **keys, VIRTUAL_KEY: True}
    if is_plain:
        return _answer_in_clear(message, equipped, call_next)
    return secure_mod(message, equipped, call_next)


def _answer_in_clear(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    started = time.perf_counter()
    reply = call_next(message, context)
    reply.content.metric_records["metrics"][TRAIN_SECONDS] = time.perf_counter() - started
    return reply


def load_part(message: Message, context: Context, settings: Settings) -> tuple[Patients, Problem]:
    """Give this site's part of the simulation's data, or raise Refusal."""
    if settings.data is not None:
        _require_shared_files(message, context, settings)
    problem = load_problem(settings)
    return problem.sites[int(context.node_config["partition-id"])], problem


def was_virtual(context: Context) -> bool:
    """`is_virtual`, for the context that `site_mod` hands to the app."""
    return context.node_config.get(VIRTUAL_KEY) is True


def _require_shared_files(message: Message, context: Context, settings: Settings) -> None:
    """Keep a run config from pointing a site at files that the coordinator does not have."""
    if not was_virtual(context):
        raise Refusal("no-data", "only a virtual site reads files that the run config names")
    try:
        own = fingerprint(settings.shared_files)
    except FileError as error:
        raise Refusal("no-data", str(error)) from None
    if own != message.content.config_records["config"].get(FINGERPRINT_KEY):
        raise Refusal("no-data", "the files that the run config names are not the coordinator's")


app = ClientApp(mods=[site_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    # Loading torch takes seconds. The coordinator's process and the other exchanges skip it.
    from flower_secure.training.site_training import train_round

    settings = Settings.from_run_config(context.run_config)
    if settings.noise == "off" and not was_virtual(context):
        raise Refusal("noise-required", "only a virtual site trains without noise")
    if settings.is_deployment:
        raise Refusal("no-data", "the node config needs data and schema, or a simulation's keys")
    settings = replace(settings, sites=int(context.node_config["num-partitions"]))
    patients, problem = load_part(message, context, settings)
    return train_round(message, context, patients, problem.model, problem.recipe, settings)


@app.query()
def query(message: Message, context: Context) -> Message:
    from flower_secure.simulations.study import answer_study

    if not (names_study(context.run_config) and was_virtual(context)):
        raise Refusal("not-approved", "only a virtual site answers a plan that a run config names")
    return answer_study(message, context)


class DirectGrid:
    """A stand-in for Flower's grid, which calls the sites in this process.

    A site's node config has its `partition-id` and nothing else, so it names no ledger.
    """

    def __init__(self, app: ClientApp, sites: int) -> None:
        send_as(_RUN, _COORDINATOR)
        self.run, self._app = SimpleNamespace(run_id=_RUN), app
        self._contexts = {
            node: Context(_RUN, node, {"partition-id": place}, RecordDict(), {})
            for place, node in enumerate(range(_FIRST_SITE, _FIRST_SITE + sites))
        }

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [self.deliver(message) for message in messages]

    def deliver(self, message: Message) -> Message:
        return self._app(message, self._contexts[message.metadata.dst_node_id])
