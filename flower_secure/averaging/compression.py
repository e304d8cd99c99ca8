"""Compression by `keep`: which values are sent, and when the others may join a later sum.

All sites send the same values, since a site's own choice of them would leak.

Values that only some sites of a sum carried over could be read from it, by a round in which
nobody's model moves. So a plan names the round whose values it carries, and every site in the sum
must hold just those. That name covers the earlier round's own plan, and so the whole history.
"""

import hashlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from flower_secure.averaging.layout import Layout
from flower_secure.averaging.update import Update
from flower_secure.crypto.stream import Stream
from flower_secure.encoding.model import Model, raw_bytes
from flower_secure.errors import Refusal
from flower_secure.protocol import wire
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import SumId
from flower_secure.sums.messages import TRAIN
from flower_secure.sums.round import Round

_log = logging.getLogger("flwr.secure")

_LABELS = 1 << 16

Selection = list[NDArray[np.intp] | None]

NO_COMPRESSION, NOT_HELD = "no-compression", "not-held-back"
_NAME, _VALUES = "unsent", "unsent/"


def select_values(model: Model, keep: float, series: str, round_number: int) -> Selection:
    """Return the flat indices for each tensor, or None for one that is sent whole.

    Each value has a public random label, and a window moves on over the labels from round to
    round, so no value waits more than 1/keep rounds. Biases, norms and counters go whole.
    """
    width = round(keep * _LABELS)
    if width >= _LABELS:
        return [None] * len(model)
    stream = Stream(hashlib.sha256(series.encode()).digest())
    first = np.uint16(round_number * width % _LABELS)
    return [
        np.flatnonzero(stream.words(tensor.size, np.uint16) - first < width)
        if tensor.ndim > 1 and tensor.dtype.kind == "f"
        else None
        for tensor in model.values()
    ]


def selected_sizes(model: Model, selection: Selection) -> list[int]:
    """Return how many values of each tensor are sent."""
    pairs = zip(model.values(), selection, strict=True)
    return [tensor.size if indices is None else indices.size for tensor, indices in pairs]


def _name_of(work_id: SumId, layout: Layout) -> bytes:
    return hashlib.sha256(wire.encode(work_id) + wire.encode(layout.of_work())).digest()


@dataclass(frozen=True)
class HeldBack:
    """A site's unsent values, as the round with this id and layout finds them."""

    member: Member
    work_id: SumId
    layout: Layout

    def require(self) -> None:
        """Refuse a round that carries values which this site does not hold."""
        carries = self.layout.carries
        if carries and self.member.memory.get(_NAME) != carries + self._setting:
            raise Refusal(NOT_HELD, "the sum carries values over from a round that the site missed")

    def thin(self, update: Update, selection: Selection) -> Update:
        """Add what the plan carries, keep the selected values, and hold back the others."""
        memory = self.member.memory
        stored = {name: memory.pop(name) for name in list(memory) if name.startswith(_VALUES)}
        carried = stored if self.layout.carries else {}
        self.set_carriable(True)
        if not carried and all(indices is None for indices in selection):
            return update
        sent = []
        for place, (change, indices) in enumerate(zip(update.changes(), selection, strict=True)):
            name = f"{_VALUES}{place}/{change.size}"
            if name in carried:
                change += np.frombuffer(carried.pop(name), np.float32)
            sent.append(change if indices is None else change[indices])
            if indices is not None:
                change[indices] = 0
                memory[name] = bytes(raw_bytes(change.astype(np.float32)))
        return replace(update, tensors=sent, starts=None)

    def set_carriable(self, may_carry: bool) -> None:
        """Say whether a later sum may carry this round's values. If not, the site sits it out."""
        name = _name_of(self.work_id, self.layout) + self._setting
        self.member.memory[_NAME] = name if may_carry else b""

    @property
    def _setting(self) -> bytes:
        """What must not have changed since the values were held back."""
        pin = self.member.pin
        code = None if pin is None else (pin.view, pin.bundle)
        return repr((self.work_id.series, self.layout.noise is not None, code)).encode()


@dataclass
class Holders:
    """The coordinator's record of who holds the unsent values of the last round."""

    _name: bytes = b""
    _sites: set[int] = field(default_factory=set)
    _missed: set[int] = field(default_factory=set)
    _staying_out: set[int] = field(default_factory=set)
    _warned: bool = False

    def plan(self, current: Round, layout: Layout) -> Layout:
        """Hold values back only while the next round can be expected to carry them over."""
        if current.sum_id.purpose != TRAIN:
            return layout
        # Unless this round is opened, it leaves nothing to carry.
        carries, self._name = self._name, b""
        cohort = {*current.cohort}
        is_sampled = not {*current.link.online} <= {*current.report.cohort}
        if not is_sampled and (not carries or cohort <= self._sites | self._staying_out):
            return layout.model_copy(update={"carries": carries})
        if is_sampled and layout.keep < 1 and not self._warned:
            self._warned = True
            _log.warning("A round that samples the sites is sent whole, whatever `keep` is.")
        # The holders send all that they have, while any other site sits this round out.
        can_open = len(cohort & self._sites) >= current.least_of(current.cohort)
        return layout.model_copy(update={"keep": 1.0, "carries": carries if can_open else b""})

    def note_mean(
        self, sum_id: SumId, layout: Layout, summed: Collection[int], failures: Mapping[int, str]
    ) -> None:
        """Note a sum whose mean is used."""
        if sum_id.purpose != TRAIN:
            return
        if layout.keep < 1:
            self._name = _name_of(sum_id, layout)
        # A site that is always asked and never adds anything must not undo the others' savings.
        missed = {site for site in failures if site not in summed and failures[site] != NOT_HELD}
        refusing = {site for site in missed if failures[site] == NO_COMPRESSION}
        self._staying_out = (missed & self._missed) | refusing
        self._sites, self._missed = {*summed}, missed
