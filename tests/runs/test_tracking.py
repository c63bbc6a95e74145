"""W&B's real client, offline, with its logs read back."""

import copy
import json
import select
import socket
import struct
from types import SimpleNamespace

import pandas as pd
import pytest
import wandb
import yaml
from lightning.pytorch.utilities import rank_zero_only
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

import slicewise
from slicewise.cli.main import main
from slicewise.runs.config import read_yaml, set_option, shipped
from slicewise.runs.tracking import WITHHELD, Tracker, Tracking, _without_names
from slicewise.workflows.sweep.plan import Parameter
from slicewise_core.data.phantoms import write_phantoms
from slicewise_core.specs import describe

SMALL = {"model": {"hidden_sizes": [16], "pretrain_epochs": 2}, "trainer": {"max_epochs": 2}}
BLOCK, HEADER = 32768, 7


def records(file):
    """A .wandb file is a LevelDB log: blocks of chunks, each a part or the whole of a record."""
    content, place, record = file.read_bytes(), HEADER, b""
    while place + HEADER <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        place += HEADER + length
        record += content[place - length : place]
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        if -place % BLOCK < HEADER:
            place += -place % BLOCK


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_run(file):
    log = list(records(file))
    of_kind = lambda kind: [getattr(each, kind) for each in log if each.HasField(kind)]  # noqa: E731
    run, tables = of_kind("run")[0], {}
    for path in file.parent.glob("files/media/table/*"):
        table = json.loads(path.read_text())
        tables[path.name.partition("_")[0]] = pd.DataFrame(table["data"], columns=table["columns"])
    return SimpleNamespace(
        info=run,
        config=as_dict(run.config.update),
        history=pd.DataFrame([as_dict(each.item) for each in of_kind("history")]),
        axes={each.glob_name or each.name: each.step_metric for each in of_kind("metric")},
        artifacts=[each.type for each in of_kind("artifact")],
        exit_code=of_kind("exit")[0].exit_code,
        tables=tables,
        files=[path for path in file.parent.glob("files/**/*") if path.is_file()],
        text="".join(map(str, log)),
    )


def runs_in(folder):
    wandb.teardown()
    return [read_run(file) for file in sorted(folder.rglob("run-*.wandb"))]


def assert_private(runs):
    assert runs
    for run in runs:
        assert all(path.name.endswith(".table.json") for path in run.files)
        assert set(run.artifacts) <= {"run_table"}
        assert "secret" not in run.text + "".join(path.read_text() for path in run.files)


