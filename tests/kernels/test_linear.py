"""The values of `wb.linear` and of a decode step's attention, on every back end, against NumPy in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import workbench as wb
from tests.helpers import assert_exact, assert_near, each_type
from workbench.kernels import attention, linear

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y * special.ndtr(y),
    "gelu_tanh": lambda y: y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))),
    "silu": lambda y: y * special.expit(y),
}


def array(tensor):
    return tensor.cpu().double().numpy()


def operands(rows, inputs, outputs, device, dtype=torch.float32):
    """x, weight, bias and residual, which give results of unit scale."""
    tensors = torch.randn(*rows, inputs), torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5
    return [t.to(device, dtype) for t in (*tensors, torch.randn(outputs), torch.randn(*rows, outputs))]


def exact(x, weight, bias=None, residual=None, activation=None):
    y = ACTIVATIONS[activation](array(x) @ array(weight).T + (0 if bias is None else array(bias)))
    return torch.from_numpy(y + (0 if residual is None else array(residual)))


def assert_right(y, expected, backend):
    """The kernel rounds once. The library rounds after each step, at the size of that step's result."""
    if backend != "torch" or y.dtype == torch.float32:
        assert_exact(y, expected)
    else:
        torch.testing.assert_close(y.cpu().double(), expected, rtol=0, atol=8 * torch.finfo(y.dtype).eps)


@each_type
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_bias_and_residual(where, dtype, activation):
    x, weight, bias, residual = operands((2, 1), 264, 13, where.device, dtype)
    y = wb.linear(x, weight, bias, activation=activation, residual=residual, backend=where.backend)
    assert y.dtype == dtype
    assert_right(y, exact(x, weight, bias, residual, activation), where.backend)


@given(
    rows=st.lists(st.integers(0, 3), max_size=2),
    inputs=st.sampled_from([0, 1, 7, 256, 257, 2049, 4104]),
    outputs=st.integers(0, 19),
    biased=st.booleans(),
    adds=st.booleans(),
)
def test_odd_shapes(where, rows, inputs, outputs, biased, adds):
    x, weight, bias, residual = operands(rows, inputs, outputs, where.device)
    bias, residual = bias if biased else None, residual if adds else None
    assert_exact(wb.linear(x, weight, bias, residual=residual, backend=where.backend), exact(x, weight, bias, residual))


@pytest.mark.parametrize("config", [{"outputs": 1, "warps": 1}, {"outputs": 8, "warps": 2}, {"outputs": 4, "warps": 8}])
def test_configs_views_and_tensors_that_start_off_16_bytes(where, config):
    x, weight, bias, residual = operands((2,), 601, 42, where.device)
    for views in [
        (x[:, 1:], weight[::2, 1:], bias[::2], residual[:, ::2]),
        (x[1], weight[1:], bias[1:], residual[1, 1:]),
        (x._neg_view(), weight.T.contiguous().T, bias[:1].expand(42), residual[:1].expand(2, 42)),
    ]:
        y = wb.linear(*views[:3], residual=views[3], backend=where.backend, config=config)
        assert_exact(y, exact(*(view.resolve_neg() for view in views)))


@pytest.mark.backends("numba")
@pytest.mark.parametrize("offset", [0, 3])  # many rows read a copy of a weight that starts off a cache line
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(7, 16, 33), (13, 531, 97), (65, 512, 3), (193, 1040, 130), (389, 5, 257), (70, 0, 2)],
)
def test_the_tiles_of_a_cpu(where, rows, inputs, outputs, offset):
    x, weight, bias, residual = operands((rows,), inputs, outputs, "cpu")
    for dtype in (torch.float32, torch.float16):
        moved = torch.empty(offset + weight.numel(), dtype=dtype)[offset:].view(weight.shape).copy_(weight)
        y = linear.fused_linear(x, moved, bias, "gelu", residual, "numba")
        assert_exact(y, exact(x, moved, bias, residual, "gelu"))


