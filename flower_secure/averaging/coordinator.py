"""The coordinator's part in a weighted mean.

A round usually takes one sum, and a second attempt when a site does not fit the first.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from flower_secure.averaging.layout import RANGES, AveragingOptions, Layout
from flower_secure.averaging.mean import EarlierRounds, Mean, read_mean
from flower_secure.averaging.noise_grid import public_grid
from flower_secure.averaging.update import (
    agreed_form,
    fits,
    form_of,
    require_alike,
    starts_of,
    with_constants,
)
from flower_secure.averaging.vector import Vector
from flower_secure.encoding.model import Model, is_real, model_digest
from flower_secure.encoding.ranges import (
    SMALLEST,
    Magnitudes,
    Precision,
    Scaling,
    coarse_grid,
    fitting_bits,
)
from flower_secure.errors import SettingError
from flower_secure.protocol.base import CoordinatorProtocol, require_sites
from flower_secure.protocol.link import Steps
from flower_secure.protocol.messages import LEAST_LIMIT, MAX_BITS, Plan, SumId, site_limit
from flower_secure.sums.coordinator import Call, Coordinator, Needs
from flower_secure.sums.messages import (
    AUC_HISTOGRAM,
    OUTLIER,
    QUERY,
    TOO_HEAVY,
    TRAIN,
    Contribution,
    Form,
    Metrics,
    is_array,
    shown,
)
from flower_secure.sums.round import Round

_log = logging.getLogger("flwr.secure")

# The guess fits weights from 1, and a weight times a change of up to 33 million.
_GUESS, _GUESSED_WEIGHT, _MOST_GUESSED_VALUES = 4.0**12, 0.25, 20_000
# Times the top of the median's band, so from 16 to 64 times the median norm.
_OUTLYING = 16
_DWARFING = 10
_CAUSES = {
    OUTLIER: "its update is far longer than the median's",
    TOO_HEAVY: "its weight is above max_weight",
}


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
            try:
                return (
                    yield from Averaging(current, options, earlier, model, call.instructions).run()
                )
            finally:
                _name_faulty_sites(current)

        return (yield from self.conduct(call, needs, sums))


@dataclass(frozen=True)
class _Attempt:
    plan: Plan
    vector: Vector
    replies: Mapping[int, Contribution]


class Averaging:
    """One round's mean, after its keys are set up."""

    def __init__(
        self,
        current: Round,
        options: AveragingOptions,
        earlier: EarlierRounds,
        model: Model,
        instructions: bytes,
    ) -> None:
        self._round, self._options, self._earlier, self._sent = current, options, earlier, model
        self._form: Form | None = None
        if earlier.form is not None and current.sum_id.purpose == TRAIN:
            self._form = earlier.form[1] if earlier.form[0] == form_of(model) else None
        self._model = starts_of(model, self._form)
        noise = options.noise if current.sum_id.purpose == TRAIN else None
        self._noise = None if noise is None else noise.terms(current.sum_id.round)
        layout = Layout(
            model=model_digest(model),
            instructions=instructions,
            totals=tuple(options.total_metrics),
            scales=options.scales,
            further=options.further or current.sum_id.purpose == QUERY,
            keep=options.keep,
            noise=self._noise,
            resumes=options.resumes,
            max_weight=options.max_weight,
            counts_norms=current.sum_id.purpose == TRAIN
            and options.leave_out_outliers is not False,
        )
        self._layout = earlier.holders.plan(current, layout)
        self._value_bounds: dict[int, float] = {}
        self._collections, self._has_counted = 0, False

    @cached_property
    def _precision(self) -> Precision:
        return Precision(self._model, self._round.protocol.tolerance)

    def run(self) -> Steps[Mean]:
        """Collect the work of the cohort and of its light sites, and open the sum."""
        sum_id, cohort = self._round.sum_id, self._round.cohort
        yield from self._round.gather_parcels(self._layout)
        if self._layout.has_public_ranges:
            return (yield from self._open_mean((yield from self._collect(sum_id, cohort))))
        purpose = sum_id.purpose
        if purpose == TRAIN and self._earlier.magnitudes is None and self._may_guess():
            # The widest modulus holds the guess of 3,000 sites. More must share that room.
            guess = _GUESS * min(1, 3000 / len(cohort))
            self._earlier.magnitudes = Magnitudes((guess,) * len(self._model), _GUESSED_WEIGHT)
        unsettled = purpose == TRAIN and not self._earlier_ranges_serve(cohort)
        if not unsettled:
            attempt = yield from self._collect(sum_id, cohort)
            unsettled = not all(reply.in_range for reply in attempt.replies.values())
            unsettled |= attempt.vector.layout.form != self._form
            layout, shares = (
                attempt.vector.layout,
                [each.share for each in attempt.replies.values()],
            )
            is_whole = layout.lists_metrics or all(share is not None for share in shares)
            if not unsettled and is_whole and layout.metrics == self._earlier.metrics[purpose]:
                return (yield from self._open_mean(attempt))
            cohort = list(attempt.replies)
            sum_id = sum_id.model_copy(update={"attempt": 1})
            del attempt, shares
        if unsettled:
            counting = yield from self._collect(_for_ranges(sum_id), cohort)
            if counting.vector.layout.form != self._form:
                sum_id = sum_id.model_copy(update={"attempt": 1})
                counting = yield from self._collect(_for_ranges(sum_id), list(counting.replies))
            cohort = yield from self._settle_ranges(counting)
        return (yield from self._open_mean((yield from self._collect(sum_id, cohort))))

    def _may_guess(self) -> bool:
        """A small model's first sum takes a grid that fits most, and saves a sum of counts."""
        options, values = self._options, sum(tensor.size for tensor in self._model.values())
        is_plain = options.bits is None and options.keep == 1 and not self._layout.counts_norms
        most_bits = self._round.protocol.bit_range(len(self._round.cohort))[1]
        # The lattice scheme pays for a wide modulus in security.
        return is_plain and values <= _MOST_GUESSED_VALUES and most_bits == MAX_BITS

    def _earlier_ranges_serve(self, cohort: Sequence[int]) -> bool:
        """Tell whether the last round's counts give a grid that is sure to keep the tolerance."""
        known = self._earlier.magnitudes
        if known is None or len(known.bounds) != len(self._model):
            return False
        return self._scaling(TRAIN, len(cohort), self._round.least_of(cohort)).promised

    def _settle_ranges(self, attempt: _Attempt) -> Steps[Sequence[int]]:
        """Open the counts of magnitudes, and return the sites to go on with."""
        counts, counted = yield from self._round.open(attempt.plan, attempt.replies)
        seen, tensors = Magnitudes.read(counts.words, self._layout.counts_norms), len(self._model)
        self._has_counted = True
        # An outlier's marks must not coarsen the grid beyond what the others could need.
        most = seen.most_weight * (self._norm_bound(seen) or math.inf)
        marked = zip(seen.bounds, self._model.values(), strict=False)
        bounds = tuple(min(bound, most) if x.dtype.kind == "f" else bound for bound, x in marked)
        self._earlier.magnitudes = replace(seen, bounds=bounds)
        large = attempt.vector.layout.from_zero
        self._value_bounds = dict(zip(large, seen.bounds[tensors:], strict=True))
        # Waiting again for a site that has just gone silent would cost another timeout.
        answering = [site for site in counted if site not in self._round.link.silent]
        return answering if len(answering) >= attempt.plan.min_sites else counted

    def _norm_bound(self, seen: Magnitudes | None) -> float | None:
        """Return the norm above which a site is an outlier, if any is."""
        # A small site's own noise makes its update long.
        is_spared = self._options.leave_out_outliers is None and self._earlier.is_noised
        if seen is None or seen.median_norm is None or is_spared:
            return None
        # If most sites have not moved in this round, they give no measure for those that have.
        is_still = self._has_counted and seen.median_norm == SMALLEST
        return None if is_still else _OUTLYING * seen.median_norm

    def _collect(self, sum_id: SumId, cohort: Sequence[int]) -> Steps[_Attempt]:
        purpose = sum_id.purpose
        self._collections += 1
        grid = self._scaling(purpose, len(cohort), self._round.least_of(cohort))
        metrics = () if purpose == RANGES else self._earlier.metrics.get(purpose, ())
        varying = {
            "ranges": grid.ranges,
            "least_weight": grid.least_weight,
            "norm_bound": self._norm_bound(self._earlier.magnitudes) if purpose == TRAIN else None,
            "from_zero": grid.from_zero,
            "unbiased": self._options.bits is not None,
            # A grid that may not keep the tolerance is judged by each tensor's own count.
            "grouped": purpose == TRAIN and grid.promised and self._options.bits is None,
            "form": self._form,
            "metrics": metrics,
            "lists_metrics": purpose != TRAIN
            or TRAIN in self._earlier.metrics
            or self._layout.has_public_ranges,
        }
        layout = self._layout.model_copy(update=varying)
        vector = Vector(sum_id, self._model, layout, site_limit(grid.bits, len(cohort)))
        plan = self._round.plan(sum_id, cohort, vector.length, grid.bits, layout, vector.wide)
        replies = yield from self._round.collect(plan)
        self._earlier.is_noised |= layout.counts_norms and bool(self._round.report.public)
        if any(reply.form is not None for reply in replies.values()):
            replies = self._agree_on_form(replies)
        self._note_metrics(TRAIN if purpose == RANGES else purpose, replies)
        require_sites(self._round.link, len(replies), self._round.min_sites)
        return _Attempt(plan, vector, replies)

    def _agree_on_form(self, replies: dict[int, Contribution]) -> dict[int, Contribution]:
        """Return the replies that can be summed. Only the first to come may change the form."""
        sent = form_of(self._sent)
        form = planned = sent if self._form is None else self._form
        offered = {site: planned if r.form is None else r.form for site, r in replies.items()}
        if self._collections == 1 and self._noise is None and self._options.keep == 1:
            form = agreed_form(planned, offered)
        if form != planned:
            self._form = None if set(form) == set(sent) else form
            self._earlier.form = None if self._form is None else (sent, form)
            self._model, self._earlier.magnitudes = starts_of(self._sent, self._form), None
            vars(self).pop("_precision", None)
        odd = [site for site, own in offered.items() if not fits(own, form)]
        self._round.link.failures.update(dict.fromkeys(odd, "wrong-shape"))
        return {site: reply for site, reply in replies.items() if site not in odd}

    def _scaling(self, purpose: str, sites: int, min_sites: int) -> Scaling:
        usual_bits, most_bits = self._round.protocol.bit_range(sites)
        seen, noise = self._earlier.magnitudes, self._options.noise
        if noise is not None and self._noise is not None and noise.mode != "local":
            return public_grid(
                self._noise,
                [tensor.size for tensor in self._model.values()],
                units=noise.most_units,
                sites=sites,
                min_sites=min_sites,
                bit_range=(usual_bits, most_bits),
                site_bits=self._options.bits,
            )
        has_values = noise is None and self._options.keep == 1
        if purpose == RANGES:
            is_precise = has_values and self._options.bits is None
            large = self._precision.large_tensors(sites, most_bits) if is_precise else ()
            # A site adds at most 1 to a count, so the narrowest modulus will do.
            return Scaling(fitting_bits(LEAST_LIMIT - 1, sites, 8, most_bits), (), from_zero=large)
        if purpose != TRAIN or seen is None:
            return Scaling(usual_bits, ())
        if self._options.bits is None:
            return self._precision.grid(seen, self._value_bounds, sites, (usual_bits, most_bits))
        grid = coarse_grid(seen, self._options.bits, sites)
        if grid.bits > most_bits:
            allowed = f"at most {self._options.bits - grid.bits + most_bits} for {sites} sites"
            raise SettingError("bits", self._options.bits, allowed)
        return grid

    def _note_metrics(self, purpose: str, replies: Mapping[int, Contribution]) -> None:
        """Keep the metrics that all report: the sum of one site's would be that site's value."""
        if not replies:
            return
        offered = [set(reply.metrics) for reply in replies.values()]
        common = set.intersection(*offered)
        # The sites' own order holds, since a record of arrays may be read as a list.
        if common != set(self._earlier.metrics.get(purpose, [None])):
            ordered = dict.fromkeys(replies[min(replies)].metrics)
            self._earlier.metrics[purpose] = tuple(shape for shape in ordered if shape in common)
        odd = {shape.name for shape in set.union(*offered) - common}
        require_alike(filter(is_array, odd))
        if odd := odd - self._earlier.left_behind:
            self._earlier.left_behind |= odd
            _log.warning(
                "Metrics that not every site reports are left out: %s.", sorted(map(shown, odd))
            )

    def _open_mean(self, attempt: _Attempt) -> Steps[Mean]:
        current = self._round
        total, counted = yield from current.open(attempt.plan, attempt.replies)
        with current.link.timing("open"):
            mean = read_mean(
                attempt.vector,
                total,
                len(counted),
                attempt.plan.min_sites,
                self._options,
                self._earlier,
                current.protocol.tolerance,
            )
        current.count(counted)
        self._report_weight(mean.weight)
        self._earlier.holders.note_mean(
            current.sum_id, self._layout, counted, current.link.failures
        )
        return replace(
            mean,
            tensors=with_constants(mean.tensors, self._sent),
            metrics=_with_auc(self._with_extremes(mean.metrics)),
            is_unweighted=mean.weight == len(current.report.counted) and self._none_weighs_more(),
        )

    def _report_weight(self, weight: float) -> None:
        report, seen = self._round.report, self._earlier.magnitudes
        report.weight = weight
        if report.purpose == TRAIN and seen and weight > (1 + _DWARFING) * seen.others_weight:
            report.is_dominated = True
            _log.warning(
                "In round %d one site weighs over %d times all the others together, of %g in all, "
                "so the mean is nearly its own. If that is a mistake, max_weight names the site.",
                report.round,
                _DWARFING,
                weight,
            )

    def _none_weighs_more(self) -> bool:
        """Weights such as 0.5 and 1.5 add up like two of 1. A training's counts tell them apart."""
        seen, is_counted = self._earlier.magnitudes, self._round.sum_id.purpose == TRAIN
        # Under noise every weight is 1, and a relay's holds those of its light sites.
        if seen is None or not is_counted or self._noise is not None or self._round.report.relays:
            return True
        return seen.most_weight <= 1

    def _with_extremes(self, metrics: Metrics) -> Metrics:
        for scale in self._layout.scales:
            if isinstance(counts := metrics.pop(scale.metric, None), list) and any(counts):
                metrics |= scale.read(counts)
            elif scale.name in metrics and f"{scale.name}-max" not in self._earlier.left_behind:
                self._earlier.left_behind.add(f"{scale.name}-max")
                _log.warning("For the extremes of %r, every site must allow that name.", scale.name)
        return metrics


def _with_auc(metrics: Metrics) -> Metrics:
    """Replace the sites' summed histogram by the AUC of all their patients together."""
    if not isinstance(cells := metrics.pop(AUC_HISTOGRAM, None), list):
        return metrics
    from flower_secure.models.metrics import auc_of_cells  # It loads SciPy, which sites spare.

    if not (figures := auc_of_cells(cells)):
        _log.warning("The AUC is withheld: the noise hides an outcome, or risks are too alike.")
    return metrics | figures


def _name_faulty_sites(current: Round) -> None:
    for site, code in current.link.failures.items():
        if code in _CAUSES:
            name, number = current.directory[site].name or site, current.sum_id.round
            _log.warning("Site %s is left out of round %d: %s.", name, number, _CAUSES[code])


def _for_ranges(sum_id: SumId) -> SumId:
    return sum_id.model_copy(update={"purpose": RANGES})
