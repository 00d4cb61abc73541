"""The real Triton kernels: run in the interpreter, compiled for cards that are not here, and launched on a fake one."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.conftest import ROOT
from tests.helpers import in_matrix, need
from workbench import runtime
from workbench.kernels.conv import tiling
from workbench.kernels.snake import op
from workbench.kernels.snake.variant import Variant

OTHER_CARDS = in_matrix("sm_75", "sm_80", "gfx90a", "gfx942", "gfx1030", "gfx1201")
each_card = pytest.mark.parametrize("architecture", ["sm_90", "gfx1100", *OTHER_CARDS])


@pytest.fixture
def triton():
    return need("triton")


@pytest.fixture
def target(triton, architecture):
    from workbench.kernels._common import triton_internals

    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if architecture.startswith("gfx") and version == (3, 3):
        pytest.skip("Triton 3.3 needs ROCm's linker")
    if architecture == "gfx1030" and version >= (3, 9):
        pytest.skip("from 3.9, Triton refuses this target for any kernel")
    return triton_internals.gpu_target(architecture)


VARIANT = Variant(log_scale=True)


def snake_launch(kernel, dtype=torch.float32, length=1000, crop=0):
    from workbench.kernels.snake import gpu

    x = torch.empty(2, 3, length + crop, dtype=dtype, device="meta")[..., crop:]
    y, parameters = x.new_empty(x.shape), (torch.ones(3),) * 2 + (torch.ones(12),) * (0 if kernel == "plain" else 2)
    if kernel == "direct":
        return gpu.make_direct_launch(x, y, parameters, VARIANT)
    return gpu.make_launch(x, y, parameters, VARIANT, op.default_config(VARIANT.geometry(parameters), dtype))


# The files whose kernels run in the interpreter, and how many of their tests must pass there. Without that count, a
# file whose tests were all skipped would succeed too.
INTERPRETED = {
    "snake/test_forward.py": 100,
    "snake/test_backward.py": 60,
    "snake/test_family.py": 23,
    "snake/test_channels_last.py test_conv.py test_checksum.py test_fallback.py "
    "../models/vocoder/test_on_triton.py ../models/vocoder/test_passes.py": 153,
    "test_median.py test_dtw.py test_linear.py test_sampling.py test_streaming.py": 109,
    "test_training.py ../models/training/test_graphs.py": 90,
}


def test_the_value_tests_pass_in_the_interpreter(triton):
    """One process runs them all, so that torch and Triton are imported once."""
    groups = {names: [(Path(__file__).parent / name).resolve() for name in names.split()] for names in INTERPRETED}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-rfp",
        *(file for files in groups.values() for file in files),
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, re.sub(r"(?m)^PASSED .*\n", "", done.stdout)[-5000:]
    passed = [ROOT / file for file in re.findall(r"(?m)^PASSED (\S+?)::", done.stdout)]
    for names, files in groups.items():
        assert sum(file in files for file in passed) >= INTERPRETED[names], names


def test_the_interpreter_is_never_chosen_unasked(triton, python):
    script = """
        import torch
        from workbench import runtime
        print(*(runtime.select_backend(None, torch.device(name), torch.float32) for name in ("cpu", "cuda")))
    """
    printed = python(script, TRITON_INTERPRET="1", PYTHONWARNINGS=None)
    assert "numba torch" in printed
    assert "TRITON_INTERPRET is set" in printed


@each_card
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("polyphase", torch.float32), ("polyphase", torch.bfloat16), ("plain", torch.float16), ("direct", torch.float32)],
    ids=str,
)
def test_compiles_in_registers_and_is_logged(triton, target, kernel, dtype, architecture, caplog):
    from workbench.kernels._common import triton_internals

    with caplog.at_level(logging.INFO, "workbench.compile"):
        compiled = snake_launch(kernel, dtype).compile(target)
    registers, spilled = triton_internals.resources(compiled)
    assert (spilled, compiled.metadata.shared) == (0, 0)
    assert 8 <= registers <= 168
    assert re.match(rf"compiled {kernel}_kernel for {architecture} in [\d.]+ s \(type=\w+, warps=", caplog.messages[-1])
    assert runtime.compilations[-1] == caplog.messages[-1]
    if kernel != "direct":
        assembly = compiled.asm["ptx" if architecture.startswith("sm") else "amdgcn"]
        assert re.search(r"ld\.global\.v4|_load_(dwordx4|b128)", assembly), "the loads are no longer 16 bytes wide"


@each_card
def test_the_backward_and_channels_last_kernels_compile(triton, target, architecture):

    from workbench.kernels._common import triton_internals
    from workbench.kernels.snake import backward
    from workbench.kernels.snake.backward import gpu
    from workbench.kernels.snake.channels_last import gpu as channels_last_gpu

    x = torch.empty(1, 4, 1, 100).half()
    parameters = (x, x, *x.new_empty(2, 12))
    launches = [
        gpu.make_launch(*[x[0]] * 3, some, VARIANT, backward.default_config(VARIANT.geometry(some)))
        for some in (parameters[:2], parameters)
    ]
    launches.append(channels_last_gpu.make_launch(x[0], x[0], parameters, VARIANT))
    for call in launches:
        compiled = call.compile(target)
        assert triton_internals.resources(compiled).spilled_bytes <= 8, (
            call.kernel
        )  # ptxas may spill to stay at 128 registers
        assembly = compiled.asm["ptx" if architecture.startswith("sm") else "amdgcn"]
        assert call is launches[-1] or re.search(r"ld\.global\.v4|_load_(dwordx4|b128)", assembly), call.kernel


@each_card
def test_the_training_kernels_compile_to_wide_loads_in_any_cards_shared_memory(
    triton, target, architecture, monkeypatch
):
    from workbench.kernels._common import launch
    from workbench.kernels.training import gpu
    from workbench.kernels.training.layer import Activation, Epilogue, Layer, Weight, empty_image
    from workbench.kernels.transpose import to_contiguous
    from workbench.kernels.weight_norm import gradients, prepare
    from workbench.kernels.weight_norm.jobs import Gradient, Preparation

    monkeypatch.setattr(launch.Launch, "run", lambda self, launches=(launches := []): launches.append(self))
    x, v = empty_image((2, 32, 5, 40), torch.empty(0).half()), torch.empty(32, 32, 3, 9)
    (weight,), layer = (
        prepare([Preparation(v, v[:, :1, :1, :1], x.dtype, 1, False, True)], "triton"),
        Layer((1, 2), (1, 4), (1, 1), False, (0, 0), 1),
    )
    y = gpu.convolve(x, weight, layer, Epilogue()).y
    gradients([Gradient(v, None, [gpu.weight_gradient(x, y, Weight(weight.direct), layer)])], "triton")
    gpu.pointwise(y, Epilogue(activation=Activation(0.0, v[:, 0, 0, 0], v[:, 0, 0, 0]), saved=y))
    to_contiguous(y, y.dtype, "triton")
    for call in launches:
        compiled = call.compile(target)
        assert compiled.metadata.shared <= 99 << 10, call.kernel
        if call.kernel.__name__ in ("product_kernel", "weight_gradient_kernel") and architecture in ("sm_80", "sm_90"):
            assert ("mma" in compiled.asm["ptx"], "cp.async.ca" in compiled.asm["ptx"]) == (True, False), call.kernel
    assert len(launches) >= 7


def conv_launch(dtype=torch.float16, channels=384, groups=1, length=1000, tf32=False, architecture="sm_90", **geometry):
    from workbench.kernels.conv import gpu, op, weights

    x, weight = (
        torch.empty(1, channels, length, dtype=dtype, device="meta"),
        torch.empty(channels, channels // groups, 7),
    )
    packed = tiling.pack(weight.to(dtype), weights.Geometry(groups=groups, **geometry))._replace(tf32=tf32)
    card = gpu.Card(architecture, 1, {"sm_90": 227, "sm_80": 163}.get(architecture, 64) << 10)
    return gpu.make_launch(x, packed, 0, 0, op.Epilogue(), x, x, tiling.default_config(packed, architecture), card)


@each_card
@pytest.mark.parametrize(
    "form", ["float16", "depthwise", "norm", "checksum", *in_matrix("bfloat16", "float32", "tf32")]
)
def test_the_convolution_compiles_to_tensor_cores_and_wide_loads(triton, target, architecture, form):
    from workbench.kernels._common import triton_internals
    from workbench.kernels.checksum import gpu as checksum_gpu
    from workbench.kernels.instance_norm import gpu as norm_gpu

    amd = architecture.startswith("gfx")
    if form in ("tf32", "bfloat16") and (architecture == "sm_75" or (amd and form == "tf32")):
        pytest.skip("this card has no such type")
    if form == "norm":
        norm_results = torch.empty(1, 1, 2, 64).double(), *torch.empty(2, 1, 64)
        call, last = norm_gpu.make_launches(torch.empty(1, 64, 9).half(), 0.1, *norm_results)
        assert triton_internals.resources(last.compile(target)).spilled_bytes == 0
    elif form == "checksum":
        call = checksum_gpu.make_launch(*torch.empty(2, 2).long())
    elif form == "depthwise":
        call = conv_launch(groups=384)
    else:
        call = conv_launch(getattr(torch, form, torch.float32), tf32=form == "tf32", architecture=architecture)
    compiled = call.compile(target)
    assembly = compiled.asm["amdgcn" if amd else "ptx"]
    assert triton_internals.resources(compiled).spilled_bytes == 0
    assert compiled.metadata.shared <= {"sm_90": 227, "sm_80": 163}.get(architecture, 64) << 10
    assert re.search(r"ld\.global\.v4|_load_(dwordx4|b128)", assembly), "the loads are no longer 16 bytes wide"
    if form in ("float16", "bfloat16", "tf32") and architecture not in ("gfx1030", "sm_75"):
        assert re.search(r"mma\.sync|wgmma|v_wmma|v_mfma", assembly)
        copy = r"cp\.async\.bulk\.tensor" if tiling.has_tma(architecture) else r"cp\.async\.cg.*0x10"
        assert amd or re.search(copy, assembly), "the loop's loads are no longer asynchronous"


def test_one_convolution_kernel_serves_every_length_and_geometry(triton):
    launches = [conv_launch(length=length) for length in (1, 17, 2**31 - 2**21)]
    launches += [conv_launch(channels=256, stride=4), conv_launch(dilation=9), conv_launch(stride=2, transposed=True)]
    assert len({(each.constants, each.warps, each.stages) for each in launches}) == 1
    for each in launches:
        given = zip(each.kernel.arg_names[len(each.tensors) :], each.scalars, strict=False)
        narrow = [value for name, value in given if each.kernel.fn.__annotations__[name] is triton.language.int32]
        assert 0 < each.grid < 2**31
        assert max(narrow) < 2**31


@each_card
def test_the_alignment_kernels_compile(triton, target, architecture):
    from workbench.kernels import dtw, median
    from workbench.kernels._common import triton_internals
    from workbench.kernels.dtw import gpu as dtw_gpu
    from workbench.kernels.median import gpu as median_gpu

    x = torch.empty(1, 3, 100)
    launches = [median_gpu.make_launch(x, x, width, median.DEFAULT_CONFIG) for width in (7, 101)] + [
        dtw_gpu.make_launch(x, dtw.DEFAULT_CONFIG)[0]
    ]
    narrow, wide, warping = (call.compile(target) for call in launches)
    assert triton_internals.resources(narrow).spilled_bytes == triton_internals.resources(wide).spilled_bytes == 0
    for compiled in (narrow, warping):
        assembly = compiled.asm["ptx" if architecture.startswith("sm") else "amdgcn"]
        assert re.search(r"ld\.global\.v4|_load_(dwordx4|b128)", assembly), "the loads are no longer 16 bytes wide"


@each_card
def test_the_decoding_kernels_compile(triton, target, architecture, monkeypatch):
    from workbench.kernels import linear
    from workbench.kernels._common import triton_internals
    from workbench.kernels.attention import gpu as attention_gpu
    from workbench.kernels.linear import gpu as linear_gpu
    from workbench.kernels.sampling import gpu as sampling_gpu
    from workbench.kernels.sampling.reference import Beams, DecodeState, LogitFilters

    use_pdl = architecture == "sm_90" and not triton.__version__.startswith(("3.3", "3.4", "3.5"))
    for module in (linear_gpu, attention_gpu):
        monkeypatch.setattr(module, "supports_pdl", lambda device: use_pdl)
    x, cache, position = (
        torch.empty(1, 1280).half(),
        torch.empty(1, 448, 1280).half(),
        torch.zeros(1, dtype=torch.int64),
    )
    weight, config = cache[0], linear.default_config(1, 1280, True)
    launches = [linear_gpu.make_gemv_launch(x, weight, None, "gelu", None, (x, x), x[:, :448], config, True)]
    launches += attention_gpu.self_attention_launches(x, cache, cache, 20, position, None, True)[1]
    if use_pdl:
        launches += [
            linear_gpu.make_skinny_gemm_launch(cache[0, :5], weight, None, None, None, (x, x), cache[0, :5, :448], True)
        ]
    launches += attention_gpu.cross_attention_launches(cache[0, :5], cache, cache, 20, None, True)[1][:1]
    launches += attention_gpu.cross_attention_launches(x, cache, cache, 20, None, True)[1]
    for call in launches:
        compiled = call.compile(target)
        assert triton_internals.resources(compiled).spilled_bytes == 0, call.kernel
        assembly = compiled.asm["ptx" if architecture.startswith("sm") else "amdgcn"]
        assert call is launches[-1] or re.search(r"ld\.global\.v4|_load_(dwordx4|b128)", assembly), call.kernel
        if use_pdl:  # nothing is stored before the wait, and what the last kernel wrote is loaded after it
            before, after = assembly.split("griddepcontrol.wait", 1)
            assert ("st.global" in before, "ld.global" in after) == (False, True), call.kernel
    filters = LogitFilters(cache[0].bool(), position.bool(), position, position, 900)
    state, beams = DecodeState(position, position, position.float(), 800), Beams(position[None], x.float(), 5, True)
    for call in (
        sampling_gpu.greedy_launches(x, filters, state) + sampling_gpu.beam_launches(x, filters, state, beams)[1:]
    ):
        assert triton_internals.resources(call.compile(target)).spilled_bytes == 0


def test_a_float_scalar_is_compiled_as_a_float_and_a_short_signature_is_named(triton):
    from workbench.kernels._common import launch, triton_internals

    tl, target = triton.language, triton_internals.gpu_target("sm_90")

    @triton.jit
    def fill(y_ptr, value: tl.float32, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr):
        tl.store(y_ptr, value)

    @triton.jit
    def short(y_ptr):
        pass

    assert re.search(r"%\w+: f32", launch.Launch(fill, 1, (torch.ones(1),), (0.5,), (), 1).compile(target).asm["ttir"])
    with pytest.raises(TypeError, match="short must end with the constexprs"):
        launch.Launch(short, 1, (torch.ones(1),), (), (), 1).compile(target)


def test_multiplies_and_adds_are_fused_whatever_tritons_default(triton, monkeypatch):
    from workbench.kernels._common import triton_internals

    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    ptx = snake_launch("polyphase").compile(triton_internals.gpu_target("sm_90")).asm["ptx"]
    assert ptx.count("fma.rn.f32") > 10 * len(re.findall(r"add(\.rn)?\.f32", ptx)) / 3


@pytest.mark.parametrize(("architecture", "warp_size"), [("gfx906", 64), ("gfx1100", 32)])
def test_dtws_buffer_follows_the_warp_of_tritons_target_and_not_torchs(triton, architecture, warp_size, monkeypatch):
    """Under ZLUDA, torch reports 32 for every card."""
    from workbench.kernels import dtw
    from workbench.kernels._common import launch, triton_internals
    from workbench.kernels.dtw import gpu

    def buffer_size(warps):
        return gpu.make_launch(torch.empty(1, 300, 100), dtw.DEFAULT_CONFIG | {"warps": warps})[0].scalars[2]

    expected = buffer_size(warp_size // 32)  # as many threads, in warps of 32
    monkeypatch.setattr(gpu, "warp_size", lambda device: launch.warp_size(torch.device("cuda", 0)))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(warp_size=32))
    monkeypatch.setattr(launch, "_device_target", lambda device: triton_internals.gpu_target(architecture))
    assert buffer_size(1) == expected


@pytest.mark.parametrize("kernel", ["polyphase", "plain", "direct"])
@pytest.mark.parametrize("crop", [0, 3])
def test_any_length_uses_one_variant_and_a_grid_that_fits(triton, kernel, crop):
    launches = [snake_launch(kernel, length=length, crop=crop) for length in (1, 16, 17, 131071, 2**25 + 1, 2**31 + 1)]
    assert len({(each.constants, each.warps, each.aligned) for each in launches}) == 1
    assert all(0 < each.grid < 2**31 for each in launches)


@pytest.fixture
def fake_card(triton, monkeypatch):
    """A compiled kernel, and the stack of current devices."""
    from workbench.kernels._common import launch

    current = [0]

    @contextlib.contextmanager
    def switch(device):
        current.append(device)
        yield
        current.pop()

    compiled = SimpleNamespace(run=None, function=None, packed_metadata=None)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda device: f"stream of {device}"))
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch, "_failures", {})
    monkeypatch.setattr(launch.Launch, "_load", lambda self, device: compiled)
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    return compiled, current


def test_a_launch_that_fails_is_the_back_ends_error(fake_card):
    def refuse(*arguments):
        raise RuntimeError("Triton Error [HIP]: Code: 400, Messsage: invalid resource handle")

    fake_card[0].run = refuse
    with pytest.raises(
        runtime.BackendError, match=r"could not launch plain_kernel .*invalid resource handle"
    ) as caught:
        snake_launch("plain").run()
    assert caught.type is runtime.BackendError


def test_a_launch_that_fails_alone_is_the_kernels_error_and_is_not_tried_again(fake_card):
    def refuse_large_grids(grid, *arguments):
        grids.append(grid)
        if grid > 1:
            raise RuntimeError("too many resources requested for launch")

    fake_card[0].run, grids = refuse_large_grids, []
    for _ in range(3):
        with pytest.raises(runtime.KernelError, match=r"could not launch plain_kernel .*too many resources"):
            snake_launch("plain").run()
    assert grids == [snake_launch("plain").grid, 1]


@each_card
def test_the_empty_kernel_compiles(target, architecture):
    """Or every failure of one kernel would be taken for the back end's."""
    from workbench.kernels._common import launch

    assert launch.Launch(launch.empty_kernel, 1, (torch.empty(0),), (), (), 1).compile(target).metadata.shared == 0


def test_a_launch_goes_to_the_tensors_device_and_its_stream(fake_card):
    (compiled, current), launches = fake_card, []
    compiled.run = lambda *arguments: launches.append((current[-1], arguments[3]))
    on_second = snake_launch("plain")
    on_second.tensors[0].get_device = lambda: 1
    on_second.run()
    assert (launches, current) == ([(1, "stream of 1")], [0])
