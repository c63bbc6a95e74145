import pytest

from slicewise_core.errors import SlicewiseError

SLICES = ["a/1.png", "a/2.png", "b/3.png"]


@pytest.fixture
def manifest(tree):
    def write(header, *cells, paths=SLICES):
        lines = [f"path,{header}", *map(",".join, zip(paths, cells, strict=True))]
        return tree(paths, {"list.csv": "\n".join(lines)}) / "list.csv"

    return write


@pytest.mark.parametrize("name", ["PTID", "ID", "case_id", "MRN", "pid", "Patient No", "SubjID"])
def test_usual_subject_columns(manifest, rows, name):
    file = manifest(f"label,{name}", "x,007", "x,007", "y,8")
    assert rows(file, "subject") == [("007",), ("007",), ("8",)]


@pytest.mark.parametrize("name", ["id", "BraTS21ID"])
def test_a_column_that_may_number_the_rows_gets_a_question(manifest, rows, notes, name):
    file = manifest(f"label,{name}", "x,1", "x,2", "y,3")
    assert {*rows(file, "subject")} == {("",)}
    assert f"--data.columns.subject '{name}'" in notes(file)


def test_numbers_written_in_two_ways_are_one(manifest, rows):
    file = manifest("label,fold", "1,0.0", "1.0,0", "10,1.0")
    assert rows(file, "label fold") == [("1", "0"), ("1", "0"), ("10", "1.0")]


def test_blank_labels_are_counted_and_left_out_of_training(manifest, rows, notes):
    file = manifest("label,age", "x,70", ",71", "y,")
    assert rows(file, "label covariates") == [("x", {"age": "70"}), ("y", {"age": ""})]
    assert "Left out 1 file with no label: a/2.png" in notes(file)
    assert len(rows(file, "", labelled=False)) == 3


def test_ids_that_lost_their_zeros_share_a_hint(manifest, rows, notes):
    file = manifest("label,subject", "x,007", "x,7", "y,70")
    assert rows(file, "subject hint") == [("007", "7"), ("7", "7"), ("70", "")]
    assert "007 / 7" in notes(file)


def test_inferred_groups_and_placeholders_are_not_subjects(manifest, rows):
    file = manifest("label,group", "x,inferred-ab12", "x,Anonymous", "y,p1")
    assert rows(file, "subject hint") == [("", "inferred-ab12"), ("", ""), ("p1", "")]


def test_the_audit_s_groups_beside_subjects_are_hints(manifest, rows):
    file = manifest("label,group,subject", "x,inferred-ab12,", "x,p1,p1", "y,p1,")
    assert rows(file, "subject hint") == [("", "inferred-ab12"), ("p1", "p1"), ("", "p1")]
    file = manifest("label,group,subject", "x,ill,p1", "x,ill,p2", "y,well,p3")
    assert rows(file, "hint covariates")[0] == ("", {"group": "ill"})


def test_one_hot_columns(manifest, rows):
    file = manifest("glioma,normal,age", "1,0,50", "0,0,51", "0.0,1.0,52")
    assert rows(file, "label covariates") == [("glioma", {"age": "50"}), ("normal", {"age": "52"})]
    file = manifest("glioma,normal,male", "1,0,1", "1,0,0", "0,1,1")
    with pytest.raises(SlicewiseError, match=r"--data\.columns\.label"):
        rows(file, "")
    assert rows(file, "label", label="glioma,normal") == [("glioma",), ("glioma",), ("normal",)]
    with pytest.raises(SlicewiseError, match="more than one class in row 2"):
        rows(file, "", label="glioma,male")


def test_a_manifest_in_each_split_folder(tree, rows):
    text = "filename, x, y\n1.png, 1, 0\n2.png, 0, 1\n"
    parts = ("train", "valid")
    root = tree(
        [f"{p}/{n}.png" for p in parts for n in "12"], {f"{p}/_classes.csv": text for p in parts}
    )
    assert rows(root, "split label") == [(s, c) for s in ("train", "val") for c in "xy"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label,city\na/1.png,x,Zürich\n".encode("cp1252"), "not UTF-8"),
        ("path,label\na/1.png,x\n".encode("utf-16"), "not UTF-8"),
        ("path,label\na/1.png,x,y\n", "more cells than columns"),
        ("path,finding\na/1.png,x\n", "no column 'label'"),
    ],
)
def test_a_faulty_table_of_labels_is_not_passed_over(tree, rows, content, message):
    with pytest.raises(SlicewiseError, match=message):
        rows(tree(SLICES, {"labels.csv": content}), "")
    assert len(rows(tree([]), "", labelled=False)) == len(SLICES)


def test_tables_of_something_else_change_nothing(tree, rows, notes):
    root = tree(["0/x.png", "1/7.png"], {"names.csv": "id,name\n0,well\n1,sick\n5,other\n9,x\n"})
    assert rows(root, "label subject") == [("0", ""), ("1", "")]
    assert "names.csv" in notes(root)


def test_subjects_come_from_a_list_of_files_with_no_labels(tree, rows):
    root = tree(SLICES, {"who.csv": "file,patient\na/1.png,p\na/2.png,p\nb/3.png,q\n"})
    assert rows(root, "label subject") == [("a", "p"), ("a", "p"), ("b", "q")]


