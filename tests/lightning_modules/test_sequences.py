"""Studies of several sequences, through every kind of recipe."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import slicewise
from datamodules import SliceDataModule, spill
from lightning_modules import FineTune, Tuning
from slicewise import SlicewiseError
from slicewise_core.data.phantoms import draw_subject
from slicewise_core.features.backbone import Backbone
from slicewise_core.features.sequences import for_sequences
from slicewise_core.specs import describe

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """A manifest of 60 subjects whose tumour shows on FLAIR only. Every sixth lacks its T1."""
    folder, rng, rows = tmp_path_factory.mktemp("studies"), np.random.default_rng(0), []
    for number in range(60):
        label = ("normal", "tumour")[number // 30]
        for sequence, drawn in (("t1", "normal"), ("flair", label)):
            if sequence == "flair" or number % 6:
                path = folder / f"{number}-{sequence}.png"
                Image.fromarray(draw_subject(drawn, 1, 64, rng)[0]).save(path)
                rows.append((path, label, f"s{number}", sequence))
    table = pd.DataFrame(rows, columns=["path", "label", "subject", "sequence"])
    table.to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def rewritten(studies, folder, change):
    change(pd.read_csv(studies)).to_csv(folder / "changed.csv", index=False)
    return folder / "changed.csv"


def test_sequences_are_matched_by_name_and_an_unseen_one_is_left_out(
    name, make, studies, trainer, tmp_path
):
    data = SliceDataModule(studies, val_fraction=0.25)
    (fit := trainer()).fit(model := make(name), data)
    assert model.sequences == ["t1", "flair"]
    expected = torch.cat(fit.predict(model, data))
    assert expected.shape == (60, 2) and expected.isfinite().all()

    def with_another(table):
        other = table.query("sequence == 'flair'").assign(sequence="t2")
        copies = [tmp_path / f"{subject}.png" for subject in other["subject"]]
        for copy in copies:
            Image.fromarray(np.eye(64, dtype=np.uint8) * 255).save(copy)
        return pd.concat([other.assign(path=copies), table.sort_values("sequence", kind="stable")])

    loaded = slicewise.load(fit.checkpoint_callback.best_model_path)
    table = loaded.predict(rewritten(studies, tmp_path, with_another))
    np.testing.assert_allclose(table.filter(like="p_"), expected, atol=2e-3)


def test_a_study_that_lacks_a_sequence_is_classified_by_the_others(
    make, studies, trainer, tmp_path
):
    whole = rewritten(
        studies, tmp_path, lambda table: table[table.duplicated("subject", keep=False)]
    )
    trainer().fit(model := make("linear"), SliceDataModule(whole))
    flair = rewritten(studies, tmp_path, lambda table: table.query("sequence == 'flair'"))
    table = slicewise.Model(model, model.device).predict(flair)
    assert (table["prediction"] == pd.read_csv(flair)["label"]).mean() > 0.9


def test_columns_carry_the_sequences_name(studies, tmp_path):
    both = slicewise.features("glcm-stacking", studies).set_index("subject")
    alone = slicewise.features("glcm-stacking", studies, settings={"data.sequences": ["flair"]})
    assert list(both["label"]) == list(alone["label"]) == ["normal"] * 30 + ["tumour"] * 30
    np.testing.assert_allclose(both["flair_contrast"], alone["contrast"])
    assert list(both.index[both["t1_contrast"].isna()]) == [f"s{n}" for n in range(0, 60, 6)]


def test_a_widened_network_sees_each_sequence_on_its_own():
    network = for_sequences(
        Backbone("test_resnet", "random", 32, precision="float32"), list("abcd")
    )
    slices = torch.randint(256, (1, 4, 32, 32), dtype=torch.uint8)
    for channel in range(4):
        assert not network(slices.index_fill(1, torch.tensor(channel), 0)).allclose(network(slices))
    assert not network(slices.flip(1)).allclose(network(slices))


@pytest.mark.parametrize("name", ["fesae", "network"])
def test_the_commands_take_sequences(name, make, run, studies, tmp_path):
    config = {"model": describe(make(name)), "data": {"folds": 2}, "trainer": {"max_epochs": 2}}
    assert slicewise.crossval(config, studies, out=tmp_path / "folds")["n_slices"] == 60
    slicewise.fit(config, studies, out=tmp_path / "run")
    model, source = ("--ckpt_path", tmp_path / "run/model.ckpt"), ("--data.source", studies)
    for command, out in (("test", "t"), ("predict", "p.csv"), ("features", "f.csv")):
        assert run(command, *model, *source, "--out", tmp_path / out)[0] == 0
    assert run("explain", *model, *source, "--max_slices", 2, "--out", tmp_path / "e")[0] == 0
    assert "Working on flair" in run("segment", *source, "--out", tmp_path / "s")[1]
    status, printed = run(
        "predict", *model, *source, "--data.sequences=[t1]", "--out", tmp_path / "q.csv"
    )
    assert status == 1 and "['t1', 'flair']" in printed

    assert slicewise.export(model[1], out=tmp_path / "m.onnx")["sequences"] == ["t1", "flair"]
    exported = slicewise.predict(tmp_path / "m.onnx", studies, out=tmp_path / "onnx.csv")
    np.testing.assert_allclose(
        exported.filter(like="p_"), pd.read_csv(tmp_path / "p.csv").filter(like="p_"), atol=0.03
    )


def test_a_model_of_pictures_does_not_average_sequences(fesae_run, studies):
    with pytest.raises(SlicewiseError, match=r"--data\.sequences"):
        slicewise.load(fesae_run / "model.ckpt").predict(studies)


def test_training_slices_on_disk_give_the_same_network(studies, trainer, monkeypatch):
    def train():
        torch.manual_seed(0)
        model = FineTune(Backbone("test_resnet", "random", 32), Tuning(epochs=1))
        trainer().fit(model, SliceDataModule(studies))
        return model.output.weight

    in_memory = train()
    monkeypatch.setattr(spill, "_MOST_BYTES", 0)
    assert train().equal(in_memory)


def test_classes_are_renamed_and_merged(phantoms):
    merged = SliceDataModule(phantoms, class_map={"stroke": "lesion", "tumour": "lesion"})
    assert merged.slices.table["label"].value_counts().to_dict() == {
        "lesion": 60,
        "alzheimer": 30,
        "normal": 30,
    }
    with pytest.raises(SlicewiseError, match="'tumor'"):
        len(SliceDataModule(phantoms, class_map={"tumor": "lesion"}).slices)
