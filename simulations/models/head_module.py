"""`Head` in torch, as a site trains it."""

from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from flower_secure.clients.dp.loss import Loss
from flower_secure.simulations.models.head import BIAS_INPUT, CLIPPING_NORM


class HeadModule(nn.Module):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.centre = nn.Linear(features, 1, bias=False).requires_grad_(False)
        self.head = nn.Linear(features + 1, outputs, bias=False)

    def begin_round(self) -> Loss | None:
        """Train the centre while the global model has none, and then only the head.

        Return the loss of the first stage, whose gradient is the row itself.
        """
        is_first = not self.centre.weight.any()
        self.centre.requires_grad_(is_first)
        self.head.requires_grad_(not is_first)
        return _closeness if is_first else None

    def forward(self, rows: Tensor) -> Tensor:
        if self.centre.weight.requires_grad:
            along: Tensor = self.centre(rows)
            return along
        direction = normalize(self.centre.weight)
        rest = normalize(rows - (rows @ direction.T) * direction)
        logits: Tensor = self.head(pad(rest, (0, 1), value=BIAS_INPUT))
        return logits


def _closeness(along: Tensor, _labels: Tensor) -> Tensor:
    return -CLIPPING_NORM * along
