"""`sweep`: search a recipe's settings on the validation part, and test the winner only."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from slicewise.runs.config import Config, ConfigSource, config_files, to_yaml
from slicewise.runs.job import Job
from slicewise.runs.opening import announce
from slicewise.runs.results import content_digest
from slicewise.runs.run_folder import RunFolder
from slicewise.runs.tasks import task_of
from slicewise.runs.tracking import Tracker
from slicewise.runs.trainers import INCIDENTAL
from slicewise.workflows.fit import fit
from slicewise.workflows.sweep.folder import SweepFolder
from slicewise.workflows.sweep.plan import GOALS, Plan
from slicewise.workflows.sweep.storage import Storage
from slicewise.workflows.sweep.study import Search, as_table
from slicewise.workflows.sweep.trials import Trials
from slicewise.workflows.sweep.workers import other_workers, placements
from slicewise_core.data.cache import digest
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import write_csv, write_text
from slicewise_core.report.sweep import write_sweep_report
from slicewise_core.specs import UnknownSetting

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    """The `trials`, best first, and the winner's `settings`, whole `config` and test `metrics`."""

    trials: pd.DataFrame
    settings: dict[str, Any]
    config: Config
    metrics: dict[str, Any]


def sweep(
    name: str | Path,
    source: str | Path | None = None,
    *,
    out: str | Path,
    trials: int = 20,
    config: ConfigSource = (),
    settings: Mapping[str, Any] | None = None,
    workers: int = 1,
    storage: str | None = None,
    overwrite: bool = False,
) -> SweepResult:
    """Write trials.csv, report.html, best.yaml and the winner's run. The same call resumes.

    Args:
        name: A shipped sweep's name or a YAML file.
        source: A folder or a manifest.
        out: The sweep's folder.
        trials: How many trials the study should hold, counting earlier ones and other workers'.
        config: Overlays on the sweep's recipe.
        settings: Dotted keys and their values. A key that is set here is not searched.
        workers: Processes on each device.
        storage: The URL of a database through which several machines share the sweep.
        overwrite: Start again, in place of the sweep that is in `out`.
    """
    if min(trials, workers) < 1:
        raise SlicewiseError("--trials and --workers must be at least 1.")
    plan, folder = Plan.read(name, config, source, settings or {}), SweepFolder(out)
    database = Storage(storage, folder.database)
    places = placements(plan.config["trainer"]) * workers
    job = Job(plan.config | {"trainer": plan.config["trainer"] | places[0]})
    folder.check([job.data.source, name, *config_files(plan.config)], overwrite)
    model = job.new_model()
    plan = plan.ranked_by(task_of(job, model).ranked_by)
    _check_keys(plan, places[0])
    if not len(job.data.split.val):
        raise SlicewiseError(
            "A sweep ranks its trials on the validation part, and there is none. "
            "Raise --data.val_fraction, or add patients."
        )
    folder.check(job.data.slices.files_read(), overwrite)
    announce(job.data.slices, job.device, len(places))
    record = job.record(model)
    identity = _identity(plan, record, job, database)
    budget = min(trials, plan.combinations) if plan.method == "grid" else trials
    search = Search(plan, f"sweep-{digest(to_yaml(identity))[:12]}", budget, database, folder)
    if not database.is_local:
        with search.join():  # A wrong URL must not cost the folder its earlier sweep.
            pass
    folder.begin(identity, overwrite)

    runner = Trials(search, job.data, places[0])
    group = job.tracking.group or search.study_name
    with search.join() as study, Tracker(job.tracking, record, folder.path, "sweep", group) as run:
        begun = len(study.counted())
        logger.info("Study %s holds %d of %d trials.", search.study_name, begun, budget)
        others = places[1 : max(budget - begun, 1)]
        if others:
            _extract_once(plan, job)
        with other_workers(search, job.data.split, others):
            study.work(runner.evaluate)
        table = as_table(study.ranking(), plan)
        run.log_table("leaderboard", table.drop(columns="error"))  # Errors can name files.
        with folder.alone():
            return _finish(table, runner, group)


def _check_keys(plan: Plan, placement: Config) -> None:
    """Refuse a misspelt key at once. A bad value is left to fail its own trial."""
    config = plan.config_with({key: each.example() for key, each in plan.parameters.items()})
    try:
        Job(config | {"trainer": config["trainer"] | placement}).new_model()
    except UnknownSetting as error:
        raise SlicewiseError(f"A parameter of the sweep names no setting. {error}") from error
    except Exception:
        return


