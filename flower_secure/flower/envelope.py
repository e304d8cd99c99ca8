"""Where a frame rides in a Flower message.

A request's frame is in a ConfigRecord of its own, beside the wrapped strategy's records when
those go along. A reply's frame is one array. Flower's legacy server builds and reads one
exchange of each round itself: there the frames ride inside its instruction and result records.
Beside each frame goes the head of its sender's audit log.
"""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from flwr.app import DEFAULT_TTL, Array, ArrayRecord, ConfigRecord, Metadata, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Scalar, Status
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.compat.common import recorddict_compat as compat

from flower_secure.flower.records import describe_array

NAME = "flower-secure"
LOSS = "flower-secure.loss"
QUESTION, SCHEMA = "question", "schema"
NO_HANDLER = "no-handler"
LEGACY_ARRAYS = {"train": "fitins.parameters", "evaluate": "evaluateins.parameters"}
LEGACY_CONFIG = {"train": "fitins.config", "evaluate": "evaluateins.config"}
_KEYS = "flower-secure.keys"
_HEAD = "flower-secure.audit"


@dataclass(frozen=True)
class Keys:
    """The names under which an app keeps its records, and its weight."""

    arrays: str = "arrays"
    config: str = "config"
    metrics: str = "metrics"
    weight: str = "num-examples"

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "Keys":
        """Read what `asdict` wrote."""
        return cls(**{name: str(record[name]) for name in asdict(cls()) if name in record})


@dataclass(frozen=True, repr=False)
class Request:
    """A request taken apart. `task` is what the wrapped strategy sent."""

    frame: bytes
    task: RecordDict
    keys: Keys
    legacy: bool = False
    head: bytes = b""


@dataclass(frozen=True, repr=False)
class Reply:
    """A reply taken apart. `shared` is what the site allows to leave in clear."""

    frame: bytes
    keys: Keys | None = None
    shared: Mapping[str, Any] = field(default_factory=dict)
    head: bytes = b""


def write_request(
    frame: bytes, task: RecordDict | None, keys: Keys, head: bytes = b""
) -> RecordDict:
    """Put a frame beside a task's records, which are not changed."""
    ours = ConfigRecord({"frame": frame, _HEAD: head, **asdict(keys)})
    return RecordDict({**(task or {}), NAME: ours})


def configs_of(task: RecordDict, blank: bool) -> RecordDict:
    """Take a task's ConfigRecords. A site that may lack our mod gets their keys, with no values."""
    return RecordDict(
        {
            name: ConfigRecord({key: type(v)() if blank else v for key, v in record.items()})
            for name, record in task.config_records.items()
        }
    )


def write_legacy_config(
    frame: bytes, config: Mapping[str, Scalar], head: bytes
) -> dict[str, Scalar]:
    """Put a frame into a legacy instruction's config."""
    return {**config, NAME: frame, _HEAD: head}


def read_request(content: RecordDict) -> Request | None:
    """Take a request apart, or return None if it is not one of ours."""
    ours = content.get(NAME)
    if isinstance(ours, ConfigRecord) and isinstance(frame := ours.get("frame"), bytes):
        task = RecordDict({name: record for name, record in content.items() if name != NAME})
        return Request(frame, task, Keys.read(ours), head=_head(ours))
    for name in LEGACY_CONFIG.values():
        config = content.get(name)
        if isinstance(config, ConfigRecord) and isinstance(frame := config.get(NAME), bytes):
            rest = ConfigRecord({key: config[key] for key in config if key not in (NAME, _HEAD)})
            task = RecordDict({**content, name: rest})
            return Request(frame, task, Keys(), legacy=True, head=_head(config))
    return None


def write_reply(reply: Reply) -> RecordDict:
    """Lay out a reply for the message API."""
    content = RecordDict(
        {NAME: _frame_record(reply.frame), _HEAD: ConfigRecord({NAME: reply.head})}
    )
    if reply.keys is not None:
        content[_KEYS] = ConfigRecord(asdict(reply.keys))
    for name, value in reply.shared.items():
        # A NumPyClient shares single values, and each gets a record of its own.
        content[name] = ConfigRecord({NAME: value}) if isinstance(value, Scalar) else value
    return content


