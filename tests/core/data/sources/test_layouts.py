import json
import random
from itertools import product

import pytest

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.source import list_source
from slicewise_core.errors import SlicewiseError


def test_bids_with_sessions_runs_and_derivatives(tree, rows, notes):
    paths = [
        f"sub-{who}/ses-{visit}/{kind}/sub-{who}_ses-{visit}_{name}.nii.gz"
        for who, visit in product(("01", "pd02", "03"), "12")
        for kind, name in (("anat", "FLAIR"), ("anat", "T1w"), ("func", "task-rest_bold"))
    ]
    stem = "sub-01/ses-2/anat/sub-01_ses-2"
    made = "label-L_roi desc-brain_mask space-MNI152_label-L_mask desc-preproc_T1w"
    paths += [f"derivatives/tool/{stem}_{name}.nii.gz" for name in made.split()]
    paths += [f"{stem}_ce-gad_T1w.nii.gz", f"{stem}_run-2_FLAIR.nii.gz", "stimuli/face.png"]
    table = "participant_id\tgroup\tage\nsub-01\tAD\t70\nsub-pd02\tCN\tn/a\nsub-03\tn/a\t5\n"
    root = tree(paths, {"participants.tsv": table})

    mask = "sub-01_ses-2_label-L_roi.nii.gz"
    expected = [
        ("sub-01", "ses-1", "t1", "AD", ""),
        ("sub-01", "ses-1", "flair", "AD", ""),
        ("sub-01", "ses-2", "t1", "AD", mask),
        ("sub-01", "ses-2", "t1ce", "AD", mask),
        ("sub-01", "ses-2", "flair", "AD", mask),
        ("sub-01", "ses-2", "flair", "AD", mask),
        *[("sub-pd02", f"ses-{v}", s, "CN", "") for v in "12" for s in ("t1", "flair")],
    ]
    for source in (root, root / "participants.tsv"):
        assert rows(source, "subject study sequence label mask") == expected
    assert rows(root, "covariates")[-1] == ({"age": ""},)
    assert "Left out 8 files of the BIDS tree" in notes(root)
    assert "Left out 4 files with no label: sub-03/" in notes(root)
    assert list_source(root, Columns(), True).tables == (root / "participants.tsv",)


def test_bids_sessions_tables_label_each_visit(tree, rows):
    paths = [f"sub-{s}/ses-{v}/anat/sub-{s}_ses-{v}_T1w.nii" for s, v in product("ab", "12")]
    sessions = "session_id\tdiagnosis\nses-1\tMCI\nses-2\t{}\n"
    tables = {f"sub-{s}/sub-{s}_sessions.tsv": sessions.format(s * 2) for s in "ab"}
    root = tree(paths, tables)
    assert rows(root, "label") == [("MCI",), ("aa",), ("MCI",), ("bb",)]
    assert len(list_source(root, Columns(), True).tables) == 2


@pytest.mark.parametrize("seed", range(3))
def test_one_set_lists_alike_in_every_layout(tree, rows, tmp_path, seed):
    rng = random.Random(seed)
    names = {"t1": "T1w t1n t1", "t1ce": "ce-gad_T1w t1c t1ce", "flair": "FLAIR t2f flair"}
    scans = [
        (f"sub-{n}", s) for n in range(10, 16) for s in names if s == "t1" or rng.random() < 0.7
    ]
    label = {subject: rng.choice("xy") for subject, _ in scans}
    table = "participant_id\tlabel\n" + "".join(f"{s}\t{c}\n" for s, c in label.items())
    forms = ("{0}/anat/{0}_{1}.nii.gz", "{0}/{0}-{1}.nii.gz", "all/{0}/{0}_{1}.nii")
    sources = []
    for number, form in enumerate(forms):
        paths = [form.format(who, names[s].split()[number]) for who, s in scans]
        sources.append(tree(paths, {"participants.tsv": table}, tmp_path / str(number)))
    listed = sorted(scans, key=lambda scan: (scan[0], rng.random()))
    text = "".join(f"{w}{s}.nii,{label[w]},{w},{names[s].split()[1].upper()}\n" for w, s in listed)
    sources.append(
        tree([], {"manifest.csv": "path,label,subject,sequence\n" + text}, tmp_path / "m")
    )
    for source in sources:
        assert rows(source, "subject sequence label") == [(w, s, label[w]) for w, s in scans]


