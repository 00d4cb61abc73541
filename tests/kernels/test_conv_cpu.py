"""What only a CPU's convolution has: Winograd's form, bfloat16 pairs, and jobs that threads share."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

import workbench as wb
from tests.helpers import assert_exact, each_type
from workbench.kernels._common import numba_launch
from workbench.kernels._common.layout import channels_last
from workbench.kernels._common.numba_launch import next_task
from workbench.kernels._common.numba_utils import jit
from workbench.kernels.conv import op
from workbench.kernels.conv.cpu import gemm
from workbench.kernels.conv.weights import Geometry

needs_microkernel = pytest.mark.skipif(not gemm.IS_TUNED, reason="PyTorch's library computes the product on this CPU")


def between_nans(x):
    """A channels-last copy of x, such that a read past either end spoils the result."""
    memory = x.new_full((x.numel() + 2048,), torch.nan)
    return memory[1024:-1024].view(x.mT.shape).mT.copy_(x)


@needs_microkernel
@each_type
@pytest.mark.parametrize("length", [1, 17, 700])
@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "geometry", "is_winograd"),
    [
        (32, 32, 2, Geometry(), True),
        (48, 33, 3, Geometry(1, 5), True),
        (32, 100, 7, Geometry(1, 9), True),
        (32, 300, 11, Geometry(1, 16), True),
        (8, 40, 8, Geometry(4), True),
        (32, 11, 10, Geometry(5, transposed=True), True),
        (32, 32, 4, Geometry(1, 17), False),
        (32, 32, 5, Geometry(2), False),
        (34, 1, 7, Geometry(), False),
        (7, 3, 3, Geometry(), False),
        (130, 530, 1, Geometry(), False),
        (21, 21, 7, Geometry(1, 3, 21), False),
    ],
)
def test_each_form_with_a_whole_epilogue(dtype, length, inputs, outputs, taps, geometry, is_winograd):
    stride, dilation, groups, transposed = geometry
    shape = (inputs, outputs) if transposed else (outputs, inputs // groups)
    x, weight = torch.randn(3, inputs, length).to(dtype), (torch.randn(*shape, taps) / (inputs * taps) ** 0.5).to(dtype)
    left, start = 0 if transposed else taps * dilation, 2
    if transposed:
        product = F.conv_transpose1d(x.double(), weight.double(), None, stride)[..., start:]
    else:
        product = F.conv1d(F.pad(x.double(), (left, 40)), weight.double(), None, stride, 0, dilation, groups)[
            ..., start:
        ]
    (bias, shift), scale = torch.randn(2, 3, outputs), torch.rand(1, outputs)
    residuals = tuple(map(between_nans, torch.randn(2, *product.shape).to(dtype)))
    epilogue = op.Epilogue(bias, scale, shift, residuals=residuals, factor=0.5, activation="relu", keep_input=True)
    packed = op.pack(weight, geometry, dtype, "numba")
    if packed.library:
        pytest.skip("oneDNN computes this product on a CPU with AMX")
    if dtype == torch.float32 and groups == 1:
        assert (packed.matrix.shape[1] > packed.taps * inputs) == is_winograd
    y, kept = op.convolve(between_nans(x), packed, left, start, product.shape[2], epilogue, "numba", {})
    expected = 0.5 * ((product + bias[..., None]) * scale[..., None] + shift[..., None] + residuals[0] + residuals[1])
    assert_exact(kept, expected)
    assert_exact(y, expected.relu())


@pytest.mark.parametrize(("channels", "taps"), [(32, 3), (64, 7), (128, 11), (384, 7), (768, 7)])
def test_winograd_is_about_as_exact_as_eager(channels, taps):
    x, weight = torch.randn(1, channels, gemm._MIN_WINOGRAD_ROWS + taps), torch.randn(64, channels, taps)
    exact = F.conv1d(x.double(), weight.double())
    assert (wb.conv1d(x, weight) - exact).norm() <= 1.5 * (F.conv1d(x, weight) - exact).norm()


@needs_microkernel
@pytest.mark.parametrize(
    ("batch", "length", "options", "is_winograd"),
    [
        (1, 100, {}, False),
        (1, 1500, {}, True),
        (15, 100, {}, True),
        (1, 1500, {"stride": 2}, False),
        (1, 750, {"stride": 2, "transposed": True}, False),
        (1, 1500, {"stride": 2, "transposed": True}, True),
    ],
)
def test_a_single_call_transforms_its_weight_only_for_many_rows(monkeypatch, batch, length, options, is_winograd):
    monkeypatch.setattr(gemm, "transform_taps", spy := mock.Mock(wraps=gemm.transform_taps))
    wb.conv1d(torch.randn(batch, 32, length), torch.randn(32, 32, 6), **options)
    assert spy.called == is_winograd


def test_gelu_is_accurate_to_rounding_even_in_its_tail():
    """In the tail, rounding x alone changes the result by x² half-ulps."""
    x = torch.linspace(-12, 12, 20001).view(1, 1, -1)
    exact = x.double().numpy()
    error = op.pointwise(channels_last(x), op.Epilogue(activation="gelu"), "numba")[0].numpy() - exact * special.ndtr(
        exact
    )
    assert (abs(error) <= 2**-24 * (6 + exact.clip(None, 0) ** 2) * abs(exact * special.ndtr(exact))).all()


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize("threads", [2, 5])
def test_the_threads_change_no_bit(monkeypatch, threads, has_openmp):
    x, weight = torch.randn(2, 32, 1500), torch.randn(80, 32, 7)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = wb.conv1d(x, weight, dilation=3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    if not has_openmp:
        monkeypatch.setattr(numba_launch, "openmp_parallel", lambda: None)
    assert torch.equal(wb.conv1d(x, weight, dilation=3), alone)


def test_a_kernel_that_cannot_allocate_raises(monkeypatch):
    def kernel(job):
        memory = np.empty(job.size)
        memory[0] = next_task(job)
        job.size = int(memory[0])

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("sys.unraisablehook", lambda error: None)
    job = np.zeros(1, [(name, "i8") for name in (*numba_launch.JOB_FIELDS, "size")])
    job["size"] = 1 << 58
    with pytest.raises(MemoryError):
        numba_launch.run_job("test", jit(kernel), job, 4, 1 << 30)


@pytest.mark.matrix
def test_types_that_separate_processes_have_cached_keep_their_own_code(python, tmp_path):
    """A short signal is launched from Python, and a long one by the address of the kernel's machine code."""
    script = """
        import torch, workbench as wb
        for length in (9, 3000):
            for dtype in ({}):
                x, weight = torch.randn(1, 32, length).to(dtype), torch.randn(32, 32, 3).to(dtype)
                exact = torch.conv1d(x.double(), weight.double())
                assert (wb.conv1d(x, weight) - exact).norm() < 0.01 * exact.norm()
    """
    for dtypes in ("torch.float16,", "torch.bfloat16,", "torch.float16, torch.bfloat16"):
        python(script.format(dtypes), NUMBA_CACHE_DIR=str(tmp_path))