def _identity(plan: Plan, record: Config, job: Job, storage: Storage) -> dict[str, str]:
    """Digests of all that decides a trial's score. Sweeps that agree in all are one study."""
    parts = {
        "search": [plan.method, plan.metric, {k: asdict(v) for k, v in plan.parameters.items()}],
        "model": record["model"],
        "optimizer": [record.get("optimizer"), record.get("lr_scheduler")],
        "seed": job.seed,
        "trainer": {key: item for key, item in record["trainer"].items() if key not in INCIDENTAL},
        "data section": record["data"] | {"source": None},
        "content of the data": content_digest(job.data.slices),
        "split": job.data.parts().tolist(),
        "kind of storage": storage.is_local,
    }
    return {
        name: digest(json.dumps(part, sort_keys=True, default=str))[:16]
        for name, part in parts.items()
    }


def _extract_once(plan: Plan, job: Job) -> None:
    """Fill the feature cache, or else every worker would compute the same features at once."""
    if not any("extractor" in key or key.startswith("data.") for key in plan.parameters):
        job.extract_frozen_features()


def _finish(table: pd.DataFrame, runner: Trials, group: str) -> SweepResult:
    plan, folder, best = runner.plan, runner.search.folder, table.iloc[0]
    write_csv(folder.path / "trials.csv", table)
    if best["state"] != "complete":
        for stale in ("best.yaml", "report.html"):  # Those of a sweep that this one overwrote.
            (folder.path / stale).unlink(missing_ok=True)
        raise SlicewiseError(
            f"No trial finished; see {folder.path / 'trials.csv'}. The last said: "
            f"{table['error'].iloc[-1]}\nMend that, then raise --trials or add --overwrite."
        )
    settings = {key: best[key] for key in plan.parameters}
    config = _winning_config(runner, settings)
    write_text(folder.path / "best.yaml", to_yaml(config))

    number, tested, run = int(best["trial"]), folder.tested(), folder.path / "best"
    notes = _notes(plan, len(set(tested) - {number}))
    if tested[-1:] == [number] and (run / "metrics.json").exists():
        metrics = RunFolder(run, "fit", overwrite=False).metrics()
    else:
        logger.info("Training the winner, trial %d.", number)
        metrics = fit(config, out=run, settings={"wandb.group": group}, overwrite=True, notes=notes)
        folder.add_tested(number)
    write_sweep_report(
        folder.path / "report.html",
        title=plan.name,
        trials=table,
        metric=plan.metric,
        scores=plan.scores,
        lower_is_better=GOALS[plan.metric] == "minimize",
        log_scales={key: each.log for key, each in plan.parameters.items()},
        winner=metrics,
        notes=[*notes, *runner.data.split.warnings],
    )
    return SweepResult(table, settings, config, metrics)


def _winning_config(runner: Trials, settings: dict[str, Any]) -> Config:
    """A config with which `fit` repeats the trial, on the sweep's own split."""
    job, base = runner.job_for(settings), runner.plan.config
    config = job.record(job.new_model())
    if any(job.given[section] != base[section] for section in ("seed_everything", "data")):
        # `fit` would draw another test part, out of slices that the sweep has used.
        manifest = runner.search.folder.path.absolute() / "best-split.csv"
        rows = job.data.slices.table.assign(path=lambda t: t["file"], split=job.data.parts())
        columns = ["path", "slice", "label", "subject", "mask", "split"]
        write_csv(manifest, rows.loc[rows["split"] != "dropped", columns])
        config["data"] |= {"source": str(manifest), "columns": {}, "subject_pattern": None}
    return config


def _notes(plan: Plan, earlier_winners: int) -> list[str]:
    notes = ["A sweep chose these settings on the validation part; no trial saw the test part."]
    if earlier_winners:
        notes.append(
            f"Earlier winners of this sweep that were scored on the same test part: "
            f"{earlier_winners}. Report the last score, not the best."
        )
    cap = plan.config["trainer"].get("max_epochs")
    if cap not in (None, -1) and any("epochs" in key for key in plan.parameters):
        notes.append(f"max_epochs capped every stage at {cap}, whatever epochs a trial drew.")
    return notes
