"""The strategy that a run's settings name, and who takes part in each of its rounds."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flower_secure.errors import SettingError
from flower_secure.flower import envelope
from flower_secure.flower.records import to_model, to_record
from flower_secure.privacy.sum_noise import SumNoise
from flower_secure.protocol.sizing import Risks
from flower_secure.strategies import PaillierStrategy, PatientNoise, SecretShareStrategy, SiteNoise
from flower_secure.strategies.core import Options
from flower_secure.sums.round import RoundReport
from flower_secure.training.choices import SUM_NOISES
from flower_secure.training.problem import Recipe
from flower_secure.training.settings import Settings
from flower_secure.training.table_recipe import Memory, Steering

SecureSum = PaillierStrategy | SecretShareStrategy


def build_strategy(settings: Settings, recipe: Recipe, audit_log: Path | None = None) -> SecureSum:
    """Return the secure sum's strategy, or raise SettingError in the run config's spelling."""
    try:
        return _build(settings, recipe, audit_log)
    except SettingError as error:
        name, value, allowed = error.args
        raise SettingError(name.replace("_", "-"), value, allowed) from None


def steering_of(settings: Settings, recipe: Recipe) -> Steering | None:
    """Give the coordinator's half of a recipe that has one."""
    return None if recipe.steered is None else Steering(settings, recipe, recipe.steered)


def _build(settings: Settings, recipe: Recipe, audit_log: Path | None) -> SecureSum:
    fedavg = FedAvgInTurns(settings.cohort_size, steering_of(settings, recipe))
    options = Options(
        min_sites=settings.min_sites,
        bits=settings.bits,
        keep=settings.keep,
        noise=_sum_noise(settings, recipe),
        audit_log=audit_log,
        timeout=settings.timeout,
        roster=settings.roster,
        identity=settings.identity,
        passphrase_file=settings.passphrase_file,
        checkpoint=settings.checkpoint,
        resume=settings.checkpoint is not None,
    )
    if settings.dropout:
        options["dropout"] = settings.dropout
    if settings.aggregation == "secret-share":
        return SecretShareStrategy(fedavg, **options)
    return PaillierStrategy(
        fedavg,
        threshold=settings.threshold,
        key_bits=settings.key_bits,
        scheme=settings.scheme,
        key=settings.key,
        **options,
    )


def _sum_noise(settings: Settings, recipe: Recipe) -> SumNoise | None:
    """Return None where there is no noise, or where each site's `DPClient` adds it."""
    if settings.noise != "off" and settings.preset.unit == "site":
        return SiteNoise(
            mode=settings.noise,
            epsilon=settings.epsilon,
            delta=settings.delta,
            rounds=settings.turns,
            schedule=settings.schedule,
            colluders=settings.colluders,
            clipping_norm=recipe.clipping_norm,
        )
    if settings.noise not in SUM_NOISES:
        return None
    return PatientNoise(
        mode=settings.noise,
        epsilon=settings.epsilon,
        delta=settings.delta,
        rounds=settings.num_rounds,
        schedule=settings.schedule,
        colluders=settings.colluders,
        public_size=recipe.public_size,
        sample_rate=recipe.sample_rate,
        clipping_norm=recipe.clipping_norm,
        learning_rate=partial(recipe.learning_rate, rounds=settings.num_rounds),
        momentum=recipe.momentum,
    )


class FedAvgInTurns(FedAvg):
    """FedAvg that samples at random among the sites that have had the fewest turns.

    A site's noise must cover the most turns that it can get. Sampled independently, that would
    be every round. With a `steering`, that decides what is sent, and what the mean comes to.
    """

    def __init__(self, cohort_size: int, steering: Steering | None = None) -> None:
        # The coordinator scores the model on its test rows, so the sites evaluate nothing.
        super().__init__(fraction_evaluate=0.0)
        self.cohort_size = self._sampled = cohort_size
        self._turns: Counter[int] = Counter()
        self._steering, self._memory = steering, Memory()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = list(grid.get_node_ids())
        random.shuffle(nodes)
        cohort = sorted(nodes, key=self._turns.__getitem__)[: self.cohort_size]
        self._turns.update(cohort)
        self._sampled = len(cohort)
        config["server-round"] = server_round
        if self._steering is not None:
            weights, keys = self._steering.ask(self._memory, server_round, to_model(arrays))
            arrays, config = to_record(weights), ConfigRecord({**config, **keys})
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node, MessageType.TRAIN) for node in cohort]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        mean, metrics = super().aggregate_train(server_round, replies)
        if mean is None or self._steering is None:
            return mean, metrics
        # A secure sum comes as one reply, beside an error for each site that is not in it.
        contents = [reply.content for reply in replies if reply.has_content()]
        weight = sum(cast(float, each["metrics"][self.weighted_by_key]) for each in contents)
        sites = self._sampled - len(replies) + len(contents)
        weights, found = self._steering.conclude(
            self._memory, server_round, to_model(mean), weight, sites
        )
        return to_record(weights), MetricRecord({**(metrics or {}), **found})


class DroppingGrid:
    """A stand-in for Flower's grid, which cuts off a share of each round's cohort.

    They fall silent when the model is sent. The others have then begun to mask for them, which
    is the case that costs a protocol most.
    """

    def __init__(self, grid: Grid, share: float, reports: Sequence[RoundReport]) -> None:
        self.run, self.get_node_ids = grid.run, grid.get_node_ids
        self._grid, self._risks, self._reports = grid, Risks(dropout=share), reports
        self._gone: dict[int, set[int]] = {}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages, report = list(messages), self._reports[-1]
        if report.round not in self._gone and any(map(_carries_model, messages)):
            count, _ = self._risks.counts(len(report.cohort))
            self._gone[report.round] = set(random.sample(report.cohort, count))
        gone = self._gone.get(report.round, ())
        arriving = [message for message in messages if message.metadata.dst_node_id not in gone]
        return self._grid.send_and_receive(arriving, timeout=timeout)


def _carries_model(message: Message) -> bool:
    request = envelope.read_request(message.content)
    return request is None or bool(request.task.array_records)
