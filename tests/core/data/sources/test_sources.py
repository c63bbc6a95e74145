import openpyxl
import pandas as pd
import pytest

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.source import list_source
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import write_csv

CLEAN = [("a/1.png", "NA", "007"), ("b/2.png", "None", "7"), ("b/3.png", "0", "")]


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def listed(source, *fields, labelled=True, **columns):
    entries = list_source(source, Columns(**columns), labelled).entries
    return [tuple(getattr(entry, field) for field in fields) for entry in entries]


@pytest.fixture
def manifest(tmp_path):
    touch(tmp_path, *(path for path, _, _ in CLEAN))

    def write(text, name="list.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def clean_rows(root):
    return [(str(root / path), label, subject) for path, label, subject in CLEAN]


@pytest.mark.parametrize("wrapper", ["", "archive/", "sick/", "x/x/"])
def test_clutter_and_wrappers_are_never_classes(tmp_path, wrapper):
    scans = ["sick/1.JPG", "sick/patient/2.jpeg", "well/3.nii.gz"]
    clutter = [".ipynb_checkpoints/1.png", "sick/._1.jpg", "well/Thumbs.db", "docs/README.md"]
    touch(tmp_path, "__MACOSX/sick/1.jpg", ".DS_Store", "README", "preview.png")
    touch(tmp_path, *(wrapper + path for path in scans + clutter))
    assert listed(tmp_path, "path", "label") == [(wrapper + p, p[:4]) for p in scans]


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "{label}/{split}", "all/{split}/{split}/{label}/p1"]
)
@pytest.mark.parametrize("names", [("Training", "Validation", "Testing"), ("TRAIN", "val", "test")])
def test_split_folders(tmp_path, layout, names):
    train, val, test = names
    for split, label in [(train, "Sick"), (train, "well"), (val, "well"), (test, "SICK")]:
        touch(tmp_path, layout.format(split=split, label=label) + "/1.png")
    expected = [("test", "Sick"), ("train", "Sick"), ("train", "well"), ("val", "well")]
    assert sorted(listed(tmp_path, "split", "label")) == expected
    assert list_source(tmp_path, Columns(), True).split_origin == "folders"


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["train/a/1.png", "train/b/1.png", "test/odd/1.png"], "lacks: odd"),
        (["1.png"], "no labels"),
        (["images/1.png", "masks/1.png"], "no labels"),
        (["notes.txt"], "holds no PNG"),
        (["no/1.png", "yes/1.png", "copy/no/1.png", "copy/yes/1.png"], "copy holds the classes"),
    ],
)
def test_folders_that_cannot_be_trained_on(tmp_path, paths, message):
    touch(tmp_path, *paths)
    with pytest.raises(SlicewiseError, match=message):
        listed(tmp_path)


def test_without_labels_any_tree_or_file_will_do(tmp_path):
    paths = ["1.png", "pred/1.png", "test/odd/1.png", "train/a/1.png"]
    touch(tmp_path, *paths)
    assert listed(tmp_path, "path", labelled=False) == [(path,) for path in paths]
    assert listed(tmp_path / "pred/1.png", "path", labelled=False) == [("1.png",)]
    with pytest.raises(SlicewiseError, match=r"No such file or folder.*typo"):
        listed(tmp_path / "typo")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/sick/1.jpg", "masks/sick/1.png"),
        ("sick/images/1.png", "sick/masks/1_mask.png"),
        ("sick/1.tif", "sick/1_mask.tif"),
        ("sick/1_image.nrrd", "sick/1_label.nrrd"),
        ("sick/head.nii", "sick/mask.nii"),
    ],
)
def test_masks_are_paired_by_name(tmp_path, image, mask):
    touch(tmp_path, image, mask)
    assert listed(tmp_path, "path", "label", "mask") == [(image, "sick", str(tmp_path / mask))]


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "store/1.png", "data/b/2.png")
    try:
        (tmp_path / "data/a").symlink_to(tmp_path / "store")
    except OSError:
        pytest.skip("this account cannot make links")
    (tmp_path / "data/b/up").symlink_to(tmp_path)
    assert listed(tmp_path / "data", "path") == [("a/1.png",), ("b/2.png",)]


