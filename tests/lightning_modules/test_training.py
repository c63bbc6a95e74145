import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch._subclasses import FakeTensorMode

from datamodules import SliceDataModule
from lightning_modules import FESAE, network
from slicewise.runs.config import load_config
from slicewise.runs.job import Job
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.specs import build, describe

SMALL = {"model.hidden_sizes": [32, 16, 8], "trainer.max_epochs": 2}
SMALL_CNN = {
    "model.extractor": "slicewise_core.features.network.SmallCNN",
    "model.extractor.size": 32,
}


def learn(recipe, source, settings, callbacks=(), tamper=None):
    job = Job(load_config(recipe, source, settings))
    model = job.new_model()
    if tamper:
        tamper(job.data, model)
    job.trainers.fit(model, job.data, source.parent, callbacks=callbacks)
    return model, job.data


class Changes(Callback):
    """Records which layers each stage changes."""

    def __init__(self):
        self.by_stage = {}

    def on_train_epoch_start(self, trainer, model):
        self.before = copy.deepcopy(dict(model.named_parameters()))

    def on_train_epoch_end(self, trainer, model):
        self.by_stage.setdefault(model.stage.name, set()).update(
            name.rpartition(".")[0].removeprefix("autoencoders.")
            for name, value in model.named_parameters()
            if not value.equal(self.before[name])
        )


def test_each_stage_changes_its_own_layers_only(phantoms):
    learn("fesae", phantoms, SMALL, [changes := Changes()])
    assert changes.by_stage == {
        "pretrain_1": {"0.encoder", "0.decoder"},
        "pretrain_2": {"1.encoder", "1.decoder"},
        "pretrain_3": {"2.encoder", "2.decoder"},
        "softmax": {"output"},
        "finetune": {"0.encoder", "1.encoder", "2.encoder", "output"},
    }


@pytest.mark.filterwarnings("ignore")
def test_a_plain_trainer_runs_every_stage_however_low_max_epochs_is(phantoms):
    model = FESAE(FESAEFeatures(), hidden_sizes=(16, 8), pretrain_epochs=(1, 5))
    trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False, devices=1)
    trainer.fit(model, SliceDataModule(str(phantoms)))
    stages = [stage for stage, _, metric, _ in model.history if metric == "train_loss"]
    assert stages == ["pretrain_1"] + ["pretrain_2"] * 2 + ["softmax"] * 2 + ["finetune"] * 2


def test_a_limit_that_cuts_a_stage_out_is_an_error(phantoms):
    with pytest.raises(SlicewiseError, match="stopped in pretrain_"):
        learn("fesae", phantoms, SMALL | {"trainer.max_steps": 3})


def test_early_stopping_on_an_unknown_metric_names_the_real_ones(phantoms):
    with pytest.raises(SlicewiseError, match="Monitor val_loss"):
        learn("fesae", phantoms, SMALL, [EarlyStopping("val_los")])


def test_dynamic_alpha_is_chosen_per_layer_and_a_fixed_one_stays(phantoms):
    dynamic, _ = learn("fesae", phantoms, SMALL | {"trainer.max_epochs": 15, "model.batch_size": 8})
    assert 0.5 <= dynamic.autoencoders[0].energy.alpha < 1
    fixed, _ = learn("fesae", phantoms, SMALL | {"model.alpha": 0.4})
    assert [each.energy.alpha for each in fixed.autoencoders] == [0.4] * 3


def test_rejected_features_play_no_part(phantoms):
    selector = {"class_path": "sklearn.feature_selection.SelectFromModel", "init_args": {
        "estimator": {"class_path": "sklearn.linear_model.RidgeClassifier"}, "max_features": 20
    }}  # fmt: skip
    model, data = learn("fesae", phantoms, SMALL | {"model.selector": selector})
    features = data.features(model.extractors)
    assert model.selected.sum() == 20
    assert model.scores(features * model.selected).equal(model.scores(features))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("fesae", SMALL), ("glcm-stacking", {}), ("xg-ada-rf", SMALL_CNN | {"trainer.max_epochs": 5})],
)
def test_the_test_part_cannot_change_the_model(recipe, settings, phantoms):
    def spoil_test_part(data, model):
        test, train = data.split.test, data.split.train
        rows = np.arange(len(data.slices))
        rows[test] = train[0]
        data.labels[test] = 0
        data.slices = data.slices.subset(rows)

    clean, data = learn(recipe, phantoms, settings)
    spoiled, _ = learn(recipe, phantoms, settings, tamper=spoil_test_part)
    features = data.features(clean.extractors)
    assert data.features(spoiled.extractors).allclose(features, atol=1e-4)
    assert spoiled.probabilities(features).allclose(clean.probabilities(features), atol=1e-3)


