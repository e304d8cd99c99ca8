"""What the secure strategies do alike under Flower's two APIs."""

import inspect
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypedDict, TypeVar, Unpack

import numpy as np
from flwr.serverapp import Grid

from flower_secure.averaging.coordinator import AveragingCoordinator
from flower_secure.averaging.layout import AveragingOptions, Scales, scales_of
from flower_secure.averaging.mean import Mean, VarianceFloor
from flower_secure.averaging.update import form_of, starts_of
from flower_secure.encoding.model import Model, Tensor, cast_like
from flower_secure.errors import FileError, MismatchError, RoundError, SettingError
from flower_secure.files import require_no_input, require_writable
from flower_secure.flower.envelope import Keys
from flower_secure.privacy.sum_noise import SumNoise
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.messages import EarlierSpend
from flower_secure.protocol.paillier_pinned import PinnedPaillierCoordinator
from flower_secure.protocol.registry import PROTOCOLS
from flower_secure.protocol.sizing import Risks
from flower_secure.setting_checks import as_python
from flower_secure.strategies.checking import Progress, Trials, refusing_replies
from flower_secure.strategies.checkpoint import Checkpoint, private_path
from flower_secure.strategies.driver import Assignment, Driver
from flower_secure.strategies.membership import MEMBERSHIP, Auditing, unlock_signer
from flower_secure.strategies.trial import Returned, Trial
from flower_secure.strategies.wrapped import (
    StrategyState,
    check_outermost,
    check_wrappable,
    layers,
    noising_depth,
    numbers_of,
    reads_further_records,
)
from flower_secure.sums.coordinator import SpendHistory
from flower_secure.sums.messages import TRAIN, is_total, parts_of, shown
from flower_secure.sums.round import RoundReport
from flower_secure.trust.documents import read
from flower_secure.trust.roster import Roster, load_consortium

_log = logging.getLogger("flwr.secure")

_MOST_FAILED_ROUNDS = 3

FilePath = str | os.PathLike[str]
Wrapped = TypeVar("Wrapped")


