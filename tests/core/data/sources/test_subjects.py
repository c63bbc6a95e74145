import re

import pandas as pd
import pydicom
import pytest

from slicewise_core.data.sources.subjects import assign_subjects


@pytest.mark.parametrize(
    "form",
    [
        "case0{}_{}.nii",
        "A{}_{}_brain.nii.gz",
        "sub-x{}_{}.nii",
        "{1}/scan00{0}.nrrd",
        "OAS1_000{}_MR1_{}.hdr",
    ],
)
def test_names_join_sequences_but_are_no_id(tree, rows, form):
    people = [("AD", 1), ("AD", 2), ("CN", 3)]
    root = tree([f"{c}/{form.format(n, s)}" for c, n in people for s in ("t1", "flair")])
    found = rows(root, "subject sequence hint study")
    assert [row[:2] for row in found] == [("", "t1"), ("", "flair")] * 3
    assert [row[2:] for row in found[::2]] == [row[2:] for row in found[1::2]]
    assert len({row[2] for row in found}) == 3


@pytest.mark.parametrize(
    "visits", ["_visit1 _visit2", "_20190131 _20200229", "_a _b", "_1 _2", "-baseline -followup"]
)
def test_visits_share_a_hint(tree, rows, visits):
    names = [f"{c}/K{n}{v}.nii" for c, n in ("x1", "x2", "y3") for v in visits.split()]
    hints = rows(tree(names), "hint")
    assert hints[::2] == hints[1::2]
    assert len({*hints}) == 3


@pytest.mark.parametrize("folders", ["AD CN", "train/AD test/AD"])
def test_numbers_that_start_again_are_other_people(tree, rows, folders):
    root = tree([f"{folder}/scan_{n}.nii" for folder in folders.split() for n in "123"])
    assert len({*rows(root, "hint")}) == 6


def test_pd_is_a_sequence_only_beside_another(tree, rows):
    assert rows(tree(["x/1_PD.nii", "y/2_HC.nii"]), "sequence") == [("",), ("",)]
    assert rows(tree(["x/1_T2.nii"]), "sequence") == [("t2",), ("pd",), ("",)]


def test_a_patient_s_own_folder_as_the_source(tree, rows):
    root = tree(["case07/t1.nii", "case07/flair.nii"]) / "case07"
    assert rows(root, "subject sequence", labelled=False) == [("case07", "t1"), ("case07", "flair")]


@pytest.mark.parametrize(
    ("ids", "subjects"),
    [
        ("M1 M1 M2", ["", "", ""]),
        ("anon anon anon", ["p1", "p2", "p3"]),
        ("M M M", ["p1", "p2", "p3"]),
    ],
)
def test_folders_yield_to_real_dicom_ids(tree, rows, ids, subjects):
    paths = ["AD/p1/1.dcm", "AD/p2/1.dcm", "CN/p3/1.dcm"]
    root = tree(paths)
    for path, patient in zip(paths, ids.split(), strict=True):
        dataset = pydicom.Dataset()
        dataset.PatientID = patient
        dataset.save_as(root / path, implicit_vr=True)
    assert rows(root, "subject") == [(subject,) for subject in subjects]


@pytest.mark.parametrize(
    ("patient", "labels", "expected"),
    [
        ("P017", "ab", "P017"),
        ("P017", "aabb", ""),
        ("P017", "aaaa", "P017"),
        ("Anon_Patient", "aa", ""),
    ],
)
def test_a_shared_dicom_id(patient, labels, expected):
    table = pd.DataFrame({"label": list(labels), "patient": patient, "subject": ""})
    table["path"] = table["scan"] = table.index.astype(str)
    assert {*assign_subjects(table, None)} == {expected}


def test_a_pattern_overrules_a_folder_but_not_a_column():
    table = pd.DataFrame({"path": "x/id9_1.png", "subject": ["x", "x", ""], "hint": ["x", "", ""]})
    assert assign_subjects(table, re.compile(r"id\d")).tolist() == ["id9", "x", "id9"]
