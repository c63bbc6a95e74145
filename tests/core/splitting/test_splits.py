import json

import numpy as np
import pandas as pd
import pytest

from slicewise_core.data.options import ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.splits import folds, holdout


def make(labels, groups, *, copies=None, blocks=None, origin="none", **columns):
    table = pd.DataFrame({"label": list(labels), "subject": "", "split": "", "fold": "", **columns})
    names = np.array([str(name) for name in groups], dtype=object)
    grouping = Grouping(
        names,
        np.arange(len(table)) if copies is None else np.array(copies),
        np.empty((len(table), 0), np.uint8),
        {},
        names if blocks is None else np.array([str(name) for name in blocks], dtype=object),
    )
    return SliceSet(table, [], ReadOptions(), origin), grouping


def patients(per_class, slices=4):
    labels = np.repeat(list(per_class), [slices * count for count in per_class.values()])
    return make(labels, np.arange(len(labels)) // slices)


def split_once(data, test_fraction=0.2, val_fraction=0.25, grouped=True, seed=0):
    return holdout(
        *data, test_fraction=test_fraction, val_fraction=val_fraction, grouped=grouped, seed=seed
    )


def split_folds(data, n_folds=5, val_fraction=0.2, grouped=True):
    return folds(*data, n_folds=n_folds, val_fraction=val_fraction, grouped=grouped, seed=0)


def counts(data, rows):
    return data[0].table["label"].iloc[rows].value_counts().to_dict()


def test_each_part_gets_its_share_of_each_class():
    data = patients({"a": 50, "b": 10})
    split = split_once(data)
    assert counts(data, split.test) == {"a": 40, "b": 8}
    assert counts(data, split.val) == {"a": 40, "b": 8}
    assert json.loads(json.dumps(split.summary))["groups"]["train"] == 36


@pytest.mark.parametrize("seed", range(20))
def test_uneven_groups_with_mixed_labels_stay_whole(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(30), rng.geometric(0.15, 30))
    labels = np.where(rng.random(len(groups)) < 0.05, "d", np.array(list("abc"))[groups % 3])
    labels[np.searchsorted(groups, range(5))] = "d"
    data = make(labels, groups)
    by_fold = split_folds(data)
    for split in [split_once(data, seed=seed), *by_fold.values()]:
        parts = [split.train, split.val, split.test]
        assert sorted(np.concatenate(parts)) == list(range(len(groups)))
        assert sum(len(set(groups[rows])) for rows in parts) == 30
        assert all(set(labels[rows]) == set("abcd") for rows in parts)
    assert sorted(np.concatenate([s.test for s in by_fold.values()])) == list(range(len(groups)))


def test_blocks_stay_whole_in_every_part():
    blocks = np.arange(120) // 4
    data = make(np.repeat(list("ab"), 60), np.arange(120), blocks=blocks)
    for split in [split_once(data), *split_folds(data).values()]:
        assert sum(len(set(blocks[rows])) for rows in (split.train, split.val, split.test)) == 30
        assert split.leak_free.tolist() == split.test.tolist()
        assert "no subject ID" in split.notes[0]


def test_a_class_with_too_few_blocks_is_split_by_group_and_says_so():
    blocks = [*np.arange(40) // 4, *["alike"] * 5]
    data = make("a" * 40 + "b" * 5, np.arange(45), blocks=blocks)
    for split in split_folds(data).values():
        assert counts(data, split.test) == {"a": 8, "b": 1}
        assert len({blocks[row] for row in split.test}) == 3
        assert "Too few patients of 'b'" in split.notes[-1]


@pytest.mark.parametrize("origin", ["folders", "column"])
def test_a_test_part_that_leaks_throughout_gets_some_new_patients(origin):
    groups = np.arange(200) // 5
    parts = (["train"] * 4 + ["test"]) * 40
    data = make(np.repeat(list("ab"), 100), groups, split=parts, origin=origin)
    split = split_once(data)
    assert split.test.tolist() == list(range(4, 200, 5))
    assert counts(data, split.leak_free) == {"a": 5, "b": 5}
    assert set(groups[split.leak_free]) == set(groups[split.dropped])
    assert not set(groups[split.leak_free]) & set(groups[[*split.train, *split.val]])
    assert len(split_once(data, grouped=False).dropped) == 0


def test_look_alikes_count_against_a_given_test_part_only_if_its_patients_often_cross():
    parts, blocks = ["test"] * 20 + ["train"] * 20, [*range(20), *range(10), *range(30, 40)]

    def free(crossing):
        groups = [*range(20), *range(crossing), *range(20 + crossing, 40)]
        split = split_once(make("ab" * 20, groups, blocks=blocks, split=parts, origin="column"))
        assert len(split.dropped) == 0
        return split.leak_free.tolist()

    assert free(1) == list(range(1, 20))
    assert free(5) == list(range(10, 20))


def test_the_seed_decides_and_the_row_order_does_not():
    data = slices, grouping = patients({"a": 20, "b": 20})
    order = np.random.default_rng(0).permutation(len(slices))
    shuffled = make(slices.table["label"].iloc[order], grouping.groups[order])
    assert sorted(order[split_once(shuffled).test]) == split_once(data).test.tolist()
    assert split_once(data, seed=1).test.tolist() != split_once(data).test.tolist()


def test_scarce_classes_go_to_train_then_test_then_val():
    data = patients({"one": 1, "two": 2, "three": 3})
    split = split_once(data, 0.1, 0.1)
    assert set(counts(data, split.train)) == {"one", "two", "three"}
    assert set(counts(data, split.test)) == {"two", "three"}
    assert set(counts(data, split.val)) == {"three"}
    assert "The test part has no slice of 'one'." in split.notes
    assert len(split_once(patients({"a": 2, "b": 2}), 0.9, 0.9).train) == 8


def test_a_fraction_of_zero_means_no_part():
    split = split_once(patients({"a": 5, "b": 5}), 0, 0)
    assert (len(split.train), len(split.val), len(split.test)) == (40, 0, 0)


def test_the_random_split_leaks_and_says_so():
    data = patients({"a": 10, "b": 10})
    for split in [split_once(data, grouped=False), split_folds(data, grouped=False)["0"]]:
        assert counts(data, split.test) == {"a": 8, "b": 8}
        assert "random split" in split.notes[0]
        assert split.summary["crossing"]["inferred"] > 8


def leaky(origin):
    """Test rows 0, 1 and 2 have a copy, a subject and an inferred patient in rows 4, 5 and 6."""
    return make(
        "ab" * 6,
        [0, 1, 2, 3, 0, 1, 2, 7, 8, 9, 10, 11],
        copies=[0, 1, 2, 3, 0, 5, 6, 7, 8, 9, 10, 11],
        subject=["", "1", "", "", "", "1", *[""] * 6],
        split=["test"] * 4 + ["train"] * 8,
        origin=origin,
    )


def test_folders_keep_their_test_part_and_drop_what_surely_leaks():
    split = split_once(leaky("folders"))
    assert (split.test.tolist(), split.dropped.tolist()) == ([0, 1, 2, 3], [4, 5])
    assert split.summary["dropped"] == {"copies": 1, "subjects": 1, "unassigned": 0, "patients": 0}
    assert split.summary["crossing"] == {"copies": 0, "subjects": 0, "inferred": 1}
    assert len(split.val) == 2
    assert len(split_once(leaky("folders"), grouped=False).dropped) == 0
    assert len(split_once(leaky("folders"), 0, 0).train) == 12


def test_a_given_val_folder_is_kept_and_sealed():
    parts = ["train"] * 12 + ["val"] * 2
    rows = [*range(12), 0, 13]
    split = split_once(make("ab" * 7, rows, copies=rows, split=parts, origin="folders"))
    assert (split.val.tolist(), split.dropped.tolist()) == ([12, 13], [0])
    assert len(split.test) == 2


def test_a_split_column_is_obeyed_and_its_leaks_are_told():
    split = split_once(leaky("column"), val_fraction=0, grouped=False)
    assert (split.test.tolist(), split.train.tolist()) == ([0, 1, 2, 3], list(range(4, 12)))
    assert split.leak_free.tolist() == [3]
    assert split.summary["crossing"] == {"copies": 1, "subjects": 1, "inferred": 1}
    assert sum("1 of the 4 test slices" in note for note in split.notes) == 3


def test_a_blank_split_trains_unless_it_leaks():
    data = leaky("column")
    data[0].table.loc[4:, "split"] = ""
    split = split_once(data, val_fraction=0)
    assert (split.dropped.tolist(), split.train.tolist()) == ([4, 5, 6], list(range(7, 12)))


def test_a_column_without_test_rows_gives_only_blank_rows_to_test():
    data = make("ab" * 10, range(20), split=["train"] * 10 + [""] * 10, origin="column")
    assert split_once(data).test.min() >= 10
    data[0].table["split"] = "train"
    split = split_once(data)
    assert len(split.test) == 0
    assert "no test part" in split.notes[1]


def test_a_fold_column_is_obeyed():
    fold = ["10", "10", "2", "2", "x", "x", "", ""]
    by_fold = split_folds(make("ab" * 4, [0, 1, 2, 1, 4, 5, 0, 7], fold=fold), val_fraction=0)
    assert {name: s.test.tolist() for name, s in by_fold.items()} == {
        "2": [2, 3],
        "x": [4, 5],
        "10": [0, 1],
    }
    assert by_fold["10"].dropped.tolist() == [6]
    assert by_fold["10"].summary["crossing"]["inferred"] == 1
    assert by_fold["x"].train.tolist() == [0, 1, 2, 3, 6, 7]


def test_folds_pool_split_folders():
    by_fold = split_folds(leaky("folders"), n_folds=2)
    assert sum(len(split.test) for split in by_fold.values()) == 12
    assert all(not any(split.summary["crossing"].values()) for split in by_fold.values())


def given(labels, subjects):
    parts = ["train", "train", "test"]
    return make(labels, subjects, subject=list(subjects), split=parts, origin="folders")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: split_once(patients({"a": 9})), "two or more"),
        (lambda: split_folds(patients({"a": 9})), "two or more"),
        (lambda: split_once(patients({"a": 1, "b": 1})), "set test_fraction to 0"),
        (lambda: split_once(patients({"a": 9, "b": 9}), 1), "test_fraction must"),
        (lambda: split_once(patients({"a": 9, "b": 9}), 0.2, -1), "val_fraction must"),
        (lambda: split_folds(patients({"a": 9, "b": 3})), "'b' has 3 patients.*at most 3 folds"),
        (lambda: split_folds(patients({"a": 9, "b": 9}), 1), "at least 2 folds"),
        (lambda: split_folds(make("ab", "12", fold="0")), "only fold '0'"),
        (lambda: split_folds(make("abab", "1234", fold=list("0101"))), "of fold 0 has no.*'a'"),
        (lambda: split_once(given("abc", "123")), "no slice of 'c'. Check"),
        (lambda: split_once(given("abb", "122")), "'b' is left.*crossval"),
    ],
)
def test_errors_say_what_to_change(attempt, message):
    with pytest.raises(SlicewiseError, match=message):
        attempt()
