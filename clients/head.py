"""Layers that stay at a site, while the rest of the model is aggregated."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flwr.app import ConfigRecord, Context

from flower_secure.encoding.model import Model, Tensor
from flower_secure.errors import Refusal, SettingError
from flower_secure.files import read_tensors, require_writable, write_atomically
from flower_secure.flower.records import to_model, to_record
from flower_secure.sums import handoff

FORMAT = 2
_STATE = "flower-secure.head"
_OTHER_FILES = ("dp-ledger", "secure-audit-log")


def shared_part(state: Model, personal: Collection[str]) -> dict[str, Tensor]:
    """Return a `state_dict` without the personal layers: the coordinator's global model."""
    if isinstance(personal, str):
        raise SettingError("personal", personal, "a list of layer names")

    def within(layer: str) -> set[str]:
        return {name for name in state if f"{name}.".startswith(f"{layer}.")}

    for layer in personal:
        if not within(layer):
            raise SettingError("personal", layer, f"a layer of the model, as in {list(state)[:6]}")
    own = set().union(*map(within, personal))
    if len(own) == len(state):
        raise SettingError("personal", list(personal), "only some of the model's layers")
    return {name: np.asarray(tensor) for name, tensor in state.items() if name not in own}


class PersonalHead:
    """Keeps a site's own layers from round to round.

    They live in `context.state`. If the node config has `personal-head`, they live in that file
    instead, where they outlast a restart and the run.

    Parameters
    ----------
    state
        The whole model's `state_dict`, whose personal layers are the ones to start from.
    personal
        The names of those layers, such as `["head"]`.
    context
        The context that Flower gave to the app.
    private
        Whether they are trained with DP-SGD only. `DPClient` sets it.
    """

    def __init__(
        self, state: Model, personal: Collection[str], context: Context, *, private: bool = False
    ) -> None:
        self._first = {name: np.array(np.asarray(tensor)) for name, tensor in state.items()}
        self._shared = list(shared_part(state, personal))
        self._context, self._private = context, private
        self._state_name = f"{_STATE}.private" if private else _STATE
        path = context.node_config.get("personal-head")
        self._path = None if path is None else Path(str(path))

    def join(self, shared: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the whole `state_dict`: the global model's arrays, and the site's own."""
        if len(shared) != len(self._shared):
            detail = (
                f"got {len(shared)} arrays for {len(self._shared)} shared ones: use shared_part"
            )
            raise Refusal("model-mismatch", detail)
        own, _ = self._kept()
        expected = {name: self._first[name].shape for name in self._first.keys() - {*self._shared}}
        if own and {name: tensor.shape for name, tensor in own.items()} != expected:
            raise Refusal("model-mismatch", "the kept personal layers are of another model")
        whole = {**self._first, **own, **dict(zip(self._shared, shared, strict=True))}
        return {name: np.array(tensor) for name, tensor in whole.items()}

    def select(self, state: Model) -> list[Tensor]:
        """Return the shared arrays of a whole `state_dict`."""
        return [np.asarray(state[name]) for name in self._shared]

    def require_room(self) -> None:
        """Raise FileError if `keep` could not store the layers. Call it before a spend."""
        if self._path is not None:
            config = self._context.node_config
            others = [Path(str(config[key])) for key in _OTHER_FILES if key in config]
            size = sum(own.nbytes for name, own in self._first.items() if name not in self._shared)
            require_writable(self._path, others, size)

    def keep(self, state: Model) -> list[Tensor]:
        """Store the personal layers of a trained `state_dict`, and return the shared arrays."""
        self.store(state, spend=None)
        return self.select(state)

    def spend(self) -> str | None:
        """Return `DPClient`'s record of the kept layers: "" if none are kept, None if unknown."""
        own, spend = self._kept()
        return spend if own else ""

    def store(self, state: Model, spend: str | None) -> None:
        """Store the personal layers, with the record of what was spent on them if there is one."""
        offer = handoff.current()
        if offer is not None and offer.terms is not None and offer.terms.mode != "local":
            raise Refusal("noise-mismatch", "a personal head needs local noise")
        own = {
            name: np.asarray(state[name], order="C") for name in state if name not in self._shared
        }
        notes = {} if spend is None else {"spend": spend}
        if self._path is None:
            self._context.state[self._state_name] = to_record(own)
            self._context.state[f"{self._state_name}.notes"] = ConfigRecord({**notes})
        else:
            header = {"format": str(FORMAT), "private": str(self._private), **notes}
            write_atomically(self._path, safetensors.numpy.save(own, header), mode=0o600)

    def _kept(self) -> tuple[Model, str | None]:
        if self._path is None:
            state = self._context.state
            record = state.array_records.get(self._state_name)
            notes = state.config_records.get(f"{self._state_name}.notes", ConfigRecord())
            spend = str(notes["spend"]) if "spend" in notes else None
            return {} if record is None else to_model(record), spend
        if not self._path.exists():
            return {}, None
        header, own = read_tensors(self._path, "personal head", FORMAT, "format")
        if self._private and header.get("private") != "True":
            # Its layers would steer every later gradient by patients' data, with no noise.
            raise Refusal("unsafe-model", f"{self._path} was trained without DP: name another file")
        return own, header.get("spend")
