import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import workbench as wb
from tests.helpers import need


@given(st.floats(0.01, 0.49), st.floats(0.005, 0.6), st.integers(1, 200))
def test_equals_scipy(cutoff, half_width, taps):
    shape = signal.kaiser_beta(2.285 * (taps // 2 - 1) * np.pi * 4 * half_width + 7.95)
    expected = signal.firwin(taps, 2 * cutoff, window=("kaiser", shape))
    np.testing.assert_allclose(wb.kaiser_sinc(cutoff, half_width, taps), expected, atol=1e-7)


@pytest.mark.parametrize("design", [(0.25, 0.3, 12), (0.125, 0.15, 24), (0.25, 0.3, 11), (0.5, 0.6, 6)])
def test_equals_bigvgan(design):
    theirs = need("bigvgan.alias_free_activation.torch.filter").kaiser_sinc_filter1d(*design)
    torch.testing.assert_close(wb.kaiser_sinc(*design), theirs.flatten(), atol=3e-7, rtol=0)


def test_a_window_too_steep_for_the_bessel_function_is_still_finite():
    assert wb.kaiser_sinc(0.25, 0.3, 4096).sum().item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("design", "error", "name"),
    [
        ((0, 0.3, 12), ValueError, "cutoff"),
        ((0.6, 0.3, 12), ValueError, "cutoff"),
        ((float("nan"), 0.3, 12), ValueError, "cutoff"),
        (("0.25", 0.3, 12), TypeError, "cutoff"),
        ((0.25, -1, 12), ValueError, "half_width"),
        ((0.25, 0.3, 0), ValueError, "taps"),
        ((0.25, 0.3, 12.0), TypeError, "taps"),
    ],
)
def test_bad_designs_are_named(design, error, name):
    with pytest.raises(error, match=f"^{name} must be"):
        wb.kaiser_sinc(*design)
