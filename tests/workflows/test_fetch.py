import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from slicewise.workflows.fetch import fetch
from slicewise_core.errors import SlicewiseError


@pytest.fixture
def answer(monkeypatch):
    """What a stand-in for Kaggle answers, after a redirect to its storage."""
    answer = {"status": 200, "body": b"", "asked": []}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer["asked"].append(self.path)
            stored = self.path == "/storage"
            body = answer["body"] if stored else b""
            self.send_response(answer["status"] if stored else 302)
            self.send_header("Location", "/storage")
            self.send_header("Content-Length", str(answer.get("length", len(body)) * stored))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(fetch.__globals__, "KAGGLE", f"http://127.0.0.1:{server.server_port}")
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
