"""Score and time recipes beside a plain fine-tune, on a manifest's folds.

    python scripts/check_finetune.py MANIFEST fast plain --folds 0

A model is a recipe, `plain` or `plain-bfloat16`. Each fold is tested in turn, and the others are
learned from. A recipe's time is that of a whole `slicewise fit` with an empty cache; the plain
fine-tune's leaves out its imports.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from bench import finetune_peer, folds
from check_patients import write_studies

from slicewise_core.data.slices import SliceSet
from slicewise_core.devices import default_device


def recipe_errors(config: str, manifest: Path) -> pd.Series:
    """Fit a recipe, and tell for each test slice whether it is wrong."""
    with folds.fitted(manifest, f"--config={config}") as run:
        scored = pd.read_csv(run / "predictions.csv")
    return scored["label"] != scored["prediction"]


def plain_errors(manifest: Path, halved: bool) -> pd.Series:
    """The same for the plain fine-tune, whose colours are a volume's sequences."""
    torch.manual_seed(0)
    table = pd.read_csv(manifest)
    if "slice" in table:
        slices = SliceSet.open(manifest)
        table = slices.table
        images = torch.from_numpy(np.concatenate([each.pixels for each in slices.batches()]))
    else:
        images = finetune_peer.read(table["path"].tolist())
    codes, classes = pd.factorize(table["label"])
    labels, tested = torch.tensor(codes), torch.tensor((table["split"] == "test").tolist())
    model = finetune_peer.PlainFineTune(len(classes), default_device(), halved)
    model.fit(images[~tested], labels[~tested])
    return pd.Series(model.predict(images[tested]) != labels[tested])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manifest", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--folds", type=int, nargs="+", default=[0, 1])
    parser.add_argument(
        "--by-lesion", action="store_true", help="Label volumes' slices by their masks."
    )
    given = parser.parse_args()

    lines = ["| Model | Fold | Slices | Errors | Accuracy | Seconds |", "|---|--:|--:|--:|--:|--:|"]
    with tempfile.TemporaryDirectory() as folder:
        table = folds.read_manifest(given.manifest)
        if given.by_lesion:
            _, table = write_studies(given.manifest, "slices", Path(folder))
            table = table.rename(columns={"part": "fold"})
        for fold in given.folds:
            manifest = folds.write_split(table, fold, Path(folder))
            for model in given.models:
                started = time.perf_counter()
                if model in ("plain", "plain-bfloat16"):
                    wrong = plain_errors(manifest, halved=model != "plain")
                else:
                    wrong = recipe_errors(model, manifest)
                scores = f"{len(wrong):,} | {wrong.sum()} | {1 - wrong.mean():.1%}"
                seconds = time.perf_counter() - started
                lines.append(f"| `{model}` | {fold} | {scores} | {seconds:,.0f} |")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
