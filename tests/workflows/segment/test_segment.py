import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from slicewise.workflows.segment import mask_names, segment
from slicewise_core.data.phantoms import draw_subject
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.segmentation.solidity import SoliditySegmenter


def write_scan(path, size=64):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = draw_subject("tumour", 1, size, np.random.default_rng(0))[0]
    Image.fromarray(pixels).save(path)
    return pixels


def run(source, out, device="cpu", **settings):
    return segment(SliceSet.open(source, labelled=False), out, device=device, **settings)


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_masks_mirror_the_source_at_their_own_size(tmp_path, device):
    write_scan(tmp_path / "in/a/one.jpg", 80)
    volume = np.stack([write_scan(tmp_path / "in/two.v1.png")] * 2, -1)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "in/head.nii.gz")
    summary = run(tmp_path / "in", tmp_path / "out", device)
    names = {"a/one.png", "two.v1.png", "head_000.png", "head_001.png"}
    overlays = {f"overlays/{name}" for name in names}
    assert files(tmp_path / "out") == names | overlays | {
        "segmentation.csv",
        "volumes.csv",
        "head_mask.nii.gz",
    }
    mask = np.array(Image.open(tmp_path / "out/a/one.png"))
    overlay = np.array(Image.open(tmp_path / "out/overlays/a/one.png"))
    assert mask.shape == (80, 80)
    assert set(mask.ravel()) == {0, 255}
    coloured = overlay[..., 0] != overlay[..., 2]
    assert coloured.any()
    assert mask[coloured].all()
    assert (summary["slices"], summary["empty"], summary["dice"]) == (4, 0, None)


def test_dice_is_reported_for_the_slices_that_have_masks(tmp_path):
    pixels = write_scan(tmp_path / "a.png")
    write_scan(tmp_path / "b.png")
    truth = np.zeros_like(pixels, bool)
    truth[14:50, 14:50] = pixels[14:50, 14:50] > 190
    Image.fromarray(truth).save(tmp_path / "truth.png")
    (tmp_path / "list.csv").write_text("path,mask\nb.png,\na.png,truth.png\n")
    summary = run(tmp_path / "list.csv", tmp_path / "out")
    found = np.array(Image.open(tmp_path / "out/a.png")) > 0
    assert summary["scored"] == 1
    assert summary["dice"] == pytest.approx(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    table = pd.read_csv(summary["table"], index_col="path")
    assert table["dice"].isna().tolist() == [True, False]
    assert table.loc["a.png", "area"] == found.sum()


@pytest.mark.parametrize("placed", [True, False])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_a_nifti_mask_lies_on_its_scan_and_is_read_back_as_it(order, placed, tmp_path):
    class Brightest:
        labels = (1,)

        def outline(self, slices, is_volume):
            return slices[:, 0] == 255

    values = np.random.default_rng(0).integers(2, size=(5, 6, 7), dtype=np.uint8)
    affine = np.diag([-2, 1.5, -3, 1])[:, [*order, 3]]
    image = nibabel.Nifti1Image(values, affine if placed else None)
    nibabel.save(image, tmp_path / "scan.nii")
    run(tmp_path / "scan.nii", tmp_path / "out", segmenter=Brightest())
    mask = nibabel.load(tmp_path / "out/scan_mask.nii.gz")
    np.testing.assert_array_equal(mask.get_fdata(), values)
    np.testing.assert_allclose(mask.affine, nibabel.load(tmp_path / "scan.nii").affine)
    (tmp_path / "list.csv").write_text("path,mask\nscan.nii,out/scan_mask.nii.gz\n")
    scores = run(tmp_path / "list.csv", tmp_path / "again", segmenter=Brightest())["scores"]
    assert (scores["dice"], scores["hd95"]) == (1, 0)


def test_names_stay_inside_and_apart():
    expected = {
        "a.jpg": "a.png",
        "A.png": "A-3.png",
        "a-2.bmp": "a-2.png",
        "overlays/a.tif": "overlays/a-4.png",
        "../../b.png": "b.png",
        "/scans/c.dcm": "scans/c.png",
        "C:\\scans\\..\\d.JPEG": "scans/d.png",
        "1.2.840.7": "1.2.840.7.png",
    }
    table = pd.DataFrame({"path": list(expected), "slice": 0, "is_volume": False})
    assert mask_names(table) == list(expected.values())


@pytest.mark.parametrize("out", ["scans", "masks"])
def test_inputs_are_never_replaced(out, tmp_path):
    write_scan(tmp_path / "scans/a.png")
    write_scan(tmp_path / "masks/a.png")
    (tmp_path / "scans/list.csv").write_text("path,mask\na.png,../masks/a.png\n")
    before = files(tmp_path), (tmp_path / out / "a.png").read_bytes()
    with pytest.raises(SlicewiseError, match="one of the inputs"):
        run(tmp_path / "scans/list.csv", tmp_path / out, overwrite=True)
    assert (files(tmp_path), (tmp_path / out / "a.png").read_bytes()) == before


def test_earlier_masks_are_replaced_only_on_request(tmp_path):
    write_scan(tmp_path / "in/a.png")
    run(tmp_path / "in", tmp_path / "out")
    with pytest.raises(SlicewiseError, match="--overwrite"):
        run(tmp_path / "in", tmp_path / "out")
    strict = SoliditySegmenter(threshold=9)
    assert run(tmp_path / "in", tmp_path / "out", segmenter=strict, overwrite=True)["empty"] == 1
    assert not np.array(Image.open(tmp_path / "out/a.png")).any()


def test_a_link_out_of_the_folder_is_refused(tmp_path):
    write_scan(tmp_path / "in/a.png")
    (tmp_path / "out").mkdir()
    try:
        (tmp_path / "out/overlays").symlink_to(tmp_path, target_is_directory=True)
    except OSError:
        pytest.skip("This account may not make links.")
    with pytest.raises(SlicewiseError, match="link out of"):
        run(tmp_path / "in", tmp_path / "out")
