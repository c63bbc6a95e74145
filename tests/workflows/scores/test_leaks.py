"""The headline is a score on new patients, whatever a source hides or a given split leaks."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy.stats import binomtest

from slicewise_core.data.phantoms import draw_subject, write_phantoms
from slicewise_core.report.page import percent

HEADS = 24


def save(folder, image, rng):
    """Save an image under a name that says nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    image.save(path := folder / f"{rng.integers(2**40):010x}.png")
    return f"{folder.name}/{path.name}"


def heads(count, slices, rng):
    return [[*map(Image.fromarray, draw_subject("normal", slices, 96, rng))] for _ in range(count)]


def augmented(image, rng):
    turned = image.rotate(
        rng.uniform(-20, 20), Image.BILINEAR, translate=(*rng.integers(-4, 5, 2),)
    )
    flipped = ImageOps.mirror(turned) if rng.random() < 0.5 else turned
    return ImageEnhance.Brightness(flipped).enhance(rng.uniform(0.7, 1.1))


def accuracy(table):
    return (table["label"] == table["prediction"]).mean()


def first_card(folder):
    return re.search("<b>(.*?)</b>", (folder / "report.html").read_text(encoding="utf-8"))[1]


@pytest.mark.parametrize("kind", ["augmented copies", "slices of a head"])
def test_arbitrary_labels_cannot_be_learned_from_hidden_relatives(kind, scored, tmp_path):
    rng, owners = np.random.default_rng(0), {}
    for number, images in enumerate(heads(HEADS, 4, rng)):
        for image in [augmented(images[0], rng) for _ in images] if "copies" in kind else images:
            owners[save(tmp_path / "scans" / "ab"[number % 2], image, rng)] = number
    metrics, printed, out = scored("crossval", tmp_path / "scans", "--data.folds", 3)
    table, split = pd.read_csv(out / "predictions.csv"), pd.read_csv(out / "split.csv")
    assert table.groupby(table["path"].map(owners))["fold"].nunique().max() == 1
    assert table.groupby("block")["fold"].nunique().max() == 1
    assert list(split["block"]) == list(table["block"])
    assert metrics["n_blocks"] == table["block"].nunique() <= HEADS
    assert metrics["intervals"]["accuracy"][0] < 0.5 and metrics["accuracy"] < 0.75
    assert "group" in printed and not re.search(r"\d subjects", printed)


def test_folders_that_share_patients_lead_with_the_others(scored, tmp_path):
    rng, shared = np.random.default_rng(1), set()
    for number, images in enumerate(heads(HEADS, 4, rng)):
        for level, image in enumerate(images):
            part = "Testing" if number < 8 or (number < 16 and level == 1) else "Training"
            path = save(tmp_path / "scans" / part / "ab"[number % 2], image, rng)
            shared |= {f"{part}/{path}"} if 8 <= number < 16 else set()
    metrics, printed, out = scored("fit", tmp_path / "scans")
    table, split = pd.read_csv(out / "predictions.csv"), pd.read_csv(out / "split.csv")
    clear = table[table["leak_free"]]
    learned = set(split["path"][split["split"].isin(["train", "val"])])
    assert learned & shared and len(table) == 40 > len(clear) > 0
    assert not set(clear["group"]) & set(split["group"][split["path"].isin(learned)])
    assert metrics["accuracy"] == pytest.approx(accuracy(clear))
    assert metrics["as_given"]["accuracy"] == pytest.approx(accuracy(table))
    assert printed.index("slices without the leak") < printed.index("40 slices as given")
    assert first_card(out) == percent(metrics["accuracy"])
    assert list(pd.read_csv(out / "tables/scores.csv")["scored_on"])[-1] == "as_given"


@pytest.mark.parametrize("moved", [1, 12])
def test_given_folds_keep_their_headline_while_next_to_nothing_crosses(moved, scored, tmp_path):
    table = pd.read_csv(
        write_phantoms(
            tmp_path / "many", subjects=52, slices=2, size=48, classes=["normal", "tumour"]
        )
    )
    table["path"] = [tmp_path / "many" / path for path in table["path"]]
    table["fold"] = table.index // 2 % 2
    table.loc[: 2 * moved - 1 : 2, "fold"] ^= 1
    metrics, printed, _ = scored("crossval", table)
    free = 208 - 2 * moved
    if moved == 1:
        assert (metrics["n_slices"], metrics["without_look_alikes"]["n_slices"]) == (208, free)
        assert f"On the {free} slices" in printed
    else:
        assert (metrics["n_slices"], metrics["as_given"]["n_slices"]) == (free, 208)


def test_folds_that_all_leak_give_no_headline_unless_the_leak_is_asked_for(scored, listed):
    table, _, level = listed
    metrics, printed, out = scored("crossval", table.assign(fold=level % 2))
    assert metrics["accuracy"] is None and metrics["as_given"]["n_slices"] == 120
    assert printed.index("no score on new patients") < printed.index("With the leak")
    assert "No score on new patients" in (out / "report.html").read_text(encoding="utf-8")
    papers = scored("crossval", table.assign(fold=level % 2), "--data.grouped", "false", out="b")[0]
    assert papers["n_slices"] == 120 and "inflate" in papers["notes"][-1]


