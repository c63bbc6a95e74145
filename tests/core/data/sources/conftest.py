import pytest

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.source import list_source


@pytest.fixture
def tree(tmp_path):
    """Write empty scans, and files with text from a dict; return the folder."""

    def write(paths, texts=None, root=tmp_path):
        for path, text in (dict.fromkeys(paths, "") | (texts or {})).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(text if isinstance(text, bytes) else text.encode())
        return root

    return write


@pytest.fixture
def rows():
    """List a source as tuples of the named fields, with a mask as its file's name."""

    def listed(source, fields, labelled=True, **columns):
        entries = list_source(source, Columns(**columns), labelled).entries
        for entry in entries:
            entry.mask = entry.mask.replace("\\", "/").rpartition("/")[2]
        return [tuple(getattr(entry, field) for field in fields.split()) for entry in entries]

    return listed


@pytest.fixture
def notes():
    def joined(source, labelled=True, **columns):
        return " ".join(list_source(source, Columns(**columns), labelled).notes)

    return joined
