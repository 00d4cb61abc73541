"""Launches the convolution's Triton kernel: picks a tiling for the layer and the length, and builds the arguments."""

import importlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import runtime
from ..._common import cdiv
from ..._common.launch import Card, Launch, card_of, placeholder, supports_pdl
from ..._common.validation import Config
from .. import reference
from ..op import MAX_NORM_CHANNELS, MAX_RESIDUALS, Epilogue, output_channels, size_of
from ..tiling import MAX_SPLIT_TILES, SIZES, default_config, has_tma, load_width, pack, suits_tma  # noqa: F401
from ..weights import PackedWeight
from . import kernel
from .epilogue import LEAKY_RELU

_ALIGNED = tuple(range(16))  # every pointer but the last three
_CODES = {name: code for code, name in enumerate(reference.ACTIVATIONS)}
_NO_HIDDEN = Epilogue()


class _Tiling(NamedTuple):
    """The part of a launch that does not depend on the signal's length."""

    block_t: int
    block_n: int
    blocks: tuple[int, ...]  # with TMA, the columns of a block of x, of the weights, of the extra ones, and of y
    max_programs: int  # for each clip, if they are persistent
    max_splits: int
    multiprocessors: int
    reciprocals: tuple[int, int]  # of the loop's steps for each tap, and of the stride, for `kernel._quotient`
    vectors: tuple[int, ...]
    constants: tuple[int, ...]
    options: tuple[int, tuple[int, ...], bool, int, int]  # the last fields of a Launch


def _precision(weight: PackedWeight, epilogue: Epilogue, dtype: torch.dtype) -> Any:
    if weight.remainders:
        return kernel.THREE_TF32
    if (epilogue.hidden.weight if epilogue.hidden else weight).tf32:
        return kernel.TF32 if weight.rounded_input else kernel.ROUND_TO_TF32
    lacks_type = dtype == torch.bfloat16 and runtime.interpreting()  # the interpreter's `dot` has no bfloat16
    return kernel.WIDENED if lacks_type else kernel.NATIVE


def _blocks(weight: PackedWeight, epilogue: Epilogue, config: Config) -> tuple[int, int, int, int]:
    """Return a tile's rows, its columns, the step of its loop (or else the taps), and the warps."""
    columns, is_unit = weight.phases * weight.out_channels, bool(epilogue.hidden)
    if epilogue.norm_epsilon is not None:
        block_n = max(32, 1 << (columns - 1).bit_length())
        return MAX_NORM_CHANNELS // block_n, block_n, weight.taps or 1, 4
    if weight.depthwise or not weight.taps:
        block_n = (64 if columns <= 64 else 128) if is_unit else 32 if columns % 64 else 64
        return 64 if is_unit else 2048 // block_n, block_n, weight.taps or 1, 4
    is_too_narrow = is_unit and config["block_n"] < columns
    block_n = (default_config(weight, is_unit=True) if is_too_narrow else config)["block_n"]
    return config["block_t"], block_n, config["block_k"], config["warps"]