@pytest.mark.parametrize(
    "text",
    [
        "path,label,subject\na/1.png,NA,007\nb/2.png,None,7\nb/3.png,0,\n",
        "\ufeffPath;LABEL;Patient ID\r\na\\1.png;NA;007\r\nb\\2.png;None;7\r\n.\\b\\3.png;0\r\n",
        "My scans, 2024\n\npath\tlabel\tgroup\n\t\t\na/1\tNA\t007\n\nb/2\tNone\t7\nb/3\t0\t \n",
        'sep=,\n,Class , Image, subject\n0, "NA", 1 ,007\n1,None,2.PNG,7,,\n2,0,B/3,\n',
    ],
)
def test_untidy_manifests_equal_the_clean_one(manifest, tmp_path, text):
    assert listed(manifest(text), "file", "label", "subject") == clean_rows(tmp_path)


def test_xlsx_cells_read_as_they_are_shown(manifest, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    rows = [["Title"], [], ["path", "label", "subject"], [1, "NA", 7], [2, "None", 7.0], [3, 0]]
    for row in rows:
        sheet.append(row)
    sheet["C4"].number_format = "000"
    book.save(tmp_path / "list.xlsx")
    assert listed(tmp_path / "list.xlsx", "file", "label", "subject") == clean_rows(tmp_path)


def test_what_we_write_reads_back_as_it_was(tmp_path):
    row = ("=1+1.png", "=A1", "<script>")
    touch(tmp_path, row[0])
    write_csv(tmp_path / "list.csv", pd.DataFrame([row], columns=["path", "label", "group"]))
    assert listed(tmp_path / "list.csv", "path", "label", "subject") == [row]


def test_a_column_named_as_the_label_is_not_also_the_subject(manifest):
    file = manifest("Scan,Group,Split,Fold\na/1.png,AD,Testing,01\n")
    rows = listed(file, "label", "subject", "split", "fold", path="scan", label="Group")
    assert rows == [("AD", "", "test", "01")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("path,label\n", "lists no files"),
        ("path,kind\na/1.png,x\n", "no column 'label'; it has path, kind.*--data.columns.label"),
        ("path,label,label\na/1.png,x,y\n", "two columns"),
        ("path,label\na/1.png,\n", "No scan has a label"),
        ("path,label\na/1.png,x\n,y\n", "no path in row 3"),
        ("path,label\na/1.png,x,y\n", "more cells than columns in row 2"),
        ("path,label,split\na/1.png,x,later\n", "'later'"),
    ],
)
def test_faults_in_a_manifest_are_named(manifest, text, message):
    with pytest.raises(SlicewiseError, match=message):
        listed(manifest(text))


def test_a_short_name_is_not_guessed_among_several(manifest, tmp_path):
    touch(tmp_path, "b/1.png", "masks/2.png", "masks/4.png")
    file = manifest("path,label,mask\n1,b\n2,x,2\n1,x\n4,x\n")
    by_label, masked, unclear, missing = listed(file, "file", "mask", "problem")
    assert by_label[0] == str(tmp_path / "b/1.png")
    assert masked[:2] == (str(tmp_path / "b/2.png"), str(tmp_path / "masks/2.png"))
    assert "a/1.png, b/1.png" in unclear[2]
    assert missing[0] == str(tmp_path / "4")


@pytest.mark.parametrize("name", ["manifest.csv", "Brain Tumor.csv"])
def test_a_folder_uses_the_manifest_that_it_holds(manifest, tmp_path, name):
    manifest("Image,Class,subject\n1,x,s1\n2,y,s2\n", name)
    manifest("path,prediction\na/1.png,x\n", "predictions.csv")
    expected = [("a/1.png", "x", "s1"), ("b/2.png", "y", "s2")]
    assert listed(tmp_path, "path", "label", "subject") == expected
    assert "b/3.png" in " ".join(list_source(tmp_path, Columns(), True).notes)
    everything = listed(tmp_path, "path", "label", "subject", labelled=False)
    assert everything == [*expected, ("b/3.png", "", "")]


def test_two_manifests_need_a_choice(manifest, tmp_path):
    for name in ("one.csv", "two.csv"):
        manifest("path,label\na/1.png,x\n", name)
    with pytest.raises(SlicewiseError, match=r"one\.csv, two\.csv"):
        listed(tmp_path)