def test_sequence_and_study_columns(manifest, rows):
    cells = ("x,p,1,FLAIR", "x,p,1.0,AX T1 +C", "x,p,2,CBV")
    file = manifest("label,subject,Visit,sequence", *cells, paths=["a.nii", "b.nii", "c.nii"])
    assert rows(file, "study sequence") == [("1", "t1ce"), ("1", "flair"), ("2", "cbv")]
    file = manifest("label,subject,sequence", "x,p,dwi_b0", "x,p,dwi_b1000", "x,q,dwi_b0")
    assert rows(file, "sequence") == [("dwi_b0",), ("dwi_b1000",), ("dwi_b0",)]


def test_a_column_for_each_sequence(tree, rows):
    text = "subject,FLAIR,T1,label\np,a.nii,b.nii,x\nq,c.nii,,y\n"
    root = tree(["a.nii", "b.nii", "c.nii"], {"list.csv": text})
    expected = [("b.nii", "p", "t1"), ("a.nii", "p", "flair"), ("c.nii", "q", "flair")]
    assert rows(root, "path subject sequence") == expected


def test_a_row_that_names_a_folder_is_one_subject(tree, rows):
    paths = ["00007/1.png", "00007/1_mask.png", "00007/2.png"]
    paths += [f"00001/{name}.nii" for name in ("flair", "seg", "t1")]
    root = tree(paths, {"list.csv": "path,label\n7,x\n1,y\n"})
    assert rows(root / "list.csv", "subject sequence mask") == [
        ("00007", "", "1_mask.png"),
        ("00007", "", ""),
        ("00001", "t1", "seg.nii"),
        ("00001", "flair", "seg.nii"),
    ]


def test_patient_folders_with_dates_join_a_clinical_table(tree, rows):
    folders = ("TCGA_CS_4941_19960909", "TCGA_CS_4941_19970101", "TCGA_DU_A5TP_19970614")
    paths = [f"set/{f}/{f}_1{end}.tif" for f in folders for end in ("", "_mask")]
    table = "Patient,histology,age\nTCGA_CS_4941,2,67\nTCGA-DU-A5TP,1,33\nTCGA_HT_0000,1,9\n"
    root = tree(paths, {"set/data.csv": table})
    with pytest.raises(SlicewiseError, match=r"--data\.columns\.label.*histology, age"):
        rows(root, "")
    assert rows(root, "subject study label mask", label="histology") == [
        (f[:12], f[13:], label, f"{f}_1_mask.tif") for f, label in zip(folders, "221", strict=True)
    ]


@pytest.mark.parametrize(
    ("form", "cell"),
    [
        ("IXI00{0}-Guys-082{0}-T1.nii.gz", "{}"),
        ("BraTS2021_0000{0}/BraTS2021_0000{0}_t1.nii.gz", "0000{}"),
        ("train/0000{}/FLAIR/Image-1.dcm", "{}"),
        ("disc{0}/OAS1_000{0}_MR1/RAW/mpr-1.hdr", "OAS1_000{}_MR1"),
        ("UCSF-PDGM-000{0}_nifti/UCSF-PDGM-000{0}_T2.nii.gz", "UCSF-PDGM-00{}"),
        ("ADNI/002_S_029{0}/MPRAGE/2006-04-18_08_20_30.0/I4{0}/scan.nii", "002_S_029{}"),
        ("{}/3.png", "{}"),
        ("slices/p{}_12.png", "P0{}"),
    ],
)
def test_ids_as_public_sets_write_them(tree, rows, form, cell):
    table = f"Subject ID,dx\n{cell.format(3)},b\n{cell.format(2)},a\n"
    found = rows(tree([form.format(n) for n in (2, 3)], {"clinical.csv": table}), "label subject")
    (first, one), (second, other) = found
    assert (first, second) == ("a", "b")
    assert "" != one != other != ""


def test_a_patient_with_no_row_takes_nobody_s(tree, rows, notes):
    paths = [f"{name}/1.png" for name in ("001", "002", "001_2", "009")]
    root = tree(paths, {"clinical.csv": "patient,label\n1,a\n2,b\n5,a\n"})
    assert "no scan was found for 1: 5" in notes(root)
    assert rows(root, "path label") == [("001/1.png", "a"), ("002/1.png", "b")]


def test_labels_that_disagree_get_a_question(tree, rows):
    paths = ["old/p1/1.png", "old/p2/1.png", "new/p3/1.png"]
    root = tree(paths, {"one.csv": "patient,diagnosis\np1,a\np2,b\np3,a\n"})
    with pytest.raises(SlicewiseError, match=r"folders new, old, or the column diagnosis of one"):
        rows(root, "")
    assert rows(root, "label", label="folder") == [("new",), ("old",), ("old",)]
    assert rows(root, "label", label="diagnosis") == [("a",), ("a",), ("b",)]
    tree([], {"two.csv": "patient,diagnosis\np1,b\np2,b\np3,a\n"})
    with pytest.raises(SlicewiseError, match=r"one\.csv or .* two\.csv, which differ for p1"):
        rows(root, "")
    tree([], {"two.csv": "patient,diagnosis\np1,a\np1,b\np2,b\n"})
    with pytest.raises(SlicewiseError, match=r"gives p1 the labels a, b.*--data\.columns\.study"):
        rows(root / "two.csv", "")
