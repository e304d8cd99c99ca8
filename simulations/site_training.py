"""One round of training at a site, with or without DP. The app's only use of torch."""

from typing import cast

import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict

from flower_secure.clients import DPClient
from flower_secure.simulations.dataset import Patients
from flower_secure.simulations.recipe import Recipe
from flower_secure.simulations.settings import Settings


def train_round(
    message: Message, context: Context, patients: Patients, settings: Settings, recipe: Recipe
) -> Message:
    """Answer a request to train."""
    model = torch.nn.Linear(patients.features.shape[1], 1)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    server_round = cast(int, message.content.config_records["config"]["server-round"])
    rate = recipe.learning_rate(server_round, settings.num_rounds)
    if settings.noise == "off":
        arrays, metrics = _train_without_dp(model, patients, rate, recipe)
    else:
        arrays, metrics = _train_with_dp(model, patients, rate, recipe, settings, context)
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def _train_with_dp(
    model: torch.nn.Module,
    patients: Patients,
    learning_rate: float,
    recipe: Recipe,
    settings: Settings,
    context: Context,
) -> tuple[ArrayRecord, MetricRecord]:
    client = DPClient(
        model,
        patients.features,
        patients.labels,
        context=context,
        epsilon=settings.epsilon,
        delta=settings.delta,
        rounds=settings.num_rounds,
        noise=settings.noise,
        schedule=settings.schedule,
        steps_per_round=recipe.steps_per_round,
        sample_rate=recipe.sample_rate,
        clipping_norm=recipe.clipping_norm,
        learning_rate=learning_rate,
    )
    names = list(model.state_dict())
    trained, weight, privacy = client.fit(client.get_parameters({}), {})
    metrics = MetricRecord({"num-examples": weight})
    metrics.update({key: value for key, value in privacy.items() if isinstance(value, int | float)})
    return ArrayRecord(dict(zip(names, map(Array, trained), strict=True))), metrics


def _train_without_dp(
    model: torch.nn.Module, patients: Patients, learning_rate: float, recipe: Recipe
) -> tuple[ArrayRecord, MetricRecord]:
    """Take full-batch steps. Nothing is random, so aggregations can be compared exactly."""
    features, labels = torch.from_numpy(patients.features), torch.from_numpy(patients.labels)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    for _ in range(recipe.steps_per_round):
        optimizer.zero_grad()
        logits = model(features).squeeze(1)
        torch.autograd.backward(torch.nn.BCEWithLogitsLoss()(logits, labels))
        optimizer.step()
    return ArrayRecord(model.state_dict()), MetricRecord({"num-examples": len(patients)})
