"""The faults that `status` names, from what a SuperLink and a node say of themselves."""

import time

import pytest
from starlette.testclient import TestClient

from flower_secure import __version__
from flower_secure.consortium import status
from flower_secure.consortium.serving import Listeners
from flower_secure.consortium.status import About, Sighting, SiteNote
from flower_secure.flower.superlink import SuperLink
from flower_secure.flower.uplink import ABOUT_PATH, Uplink


@pytest.mark.parametrize(
    ("lead", "release", "problem"),
    [
        (0, "0.0.1", "runs release '0.0.1'"),
        (140, __version__, "clock is 140 s ahead"),
        (-400, __version__, "clock is 400 s behind"),
    ],
)
def test_both_sides_name_a_clock_or_a_release(parties, monkeypatch, lead, release, problem):
    roster = parties.hub.read_roster().fingerprint

    def about(_uplink):
        return About(release=release, roster=roster, time=time.time() - lead).model_dump_json()

    monkeypatch.setattr(Uplink, "about", about)
    assert problem in status.of_site(parties.site("north")).problems[-1]
    seen = Sighting(note=SiteNote(release=release, roster=roster), lead=lead)
    (found,) = status.site_problems("north", seen, False, roster)
    assert problem in found


def test_the_public_port_has_the_nodes_routes_and_tells_a_stranger_no_names(caplog):
    link = SuperLink({})
    public = TestClient(Listeners(link, "roster").public)
    paths = [*link.app.openapi()["paths"], "/docs", "/v1/fleet/../control/start-run"]
    answered = {path for path in paths if public.post(path).status_code != 403}
    assert len(answered) == 10 < len(paths) - 30
    assert all(path.startswith("/v1/fleet/") and "register" not in path for path in answered)
    assert caplog.text.count("Refused") == len(paths) - 10
    assert public.get(ABOUT_PATH).json()["connected"] is None