def test_brats_2020_as_on_kaggle(tree, rows):
    top = "BraTS2020_{0}Data/MICCAI_BraTS2020_{0}Data/"
    case = top + "BraTS20_{0}_00{1}/"
    paths = [
        (case + "BraTS20_{0}_00{1}_{2}.nii").format(part, number, name)
        for part, number, name in product(("Training", "Validation"), "12", ("t2", "t1ce"))
    ]
    masks = ["BraTS20_Training_001_seg.nii", "W39_1998.09.19_Segm.nii"]
    paths += [case.format("Training", n + 1) + mask for n, mask in enumerate(masks)]
    tables = {
        "name_mapping.csv": "Grade,BraTS_2019_subject_ID,BraTS_2020_subject_ID\n"
        "HGG,NA,BraTS20_Training_001\nLGG,NA,BraTS20_Training_002\n",
        "survival_info.csv": "Brats20ID,Age\nBraTS20_Training_001,60\n",
    }
    root = tree(paths, {top.format("Training") + name: text for name, text in tables.items()})
    assert rows(root, "subject sequence label mask split") == [
        (f"BraTS20_Training_00{n + 1}", sequence, label, masks[n], "")
        for n, label in enumerate(("HGG", "LGG"))
        for sequence in ("t1ce", "t2")
    ]
    assert rows(root, "covariates")[0][0]["Age"] == "60"


def test_brats_2023_visits_are_one_subject(tree, rows):
    cases = ("BraTS-GLI-00008-000", "BraTS-GLI-00008-001")
    root = tree([f"{c}/{c}-{name}.nii.gz" for c in cases for name in ("t2f", "t1n", "seg")])
    assert rows(root, "subject study sequence mask", labelled=False) == [
        ("BraTS-GLI-00008", c[-3:], s, f"{c}-seg.nii.gz") for c in cases for s in ("t1", "flair")
    ]
    with pytest.raises(SlicewiseError, match="has no labels"):
        rows(root, "")


def test_decathlon(tree, rows):
    paths = ["imagesTr/BRATS_001.nii.gz", "labelsTr/BRATS_001.nii.gz", "imagesTs/BRATS_485.nii.gz"]
    description = json.dumps({"modality": {"1": "t1gd", "0": "FLAIR"}})
    root = tree([f"Task01/{path}" for path in paths], {"Task01/dataset.json": description})
    assert rows(root, "subject channels mask label split", labelled=False) == [
        ("BRATS_001", ("flair", "t1ce"), "BRATS_001.nii.gz", "", ""),
        ("BRATS_485", ("flair", "t1ce"), "", "", ""),
    ]
    assert list_source(root, Columns(), False).tables == (root / "Task01/dataset.json",)
    (root / "Task01/dataset.json").write_text("{")
    with pytest.raises(SlicewiseError, match=r"dataset\.json"):
        rows(root, "", labelled=False)


def test_nnunet(tree, rows):
    paths = [f"imagesTr/c_{n}_000{channel}.nii.gz" for n, channel in product("12", "01")]
    texts = {
        "dataset.json": json.dumps({"channel_names": {"0": "FLAIR", "1": "T1"}}),
        "labels.csv": "case_id,label\nc_1,a\nc_2,b\n",
    }
    root = tree([*paths, "labelsTr/c_1.nii.gz", "labelsTr/c_2.nii.gz"], texts)
    assert rows(root, "subject sequence label mask") == [
        (f"c_{n}", s, label, f"c_{n}.nii.gz") for n, label in ("1a", "2b") for s in ("t1", "flair")
    ]


