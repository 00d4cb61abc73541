import pytest


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    """No test here depends on a time, so a panel need not measure carefully."""
    monkeypatch.setattr("workbench.bench.timing._PAUSE_SECONDS", 0)
    monkeypatch.setattr("workbench.ui.panels.tuning._SECONDS", 0.003)
