"""Pinned key holders decrypt one list of contributors, so parts for several cannot combine."""

import pytest

from flower_secure.protocol.paillier_pinned import (
    DecryptSigned,
    EndorseList,
    ListEndorsement,
    ProvenPart,
)
from tests.engine import assert_mean, random_round
from tests.pinned import Pinned, altered


@pytest.fixture
def held():
    federation = Pinned("packed")
    return federation, federation.stop_at(DecryptSigned, *random_round(0, size=2))[1]


def endorse(federation, request, holder, sites):
    return federation.ask(holder, EndorseList(plan=request.plan, sites=sites), ListEndorsement)


def decrypt(federation, request, holder, sites, endorsements=()):
    chosen = tuple(each for each in request.contributions if each.site in sites)
    changed = altered(request, contributions=chosen, endorsements=tuple(endorsements))
    return federation.ask(holder, changed, ProvenPart)


def test_a_partial_list_needs_a_threshold_of_distinct_holders_on_that_very_list(held):
    sites = (1, 2, 3)
    signed = [endorse(*held, holder, sites) for holder in (1, 2, 3, 4)]
    assert decrypt(*held, 5, sites) == "no-agreement"
    assert decrypt(*held, 1, sites, signed[:3]) == "no-agreement"
    assert decrypt(*held, 2, sites, signed[:1] * 4) == "no-agreement"
    assert decrypt(*held, 3, (1, 2, 4), signed) == "no-agreement"
    assert decrypt(*held, 4, sites, signed).values


def test_a_holder_backs_one_list_a_round(held):
    everyone = (1, 2, 3, 4, 5)
    assert endorse(*held, 1, (1, 2, 3)).signature
    assert endorse(*held, 1, (3, 4, 5)) == "repeated"
    assert decrypt(*held, 1, everyone) == "repeated"
    assert decrypt(*held, 2, everyone).values
    assert endorse(*held, 2, (1, 2, 3)) == "repeated"


def test_a_sum_of_everyone_takes_no_further_exchange():
    federation, (model, results) = Pinned("packed"), random_round(0, size=2)
    assert_mean(federation.average(model, results), results)
    assert not federation.requests(EndorseList)