@pytest.mark.parametrize(
    "patients",
    [
        ["patient1", "patient2"],
        ["A1", "A2", "B7", "C1", "C9", "D2"],
        ["002_S_0295", "002_S_0413"],
        ["ann", "bo", "cy", "di", "ed", "flo", "gus", "hal", "ida", "jo"],
    ],
)
def test_folders_below_a_class_are_patients(tree, rows, patients):
    labels = ["AD"] * (len(patients) // 2) + ["CN"] * (len(patients) // 2)
    root = tree([f"{c}/{p}/axial/1.png" for c, p in zip(labels, patients, strict=True)])
    assert rows(root, "label subject") == list(zip(labels, patients, strict=True))


@pytest.mark.parametrize("names", ["axial coronal", "batch1 batch2", "1 2", "T1 T2", "256x256"])
def test_other_folders_below_a_class_are_not(tree, rows, names):
    root = tree([f"{c}/{name}/1.png" for c in ("AD", "CN") for name in names.split()])
    assert {*rows(root, "label subject")} == {("AD", ""), ("CN", "")}


@pytest.mark.parametrize(
    "classes", ["0 1 2", "grade2 grade3", "PD HC", "T1 T2 FLAIR", "001_glioma 002_normal", "v1 v2"]
)
def test_plain_folders_of_images_say_only_the_class(tree, rows, notes, classes):
    paths = sorted(f"{c}/case{n}_t{n}.png" for c in classes.split() for n in "12")
    expected = [(path, path.split("/")[0], "", "", "", "") for path in paths]
    assert rows(tree(paths), "path label subject hint sequence study") == expected
    assert not notes(tree(paths))


def test_sub_acute_is_not_a_bids_subject(tree, rows):
    root = tree(["control/1.png", "stroke/acute/1.png", "stroke/sub-acute/1.png"])
    assert {*rows(root, "subject")} == {("",)}


def test_classes_that_each_count_from_one(tree, rows):
    root = tree([f"{c}/p{n}/1.png" for c in ("AD", "CN") for n in "12"])
    subjects, hints = zip(*rows(root, "subject hint"), strict=True)
    assert subjects == ("AD/p1", "AD/p2", "CN/p1", "CN/p2")
    assert hints[0] == hints[2] != hints[1]


@pytest.mark.parametrize("folders", ["00001 00002", "patient_1 patient_2"])
def test_patients_are_classes_only_on_request(tree, rows, folders):
    root = tree([f"{name}/1.png" for name in folders.split()])
    with pytest.raises(SlicewiseError, match=r"--data\.columns\.label folder"):
        rows(root, "")
    assert rows(root, "label subject", label="folder") == [(f, "") for f in folders.split()]


@pytest.mark.parametrize(
    ("original", "augmented"),
    [
        ("OriginalDataset/{}", "AugmentedAlzheimerDataset/{}"),
        ("{}/original", "{}/augmented"),
        ("{}", "aug/{}"),
        ("{}", "{}_augmented"),
        ("train/{}", "train_augmented/{}"),
    ],
)
def test_augmented_copies_are_left_out(tree, rows, notes, original, augmented):
    root = tree([f"{form.format(c)}/1.jpg" for form in (original, augmented) for c in "xy"])
    assert rows(root, "path label") == [(f"{original.format(c)}/1.jpg", c) for c in "xy"]
    assert "Left out 2 files as augmented copies" in notes(root)
    assert sorted(rows(root, "label", labelled=False)) == [("x",), ("x",), ("y",), ("y",)]


def test_two_levels_that_could_be_the_classes(tree, rows):
    root = tree([f"{city}/{c}/1.png" for city in ("Bern", "Lyon") for c in ("AD", "CN")])
    with pytest.raises(SlicewiseError, match=r"Bern, Lyon, or their subfolders AD, CN.*subfolder"):
        rows(root, "")
    assert {*rows(root, "label", label="folder")} == {("Bern",), ("Lyon",)}
    assert {*rows(root, "label", label="subfolder")} == {("AD",), ("CN",)}


def test_a_second_copy_of_the_whole_set_is_not_a_class(tree, rows):
    root = tree([f"{top}set/case{n}/1.tif" for top in ("", "again/") for n in "12"])
    with pytest.raises(SlicewiseError, match="again holds the folder set again"):
        rows(root, "")


def test_what_lies_beside_a_study_is_no_channel(tree, rows, notes):
    names = ("t1.nii", "flair.nii", "tumor.nii", "outline.nii", "t1_preview.gif")
    root = tree([f"{folder}/{name}" for folder in ("PD/ann", "HC/bo") for name in names])
    assert rows(root, "label subject sequence mask") == [
        (*who, s, "tumor.nii") for who in (("HC", "bo"), ("PD", "ann")) for s in ("t1", "flair")
    ]
    assert "2 files of no known sequence" in notes(root)
    assert "2 files as pictures" in notes(root)


def test_a_mask_never_goes_to_another_patient(tree, rows):
    root = tree(["sub-1/ses-1/sub-1_ses-1_T1w.nii", "derivatives/sub-2/ses-1/sub-2_ses-1_mask.nii"])
    assert rows(root, "subject mask", labelled=False) == [("sub-1", "")]


def test_dicom_folders_of_a_patient_name_sequences(tree, rows):
    root = tree([f"p1/{name}/1.dcm" for name in ("DWI", "FLAIR", "T1wCE")])
    assert rows(root, "sequence", labelled=False) == [("t1ce",), ("flair",), ("",)]


def test_a_mask_is_not_guessed_among_several(tree, rows, notes):
    root = tree([f"p1/{name}.nii" for name in ("t1", "reader1_seg", "reader2_seg", "brain_mask")])
    assert rows(root, "mask", labelled=False) == [("",)]
    assert "--data.columns.mask" in notes(root, labelled=False)
    assert rows(root, "mask", labelled=False, mask="reader2") == [("reader2_seg.nii",)]
