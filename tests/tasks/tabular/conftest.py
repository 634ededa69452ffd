import pytest

from orchestrator.data.tables import sheet
from orchestrator.tasks.tabular import data


@pytest.fixture
def write(tmp_path):
    def write(name="train.csv", /, **columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return str(tmp_path / name)

    return write


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def as_if_big(cache, monkeypatch):
    """From its call on, every table goes through many pieces, scratch files and the cache."""

    def shrink_the_limits():
        monkeypatch.setattr(sheet, "SHEET_BYTES", 256)
        monkeypatch.setattr("orchestrator.data.scratch.CHUNK_LENGTH", 7)
        monkeypatch.setattr(data, "MAX_BYTES_IN_MEMORY", 0)

    return shrink_the_limits


@pytest.fixture(params=["small", "big"])
def any_size(request, as_if_big):
    if request.param == "big":
        as_if_big()
