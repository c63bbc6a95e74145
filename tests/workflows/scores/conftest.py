import json

import pandas as pd
import pytest

QUICK = ("--config", "fesae", "--trainer.max_epochs", 6, "--model.hidden_sizes", "[32,16,16]")
QUICK += ("--model.batch_size", 16)


@pytest.fixture
def listed(phantoms):
    """The phantoms' manifest as a table with absolute paths, and each slice's head and level."""
    table = pd.read_csv(phantoms)
    table["path"] = [str(phantoms.parent / path) for path in table["path"]]
    head, level = table["subject"].str[-1].astype(int), table["path"].str[-5].astype(int)
    return table, head, level


@pytest.fixture
def scored(run, tmp_path):
    """Run a command on a folder or a table; return its metrics, its output and its folder."""

    def scored(command, source, *options, out="out"):
        if isinstance(source, pd.DataFrame):
            source.to_csv(tmp_path / f"{out}.csv", index=False)
            source = tmp_path / f"{out}.csv"
        recipe = QUICK if command != "test" and "--config" not in options else ()
        folder = tmp_path / out
        status, printed = run(command, *recipe, *options, "--data.source", source, "--out", folder)
        assert status == 0, printed
        return json.loads((folder / "metrics.json").read_text(encoding="utf-8")), printed, folder

    return scored
