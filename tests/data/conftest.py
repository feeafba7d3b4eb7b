import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty data cache, so that made-up files never reach the real one."""
    monkeypatch.setenv("TRIALYARD_DATA", str(tmp_path / "cache"))
    return tmp_path / "cache"
