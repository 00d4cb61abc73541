"""Huge inputs, memory, streams and compilations."""

import logging
import tracemalloc

import pytest
import torch

import workbench as wb
from tests.helpers import assert_exact, each_kernel, each_type, exact, inputs
from workbench import runtime

fast = pytest.mark.backends("numba", "triton")
on_gpu = pytest.mark.backends("triton")


def assert_ends_exact(kernel, y, x, alpha):
    assert_exact(y[:1, :, :500], exact(kernel, x[:1, :, :510], alpha, log_scale=True)[..., :500])
    assert_exact(y[-1:, :, -500:], exact(kernel, x[-1:, :, -510:], alpha, log_scale=True)[..., -500:])


@fast
@each_kernel
def test_a_row_of_over_33_million_samples(where, kernel):
    x, alpha = torch.randn(1, 1, 2**25 + 1001, device=where.device), torch.zeros(1, device=where.device)
    assert_ends_exact(kernel, kernel(x, alpha, log_scale=True, backend=where.backend), x, alpha)


@fast
@each_kernel
def test_rows_over_two_billion_elements_apart(where, kernel):
    memory = torch.empty(2**31 + 2000, dtype=torch.bfloat16, device=where.device)  # on the CPU, nearly all untouched
    x, alpha = memory.as_strided((2, 1, 999), (2**31 + 1000, 0, 1)).normal_(), torch.zeros(1, device=where.device)
    assert_exact(kernel(x, alpha, log_scale=True, backend=where.backend), exact(kernel, x, alpha, log_scale=True))


@on_gpu
@each_kernel
@pytest.mark.parametrize("shape", [(1, 1, 2**31 + 1001), (5, 3, 2**31 // 14 + 1)])
def test_over_two_billion_elements(where, kernel, shape):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    x, alpha = torch.randn(shape, dtype=torch.bfloat16, device="cuda"), torch.randn(shape[1], device="cuda") / 3
    assert_ends_exact(kernel, kernel(x, alpha, log_scale=True, backend="triton"), x, alpha)
    del x
    torch.cuda.empty_cache()


@fast
@each_kernel
@each_type
def test_many_blocks_on_many_threads(where, kernel, dtype):
    x, alpha, beta = inputs((3, 5, 40001), where.device, dtype)
    assert_exact(
        kernel(x, alpha, beta, log_scale=True, backend=where.backend), exact(kernel, x, alpha, beta, log_scale=True)
    )


def allocated_by(function, device):
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.start()  # sees NumPy's and Numba's arrays
        function()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@fast
@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("crop", [0, 15])
def test_only_the_output_is_allocated_even_for_cropped_rows(where, kernel, dtype, crop):
    x, alpha, beta = inputs((2, 16, 2**18), where.device, dtype)
    x = x[..., crop:]

    def call(**more):
        return kernel(x, alpha, beta, log_scale=True, backend=where.backend, **more)

    call()
    assert x.nbytes <= allocated_by(call, where.device) < 1.1 * x.nbytes
    if kernel is wb.snake:
        assert allocated_by(lambda: call(inplace=True), where.device) < 0.1 * x.nbytes


@fast
@each_kernel
def test_a_new_length_compiles_nothing(where, kernel, caplog):
    from workbench.kernels.snake import cpu

    kernel(*inputs((2, 3, 64), where.device), log_scale=True, backend=where.backend)
    before = len(cpu._plain.signatures + cpu._polyphase.signatures)
    with caplog.at_level(logging.INFO, "workbench.compile"):
        for shape in [(1, 1, 1), (1, 16, 16), (2, 3, 17), (3, 1, 4096), (2, 5, 100003)]:
            kernel(*inputs(shape, where.device), log_scale=True, backend=where.backend)
    assert not caplog.records
    assert len(cpu._plain.signatures + cpu._polyphase.signatures) == before


@on_gpu
@each_kernel
def test_the_portable_sine_on_a_real_gpu(where, kernel, monkeypatch):
    from workbench.kernels._common import launch

    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Radeon [ZLUDA]")
    given = inputs((2, 3, 5001), "cuda")
    assert_exact(kernel(*given, log_scale=True, backend="triton"), exact(kernel, *given, log_scale=True))
    assert "use_ptx=False" in runtime.compilations[-1]


@on_gpu
@each_kernel
def test_another_stream_and_a_cuda_graph(where, kernel):
    source, alpha, beta = inputs((2, 3, 5001), "cuda")
    x, stream, graph = torch.zeros_like(source), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    kernel(x, alpha, beta, log_scale=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch in any other stream would overtake the copy
        y = kernel(x.copy_(source), alpha, beta, log_scale=True)
    torch.cuda.synchronize()
    assert_exact(y, exact(kernel, source, alpha, beta, log_scale=True))
    with torch.cuda.graph(graph):
        y = kernel(x, alpha, beta, log_scale=True)
    x.normal_()
    graph.replay()
    assert_exact(y, exact(kernel, x, alpha, beta, log_scale=True))


@on_gpu
@each_kernel
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu(where, kernel):
    given = inputs((2, 3, 5001), "cuda:1")
    assert_exact(kernel(*given, log_scale=True, backend="triton"), exact(kernel, *given, log_scale=True))
    assert torch.cuda.current_device() == 0
