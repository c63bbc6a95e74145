import os

import pytest
import torch

from slicewise_core.data.phantoms import write_phantoms

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    os.environ["SLICEWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("empty-cache")
    monkeypatch.setenv("SLICEWISE_CACHE", str(folder))
    return folder


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The manifest of 4 classes × 10 subjects × 3 slices; its folder holds class folders."""
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), subjects=10, slices=3, size=64)


@pytest.fixture
def run(capsys):
    """Run a command line in this process; return its exit status and all that it printed."""
    from slicewise.cli.main import main

    def run(*args):
        status = main([str(each) for each in args])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def fesae_run(phantoms, tmp_path_factory):
    """The folder of a finished, short FESAE run on the phantoms."""
    import slicewise

    out = tmp_path_factory.mktemp("fesae-run")
    settings = {
        "model.batch_size": 16,
        "model.hidden_sizes": [64, 32, 16],
        "trainer.max_epochs": 12,
    }
    slicewise.fit("fesae", phantoms, out=out, settings=settings)
    return out
