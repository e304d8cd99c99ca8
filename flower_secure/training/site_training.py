"""One round of training at a site, in DP-SGD or in plain steps."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import NDArrays
from numpy.typing import NDArray

from flower_secure.clients import DPClient
from flower_secure.clients.dp.loss import Loss, RowLoss
from flower_secure.errors import Refusal
from flower_secure.sums import handoff
from flower_secure.tables.patients import Patients
from flower_secure.training.networks import HeadModule, TableModule, row_shares
from flower_secure.training.problem import Classifier, Recipe
from flower_secure.training.settings import Settings
from flower_secure.training.table_recipe import MOST_ROWS_KEY, TALLY

_ROWS_AT_ONCE = 512


@dataclass(frozen=True, repr=False)
class _Work:
    """What a round trains: a module, its inputs for the patients' rows, and any loss of its own."""

    module: torch.nn.Module
    inputs: tuple[NDArray[Any], ...]
    patients: Patients
    loss: Loss | None = None


def train_round(
    message: Message,
    context: Context,
    patients: Patients,
    model: Classifier,
    recipe: Recipe,
    settings: Settings,
) -> Message:
    """Answer a request to train."""
    config, module = message.content.config_records["config"], model.build()
    sent = message.content.array_records["arrays"].to_torch_state_dict()
    module.load_state_dict({n: v for n, v in sent.items() if not n.startswith(f"{TALLY}.")})
    names = [*module.state_dict(), f"{TALLY}.weight", f"{TALLY}.bias"]
    work = _Work(module, (patients.features,), patients)
    if recipe.steered is not None:
        width = patients.features.shape[1]
        module = TableModule(module, width, recipe.steered, recipe.clipping_norm, config)
        # Plain steps add up a patient's rows as they are.
        most_rows = 1 if settings.noise == "off" else cast(int, config.get(MOST_ROWS_KEY, 1))
        shares = row_shares(patients, most_rows)
        work = _Work(module, (patients.features, shares), patients, module.loss)
    elif isinstance(module, HeadModule) and (loss := module.begin_round()):
        work, recipe = replace(work, loss=loss), replace(recipe, momentum=0)
    rate = recipe.learning_rate(cast(int, config["server-round"]), settings.num_rounds)
    if settings.noise == "off":
        trained, metrics = _train_plainly(work, rate, recipe)
    elif settings.preset.unit == "site":
        _require_site_noise()
        trained, metrics = _train_plainly(work, rate, recipe)
    else:
        trained, metrics = _train_with_dp(work, rate, recipe, settings, context)
    # The last two names are used only in a round that has a tally.
    arrays = ArrayRecord(dict(zip(names, map(Array, trained), strict=False)))
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def _require_site_noise() -> None:
    """The run config only promises that the mod will noise the update. The plan decides."""
    offer = handoff.current()
    if offer is None or offer.terms is None or offer.terms.unit != "site":
        raise Refusal("noise-required", "this scenario needs a strategy with SiteNoise")


def _train_with_dp(
    work: _Work, learning_rate: float, recipe: Recipe, settings: Settings, context: Context
) -> tuple[NDArrays, MetricRecord]:
    is_sites_own = recipe.momentum and settings.noise == "local"
    client = DPClient(
        work.module,
        work.inputs,
        work.patients.labels,
        patients=work.patients.ids,
        context=context,
        epsilon=settings.epsilon,
        delta=settings.delta,
        rounds=settings.turns,
        noise=settings.noise,
        schedule=settings.schedule,
        steps_per_round=recipe.steps_per_round,
        sample_rate=recipe.sample_rate,
        clipping_norm=recipe.clipping_norm,
        learning_rate=learning_rate,
        loss=work.loss,
        public_size=recipe.site_size,
        optimizer=partial(torch.optim.SGD, momentum=recipe.momentum) if is_sites_own else None,
    )
    trained, weight, privacy = client.fit(client.get_parameters({}), {})
    metrics = MetricRecord({"num-examples": weight})
    metrics.update({key: value for key, value in privacy.items() if isinstance(value, int | float)})
    return trained, metrics


def _train_plainly(
    work: _Work, learning_rate: float, recipe: Recipe
) -> tuple[NDArrays, MetricRecord]:
    """Take full-batch steps. Nothing is random, so aggregations can be compared exactly."""
    module, count, row_loss = work.module, len(work.patients), RowLoss(work.loss)
    *inputs, labels = map(torch.from_numpy, (*work.inputs, work.patients.labels))
    optimizer = torch.optim.SGD(module.parameters(), lr=learning_rate * recipe.unclipped_factor)
    for _ in range(recipe.unclipped_steps or recipe.steps_per_round):
        optimizer.zero_grad()
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            losses = row_loss(module(*(each[rows] for each in inputs)), labels[rows])
            torch.autograd.backward(losses.sum() / count)
        optimizer.step()
    trained = [each.numpy() for each in module.state_dict().values()]
    # A weight of 0 would decline, and so many empty sites would leave too few for the sum.
    return trained, MetricRecord({"num-examples": count or 1})
