"""The grid of a sum under distributed or central noise, from public settings alone."""

import math

from flower_secure.encoding.ranges import Scaling, fitting_bits
from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.sum_noise import NoiseTerms
from flower_secure.protocol.messages import Plan, site_limit
from flower_secure.sums.release import site_deviation

# From 16 steps on, a sum of rounded Gaussians depends on the inputs only through their sum.
# Beyond 2,048, the grid would begin to show the last bits of the floats that noise is made of.
_LEAST_STEPS, _USUAL_STEPS, _MOST_STEPS = 16, 1024, 2048
# The sampler's tail ends at 9.42 deviations.
_TAIL = 10
_LEAST_PATIENTS = 1 << 16
# Under central noise, rounding may add this share to the sensitivity.
_ROUNDING_SHARE = 1e-3


def share_deviation(terms: NoiseTerms, min_sites: int) -> float:
    """Return the noise that a site adds: under distributed noise, for the fewest honest ones."""
    whole = terms.noise_multiplier * terms.bound
    return site_deviation(whole, terms.mode, min_sites, terms.colluders)


def central_deviation(terms: NoiseTerms, values: int, step: float) -> float:
    """Return the coordinator's noise. Rounding can move each of the values by one more step."""
    return terms.noise_multiplier * (terms.bound + math.sqrt(values) * step)


def public_grid(
    terms: NoiseTerms,
    sizes: list[int],
    *,
    units: int,
    sites: int,
    min_sites: int,
    bit_range: tuple[int, int],
    site_bits: int | None,
) -> Scaling:
    """Choose one range for all tensors."""
    deviation = share_deviation(terms, min_sites)
    span = max(_least_span(terms, deviation), units * terms.clipping_norm + _TAIL * deviation)
    rounding = _ROUNDING_SHARE * terms.clipping_norm / math.sqrt(max(1, sum(sizes)))
    levels = span / (deviation / _LEAST_STEPS or rounding)
    bits = fitting_bits(levels, sites, *bit_range)
    if site_bits is not None:
        bits = min(site_bits + (sites - 1).bit_length(), bit_range[1])
    limit = site_limit(bits, sites)
    if limit <= levels:
        least = 1 + math.ceil(levels + 1).bit_length()
        raise SettingError("bits", site_bits, f"{least} or more under this {terms.mode} noise")
    return Scaling(bits, (max(span, limit * deviation / _USUAL_STEPS),) * len(sizes))


def check_grid(terms: NoiseTerms, plan: Plan, spans: tuple[float, ...]) -> None:
    """Refuse a grid on which the noise would not give the ε that is charged for it."""
    if terms.colluders >= plan.min_sites:
        raise Refusal("unsafe-noise", "the plan leaves no honest site to add noise")
    deviation = share_deviation(terms, plan.min_sites)
    for span in spans:
        steps = deviation * plan.limit / span
        if span < _least_span(terms, deviation):
            raise Refusal(
                "unsafe-noise", "whether the site fits the range would depend on its data"
            )
        if terms.mode == "distributed" and not _LEAST_STEPS <= steps <= _MOST_STEPS:
            allowed = f"{_LEAST_STEPS} to {_MOST_STEPS}"
            raise Refusal("unsafe-noise", f"a noise share is {steps:.3g} grid steps, not {allowed}")


def _least_span(terms: NoiseTerms, deviation: float) -> float:
    units = _LEAST_PATIENTS if terms.unit == "patient" else 1.001
    return units * terms.clipping_norm + _TAIL * deviation
