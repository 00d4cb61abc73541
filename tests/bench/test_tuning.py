"""`wb.tune`, and the file in which it stores its winners."""

import copy
import json

import pytest
import torch
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from workbench.bench import tuning
from workbench.kernels import load_backend, tuned
from workbench.kernels.conv import op

CPU = torch.device("cpu")


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Conv1d(8, 32, 3), nn.ELU(), nn.Conv1d(32, 32, 3), nn.Conv1d(32, 32, 3)).to(device)


@pytest.fixture
def configs(device, monkeypatch):
    """The config of each convolution that is launched."""
    backend = load_backend(op.__package__, "numba" if device == "cpu" else "triton")
    found, convolve = [], backend.convolve
    monkeypatch.setattr(backend, "convolve", lambda *args: found.append(args[-1]) or convolve(*args))
    return found


@pytest.fixture
def last_is_fastest(monkeypatch):
    """Each layer has three configs, and each of those is twice as fast as the one before it."""
    create = tuning._Layer.__init__

    def with_three(self, *args):
        create(self, *args)
        self.configs, self.sweep.total = self.configs[:3], 3

    def times(self, configs):
        return [dict.fromkeys(("median", "q20", "q80"), 0.5 ** self.configs.index(each)) for each in configs]

    monkeypatch.setattr(tuning._Layer, "__init__", with_three)
    monkeypatch.setattr(tuning._Layer, "times", times)


@torch.no_grad()
def test_accelerate_uses_the_winners_for_such_layers_and_lengths(model, device, configs, last_is_fastest, tuning_file):
    x, state = torch.randn(1, 8, 50, device=device), torch.get_rng_state()
    wb.accelerate(fast := copy.deepcopy(model))
    fast(x), fast(x), fast(x), fast(x)
    result = wb.tune(model, x)
    assert (type(model), result.path, torch.equal(state, torch.get_rng_state())) == (nn.Sequential, tuning_file, True)
    assert [row[1] for row in result.table()] == ["count", "2", "1"]
    assert "took 3 s, and now take 750 ms" in repr(result).replace("3.00", "3")
    winners = [sweep.rows[2].config for sweep in result.sweeps]
    configs.clear()
    assert_near(fast(x), model(x), 1e-5)
    assert configs[:3] == [winners[1], winners[0], winners[0]]
    configs.clear()
    fast(torch.randn(1, 8, 100_000, device=device))
    assert configs == [{}] * 3


def test_it_times_a_method_with_keywords(device):
    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3)

        def decode(self, *, x):
            return self.second(self.first(x))

    result = wb.tune(Codec().to(device).decode, x=torch.randn(1, 4, 99, device=device))
    (sweep,) = result.sweeps
    assert len(sweep.rows) == sweep.total > 1
    assert all(row.ok and row.seconds > 0 for row in sweep.rows)
    assert "<table" in result._repr_html_()


def test_a_wrong_config_never_wins(model, device, last_is_fastest, monkeypatch):
    run = tuning._Layer._run
    monkeypatch.setattr(tuning._Layer, "_run", lambda self, x, c: run(self, x, c) + 0.01 * (c == self.configs[2]))
    for sweep in wb.tune(model, torch.randn(1, 8, 50, device=device)).sweeps:
        assert (sweep.best, sweep.rows[2].ok) == (sweep.rows[1].config, False)


def test_it_stops_in_time_and_keeps_earlier_winners(model, device, last_is_fastest, tuning_file, monkeypatch):
    wb.tune(model, x := torch.randn(1, 8, 50, device=device))
    saved = tuning_file.read_text()
    monkeypatch.setattr(tuning, "_SECONDS", 0)
    assert "The minute ran out for 2 of the 2 kinds" in repr(wb.tune(model, x))
    assert tuning_file.read_text() == saved


def test_a_cache_that_cannot_be_written_is_named_before_anything_runs(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tuned, "path", lambda: tmp_path / "file" / "workbench" / "tuning.json")
    for call in (lambda: wb.tune(pytest.fail), lambda: tuning.store(CPU, {})):
        with pytest.raises(OSError, match=r"cannot be stored in .*file.workbench \(.+\)\. Set XDG_CACHE_HOME"):
            call()


def test_what_cannot_be_tuned_is_named():
    with pytest.raises(ValueError, match="runs none of our convolutions"):
        wb.tune(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(TypeError, match="model must be a function"):
        wb.tune("model")


def test_a_kernels_stored_config_gives_way_to_the_users(kernel_calls):
    tuning.store(CPU, {"alias_free_snake": {"tile": 512}})
    for config, expected in ((None, 512), ({"alias_free_snake": {"tile": 1024}}, 1024)):
        wb.accelerate(model := wb.bench.vocoder("tiny"), graphs=False, config=config)
        model(torch.randn(1, 100, 2))
        assert kernel_calls[-1]["tile"] == expected


def saved(**changes):
    devices = {tuned.name_of(CPU): {"snake": {"tile": 512}}, "Another card": {"snake": {"warps": 4}}}
    return json.dumps({"format": "workbench-tuning", "version": 1, "devices": devices} | changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_and_other_devices_are_kept(tuning_file, encoding):
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text(saved(), encoding)
    assert tuned.configs_of(CPU) == {"snake": {"tile": 512}}
    tuning.store(CPU, {"snake": None, "dtw": {"warps": 2}})
    assert tuned.read() == {tuned.name_of(CPU): {"dtw": {"warps": 2}}, "Another card": {"snake": {"warps": 4}}}


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", saved()[:-9], saved(format="workbench-sweep"), saved(version=2), saved(devices=[1])),
        *(saved(devices={"a": {"snake": {"tile": 7}}}), saved(devices={"a": {"mish": {}}})),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_warning_and_not_lost(tuning_file, text):
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text(text)
    stock, x = wb.bench.vocoder("tiny"), torch.randn(1, 100, 2)
    with pytest.warns(RuntimeWarning, match="tuned configs .* are ignored") as said, torch.no_grad():  # noqa: PT031
        wb.accelerate(fast := copy.deepcopy(stock))
        assert_near(fast(x), stock(x), 1e-5)
        tuning.store(CPU, {"snake": {"tile": 512}})
    assert (len(said), tuning_file.with_suffix(".old.json").read_text()) == (1, text)
    assert tuned.configs_of(CPU) == {"snake": {"tile": 512}}
