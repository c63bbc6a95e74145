import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import slicewise
from slicewise.cli.main import main
from slicewise_core.data.cache import Cache
from slicewise_core.data.phantoms import draw_subject

FEATURES = "slicewise_core.features"


def spec(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def linear(extractor):
    steps = ["sklearn.preprocessing.StandardScaler", "sklearn.linear_model.LogisticRegression"]
    return spec("lightning_modules.EstimatorHead", extractor=extractor, steps=[*map(spec, steps)])


NETWORK = spec(
    "lightning_modules.FineTune",
    extractor=spec(f"{FEATURES}.network.SmallCNN", size=32, channels=[8, 16]),
    tuning={"epochs": 6, "batch_size": 8, "learning_rate": 0.01, "augmentation": 0},
)
RADIOMICS = linear(spec(f"{FEATURES}.radiomics.Radiomics", levels=0, raw=True))
STATISTICS = linear(spec(f"{FEATURES}.glcm_statistics.GlcmStatistics", levels=16, size=None))
RECIPES = {
    "fesae": ["fesae", {"model": {"extractor": {"size": 96, "head_size": 64}}}],
    "network": {"model": NETWORK},
    "radiomics": {"model": RADIOMICS},
    "stack": {"model": spec("lightning_modules.Stack", members={"a": NETWORK, "b": STATISTICS})},
}


def head(label, seed):
    """A head off the centre of a wide slice. Its seed decides all but the lesion's presence."""
    return np.pad(draw_subject(label, 1, 48, np.random.default_rng(seed))[0], ((2, 14), (30, 2)))


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    rows = []
    for seed in range(64):
        label = ("normal", "tumour")[seed % 2]
        brain = np.pad(np.hypot(*np.mgrid[-1:1:48j, -1.2:1.2:48j]) < 0.68, ((2, 14), (30, 2)))
        Image.fromarray(head(label, seed)).save(folder / f"{seed}.png")
        Image.fromarray(brain).save(folder / f"mask{seed}.png")
        rows.append((f"{seed}.png", label.replace("normal", "<i>&"), seed, f"mask{seed}.png"))
    table = pd.DataFrame(rows, columns=["path", "label", "subject", "mask"])
    table[:60].to_csv(folder / "train.csv", index=False)
    table[["path", "mask"]][61::2].to_csv(folder / "tumours.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def trained(scans, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")

    def checkpoint(name):
        if not (runs / name).exists():
            settings = {
                "data.test_fraction": 0,
                "data.negative_class": "<i>&",
                "trainer.max_epochs": 25,
            }
            slicewise.fit(RECIPES[name], scans / "train.csv", out=runs / name, settings=settings)
        return runs / name / "model.ckpt"

    return checkpoint


@pytest.mark.parametrize("name", RECIPES)
def test_the_heat_lies_on_the_lesion(name, trained, scans, tmp_path):
    result = slicewise.explain(trained(name), scans / "tumours.csv", out=tmp_path)
    assert result.method == ("Grad-CAM" if name == "network" else "occlusion")
    assert result.maps["prediction"].tolist() == ["tumour", "tumour"]
    for seed in (61, 63):
        drawn = np.asarray(Image.open(tmp_path / f"heatmaps/{seed}.png")).astype(int)
        lesion = np.argwhere(head("tumour", seed).astype(int) - head("normal", seed) > 50)
        assert drawn.shape == (64, 80, 3)
        colour = drawn[..., 0] - drawn[..., 2]  # Grey has none, however bright.
        hottest = np.argwhere(colour > 0.9 * colour.max()).mean(0)
        assert np.linalg.norm(hottest - lesion.mean(0)) < 7  # Under half a patch.

    ranking = pd.read_csv(tmp_path / "feature_ranking.csv")
    assert sorted(ranking["feature"]) == sorted(slicewise.load(trained(name)).recipe.feature_names)
    assert ranking["importance"].is_monotonic_decreasing and ranking["importance"][0] > 0


def test_the_cap_is_said_aloud_and_shared_among_classes(trained, scans, tmp_path, capsys):
    command = ["explain", "--ckpt_path", trained("network"), "--data.source", scans / "train.csv"]
    assert main([*map(str, command), "--out", str(tmp_path), "--max_slices", "6"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in (capsys.readouterr().out, page):
        assert "Only 6 of the 60 slices" in text and "--max_slices 60" in text
    maps = pd.read_csv(tmp_path / "heatmaps.csv")
    assert maps["prediction"].value_counts().tolist() == [3, 3]
    assert {tmp_path / name for name in maps["heatmap"]} == set(tmp_path.rglob("*.png"))
    assert "Predicted &lt;i&gt;&amp;" in page and "<i>" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 6


def test_the_slices_that_decided_come_first(trained, scans, tmp_path):
    """Seeds 1 and 3 have a lesion, and each stands among four healthy slices of its patient."""
    seeds = {"a": [0, 2, 1, 4, 6], "b": [8, 10, 12, 14, 3], "c": [16, 18, 20, 22, 24]}
    rows = [(scans / f"{seed}.png", name) for name, own in seeds.items() for seed in own]
    pd.DataFrame(rows, columns=["path", "subject"]).to_csv(tmp_path / "in.csv", index=False)
    out, checkpoint = tmp_path / "out", trained("network")
    result = slicewise.explain(checkpoint, tmp_path / "in.csv", out=out, max_slices=7)
    table = slicewise.predict(checkpoint, tmp_path / "in.csv", out=tmp_path / "p.csv")
    deciding = result.maps[result.maps["deciding"] > 0]
    assert set(deciding["path"]) == set(table["path"][table["deciding"] > 0])
    first = deciding[deciding["deciding"] == 1].set_index("subject")["path"]
    assert [Path(first[name]).stem for name in "ab"] == ["1", "3"]
    page = result.report.read_text(encoding="utf-8")
    assert "The slices that decided" in page and page.count("Share of the verdict") == len(deciding)


def test_occluded_slices_stay_out_of_the_cache(trained, scans, tmp_path, empty_cache, monkeypatch):
    checkpoint, source = trained("fesae"), scans / "61.png"
    ranking_alone = slicewise.explain(checkpoint, source, out=tmp_path / "a", max_slices=0)
    assert ranking_alone.maps.empty and len(ranking_alone.ranking)
    written = {}
    monkeypatch.setattr(Cache, "put_many", lambda self, items: written.update(items))
    assert slicewise.explain(checkpoint, source, out=tmp_path / "b").maps["peak"][0] > 0
    assert not written


@pytest.mark.parametrize("name", ["network", "stack"])
def test_blank_and_tiny_slices_are_drawn(name, trained, tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("L", (30, 20)).save(tmp_path / "in/blank.png")
    Image.fromarray(head("tumour", 0)[::8, ::8]).save(tmp_path / "in/tiny.png")
    result = slicewise.explain(trained(name), tmp_path / "in", out=tmp_path / "out")
    assert np.isfinite(result.maps["peak"]).all() and result.maps["unfamiliar"][0]
    assert Image.open(tmp_path / "out/heatmaps/tiny.png").size == (10, 8)


def test_earlier_results_and_inputs_are_kept(trained, tmp_path):
    def explain(**options):
        return slicewise.explain(trained("network"), tmp_path / "heatmaps", **options)

    (tmp_path / "heatmaps").mkdir()
    Image.fromarray(head("tumour", 0)).save(tmp_path / "heatmaps/a.png")
    with pytest.raises(slicewise.SlicewiseError, match="is one of the inputs"):
        explain(out=tmp_path, overwrite=True)
    first = explain(out=tmp_path / "out").report.read_bytes()
    with pytest.raises(slicewise.SlicewiseError, match="--overwrite"):
        explain(out=tmp_path / "out")
    with pytest.raises(slicewise.SlicewiseError, match="negative"):
        explain(out=tmp_path / "other", max_slices=-1)
    assert explain(out=tmp_path / "out", overwrite=True).report.read_bytes() == first
