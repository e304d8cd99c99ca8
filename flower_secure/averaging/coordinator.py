"""From a cohort and a global model to their weighted mean."""

from typing import Any

from flower_secure.averaging.attempts import Averaging
from flower_secure.averaging.mean import EarlierRounds, Mean
from flower_secure.averaging.options import AveragingOptions
from flower_secure.encoding.model import Model, is_real
from flower_secure.errors import SettingError
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.link import Steps
from flower_secure.sums.coordinator import Call, Coordinator, Needs
from flower_secure.sums.messages import TRAIN
from flower_secure.sums.round import Round


class AveragingCoordinator(Coordinator):
    """A coordinator that plans each mean from what the earlier ones opened."""

    def __init__(self, protocol: CoordinatorProtocol[Any], options: AveragingOptions) -> None:
        super().__init__(protocol)
        self.options = options
        self._earlier: dict[str, EarlierRounds] = {}

    def average(self, call: Call, model: Model) -> Steps[Mean]:
        """Yield the exchanges of one round, and return its mean or raise RoundError."""
        for name, tensor in model.items():
            if not is_real(tensor):
                allowed = "a floating-point, integer or boolean type"
                raise SettingError(f"the type of tensor {name!r}", str(tensor.dtype), allowed)
        options, values = self.options, sum(tensor.size for tensor in model.values())
        needs = Needs(
            values=round(values * options.keep) if call.purpose == TRAIN else 0,
            min_sites=options.min_sites,
            colluders=0 if options.noise is None else options.noise.colluders,
            model_values=values,
            model_bytes=sum(tensor.nbytes for tensor in model.values()),
        )

        def sums(current: Round) -> Steps[Mean]:
            earlier = self._earlier.setdefault(current.sum_id.series, EarlierRounds())
            return Averaging(current, options, earlier, model, call.instructions).run()

        return (yield from self.conduct(call, needs, sums))
