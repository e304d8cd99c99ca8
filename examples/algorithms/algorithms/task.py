"""The model, a site's generated rows, and plain SGD on them."""

from collections.abc import Mapping

import torch
from flwr.app import ArrayRecord, Context
from torch import Tensor, nn

RATE, BATCH = 0.05, 20
Tensors = dict[str, Tensor]


def make_model(with_norm: bool = False) -> nn.Module:
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(8) if with_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Linear(8, 1))


def load_site(context: Context) -> tuple[Tensor, Tensor]:
    site = int(context.node_config["partition-id"])
    draws = torch.randn(BATCH * (2 + 3 * site), 4, generator=torch.Generator().manual_seed(site))
    return draws * (1 + site / 2) + site / 4, (draws.sum(1, keepdim=True) > 0).float()


def train(
    model: nn.Module, context: Context, correction: Mapping[str, Tensor] | None = None
) -> tuple[int, int, float]:
    """Make one pass, with a correction added to each gradient. Return rows, steps and last loss."""
    features, labels = load_site(context)
    for rows, outcomes in zip(features.split(BATCH), labels.split(BATCH), strict=True):
        model.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(rows), outcomes)
        torch.autograd.backward(loss)
        for name, weights in model.named_parameters():
            assert weights.grad is not None
            weights.data -= RATE * (weights.grad + (correction[name] if correction else 0))
    return len(labels), len(labels) // BATCH, loss.item()


def tensors(record: object) -> Tensors:
    assert isinstance(record, ArrayRecord)
    return dict(record.to_torch_state_dict())
