import pytest
import torch

from slicewise_core.ops.glcm import glcm, glcm_properties
from slicewise_core.ops.pairs import pair_properties


@pytest.mark.parametrize("shape", [(17, 23), (1, 9)])
@pytest.mark.parametrize(("least", "levels"), [(0, 256), (254, 256), (255, 256), (0, 5)])
def test_pairs_give_what_the_matrix_gives(shape, least, levels, device):
    seeded = torch.Generator().manual_seed(0)
    images = torch.randint(least, levels, (2, 2, *shape), generator=seeded).byte().to(device)
    expected = glcm_properties(glcm(images, levels=levels).double()).float()
    torch.testing.assert_close(pair_properties(images, levels=levels), expected)