def read_reply(content: RecordDict) -> Reply | None:
    """Undo `write_reply`, or return None if the reply is not one of ours."""
    ours, keys = content.get(NAME), content.get(_KEYS)
    if not isinstance(ours, ArrayRecord) or "frame" not in ours:
        return None
    shared = {name: item.get(NAME, item) for name, item in content.items()}
    head = _head(shared)
    for name in (NAME, _KEYS, _HEAD):
        shared.pop(name, None)
    return Reply(ours["frame"].data, None if keys is None else Keys.read(keys), shared, head)


def write_legacy_reply(reply: Reply, purpose: str) -> RecordDict:
    """Lay out a reply as the result that a legacy server expects."""
    done = Status(Code.OK, "Success")
    shared = {name: value for name, value in reply.shared.items() if isinstance(value, Scalar)}
    shared[_HEAD] = reply.head
    if purpose == "train":
        content = compat.fitres_to_recorddict(FitRes(done, Parameters([], NAME), 0, shared), True)
        # Flower's conversion leaves out the shape, and its size mods then parse the bytes.
        content["fitres.parameters"] = _frame_record(reply.frame)
        return content
    return compat.evaluateres_to_recorddict(
        EvaluateRes(done, 0.0, 0, {**shared, NAME: reply.frame})
    )


def read_legacy_reply(result: FitRes | EvaluateRes) -> Reply | None:
    """Undo `write_legacy_reply`, or return None if the result is not one of ours."""
    shared = dict(result.metrics)
    frame, head = shared.pop(NAME, None), _head(shared)
    shared.pop(_HEAD, None)
    if isinstance(result, FitRes) and result.parameters.tensor_type == NAME:
        frame = next(iter(result.parameters.tensors), None)
    return Reply(frame, shared=shared, head=head) if isinstance(frame, bytes) else None


def find_arrays(content: RecordDict, *names: str) -> str | None:
    """Return the first of these names that is an ArrayRecord, or else the only such record."""
    records = cast(Mapping[str, ArrayRecord], content.array_records)
    only = list(records) if len(records) == 1 else []
    return next((name for name in (*names, *only) if name in records), None)


def _head(record: Mapping[str, Any]) -> bytes:
    return head if isinstance(head := record.get(_HEAD), bytes) else b""


def _frame_record(frame: bytes) -> ArrayRecord:
    return ArrayRecord({"frame": Array(dtype="uint8", shape=(len(frame),), stype=NAME, data=frame)})


def find_model(task: RecordDict, keys: Keys, purpose: str) -> str | None:
    """Return the name of the record that holds the global model, under either API."""
    return find_arrays(task, keys.arrays, LEGACY_ARRAYS.get(purpose, ""))


def instructions_digest(task: RecordDict, keys: Keys, message_type: str, group: str) -> bytes:
    """Hash, in order, all that an app is sent besides the model's values, which a plan names."""
    model = find_model(task, keys, message_type.partition(".")[0])

    def entry(name: str, value: object) -> object:
        return describe_array(value, values=name != model) if isinstance(value, Array) else value

    records = [
        # The type counts: an app that looks for a ConfigRecord does not find a MetricRecord.
        [name, type(record).__name__, [[key, entry(name, record[key])] for key in record]]
        for name, record in task.items()
    ]
    return config_digest([message_type, group, asdict(keys), model, records])


def bare_metadata(sent: Metadata) -> Metadata:
    """Replace the ids and times that no hash can cover, since they differ for each message."""
    return Metadata(
        run_id=sent.run_id,
        message_id=NAME,
        src_node_id=SUPERLINK_NODE_ID,
        dst_node_id=sent.dst_node_id,
        reply_to_message_id="",
        group_id=sent.group_id,
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=sent.message_type,
    )


def config_digest(content: object) -> bytes:
    """Hash nested settings, whatever the order of their keys."""
    text = json.dumps(content, sort_keys=True, default=lambda data: {"bytes": data.hex()})
    return hashlib.sha256(text.encode()).digest()
