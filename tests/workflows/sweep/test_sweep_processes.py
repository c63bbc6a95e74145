"""Sweeps in several real processes: workers, a kill, and a PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna
import pandas as pd
import pytest
import yaml

from slicewise.cli.main import main

PASSWORD, IN_URL = "open@sesame{1}", "open%40sesame{1}"
CALLBACKS = '''
import os, signal, time
from pathlib import Path
from lightning.pytorch import Callback

class Meet(Callback):
    """Holds training up until two processes train, so that neither takes every trial."""

    def on_train_start(self, *_):
        here = Path(__file__).parent
        (here / f"{os.getpid()}.met").touch()
        deadline = time.monotonic() + 180
        while len(list(here.glob("*.met"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)

class Die(Callback):
    """Kills the process in its second trial, if the environment says so."""

    fits = 0

    def on_train_epoch_end(self, *_):
        Die.fits += 1
        if Die.fits == 2 and os.environ.get("DIE"):
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
'''


@pytest.fixture
def command(tmp_path, phantoms, monkeypatch):
    (tmp_path / "sweep_callbacks.py").write_text(CALLBACKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sweep_callbacks", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def make(callback, out, *options):
        small = {
            "model": {"hidden_sizes": [16], "pretrain_epochs": 0, "softmax_epochs": 0},
            "trainer": {"callbacks": [{"class_path": f"sweep_callbacks.{callback}"}]},
        }
        parameters = {"model.learning_rate": {"min": 0.01, "max": 0.1}}
        search = tmp_path / f"{out}.yaml"
        search.write_text(yaml.safe_dump({"config": ["fesae", small], "parameters": parameters}))
        usual = [f"--data.source={phantoms}", "--trainer.max_epochs=1", "--trials=4"]
        return ["sweep", str(search), f"--out={tmp_path / out}", *usual, *options]

    return make


def start(arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "slicewise", *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def stored_trials(url):
    storage = optuna.storages.RDBStorage(url)
    (name,) = optuna.get_all_study_names(storage)
    trials = optuna.load_study(study_name=name, storage=storage).trials
    storage.remove_session()
    storage.engine.dispose()
    return trials


def workers_of(trials):
    return {trial.user_attrs["worker"] for trial in trials if "scores" in trial.user_attrs}


def test_a_killed_sweep_resumes(tmp_path, command):
    process = start(command("Die", "out"), DIE="1")
    output = process.communicate(timeout=300)[0]
    left = stored_trials(f"sqlite:///{tmp_path / 'out/study.db'}")
    assert [trial.state.name for trial in left] == ["COMPLETE", "RUNNING"], output
    assert main(command("Die", "out")) == 0
    table = pd.read_csv(tmp_path / "out/trials.csv").set_index("trial").sort_index()
    assert table["state"].to_dict() == dict.fromkeys([0, 2, 3, 4], "complete")
    rates = [trial.params["model.learning_rate"] for trial in left]
    assert table["model.learning_rate"].iloc[:2].tolist() == pytest.approx(rates)


def test_two_workers_share_a_device(tmp_path, command):
    assert main(command("Meet", "out", "--workers=2")) == 0
    table = pd.read_csv(tmp_path / "out/trials.csv")
    assert table["state"].tolist() == ["complete"] * 4
    assert table["model.learning_rate"].nunique() == 4
    assert len(workers_of(stored_trials(f"sqlite:///{tmp_path / 'out/study.db'}"))) == 2


@pytest.fixture
def postgres():
    """The address of a new server on loopback, whose user `sweeper` has PASSWORD."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("No PostgreSQL server.")
    programs, is_root = Path(initdb).parent, hasattr(os, "geteuid") and os.geteuid() == 0
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    # PostgreSQL refuses to run as root, and other users cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder:
        if is_root:
            shutil.chown(folder, "nobody")
        Path(folder, "password").write_text(PASSWORD)
        Path(folder, "password").chmod(0o644)

        def run(program, *arguments):
            subprocess.run(
                [programs / program, "-D", "data", *arguments],
                cwd=folder,
                user="nobody" if is_root else None,
                stdout=subprocess.DEVNULL,
                check=True,
            )

        login = ["--username=sweeper", "--pwfile=password", "--auth=scram-sha-256"]
        run("initdb", *login, "--no-sync", "--no-locale", "--encoding=UTF8")
        with Path(folder, "data/postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses='127.0.0.1'\nport={port}\n")
            settings.write("unix_socket_directories=''\nfsync=off\n")
        run("pg_ctl", "-l", "log", "-w", "start")
        try:
            yield f"127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "-w", "stop")


def test_two_machines_share_a_sweep_through_postgresql(tmp_path, command, postgres, capfd):
    url = f"postgresql://sweeper:{IN_URL}@{postgres}"
    homes = {name: str(tmp_path / "wandb-home") for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR")}
    other = start(command("Meet", "there", "--storage", url, "--config=wandb"), **homes)
    try:
        assert main(command("Meet", "here", "--storage", url)) == 0
        output = other.communicate(timeout=300)[0]
    finally:
        other.kill()
    assert other.returncode == 0, output
    here, there = ((tmp_path / name / "trials.csv").read_text() for name in ("here", "there"))
    assert here == there
    assert here.count("complete") == 4
    assert not list(tmp_path.rglob("study.db"))
    stored = url.replace("postgresql:", "postgresql+psycopg:").replace("{1}", "%7B1%7D")
    assert len(workers_of(stored_trials(stored))) == 2

    # Another sweep in the same database is a study of its own.
    assert main(command("Meet", "third", "--storage", url, "--model.alpha=1", "--trials=1")) == 0
    assert pd.read_csv(tmp_path / "third/trials.csv")["trial"].tolist() == [0]

    wrong = url.replace("open", "close")
    assert main(command("Meet", "here", "--storage", wrong, "--overwrite")) == 1
    printed = "".join(capfd.readouterr())
    assert "password authentication failed" in printed
    assert (tmp_path / "here/trials.csv").read_text() == here
    assert list(tmp_path.glob("there/wandb/*/*.wandb"))
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"sesame" in content for content in [*files, output, printed.encode()])