class StrategyCore(Generic[Wrapped]):
    """Wraps a strategy, which then receives one reply a round: the sites' weighted mean.

    Parameters
    ----------
    strategy
        The strategy to wrap, FedAvg by default.
    protocol, protocol_options
        "secret-share" or "paillier", and that protocol's own settings.
    min_sites
        No sum of fewer sites is opened. By default, more than half of the cohort, and two more
        than the noise's colluders. Whatever is given, dropouts never leave a sum of two.
    bits
        Bits for each value of a site, from 8 to 44, with unbiased rounding. By default, as many as
        keep the mean within 1e-6.
    keep
        The share of each weight matrix that is sent in a round. The rest follows in later ones.
        A round that samples the sites is sent whole.
    noise
        A `PatientNoise` or a `SiteNoise`. Leave it out if each site's `DPClient` adds local noise.
    max_norm
        A round whose mean is further than this from the global model (L2) is rejected.
    leave_out_outliers
        Whether a site whose update is far longer than the median's is named and left out. It is
        off by default, except in a consortium's own apps without noise.
    max_weight
        A site that weighs more is named and left out. It is fixed for the run.
    roster
        A consortium's roster file. It selects the pinned level of trust.
    key
        With a roster, for Paillier: the public key file from the consortium's ceremony.
    identity, passphrase_file
        The identity of the roster's coordinator, which signs the audit log, and the file with its
        passphrase or PIN. A roster that names a coordinator needs it. Without the file, the
        passphrase is read from FLOWER_SECURE_PASSPHRASE.
    audit_log
        The file to append the audit log to. By default, one for the run under Flower's home.
    transcripts
        With a roster and packed Paillier: a folder for a transcript of each sum. Whoever has a
        transcript can check the sum, and read it.
    dropout, corrupt
        For cohorts above 32 sites: the shares that may drop out, and that may side with the
        coordinator. At least 16 colluders are allowed for.
    total_metrics
        Metrics to add up, such as counts and flags. All others come back as weighted means.
    extreme_metrics
        For each metric whose largest and smallest value you want: (lowest, highest, step). They
        come back as NAME-max and NAME-min, if every site allows the name.
    timeout
        Seconds to wait in one exchange. `start(timeout=...)` replaces it.
    checkpoint
        A file to write after each round.
    resume
        Whether to go on from that file, if it exists.
    check_strategy
        Whether to try your own strategy and metrics functions on made-up replies, to find out if
        they need single ones.
    """

    _default: ClassVar[type]
    _base: ClassVar[type]
    _hook: ClassVar[str]

    def __init__(
        self,
        strategy: Wrapped | None = None,
        *,
        protocol: str,
        protocol_options: Mapping[str, Any] | None = None,
        min_sites: int | None = None,
        bits: int | None = None,
        keep: float = 1.0,
        noise: SumNoise | None = None,
        max_norm: float | None = None,
        leave_out_outliers: bool | None = None,
        max_weight: float | None = None,
        roster: FilePath | None = None,
        key: FilePath | None = None,
        identity: FilePath | None = None,
        passphrase_file: FilePath | None = None,
        audit_log: FilePath | None = None,
        transcripts: FilePath | None = None,
        dropout: float = Risks.dropout,
        corrupt: float = Risks.corrupt,
        total_metrics: Collection[str] = (),
        timeout: float = 3600.0,
        checkpoint: FilePath | None = None,
        resume: bool = False,
        check_strategy: bool = True,
        extreme_metrics: Scales | None = None,
    ) -> None:
        self.strategy: Wrapped = self._default() if strategy is None else strategy
        check_wrappable(self.strategy, self._base)
        if any(isinstance(layer, StrategyCore) for layer in layers(self.strategy)):
            raise SettingError("strategy", type(self.strategy).__name__, "not yet a secure one")
        if resume and checkpoint is None:
            raise SettingError("resume", resume, "given together with a checkpoint")
        risks = Risks(as_python(dropout), as_python(corrupt))
        options = {name: as_python(value) for name, value in (protocol_options or {}).items()}
        if (membership := MEMBERSHIP.get()) is not None:
            roster, key = membership.roster, membership.key_for(protocol)
        summing = _build_protocol(protocol, options, risks, _path(roster), _path(key))
        if membership is not None and isinstance(noise, SumNoise):
            noise = noise.allowing_for(read(membership.roster, Roster).colluders)
        if leave_out_outliers is None and not (membership and membership.is_own_app and not noise):
            leave_out_outliers = False
        settings = AveragingOptions(
            min_sites,
            bits,
            total_metrics,
            noise,
            keep,
            max_norm,
            scales=scales_of(extreme_metrics or {}),
            leave_out_outliers=leave_out_outliers,
            max_weight=max_weight if membership is None else membership.limit(max_weight),
        )
        self._coordinator = AveragingCoordinator(summing, settings)
        if transcripts is not None:
            _check_transcripts(transcripts, summing, noise)
        if membership is None:
            signer = unlock_signer(_path(roster), _path(identity), _path(passphrase_file))
        else:
            signer, audit_log = membership.signer, membership.audit_log
            membership.coordinators.append(self._coordinator)
        self._results = None if membership is None else membership.results
        self._auditing = Auditing(_path(audit_log), signer, _path(transcripts))
        self._timeout = checked_timeout(timeout)
        self._driver: Driver[Mean] | None = None
        self._failed_rounds = 0
        self._variances = VarianceFloor(noise)
        self._progress = Progress()
        self._trials = Trials() if check_strategy else None
        self._path = _path(checkpoint)
        inputs = [_path(each) for each in (roster, key, identity, passphrase_file)]
        _check_outputs(self._path, self._auditing, inputs)
        if self._path is not None and noising_depth(self.strategy) is not None:
            _check_outputs(private := private_path(self._path), self._auditing, inputs)
            if private.exists():  # It will be replaced, so it must be nobody's own file.
                Checkpoint.read(private)
        self._has_tried_room = False
        self._as_built = numbers_of(self.strategy)
        self._resumed: Checkpoint | None = None
        self._restored = False
        if self._path is not None and self._path.exists():
            if not resume:
                raise FileError(f"{self._path} exists: pass resume=True, or name another file")
            self._resumed = Checkpoint.load(self._path)
            self._resumed.require_strategy(self.strategy, self._path)

    if not TYPE_CHECKING:  # It would hide misspelt names from a type checker.

        def __getattr__(self, name: str) -> Any:
            """Keep the wrapped strategy's own methods and attributes within reach."""
            if name == "strategy" or name.startswith("_"):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            found = getattr(self.strategy, name)
            if inspect.ismethod(found):
                return refusing_replies(found, self._hook, lambda: self._driver is not None)
            return found

    @property
    def reports(self) -> list[RoundReport]:
        """A report for each round's training, and one for its evaluation."""
        return self._coordinator.reports

    @property
    def _rounds_done(self) -> int:
        return 0 if self._resumed is None else self._resumed.round

    def _is_due(self, server_round: int) -> bool:
        """Tell whether a round is still to be done, if it can be done right."""
        check_outermost(self, self._base)
        if self._resumed is not None and not self._restored:
            raise MismatchError(
                "the checkpoint's model was never loaded: to resume, the run must go through this "
                "strategy's start, or its initialize_parameters in the legacy API"
            )
        return server_round > self._rounds_done

    def _resume(self, initial: Model | None) -> Model | None:
        """Restore the wrapped strategy, and return the checkpoint's model if there is one."""
        if self._resumed is None or self._path is None:
            return None
        if initial is not None:
            self._resumed.require_model(initial, self._path)
        self._resumed.state.restore(self.strategy)
        self._restored = True
        if self._results is not None:
            self._results.model = self._resumed.model
        _log.info("Resuming after round %d, from %s.", self._resumed.round, self._path)
        return self._resumed.model

    def _begin(self, grid: Grid, assignment: Assignment) -> Driver[Mean]:
        options = self._coordinator.options
        needs_model = options.noise is not None or options.keep < 1
        if assignment.purpose == TRAIN and needs_model and not assignment.model:
            raise MismatchError("noise and compression need a global model: give initial arrays")
        if assignment.purpose == TRAIN and self._path is not None and not self._has_tried_room:
            require_writable(self._path, size=sum(t.nbytes for t in assignment.model.values()))
            self._has_tried_room = True
        self._progress.asked |= assignment.purpose == TRAIN
        self._driver = self._averaging(grid, assignment)
        return self._driver

    def _averaging(self, grid: Grid, assignment: Assignment) -> Driver[Mean]:
        further = reads_further_records(self.strategy)
        self._coordinator.options = replace(self._coordinator.options, further=further)
        if self._resumed is not None and self._coordinator.options.resumes is None:
            first_run = self._resumed.first_run or grid.run.run_id
            self._coordinator.options = replace(self._coordinator.options, resumes=first_run)
            self._coordinator.history = SpendHistory(self._resumed.spent)
        if assignment.purpose == TRAIN:
            # The sites spend this round even if it never reaches the checkpoint.
            self._store_spend(rounds_due=1)
        average = partial(self._coordinator.average, model=assignment.model)
        return Driver(self._coordinator, average, grid, assignment, self._timeout, self._auditing)

    def _spend(self, rounds_due: int = 0) -> EarlierSpend:
        """Give the most that a site will have spent by the next write: an evaluation may follow."""
        return self._coordinator.history.worst.plus(rounds_due, evaluations=1)

    def _store_spend(self, rounds_due: int = 0) -> None:
        if (spent := self._spend(rounds_due)).epsilon and self._path and self._path.exists():
            stored = replace(Checkpoint.load(self._path), spent=spent)
            stored.save(self._path, noising_depth(self.strategy))

    def _take_driver(self) -> Driver[Mean] | None:
        driver, self._driver = self._driver, None
        return driver

    def _wrong_metrics(
        self,
        driver: Driver[Mean],
        mean: Mean,
        call: Callable[[Sequence[Mean]], Any],
        read: Callable[[Any], Returned],
    ) -> frozenset[str]:
        """Name the metrics that need single replies. Raises MismatchError if the model does."""
        if self._trials is None:
            return frozenset()
        trains, sites = driver.assignment.purpose == TRAIN, len(driver.report.counted)
        hook = self._hook if trains else "aggregate_evaluate"
        model = starts_of(driver.assignment.model, form_of(mean.tensors))
        options = self._coordinator.options
        totals = [name for name in mean.metrics if is_total(name, options.total_metrics)]
        extremes = [f"{scale.name}-{end}" for scale in options.scales for end in ("min", "max")]
        trial = Trial(self.strategy, hook, call, read, model, mean, sites, totals, extremes)
        return self._trials.wrong_metrics(trial)

    def _note_outcome(self, driver: Driver[Mean], mean: Mean | None) -> None:
        """Stop a run whose training gets nowhere."""
        if driver.assignment.purpose != TRAIN:
            if self._results is not None and mean is not None:
                figures = {shown(name): value for name, value in mean.metrics.items()}
                place = {"round": driver.assignment.round, Keys.weight: mean.weight}
                self._results.evaluations.append(place | figures)
            return
        if mean is not None and not self._progress.mean_moved:
            own = {name: tensor for name, tensor in mean.tensors.items() if not parts_of(name)}
            self._progress.mean_moved = _has_moved(own, driver.assignment.model)
        self._progress.opened |= driver.error is None
        self._progress.last_error = driver.error
        if driver.error:
            self._store_spend()
        self._failed_rounds = self._failed_rounds + 1 if driver.error else 0
        if driver.error and self._failed_rounds >= _MOST_FAILED_ROUNDS:
            detail = f"{self._failed_rounds} rounds in a row failed, the last with {driver.error}"
            raise RoundError(driver.error.code, detail)

    def _conclude(self, driver: Driver[Mean], updated: Model) -> Model:
        """Give the wrapped strategy's result the global model's types, and store it."""
        start, sites = driver.assignment.model, len(driver.report.counted)
        updated = self._variances.apply(updated, start, driver.assignment.round, sites)
        model = {
            name: _narrow(tensor, start[name]) if name in start else tensor
            for name, tensor in updated.items()
        }
        driver.close(model)
        if self._results is not None:
            self._results.model = model
        self._progress.gave_model = True
        self._progress.model_moved = self._progress.model_moved or _has_moved(model, start)
        if self._path is not None:
            state = StrategyState.of(self.strategy, self._as_built)
            first_run = self._coordinator.options.resumes or driver.run_id
            stored = Checkpoint(driver.assignment.round, model, state, first_run, self._spend())
            stored.save(self._path, noising_depth(self.strategy))
        return model


