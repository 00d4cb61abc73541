"""Every default config is compiled for the cards that people have, and must fit their shared memory. None is run."""

import itertools
from unittest import mock

import pytest
import torch

from tests.helpers import in_matrix, need
from workbench.kernels import dtw, linear, median
from workbench.kernels.conv import op, tiling
from workbench.kernels.conv.weights import Geometry, PackedWeight
from workbench.kernels.sampling import Beams, DecodeState, LogitFilters
from workbench.kernels.snake import backward
from workbench.kernels.snake import op as snake_op
from workbench.kernels.snake.variant import Variant

# The compute capability, and the KiB of shared memory that one block may use
CARDS = {"T4": (75, 64), "RTX 3090": (86, 99), "RTX 4090": (89, 99), "RTX 5090": (120, 99), "A100": (80, 163)}
TYPES = (torch.float16, torch.bfloat16, torch.float32)
WIDTHS = (384, 512, 768, 1024, 1280)  # Whisper's, from tiny to large


def triton_version():
    return tuple(map(int, need("triton").__version__.split(".")[:2]))


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def pretend(monkeypatch, capability, kib):
    """The kernels choose their tiles as they would on this card."""
    need("triton")
    from workbench.kernels._common.launch import Card
    from workbench.kernels.attention import gpu as attention
    from workbench.kernels.conv import gpu as conv
    from workbench.kernels.linear import gpu
    from workbench.kernels.snake.channels_last import gpu as snake

    card = Card(f"sm_{capability}", 100, kib << 10)
    for module in (conv, gpu):
        monkeypatch.setattr(module, "card_of", lambda device: card)
    for module in (attention, conv, snake, gpu):
        monkeypatch.setattr(module, "supports_pdl", lambda device: capability >= 90 and triton_version() >= (3, 6))
    monkeypatch.setattr(tiling, "_nvidia_capability", lambda device: divmod(capability, 10))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", capability >= 80)  # or a T4 would leave the product to it
    return card


class Allocated(Exception):
    pass


def shared_bytes(launch, architecture):
    """Triton's compilation, stopped once it has allocated shared memory. LLVM and ptxas would take most of the time."""
    from triton._C.libtriton import nvidia
    from triton.compiler.compiler import make_backend

    from workbench.kernels._common.triton_internals import gpu_target

    def note_module(backend, module, *rest):
        modules.append(module)
        return make_llir(backend, module, *rest)

    def stop(passes, *rest):
        passes.run(modules[0], *["allocate"] * (triton_version() >= (3, 6)))
        raise Allocated(modules[0].get_int_attr("ttg.shared"))

    compiler, modules = type(make_backend(target := gpu_target(architecture))), []
    make_llir = compiler.make_llir
    with (
        mock.patch.object(compiler, "make_llir", note_module),
        mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop),
    ):
        try:
            return launch.compile(target).metadata.shared  # it was in Triton's cache
        except Allocated as stopped:
            return stopped.args[0]


def convolutions(card, dtype, inputs, outputs):
    """Dense, with each tile and form of TF32."""
    from workbench.kernels.conv import gpu

    x, dense = empty(1, inputs, 99, dtype=dtype), tiling.pack(empty(outputs, inputs, 3, dtype=dtype), Geometry())
    weights = [] if dense.library else [dense]
    if weights and dtype == torch.float32 and card.architecture != "sm_75":
        weights += [dense._replace(tf32=True), dense._replace(tf32=True, rounded_input=True)]
    for each, size in itertools.product(weights, tiling.SIZES):
        yield gpu.make_launch(x, each, 0, 0, op.Epilogue(), x, x, tiling.default_config(each, card.architecture, size))
    for each in weights if tiling.fits_unit((outputs, inputs, 3), Geometry(), 32, x.device, dtype) else ():
        second = tiling.pack(empty(32, outputs, 1, dtype=dtype), Geometry())._replace(tf32=each.tf32)
        config, epilogue = tiling.default_config(each, card.architecture, is_unit=True), op.Epilogue()
        yield gpu.make_launch(x, each, 0, 0, epilogue._replace(hidden=op.Hidden(epilogue, second)), x, x, config)


# Of a decoder's layers: inputs and outputs as multiples of its width, and whether a LayerNorm is fused in
LOGITS, DOWN = (1, 40, True), (4, 1, False)
LAYERS = [(1, 3, True), (1, 1, False), (1, 1, True), (1, 4, True), DOWN, LOGITS]


