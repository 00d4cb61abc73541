from types import SimpleNamespace

import pytest

from workbench.bench import timing


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    """No test here depends on a time, so a panel need not measure carefully."""

    def measure_briefly(functions, device, *, seconds=0, **options):
        return timing.measure(functions, device, seconds=0.001, **options)

    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    for module in ("kernel_benchmark", "suites.builtin", "suites.linear"):
        monkeypatch.setattr(f"workbench.bench.{module}.measure", measure_briefly)
    # A full collection takes half a second, and the benchmarks that it would free here are tiny.
    monkeypatch.setattr("workbench.ui.panels.subjects.gc", SimpleNamespace(collect=lambda: 0))
    monkeypatch.setattr("workbench.ui.panels.subjects.KEPT", {})  # so that no test starts from another's sweeps
