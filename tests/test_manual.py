"""The commands and programs that the docs show, and the wheel that users install."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest

from slicewise.runs.config import shipped
from slicewise_core.data.phantoms import write_phantoms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need real data, a download or a database, or have a test of their own below.
ELSEWHERE = r"DATA/|fetch |--storage|--config best|slicewise demo|phantoms/|runs/tutorial"


def blocks(page, language):
    pattern = rf"^```{language}(?: file=(\S+))?\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    pattern = r"^(?:python -m )?slicewise (.+)$"
    lines = re.finditer(pattern, page.read_text(encoding="utf-8"), re.MULTILINE)
    return [line[1] for line in lines if not re.search(ELSEWHERE, line[0])]


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_what_a_page_shows_works(page, run, fesae_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    listed = pd.read_csv(write_phantoms(Path("scans"), subjects=6, slices=1, size=64))
    clinic = listed.assign(path="scans/" + listed["path"], age=60 + listed.index % 11, sex="F")
    clinic.to_csv("clinic.csv", index=False)
    write_phantoms(Path("new-scans"), subjects=1, slices=2, size=64, seed=1)
    shutil.copy("scans/normal/normal-000_0.png", "slice.png")
    if not any("--out runs/first" in line for line in commands(page)):
        shutil.copytree(fesae_run, "runs/first")
    for name, content in blocks(page, r"\w+"):
        if name:
            Path(name).write_text(content)

    for line in commands(page):
        line = re.sub(r"--trials \d+", "--trials 2", line).replace("[AD,NC]", "[alzheimer,normal]")
        args = shlex.split(line, comments=True)
        if args[0] in ("fit", "crossval", "compare", "sweep"):
            args[1:1] = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
        try:
            status, printed = run(*args)
        except SystemExit as stop:  # After help or --print_config.
            status, printed = stop.code, ""
        assert status == 0, f"{line}\n{printed}"
        assert "--out" not in args or Path(args[args.index("--out") + 1]).exists()
    exec("\n".join(content for name, content in blocks(page, "python") if not name), {})


def test_the_tutorial_leads_to_the_pages_that_it_describes(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for line in re.findall(r"^slicewise (.+)$", text, re.MULTILINE):
        status, printed = run(*shlex.split(line))
        assert status == 0, f"{line}\n{printed}"
    assert all(Path(name).exists() for name in re.findall(r"`((?:pages|runs|phantoms)/\S+)`", text))

    verdicts = pd.read_csv("pages/predictions.subjects.csv", keep_default_na=False)
    assert list(verdicts["prediction"]) == ["tumour", "control", ""]
    # Only the tumour is brighter on FLAIR than on T1.
    flair, t1 = map(nibabel.load, sorted(Path("phantoms/new-patients/sub-101/anat").iterdir()))
    lesion = set(np.flatnonzero((flair.get_fdata() > t1.get_fdata() + 20).any(axis=(0, 1))))
    page = Path("pages/sub-101.html").read_text(encoding="utf-8")
    shown = [int(each) for each in re.findall(r"<b>\S+, slice (\d+)</b>", page)]
    assert len(shown) == page.count('alt="heat map"') == 3 and set(shown[:2]) <= lesion
    assert len(lesion) <= 4 and "No verdict" in Path("pages/sub-103.html").read_text("utf-8")

    status, printed = run("demo", "--bids")
    assert status == 1 and "--overwrite" in printed
    Path("phantoms/study/dataset_description.json").write_text('{"Name": "A real study"}')
    status, printed = run("demo", "--bids", "--overwrite")
    assert status == 1 and "not of phantoms" in printed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_wheel_is_whole_and_runs_the_demo_away_from_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    packages = ("slicewise", "slicewise_core", "lightning_modules", "datamodules", "configs")
    for package in packages:
        shutil.copytree(
            ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        assert {re.sub("^configs", "slicewise/configs", name) for name in expected} <= set(
            wheel.namelist()
        )
    assert len(list(site.glob("slicewise/configs/*.yaml"))) == len(shipped())

    printed = subprocess.run(
        [sys.executable, "-m", "slicewise", "demo", "--out", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        encoding="utf-8",
        check=True,
    ).stdout
    assert "synthetic" in printed and "synthetic" in (tmp_path / "demo/report.html").read_text(
        "utf-8"
    )
    assert json.loads((tmp_path / "demo/metrics.json").read_text())["accuracy"] > 0.85
    assert (tmp_path / "demo/new-predictions.csv").exists()
