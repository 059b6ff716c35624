import pytest

from db.store import Store


@pytest.fixture(autouse=True)
def own_folders(request, tmp_path, monkeypatch):
    """No test touches the user's database. Slow tests share the user's cache, which saves them minutes."""
    monkeypatch.setenv("GATETUNE_DB", str(tmp_path / "default.db"))
    monkeypatch.setenv("COLUMNS", "80")
    if not any(map(request.node.get_closest_marker, ("slow", "matrix"))):
        monkeypatch.setenv("GATETUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs.db") as opened:
        yield opened
