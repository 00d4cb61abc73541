"""The values of `median_filter`, on every back end. SciPy and Whisper are the oracles."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import workbench as wb
from tests.conftest import INTERPRETING
from tests.helpers import each_type, need
from workbench.kernels.median import CONFIG_SPACE

SMALL = {"block": 256, "tile": 64, "warps": 1}  # so that a small input spans several programs and tiles


def filtered(x, width, where, config=SMALL):
    y = wb.median_filter(x.to(where.device), width, backend=where.backend, config=config)
    assert (y.shape, y.dtype, y.device.type, y.is_contiguous()) == (x.shape, x.dtype, where.device, True)
    return y.cpu()


def by_scipy(x, width):
    size = (1, 1) + (1,) * (x.ndim - 1) + (width,)  # two more axes, as its 1-D shortcut mirrors short rows otherwise
    return torch.from_numpy(ndimage.median_filter(x.double().numpy()[None, None], size, mode="mirror")[0, 0]).to(
        x.dtype
    )


@pytest.mark.parametrize("width", [1, 3, 5, 7, 9, 15, 17, *([] if INTERPRETING else [41, 201])])
def test_it_equals_whispers_to_the_bit(where, width):
    x = torch.randn((2, 23) if INTERPRETING and width > 15 else (2, 3, 173))
    expected = need("whisper.timing").median_filter(x, width)
    assert torch.equal(filtered(x, width, where).view(torch.int32), expected.view(torch.int32))


@each_type
@pytest.mark.parametrize("shape", [(901,), (3, 300), (190, 4), (2, 1, 2, 3, 67)], ids=str)
def test_any_leading_shape_and_type(where, shape, dtype):
    x = torch.randn(shape).to(dtype)
    assert torch.equal(filtered(x, 7, where), by_scipy(x, 7))


@given(rows=st.integers(1, 9), extra=st.integers(1, 200), width=st.sampled_from([3, 7]), seed=st.integers(0, 99))
def test_rows_may_end_anywhere_in_a_block_and_values_may_tie(where, rows, extra, width, seed):
    x = torch.randint(-9, 9, (rows, width // 2 + extra), generator=torch.Generator().manual_seed(seed)).float()
    assert torch.equal(filtered(x, width, where), by_scipy(x, width))


@pytest.mark.parametrize("length", [252, 253, 255, 256, 257, 259, 260])
def test_a_row_that_ends_beside_the_end_of_a_block(where, length):
    x = torch.randn(4, length)
    assert torch.equal(filtered(x, 7, where), by_scipy(x, 7))


@pytest.mark.parametrize(("width", "length"), [(3, 900), (7, 900), (17, 30)])
def test_nan_is_the_largest_and_no_other_value_is_rounded(where, width, length):
    odd = torch.tensor([np.nan, -np.nan, np.nan, np.inf, -np.inf, 1e-45, -1e-45, 0, 3.4e38, -3.4e38])
    x = odd[torch.randint(len(odd), (length,))]
    expected = need("whisper.timing").median_filter(x, width)
    torch.testing.assert_close(filtered(x, width, where), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 3), (2, 1), (2, 0), (0, 9)], ids=str)
def test_rows_too_short_to_reflect_come_back_as_a_copy(where, shape):
    x = torch.randn(shape, device=where.device)
    y = wb.median_filter(x, 7, backend=where.backend)
    assert y is not x
    assert torch.equal(y, x)


def test_views(where):
    x = torch.randn(6, 201, device=where.device)
    for view in (x.T, x[:, 3:], x[1:], x[::2, ::2], x[0].expand(4, -1), torch._neg_view(x)):
        assert torch.equal(filtered(view, 5, where), by_scipy(view.resolve_neg().cpu(), 5))


@pytest.mark.backends("triton", "numba")
@pytest.mark.parametrize("key", CONFIG_SPACE)
def test_no_config_changes_the_result(where, key):
    x = torch.randn(3, 411 if INTERPRETING else 20011)
    for value in CONFIG_SPACE[key][: 2 if INTERPRETING else None]:
        assert torch.equal(filtered(x, 7, where, SMALL | {key: value}), by_scipy(x, 7))
