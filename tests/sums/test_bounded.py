"""Bounded sums: what they cost, what one patient can do to them, and what they charge."""

import hashlib
import math
import sqlite3
import tracemalloc
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest

from flower_secure.errors import RoundError
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.protocol import wire
from flower_secure.sums.bounded.inquiry import Ask, Execution, Part, Protection, Respondent, Shape
from flower_secure.sums.bounded.layout import BoundedLayout
from flower_secure.sums.bounded.rows import Bins, Dense, Outer, unpack_symmetric
from flower_secure.sums.messages import Contribute
from flower_secure.sums.rules import SiteRules
from tests.engine import Federation, random_round, read_request
from tests.pinned import Pinned, altered

EXACT, LOCAL = Protection(), Protection(epsilon=1.0)
DISTRIBUTED = Protection(epsilon=1.0, noise="distributed", colluders=1)
ONCE = Execution(number=1)
PATIENTS = np.repeat(np.arange(8), [1, 1, 2, 5, 1, 3, 1, 6])


@dataclass(frozen=True)
class Fixed:
    """An inquiry with one shape for each step."""

    protection: Protection
    shapes: tuple = (Shape(3, 2.0),)
    name: str = "fixed"

    @property
    def digest(self):
        protection = wire.encode(self.protection, version=2)
        return hashlib.sha256(protection + repr(self.shapes).encode()).digest()

    def shape(self, ask):
        return self.shapes[ask.step]


def respondent(inquiry, rows, patients=PATIENTS):
    return Respondent(inquiry, lambda ask: Part(rows, patients, lambda: patients / 8), True)


def ones(inquiry, sites=5):
    """Each of a site's eight patients adds 1 to the first value."""
    first = np.diff(PATIENTS, prepend=-1) > 0
    return [respondent(inquiry, Bins(np.where(first, 0, -1)[:, None]))] * sites


def add(federation, inquiry, asks=(Ask(),), execution=7, sites=5, resumable=False):  # noqa: B008
    execution = Execution(number=execution, resumable=resumable)
    return federation.add_up(ones(inquiry, sites), inquiry, execution, asks)


def with_ledgers(federation, folder, cap=1.0, sites=5, **rules):
    for site in range(1, sites + 1):
        own = replace(federation.rules.get(site, SiteRules()), noise=["local", "distributed"])
        federation.rules[site] = replace(
            own, ledger=Ledger(folder / f"{site}.db", "a", cap), **rules
        )
    return federation


def spent(folder, site=1):
    return spent_epsilon(Ledger(folder / f"{site}.db", "a", 1).events(), 1e-5)


@pytest.mark.parametrize("level", [Federation, Pinned])
@pytest.mark.parametrize("scheme", ["secret-share", "packed"])
@pytest.mark.parametrize(
    "protection", [EXACT, LOCAL, DISTRIBUTED], ids=["exact", "local", "shares"]
)
def test_the_total_has_the_noise_that_it_states(level, scheme, protection):
    length = 20_000 if scheme == "secret-share" else 300
    (total,) = add(level(scheme), Fixed(protection, (Shape(length, 2.0, 0.25),)))
    variance = {EXACT: 0, LOCAL: 5, DISTRIBUTED: 5 / 4}[protection]
    assert total.deviation == pytest.approx(3.7306 * 2 / 0.5 * math.sqrt(variance), rel=5e-3)
    assert total.values[1:].std() == pytest.approx(total.deviation, rel=6 / math.sqrt(2 * length))
    assert abs(total.values[0] - 40) <= 6 * total.deviation


@pytest.mark.parametrize("protection", [EXACT, DISTRIBUTED], ids=["exact", "noised"])
@pytest.mark.parametrize("level", [Federation, Pinned])
def test_a_million_values_take_one_word_each_and_a_steady_rounds_exchanges(level, protection):
    federation, inquiry = level("secret-share"), Fixed(protection, (Shape(10**6, 1.0, 0.5),))
    for execution in range(2):
        add(federation, inquiry, execution=execution)
    bounded = federation.report
    for _ in range(2):
        federation.average(*random_round(0))
    assert max(bounded.bytes_up.values()) <= 8.1e6
    assert bounded.exchanges == federation.report.exchanges


def wild_rows(form, rng, rows, scale):
    values = scale * rng.normal(size=(rows, 3))
    if form is Dense:
        return Dense(np.hstack([values, values]))
    if form is Bins:
        return Bins(rng.integers(-1, 8, (rows, 3)), values)
    return Outer(rng.normal(size=(rows, 3)), values[:, 0])


