"""`DPClient`: a Flower client that trains a torch model with DP-SGD."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import torch
from flwr.app import ConfigRecord, Context
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from numpy.typing import ArrayLike
from torch import Tensor, nn

from flower_secure.averaging.releasing import planned_rounds, release_round
from flower_secure.clients.dp.budget import Budget, BudgetSettings, HeadAccount
from flower_secure.clients.dp.check import check_layers, checked_clipper
from flower_secure.clients.dp.clipping import MOST_ROWS, Clipper
from flower_secure.clients.dp.device import choose_device, fresh_generators, withheld_errors
from flower_secure.clients.dp.evaluation import Scorer
from flower_secure.clients.dp.loss import Loss, RowLoss
from flower_secure.clients.dp.metrics import Metric, PatientMetrics
from flower_secure.clients.dp.model import Weights, tensors_in, trainable
from flower_secure.clients.dp.reading import Features, read_table
from flower_secure.clients.dp.rows import Rows
from flower_secure.clients.dp.step import (
    Descent,
    MakesOptimizer,
    MakesScheduler,
    OptimizerDescent,
    Placing,
    Pool,
    RoundLimit,
    require_no_terms,
    require_same_order,
    require_terms,
    train_round,
)
from flower_secure.clients.mod_rules import read_rules
from flower_secure.errors import Refusal, SettingError
from flower_secure.models.metrics import auc_of_cells
from flower_secure.privacy.account import Events, RunAccount
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.privacy.sum_noise import MODES
from flower_secure.protocol.base import Memory
from flower_secure.setting_checks import require_choice, require_count, require_positive
from flower_secure.sums import handoff
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import AUC_HISTOGRAM, DP_SETTINGS, EVALUATE, TRAIN, Metrics
from flower_secure.sums.release import Floats, Noised, Price, Request, Sums, release
from flower_secure.sums.site import Result

_log = logging.getLogger("flwr.secure")

EXACT = "exact"
_USUAL_SAMPLE_RATE = 0.2
# An object of its own, so that a rate of 0.6 that was given can be told from the default.
_USUAL_RATE = float("0.6")
_INPUT_VALUES_TO_SCORE, _TOKENS_TO_SCORE = 1 << 22, 1 << 14


class DPClient(NumPyClient):
    """Train a model so that all rounds of a run together are (ε, δ)-differentially private.

    Build one for each message, as `client_fn` does: what has been spent lives in `context.state`,
    and in the ledger if the node config names one.

    Parameters
    ----------
    model
        Maps rows to outputs: a tensor, or a tuple, dict or dataclass that holds it. It receives
        the trained weights, and is otherwise left as it is. Frozen parts run in eval mode.
    features, labels
        All training rows: an array or tensor, a tuple or dict of those, or an indexable `Dataset`,
        whose items may bring their labels. Scale them by public constants only.
    context
        The context that Flower gave to `client_fn`.
    epsilon, delta
        The budget of all that the client releases in the run, for each patient, or for each row
        without `patients`.
    rounds
        How many times the run may call `fit` under local noise.
    noise
        "local": the client adds the noise. "distributed" or "central": `fit` hands one gradient
        sum to `secure_mod`, if the strategy's noise is of that mode, has this
        `sample_rate` and `clipping_norm`, and keeps to `epsilon` and `delta`. `schedule`,
        `steps_per_round`, `learning_rate` and `public_size` then have no effect.
    schedule
        "constant", "rising" or "falling" noise over the rounds, for the same ε.
    steps_per_round
        The steps of DP-SGD in one `fit`.
    sample_rate
        The chance that a row or patient is in a step's batch. Like `delta` and `steps_per_round`,
        it is sent in clear, so it must be a round constant and not computed from the rows.
    batch_size
        In place of `sample_rate`, under local noise: about how many rows or patients are in a
        batch, as a round constant. The rate is this over the site's public or noised size.
    clipping_norm
        The most that one row or patient adds to a gradient sum.
    learning_rate
        The step size, applied to the noised sum over the expected size of a batch. If it is
        given, it replaces the optimiser's own.
    loss
        A torch loss, or a function of outputs and labels that gives a value for each row. By
        default `BCEWithLogitsLoss` for one output and `CrossEntropyLoss` for more.
    patients
        Each row's patient id. Needed whenever a patient can have several rows, and at a site with
        a ledger unless it sets `dp-one-row-per-patient`.
    max_rounds_per_patient
        The rounds that a patient may be in the training pool, sampled or not, over all runs
        that set a limit. It needs `patients` and a ledger.
    public_size
        A round figure near the number of rows (of patients, with `patients`) that anyone may know.
        It is the site's weight and sets the divisor. By default, or if it has more than two
        significant digits, the true number is noised once, which is charged to ε. A divisor that
        proves far too low is corrected.
    held_out
        Features and labels for `evaluate`, and with `patients` their ids. Training then leaves
        room in `epsilon` for one noised evaluation a round, and needs about 10% more noise.
    personal
        Names of layers that stay at this site, as `PersonalHead` describes. They are clipped and
        noised in the same step as the rest. It needs local noise.
    device
        Where to train. By default a CUDA GPU if there is one.
    evaluation_epsilon
        A budget for the evaluations that is spent beside `epsilon`, in place of a share of it. Or
        "exact" for no noise, which a site with a ledger must allow by `dp-evaluate`.
    loss_bound
        The most that a patient's loss counts for in a noised evaluation. If many are above it, the
        evaluation is refused.
    max_rows_per_patient
        A patient with more rows brings so many, drawn afresh, to a step or a noised evaluation.
        It bounds the time that one patient can add.
    optimizer, lr_scheduler
        In place of plain SGD, under local noise: a torch optimiser or what makes one from the
        parameters, and a schedule or what makes one from that. Both step once a step.
    trainable_only
        Whether only the trainable weights travel. The global model is then `trainable_part(model)`.
    physical_batch_size
        About how many rows go through the model at once. By default, as many as fit in about 1 GB.
    metrics
        What `evaluate` gives beside the loss: "accuracy", "dice", "auc", or a function of one
        patient's logits and labels that gives values from 0 to 1.
    evaluations
        How many noised evaluations the run may have, by default `rounds`. Fewer have less noise.

    Raises
    ------
    SettingError
        If a setting is outside what is allowed.
    Refusal
        If the data or the model cannot be trained on safely. The detail gives the fix.
    """

    def __init__(
        self,
        model: nn.Module,
        features: Features,
        labels: ArrayLike | Tensor | None = None,
        *,
        context: Context,
        epsilon: float,
        rounds: int,
        delta: float = 1e-5,
        noise: str = "local",
        schedule: str = "constant",
        steps_per_round: int = 5,
        sample_rate: float = _USUAL_SAMPLE_RATE,
        clipping_norm: float = 3.0,
        learning_rate: float = _USUAL_RATE,
        loss: Loss | None = None,
        patients: ArrayLike | Tensor | None = None,
        max_rounds_per_patient: int | None = None,
        public_size: int | None = None,
        held_out: tuple[Any, ...] | None = None,
        personal: Collection[str] = (),
        device: str | torch.device | None = None,
        evaluation_epsilon: float | Literal["exact"] | None = None,
        loss_bound: float = 4.0,
        max_rows_per_patient: int = 32,
        optimizer: MakesOptimizer | None = None,
        lr_scheduler: MakesScheduler | None = None,
        trainable_only: bool = False,
        physical_batch_size: int | None = None,
        batch_size: int | None = None,
        metrics: Sequence[str | Metric] = (),
        evaluations: int | None = None,
    ) -> None:
        if offer := handoff.current():
            offer.has_dp_client = True
        self._plan = BudgetSettings(
            epsilon, delta, rounds, steps_per_round, sample_rate, public_size, schedule, batch_size
        )
        require_choice("noise", noise, MODES)
        of_steps = ["sample_rate", "batch_size", "steps_per_round"]
        self._plan.require_round("delta", *of_steps * (noise == "local"))
        if batch_size is not None and (noise != "local" or sample_rate != _USUAL_SAMPLE_RATE):
            raise SettingError("batch_size", batch_size, "given in place of a local sample_rate")
        require_positive("clipping_norm", clipping_norm)
        require_positive("learning_rate", learning_rate)
        if evaluation_epsilon not in (None, EXACT):
            require_positive("evaluation_epsilon", evaluation_epsilon)
        self._evaluation_epsilon = evaluation_epsilon
        self._evaluations = rounds if evaluations is None else evaluations
        require_count("evaluations", self._evaluations)
        self._metrics = PatientMetrics.of(metrics)
        require_positive("loss_bound", loss_bound)
        self._loss_bound = float(loss_bound)
        require_count("max_rows_per_patient", max_rows_per_patient)
        self._most_rows = int(max_rows_per_patient)
        if not isinstance(context, Context):
            raise SettingError("context", type(context).__name__, "the node's flwr Context")
        check_layers(model)
        self._model = model
        self._noise = noise
        if personal and noise != "local":
            raise SettingError("noise", noise, "'local' with personal layers")
        if (optimizer or lr_scheduler) and noise != "local":
            allowed = "'local' with an optimiser. The coordinator's PatientNoise takes a momentum"
            raise SettingError("noise", noise, allowed)
        if physical_batch_size is not None:
            require_count("physical_batch_size", physical_batch_size)
        self._physical_batch_size = physical_batch_size
        self._descent = _descent(model, learning_rate, optimizer, lr_scheduler, context)
        self._weights = Weights(model, personal, context, trainable_only)
        self._context = context
        has_ledger = self._gate().rules.ledger is not None
        self._clipping_norm = float(clipping_norm)
        self._device = choose_device(device)
        self._loss = RowLoss(loss)
        self._by_patient = patients is not None
        self._table = read_table(model, features, labels, patients)
        self._limit = (
            None
            if max_rounds_per_patient is None
            else RoundLimit(max_rounds_per_patient, has_ledger, patients, self._table.count)
        )
        if not isinstance(held_out, tuple | list | None):
            held_out = (held_out,)
        self._held_out = None if held_out is None else read_table(model, *held_out)
        self._held_out_by_patient = (
            held_out is not None and len(held_out) > 2 and held_out[2] is not None
        )

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        """Give copies of the model's shared arrays, in `state_dict` order."""
        return list(self._weights.shared().values())

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Train one round. `config` is the coordinator's, and is ignored.

        Returns
        -------
        tuple
            The new arrays, the site's public size, and its DP settings with the ε spent so far.
            Under distributed or central noise: the arrays as they came, 1, and no metrics.
        """
        if self._noise == "local":
            return self._train_locally(parameters)
        self._take_shared_step(parameters)
        return parameters, 1, {}

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Give the held-out patients' mean loss and their number, or weight 0 without `held_out`.

        Both are noised, as are the `metrics`, which come with the run's ε so far. An exact
        evaluation, which must be asked for, gives means over the rows. `secure_mod` takes the AUC's
        histogram into the sum by itself.
        """
        rows, gate, offer = self._held_out, self._gate(), handoff.current()
        if gate.rules.evaluate == "refuse":
            gate.require_allowed("evaluation")
        if not self._is_exact(gate) and rows is not None:
            return self._evaluate_with_noise(parameters, rows, gate)
        if gate.rules.ledger is not None and gate.rules.evaluate == "noised":
            raise Refusal("no-handler", "DPClient was given no held_out rows")
        if rows is None or not len(rows):
            return 0.0, 0, {}
        if offer is None:
            auc = [AUC_HISTOGRAM] * self._metrics.has_auc
            gate.let_out("evaluation", ["loss", *self._metrics.functions, *auc])
        rows.note()
        self._weights.load(parameters)
        at_once = self._physical_batch_size or _rows_to_score(rows)
        wanted = replace(self._metrics, is_exact=True)
        scorer = Scorer(self._model, self._loss, self._device, at_once, wanted)
        scorer.check_metrics(rows)
        loss, count, metrics = scorer.exact(rows)
        return loss, count, _for_app(metrics, offer)

    def _evaluate_with_noise(
        self, parameters: NDArrays, rows: Rows, gate: Gate
    ) -> tuple[float, int, dict[str, Scalar]]:
        if self._by_patient and not self._held_out_by_patient:
            raise Refusal("no-patient-ids", "give held_out as (features, labels, patients)")
        budget, offer = self._budget(gate), handoff.current()
        if offer is not None and offer.task.purpose == TRAIN:
            offer = None  # It is for the app alone, and must not take the update's place.
        # The check refuses a model that keeps state, by which one row could move another's loss.
        at_once = self._checked_clipper(parameters, gate, offer, rows).rows_at_once
        scorer = Scorer(self._model, self._loss, self._device, at_once, self._metrics)
        scorer.check_metrics(rows)

        def compute(sums: Sums) -> Result:
            rows.note()
            with fresh_generators(self._device):
                loss, size, metrics = scorer.noised(
                    sums, rows, self._most_rows, self._loss_bound, alone=gate.rules.pin is not None
                )
            name = "loss" if offer is None else offer.task.loss_name
            return Result(size, metrics={name: loss, **metrics, **self._spent(sums.spent)})

        request = Request(EVALUATE, budget.evaluation_price, self._held_out_by_patient)
        result = _hand_over(offer, release(gate, request, compute))
        (_, loss), *others = result.metrics.items()
        return cast(float, loss), int(result.weight), _for_app(dict(others), offer)

    def _train_locally(self, parameters: NDArrays) -> tuple[NDArrays, int, dict[str, Scalar]]:
        plan, gate, offer = self._plan, self._gate(), handoff.current()
        require_no_terms(offer)
        self._descent.require_unused()
        gate.require_noise("local", "patient")
        gate.require_patients(self._by_patient)
        clipper = self._checked_clipper(parameters, gate, offer, self._table)
        budget = self._budget(gate)
        pool, kept = Pool(self._table, self._most_rows, self._limit), self._weights.head
        head = None if kept is None else HeadAccount(kept, self._by_patient)
        if kept is not None:
            kept.require_room()
        spending = budget.begun()
        size = spending.size if spending else plan.stated_size or self._noised_size(budget, pool)

        def price(run: RunAccount) -> Price:
            nonlocal spending
            pool.admit(run.account)
            price, spending = budget.round_price(run, size)
            return price

        def compute(sums: Sums) -> Result:
            assert spending is not None
            (event,) = sums.paid
            self._table.note()
            if head is not None:
                head.add_round([*plan.count() * (spending.rounds == 1), event], sums.spent)
                # A round that fails has been spent too.
                head.store(self._weights.whole())
            with withheld_errors("training-failed"), fresh_generators(self._device):
                self._descent.resume((spending.rounds - 1) * event.steps)
                divisor = train_round(sums, clipper, self._descent, pool, size)
            self._descent.keep()
            metrics: Metrics = {
                **self._spent(sums.spent),
                "dp-noise-multiplier": event.noise_multiplier,
                "dp-sample-rate": event.sample_rate,
                "dp-steps": spending.rounds * event.steps,
            }
            if head is not None:
                head.store(self._weights.whole())
                metrics["dp-epsilon"] = head.epsilon(plan.delta, plan.epsilon)
            # The gate's own copy, which the app cannot change.
            tensors = {} if gate.rules.ledger is None else self._weights.shared()
            return Result(plan.stated_size or divisor, tensors, metrics)

        result = _hand_over(offer, release(gate, Request(TRAIN, price, self._by_patient), compute))
        return list(self._weights.shared().values()), int(result.weight), _dp_settings(result)

    def _noised_size(self, budget: Budget, pool: Pool) -> int:
        if self._plan.public_size is not None:
            _log.warning("public_size could be an exact count, so a noised one takes its place.")

        def price(run: RunAccount) -> Price:
            pool.admit(run.account)
            return budget.count_price(run)

        def compute(sums: Sums) -> bytes:
            # A count that was paid for and then killed is not priced again.
            with budget.gate.account() as run:
                pool.admit(run.account)
            # A size that noise has taken to nearly zero would blow up the step.
            size = max(pool.noised_size(sums), sums.paid[0].noise_multiplier, 1)
            return round(size).to_bytes(8)

        request = Request(TRAIN, price, self._by_patient, occasion=budget.count_occasion)
        return int.from_bytes(release(budget.gate, request, compute).value)

    def _take_shared_step(self, parameters: NDArrays) -> None:
        offer = require_terms(handoff.current(), self._noise, self._plan, self._clipping_norm)
        require_same_order(offer.task.model, self._weights.entries)
        clipper = self._checked_clipper(parameters, offer.gate, offer, self._table)
        placing = Placing(self._model, self._weights.entries.values(), offer.task.model)
        pool, budget = Pool(self._table, self._most_rows, self._limit), self._budget(offer.gate)
        assert offer.terms is not None
        weight = budget.shared_weight(planned_rounds(offer.terms, offer.gate.memory))

        def also(run: RunAccount, planned: Events) -> None:
            budget.check_shared_round(run, planned)
            pool.admit(run.account)

        def draw(sums: Sums) -> Floats:
            self._table.note()
            with withheld_errors("training-failed"), fresh_generators(self._device):
                return pool.noised_sum(sums, clipper, placing, weight)

        offer.noised = release_round(offer, draw, placing.trained, self._by_patient, weight, also)

    def _gate(self) -> Gate:
        """Return the mod's gate, or without the mod one that remembers in `context.state`."""
        if (offer := handoff.current()) is not None:
            return offer.gate
        context = self._context
        # Flower carries the state over to the next run of a series.
        memory = context.state.setdefault(f"flower-secure.dp.{context.run_id}", ConfigRecord())
        return Gate(read_rules(context).site, context.run_id, cast(Memory, memory))

    def _is_exact(self, gate: Gate) -> bool:
        """Exact figures need the word of the site, or of its app where it has no ledger."""
        if self._evaluation_epsilon is None:
            return gate.rules.evaluate == "exact"
        is_allowed = gate.rules.ledger is None or gate.rules.evaluate == "exact"
        return self._evaluation_epsilon == EXACT and is_allowed

    def _budget(self, gate: Gate) -> Budget:
        is_noised = gate.rules.evaluate != "refuse" and not self._is_exact(gate)
        own = None if self._evaluation_epsilon in (None, EXACT) else float(self._evaluation_epsilon)
        evaluates = is_noised and self._held_out is not None
        return Budget(self._plan, gate, self._context.run_id, evaluates, own, self._evaluations)

    def _spent(self, events: Events) -> Metrics:
        delta = float(self._plan.delta)
        return {"dp-epsilon": spent_epsilon(events, delta), "dp-delta": delta}

    def _checked_clipper(
        self, parameters: NDArrays, gate: Gate, offer: handoff.Handoff | None, rows: Rows
    ) -> Clipper:
        self._weights.load(parameters)
        if offer is not None and gate.rules.ledger is not None:
            offer.note_start(self._weights.shared())
        return checked_clipper(
            self._model,
            self._loss,
            rows,
            self._clipping_norm,
            self._device,
            rows_at_once=self._physical_batch_size,
            has_policy=gate.rules.pin is not None,
            has_ledger=gate.rules.ledger is not None,
        )