@pytest.mark.backends("numba")
@pytest.mark.parametrize("ours", [False, True])
def test_many_rows_are_written_or_added_in_place(where, ours, monkeypatch):
    monkeypatch.setattr("workbench.kernels.linear.cpu.BEATS_BLAS", ours)
    x, weight, bias, residual = operands((2, 101), 40, 135, "cpu")
    y, norm = torch.full_like(residual, torch.nan), tuple(torch.randn(2, 40))
    normal = (x.double() - x.double().mean(-1, keepdim=True)) / (x.double().var(-1, False, True) + 1e-5).sqrt()
    linear.linear_into(y, x, weight, bias, "gelu", norm)
    assert_exact(y, exact(normal * norm[0] + norm[1], weight, bias, None, "gelu"))
    linear.linear_into(y.copy_(residual), x, weight, bias, accumulate=True)
    assert_exact(y, exact(x, weight, bias, residual))
    assert linear.linear_into(y[:0], x[:0], weight, bias).shape == (0, 101, 135)


def test_float32_weights_are_rounded_to_the_type_of_x_as_in_whisper(where):
    x, weight = torch.ones(1, 2, device=where.device).half(), torch.tensor([[1 + 2**-12, -1]], device=where.device)
    assert wb.linear(x, weight, weight[0, :1], residual=-x[:, :1], backend=where.backend).item() == 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.filterwarnings("ignore:.* encountered in")
def test_loud_inputs_stay_finite_and_nan_stays_in_its_row(where, activation):
    x = torch.tensor([[-300.0], [300.0], [torch.nan]], device=where.device)
    y = wb.linear(x, x.new_ones(2, 1), x.new_zeros(2), activation=activation, backend=where.backend)[:, 0].tolist()
    assert y[:2] == [0 if activation else -300, 300]
    assert np.isnan(y[2]) or (where, activation) == (("torch", "cuda"), "relu")  # cuBLASLt's ReLU may drop a NaN


@pytest.mark.parametrize("inputs", [40, 1280, 2056])
def test_a_layer_norm_is_fused_in(where, inputs):
    x, weight, bias, _ = operands((2,), inputs, 5, where.device)
    x, (gain, shift) = 3 * x + 10, torch.randn(2, inputs, device=where.device)
    normal = (x.double() - x.double().mean(-1, keepdim=True)) / (x.double().var(-1, False, True) + 1e-5).sqrt()
    y = linear.fused_linear(x, weight, bias, None, None, where.backend, {"warps": 1}, (gain, shift))
    assert_exact(y, exact(normal * gain + shift, weight, bias))


@pytest.mark.backends("triton")
@pytest.mark.parametrize(
    ("rows", "inputs", "normed"), [(3, 40, True), (8, 1280, True), (16, 520, False), (9, 2056, False)]
)
def test_the_skinny_gemm(where, rows, inputs, normed):
    from workbench.kernels.linear import gpu

    x, weight, bias, residual = operands((rows,), inputs, 37, where.device, torch.float16)
    if x.is_cuda and not gpu.has_skinny_gemm(x, weight, normed):
        pytest.skip("needs Hopper, and a shape that fits its registers")
    x, norm, y = 3 * x + 2, torch.randn(2, inputs).to(x) / 2, torch.full_like(residual, torch.nan)
    given = torch.layer_norm(x.double(), (inputs,), *norm.double()) if normed else x
    gpu.make_skinny_gemm_launch(x, weight, bias, "gelu", residual, tuple(norm) if normed else None, y, x.is_cuda).run()
    assert_right(y, exact(given, weight, bias, residual, "gelu"), "torch" if normed else "triton")


def attended(query, keys, values, heads):
    """For one row: [width] and [length, width]."""
    q, k, v = (array(t).reshape(*t.shape[:-1], heads, -1) for t in (query, keys, values))
    weights = special.softmax(np.einsum("hd,thd->th", q, k) / q.shape[-1] ** 0.5, axis=0)
    return torch.from_numpy(np.einsum("th,thd->hd", weights, v).ravel())


