import hashlib
import logging
import random
import tracemalloc

import msgpack
import pytest
from pydantic import TypeAdapter, ValidationError

from flower_secure.errors import MismatchError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Declined, Hello, Identity, Share, SiteIds
from flower_secure.protocol.paillier import Dealt, Part
from flower_secure.protocol.secret_share import Halves, Seeds
from flower_secure.sums.messages import Contribute, Contribution
from tests.engine import PROTOCOLS, Federation, random_round, read_request, refusal_code

REPLIES = (Identity, Declined, Dealt, Part, Halves, Seeds, Contribution)


def sealed(body):
    return body + hashlib.sha256(body).digest()


def framed(header, blobs=b"", version=wire.VERSION, length=None):
    size = len(header) if length is None else length
    return sealed(b"FLSC" + version.to_bytes(2) + size.to_bytes(4) + header + blobs)


def peak_while_refused(frame):
    tracemalloc.start()
    try:
        with pytest.raises(WireError):
            wire.decode(frame, Share)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_bulk_data_is_read_without_a_copy():
    frame = wire.encode(Share(vector=bytes(range(256)), attachment=b"short"), b"asked")
    share = wire.decode(frame, Share, reply_to=b"asked")
    assert (share.vector.obj, bytes(share.vector)) == (frame, bytes(range(256)))
    assert share.attachment == b"short"
    with pytest.raises(WireError, match="another request"):
        wire.decode(frame, Share, reply_to=b"other")


@pytest.mark.parametrize(
    "frame",
    [
        framed(b"\xdd\xff\xff\xff\xff"),
        framed(b"\xdf\xff\xff\xff\xff"),
        framed(b"\xc6\xff\xff\xff\xff"),
        framed(b"\xdc\x0b\x00" * 1000),
        framed(b"\x91" * 100_000),
        framed(msgpack.packb(["Share", b"", {"vector": msgpack.ExtType(1, b"\xff" * 8)}])),
        framed(b"", length=2**32 - 1),
        framed(b"\x90" * (wire.MAX_HEADER_BYTES + 1)),
    ],
    ids=["list", "map", "bytes", "nested", "deep", "blob", "header length", "long header"],
)
def test_absurd_claims_take_no_memory(frame):
    wire.decode(wire.encode(Share(vector=b"", attachment=b"")), Share)
    assert peak_while_refused(frame) < 500_000


def test_a_frame_over_the_limit_is_refused(monkeypatch):
    frame = wire.encode(Share(vector=bytes(2_000_000), attachment=b""))
    monkeypatch.setattr(wire, "MAX_FRAME_BYTES", 1_000_000)
    assert peak_while_refused(frame) < 500_000


@pytest.mark.parametrize("version", [wire.VERSION - 1, wire.VERSION + 1])
def test_another_version_names_the_fix(version):
    with pytest.raises(MismatchError, match=rf"version {version} .* same release"):
        wire.decode(framed(msgpack.packb(["Hello", b"", {}]), version=version), Hello)


def test_a_site_refuses_a_plan_longer_than_the_model():
    federation = Federation("secret-share")
    federation.average(*random_round(0))
    site, request, *_ = federation.requests(Contribute)[-1]
    plan = request.plan.model_copy(update={"length": 2**29})
    frame = wire.encode(request.model_copy(update={"plan": plan}))
    assert refusal_code(frame, federation.deliver(site, frame)) == "damaged-request"


def mutate(rng, frame):
    """Edit a frame's header and mend its digest, so that the edit reaches the parser."""
    size = int.from_bytes(frame[6:10])
    header = bytearray(frame[10 : 10 + size])
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(header) + 1)
        header[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
    return framed(bytes(header), frame[10 + size : -32])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_fuzzed_frames_decode_or_raise_a_wire_error(protocol, caplog):
    caplog.set_level(logging.ERROR, "flwr.secure")
    federation, rng = Federation(protocol), random.Random(0)
    federation.average(*random_round(0, sites=3))
    outcomes = set()
    for _ in range(10_000):
        _, request, reply = rng.choice(federation.log)
        try:
            if rng.random() < 0.5:
                read_request(mutate(rng, request))
            else:
                wire.decode(mutate(rng, reply), *REPLIES, reply_to=wire.digest_of(request))
            outcomes.add("read")
        except WireError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("stranger", [-1, 1 << 64, 0.5])
def test_a_cohort_holds_only_what_can_be_a_nodes_id(stranger):
    ids = TypeAdapter(SiteIds)
    assert ids.validate_python((0, (1 << 64) - 1)) == (0, (1 << 64) - 1)
    with pytest.raises(ValidationError):
        ids.validate_python((7, stranger, 8))
