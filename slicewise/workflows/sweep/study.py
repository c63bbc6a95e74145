"""An Optuna study that workers share: they keep to one budget, and redo a dead worker's trial."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import optuna
import pandas as pd
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from slicewise.workflows.sweep.folder import SweepFolder
from slicewise.workflows.sweep.plan import GOALS, Plan
from slicewise.workflows.sweep.storage import Storage
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

# Trains with some settings, and returns the validation scores.
Evaluate = Callable[[optuna.Trial, dict[str, Any]], dict[str, float]]

_POLL_SECONDS = 0.5
# A worker signs its trial at once, and a trial has no heartbeat until then.
_UNSIGNED_SECONDS = 30


class _Surplus(Exception):
    """Another worker took the last place in the budget at the same moment."""


@dataclass(frozen=True)
class Search:
    """All that a worker needs to join a sweep of `budget` trials."""

    plan: Plan
    study_name: str
    budget: int
    storage: Storage
    folder: SweepFolder

    @contextmanager
    def join(self) -> Iterator["Study"]:
        def on_stale(_: optuna.Study, trial: FrozenTrial) -> None:
            study.redo(trial)

        with _quiet_optuna(), self.storage.connect(heartbeat_stale_trial_callback=on_stale) as base:
            study = Study(self, base)
            yield study


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Study:
    """One worker's hold on the study.

    Optuna marks an interrupted trial as failed too. Only one with an `error` uses up the budget.
    """

    def __init__(self, search: Search, database: optuna.storages.RDBStorage) -> None:
        self.search, self.plan, self._database = search, search.plan, database
        self._unsigned_since: dict[int, float] = {}
        self._study = optuna.create_study(
            storage=database,
            study_name=search.study_name,
            direction=GOALS[self.plan.metric],
            sampler=self._grid() if self.plan.method == "grid" else None,
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3),
            load_if_exists=True,
        )

    def _grid(self) -> optuna.samplers.GridSampler:
        choices = {key: each.choices for key, each in self.plan.parameters.items()}
        return optuna.samplers.GridSampler(choices, seed=0)

    def counted(self) -> list[FrozenTrial]:
        """The trials that use up the budget, running or not."""
        return [
            trial
            for trial in self._study.get_trials(deepcopy=False)
            if trial.state not in (TrialState.WAITING, TrialState.FAIL)
            or "error" in trial.user_attrs
        ]

    def work(self, evaluate: Evaluate) -> None:
        """Run trials until the budget is spent and every worker's last trial is over."""
        with self.search.folder.as_worker() as name:
            while True:
                self._bury_the_dead()
                trials = self.counted()
                if len(trials) < self.search.budget:
                    self._run_next(name, evaluate)
                elif any(trial.state == TrialState.RUNNING for trial in trials):
                    time.sleep(_POLL_SECONDS)
                else:
                    return

    def _run_next(self, worker: str, evaluate: Evaluate) -> None:
        asked: list[optuna.Trial] = []

        def objective(trial: optuna.Trial) -> float:
            asked.append(trial)
            return self._run(trial, worker, evaluate)

        try:
            self._study.optimize(objective, 1, catch=_Surplus)
        except (UpdateFinishedTrialError, ValueError):
            # Optuna refuses the result of a trial that another worker has given up for dead.
            if not (asked and self._study.trials[asked[0].number].state == TrialState.FAIL):
                raise
            logger.warning("This worker fell silent for too long, so another redoes its trial.")

    def _run(self, trial: optuna.Trial, worker: str, evaluate: Evaluate) -> float:
        trial.set_user_attr("worker", worker)
        place = sum(other.number < trial.number for other in self.counted())
        settings = self._suggest(trial, place)
        trial.set_user_attr("settings", settings)
        if place >= self.search.budget:
            self._enqueue(trial)
            raise _Surplus
        title, started = f"Trial {trial.number} ({place + 1}/{self.search.budget})", time.time()
        try:
            scores = evaluate(trial, settings)
        except optuna.TrialPruned:
            logger.info("%s: pruned", title)
            raise
        except Exception as error:  # Whatever it was, the other trials still run.
            known = isinstance(error, SlicewiseError)
            reason = self.search.storage.censor(str(error) if known else repr(error))
            trial.set_user_attr("error", reason)
            logger.error("%s failed: %s", title, reason)
            # The sampler learns from pruned trials, but would go back to failed ones for ever.
            raise optuna.TrialPruned from None
        except (KeyboardInterrupt, SystemExit):
            self._enqueue(trial)
            raise
        finally:
            trial.set_user_attr("seconds", time.time() - started)
        trial.set_user_attr("scores", scores)
        logger.info("%s: %s %.4f", title, self.plan.metric, scores[self.plan.metric])
        return scores[self.plan.metric]

    def _suggest(self, trial: optuna.Trial, place: int) -> dict[str, Any]:
        if self.plan.method != "grid":
            # One seed for all would make each new worker, and each resumption, repeat the first.
            seed = int(digest(f"{self.plan.config['seed_everything']} {place}")[:8], 16)
            is_bayes = self.plan.method == "bayes"
            sampler = optuna.samplers.TPESampler if is_bayes else optuna.samplers.RandomSampler
            self._study.sampler = sampler(seed=seed)
        return {key: each.suggest(trial, key) for key, each in self.plan.parameters.items()}

    def _bury_the_dead(self) -> None:
        optuna.storages.fail_stale_trials(self._study)
        study_id = self._database.get_study_id_from_name(self.search.study_name)
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if self._is_abandoned(trial):
                key = self._database.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                with suppress(UpdateFinishedTrialError):
                    if self._database.set_trial_state_values(key, TrialState.FAIL):
                        self.redo(trial)

    def _is_abandoned(self, trial: FrozenTrial) -> bool:
        if "worker" in trial.user_attrs:
            return self.search.folder.has_ended(trial.user_attrs["worker"])
        since = self._unsigned_since.setdefault(trial.number, time.monotonic())
        return time.monotonic() - since > _UNSIGNED_SECONDS

    def redo(self, dead: FrozenTrial) -> None:
        """Queue a dead worker's trial again, unless it looks like the cause of death."""
        deaths = dead.user_attrs.get("deaths", 0) + 1
        if "settings" not in dead.user_attrs or "error" in dead.user_attrs:
            return
        if deaths < 3:
            logger.info("Trial %d was cut short, and will run again.", dead.number)
            return self._enqueue(dead, deaths)
        error = "Its process was killed three times; it may need too much memory."
        attributes = {"settings": dead.user_attrs["settings"], "error": error}
        self._study.add_trial(optuna.create_trial(state=TrialState.FAIL, user_attrs=attributes))

    def _enqueue(self, trial: optuna.Trial | FrozenTrial, deaths: int = 0) -> None:
        self._study.enqueue_trial(trial.params, {"deaths": deaths})

    def ranking(self) -> list[FrozenTrial]:
        """The finished trials, best first. Log loss, where there is one, breaks ties."""
        sign = -1 if GOALS[self.plan.metric] == "maximize" else 1

        def merit(trial: FrozenTrial) -> tuple[float, ...]:
            if trial.state != TrialState.COMPLETE:
                return (1 + ("error" in trial.user_attrs),)
            scores = trial.user_attrs["scores"]
            return 0, sign * scores[self.plan.metric], scores.get("log_loss", 0)

        return sorted((each for each in self.counted() if each.state.is_finished()), key=merit)


def _state(trial: FrozenTrial) -> str:
    return "failed" if "error" in trial.user_attrs else trial.state.name.lower()


def as_table(trials: list[FrozenTrial], plan: Plan) -> pd.DataFrame:
    """The content of trials.csv."""
    rows = [
        {"trial": trial.number, "state": _state(trial), "error": ""}
        | trial.user_attrs
        | trial.user_attrs.get("scores", {})
        | trial.user_attrs["settings"]
        for trial in trials
    ]
    columns = ["trial", "state", *plan.scores, "seconds", *plan.parameters, "error"]
    table = pd.DataFrame(rows, columns=columns, dtype=object)
    return table.astype({"trial": int} | dict.fromkeys([*plan.scores, "seconds"], float))
