"""One round of training at a site, in DP-SGD or in plain steps."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict

from flower_secure.clients import DPClient
from flower_secure.clients.dp.loss import Loss, RowLoss
from flower_secure.errors import Refusal
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.models.head_module import HeadModule
from flower_secure.simulations.models.problem import Classifier
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.sums import handoff
from flower_secure.tables.patients import Patients

_ROWS_AT_ONCE = 512


def train_round(
    message: Message,
    context: Context,
    patients: Patients,
    model: Classifier,
    recipe: Recipe,
    settings: Settings,
) -> Message:
    """Answer a request to train."""
    module = model.build()
    module.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    server_round = cast(int, message.content.config_records["config"]["server-round"])
    rate = recipe.learning_rate(server_round, settings.num_rounds)
    loss = module.begin_round() if isinstance(module, HeadModule) else None
    if loss is not None:
        recipe = replace(recipe, momentum=0)
    if settings.noise == "off":
        arrays, metrics = _train_plainly(module, loss, patients, rate, recipe)
    elif settings.preset.unit == "site":
        _require_site_noise()
        arrays, metrics = _train_plainly(module, loss, patients, rate, recipe)
    else:
        arrays, metrics = _train_with_dp(module, loss, patients, rate, recipe, settings, context)
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def _require_site_noise() -> None:
    """The run config only promises that the mod will noise the update. The plan decides."""
    offer = handoff.current()
    if offer is None or offer.terms is None or offer.terms.unit != "site":
        raise Refusal("noise-required", "this scenario needs a strategy with SiteNoise")


def _train_with_dp(
    module: torch.nn.Module,
    loss: Loss | None,
    patients: Patients,
    learning_rate: float,
    recipe: Recipe,
    settings: Settings,
    context: Context,
) -> tuple[ArrayRecord, MetricRecord]:
    is_sites_own = recipe.momentum and settings.noise == "local"
    client = DPClient(
        module,
        patients.features,
        patients.labels,
        patients=patients.ids,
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
        loss=loss,
        optimizer=partial(torch.optim.SGD, momentum=recipe.momentum) if is_sites_own else None,
    )
    names = list(module.state_dict())
    trained, weight, privacy = client.fit(client.get_parameters({}), {})
    metrics = MetricRecord({"num-examples": weight})
    metrics.update({key: value for key, value in privacy.items() if isinstance(value, int | float)})
    return ArrayRecord(dict(zip(names, map(Array, trained), strict=True))), metrics


def _train_plainly(
    module: torch.nn.Module,
    loss: Loss | None,
    patients: Patients,
    learning_rate: float,
    recipe: Recipe,
) -> tuple[ArrayRecord, MetricRecord]:
    """Take full-batch steps. Nothing is random, so aggregations can be compared exactly."""
    features, labels = torch.from_numpy(patients.features), torch.from_numpy(patients.labels)
    optimizer = torch.optim.SGD(module.parameters(), lr=learning_rate * recipe.unclipped_factor)
    row_loss = RowLoss(loss)
    for _ in range(recipe.unclipped_steps or recipe.steps_per_round):
        optimizer.zero_grad()
        for start in range(0, len(patients), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            losses = row_loss(module(features[rows]), labels[rows])
            torch.autograd.backward(losses.sum() / len(patients))
        optimizer.step()
    # A weight of 0 would decline, and so many empty sites would leave too few for the sum.
    return ArrayRecord(module.state_dict()), MetricRecord({"num-examples": len(patients) or 1})