def _has_moved(model: Model, start: Model) -> bool:
    return not all(
        name in start and np.array_equal(_narrow(tensor, start[name]), start[name])
        for name, tensor in model.items()
    )


def _path(given: FilePath | None) -> Path | None:
    return None if given is None else Path(given)


def _check_outputs(checkpoint: Path | None, auditing: Auditing, inputs: list[Path | None]) -> None:
    if auditing.path is not None:  # Its first line is written before any site is asked.
        require_no_input(auditing.path, [*inputs, auditing.transcripts])
    if auditing.transcripts is not None:
        require_writable(auditing.transcripts / "*.transcript")
    if checkpoint is not None:
        require_writable(checkpoint, [*inputs, auditing.path])


def _check_transcripts(
    folder: FilePath, protocol: CoordinatorProtocol[Any], noise: SumNoise | None
) -> None:
    if not (isinstance(protocol, PinnedPaillierCoordinator) and protocol.scheme_name == "packed"):
        raise SettingError("transcripts", str(folder), "given with a roster and packed Paillier")
    if noise is not None and noise.mode == "central":
        allowed = "left out under central noise, since a transcript shows the sum without it"
        raise SettingError("transcripts", str(folder), allowed)


def _build_protocol(
    name: str, options: Mapping[str, Any], risks: Risks, roster: Path | None, key: Path | None
) -> CoordinatorProtocol[Any]:
    if name not in PROTOCOLS:
        raise SettingError("protocol", name, f"one of {', '.join(PROTOCOLS)}")
    if roster is None and key is not None:
        raise SettingError("key", str(key), "given together with a roster")
    consortium = None if roster is None else load_consortium(roster, key)
    if consortium is not None and (membership := MEMBERSHIP.get()) is not None:
        consortium = consortium.among(membership.members)
    return PROTOCOLS[name].coordinator(risks, consortium, **options)


