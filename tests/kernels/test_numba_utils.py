"""Numba's half-precision loads and stores equal PyTorch's conversions, to the bit."""

import numba
import pytest
import torch

from workbench.kernels._common.numba_utils import flat_view, load, store

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@numba.njit
def convert(source, target):
    for i in range(len(source)):
        store(target, i, load(source, i))


def assert_converts(source, dtype):
    found, expected = torch.empty_like(source, dtype=dtype), source.to(dtype)
    convert(flat_view(source), flat_view(found))
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(found.signbit()[~found.isnan()], expected.signbit()[~found.isnan()])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def test_loading_every_value(dtype):
    assert_converts(every_value(dtype), torch.float32)


def test_storing_every_tie_its_neighbours_and_random_bits(dtype):
    values = every_value(dtype).double()
    ties = torch.cat([(values[1:] + values[:-1]) / 2, torch.tensor([65520.0, -65520.0])]).float()
    beside = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    random = torch.randint(-(2**31), 2**31, (10**6,)).int().view(torch.float32)
    assert_converts(torch.cat([values.float(), ties, *beside, random]), dtype)
