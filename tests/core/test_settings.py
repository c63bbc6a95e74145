"""Settings mean the same in YAML, in Python and on the command line."""

import pytest
import yaml

from datamodules import SliceDataModule
from slicewise.runs.config import load_config
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import build, construct

TYPED = """
data: {classes: [yes, no, 007], grouped: "false", test_fraction: "0.25", read: {slices: 20:40}}
model: {init_args: {alpha: "0.8", extractor: {init_args: {skull_removal: yes}}}}
"""


def check(config):
    data, model = construct(SliceDataModule, config["data"]), build(config["model"])
    assert (data.classes, data.read.slices) == (["yes", "no", "007"], "20:40")
    assert (data.grouped, data.test_fraction) == (False, 0.25)
    assert (model.autoencoders[0].energy.alpha, model.extractor.skull_removal) == (0.8, True)


def test_yaml_means_what_was_typed(tmp_path):
    (tmp_path / "typed.yaml").write_text(TYPED)
    check(load_config(["fesae", tmp_path / "typed.yaml"]))


@pytest.mark.parametrize("as_file", [True, False])
def test_so_does_the_command_line(as_file, run, capsys, tmp_path):
    (tmp_path / "typed.yaml").write_text(TYPED)
    options = "--data.classes=[yes,no,007] --data.grouped=false --data.test_fraction=0.25 "
    options += "--data.read.slices=20:40 --model.alpha=0.8 --model.extractor.skull_removal=yes"
    given = ["--config", tmp_path / "typed.yaml"] if as_file else options.split()
    with pytest.raises(SystemExit):
        run("fit", "--config", "fesae", *given, "--print_config")
    check(yaml.safe_load(capsys.readouterr().out))


def test_text_that_is_no_switch_is_refused():
    with pytest.raises(SlicewiseError, match="grouped cannot be 'maybe'"):
        construct(SliceDataModule, {"grouped": "maybe"})
    with pytest.raises(SlicewiseError, match="grouped has no value"):
        construct(SliceDataModule, {"grouped": None})
