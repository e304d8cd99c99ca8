"""A site that the simulation made: it has a part of the run's data and nothing of its own."""

import copy
import logging
import time

from flwr.app import Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable

from flower_secure.clients import secure_mod
from flower_secure.errors import FileError, FlowerSecureError, Refusal
from flower_secure.flower import envelope
from flower_secure.flower.runtime import ErrorCode
from flower_secure.simulations.app.baseline import TRAIN_SECONDS
from flower_secure.simulations.app.ledgers import ledger_keys
from flower_secure.simulations.app.settings import Settings, names_study
from flower_secure.simulations.models.problem import Problem
from flower_secure.simulations.scenarios.data_files import FINGERPRINT_KEY, fingerprint
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.tables.patients import Patients

PARTITION_KEYS = {"partition-id", "num-partitions"}
# `site_mod` marks a virtual site for the app, because its ledger's keys make it look real.
VIRTUAL_KEY = "virtual-site"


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
            from flower_secure.simulations.app.study import StudyRun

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
