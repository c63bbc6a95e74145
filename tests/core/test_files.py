import numpy as np
import pandas as pd
import pytest

from slicewise_core.files import atomic_path, escape_formula, unescape_formula, write_csv


@pytest.mark.parametrize("width", [3, 300])
def test_a_table_reads_back_exactly_with_its_formulas_escaped(width, tmp_path):
    values = np.random.default_rng(0).normal(size=(4, width)).astype(np.float32) ** 9
    table = pd.DataFrame(values).add_prefix("f").assign(path=["=1+1", 'a,"b"', "-1", "脑\n"])
    write_csv(tmp_path / "table.csv", table)
    read = pd.read_csv(tmp_path / "table.csv")
    assert list(read.pop("path")) == ["'=1+1", 'a,"b"', "-1", "脑\n"]
    np.testing.assert_array_equal(read.to_numpy(np.float32), values)


def test_escaping_can_be_undone():
    rng = np.random.default_rng(0)
    for text in ("".join(rng.choice(list("'=+-@a1."), 3)) for _ in range(300)):
        assert unescape_formula(escape_formula(text)) == text
        assert escape_formula(text)[0] not in "=@"


def test_a_failed_write_keeps_the_old_file(tmp_path):
    target = tmp_path / "kept.txt"
    target.write_text("old")
    with pytest.raises(RuntimeError), atomic_path(target) as partial:
        partial.write_text("new")
        raise RuntimeError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
