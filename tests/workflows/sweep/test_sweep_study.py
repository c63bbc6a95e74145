"""The study's bookkeeping, with a formula in place of training."""

from dataclasses import replace

import optuna
import pytest
from optuna.trial import TrialState

from slicewise.workflows.sweep import storage as sweep_storage
from slicewise.workflows.sweep import study as sweep_study
from slicewise.workflows.sweep.folder import SweepFolder
from slicewise.workflows.sweep.plan import Parameter, Plan
from slicewise.workflows.sweep.storage import Storage
from slicewise.workflows.sweep.study import Search, as_table
from slicewise_core.errors import SlicewiseError

pytestmark = pytest.mark.filterwarnings("ignore:Heartbeat of storage")


def new_search(path, budget=4, method="bayes", metric="accuracy", x=None):
    parameters = {"x": Parameter.parse(x or {"min": 0.0, "max": 1.0})}
    folder = SweepFolder(path)
    folder.begin({}, overwrite=False)
    plan = Plan("test", {"seed_everything": 0}, parameters, method, metric)
    return Search(plan, "study", budget, Storage(None, folder.database), folder)


def formula(trial, settings):
    return {"accuracy": min(settings["x"], 2), "balanced_accuracy": 0, "log_loss": -settings["x"]}


def run(search, evaluate=formula):
    with search.join() as study:
        study.work(evaluate)
        return as_table(study.ranking(), search.plan)


def leave_running(search, **attributes):
    """Start a trial as a worker does, and walk away from it."""
    with search.join() as study:
        trial = study._study.ask()
        x = search.plan.parameters["x"].suggest(trial, "x")
        for name, value in ({"settings": {"x": x}} | attributes).items():
            trial.set_user_attr(name, value)
    return x


def ended_worker(search):
    with search.folder.as_worker() as name:
        assert not search.folder.has_ended(name)
    return name


def test_an_interrupted_sweep_tries_what_an_unbroken_one_does(tmp_path):
    def interrupt(trial, settings):
        if trial.number == 2:
            raise KeyboardInterrupt
        return formula(trial, settings)

    search = new_search(tmp_path / "odd {name}?%20", 12)
    with pytest.raises(KeyboardInterrupt):
        run(search, interrupt)
    resumed, unbroken = run(search), run(new_search(tmp_path / "unbroken", 12))
    assert resumed["x"].tolist() == unbroken["x"].tolist()
    assert resumed["x"].nunique() == 12


@pytest.mark.parametrize("metric", ["accuracy", "log_loss"])
def test_a_grid_is_covered_once_and_log_loss_breaks_ties(tmp_path, metric):
    search = new_search(tmp_path, 4, "grid", metric, {"values": [1, 2, 3, 4]})
    leave_running(search, worker=ended_worker(search))
    assert run(search)["x"].tolist() == [4, 3, 2, 1]


def test_a_trial_that_keeps_killing_its_worker_fails(tmp_path):
    search = new_search(tmp_path, 2)
    x = leave_running(search, worker=ended_worker(search), deaths=2)
    table = run(search)
    assert table["state"].tolist() == ["complete", "failed"]
    assert table["x"][1] == x
    assert "killed" in table["error"][1]


def test_a_trial_that_no_worker_signed_is_not_awaited_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_study, "_UNSIGNED_SECONDS", 0)
    search = new_search(tmp_path, 1)
    leave_running(search)
    assert run(search)["state"].tolist() == ["complete"]


def test_a_silent_worker_on_another_machine_loses_its_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_storage, "GRACE_SECONDS", 1)
    here = new_search(tmp_path / "here", 1)
    there = replace(new_search(tmp_path / "there", 1), storage=here.storage)
    tried = []

    def stall(trial, settings):
        tried.extend([settings["x"], *run(there)["x"]])
        return formula(trial, settings)

    table = run(here, stall)
    assert table["trial"].tolist() == [1]
    assert tried == [table["x"][0]] * 2


def test_workers_that_race_for_the_last_place_keep_to_the_budget(tmp_path):
    search = new_search(tmp_path, 1)
    run(search)
    with search.join() as study:
        study._run_next("late", lambda *_: pytest.fail("The budget is spent."))
        assert [trial.state for trial in study.counted()] == [TrialState.COMPLETE]


def test_pruned_and_failed_trials_count_but_never_win(tmp_path):
    def evaluate(trial, settings):
        if trial.number == 0:
            trial.report(99, 5)
            raise optuna.TrialPruned
        if trial.number == 1:
            raise MemoryError
        return formula(trial, settings)

    table = run(new_search(tmp_path, 3), evaluate)
    assert table["state"].tolist() == ["complete", "pruned", "failed"]
    assert table["error"].tolist() == ["", "", "MemoryError()"]


def test_a_folder_is_not_overwritten_under_a_live_worker(tmp_path):
    folder = new_search(tmp_path).folder
    with folder.as_worker(), pytest.raises(SlicewiseError, match="at work"):
        folder.begin({}, overwrite=True)


def test_a_damaged_database_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_storage.time, "sleep", lambda _: None)
    search = new_search(tmp_path)
    search.folder.database.write_bytes(b"not a database" * 100)
    with pytest.raises(SlicewiseError, match=r"study\.db.*not a database"):
        run(search)


@pytest.mark.parametrize(
    "url", ["me:sesame", "postgresql://me:sesame/db", "postgresql://me:open@sesame@127.0.0.1/db"]
)
def test_a_malformed_url_is_refused_and_not_repeated(tmp_path, url):
    with pytest.raises(SlicewiseError, match="takes a URL") as caught:
        Storage(url, tmp_path)
    assert "sesame" not in str(caught.value)
    assert caught.value.__context__ is None


def test_every_spelling_of_the_password_is_censored(tmp_path):
    storage = Storage("postgresql://me:a%40b@127.0.0.1/db?password=other", tmp_path)
    assert storage.censor("a@b a%40b other") == "*** *** ***"


def test_the_search_turns_away_from_settings_that_fail(tmp_path):
    def evaluate(trial, settings):
        return formula(trial, {"x": 1 / settings["x"]})

    table = run(new_search(tmp_path, 18, x={"values": [0, 1]}), evaluate).sort_values("trial")
    assert "failed" in set(table["state"][:10])
    assert set(table["state"][10:]) == {"complete"}
