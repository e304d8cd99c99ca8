"""One round of training at a site, with or without DP. The app's only use of torch."""

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, MetricRecord

from flower_secure.clients import DPClient
from flower_secure.simulations.dataset import Patients
from flower_secure.simulations.settings import Settings

STEPS_PER_ROUND = 5
# Long steps first reach the optimum. Short ones then average the noise out.
FIRST_AND_LAST_LEARNING_RATE = (1.2, 0.1)
SAMPLE_RATE = 0.2
# Clipping hits mostly the rare positive patients, so a smaller norm lowers the predicted risk.
CLIPPING_NORM = 2.5


def learning_rate_in(server_round: int, rounds: int) -> float:
    return float(np.interp(server_round, (1, max(rounds, 2)), FIRST_AND_LAST_LEARNING_RATE))


def train_with_dp(
    arrays: ArrayRecord,
    patients: Patients,
    learning_rate: float,
    settings: Settings,
    context: Context,
) -> tuple[ArrayRecord, MetricRecord]:
    model = _load_model(arrays, patients)
    client = DPClient(
        model,
        patients.features,
        patients.labels,
        context=context,
        epsilon=settings.epsilon,
        delta=settings.delta,
        rounds=settings.rounds,
        steps_per_round=STEPS_PER_ROUND,
        sample_rate=SAMPLE_RATE,
        clipping_norm=CLIPPING_NORM,
        learning_rate=learning_rate,
    )
    names = list(model.state_dict())
    trained, weight, privacy = client.fit([arrays[name].numpy() for name in names], {})
    metrics = MetricRecord({"num-examples": weight})
    metrics.update({key: value for key, value in privacy.items() if isinstance(value, int | float)})
    return ArrayRecord(dict(zip(names, map(Array, trained), strict=True))), metrics


def train_without_dp(
    arrays: ArrayRecord, patients: Patients, learning_rate: float
) -> tuple[ArrayRecord, MetricRecord]:
    """Take full-batch steps. Nothing is random, so aggregations can be compared exactly."""
    model = _load_model(arrays, patients)
    features, labels = torch.from_numpy(patients.features), torch.from_numpy(patients.labels)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    for _ in range(STEPS_PER_ROUND):
        optimizer.zero_grad()
        logits = model(features).squeeze(1)
        torch.autograd.backward(torch.nn.BCEWithLogitsLoss()(logits, labels))
        optimizer.step()
    return ArrayRecord(model.state_dict()), MetricRecord({"num-examples": len(patients)})


def _load_model(arrays: ArrayRecord, patients: Patients) -> torch.nn.Module:
    model = torch.nn.Linear(patients.features.shape[1], 1)
    model.load_state_dict(arrays.to_torch_state_dict())
    return model