@each_type
@pytest.mark.parametrize(("clips", "group", "frames"), [(1, 1, 1), (2, 1, 128), (2, 2, 300), (1, 17, 20)])
def test_cross_attention(where, dtype, clips, group, frames, monkeypatch):
    if where == ("triton", "cpu") and frames < 300:
        monkeypatch.setattr("workbench.kernels.attention.gpu.cross_attention_tile", lambda *given: (128, 16, 4))
    query = 3 * torch.randn(clips * group, 48).to(where.device, dtype)
    keys, values = torch.randn(2, clips, frames, 48).to(where.device, dtype)
    expected = [attended(row, keys[index // group], values[index // group], 3) for index, row in enumerate(query)]
    y = attention.cross_attention_decode(query, keys, values, 3, where.backend)
    assert_right(y, torch.stack(expected), "torch")  # tensor cores round the softmax too
    keys[0], active = torch.nan, torch.arange(clips, device=where.device) > 0
    rest = attention.cross_attention_decode(query, keys, values, 3, where.backend, active=active)
    assert torch.equal(rest, torch.cat([0 * y[:group], y[group:]]))


@pytest.mark.backends("numba")
@pytest.mark.parametrize(("length", "size"), [(1, 64), (61, 64), (300, 128), (9, 24)])
def test_an_encoders_attention(where, length, size):
    qkv = 2 * torch.randn(2, length, 3 * 2 * size)
    qkv[1, :, : 4 * size] = torch.cat(
        [-qkv[1, :, : 2 * size].abs(), qkv[1, :, 2 * size : 4 * size].abs()], 1
    )  # all < 0
    expected = [attended(row, *clip.chunk(3, 1)[1:], 2) for clip in qkv for row in clip[:, : 2 * size]]
    assert_near(attention.encoder_attention(qkv, 2).flatten(0, 1), torch.stack(expected), 1e-5)


@pytest.mark.backends("numba")
@pytest.mark.parametrize("mask", [None, "causal", "random"])
@pytest.mark.parametrize(("total", "length", "size"), [(1, 1, 64), (49, 130, 64), (101, 65, 128), (7, 257, 64)])
def test_the_attention_of_many_queries(where, total, length, size, mask):
    from workbench.kernels.attention import cpu

    if not cpu.has_attention(size):
        pytest.skip("needs AVX2")
    query, (keys, values) = 3 * torch.randn(2, total, 3 * size), torch.randn(2, 2, length + 1, 3 * size)[:, :, 1:]
    visible = torch.rand(2, total, length) < (0.3 if mask == "random" else 1)
    visible = visible.tril() if mask == "causal" else visible
    visible[:, torch.arange(total), torch.arange(total) % length] = True
    clips = zip(query, keys, values, visible, strict=True)
    expected = [attended(row, k[seen], v[seen], 3) for q, k, v, own in clips for row, seen in zip(q, own, strict=True)]
    split = (each.unflatten(2, (3, size)).transpose(1, 2) for each in (query, keys, values))
    y = cpu.attention(*split, visible[:, None] if mask else None)
    assert_near(y.transpose(1, 2).flatten(2).flatten(0, 1), torch.stack(expected), 1e-5)


def test_the_cpu_kernels_use_no_buffer_that_numba_has_freed(python):
    script = """
        import torch
        from workbench.kernels import attention, linear
        x, weight = torch.randn(1, 70, 384), torch.randn(9, 384)
        query, keys, values = (each.contiguous() for each in x.chunk(3, 2))
        decoded = attention.cross_attention_decode(query[0, :3], keys, values, 2)
        exact = attention.reference.attend(query.double(), keys.double(), values.double(), 2)
        torch.testing.assert_close((attention.encoder_attention(x, 2), decoded), (exact.float(), exact[0, :3].float()))
        y = linear.fused_linear(x[..., 1:], weight[:, 1:].contiguous(), backend="numba")
        torch.testing.assert_close(y, x[..., 1:] @ weight[:, 1:].T, atol=1e-4, rtol=0)
    """
    assert python(script, MALLOC_PERTURB_="255") == ""  # glibc then overwrites what is freed


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("position", [0, 1, 128, 129, 139])
def test_self_attention_appends_to_the_kv_cache_and_follows_the_indirection(where, position, reordered):
    new, (keys, values) = torch.randn(3, 96, device=where.device), torch.randn(2, 3, 140, 32, device=where.device)
    if where.backend != "torch":  # it may not even read them
        keys[:, position:] = values[:, position:] = torch.nan
    indirection = torch.arange(3, device=where.device)[:, None].repeat(1, 140)
    given = None
    if reordered:
        indirection[:, :position] = torch.randint(3, (3, position))
        given = indirection.clone()
        given[:, position:] = 2  # the new token is each row's own: to read row 2's would race with its writer
    at = torch.tensor([position], device=where.device)
    y = attention.self_attention_decode(new, keys, values, 2, at, given, where.backend)
    assert torch.equal(torch.cat([keys[:, position], values[:, position]], 1), new[:, 32:])
    times = torch.arange(position + 1, device=where.device)
    pasts = [(indirection[row, times], times) for row in range(3)]
    assert_exact(
        y, torch.stack([attended(q, keys[at], values[at], 2) for q, at in zip(new[:, :32], pasts, strict=True)])
    )