def _tiling(x: Tensor, weight: PackedWeight, epilogue: Epilogue, config: Config, card: Card, tma: bool) -> _Tiling:
    """Return the tiling for this config. The pipeline gets fewer stages if they would not fit in shared memory."""
    mode = kernel.DEPTHWISE if weight.depthwise else kernel.DENSE if weight.taps else kernel.POINTWISE
    dtype, is_unit, is_dense = x.dtype, bool(epilogue.hidden), mode is kernel.DENSE
    block_t, block_n, block_k, warps = _blocks(weight, epilogue, config)
    extra, stage_bytes = (
        block_n // 3 * (block_n % 3 == 0),
        (block_t + (block_n << weight.remainders)) * block_k * x.itemsize,
    )
    tma = tma and has_tma(card.architecture) and suits_tma(weight, dtype)
    part = block_n if not (is_dense or is_unit) else 64 if block_n >= (128 if is_unit and tma else 192) else 32
    tma = tma and not (weight.phases > 1 and weight.out_channels % part)
    stages = max(1, min(config["stages"], (card.shared_bytes - 1024 * tma) // stage_bytes)) if is_dense else 1

    # Only large tiles gain from being persistent. Two programs of four warps then share a multiprocessor.
    is_large = min(block_t, block_n) >= 128 and (block_t, block_n, warps) != (128, 128, 8) and not extra
    persistent = tma and card.architecture == "sm_90" and dtype.itemsize == 2 and is_large and not is_unit
    max_programs = persistent * card.multiprocessors * (1 + (warps == 4 and stages * stage_bytes <= 96 << 10))
    # With 168 registers, three programs of this residual unit share a multiprocessor, and nothing spills.
    is_capped = tma and is_unit and (card.architecture, block_t, block_n, warps) == ("sm_90", 128, 96, 4)
    # Adding up the parts of a split sum takes about as long as multiplying rows of 1536 bytes, or 512 without TMA.
    splits = is_dense and block_t == 64 and block_n <= 64 and not is_unit and card.architecture.startswith("sm_")
    row_bytes = (
        weight.taps
        * weight.in_channels
        * dtype.itemsize
        * (3 if weight.remainders else 1 + (weight.tf32 and not weight.rounded_input))
    )
    max_splits = splits * min(row_bytes // (1536 if tma else 512), kernel.MAX_SPLITS.value)

    in_width, out_width = (load_width(channels, dtype) for channels in (weight.in_channels, weight.out_channels))
    outputs = weight.phases * weight.out_channels, output_channels(weight, epilogue)
    precision, use_pdl = _precision(weight, epilogue, dtype), supports_pdl(x.device)
    # The hardware sine's error shows only in full float32.
    fast_sine = precision.value in (kernel.TF32.value, kernel.ROUND_TO_TF32.value) or dtype != torch.float32
    code = max(
        _CODES[each.activation] for each in (epilogue, epilogue.hidden.epilogue if epilogue.hidden else epilogue)
    )
    constants = (
        mode.value, precision.value, fast_sine, in_width, out_width, block_t, block_n - extra, block_k, extra, part,
        code * (code > LEAKY_RELU.value), is_unit, splits, tma, persistent, use_pdl, epilogue.norm_epsilon is not None,
    )  # fmt: skip
    return _Tiling(
        block_t=block_t,
        block_n=block_n,
        blocks=(block_k, block_n - extra, extra, part) * tma,
        max_programs=max_programs,
        max_splits=max_splits,
        multiprocessors=card.multiprocessors,
        reciprocals=(cdiv(1 << 31, cdiv(weight.in_channels, block_k)), cdiv(1 << 31, weight.step)),
        vectors=(weight.in_channels // in_width, *[each // out_width for each in outputs]),
        constants=constants,
        options=(warps, _ALIGNED, use_pdl, stages, 168 if is_capped else 0),
    )


def _descriptors(tiling: _Tiling, x: Tensor, weight: PackedWeight, outputs: tuple[Tensor, ...]) -> list[Any]:
    """Describe the operands for TMA. A signal becomes [batch, phase, row, channel], for time = row · phases + phase."""
    descriptor = importlib.import_module("triton.tools.tensor_descriptor").TensorDescriptor
    block_k, block_n, extra, part = tiling.blocks
    if x.is_cuda:  # Triton's encoding needs a CUDA context, which a new thread gets from its first runtime call
        torch.cuda.is_current_stream_capturing()

    def of_signal(signal: Tensor, phases: int, width: int) -> Any:
        batch, channels, length = signal.shape
        strides = [length * channels, channels, phases * channels, 1]
        return descriptor(signal, [batch, phases, length // phases, channels], strides, [1, 1, tiling.block_t, width])

    def of_weights(columns: int) -> Any:
        depth = weight.taps * weight.in_channels
        return descriptor(weight.matrix, [len(weight.matrix), depth], [depth, 1], [columns, block_k])

    found = {key: of_signal(each, weight.phases, part) for key, each in {id(each): each for each in outputs}.items()}
    weights = of_weights(block_n), of_weights(extra) if extra else None
    return [of_signal(x, weight.step, block_k), *weights, *[found[id(each)] for each in outputs]]


def _clips(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.shape[0]


def _launch(
    tiling: _Tiling, x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor
) -> Launch:
    """Build the launch for one length. Every layer calls this for each new length, so it does as little as it can."""
    bias, scale, shift, alpha, gain, gate, residuals, factor, activation, slope, keep_input, lengths, *_ = epilogue
    matrix, _, channels, taps, step, dilation, phases, interleave, *_ = weight
    (batch, _, in_length), out_length = x.shape, y.shape[2]
    floats, integers = placeholder(x.device, torch.float32), placeholder(x.device, torch.int32)
    rows = cdiv(out_length + (0 if tiling.blocks else crop), phases * interleave) * interleave
    tiles = cdiv(rows, tiling.block_t) * cdiv(phases * channels, tiling.block_n)
    programs, splits, partial = min(tiles, tiling.max_programs or tiles), 1, floats
    if tiling.max_splits > 1 and batch * tiles <= MAX_SPLIT_TILES:
        splits = max(1, min(tiling.max_splits, 3 * tiling.multiprocessors // (2 * batch * tiles)))
        partial = floats.new_empty(batch * tiles * splits * tiling.block_t * tiling.block_n)
    inner, second = (epilogue.hidden.epilogue, epilogue.hidden.weight.matrix) if epilogue.hidden else (_NO_HIDDEN, x)
    outputs = y, kept, *(*residuals, y, y)[:MAX_RESIDUALS]
    vectors = bias, scale, shift, alpha, gain, second, inner.bias, inner.alpha, inner.gain, partial, gate
    tables = [integers if each is None else each for each in (lengths, weight.counters)]
    tensors = x, matrix, *outputs, *[floats if each is None else each for each in vectors], *tables
    scalars = (
        *(_descriptors(tiling, x, weight, outputs) if tiling.blocks else (None,) * 7),
        in_length, out_length, *tiling.vectors, taps, step, dilation, phases, interleave, left, crop, programs, splits,
        int(lengths is not None), *tiling.reciprocals, _clips(bias), _clips(scale), _clips(shift), _clips(gate),
        len(residuals), float(factor), int(keep_input), int(epilogue.to_tf32), _CODES[activation], float(slope),
        _clips(inner.bias), _CODES[inner.activation], float(inner.slope), float(epilogue.norm_epsilon or 0),
    )  # fmt: skip
    return Launch(kernel.conv_kernel, batch * programs * splits, tensors, scalars, tiling.constants, *tiling.options)


def _fits(tiling: _Tiling, weight: PackedWeight, in_length: int, crop: int, out_length: int) -> bool:
    """Return whether the tiling serves this call. With TMA, signals need whole rows, and no tile may span the crop."""
    remainder = in_length % weight.step or out_length % weight.phases or crop * weight.out_channels % tiling.block_n
    return not (tiling.blocks and remainder)


def make_launch(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config,
    card: Card | None = None,
) -> Launch:  # fmt: skip
    """Return the launch at exactly this config."""
    tilings = (_tiling(x, weight, epilogue, config, card or card_of(x.device), tma) for tma in (True, False))
    tiling = next(each for each in tilings if _fits(each, weight, x.shape[2], crop, y.shape[2]))
    return _launch(tiling, x, weight, left, crop, epilogue, y, kept)


_tilings: dict[tuple[object, ...], dict[str, _Tiling]] = {}
_tried: set[tuple[object, ...]] = set()  # the variants that `precompile` has been through


def _tiling_for(x: Tensor, weight: PackedWeight, epilogue: Epilogue, config: Config, size: str, tma: bool) -> _Tiling:
    card = card_of(x.device)
    settings = {**default_config(weight, card.architecture, size, bool(epilogue.hidden)), **config}
    return _tiling(x, weight, epilogue, settings, card, tma)


def _all_tilings(x: Tensor, weight: PackedWeight, epilogue: Epilogue, config: Config) -> dict[str, _Tiling]:
    """Return a tiling for each of SIZES, and one for "any" length, as TMA does not serve all if the layer resamples."""
    tilings = {size: _tiling_for(x, weight, epilogue, config, size, True) for size in SIZES}
    return tilings | {"any": _tiling_for(x, weight, epilogue, config, "medium", weight.step == weight.phases == 1)}


def _load(x: Tensor, weight: PackedWeight, epilogue: Epilogue, tiling: _Tiling) -> str:
    """Compile a tiling, if it has not been. Return the error's message if that fails."""
    like = x.new_empty(1, weight.step * weight.phases, output_channels(weight, epilogue)).mT
    hidden = epilogue.hidden and epilogue.hidden._replace(epilogue=_NO_HIDDEN)
    try:
        _launch(tiling, like, weight, 0, 0, Epilogue(hidden=hidden), like, like).load()
    except runtime.KernelError as error:
        return str(error)
    return ""


def precompile(layers: Iterable[tuple[Tensor, PackedWeight, Epilogue]], config: Config) -> None:
    """Compile all the tilings of these layers at once, so that no later call stops to compile.

    Of each input, only the device and the dtype matter; of each epilogue, only which parts it has, and a hidden weight.
    """
    distinct = {_key(*layer, config): layer for layer in layers if not layer[1].library}
    jobs = {
        (layer[0].device, layer[0].dtype, tiling.constants, tiling.options): (*layer, tiling)
        for key, layer in distinct.items()
        for tiling in (() if key in _tilings else _all_tilings(*layer, config).values())
    }
    # Another thread's allocation would end the capture of a CUDA graph.
    if jobs and not (next(iter(jobs))[0].type == "cuda" and torch.cuda.is_current_stream_capturing()):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda key: _load(*jobs[key]), jobs.keys() - _tried))
        _tried.update(jobs)


def _working_tilings(x: Tensor, weight: PackedWeight, epilogue: Epilogue, config: Config) -> dict[str, _Tiling]:
    """Return `_all_tilings`, compiled. One that fails is replaced by another that serves any length."""
    precompile([layer := (x, weight, epilogue)], config)
    tilings = _all_tilings(*layer, config)
    working = {key: each for key, each in tilings.items() if not _load(*layer, each)}
    spare = [each for each in working.values() if not each.blocks or weight.step == weight.phases == 1]
    if not spare:
        if error := _load(*layer, last := _tiling_for(*layer, config, "tiny", False)):
            raise runtime.KernelError(error)
        spare = [last]
    return dict.fromkeys(tilings, spare[-1]) | working


def _key(x: Tensor, weight: PackedWeight, epilogue: Epilogue, config: Config) -> tuple[object, ...]:
    hidden = epilogue.hidden and (epilogue.hidden.epilogue.activation, epilogue.hidden.weight[1:-1])
    return x.device, x.dtype, weight[1:-1], epilogue.activation, hidden, epilogue.norm_epsilon is None, *config.items()


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config
) -> None:
    if weight.library:
        return pointwise(reference.product(x, weight, left, crop, y.shape[2]), epilogue, y, kept)
    if (tilings := _tilings.get(key := _key(x, weight, epilogue, config))) is None:
        tilings = _tilings[key] = _working_tilings(x, weight, epilogue, config)
    tiling = tilings[size_of(y.numel(), x.device)]
    tiling = tiling if _fits(tiling, weight, x.shape[2], crop, y.shape[2]) else tilings["any"]
    return _launch(tiling, x, weight, left, crop, epilogue, y, kept).run()


def pointwise(x: Tensor, epilogue: Epilogue, y: Tensor, kept: Tensor) -> None:
    channels = x.shape[1]
    convolve(x, PackedWeight(x, channels, channels, taps=0, step=1, dilation=1), 0, 0, epilogue, y, kept, {})
