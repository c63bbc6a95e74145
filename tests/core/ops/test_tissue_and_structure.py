import numpy as np
import torch
from skimage.measure import block_reduce

from slicewise_core.ops.structure import mirror, structure_maps
from slicewise_core.ops.tissue import masked_histogram, tissue_levels, tissue_maps


def test_tissues_are_found_at_any_brightness(device):
    rng = np.random.default_rng(0)
    truth = rng.choice(3, (64, 64), p=[0.15, 0.5, 0.35])
    pixels = np.take([40, 130, 210], truth) + rng.normal(0, 3, truth.shape)
    images = torch.tensor(np.stack([pixels, pixels / 2])[:, None].round(), device=device).byte()
    masks = torch.ones_like(images, dtype=torch.bool)
    masks[..., :8] = False
    levels = tissue_levels(masked_histogram(images, masks))
    np.testing.assert_allclose(levels[:, 0].cpu(), [[40, 130, 210], [20, 65, 105]], atol=1)
    maps = tissue_maps(images, masks, levels).cpu()
    torch.testing.assert_close(maps.sum(1, keepdim=True), masks.float().cpu())
    assert (maps.argmax(1).numpy() == truth)[..., 8:].all()


def test_structure_maps_match_the_tensors_eigenvalues(device):
    pixels = np.random.default_rng(0).uniform(size=(16, 24))
    gradient = np.stack(np.gradient(pixels), -1)
    tensor = block_reduce(gradient[..., None] * gradient[..., None, :], (4, 4, 1, 1), np.mean)
    values, vectors = np.linalg.eigh(tensor)
    trace = values.sum(-1)
    coherence = np.ptp(values, axis=-1) / trace
    twice = 2 * np.arctan2(vectors[..., 0, 1], vectors[..., 1, 1])
    expected = [trace**0.5, coherence, coherence * np.cos(twice), coherence * np.sin(twice)]
    found = structure_maps(torch.tensor(pixels[None, None], device=device))
    np.testing.assert_allclose(found[0].cpu(), expected, atol=1e-9)


def test_mirror_turns_about_the_given_columns(device):
    row = torch.arange(1, 7, device=device).view(1, 1, 1, 6)
    left, right = torch.tensor([[[0]], [[4]]], device=device)
    assert mirror(row, left, right).flatten().tolist() == [4, 3, 2, 1, 0, 0]