def checked_timeout(timeout: float) -> float:
    """Refuse a timeout that would never wait, or never end."""
    timeout = as_python(timeout)
    if not (isinstance(timeout, int | float) and 0 < timeout < float("inf")):
        raise SettingError("timeout", timeout, "a positive number of seconds")
    return timeout


def widen(tensor: Tensor) -> Tensor:
    """Spare a tensor the overflow and truncation that Flower's averaging gives narrow types."""
    return tensor if tensor.dtype in (np.float32, np.float64) else tensor.astype(np.float64)


def _narrow(tensor: Tensor, start: Tensor) -> Tensor:
    if tensor.shape != start.shape:  # Another tensor has taken the name, as in a shorter list.
        return tensor
    narrow = cast_like(tensor, start.dtype)
    if start.dtype.kind not in "iu" or start.itemsize < 8:
        return narrow
    # Above 2^53, float64 would round an integer that no site touched. Multiplying and dividing
    # by the weight, as Flower does, can move it by one more step.
    wide = widen(start)
    untouched = (np.abs(wide) >= 2.0**53) & (np.abs(tensor - wide) <= np.abs(np.spacing(wide)))
    return np.where(untouched, start, narrow)


class Options(TypedDict, total=False):
    """The keyword arguments of `SecureStrategy` that every protocol takes."""

    min_sites: int | None
    bits: int | None
    keep: float
    noise: SumNoise | None
    max_norm: float | None
    leave_out_outliers: bool | None
    max_weight: float | None
    roster: FilePath | None
    identity: FilePath | None
    passphrase_file: FilePath | None
    audit_log: FilePath | None
    transcripts: FilePath | None
    dropout: float
    corrupt: float
    total_metrics: Collection[str]
    timeout: float
    checkpoint: FilePath | None
    resume: bool
    check_strategy: bool
    extreme_metrics: Scales | None


class UsesSecretSharing(StrategyCore[Wrapped]):
    """Selects secret sharing."""

    def __init__(self, strategy: Wrapped | None = None, **options: Unpack[Options]) -> None:
        super().__init__(strategy, protocol="secret-share", **options)


class UsesPaillier(StrategyCore[Wrapped]):
    """Selects threshold Paillier."""

    def __init__(
        self,
        strategy: Wrapped | None = None,
        *,
        threshold: int | None = None,
        key_bits: int = 2048,
        scheme: str = "packed",
        key: FilePath | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {"threshold": threshold, "key_bits": key_bits, "scheme": scheme}
        super().__init__(strategy, protocol="paillier", protocol_options=own, key=key, **options)
