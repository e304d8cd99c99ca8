"""The user's model, as the arrays that Flower sends and receives."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from flwr.app import Context
from flwr.common import NDArrays
from torch import Tensor, nn

from flower_secure.clients.dp.clipping import trainable
from flower_secure.clients.head import PersonalHead, shared_part
from flower_secure.encoding.model import Tensor as Array
from flower_secure.errors import Refusal


class Weights:
    """Moves arrays into and out of a model, whose personal layers stay at the site."""

    def __init__(self, model: nn.Module, personal: Collection[str], context: Context) -> None:
        self._model, self._personal = model, personal
        self.head = (
            PersonalHead(self.whole(), personal, context, private=True) if personal else None
        )

    def whole(self) -> dict[str, Array]:
        """Copy the `state_dict`."""
        state = self._model.state_dict()
        return {name: value.cpu().numpy().copy() for name, value in state.items()}

    def shared(self) -> dict[str, Array]:
        """Copy the part that the coordinator gets."""
        return self.whole() if self.head is None else shared_part(self.whole(), self._personal)

    def load(self, parameters: NDArrays) -> None:
        """Take the global model, or refuse it."""
        if self.head is not None:
            parameters = list(self.head.join(parameters).values())
        state = self._model.state_dict()
        if len(parameters) != len(state):
            raise Refusal(
                "model-mismatch",
                f"got {len(parameters)} arrays for a model of {len(state)}: "
                "send every entry of state_dict, in order",
            )
        for (name, own), array in zip(state.items(), parameters, strict=True):
            if np.shape(array) != tuple(own.shape):
                raise Refusal(
                    "model-mismatch",
                    f"'{name}' has shape {tuple(own.shape)} here, but {np.shape(array)} was sent",
                )
            state[name] = torch.from_numpy(np.array(array)).to(own.dtype)
        for name in trainable(self._model):
            if not state[name].isfinite().all():
                raise Refusal("model-not-finite", f"'{name}' was sent with a NaN or an infinity")
        self._model.load_state_dict(state)

    def take_trained(self, noised: Mapping[str, Tensor]) -> None:
        """Take back, from the copy that saw the data, only what was noised."""
        with torch.no_grad():
            for name, parameter in trainable(self._model).items():
                parameter.copy_(noised[name])