@pytest.mark.parametrize("form", [Dense, Bins, Outer])
@pytest.mark.parametrize("scale", [2e3, 1e200, np.inf])
def test_rows_far_too_long_move_the_sum_by_no_more_than_the_bound(form, scale, monkeypatch):
    monkeypatch.setattr("flower_secure.privacy.noise.gaussian", np.zeros)
    inquiry = Fixed(Protection(epsilon=10.0), (Shape(6, 2.0),))
    rows = wild_rows(form, np.random.default_rng(0), len(PATIENTS), scale)

    def total(kept):
        sites = [respondent(inquiry, rows.take(kept), PATIENTS[kept]), *ones(inquiry, 2)]
        return Federation("secret-share").add_up(sites, inquiry, ONCE, [Ask()])[0].values

    whole = total(np.arange(len(PATIENTS)))
    moves = [np.linalg.norm(whole - total(np.flatnonzero(out != PATIENTS))) for out in range(8)]
    # Each of the two totals is rounded to a thousandth of the noise.
    assert max(moves) <= 2.0 + 3e-3
    assert max(moves) > 1.9 or scale > 2e3


@pytest.mark.parametrize("form", [Dense, Bins, Outer])
@pytest.mark.parametrize("scale", [0.01, 5])
def test_each_form_sums_as_its_rows_written_out_do(form, scale):
    rows = wild_rows(form, np.random.default_rng(1), len(PATIENTS), scale)
    each = np.array([rows.take(np.array([row])).total(6) for row in range(len(PATIENTS))])
    np.testing.assert_allclose(rows.total(6), each.sum(axis=0))
    clipped = each / np.maximum(1, np.linalg.norm(each, axis=1, keepdims=True))
    alone = rows.clipped_total(6, np.arange(len(PATIENTS)), 1.0)
    np.testing.assert_allclose(alone, clipped.sum(axis=0), atol=1e-7)
    if scale < 1:
        np.testing.assert_allclose(rows.clipped_total(6, PATIENTS, 1.0), each.sum(axis=0))
    if form is Outer:
        matrix = (rows.vectors.T * rows.weights) @ rows.vectors
        np.testing.assert_allclose(unpack_symmetric(rows.total(6)), matrix)
        assert np.linalg.norm(rows.total(6)) == pytest.approx(np.linalg.norm(matrix))


