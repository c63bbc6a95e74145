import base64
import html
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, recall_score

from slicewise_core.evaluation.metrics import evaluate
from slicewise_core.evaluation.operating_point import choose_operating_point
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.report.page import percent
from slicewise_core.report.plots import COLOURS, roc_plot, training_plots
from slicewise_core.report.run import MISTAKES_SHOWN, write_run_report

pytestmark = pytest.mark.filterwarnings("error")

ODD_NAMES = ['"><script>x</script>', r"$\oops$", "_x", "long" * 60, "胶质瘤", "items", "{{ 1 }}"]
HISTORY = pd.DataFrame(
    [
        (fold, stage, epoch, metric, 1 / (epoch + 1))
        for fold in "01"
        for stage, metric in [("pretrain", "loss"), ("tune", "train_loss"), ("tune", "val_loss")]
        for epoch in range(3)
    ],
    columns=["fold", "stage", "epoch", "metric", "value"],
)


def scored(classes, rows=120, skill=1.5):
    numbers = np.arange(rows)
    labels = numbers // 2 % len(classes)
    noise = np.random.default_rng(0).normal(size=(rows, len(classes)))
    probabilities = softmax(noise + skill * np.eye(len(classes))[labels], axis=1)
    return pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes]).assign(
        path=[f"{classes[label]}/{row}.png" for row, label in enumerate(labels)],
        slice=0,
        label=np.array(classes)[labels],
        prediction=np.array(classes)[probabilities.argmax(axis=1)],
        group=(numbers // 2).astype(str),
        subject="",
    )


def blank_thumbnails(rows):
    return np.zeros((len(rows), 1, 8, 8), dtype=np.uint8)


@pytest.fixture
def report(tmp_path):
    def write(table, classes, extra=(), **overrides):
        arguments = {
            "title": "A run",
            "metrics": evaluate(table, classes) | dict(extra),
            "thumbnails": blank_thumbnails,
            "notes": [],
            "findings": [],
            "history": pd.DataFrame(),
            "config": "seed: 0",
        }
        path = tmp_path / "report.html"
        write_run_report(path, predictions=table, classes=classes, **(arguments | overrides))
        return path.read_text(encoding="utf-8")

    return write


def test_the_page_is_complete_and_offline(report):
    classes = ["a", "b", "c"]
    table = scored(classes).assign(fold=np.repeat(["0", "1"], 60))
    members = {"members": {"forest": {"accuracy": 0.1234, "balanced_accuracy": 0.2}}}
    with matplotlib.rc_context({"text.usetex": True}):  # the user's settings must not matter
        page = report(
            table, classes, members, notes=["Synthetic."], findings=["Copies."], history=HISTORY
        )
    assert page.index("Synthetic.") < page.index(f"{(table.label == table.prediction).mean():.1%}")
    for text in ["Copies.", "12.3%", "By group", "By fold", "seed: 0", "not a medical device"]:
        assert text in page
    assert "://" not in page
    sources = re.findall(r'src="data:image/(\S+);base64,([^"]+)"', page)
    assert len(sources) == page.count("<img") == 4 + MISTAKES_SHOWN + 2
    for kind, content in sources:
        if kind == "svg+xml":
            assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")


def test_names_stay_text(report):
    markup = ODD_NAMES[0]
    page = report(
        scored(ODD_NAMES).assign(fold=markup),
        ODD_NAMES,
        {"members": {markup: {"accuracy": 0.5}}},
        title=markup,
        notes=[markup],
        findings=[markup],
        config=markup,
        history=HISTORY.assign(stage=markup + ODD_NAMES[1]),
    )
    assert "<script" not in page
    assert all(f"{name} (AUC" in html.unescape(page) for name in ODD_NAMES)


def test_the_score_as_given_stands_below_the_one_without_the_leak(report):
    table = scored(["a", "b"], skill=0.3)
    given = evaluate(scored(["a", "b"], 200, skill=3), ["a", "b"])
    page = report(table, ["a", "b"], {"as_given": given})
    assert re.search("<b>(.*?)</b>", page)[1] == percent((table.label == table.prediction).mean())
    assert percent(given["accuracy"]) in page.split("As given, on 200 slices")[1]


def test_the_box_appears_only_with_a_warning_and_many_unfamiliar_slices_lead_it(report):
    table, routine = scored(["a", "b"]), {"method": ["By patient."], "about": {"Model": "<m>.ckpt"}}
    page = report(table.assign(unfamiliar=table.index < 4), ["a", "b"], **routine)
    assert "Read this first" not in page
    assert "By patient." in page and "&lt;m&gt;.ckpt" in page
    page = report(table.assign(unfamiliar=table.index < 90), ["a", "b"], notes=["Other."])
    assert page.index("Read this first") < page.index("75% of the scored") < page.index("Other.")


@pytest.mark.parametrize(("skill", "is_rival"), [(1, True), (9, False)])
def test_a_covariate_stands_beside_the_model_and_warns_if_it_rivals_it(report, skill, is_rival):
    score = {"slices": 120, "chance": 0.5, "balanced_accuracy": 0.812, "interval": [0.75, 0.87]}
    audit = {"scores": {"headers": None, "covariates": {"age": score}}}
    page = html.unescape(report(scored(["a", "b"], skill=skill), ["a", "b"], {"audit": audit}))
    assert re.search(r"(?s)The model</th>.*The column 'age'.*81\.2%", page)
    assert ("Read this first" in page) == ("81.2% from the column 'age'" in page) == is_rival


def test_each_figure_and_table_gets_a_file(report, tmp_path):
    classes = ["=1+1", "<b>\x07&", "none"]
    table = scored(classes).assign(fold=np.repeat(["0", "1"], 60))
    point = choose_operating_point(scored(classes, 60), classes, "none")
    metrics = evaluate(table, classes, operating_point={"0": point, "1": point})
    page = report(table, classes, metrics, history=HISTORY, exports=tmp_path)
    assert "set for 95% specificity" in page

    figures = {file.stem: ElementTree.parse(file) for file in tmp_path.glob("figures/*.svg")}
    assert len(figures) == page.count("image/svg+xml") + 2  # and the confusion matrices
    for name in ("roc_curves", "roc_curves_by_group", "slices_confusion"):
        assert "<b> &" in "".join(figures[name].getroot().itertext())

    tables = {file.stem: pd.read_csv(file) for file in tmp_path.glob("tables/*.csv")}
    assert len(tables) == page.count("<table") + 1  # and the cards
    expected = confusion_matrix(table.label, table.prediction, labels=classes)
    assert tables["slices_confusion"].iloc[:, 1:].to_numpy().tolist() == expected.tolist()
    by_class = tables["slices_by_class"]
    assert by_class["class"][0] == "'=1+1"
    recall = recall_score(table.label, table.prediction, labels=classes, average=None)
    assert by_class.recall.tolist() == pytest.approx(recall)
    limits = tables["operating_point"].loc[0, ["sensitivity_low", "sensitivity_high"]]
    assert limits.tolist() == pytest.approx(metrics["operating_point"]["intervals"]["sensitivity"])


def test_the_surest_mistakes_are_shown_but_one_group_does_not_fill_the_gallery(report):
    classes = ["a", "b"]
    sureness = np.linspace(0.6, 0.99, 40)
    table = scored(classes, 40).assign(label="a", prediction="b", p_a=1 - sureness, p_b=sureness)
    table.loc[20:, "group"] = "one"
    table.index += 100
    asked = []
    report(table, classes, thumbnails=lambda rows: asked.extend(rows) or blank_thumbnails(rows))
    assert asked == [39, 38, *range(19, 9, -1)]


@pytest.mark.parametrize(
    ("rows", "skill", "sentence"),
    [(1, 1, "all one group"), (20, 99, "69.2–100.0%"), (120, 0, "not clearly better")],
)
def test_weak_evidence_is_called_out(report, rows, skill, sentence):
    assert sentence in report(scored(["a", "b"], rows, skill), ["a", "b"])


def test_no_subject_can_be_pooled(report):
    table = scored(["a", "b"]).assign(label=["a", "b"] * 60)
    assert "no score by group: 60 of 60 groups" in report(table, ["a", "b"])


def test_with_many_classes_the_weakest_get_the_colours():
    classes = [f"c{number}" for number in range(12)]
    per_class = {name: {"roc_auc": 1 - number / 100} for number, name in enumerate(classes)}
    legend = roc_plot(Outcomes.from_table(scored(classes), classes), classes, per_class).legend
    assert [text.split()[0] for _, text in legend] == [*classes[-len(COLOURS) :], "5"]


def test_validation_curves_join_their_training_curves():
    plots = training_plots(HISTORY.assign(fold=None))
    assert {plot.title: [text for _, text in plot.legend] for plot in plots} == {
        "pretrain: loss": ["training"],
        "tune: loss": ["training", "validation"],
    }


def test_only_a_perfect_score_shows_as_100_percent():
    assert [percent(value) for value in (1, 0.9999, 0.5, None)] == ["100.0%", "99.9%", "50.0%", "–"]