def test_fine_tuning_stops_early_and_returns_to_its_best_epoch(phantoms):
    def spoil_validation(data, model):
        data.labels[data.split.val] = (data.labels[data.split.val] + 1) % 4

    settings = SMALL_CNN | {"model.tuning": {"epochs": 30, "patience": 2, "learning_rate": 0.01}}
    settings |= {"model.extractor.mirror": False, "model.extractor.precision": "float32"}
    settings |= {"trainer.precision": 32}
    model, data = learn("finetune", phantoms, settings, tamper=spoil_validation)
    losses = [value for *_, metric, value in model.history if metric == "val_loss"]
    assert len(losses) == np.argmin(losses) + 3 < 30
    final = torch.nn.functional.cross_entropy(model.held_out["scores"], data.labels[data.split.val])
    assert final.item() == pytest.approx(min(losses), abs=1e-3)


def test_a_stack_leans_on_its_better_member(phantoms):
    def member(head):
        arguments = {"extractor": describe(FESAEFeatures()), "steps": [
            {"class_path": "sklearn.preprocessing.StandardScaler"}, head
        ]}  # fmt: skip
        return {"class_path": "lightning_modules.EstimatorHead", "init_args": arguments}

    members = {
        "good": member({"class_path": "sklearn.linear_model.LogisticRegression"}),
        "guess": member({"class_path": "sklearn.dummy.DummyClassifier"}),
    }
    config = {"model": {"class_path": "lightning_modules.Stack", "init_args": {"members": members}}}
    model, data = learn(config, phantoms, {})
    features = data.features(model.extractors)
    assert model.weights[0] > model.weights[1]
    alone = model.member_probabilities(features)["good"]
    assert model.probabilities(features).argmax(1).equal(alone.argmax(1))


@pytest.mark.parametrize("name", ["fesae", "network"])
def test_each_stages_step_stays_on_a_gpu_and_never_waits_for_it(name, make, data, monkeypatch):
    monkeypatch.setattr(network, "free_memory", lambda device: 2**33)
    model = make(name)
    model.tuning = replace(model.tuning, scanner=1)
    model.begin_fit(data.training_data())
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for layer in model.modules():
            for key, value in [
                *layer.named_parameters(recurse=False),
                *layer.named_buffers(recurse=False),
            ]:
                moved = torch.empty_like(fake.from_tensor(value), device="cuda")
                setattr(
                    layer,
                    key,
                    torch.nn.Parameter(moved, False)
                    if isinstance(value, torch.nn.Parameter)
                    else moved,
                )
        labels = torch.zeros(8, dtype=torch.long, device="cuda")
        for stage in model.make_plan():
            if name == "network":
                stage._criterion = torch.nn.CrossEntropyLoss()
                inputs = torch.zeros(8, 1, 32, 32, dtype=torch.uint8, device="cuda")
            else:
                inputs = stage.encode(torch.zeros(8, len(model.feature_names), device="cuda"))
            assert stage.loss(inputs, labels).is_cuda and stage.scores(inputs).shape == (8, 4)


@pytest.mark.parametrize("recipe", ["fesae", "network"])
def test_a_compiled_loss_trains_the_same_weights(recipe, make, data, trainer):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    (callback,) = build(load_config("compile")["trainer"]["callbacks"])
    callback.backend = backend
    plain, compiled = make(recipe), make(recipe)
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    trainer(**options).fit(plain, data)
    trainer(callbacks=[callback], **options).fit(compiled, data)
    assert len(graphs) >= len(compiled.plan)
    torch.testing.assert_close(list(compiled.parameters()), list(plain.parameters()))
