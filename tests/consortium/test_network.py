"""The SuperLink, a node's link and the grid in one process, over a wire that loses things."""

import errno
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode import node_auth_http_interceptor as signing

from flower_secure.consortium import records, serving, session, status
from flower_secure.consortium.joining import open_policy
from flower_secure.errors import LinkError, SettingError
from flower_secure.flower import fab
from flower_secure.flower.fleet import connected
from flower_secure.flower.own_run import own_run
from flower_secure.flower.superlink import SuperLink
from flower_secure.flower.uplink import Uplink
from flower_secure.trust import certificates
from tests.consortium.parties import command
from tests.consortium.proxy import Proxy

ROUTES = ["pull-messages", "pull-object", "confirm-message-received", "get-run", "get-fab"]
ROUTES += ["push-messages", "push-object"]


@pytest.fixture(autouse=True)
def _no_traces(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, getattr(TaskIdentity, name))
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("hub"), certificates.new_key()
    own, keys = certificates.new_key(), {name: certificates.new_key() for name in "ab"}
    issued = certificates.issue(authority, own, "127.0.0.1").encode()
    (pem := folder / "link.pem").write_bytes(issued + certificates.private_pem(own))
    link = SuperLink({name: key.public_key() for name, key in keys.items()})
    listeners = serving.Listeners(link, "roster")
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    *addresses, control = (f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    uplinks = []
    for (name, key), address in zip(keys.items(), addresses, strict=True):
        (folder / name).write_bytes(certificates.private_openssh(key))
        trusted = certificates.new_authority(authority)
        uplinks.append(Uplink.of(address, trusted, folder / name, "none"))
    with (
        serving._running(listeners.public, *sockets[:2], ssl_certfile=pem),
        serving._running(listeners.private, sockets[2]),
    ):
        yield SimpleNamespace(uplinks=uplinks, control=control, state=link._state)


@pytest.fixture
def wire(monkeypatch):
    """Loses a response from each route in `lose`, and answers those in `refuse` by itself."""
    faults, send = SimpleNamespace(lose=set(), refuse=set()), httpx.Client.send

    def faulty(client, request, **more):
        route = request.url.path.removeprefix("/v1/fleet/")
        if route in faults.refuse:
            return httpx.Response(413, request=request)
        response = send(client, request, **more)
        with suppress(KeyError):
            faults.lose.remove(route)
            raise httpx.ReadError("connection reset")
        return response

    monkeypatch.setattr(httpx.Client, "send", faulty)
    return faults


@pytest.fixture
def run(hub, wire):
    with ExitStack() as stack:
        nodes = [stack.enter_context(connected(each, None)) for each in hub.uplinks]
        yield stack.enter_context(own_run(hub.control, fab.without_code({}), {}))[0], *nodes


def ask(grid, *nodes):
    def content():
        return RecordDict({"a": ArrayRecord({"x": Array(np.random.default_rng().random(9))})})

    return grid.push_messages([Message(content(), node.node, "query") for node in nodes])


def echo(node, task):
    message, context = task.open({})
    node.send(task.answer(Message(message.content, reply_to=message), context.state))


@pytest.mark.parametrize("route", ROUTES)
def test_a_task_is_done_once_and_answered_whichever_response_is_lost(run, wire, route):
    grid, node, _ = run
    asked = ask(grid, node)
    wire.lose.add(route)
    echo(node, node.receive())
    assert not wire.lose
    assert node.receive() is None
    (reply,) = grid.pull_messages(asked)
    assert reply.content["a"]["x"].shape == (9,)


def test_a_task_that_a_node_began_is_reported_lost_and_never_offered_again(run):
    grid, node, _ = run
    asked = ask(grid, node)
    task = node.receive()
    assert not grid.pull_messages(asked)
    assert node.receive() is None
    echo(node, task)
    assert [reply.has_error() for reply in grid.pull_messages(asked)] == [True]


def test_a_broken_upload_holds_up_no_other_reply(run, wire, caplog):
    grid, broken, sound = run
    asked = ask(grid, broken, sound)
    echo(sound, sound.receive())
    wire.refuse.add("push-object")
    echo(broken, broken.receive())
    assert "HTTP status 413" in caplog.text
    assert [reply.metadata.src_node_id for reply in grid.pull_messages(asked)] == [sound.node]
    assert broken.receive() is None
    assert [reply.has_error() for reply in grid.pull_messages(asked[:1])] == [True]


def test_a_node_that_missed_its_admission_gets_in_but_a_second_node_does_not(hub, wire):
    wire.lose.add("activate-node")
    with pytest.raises(LinkError, match="cannot be reached"), connected(hub.uplinks[0], None):
        pass
    with connected(hub.uplinks[0], None) as node:
        node.receive()
        with pytest.raises(LinkError, match="does not admit"), connected(hub.uplinks[0], None):
            pass


def test_the_superlink_keeps_nothing_of_earlier_runs(hub, caplog):
    state, tasks = hub.state, []
    with connected(hub.uplinks[0], None) as node:
        for number in range(3):
            with own_run(hub.control, fab.without_code({"n": number}), {}) as (grid, _):
                ask(grid, node, node)
                tasks.append(node.receive())
            assert len(state.object_store) == state.num_message_ins() == 0
            kept = (state.run_ids, state.fab_store, state.task_store, state.run_series_store)
            assert {*map(len, kept)} == {1}
        echo(node, tasks[0])
    assert "its run has ended" in caplog.text


@pytest.mark.parametrize(("lead", "admitted"), [(120, 1), (-120, 1), (160, 0), (-310, 0)])
def test_a_clock_may_be_two_minutes_off(hub, monkeypatch, lead, admitted):
    monkeypatch.setattr(signing, "now", lambda: datetime.now(UTC) + timedelta(seconds=lead))
    polls = []
    with suppress(LinkError), connected(hub.uplinks[0], None) as node:
        polls.append(node.receive())
    assert len(polls) == admitted
    assert bool(list(status._clock_problems("It", lead))) != admitted


def test_an_execution_is_resumed_after_the_clock_was_set_back(tmp_path, monkeypatch):
    terms = SimpleNamespace(job="a" * 64, title="t", epsilon=1.0, members=(), exact=False)
    job = tmp_path, terms, SimpleNamespace(fingerprint="b" * 64, full=())
    with monkeypatch.context() as ahead:
        ahead.setattr(records, "now", lambda: "2999-01-01T00:00:00.000+00:00")
        records.begin(*job, anew=False).finish(tmp_path)
    assert records.begin(*job, anew=False) == records.begin(*job, anew=False)


@pytest.mark.parametrize(("opens", "tries"), [(True, 5), (False, 2)])
def test_the_timeout_counts_from_the_last_opened_sum(monkeypatch, opens, tries):
    clock, reports = SimpleNamespace(now=0, sleep=lambda _: None), []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(session, "time", clock)
    monkeypatch.setattr(session.Session, "_open", lambda *_: (None, None))
    membership = SimpleNamespace(coordinators=[SimpleNamespace(reports=reports)])

    def work(*_):
        clock.now += 60
        reports.append(SimpleNamespace(counted=(1, 2, 3) * opens))
        if len(reports) < 5:
            raise LinkError("cut")

    with suppress(LinkError):
        session.Session(None, None, membership, 100, print).attempt(b"", {}, work, 3)
    assert len(reports) == tries


@pytest.mark.parametrize(
    ("refusal", "words"),
    [("403 Forbidden", "only port 443"), ("407 Who", "USER:PASSWORD"), ("503 No", "is down")],
)
def test_a_proxys_refusal_is_named_without_its_password(hub, refusal, words):
    with Proxy(int(hub.uplinks[0].address.rpartition(":")[2])) as proxy:
        secret = httpx.Proxy(proxy.url.replace("//", "//user:hunter2@"))
        uplink = replace(hub.uplinks[0], proxy=secret)
        assert status.About.model_validate_json(uplink.about()).time <= time.time()
        proxy.refusal = refusal
        with pytest.raises(LinkError, match=f"the proxy 127.0.0.1:.*{refusal}.*{words}") as error:
            uplink.about()
    assert "hunter2" not in f"{error.value}{uplink}"


def test_a_service_keeps_its_proxy_whatever_the_environment_says(parties, hub, monkeypatch):
    def port():
        proxy = status.uplink_of(site, open_policy(site)).proxy
        return proxy and proxy.url.port

    site = parties.site("north")
    start = ("site", "start", "--dir", site.folder, "--systemd")
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    assert "SOCKS is not supported" in status.of_site(site).problems[-1]
    monkeypatch.setenv("NO_PROXY", "fd00::/8,127.0.0.1")
    assert port() is None
    with own_run(hub.control, fab.without_code({}), {}) as (grid, _):
        assert grid.members() == {}
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:2")
    assert "through the proxy 127.0.0.1:2" in command(*start)
    monkeypatch.delenv("HTTPS_PROXY")
    assert port() == 2
    with pytest.raises(LinkError, match="not of the form"):
        command(*start, "--proxy", "http://127.0.0.1:port")
    command(*start, "--proxy", "http://127.0.0.1:3")
    assert port() == 3
    command(*start, "--proxy", "none")
    assert port() is None


def bound(monkeypatch, answers, failing=()):
    """Both the resolver and the sockets are mocks."""

    def create_server(place, family):
        assert (family == socket.AF_INET6) == (":" in place[0])
        if code := dict(failing).get(place[0]):
            raise OSError(code, errno.errorcode[code])
        return SimpleNamespace(host=place[0], close=lambda: None)

    families = {True: socket.AF_INET6, False: socket.AF_INET}
    found = [(families[":" in each], 1, 6, "", (each, 443)) for each in answers]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.setattr(socket, "create_server", create_server)
    return [each.host for each in serving._bind("studies.example.org:443")]


def test_serve_binds_every_address_that_the_name_has_here(monkeypatch):
    six, four = both = ["2001:db8::5", "192.0.2.5"]
    assert bound(monkeypatch, both * 2) == both
    assert bound(monkeypatch, both, {six: errno.EAFNOSUPPORT}) == [four]
    assert bound(monkeypatch, both, {four: errno.EADDRNOTAVAIL}) == [six]
    assert bound(monkeypatch, ["127.0.1.1"]) == ["0.0.0.0", "::"]
    assert bound(monkeypatch, ["127.0.0.1"]) == ["127.0.0.1"]
    for failing, words in (
        (dict.fromkeys(both, errno.EADDRNOTAVAIL), "give --listen"),
        ({four: errno.EADDRINUSE}, "EADDRINUSE"),
        ({six: errno.EACCES}, "CAP_NET_BIND_SERVICE"),
    ):
        with pytest.raises(SettingError, match=words):
            bound(monkeypatch, both, failing)


@pytest.mark.parametrize("port", [443, 8443])
def test_the_unit_may_bind_a_low_port_only_if_it_needs_one(tmp_path, port):
    command("consortium", "create", tmp_path / "hub", "--address", f"127.0.0.1:{port}")
    unit = command("consortium", "serve", tmp_path / "hub", "--systemd")
    assert ("\nAmbientCapabilities=CAP_NET_BIND_SERVICE\n" in unit) == (port == 443)