def linear_layers(dtype, widths, row_counts, layers):
    from workbench.kernels.linear import gpu

    for width, rows, (inputs, outputs, normed) in itertools.product(widths, row_counts, layers):
        x, weight = empty(rows, inputs * width, dtype=dtype), empty(outputs * width, inputs * width, dtype=dtype)
        operands = x, weight, None, None, None, (x, x) if normed else None, empty(rows, len(weight), dtype=dtype)
        if rows <= linear.MAX_GEMV_ROWS:
            yield gpu.make_gemv_launch(*operands, linear.default_config(rows, x.shape[1], normed, len(weight)), True)
        elif gpu.has_skinny_gemm(x, weight, normed):
            yield gpu.make_skinny_gemm_launch(*operands, True)


def attention(dtype, width, batches):
    from workbench.kernels.attention import gpu

    for clips, group in batches:
        x, position = empty(clips * group, width, dtype=dtype), empty(1, dtype=torch.int64)
        own, cross = empty(len(x), 448, width, dtype=dtype), empty(clips, 1500, width, dtype=dtype)
        yield from gpu.self_attention_launches(x, own, own, width // 64, position, None, True)[1]
        yield from gpu.cross_attention_launches(x, cross, cross, width // 64, None, True)[1]


def other_kernels(dtype):
    from workbench.kernels.checksum import gpu as checksum_gpu
    from workbench.kernels.conv import gpu as conv_gpu
    from workbench.kernels.dtw import gpu as dtw_gpu
    from workbench.kernels.instance_norm import gpu as norm_gpu
    from workbench.kernels.median import gpu as median_gpu
    from workbench.kernels.sampling import gpu as sampling_gpu
    from workbench.kernels.snake import gpu as snake_gpu
    from workbench.kernels.snake.backward import gpu as backward_gpu
    from workbench.kernels.snake.channels_last import gpu as channels_last_gpu
    from workbench.kernels.streaming import gpu as streaming_gpu

    x, floats, integers = empty(1, 64, 999, dtype=dtype), empty(64, dtype=torch.float32), empty(1, dtype=torch.int64)
    variant, taps = Variant(True), empty(12, dtype=torch.float32)
    for parameters in ((floats, floats), (floats, floats, taps, taps)):
        yield snake_gpu.make_launch(
            x, x, parameters, variant, snake_op.default_config(variant.geometry(parameters), dtype)
        )
        yield backward_gpu.make_launch(
            x, x, x, parameters, variant, backward.default_config(variant.geometry(parameters))
        )
    depthwise = tiling.pack(empty(64, 1, 3, dtype=dtype), Geometry(groups=64))
    for weight in (depthwise, PackedWeight(x, 64, 64, taps=0, step=1, dilation=1)):
        yield conv_gpu.make_launch(x, weight, 0, 0, op.Epilogue(), x, x, {})
    yield channels_last_gpu.make_launch(x, x, parameters, variant)
    yield from norm_gpu.make_launches(x, 0.1, empty(1, 4, 2, 64, dtype=torch.float64), floats, floats)
    yield checksum_gpu.make_launch(integers, integers)
    yield streaming_gpu.extend_launch(x.mT.contiguous().mT, x, integers, 1, x)
    for size in (64, 256):
        heads, cache = empty(1, 8, 2, size, dtype=dtype), empty(2, 2, 8, 313, size, dtype=dtype)
        yield streaming_gpu.attend_launch(heads, heads, heads, cache, integers, 2, 0, 250, 0.1, heads)
    yield from (median_gpu.make_launch(x, x, width, median.DEFAULT_CONFIG) for width in (7, 101))
    yield dtw_gpu.make_launch(torch.empty(1, 9, 99, dtype=dtype), dtw.DEFAULT_CONFIG)[0]
    logits, state = empty(16, 51866, dtype=dtype), DecodeState(integers, integers, floats, 50257)
    filters = LogitFilters(logits.bool(), integers.bool(), integers, integers, 50365)
    yield from sampling_gpu.greedy_launches(logits, filters, state)
    yield from sampling_gpu.beam_launches(logits, filters, state, Beams(integers[None], floats, 16, True))


def types_of(card):
    return [dtype for dtype in TYPES if dtype != torch.bfloat16 or card.architecture != "sm_75"]


def largest_launches(card):
    """The matrix products. The other kernels need a few KiB at most, so they meet only the card that has the least."""
    for dtype in types_of(card):
        yield from convolutions(card, dtype, 384, 384)
    yield from linear_layers(torch.float16, WIDTHS, [16], [LOGITS])
    yield from linear_layers(torch.float16, WIDTHS, [8], [DOWN])
    yield from attention(torch.float16, 1280, [(2, 5)])
    if card.architecture == "sm_75":
        yield from linear_layers(torch.float16, [1280], [1], [LOGITS, DOWN])
        yield from other_kernels(torch.float16)


def all_launches(card):
    for dtype in types_of(card):
        for channels in [(384, 384), (96, 96), (22, 192), (1, 32), (64, 1)]:
            yield from convolutions(card, dtype, *channels)
        yield from linear_layers(dtype, WIDTHS, [1, 2, 8, 16], LAYERS)
        for width in WIDTHS:
            yield from attention(dtype, width, [(1, 1), (1, 5), (2, 1), (8, 5), (16, 5)])
        yield from other_kernels(dtype)


def distinct(launches):
    def key(each):
        return each.kernel.__name__, each.constants, each.warps, each.stages, *(t.dtype for t in each.tensors)

    return {key(each): each for each in launches}


@pytest.mark.parametrize("launches_of", [largest_launches, *in_matrix(all_launches)])
@pytest.mark.parametrize("name", CARDS)
def test_every_default_config_fits(name, launches_of, monkeypatch):
    card = pretend(monkeypatch, *CARDS[name])
    launches = distinct(launches_of(card))
    needs = {key: shared_bytes(launch, card.architecture) for key, launch in launches.items()}
    assert {key: size for key, size in needs.items() if size > card.shared_bytes} == {}


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ((90, 227), [(4, 64, 16, 32), (4, 64, 8, 16), (4, 64, 16, 32), (8, 64, 8, 16), (8, 64, 16, 16)]),
        (CARDS["RTX 5090"], [(4, 64, 16, 32), (4, 64, 8, 16), (4, 64, 16, 16), None, None]),
    ],
    ids=["H100", "RTX 5090"],
)
def test_with_triton_3_6_the_skinny_gemm_shrinks_to_the_card_or_leaves_it_to_blas(card, expected, monkeypatch):
    def tile(rows, inputs, outputs):
        x, weight = empty(rows, inputs), empty(outputs, inputs)
        launch = linear_gpu.make_skinny_gemm_launch(x, weight, None, None, None, None, empty(rows, outputs), True)
        return launch.constants[2:6] if linear_gpu.skinny_gemm_fits(x, weight, False) else None

    pretend(monkeypatch, *card)
    monkeypatch.setattr(linear_gpu := need("workbench.kernels.linear.gpu"), "_NEEDS_MORE_REGISTERS", False)
    shapes = [(16, 1280, 5120), (8, 1280, 5120), (16, 2048, 8192), (5, 3072, 768), (16, 5120, 1280)]
    assert [tile(*shape) for shape in shapes] == expected


@pytest.mark.matrix
@pytest.mark.parametrize("name", CARDS)
def test_the_convolution_compiles_to_a_binary_that_needs_what_was_allocated(name, monkeypatch, tmp_path):
    from workbench.kernels._common.triton_internals import gpu_target

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    card = pretend(monkeypatch, *CARDS[name])
    for launch in distinct(convolutions(card, torch.float16, 384, 384)).values():
        assert shared_bytes(launch, card.architecture) == launch.compile(gpu_target(card.architecture)).metadata.shared


@pytest.mark.parametrize(("down_taps", "has_both"), [(4, True), (18, False)])
def test_a_long_filter_gets_one_loop_and_not_two_which_would_take_over_a_minute_to_compile(down_taps, has_both):
    need("triton")
    from workbench.kernels._common.triton_internals import gpu_target
    from workbench.kernels.snake.channels_last import gpu

    x, parameters = empty(1, 1, 999), (empty(1), empty(1), empty(4), empty(down_taps))
    compiled = gpu.make_launch(x, x, parameters, Variant(True, 2, True)).compile(gpu_target("sm_80"))
    assert (compiled.asm["ttir"].count("scf.for") > 1) == has_both