def test_outer_products_are_never_written_out():
    rows = Outer(np.ones((5000, 100)), np.ones(5000))
    tracemalloc.start()
    rows.clipped_total(5050, np.arange(5000), 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 5000 * 5050 / 10


@pytest.mark.parametrize(("value", "code"), [(1e12, "too-large"), (np.nan, "not-finite")])
def test_an_exact_total_is_never_clipped_or_wrapped(value, code):
    inquiry = Fixed(EXACT)
    odd = respondent(inquiry, Dense(np.full((len(PATIENTS), 3), value)))
    with pytest.raises(RoundError, match=f"1 × {code}"):
        Federation("secret-share").add_up([odd, *ones(inquiry, 2)], inquiry, ONCE, [Ask()])


def test_the_shares_add_up_to_the_budget_and_no_further(tmp_path):
    inquiry = Fixed(DISTRIBUTED, (Shape(3, 1.0, 0.3), *[Shape(2, 5.0, 0.35)] * 3))
    federation = with_ledgers(Federation("secret-share"), tmp_path, cap=9)
    add(federation, inquiry, [Ask(0), Ask(1)])
    add(federation, inquiry, [Ask(2)])
    assert 0.998 < spent(tmp_path) <= 1
    with pytest.raises(RoundError, match="5 × budget-spent"):
        add(federation, inquiry, [Ask(3)])


def test_asks_that_read_different_patients_each_have_the_whole_budget(tmp_path):
    inquiry = Fixed(
        Protection(epsilon=50), (Shape(1, 1, among=(0, 0.25)), Shape(1, 1, among=(0.25, 1)))
    )
    federation = with_ledgers(Federation("secret-share"), tmp_path, cap=50)
    counts = [add(federation, inquiry, [Ask(step)])[0].values[0] for step in (0, 1)]
    assert counts == pytest.approx([10, 30], abs=2.5)
    assert len(Ledger(tmp_path / "1.db", "a", 1).events()) == 1


def test_an_inquiry_that_could_not_finish_spends_nothing(tmp_path):
    federation = with_ledgers(Federation("secret-share"), tmp_path)
    federation.rules[5] = SiteRules(ledger=Ledger(tmp_path / "5.db", "a", 0.9))
    inquiry = Fixed(LOCAL, (Shape(3, 1.0, 0.01),))
    with pytest.raises(RoundError, match="1 × budget-spent"):
        add(federation, inquiry, asks=[])
    assert spent(tmp_path) == 0
    with pytest.raises(RoundError, match="1 × budget-spent"):
        add(federation, inquiry)


def test_a_ledger_keeps_an_answer_under_the_name_that_earlier_releases_gave_it(tmp_path):
    inquiry = Fixed(DISTRIBUTED)
    add(with_ledgers(Federation("secret-share"), tmp_path, cap=9), inquiry, resumable=True)
    name = "7/606c24f1aab3135d1e26cb0c56d541511bfd63e0dc60692d32b3ab3f854dcead"
    with closing(sqlite3.connect(tmp_path / "1.db")) as ledger:
        assert f"inquiry/{inquiry.digest.hex()}/{name}" in "".join(ledger.iterdump())


def test_a_repeat_gets_the_same_noise_for_free_and_no_step_gets_other_noise(tmp_path):
    inquiry = Fixed(DISTRIBUTED, (Shape(3, 1.0, 0.25),))

    def after_a_restart(**changes):
        federation = with_ledgers(Federation("secret-share"), tmp_path, cap=9)
        total = add(federation, inquiry, **{"resumable": True, **changes})[0].values.tolist()
        return total, len(Ledger(tmp_path / "1.db", "a", 1).events())

    first, _ = after_a_restart()
    assert after_a_restart() == (first, 1)
    for changes in ({"sites": 4}, {"asks": [Ask(parameters=np.ones(1))]}, {"resumable": False}):
        with pytest.raises(RoundError, match="× repeated"):
            after_a_restart(**changes)
    total, charged = after_a_restart(execution=8)
    assert (total != first, charged) == (True, 2)


@pytest.mark.parametrize("protection", [EXACT, LOCAL], ids=["exact", "noised"])
def test_copies_of_an_ask_are_refused_unread(protection):
    inquiry = Fixed(protection, (Shape(3, 1.0, 1e-4),))
    unread = [Respondent(inquiry, lambda ask: pytest.fail("read"), True)] * 3
    with pytest.raises(RoundError, match="3 × repeated"):
        Federation("secret-share").add_up(unread, inquiry, ONCE, [Ask()] * 2)


@pytest.mark.parametrize("protection", [EXACT, LOCAL], ids=["exact", "noised"])
def test_a_ledger_takes_rows_for_patients_only_at_the_sites_word(tmp_path, protection):
    inquiry, federation = Fixed(protection), Federation("secret-share")
    rows = [replace(each, has_ids=False) for each in ones(inquiry)]
    with pytest.raises(RoundError, match="5 × no-patient-ids"):
        with_ledgers(federation, tmp_path, exact=["fixed"]).add_up(rows, inquiry, ONCE, [Ask()])
    with_ledgers(federation, tmp_path, one_row_per_patient=True)
    assert federation.add_up(rows, inquiry, ONCE, [Ask()])


def test_no_sum_is_repeated_for_free_beside_a_site_that_would_draw_anew(tmp_path):
    federation = with_ledgers(Federation("secret-share"), tmp_path, sites=4)
    with pytest.raises(RoundError, match="1 × no-ledger"):
        add(federation, Fixed(DISTRIBUTED), resumable=True)


def test_an_exact_sum_needs_the_sites_consent_and_is_recorded(tmp_path):
    with pytest.raises(RoundError, match="5 × noise-required"):
        add(with_ledgers(Federation("secret-share"), tmp_path), Fixed(EXACT))
    add(with_ledgers(Federation("secret-share"), tmp_path, exact=["fixed"]), Fixed(EXACT))
    ((exact,),) = (statement.exact for statement in read_statements(tmp_path / "1.db"))
    assert (exact.kind, exact.names) == ("analysis", ("fixed",))


@pytest.mark.parametrize("has_ledger", [False, True])
def test_a_step_of_an_exact_inquiry_is_answered_once_or_alike(tmp_path, has_ledger):
    federation = Federation("secret-share")
    with_ledgers(federation, tmp_path, sites=5 * has_ledger, exact=["fixed"])
    for _ in range(2):
        add(federation, Fixed(EXACT))
    for changes in ({"asks": [Ask(parameters=np.ones(1))]}, {"sites": 4}):
        with pytest.raises(RoundError, match="× not-approved"):
            add(federation, Fixed(EXACT), **changes)


@pytest.mark.parametrize(
    ("before", "steps", "sites"),
    [([], [1], 5), ([], [0, 1], 5), ([0, 2], [1], 5), ([0], [0], 5), ([0], [1], 4)],
)
def test_an_exact_inquiry_goes_in_order_and_with_the_same_sites(before, steps, sites):
    federation, inquiry = Federation("secret-share"), Fixed(EXACT, (Shape(3, 1.0),) * 3)
    # The second pass is that of a resumed study.
    for step in before * 2:
        add(federation, inquiry, asks=[Ask(step)])
    with pytest.raises(RoundError, match="× not-approved"):
        add(federation, inquiry, asks=[Ask(step, "other") for step in steps], sites=sites)


def test_a_step_of_an_exact_inquiry_is_not_answered_again_on_another_grid(monkeypatch):
    federation = Federation("secret-share")
    add(federation, Fixed(EXACT))
    monkeypatch.setattr("flower_secure.sums.bounded.coordinator.choose_bits", lambda *_: 50)
    add(federation, Fixed(EXACT), execution=8)
    with pytest.raises(RoundError, match="5 × not-approved"):
        add(federation, Fixed(EXACT))


@pytest.mark.parametrize("rules", [{"noise": ["local"]}, {"colluders": 2}])
def test_a_site_refuses_weaker_noise_than_it_accepts(tmp_path, rules):
    with pytest.raises(RoundError, match="5 × unsafe-noise"):
        add(with_ledgers(Federation("secret-share"), tmp_path, **rules), Fixed(DISTRIBUTED))


def test_a_site_answers_only_for_its_own_settings():
    with pytest.raises(RoundError, match="5 × wrong-inquiry"):
        Federation("secret-share").add_up(ones(Fixed(LOCAL)), Fixed(EXACT), ONCE, [Ask()])


def lying(federation, change):
    def carry(site, frame, deliver):
        if not isinstance(request := read_request(frame), Contribute):
            return [deliver(frame)]
        plan = change(request.plan, wire.decode(request.plan.layout, BoundedLayout))
        codes.add(federation.ask(site, altered(request, plan=plan)))
        return []

    federation.carry, codes = carry, set()
    return codes


@pytest.mark.parametrize("protection", [EXACT, DISTRIBUTED], ids=["exact", "noised"])
@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda plan, layout: altered(plan, min_sites=4), "too-few-sites"),
        (lambda plan, layout: altered(plan, bits=24), "damaged-request"),
        (
            lambda plan, layout: altered(
                plan, bits=24, layout=wire.encode(altered(layout, bits=24))
            ),
            "unsafe-range",
        ),
        (
            lambda plan, layout: altered(plan, layout=wire.encode(altered(layout, sites=500))),
            "damaged-request",
        ),
    ],
    ids=["a site less", "other bits", "coarse", "smaller shares"],
)
def test_a_coordinator_cannot_weaken_a_sum(tmp_path, protection, change, code):
    federation = with_ledgers(Pinned("secret-share"), tmp_path, exact=["fixed"])
    codes = lying(federation, change)
    with pytest.raises(RoundError):
        add(federation, Fixed(protection))
    assert codes == {code}


@pytest.mark.parametrize(("protection", "sites"), [(Protection(epsilon=50), 6), (EXACT, 5)])
def test_a_light_site_joins_under_local_noise_only(tmp_path, protection, sites):
    federation = with_ledgers(Pinned("secret-share", {6: 2}), tmp_path, 50, 6, exact=["fixed"])
    (total,) = add(federation, Fixed(protection), sites=6)
    assert (total.sites, total.values[0]) == (sites, pytest.approx(8 * sites, abs=3.9))


@pytest.mark.parametrize("has_ledger", [False, True])
def test_a_declined_exact_step_cannot_be_probed_with_other_parameters(tmp_path, has_ledger):
    federation, inquiry = Federation("secret-share"), Fixed(EXACT)
    with_ledgers(federation, tmp_path, sites=3 * has_ledger, exact=["fixed"])
    huge = [respondent(inquiry, Dense(np.full((len(PATIENTS), 3), 1e12)))] * 3
    for probe, code in enumerate(["too-large", "not-approved"]):
        with pytest.raises(RoundError, match=f"3 × {code}"):
            federation.add_up(huge, inquiry, ONCE, [Ask(parameters=np.full(1, float(probe)))])
