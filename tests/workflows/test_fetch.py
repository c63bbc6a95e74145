import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from slicewise.workflows.fetch import fetch
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError


@pytest.fixture
def answer(monkeypatch):
    """What a stand-in for Kaggle and figshare answers, after a redirect to its storage."""
    answer = {"status": 200, "body": b"", "files": {}, "asked": []}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer["asked"].append(self.path)
            stored = self.path.startswith("/storage")
            body = answer["files"].get(self.path.split("/")[-1], answer["body"]) if stored else b""
            self.send_response(answer["status"] if stored else 302)
            self.send_header("Location", f"/storage{self.path}")
            self.send_header("Content-Length", str(answer.get("length", len(body)) * stored))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for host in ("KAGGLE", "FIGSHARE"):
            monkeypatch.setitem(fetch.__globals__, host, f"http://127.0.0.1:{server.server_port}")
        yield answer
        server.shutdown()


def archive(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        for name in names:
            file.writestr(name, "pixels")
    return content.getvalue()


@pytest.mark.parametrize("exists", [False, True])
def test_the_class_folders_arrive_with_their_credit(tmp_path, answer, exists):
    answer["body"] = archive("yes/1.jpg", "no/2.jpg", "pred/3.jpg")
    if exists:
        (tmp_path / "out").mkdir()
    fetched = fetch("br35h", tmp_path / "out")
    assert answer["asked"][0] == "/api/v1/datasets/download/ahmedhamada0/brain-tumor-detection"
    files = sorted(file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*"))
    assert files == ["out/no/2.jpg", "out/yes/1.jpg"]
    assert (fetched.source, fetched.credit) == (tmp_path / "out", "Ahmed Hamada")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status": 403}, "HTTP 403"),
        ({"body": b"<html>Sign in</html>"}, "not an intact zip"),
        ({"body": archive("yes/1.jpg").replace(b"pixels", b"pixelz")}, "not an intact zip"),
        ({"body": b"PK", "length": 999}, "connection failed"),
        ({"body": archive("other/1.jpg")}, "layout has changed"),
    ],
)
def test_a_failure_names_the_page_and_leaves_nothing(tmp_path, answer, reply, message):
    answer.update(reply)
    with pytest.raises(SlicewiseError, match=f"{message}.*/datasets/ahmedhamada0"):
        fetch("br35h", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_wrong_name_or_a_used_folder_is_refused_before_any_request(tmp_path, answer):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(SlicewiseError, match="tumor-type"):
        fetch("typo", tmp_path / "out")
    with pytest.raises(SlicewiseError, match="already exists"):
        fetch("br35h", tmp_path)
    assert not answer["asked"]


def matlab(variables):
    """A MATLAB 7.3 file: HDF5 after a header of 512 bytes, with each array's columns first."""
    content = io.BytesIO()
    with h5py.File(content, "w", userblock_size=512) as file:
        for name, values in variables.items():
            file[name] = np.atleast_2d(values).T
    return content.getvalue()


IMAGES = np.random.default_rng(0).integers(12_000, size=(4, 40, 32), dtype=np.int16)


@pytest.fixture
def figshare(answer):
    visits = [("100360", 1), ("MR040240", 2), ("MR040240B", 2), ("MR040240B", 2)]
    for row, number in enumerate(["3381290", "3381296", "3381293", "3381302"]):
        record = {
            "cjdata/PID": np.array([*map(ord, visits[row][0])], np.uint16),
            "cjdata/label": float(visits[row][1]),
            "cjdata/image": IMAGES[row],
            "cjdata/tumorMask": (IMAGES[row] > 9000).astype(np.uint8),
        }
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as file:
            file.writestr(f"{row + 1}.mat", matlab(record))
        answer["files"][number] = content.getvalue()
    answer["files"]["7005344"] = matlab({"cvind": [[5.0], [1.0], [3.0], [3.0]]})
    return answer["files"]


def test_chengs_set_arrives_with_its_patients_masks_and_folds(tmp_path, figshare):
    fetched = fetch("tumor-patients", tmp_path / "out")
    table = SliceSet.open(fetched.source).table
    assert table[["label", "subject", "fold"]].to_numpy().tolist() == [
        ["meningioma", "100360", "5"],
        *[["glioma", "MR040240", "3"]] * 3,
    ]
    assert pd.read_csv(fetched.source)["study"][3] == "MR040240B"
    for row, image in zip(table.itertuples(), IMAGES, strict=True):
        np.testing.assert_array_equal(Image.open(row.file), image)
        np.testing.assert_array_equal(Image.open(row.mask), 255 * (image > 9000))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    "change",
    [{"7005344": b"<html>"}, {"7005344": matlab({"other": 1})}, {"3381296": archive("9.mat")}],
)
def test_a_set_that_is_not_whole_is_refused(tmp_path, figshare, change):
    figshare.update(change)
    with pytest.raises(SlicewiseError, match=r"could not be converted.*doi\.org/10\.6084"):
        fetch("tumor-patients", tmp_path / "out")
    assert not list(tmp_path.iterdir())
