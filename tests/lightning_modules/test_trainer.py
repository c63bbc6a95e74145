"""Recipes under a plain Lightning Trainer."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import slicewise
from datamodules import SliceDataModule
from lightning_modules import FESAE, FineTune, Recipe, Tuning
from lightning_modules.frozen import FeatureHead
from slicewise import SlicewiseError
from slicewise.runs.config import shipped
from slicewise_core.data.options import ReadOptions
from slicewise_core.data.phantoms import CLASSES, write_phantoms
from slicewise_core.features.fesae import FESAEFeatures
from slicewise_core.features.network import SmallCNN
from slicewise_core.specs import describe

pytestmark = pytest.mark.filterwarnings("ignore")


class Watch(Callback):
    """Notes each batch, each step's gradient norm, and each validation's metrics."""

    def __init__(self):
        self.batches, self.norms, self.validations = [], [], []

    def on_train_batch_end(self, trainer, model, *_):
        self.batches.append(model.stage.title)
        weights = [each for group in trainer.optimizers[0].param_groups for each in group["params"]]
        self.norms.append(torch.nn.utils.get_total_norm([each.grad for each in weights]).item())

    def on_validation_end(self, trainer, model):
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
            self.validations.append(metrics | {"stage": model.stage.title})


def probabilities(trainer, model, data):
    return torch.cat(trainer().predict(model, data))


def test_a_plain_trainer_gives_the_model_of_slicewise_fit(
    name, make, data, trainer, phantoms, tmp_path
):
    config = {"model": describe(model := make(name)), "data": {"val_fraction": 0.25}}
    (plain := trainer()).fit(model, data)
    metrics = slicewise.fit(config, phantoms, out=tmp_path / "run")
    expected = slicewise.load(tmp_path / "run/model.ckpt").predict(phantoms)

    np.testing.assert_allclose(
        probabilities(trainer, model, data), expected.filter(like="p_"), atol=1e-4
    )
    assert model.temperature != 1
    table = slicewise.Model(model, model.device).predict(phantoms)
    assert table["unfamiliar"].equals(expected["unfamiliar"])
    assert table["unfamiliar"].iloc[data.split.train].mean() < 0.1
    assert plain.test(model, data)[0]["test_accuracy"] == pytest.approx(metrics["accuracy"])
    # A head that was refitted on the validation part is not flattered by that.
    validated = plain.validate(model, data)[0]
    assert validated["val_accuracy"] == pytest.approx(metrics["validation"]["accuracy"])


def test_a_head_is_fitted_on_a_trained_network(make, data, trainer):
    before = make("network-linear").extractor.state_dict()
    trainer().fit(model := make("network-linear"), data)
    assert not any(value.equal(before[key]) for key, value in model.extractor.state_dict().items())
    rows = np.concatenate([data.split.train, data.split.val])
    np.testing.assert_allclose(
        model.pipeline[0].mean_, data.features(model.extractors, rows).mean(0), atol=1e-5
    )


def test_stock_callbacks_work_and_the_best_epoch_ships(name, make, data, trainer, phantoms):
    saver, watch = ModelCheckpoint(monitor="val_loss"), Watch()
    fit = trainer(callbacks=[EarlyStopping("val_loss"), saver, watch])
    fit.fit(model := make(name), data)

    seen = pd.DataFrame(watch.validations)
    assert list(seen["stage"].unique()) == list(model.plan)
    assert seen[["val_loss", "val_accuracy"]].notna().all(axis=None)
    best = seen["val_loss"][seen["stage"] == seen["stage"].iloc[-1]].min()
    assert fit.validate(model, data)[0]["val_loss"] == pytest.approx(best, abs=2e-3)
    assert saver.best_model_score == pytest.approx(best)

    expected = probabilities(trainer, model, data)
    for loader in (type(model), Recipe):
        loaded = loader.load_from_checkpoint(saver.best_model_path)
        torch.testing.assert_close(probabilities(trainer, loaded, data), expected)
    table = slicewise.load(saver.best_model_path).predict(phantoms)
    np.testing.assert_allclose(table.filter(like="p_"), expected, atol=1e-4)
    torch.testing.assert_close(torch.cat(fit.predict(make(name), data, ckpt_path="best")), expected)


@pytest.mark.parametrize(("monitor", "mode"), [("val_loss", "min"), ("val_accuracy", "max")])
def test_early_stopping_ends_a_stage_and_returns_to_its_best_epoch(monitor, mode, data, trainer):
    data.labels[data.split.val] = (data.labels[data.split.val] + 1) % 4  # So that it gets worse.
    model = FESAE(FESAEFeatures(), (16,), pretrain_epochs=6, softmax_epochs=40, batch_size=16)
    fit = trainer(callbacks=[EarlyStopping(monitor, mode=mode), watch := Watch()])
    fit.fit(model, data)
    scores = pd.DataFrame(watch.validations).groupby("stage")[monitor]
    assert scores.size()["pretrain_1"] == 6 and scores.size()[["softmax", "finetune"]].max() < 40
    best = scores.agg(mode)["finetune"]
    assert fit.validate(model, data)[0][monitor] == pytest.approx(best, abs=1e-4)


def test_clipping_accumulation_and_limits_mean_what_lightning_says(name, make, data, trainer):
    options = {"max_epochs": 2, "gradient_clip_val": 1e-3, "accumulate_grad_batches": 2}
    fit = trainer(callbacks=[watch := Watch()], limit_train_batches=4, **options)
    fit.fit(model := make(name), data)
    batches = pd.Series(watch.batches).value_counts()
    assert set(batches) <= {1, 8} and set(batches.index) == set(model.plan)
    assert fit.global_step == sum(math.ceil(count / 2) for count in batches)
    stepped = [
        norm for norm, title in zip(watch.norms, watch.batches, strict=True) if batches[title] == 8
    ]
    assert max(stepped[1::2], default=0) < 1.01e-3
    assert model.fitted and fit.max_epochs == 2


@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": True},
        {"overfit_batches": 2, "max_epochs": 1},
        {"limit_train_batches": 0.5, "val_check_interval": 0.5, "max_epochs": 1},
        {"check_val_every_n_epoch": 2, "max_epochs": 2},
        {"limit_val_batches": 0, "max_epochs": 1, "profiler": "simple"},
        {"precision": "bf16-mixed", "max_epochs": 1},
    ],
    ids=str,
)
def test_every_stage_runs_under_other_settings(options, make, data, trainer):
    trainer(callbacks=[watch := Watch()], **options).fit(model := make("stack"), data)
    assert set(watch.batches) == set(model.plan) and len(model.plan) == 7
    assert probabilities(trainer, model, data).isfinite().all()


def test_max_steps_still_fits_a_head_but_never_passes_off_half_a_model(
    make, data, trainer, tmp_path
):
    (fit := trainer(max_steps=5)).fit(model := make("network-linear"), data)
    assert fit.global_step == 5 and probabilities(trainer, model, data).shape == (120, 4)
    with pytest.warns(match="stopped in pretrain_1"):
        (fit := trainer(max_steps=5)).fit(model := make("fesae"), data)
    fit.save_checkpoint(tmp_path / "early.ckpt")
    with pytest.raises(SlicewiseError, match="stopped in pretrain_1"):
        slicewise.load(tmp_path / "early.ckpt").predict(np.eye(8))


def test_fit_goes_on_from_any_epoch_as_if_unbroken(name, make, data, trainer, tmp_path):
    saver = ModelCheckpoint(tmp_path / "all", "{epoch:02d}", save_top_k=-1)
    (whole := trainer(callbacks=[saver], max_epochs=2)).fit(model := make(name), data)
    expected = probabilities(trainer, model, data)
    for file in sorted((tmp_path / "all").iterdir()):
        (fit := trainer(max_epochs=2, enable_checkpointing=False)).fit(
            resumed := make(name), data, ckpt_path=file
        )
        assert fit.global_step == whole.global_step and resumed.history == model.history
        torch.testing.assert_close(probabilities(trainer, resumed, data), expected)


def test_a_finished_checkpoint_goes_on_under_a_higher_limit(
    make, data, trainer, phantoms, tmp_path
):
    (first := trainer(max_epochs=2)).fit(make("network"), data)
    first.save_checkpoint(file := tmp_path / "two.ckpt", weights_only=True)
    (second := trainer(max_epochs=4)).fit(make("network"), data, ckpt_path=file)
    assert (second.current_epoch, second.global_step) == (4, 2 * first.global_step)
    with pytest.raises(SlicewiseError, match="another split"):
        trainer().fit(make("network"), SliceDataModule(phantoms), ckpt_path=file)


@pytest.mark.parametrize("name", ["fesae", "network", "network-linear", "stack"])
def test_lr_find_sets_the_first_rate_and_leaves_no_other_trace(name, make, data, trainer):
    fit, model = trainer(), make(name)
    finder = Tuner(fit).lr_find(model, datamodule=data, num_training=20, early_stop_threshold=None)
    assert model.lr == finder.suggestion() and repr(model.lr) in repr(dict(model.hparams))
    fit.fit(model, data)
    other = make(name)
    other.lr = model.lr
    trainer().fit(other, data)
    torch.testing.assert_close(
        probabilities(trainer, model, data), probabilities(trainer, other, data)
    )


def test_a_rate_that_is_found_within_fit_is_used(make, data, trainer):
    finder = LearningRateFinder(num_training_steps=20, early_stop_threshold=None)
    (fit := trainer(callbacks=[finder])).fit(model := make("network"), data)
    assert fit.optimizers[0].defaults["lr"] == model.learning_rate != 3e-3
    assert fit.current_epoch == 4


def test_averaged_weights_are_calibrated(make, data, trainer):
    trainer(callbacks=[WeightAveraging()]).fit(model := make("network"), data)
    scores, _ = model.validation_scores(data.training_data())
    torch.testing.assert_close(model.held_out["scores"], scores)


def test_networks_take_an_optimiser_a_scheduler_and_a_loss(data, trainer):
    calls = []

    def loss(logits, labels):
        calls.append(len(labels))
        return torch.nn.functional.multi_margin_loss(logits, labels)

    model = FineTune(SmallCNN(32, (8,)), Tuning(epochs=3, loss=loss))
    model.optimizer = lambda weights: torch.optim.SGD(weights, lr=0.08)
    model.lr_scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    (fit := trainer()).fit(model, data)
    assert sum(calls) == 3 * len(data.split.train)
    assert fit.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)
    assert Recipe.load_from_checkpoint(fit.checkpoint_callback.best_model_path).fitted


@pytest.mark.parametrize("name", ["network", "fesae", "linear"])
def test_a_users_own_loaders(name, make, trainer, tmp_path):
    def loader(seed, **options):
        folder = write_phantoms(
            tmp_path / str(seed), subjects=8, slices=2, size=48, seed=seed
        ).parent
        return DataLoader(ImageFolder(folder, ToTensor()), batch_size=8, **options)

    (fit := trainer()).fit(model := make(name), loader(0, shuffle=True), val := loader(1))
    assert model.classes == list(CLASSES) and model.temperature != 1
    predicted = torch.cat(fit.predict(model, val)).argmax(1)
    accuracy = (predicted == torch.tensor(val.dataset.targets)).float().mean().item()
    assert fit.test(model, val)[0]["test_accuracy"] == pytest.approx(accuracy) and accuracy > 0.3
    saved = slicewise.load(fit.checkpoint_callback.best_model_path)
    assert saved.predict(tmp_path / "0")["unfamiliar"].mean() < 0.3


def test_a_loader_needs_no_class_names_but_it_needs_images(make, trainer):
    images, labels = torch.randn(8, 1, 32, 32), torch.arange(8) % 2
    trainer().fit(model := make("network"), DataLoader(TensorDataset(images, labels), 4))
    assert model.classes == ["0", "1"]
    with pytest.raises(SlicewiseError, match=r"must be \(B, 1 or 3, H, W\)"):
        trainer().fit(make("network"), DataLoader(TensorDataset(images[:, 0], labels), 4))


def test_the_datamodule_serves_any_module_and_follows_the_global_seed(data, trainer, monkeypatch):
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.rows = torch.nn.Linear(224 * 224, 4), 0

        def training_step(self, batch):
            slices, labels = batch
            self.rows += len(labels)
            return torch.nn.functional.cross_entropy(self.layer(slices.flatten(1) / 255), labels)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer(max_epochs=1).fit(model := Plain(), data)
    assert model.rows == len(data.split.train)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that it is put back.
    seed_everything(5)
    assert list(SliceDataModule(data.source).split.test) != list(data.split.test)


def test_other_scans_are_read_as_in_training_and_matched_by_class_name(make, trainer, tmp_path):
    def write(folder, **options):
        write_phantoms(folder, subjects=8, slices=2, size=64, **options)
        for file in folder.glob("*/*.png"):
            grey = np.asarray(Image.open(file))
            Image.fromarray(np.dstack([255 - grey, 0 * grey + 9, grey])).save(file)
        return folder

    blue = SliceDataModule(write(tmp_path / "a"), read=ReadOptions(channel="blue"))
    (fit := trainer()).fit(model := make("linear"), blue)
    other = SliceDataModule(write(tmp_path / "b", classes=["normal", "tumour"], seed=1))
    assert fit.test(model, other)[0]["test_accuracy"] > 0.8


def test_a_head_of_ones_own_needs_three_methods(data, trainer):
    class Linear(FeatureHead):
        def make_output_layer(self, n_classes):
            width = len(self.feature_names)
            self.layers = torch.nn.Sequential(
                torch.nn.BatchNorm1d(width), torch.nn.Linear(width, n_classes)
            )

        def scores(self, features):
            return self.layers(features)

        def stages(self):
            return {"linear": 40}

    (fit := trainer()).fit(model := Linear(FESAEFeatures()), data)
    loaded = Linear.load_from_checkpoint(fit.checkpoint_callback.best_model_path)
    assert (
        fit.test(loaded, data)[0]["test_accuracy"]
        == fit.test(model, data)[0]["test_accuracy"]
        > 0.5
    )


def test_a_stock_lightning_cli_trains_a_shipped_config(phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setattr("sys.argv", ["train.py"])
    args = [
        "fit",
        f"--config={shipped()['fesae']}",
        f"--data.source={phantoms}",
        "--seed_everything=0",
    ]
    args += ["--trainer.max_epochs=2", f"--trainer.default_root_dir={tmp_path}", "--optimizer=Adam"]
    cli = LightningCLI(Recipe, SliceDataModule, subclass_mode_model=True, args=args)
    again = ["test", *args[1:4], "--ckpt_path", cli.trainer.checkpoint_callback.best_model_path]
    again += [f"--trainer.default_root_dir={tmp_path}"]
    tested = LightningCLI(Recipe, SliceDataModule, subclass_mode_model=True, args=again)
    assert tested.model.output.weight.equal(cli.model.output.weight)
    assert cli.model.output.weight in set(cli.trainer.optimizers[0].state)
    assert slicewise.load(cli.trainer.checkpoint_callback.best_model_path).classes == list(CLASSES)


def test_a_network_that_runs_out_of_memory_trains_in_chunks(data, trainer, monkeypatch):
    model, embed = FineTune(SmallCNN(32, (8,)), Tuning(epochs=1)), SmallCNN.embed

    def small_device(network, images):
        if len(images) > 8 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return embed(network, images)

    monkeypatch.setattr(SmallCNN, "embed", small_device)
    before = model.extractor.layers[0][0].weight.clone()
    (fit := trainer()).fit(model, data)
    assert fit.global_step == math.ceil(len(data.split.train) / 32)
    assert not model.extractor.layers[0][0].weight.equal(before)


def test_float32_means_neither_bfloat16_nor_tf32(data, trainer):
    model, seen = FineTune(SmallCNN(32, (8,), precision="float32"), Tuning(epochs=1)), set()
    model.extractor.layers[0][0].register_forward_hook(
        lambda _, __, output: seen.add((output.dtype, torch.backends.cudnn.allow_tf32))
    )
    trainer().fit(model, data)
    slicewise.Model(model, model.device).predict(np.eye(8))
    assert seen == {(torch.float32, False)} and torch.backends.cudnn.allow_tf32
