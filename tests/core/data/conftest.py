import pytest

from slicewise_core.data.scans import FileScan


@pytest.fixture
def decodes(monkeypatch):
    """The scans that are decoded, each as often as it is."""
    calls, decode = [], FileScan.decode

    def counted(scan, *args, **kwargs):
        calls.append(scan)
        return decode(scan, *args, **kwargs)

    monkeypatch.setattr(FileScan, "decode", counted)
    return calls
