"""The export to ONNX, and the benchmark against the runtimes that load it."""

import sys

import pytest
import torch
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from workbench import cli
from workbench.bench import codecs, exported
from workbench.graph.generators import PrivateDraws


class Spectral(nn.Module):
    """Has noise, and each use of complex numbers that Kokoro, HiFT and Vocos make."""

    def __init__(self):
        super().__init__()
        self.conv, self.window = nn.Conv1d(9, 9, 3, padding=1), torch.hann_window(16)

    def forward(self, x):
        z = torch.stft(x + torch.randn_like(x), 16, 4, 16, window=self.window, return_complex=True)
        size, (real, imag) = self.conv(torch.abs(z)), torch.view_as_real(z).unbind(-1)
        spectra = size * torch.exp(torch.angle(z) * 1j), size * (real + 1j * imag), torch.complex(imag, real)
        return torch.cat([torch.istft(each, 16, 4, 16, self.window) for each in spectra])


@pytest.fixture
def codec():
    return codecs.Codec(Spectral().eval().requires_grad_(False), "__call__", 1, lambda n: {"x": torch.randn(1, n)})


def test_real_numbers_and_given_noise_compute_the_same(codec):
    inputs = codec.inputs(100)
    with PrivateDraws():
        expected = codec.run(codec.model, inputs)
    with PrivateDraws():
        assert_near(exported._Flat(codec, inputs)(inputs["x"], torch.randn(1, 100)), expected, 1e-6)


@pytest.mark.parametrize("name", exported.PACKAGES)
def test_a_peer_has_the_same_noise_and_reads_its_input(codec, name, tmp_path):
    try:
        peer = exported.Exported(codec, codec.inputs(100), tmp_path).peer(name, torch.float32)
    except ImportError as error:
        pytest.skip(str(error))
    inputs = codec.inputs(100)
    with PrivateDraws():
        expected = codec.run(codec.model, inputs)
    with PrivateDraws():
        assert_near(peer(inputs), expected, 1e-5)


def test_a_missing_runtime_is_left_out_with_its_reason(tmp_path, monkeypatch):
    for package in exported.PACKAGES.values():
        monkeypatch.setitem(sys.modules, package, None)
    assert cli.main(["bench", "runtimes", "--quick", "--device", "cpu", "--output", str(tmp_path / "r.json")]) == 0
    cases = wb.bench.recorded(tmp_path / "r.json")["cases"]
    assert [case["dtype"] for case in cases] == ["float32", "bfloat16"]
    for case in cases:
        assert list(case["timings"]) == ["eager", "workbench"]
        assert all(package in case["left_out"][name] for name, package in exported.PACKAGES.items())
