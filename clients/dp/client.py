"""`DPClient`: a Flower client that trains a torch model with DP-SGD."""

from collections.abc import Collection
from typing import Any

import torch
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from numpy.typing import ArrayLike
from torch import Tensor, nn

from flower_secure.clients.dp.budget import Budget
from flower_secure.clients.dp.budget_settings import BudgetSettings
from flower_secure.clients.dp.calling import tensors_in
from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.clipping import MOST_ROWS, Clipper
from flower_secure.clients.dp.descent import (
    Descent,
    MakesOptimizer,
    MakesScheduler,
    OptimizerDescent,
)
from flower_secure.clients.dp.device import choose_device, withheld_errors
from flower_secure.clients.dp.evaluation import Scorer, charge_evaluation
from flower_secure.clients.dp.head_spend import HeadAccount
from flower_secure.clients.dp.layers import check_layers
from flower_secure.clients.dp.loss import Loss, RowLoss
from flower_secure.clients.dp.pool import RoundLimit
from flower_secure.clients.dp.randomness import fresh_generators
from flower_secure.clients.dp.reading import Features, read_table
from flower_secure.clients.dp.rows import Rows
from flower_secure.clients.dp.shared_noise import (
    as_descent,
    require_no_terms,
    require_same_order,
    require_terms,
)
from flower_secure.clients.dp.step import Sampling, train_round
from flower_secure.clients.dp.trained import trainable
from flower_secure.clients.dp.weights import Weights
from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.terms import MODES
from flower_secure.setting_checks import require_choice, require_count, require_positive
from flower_secure.sums import handoff
from flower_secure.sums.gate import Noised
from flower_secure.sums.task import Result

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
        The budget of the whole run, for each row, or each patient if `patients` is given.
    rounds
        How many times `fit` may be called in the run. A further call is refused.
    noise
        "local": the client adds the noise. "distributed" or "central": `fit` hands one clipped
        gradient sum to `secure_mod`, if the strategy's noise is of that mode, has this
        `sample_rate` and `clipping_norm`, and keeps to `epsilon` and `delta`. `rounds`,
        `schedule`, `steps_per_round`, `learning_rate` and `public_size` then have no effect.
    schedule
        "constant", "rising" or "falling" noise over the rounds, for the same ε.
    steps_per_round
        The steps of DP-SGD in one `fit`.
    sample_rate
        The chance that a row or patient is in a step's batch.
    clipping_norm
        The most that one row or patient adds to a gradient sum.
    learning_rate
        The step size, applied to the noised sum over the expected size of a batch. If it is
        given, it replaces the optimiser's own.
    loss
        A torch loss, or a function of outputs and labels that gives a value for each row. By
        default `BCEWithLogitsLoss` for one output and `CrossEntropyLoss` for more.
    patients
        Each row's patient id. Needed whenever a patient can have several rows.
    max_rounds_per_patient
        The rounds that a patient may be in the training pool, sampled or not, over all runs
        that set a limit. It needs `patients` and a ledger.
    public_size
        The number of rows (of patients, with `patients`), or a round figure near it, that anyone
        may know. It is the site's weight and sets the divisor. By default the true number is
        noised once, which is charged to ε. A divisor that proves far too low is corrected.
    held_out
        Features and labels for `evaluate`, and with `patients` their ids. They are not covered by
        ε, unless the site's `dp-evaluate` is "noised".
    personal
        Names of layers that stay at this site, as `PersonalHead` describes. They are clipped and
        noised in the same step as the rest. It needs local noise.
    device
        Where to train. By default a CUDA GPU if there is one.
    evaluation_epsilon, loss_bound
        Where the site's `dp-evaluate` is "noised": the budget of one evaluation a round, beside
        `epsilon` and by default half of it, and the most that a patient's loss counts for.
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
        sample_rate: float = 0.2,
        clipping_norm: float = 3.0,
        learning_rate: float = _USUAL_RATE,
        loss: Loss | None = None,
        patients: ArrayLike | Tensor | None = None,
        max_rounds_per_patient: int | None = None,
        public_size: int | None = None,
        held_out: tuple[Any, ...] | None = None,
        personal: Collection[str] = (),
        device: str | torch.device | None = None,
        evaluation_epsilon: float | None = None,
        loss_bound: float = 4.0,
        max_rows_per_patient: int = 32,
        optimizer: MakesOptimizer | None = None,
        lr_scheduler: MakesScheduler | None = None,
        trainable_only: bool = False,
        physical_batch_size: int | None = None,
    ) -> None:
        if offer := handoff.current():
            offer.has_dp_client = True
        self._plan = BudgetSettings(
            epsilon, delta, rounds, steps_per_round, sample_rate, public_size, schedule
        )
        require_choice("noise", noise, MODES)
        require_positive("clipping_norm", clipping_norm)
        require_positive("learning_rate", learning_rate)
        self._evaluation_epsilon = epsilon / 2 if evaluation_epsilon is None else evaluation_epsilon
        require_positive("evaluation_epsilon", self._evaluation_epsilon)
        require_positive("loss_bound", loss_bound)
        self._loss_bound = float(loss_bound)
        require_count("max_rows_per_patient", max_rows_per_patient)
        self._sampling = Sampling(float(sample_rate), int(max_rows_per_patient))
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
        ledger = (offer and offer.gate.rules.ledger) or Ledger.from_node_config(context.node_config)
        self._budget = Budget(self._plan, context, ledger, has_ids=patients is not None)
        self._has_ledger = ledger is not None
        self._clipping_norm = float(clipping_norm)
        self._device = choose_device(device)
        self._loss = RowLoss(loss)
        self._by_patient = patients is not None
        self._table = read_table(model, features, labels, patients)
        self._limit = (
            None
            if max_rounds_per_patient is None
            else RoundLimit(max_rounds_per_patient, ledger, patients, self._table.count)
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
        self._table.note()
        if self._noise == "local":
            return self._train_locally(parameters)
        self._hand_over_sum(parameters)
        return parameters, 1, {}

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Give the mean loss on the held-out rows and their number, or weight 0 if there are none.

        Both are exact, unless the site's `dp-evaluate` is "noised".
        """
        rows, offer = self._held_out, handoff.current()
        if offer is not None and offer.gate.rules.evaluate == "noised":
            return self._evaluate_with_noise(parameters, offer)
        if rows is None or not len(rows):
            return 0.0, 0, {}
        rows.note()
        self._weights.load(parameters)
        at_once = self._physical_batch_size or _rows_to_score(rows)
        return *Scorer(self._model, self._loss, self._device, at_once).mean_loss(rows), {}

    def _evaluate_with_noise(
        self, parameters: NDArrays, offer: handoff.Handoff
    ) -> tuple[float, int, dict[str, Scalar]]:
        rows, plan, ledger = self._held_out, self._plan, offer.gate.rules.ledger
        if rows is None or ledger is None:
            raise Refusal("no-handler", "DPClient was given no held_out rows")
        if self._by_patient and not self._held_out_by_patient:
            raise Refusal("ledger-unit", "give held_out as (features, labels, patients)")
        rows.note()
        # The check refuses a model that keeps state, by which one row could move another's loss.
        at_once = self._checked_clipper(parameters, offer, rows).rows_at_once
        multiplier, receipt = charge_evaluation(
            ledger,
            offer.gate.run,
            self._evaluation_epsilon,
            plan.delta,
            int(plan.rounds),
            self._held_out_by_patient,
            reserve=[*offer.reserved, *self._budget.rounds_ahead()],
        )
        scorer = Scorer(self._model, self._loss, self._device, at_once)
        with fresh_generators(self._device):
            loss, size = scorer.noised_loss(
                rows, self._sampling.most_rows, self._loss_bound, multiplier
            )
        offer.noised = Noised(Result(size, metrics={offer.task.loss_name: loss}), receipt)
        return loss, size, {}

    def _train_locally(self, parameters: NDArrays) -> tuple[NDArrays, int, dict[str, Scalar]]:
        plan, offer = self._plan, handoff.current()
        require_no_terms(offer)
        self._descent.require_unused()
        if offer is not None:
            offer.gate.require_noise("local", "patient")
        clipper = self._checked_clipper(parameters, offer, self._table)
        kept = self._weights.head
        head = None if kept is None else HeadAccount(kept, self._by_patient)
        if kept is not None:
            kept.require_room()
        resumes = None if offer is None else offer.task.resumes
        spending, pool = self._budget.charge_round(self._table, self._limit, resumes)
        metrics = self._budget.public_metrics(spending)
        if head is not None:
            done = spending.rounds
            head.add_round(plan.events(spending, done - 1, done), self._budget.cost)
            # A round that fails has been spent too.
            head.store(self._weights.whole())
            metrics["dp-epsilon"] = head.epsilon(plan.delta, plan.epsilon)
        with withheld_errors("training-failed"), fresh_generators(self._device):
            self._descent.resume((spending.rounds - 1) * int(plan.steps_per_round))
            size = train_round(
                clipper,
                self._descent,
                pool,
                self._sampling,
                steps=int(plan.steps_per_round),
                noise_multiplier=spending.noise_multiplier,
                size=spending.size,
            )
        self._descent.keep()
        if head is not None:
            head.store(self._weights.whole())
        weight = size if plan.public_size is None else spending.size
        if offer is not None and offer.gate.rules.ledger is not None:
            # The gate's own copy, which the app cannot change.
            result = Result(weight, self._weights.shared(), {**metrics})
            offer.noised = Noised(result, self._budget.receipt)
        return list(self._weights.shared().values()), weight, {**metrics}

    def _hand_over_sum(self, parameters: NDArrays) -> None:
        offer = require_terms(handoff.current(), self._noise, self._plan, self._clipping_norm)
        require_same_order(offer.task.model, self._weights.entries)
        offer.charge(self._by_patient)
        clipper = self._checked_clipper(parameters, offer, self._table)
        pool = self._table if self._limit is None else self._limit.admit_now(self._table)
        with withheld_errors("training-failed"), fresh_generators(self._device):
            total = clipper.clipped_sum(self._sampling.draw(pool))
        offer.clipped_sum = as_descent(self._model, self._weights.entries.values(), total)

    def _checked_clipper(
        self, parameters: NDArrays, offer: handoff.Handoff | None, rows: Rows
    ) -> Clipper:
        self._weights.load(parameters)
        if offer is not None and offer.gate.rules.ledger is not None:
            offer.note_start(self._weights.shared())
        return checked_clipper(
            self._model,
            self._loss,
            rows,
            self._clipping_norm,
            self._device,
            by_patient=self._by_patient,
            rows_at_once=self._physical_batch_size,
            has_policy=offer is not None and offer.gate.rules.pin is not None,
            has_ledger=self._has_ledger,
        )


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