def _hand_over(offer: handoff.Handoff | None, noised: Noised[Result]) -> Result:
    if offer is not None:
        offer.noised = noised
    return noised.value


def _for_app(metrics: Metrics, offer: handoff.Handoff | None) -> dict[str, Scalar]:
    """Give an AUC's histogram to the mod, or where there is none read the site's own AUC."""
    if isinstance(cells := metrics.pop(AUC_HISTOGRAM, None), list):
        if offer is None:
            metrics |= auc_of_cells(cells)
        else:
            offer.histogram = {AUC_HISTOGRAM: cells}
    return cast(dict[str, Scalar], metrics)


def _dp_settings(result: Result) -> dict[str, Scalar]:
    return {name: cast(float, x) for name, x in result.metrics.items() if name in DP_SETTINGS}


def _descent(
    model: nn.Module,
    rate: float,
    optimizer: MakesOptimizer | None,
    scheduler: MakesScheduler | None,
    context: Context,
) -> Descent:
    parameters = list(trainable(model).values())
    if optimizer is None and scheduler is None:
        return Descent(parameters, float(rate))
    given = None if rate is _USUAL_RATE and optimizer is not None else float(rate)
    return OptimizerDescent(parameters, given, optimizer or torch.optim.SGD, scheduler, context)


def _rows_to_score(rows: Rows) -> int:
    first = tensors_in(rows.example().features)[0]
    most = _INPUT_VALUES_TO_SCORE if first.is_floating_point() else _TOKENS_TO_SCORE
    return max(1, min(MOST_ROWS, most // max(1, first.shape[1:].numel())))
