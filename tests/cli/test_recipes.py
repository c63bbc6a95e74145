"""Every shipped YAML, from `fit` to `predict` in a new process."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import slicewise
from slicewise.cli.main import main
from slicewise.runs.config import load_config, read_yaml, shipped, to_yaml
from slicewise_core.data.phantoms import write_phantoms
from slicewise_core.data.slices import SliceSet
from slicewise_core.specs import build, describe

PREDICT_ALL = """
import sys
from slicewise.cli.main import main
for source, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    main(["predict", "--ckpt_path", f"{folder}/model.ckpt", "--data.source", source,
          "--out", f"{folder}/again.csv"])
"""


# tests/workflows/segment does the same for `unet`; `compile` takes minutes with its own backend.
CLASSIFIERS = {name: path for name, path in shipped().items() if name not in ("unet", "compile")}


def shrink(node):
    """Put a tiny untrained network in place of each pretrained one."""
    if isinstance(node, dict):
        if node.get("class_path", "").endswith(".Backbone"):
            node["init_args"] |= {"name": "test_resnet", "weights": "random", "size": 64}
        for child in node.values():
            shrink(child)
    return node


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    slices = write_phantoms(root / "scans", subjects=7, slices=2, size=64)
    volumes = write_phantoms(root / "volumes", subjects=14, slices=2, size=64, volumes=True)
    pairs = []
    for name, path in CLASSIFIERS.items():
        overlay = "model" not in read_yaml(path)
        config = shrink(load_config(["fesae", name] if overlay else name))
        (root / f"{name}.yaml").write_text(to_yaml(config), encoding="utf-8")
        source = volumes if config["data"].get("read", {}).get("volumes") else slices
        pairs += [source, root / name]
        options = [
            "--data.source",
            str(source),
            "--trainer.max_epochs=1",
            "--trainer.accelerator=cpu",
        ]
        main(["fit", "--config", str(root / f"{name}.yaml"), *options, "--out", str(root / name)])
    fresh = os.environ | {
        "SLICEWISE_CACHE": str(root / "cache"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run([sys.executable, "-c", PREDICT_ALL, *pairs], env=fresh, check=True)
    return root


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_new_process_predicts_as_the_run_did(name, runs):
    scored = pd.read_csv(runs / name / "predictions.csv").set_index("path").filter(like="p_")
    again = pd.read_csv(runs / name / "again.csv").set_index("path")
    assert len(again) == 56
    np.testing.assert_allclose(scored.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(again.loc[scored.index, scored.columns], scored, atol=0.02)


def test_the_vote_is_scored_beside_its_members_and_its_network_exports_embeddings(runs, run):
    page = (runs / "xg-ada-rf/report.html").read_text(encoding="utf-8")
    assert all(member in page for member in ("xgboost", "adaboost", "forest", "knn", "tree"))
    checkpoint, out = runs / "xg-ada-rf/model.ckpt", runs / "embeddings.csv"
    run("features", "--ckpt_path", checkpoint, "--data.source", runs / "scans", "--out", out)
    expected = slicewise.load(checkpoint).features(SliceSet.open(runs / "scans"))
    np.testing.assert_allclose(pd.read_csv(out).filter(like="embedding_"), expected, atol=1e-5)


def test_a_member_is_left_out_by_null():
    config = shrink(load_config("best", settings={"model.members.unfrozen": None}))
    assert build(describe(build(config["model"]))).names == ["network", "fesae", "svm"]


def test_recipes_lists_each_with_its_description(run):
    printed = run("recipes")[1]
    for name, path in shipped().items():
        first_line = path.read_text(encoding="utf-8").splitlines()[0]
        assert first_line.startswith("# ") and name in printed and first_line[2:] in printed