@pytest.fixture(autouse=True)
def own_client(tmp_path_factory, monkeypatch):
    """A client that knows no login, and that reads the environment anew."""
    home = tmp_path_factory.mktemp("wandb-home")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("NETRC", str(home / "netrc"))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    yield
    wandb.teardown()


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A manifest in which every folder, file, subject and fold has `secret` in its name."""
    folder = tmp_path_factory.mktemp("secret-study")
    table = pd.read_csv(write_phantoms(folder, subjects=8, slices=1, size=64))
    names = "secret-" + table["subject"] + ".png"
    for old, new in zip(table["path"], names, strict=True):
        (folder / old).rename(folder / new)
    table = table.assign(path=names, subject="secret-" + table["subject"])
    table.assign(fold=[f"secret-{row % 2}" for row in table.index]).to_csv(folder / "secret.csv")
    return folder / "secret.csv"


def test_fit_logs_its_config_curves_and_charts_but_no_names(tmp_path, scans, monkeypatch):
    command = ["fit", "-c", "fesae", "-c", "wandb", f"--data.source={scans}", f"--out={tmp_path}"]
    command += ["--trainer.max_epochs=2", "--model.hidden_sizes=[16,8,4]"]
    monkeypatch.setattr("sys.argv", ["slicewise", *command])
    assert main([*command, "--data.subject_pattern=(secret.*)"]) == 0
    (run,), metrics = runs_in(tmp_path), json.loads((tmp_path / "metrics.json").read_text())
    assert (run.info.project, run.info.job_type, run.exit_code) == ("slicewise", "fit", 0)
    assert run.config["model"]["init_args"]["hidden_sizes"] == [16, 8, 4]

    history = slicewise.load(tmp_path / "model.ckpt").recipe.history
    curves = pd.DataFrame(history).groupby([0, 2])[3].agg(list)
    assert len(curves) == 12
    for (stage, metric), values in curves.items():
        assert run.history[f"{stage}/{metric}"].dropna().tolist() == pytest.approx(values)
        assert run.axes[f"{stage}/*"] == "epoch"
    assert run.history["test/accuracy"].max() == metrics["accuracy"]
    assert (
        run.history["test_accuracy"].max() == metrics["accuracy"]
        and run.axes["val_loss"] == "epoch"
    )
    assert run.info.host == "(withheld)"
    assert run.history["validation/log_loss"].max() == metrics["validation"]["log_loss"]
    counts = run.tables["confusion"].pivot(index="Actual", columns="Predicted")
    assert counts.to_numpy().tolist() == metrics["confusion"]
    assert set(run.tables["roc"]["class"]) == set(run.tables["pr"]["class"]) == set(counts.index)
    assert_private([run])


@pytest.mark.parametrize("wish", ["names", "scans", "checkpoint"])
def test_each_upload_needs_its_own_request(tmp_path, scans, wish):
    settings = {f"wandb.upload_{wish}": True, "model.learning_rate": 1e-9}
    slicewise.fit(["fesae", "wandb", SMALL], scans, out=tmp_path, settings=settings)
    (run,) = runs_in(tmp_path)
    uploaded = {
        "names": "predictions" in run.tables and "secret" in run.tables["predictions"]["path"][0],
        "scans": any(path.suffix == ".png" for path in run.files),
        "checkpoint": "model" in run.artifacts,
    }
    assert uploaded == {name: name == wish for name in uploaded}
    assert ("secret" in run.text) == (wish == "names")


def test_compare_groups_its_folds_and_logs_the_leaderboard(tmp_path, scans):
    recipe = tmp_path / "small.yaml"
    small = read_yaml(shipped()["fesae"])
    set_option(small, "model.hidden_sizes", [16, 8, 4])
    recipe.write_text(yaml.safe_dump(small))
    options = {"config": "wandb", "settings": {"trainer.max_epochs": 1}}
    board = slicewise.compare([recipe, "ddp"], scans, out=tmp_path / "out", **options)
    runs = runs_in(tmp_path)
    assert sorted(run.info.job_type for run in runs) == ["compare", "crossval", "fold", "fold"]
    (group,) = {run.info.run_group for run in runs}
    assert group.startswith("compare-")
    for run in runs:
        if run.info.job_type == "compare":
            assert run.tables["leaderboard"]["recipe"].tolist() == ["small", "ddp"]
            assert run.tables["leaderboard"]["accuracy"][0] == board["accuracy"][0]
        else:
            assert set(run.tables) == {"confusion", "roc", "pr"}
            assert ("finetune/train_loss" in run.history) == (run.info.job_type == "fold")
    assert_private(runs)


def test_a_sweep_groups_its_trials_and_only_the_winner_has_test_scores(tmp_path, scans):
    parameters = {"model.alpha": {"values": ["dynamic", 0.5, str(scans)]}}
    content = {"config": ["fesae", SMALL], "method": "grid", "parameters": parameters}
    (tmp_path / "search.yaml").write_text(yaml.safe_dump(content))
    result = slicewise.sweep(tmp_path / "search.yaml", scans, out=tmp_path / "out", config="wandb")
    runs = runs_in(tmp_path)
    assert len({run.info.run_group for run in runs}) == 1
    assert [run.info.job_type for run in runs if "test/accuracy" in run.history] == ["fit"]
    trials = {run.info.display_name: run for run in runs if run.info.job_type == "trial"}
    for _, row in result.trials.iloc[:2].iterrows():
        run = trials[f"trial-{row['trial']}"]
        assert run.config["parameters"] == {"model.alpha": row["model.alpha"]}
        assert run.history["validation/log_loss"].max() == row["log_loss"]
    (board,) = [run.tables["leaderboard"] for run in runs if run.info.job_type == "sweep"]
    assert board["trial"].tolist() == result.trials["trial"].tolist()
    assert set(board["model.alpha"]) == {"dynamic", "0.5", WITHHELD}
    assert_private(runs)


def test_with_no_login_a_run_goes_on_offline_and_says_how_to_sync(tmp_path, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:  # Stands in for W&B.
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.delenv("WANDB_MODE")
        with Tracker(Tracking(enabled=True), {}, tmp_path, "fit") as tracker:
            tracker.log({"answer": 42})
        (run,) = runs_in(tmp_path)
        assert not select.select([server], [], [], 0)[0]
    assert run.history["answer"].tolist() == [42]
    assert f"wandb sync {tmp_path / 'wandb' / 'offline-run-*'}" in caplog.text


def test_folds_under_an_agent_and_on_other_ranks_get_runs_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "search")
    monkeypatch.setenv("WANDB_RUN_ID", "handed")
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    with Tracker(Tracking(enabled=True), {}, tmp_path, "crossval") as parent:
        with parent.child("fold-0", {}) as fold:
            fold.loggers[0].log_metrics({"fit/loss": 2.0, "epoch": 0})
        with pytest.raises(ZeroDivisionError), parent.child("fold-1", {}):
            parent.log({"ratio": 1 / 0})
    runs = {run.info.display_name: run for run in runs_in(tmp_path)}
    assert len({run.info.run_id for run in runs.values()}) == 3
    assert (runs[""].info.run_id, runs[""].info.sweep_id) == ("handed", "search")
    assert (runs["fold-0"].info.sweep_id, runs["fold-0"].history["fit/loss"][0]) == ("", 2)
    assert [runs[name].exit_code for name in ("", "fold-0", "fold-1")] == [0, 0, 1]


@pytest.mark.parametrize("name", ["fesae", "xg-ada-rf", "finetune"])
def test_the_arguments_of_an_agent_reach_the_model(tmp_path, scans, monkeypatch, name):
    search = read_yaml(shipped("sweeps/wandb")[name])
    values = {key: Parameter.parse(spec).example() for key, spec in search["parameters"].items()}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLICEWISE_SOURCE", str(scans))
    monkeypatch.setenv("WANDB_SWEEP_ID", "search")
    monkeypatch.setenv("WANDB_RUN_ID", "handed")
    macros = create_sweep_command_args({"args": {k: {"value": v} for k, v in values.items()}})
    macros = {"${env}": [], "${program}": [search["program"]], "${args}": macros["args"]}
    command = create_sweep_command(search["command"])
    program, *arguments = [word for each in command for word in macros.get(each, [each])]
    assert program == "slicewise"
    if name == "finetune":
        arguments += ["--model.extractor.weights=random", "--model.extractor.size=32"]
        arguments += ["--model.extractor.name=test_resnet"]
    assert main([*arguments, "--trainer.max_epochs=1"]) == 0

    (checkpoint,) = tmp_path.glob("runs/*/model.ckpt")
    built = {"model": describe(slicewise.load(checkpoint).recipe)}
    expected = copy.deepcopy(built)
    for key, value in values.items():
        set_option(expected, key, value)
    assert built == expected
    (run,) = runs_in(tmp_path)
    assert run.info.run_id == "handed"
    assert search["metric"]["name"] in run.history
    assert not run.tables
    assert not [column for column in run.history if column.startswith("test/")]


def test_paths_are_withheld_wherever_a_config_holds_them():
    config = {"data": {"source": "scans"}, "a": [{"file": "C:\\x"}, "~/y"], "weights": "net.pt"}
    hidden = {
        "data": {"source": WITHHELD},
        "a": [{"file": WITHHELD}, WITHHELD],
        "weights": WITHHELD,
    }
    plain = {"weights": "distance", "class_path": "sklearn.svm.SVC", "C": 0.5, "source": None}
    assert (_without_names(config), _without_names(plain)) == (hidden, plain)


def test_the_score_with_a_leak_is_never_the_test_score(phantoms, tmp_path):
    table = pd.read_csv(phantoms)
    table["path"] = [str(phantoms.parent / path) for path in table["path"]]
    is_test = table["subject"].str.contains("00[012]") | table["path"].str.endswith("003_0.png")
    table.assign(split=is_test.map({True: "test", False: "train"})).to_csv(tmp_path / "parts.csv")
    metrics = slicewise.fit(["fesae", "wandb", SMALL], tmp_path / "parts.csv", out=tmp_path / "run")
    logged = runs_in(tmp_path)[0].history.max(numeric_only=True)
    assert (metrics["n_slices"], metrics["as_given"]["n_slices"]) == (36, 40)
    assert logged["test/log_loss"] == pytest.approx(metrics["log_loss"])
    assert logged["as_given/log_loss"] == pytest.approx(metrics["as_given"]["log_loss"])
