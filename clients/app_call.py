"""Calls the site's own app, of either API, and reads its reply."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, GetParametersRes, Status

from flower_secure.encoding.fixed_point import LARGEST_SCALAR
from flower_secure.errors import Refusal
from flower_secure.flower import envelope
from flower_secure.flower.envelope import LEGACY_ARRAYS, LEGACY_CONFIG, Keys, Request
from flower_secure.flower.records import (
    as_metrics,
    from_parameters,
    further_arrays,
    further_metrics,
    holds_numbers,
    to_model,
    to_parameters,
)
from flower_secure.flower.runtime import recorddict_compat as compat
from flower_secure.sums.messages import QUERY, TRAIN, Metrics, NameParts, parts_of
from flower_secure.sums.site import Result, Task

_log = logging.getLogger("flwr.secure")

_NOT_IMPLEMENTED = (Code.FIT_NOT_IMPLEMENTED, Code.EVALUATE_NOT_IMPLEMENTED)


class AppCall:
    """One run of the app. Afterwards `shared` holds the extras that the site allows out."""

    def __init__(
        self,
        message: Message,
        request: Request,
        app: Callable[[Message], Message],
        allowed: Collection[str],
    ) -> None:
        self.keys: Keys | None = None
        self.shared: dict[str, Any] = {}
        self.purpose = message.metadata.message_type.partition(".")[0]
        self._message, self._request, self._app, self._allowed = message, request, app, allowed
        self._metadata = message.metadata
        self._arrays = envelope.find_model(request.task, request.keys, self.purpose)

    def task(self, pinned: bool) -> Task:
        """Describe the call to the engine, which makes it at most once a round."""
        records, sent = self._request.task, self._message.metadata
        model = to_model(records.array_records[self._arrays]) if self._arrays else {}
        keys, digest = self._request.keys, b""
        if pinned:
            digest = envelope.instructions_digest(records, keys, sent.message_type, sent.group_id)
            self._metadata = envelope.bare_metadata(sent)
        return Task(self.purpose, model, self._run, digest, self._loss_name)

    @property
    def _loss_name(self) -> str:
        """A legacy strategy takes the loss apart from the metrics, which may have one too."""
        return envelope.LOSS if LEGACY_CONFIG["evaluate"] in self._request.task else "loss"

    def _run(self) -> Result:
        aliases = {
            LEGACY_ARRAYS.get(self.purpose, ""): self._arrays or "",
            LEGACY_CONFIG.get(self.purpose, ""): self._request.keys.config,
        }
        content = _EitherApi(self._request.task, aliases)
        reply = self._app(Message(metadata=self._metadata, content=content))  # type: ignore[call-overload]
        if reply.has_error():
            raise Refusal("site-error", f"the app returned an error: {reply.error.reason}")
        if "fitres.status" in reply.content or "evaluateres.status" in reply.content:
            return self._read_legacy(reply.content)
        return self._read(reply.content)

    def _read(self, content: RecordDict) -> Result:
        keys = self._request.keys
        weighted = [name for name, item in content.metric_records.items() if keys.weight in item]
        if not weighted and self.purpose == QUERY:
            return self._read_totals(content)
        if len(weighted) > 1 and keys.metrics in weighted:
            weighted = [keys.metrics]
        if len(weighted) != 1:
            raise Refusal("bad-weight", f"exactly one MetricRecord must hold {keys.weight!r}")
        metrics: Metrics = dict(content.metric_records[weighted[0]])  # type: ignore[arg-type]
        weight = metrics.pop(keys.weight)
        if isinstance(weight, list):
            raise Refusal("bad-weight", f"{keys.weight!r} must be a single number")
        self.keys, main, tensors = replace(keys, metrics=weighted[0]), {weighted[0]}, {}
        if self.purpose == TRAIN:
            if (arrays := envelope.find_arrays(content, keys.arrays)) is None:
                detail = f"the reply needs one ArrayRecord, or one named {keys.arrays!r}"
                raise Refusal("wrong-shape", detail)
            self.keys = replace(self.keys, arrays=arrays)
            main.add(arrays)
            tensors = to_model(content.array_records[arrays])
        others = self._summable({name: each for name, each in content.items() if name not in main})
        metrics, further = metrics | further_metrics(others, "mean"), further_arrays(others)
        if self.purpose != TRAIN:
            return Result(weight, {}, metrics | as_metrics(further))
        return Result(weight, tensors, metrics, further)

    def _read_totals(self, content: RecordDict) -> Result:
        """An answer with no weight, such as a histogram, is added as it is."""
        records = self._summable(dict(content))
        for name, tensor in further_arrays(records).items():
            parts = cast(NameParts, parts_of(name))
            if isinstance(records[parts.record], ArrayRecord):
                records[parts.record] = MetricRecord()
            records[parts.record][parts.own] = tensor.ravel().astype(float).tolist()
        if not records:
            raise Refusal("bad-weight", "the answer has no MetricRecord or ArrayRecord to add")
        named = {"": next(iter(records.values()))} if len(records) == 1 else records
        return Result(1, {}, further_metrics(named, "total"))

    def _summable(self, records: Mapping[str, Any]) -> dict[str, Any]:
        """Return the records of numbers, but for those that the site sends in clear."""
        summable = {
            name: record
            for name, record in records.items()
            if holds_numbers(record) and name not in self._allowed
        }
        self._share({name: record for name, record in records.items() if name not in summable})
        return summable

    def _read_legacy(self, content: RecordDict) -> Result:
        metrics: Metrics = {}
        if self.purpose == TRAIN:
            fit = compat.recorddict_to_fitres(content, keep_input=True)
            status, weight, reported = fit.status, fit.num_examples, fit.metrics
            tensors = to_model(content.array_records["fitres.parameters"])
            sent = self._request.task.array_records[self._arrays] if self._arrays else {}
            # A list's names are only its positions, even if the model's are the same numbers.
            if tensors.keys() == sent.keys():
                tensors = dict(zip(sent, tensors.values(), strict=True))
        else:
            scores = compat.recorddict_to_evaluateres(content)
            status, weight, reported = scores.status, scores.num_examples, scores.metrics
            tensors, metrics[self._loss_name] = {}, scores.loss
            if weight and not abs(scores.loss) * max(1, weight) < LARGEST_SCALAR:
                raise Refusal("not-finite", "the loss is NaN, infinity or too large to be summed")
        if status.code != Code.OK:
            code = envelope.NO_HANDLER if status.code in _NOT_IMPLEMENTED else "site-error"
            raise Refusal(code, f"the client returned {status.code.name}: {status.message}")
        numbers = {name: item for name, item in reported.items() if isinstance(item, int | float)}
        metrics = {**numbers, **metrics}
        self._share({name: value for name, value in reported.items() if name not in metrics})
        return Result(weight, tensors, metrics)

    def _share(self, extras: Mapping[str, Any]) -> None:
        self.shared = {name: value for name, value in extras.items() if name in self._allowed}
        if kept := sorted(extras.keys() - self.shared.keys()):
            _log.info("These cannot be summed and stay here, unless in secure-allow: %s.", kept)


def blank_model(content: RecordDict) -> RecordDict:
    """Write a reply to `get_parameters` anew, or refuse it unless each tensor is all 0 or all 1.

    Of no other model can a site tell that it holds nothing of the patients.
    """
    given = compat.recorddict_to_getparametersres(content, keep_input=True).parameters
    blank = {}
    for name, tensor in from_parameters(given).items():
        blank[name] = np.full_like(tensor, tensor.any())
        if not np.array_equal(tensor, blank[name]):
            detail = (
                "get_parameters returned a model that could have been learnt here. Give the "
                "strategy initial_parameters, or allow 'get_parameters' by name at this site"
            )
            raise Refusal("not-allowed", detail)
    reply = GetParametersRes(Status(Code.OK, "Success"), to_parameters(blank))
    return compat.getparametersres_to_recorddict(reply, keep_input=True)


class _EitherApi(RecordDict):
    """Records that a NumPyClient finds under its own names.

    A mod cannot tell which kind of app it wraps. The legacy names answer only when asked for,
    so an `@app.train` function, or a mod that counts the records, sees just what was sent.
    """

    def __init__(self, records: RecordDict, aliases: Mapping[str, str]) -> None:
        super().__init__(dict(records))
        self.aliases = aliases

    @property
    def array_records(self) -> Any:
        return _Aliased(super().array_records, self.aliases, ArrayRecord)

    @property
    def config_records(self) -> Any:
        return _Aliased(super().config_records, self.aliases, ConfigRecord)


class _Aliased(MutableMapping[str, Any]):
    def __init__(
        self,
        records: MutableMapping[str, Any],
        aliases: Mapping[str, str],
        empty: Callable[[], Any],
    ) -> None:
        self._records, self._aliases, self._empty = records, aliases, empty

    def __getitem__(self, name: str) -> Any:
        if name in self._records or name not in self._aliases:
            return self._records[name]
        return self._records.get(self._aliases[name], self._empty())

    def __contains__(self, name: object) -> bool:
        return name in self._records

    def __setitem__(self, name: str, record: Any) -> None:
        self._records[name] = record

    def __delitem__(self, name: str) -> None:
        del self._records[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)