@pytest.mark.parametrize(("ids", "reason"), [(True, "subject ID"), (False, "pixels suggest")])
def test_test_knows_other_slices_of_the_training_patients(ids, reason, scored, listed):
    table, head, level = listed
    trained = scored("fit", table[(head < 6) & (level < 2)], "--data.test_fraction", 0, out="a")[2]
    model, table = ("--ckpt_path", trained / "model.ckpt"), table[["path", "label", "subject"]]
    table = table if ids else table.drop(columns="subject")
    metrics, printed, out = scored("test", table[(head >= 6) | (level == 2)], *model)
    rows = pd.read_csv(out / "predictions.csv")
    clear = rows[rows["leak_free"]]
    assert reason in printed and set(clear["path"]) <= set(table["path"][head >= 6])
    assert len(clear) == 48 if ids else len(clear)
    assert metrics["accuracy"] == metrics["unseen"]["accuracy"] == pytest.approx(accuracy(clear))
    assert metrics["as_given"]["n_slices"] == 72
    page = (out / "report.html").read_text(encoding="utf-8")
    assert all(str(model[1]) in text and "out.csv" in text for text in (page, printed))
    assert scored("test", table[(head < 6) & (level == 2)], *model, out="b")[0]["accuracy"] is None


def test_weights_that_saw_the_test_patients_give_no_score_on_them(scored, phantoms, tmp_path):
    first = scored("fit", phantoms, "--data.test_fraction", 0, out="a")[2] / "model.ckpt"
    metrics, printed, _ = scored("fit", phantoms, "--init_from", first)
    assert metrics["accuracy"] is None and "starting checkpoint's training data" in printed
    alone = shutil.copy(first, tmp_path / "alone.ckpt")
    assert "cannot be checked" in scored("fit", phantoms, "--init_from", alone, out="c")[1]


def test_six_of_six_right_leaves_doubt(scored, listed, fesae_run):
    table, known = listed[0], pd.read_csv(fesae_run / "predictions.csv")
    right = known[known["label"] == known["prediction"]].drop_duplicates("subject")["path"][:6]
    six = table[table["path"].str.endswith(tuple(right))]
    metrics, printed, _ = scored("test", six, "--ckpt_path", fesae_run / "model.ckpt")
    assert metrics["intervals"]["accuracy"] == pytest.approx(binomtest(6, 6).proportion_ci())
    assert "100.0% (54.1% to 100.0%)" in printed


def test_three_missed_tumours_cap_the_balanced_accuracy(scored, fesae_run, tmp_path):
    rng = np.random.default_rng(2)
    for number, (image,) in enumerate(heads(33, 1, rng)):
        save(tmp_path / "scans" / ("tumour" if number < 3 else "normal"), image, rng)
    table = pd.DataFrame({"path": sorted((tmp_path / "scans").rglob("*.png"))})
    table = table.assign(label=[path.parent.name for path in table["path"]], subject=range(33))
    metrics = scored("test", table, "--ckpt_path", fesae_run / "model.ckpt")[0]
    assert metrics["per_class"]["tumour"]["recall"] == 0
    assert metrics["intervals"]["balanced_accuracy"][1] < 0.86


def test_no_score_on_a_few_subjects_stands_for_many(scored, listed):
    table, _, level = listed
    other = np.where(table["label"] == "stroke", "tumour", "stroke")
    mixed = table["label"].where((level > 0) | (table["label"] == "normal"), other)
    _, printed, _ = scored("crossval", table.assign(label=mixed), "--data.folds", 2)
    assert "no score by subject: 30 of 40" in printed and not re.search(r"subjects +\d", printed)


def test_unfamiliar_slices_are_the_first_thing_said_of_a_score(scored, fesae_run, tmp_path):
    rng = np.random.default_rng(3)
    for number in range(6):
        noise = Image.fromarray(rng.integers(0, 256, (64, 64), np.uint8))
        save(tmp_path / "scans" / ("tumour", "normal")[number % 2], noise, rng)
    printed = scored("test", tmp_path / "scans", "--ckpt_path", fesae_run / "model.ckpt")[1]
    assert printed.index("100% of the scored slices") < printed.index("Model:")


def test_a_sound_split_is_described_without_a_warning(scored, phantoms):
    metrics, printed, out = scored("fit", phantoms)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert metrics["notes"] == [] and "as_given" not in metrics
    assert page.index("<h2>Scores by slice</h2>") < page.index("keeps each subject ID on one side")
    assert printed.index("Scored on") < printed.index("keeps each subject ID on one side")


def test_a_leak_in_one_class_is_said_to_change_the_mix(scored, listed):
    table, head, level = listed
    is_test = (head < 2) | ((table["label"] == "stroke") & (head < 8) & (level == 0))
    metrics, printed, _ = scored("fit", table.assign(split=np.where(is_test, "test", "train")))
    assert (metrics["n_slices"], metrics["as_given"]["n_slices"]) == (24, 30)
    assert "another mix of classes" in printed
