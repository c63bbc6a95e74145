import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.nn.functional import normalize

from slicewise_core.splitting.matching import nearest as module
from slicewise_core.splitting.matching.nearest import nearest, nearest_outside


def test_blocked_search_equals_brute_force(device, monkeypatch):
    monkeypatch.setattr(module, "_PAIRS_PER_BLOCK", 1)
    generator = torch.Generator().manual_seed(0)
    views = normalize(torch.randn(2, 300, 6, 8, generator=generator), dim=(2, 3))
    flips = torch.stack([views.flip(axes) for axes in ((), (2,), (3,), (2, 3))])
    similarity = torch.einsum("vqhw,fvrhw->fvqr", views, flips).amax(0).amin(0)
    distances, rows = nearest(list(views.to(device)), 5)
    torch.testing.assert_close(1 - distances.cpu(), similarity.topk(5).values)
    torch.testing.assert_close(1 - distances.cpu(), similarity.gather(1, rows.cpu()))


@pytest.mark.parametrize(("most_exact", "least_found"), [(10**8, 1), (0, 0.98)])
def test_search_within_cells_finds_nearly_all(most_exact, least_found, device, monkeypatch):
    monkeypatch.setattr(module, "_MOST_EXACT_PAIRS", most_exact)
    vectors = normalize(torch.randn(2000, 8, generator=torch.Generator().manual_seed(0)), dim=1)
    expected = NearestNeighbors(n_neighbors=4).fit(vectors).kneighbors(return_distance=False)
    _, rows = nearest_outside(vectors.to(device), torch.arange(2000, device=device), 4)
    assert (rows.cpu().numpy() == expected).mean() >= least_found
