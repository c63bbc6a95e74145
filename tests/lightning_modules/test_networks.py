"""What a network learns from masks, and the settings of its fine-tuning."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from PIL import Image
from scipy import ndimage

from datamodules import SliceDataModule
from lightning_modules import FineTune, Tuning
from slicewise_core.features.backbone import Backbone
from slicewise_core.features.network import SmallCNN
from slicewise_core.nn.layerwise import usual_learning_rate
from slicewise_core.nn.lesions import lesion_centres, lesion_loss
from slicewise_core.nn.warping import warp


def write_spots(folder, masked):
    """Slices with a dark and a bright spot, only one of which the masks mark."""
    rng, rows = np.random.default_rng(0), []
    y, x = np.mgrid[:64, :64]
    for number in range(48):
        image = rng.uniform(90, 130, (64, 64))
        corners = rng.permutation([(16, 16), (16, 48), (48, 16), (48, 48)])
        dark, bright = (np.hypot(y - row, x - column) < 11 for row, column in corners[:2])
        image[dark], image[bright] = 30, 250
        Image.fromarray(image.astype(np.uint8)).save(folder / f"{number}.png")
        Image.fromarray(dark).save(folder / f"{number}-mask.png")
        mask = f"{number}-mask.png" if masked(number) else ""
        rows.append((f"{number}.png", "ab"[number % 2], f"s{number}", mask))
    table = pd.DataFrame(rows, columns=["path", "label", "subject", "mask"])
    table.to_csv(folder / "manifest.csv", index=False)
    return SliceDataModule(folder / "manifest.csv")


def locating(**options):
    torch.manual_seed(0)
    return Backbone("test_resnet", "random", 64, trainable=True, lesion_map=True, **options)


def test_some_masks_teach_the_map_where_to_look(tmp_path, trainer):
    data = write_spots(tmp_path, lambda number: number % 3)
    tuning = Tuning(epochs=8, batch_size=8, learning_rate=5e-3, averaged_epochs=1)
    model, maps = FineTune(locating(close_up=32), tuning), []
    trainer(enable_checkpointing=False).fit(model, data)
    model.extractor.lesion_map.register_forward_hook(lambda _, __, out: maps.append(out[0]))
    model.cpu()(torch.from_numpy(data.slices.pixels(range(48))))
    found = ((lesion_centres(maps[0]) + 1) * 32).int().tolist()
    masks = [np.array(Image.open(tmp_path / f"{number}-mask.png")) for number in range(48)]
    assert np.mean([mask[y, x] for mask, (x, y) in zip(masks, found, strict=True)]) > 0.8


def test_without_masks_the_labels_alone_train_the_map(data, trainer):
    model = FineTune(locating(close_up=32), Tuning(epochs=1))
    before = model.extractor.lesion_map.layers[0].bias.clone()
    trainer(enable_checkpointing=False).fit(model, data)
    assert model.fitted and not model.extractor.lesion_map.layers[0].bias.cpu().equal(before)


def test_a_missing_mask_is_not_taken_for_an_empty_one():
    masks = torch.zeros(3, 1, 16, 16)
    masks[0], masks[2, :, 2:6, 8:16] = -1, 1
    logits = torch.zeros(3, 1, 4, 4)
    losses = lesion_loss(logits, masks)
    assert losses[0] == 0 and losses[1] == pytest.approx(np.log(2) + 1 - 1 / 129)
    torch.manual_seed(0)
    centres = torch.stack([lesion_centres(logits, masks) for _ in range(200)]).mean(0)
    np.testing.assert_allclose(centres, [[0, 0], [0, 0], [0.5, -0.5]], atol=0.02)


def test_a_mask_is_cropped_by_the_head_and_not_by_itself():
    slices = torch.zeros(1, 1, 64, 64, dtype=torch.uint8)
    slices[..., 16:48, 16:48], masks = 100, torch.zeros_like(slices)
    masks[..., :32, :32] = 254
    both = SmallCNN(16, (4,)).preprocess(slices, masks)[0]
    assert (both[0] == 100).all() and (both[1, :7, :7] == 254).all() and not both[1, 9:].any()


def test_a_turn_is_scipys_and_predictions_average_over_turns():
    images = torch.rand(1, 1, 64, 64, generator=torch.Generator().manual_seed(0)).mul(255).byte()
    turned = ndimage.rotate(images / 255, 10, (2, 3), False, order=1, mode="grid-constant")
    moves = torch.tensor([[np.radians(10), 1, 1, 0, 0]], dtype=torch.float32)
    np.testing.assert_allclose(warp(images / 255, moves, (64, 64)), turned, atol=1e-4)
    network = Backbone("test_resnet", "random", 64, precision="float32", rotations=[10])
    expected = (network.embed(images / 255) + network.embed(torch.from_numpy(turned))) / 2
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-3)


def test_transformers_get_the_lowest_rate_and_batch_norm_the_highest():
    with torch.device("meta"):
        names = ("test_vit", "convnext_tiny", "test_convnext", "test_resnet")
        rates = [usual_learning_rate(timm.create_model(name)) for name in names]
    assert rates == sorted(set(rates)) and rates[-1] == 1e-3


def test_frozen_layers_stay_and_early_ones_learn_slower(data, trainer):
    tuning = Tuning(epochs=1, freeze=0.1, freeze_depthwise=True, layer_decay=0.5, weight_decay=0)
    model = FineTune(Backbone("test_convnext", "random", 32, trainable=True), tuning)
    before = {key: value.clone() for key, value in model.extractor.model.named_parameters()}
    trainer(enable_checkpointing=False).fit(model, data)
    after = model.extractor.model.cpu().state_dict()
    moved = {key: (after[key] - value).abs().max() for key, value in before.items()}
    assert moved["stem.0.weight"] == moved["stages.3.blocks.0.conv_dw.weight"] == 0
    early, late = (moved[f"stages.{stage}.downsample.1.weight"] for stage in (1, 3))
    assert 0 < early < late / 8


@pytest.mark.parametrize(("count", "learns"), [(3, False), (4, True)])
def test_a_first_layer_that_repeats_its_kernels_is_never_frozen(count, learns):
    model = FineTune(Backbone("test_convnext", "random", 32, trainable=True), Tuning(freeze=0.5))
    model.set_sequences(["t1", "t2", "flair", "dwi"][:count])
    model.make_plan()
    assert model.extractor.model.stem[0].weight.requires_grad == learns


def test_the_last_epochs_are_averaged_and_a_resumed_fit_gets_the_same_mean(data, trainer, tmp_path):
    def fit(*callbacks, **options):
        torch.manual_seed(0)
        model = FineTune(SmallCNN(32, (4,)), Tuning(epochs=4, averaged_epochs=3))
        trainer(callbacks=list(callbacks)).fit(model, data, **options)
        return model.output.weight

    seen = []
    note = LambdaCallback(on_validation_end=lambda _, x: seen.append(x.output.weight.clone()))
    kept = fit(note, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    torch.testing.assert_close(kept, torch.stack(seen[-3:]).mean(0))
    torch.testing.assert_close(fit(ckpt_path=tmp_path / "epoch=2.ckpt"), kept)
