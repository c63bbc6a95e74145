import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import slicewise
from slicewise_core.report.patients import page_names


def pages_in(folder):
    """The text of each page that the index links to, by the patient's name."""
    index = (folder / "index.html").read_text(encoding="utf-8")
    links = re.findall(r'<a class="name" href="(.+?)">(.+?)</a>', index)
    return {html.unescape(name): (folder / page).read_text("utf-8") for page, name in links}


@pytest.fixture(scope="module")
def report(checkpoint, ward, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages") / "report"
    slicewise.predict(checkpoint, ward / "new.csv", report=folder)
    return folder


def test_each_page_says_what_the_tables_say(report):
    pages = pages_in(report)
    subjects = pd.read_csv(report / "predictions.subjects.csv", keep_default_na=False)
    assert list(pages) == ["Ann", "../<b>ann", "index", "ann", "=lost"]
    assert list(subjects["subject"].str.lstrip("'")) == list(pages)
    assert [bool(each) for each in subjects["prediction"][[0, 1, 2, 4]]] == [1, 1, 0, 0]
    for page, row in zip(pages.values(), subjects.to_dict("records"), strict=True):
        assert ("No verdict" in page) == (not row["prediction"])
        if row["prediction"]:
            probability = float(row[f"p_{row['prediction']}"])
            shown = re.search(r"<b>(.+)</b>\s*<p>Probability ([\d.]+)%", page)
            assert html.unescape(shown[1]) == row["prediction"]
            assert float(shown[2]) == pytest.approx(100 * probability, abs=0.11)
            deciding = re.findall(r"<b>(\S+), slice (\d+)</b>\s*<small>By itself", page)
            assert "; ".join(f"{path}[{n}]" for path, n in deciding) == row["deciding_slices"]
            assert page.count('alt="heat map"') == len(deciding)


def test_a_page_names_what_its_own_patient_lacks(report):
    pages = pages_in(report)
    assert "Blank: sub-25/anat/sub-25_T1w.nii, slices 0–1." in pages["../<b>ann"]
    assert "without a vote: sub-26/anat/sub-26_T1w.nii, slices 0–9." in pages["index"]
    assert "cut.nii could not be used" in pages["ann"] and "also takes flair" in pages["ann"]
    assert "lost.nii could not be used" in pages["=lost"]
    assert "age: 54" in pages["Ann"] and "no finding" in pages["Ann"]
    assert not re.search(r"cut\.nii|lost\.nii|sub-2[567]|nobody", pages["Ann"])
    assert all("name no patient: 1." in page for page in pages.values())
    assert "nobody" in (report / "index.html").read_text(encoding="utf-8")


def test_pages_are_offline_and_stay_in_their_folder(report):
    assert [each.name for each in report.parent.iterdir()] == ["report"]
    assert len({each.name.casefold() for each in report.glob("*.html")}) == 6
    for page in pages_in(report).values():
        assert "<i>tumour" not in page and "<b>ann" not in page
        targets = re.findall(r'(?:src|href)="(data:|[^"]+)', page)
        assert set(targets) <= {"data:", "index.html", "#left-out"}


def test_any_ids_get_names_that_any_file_system_keeps_apart():
    rng = np.random.default_rng(0)
    parts = [
        "a",
        "A",
        "/",
        "\\",
        ".",
        " ",
        "é",
        "名",
        "-",
        "_",
        "con",
        "index",
        ":",
        "x" * 200,
        "#",
    ]
    ids = {"".join(rng.choice(parts, rng.integers(1, 4))) for _ in range(600)}
    names = page_names([(each, inferred) for each in ids for inferred in (False, True)])
    assert len({name.casefold() for name in names}) == 2 * len(ids)
    assert all(re.fullmatch(r"(?!(con|index)\.)[\w-]{1,70}(\.\w+)?\.html", each) for each in names)
    assert page_names([("sub-01", False)]) == ["sub-01.html"]


@pytest.mark.parametrize("source", ["picture.png", "sub-1/anat/sub-1_FLAIR.nii"])
def test_a_lone_file_is_a_patient(source, run, fesae_run, phantoms, ward, tmp_path):
    file = phantoms.parent / "stroke/stroke-000_1.png" if source == "picture.png" else ward / source
    lone = shutil.copy(file, tmp_path / f"scan{file.suffix}")
    command = "predict", "--ckpt_path", fesae_run / "model.ckpt", "--data.source", lone
    status, printed = run(*command, "--report", tmp_path / "report")
    ((name, page),) = pages_in(tmp_path / "report").items()
    assert status == 0 and name == lone.name and name in printed and "no subject ID" in page
    assert file.suffix == ".nii" or ("<b>stroke</b>" in page and 'alt="heat map"' in page)

    status, printed = run(*command, "--report", tmp_path / "report", "--out", tmp_path / "p.csv")
    assert status == 1 and "another --report" in printed and not (tmp_path / "p.csv").exists()
    assert "--report takes a folder" in run(*command, "--report", lone)[1]
    assert "Give --out for a table" in run(*command)[1]


def test_a_volume_recipe_shows_its_measurements(fit_svm, ward, tmp_path):
    settings = {"data.sequences": ["flair"]}
    checkpoint = fit_svm("radiomics.Radiomics3D", {"levels": 0}, **settings)
    slicewise.predict(checkpoint, ward / "sub-1", report=tmp_path)
    (page,) = pages_in(tmp_path).values()
    assert "from one volume" in page and "<th>original_" in page
    assert page.count('alt="slice ') == 3 and 'alt="heat map"' not in page
