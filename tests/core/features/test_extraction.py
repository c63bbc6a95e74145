import pytest
import torch

from slicewise.runs.config import load_config
from slicewise.runs.job import Job
from slicewise.runs.run_folder import RunFolder
from slicewise_core.data.cache import Cache
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.extraction import extract
from slicewise_core.features.identity import identity
from slicewise_core.features.network import SmallCNN
from slicewise_core.features.prefetch import Prefetch

CPU = torch.device("cpu")


class Brightness(Extractor):
    def __init__(self, offset=0.0):
        super().__init__()
        self.feature_names, self.offset, self.rows = ["brightness"], offset, 0
        self.register_buffer("gain", torch.ones(()))

    def forward(self, slices, masks=None):
        self.rows += len(slices)
        return slices.float().mean((2, 3)) * self.gain + self.offset


@pytest.fixture
def slices(phantoms, empty_cache):
    return SliceSet.open(phantoms)


def test_each_row_is_computed_once(slices):
    extractor = Brightness()
    extract(extractor, slices.subset(range(0, len(slices), 2)), CPU)
    features = extract(extractor, slices, CPU)
    assert extractor.rows == len(slices)
    assert features[:, 0].tolist() == pytest.approx(slices.pixels(range(120)).mean((1, 2, 3)))


def test_other_settings_weights_or_version_are_computed_anew(slices, monkeypatch):
    plain = extract(Brightness(), slices, CPU)
    assert extract(Brightness(offset=1), slices, CPU).equal(plain + 1)
    trained = Brightness()
    trained.gain.fill_(2)
    assert extract(trained, slices, CPU).equal(plain * 2)
    monkeypatch.setattr(Brightness, "version", 2)
    extract(newer := Brightness(), slices, CPU)
    assert newer.rows == len(slices)


def test_a_damaged_cache_gives_the_same_features(slices):
    expected = extract(Brightness(), slices, CPU)
    for store in Cache().folder.iterdir():
        store.write_bytes(store.read_bytes()[:5000] + b"\xff" * 50_000)
    assert extract(Brightness(), slices, CPU).equal(expected)


def test_prefetching_extracts_while_files_are_decoded(phantoms, empty_cache):
    extractor = Brightness()
    with Prefetch([extractor], CPU) as listener:
        slices = SliceSet.open(phantoms, listener=listener)
    assert extractor.rows == len(slices)
    features = extract(extractor, slices, CPU)
    assert extractor.rows == len(slices)
    assert features[:, 0].tolist() == pytest.approx(slices.pixels(range(120)).mean((1, 2, 3)))


def test_prefetching_hides_no_fault(phantoms, empty_cache):
    extractor = Brightness(offset=float("nan"))
    with Prefetch([extractor], CPU) as listener:
        slices = SliceSet.open(phantoms, listener=listener)
    with pytest.raises(SlicewiseError, match="not finite"):
        extract(extractor, slices, CPU)


def test_nan_is_refused_by_file_name(slices):
    with pytest.raises(SlicewiseError, match=r"not finite for alzheimer/alzheimer-000_0\.png"):
        extract(Brightness(offset=float("nan")), slices, CPU)


NOTEBOOK = """
from slicewise_core.features.base import Extractor

def helper(values):
    return values * {helper}

GAIN = {gain}

class Cell(Extractor):
    feature_names = ["value"]
    offset = {offset}

    def forward(self, slices, masks=None):
        return helper(slices.float().mean((2, 3))) * GAIN * {inline} + self.offset
"""


@pytest.mark.parametrize("changed", ["helper", "gain", "offset", "inline"])
def test_a_class_that_a_notebook_redefines_is_computed_anew(changed, slices):
    def define(**numbers):
        cell = {"__name__": "notebook"}
        exec(
            NOTEBOOK.format(**dict.fromkeys(("helper", "gain", "offset", "inline"), 1) | numbers),
            cell,
        )
        return cell["Cell"]()

    first = extract(define(), slices, CPU)
    assert identity(define(), CPU) == identity(define(), CPU)
    assert (extract(define(**{changed: 2}), slices, CPU) > first).all()


def test_a_batch_that_runs_out_of_memory_is_halved(slices):
    class Hungry(Brightness):
        bytes_per_pixel = 1

        def forward(self, slices, masks=None):
            if len(slices) > self.offset:
                raise torch.OutOfMemoryError
            return super().forward(slices)

    assert extract(Hungry(7), slices, CPU).equal(extract(Brightness(7), slices, CPU))
    with pytest.raises(SlicewiseError, match="single slice"):
        extract(Hungry(0), slices, CPU)


def test_a_larger_network_gets_smaller_batches():
    narrow, wide = (SmallCNN(224, [width]).bytes_per_pixel for width in (16, 64))
    assert wide == 4 * narrow


def test_a_job_extracts_while_it_reads(phantoms, empty_cache, tmp_path):
    job = Job(load_config("glcm-stacking", phantoms))
    extractor = job.new_model().extractor
    with job.working_in(RunFolder(tmp_path / "run", "fit", False)):
        extractor.register_forward_hook(lambda *_: pytest.fail("A row was left to compute."))
        features = job.data.features([extractor])
    pixels = torch.from_numpy(job.data.slices.pixels(range(120)))
    torch.testing.assert_close(features, extractor.forward(pixels))
