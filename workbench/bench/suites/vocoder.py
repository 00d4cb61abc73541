"""`workbench bench vocoder`: a whole vocoder, from the stock model through each optimisation to bare convolutions."""

import contextlib
import copy
import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph import ops
from ...graph.cuda_graphs import GraphedCall, GraphPool
from ...graph.engine import Engine
from ...graph.ir import Graph, example, meta
from ...graph.passes import optimise
from ...graph.tracing import functions, trace
from ...kernels._common.layout import empty_channels_last
from ...kernels.conv.op import Epilogue
from ...models import accelerate
from ...models.state import activation_of
from ..baselines import NvidiaActivation
from ..bigvgan import MELS, Activation, vocoder
from ..report import Case
from ..roofline import compute_floor, count_flops, float32_precision
from ..runner import Comparison, Options, Suite, warm_up_fully

Model = Callable[[Tensor], Tensor]


def _with_nvidia_kernel(stock: nn.Module) -> nn.Module:
    model = copy.deepcopy(stock)
    for name, module in list(model.named_modules()):
        if isinstance(module, Activation):
            model.set_submodule(name, NvidiaActivation(module))
    return model


def _accelerated(stock: nn.Module, graphs: bool) -> nn.Module:
    accelerate(model := copy.deepcopy(stock), graphs=graphs)
    return model


def _layer_by_layer(comparison: Comparison, stock: nn.Module, mel: Tensor, options: Options) -> dict[str, Any]:
    """Return the contenders that run no traced graph: eager, NVIDIA's kernel if it is wanted, and our Snake kernel."""
    makers = {"NVIDIA": lambda: _with_nvidia_kernel(stock)} if options.nvidia and options.on_gpu else {}
    return {"eager": stock, **comparison.build_peers(makers, mel), "fused Snake": _accelerated(stock, graphs=False)}


def _convolutions_alone(graph: Graph, mel: Tensor, backend: str) -> Callable[[], object]:
    """Return the floor: our convolutions with no epilogue and with prepared weights, in a CUDA graph on a GPU."""
    signal = functools.cache(lambda shape: empty_channels_last(shape, mel).normal_())
    calls = []
    found = [functions.convolution(meta(node).operation, node.args, node.kwargs, mel.device) for node in graph.calls]
    for conv in filter(None, found):
        shape = example(conv.weight).shape
        weight = ops.pack(mel.new_empty(shape).normal_(), shape, conv.geometry, mel.dtype, backend)
        weight = ops.for_rounded_input(weight)  # in a model, the layer before rounds to TF32
        window = ops.Window(conv.geometry, shape[2], *conv.padding, conv.output_padding)
        x = signal(example(conv.x).shape)
        calls.append(functools.partial(ops.convolve, x, weight, window, Epilogue(), backend, {}))

    def run() -> None:
        for call in calls:
            call()

    return functools.partial(GraphedCall(GraphPool(mel.device, persistent=False) if mel.is_cuda else None), run)


def _traced_stages(model: nn.Module, mel: Tensor) -> tuple[dict[str, Model], Callable[[], object]]:
    """Return the traced model after each of our optimisations, with no CUDA graph; and its convolutions alone."""
    graph = trace(model, "__call__", (mel,), {}, mel.device, activation_of=activation_of)
    backend = runtime.select_backend(None, mel.device, mel.dtype)

    def stage(epilogues: bool) -> Model:
        engine = Engine(optimise(graph, mel.device, backend, {}, epilogues=epilogues), mel.device, cuda_graphs=False)
        return lambda x: engine([x])

    stages = {"channels-last": stage(epilogues=False)}
    if mel.is_cuda:  # on a CPU, this stage is the accelerated model itself
        stages["adds folded"] = stage(epilogues=True)
    return stages, _convolutions_alone(graph, mel, backend)


def _mel(frames: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(1, MELS, frames, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)


def _without_tf32_if_tiny(compare: Callable[..., Comparison]) -> Callable[..., Comparison]:
    """Turn TF32 off while the tiny model is compared on a GPU. On such narrow layers we use TF32 but cuDNN does not."""

    @functools.wraps(compare)
    def run(options: Options, size: str, *arguments: Any) -> Comparison:
        is_narrow = size == "tiny" and options.on_gpu
        with float32_precision(runtime.convolution_flags(), "ieee") if is_narrow else contextlib.nullcontext():
            return compare(options, size, *arguments)

    return run


def _check(comparison: Comparison, models: dict[str, Model], stock: nn.Module, mel: Tensor) -> None:
    exact = copy.deepcopy(stock).double()(mel.double())
    comparison.check({name: model(mel) for name, model in models.items()}, exact, slack=1e-6, exempt=["NVIDIA"])


@_without_tf32_if_tiny
@torch.no_grad()
def _step_by_step(options: Options, size: str, frames: int, dtype: torch.dtype) -> Comparison:
    stock, mel = vocoder(size).to(options.device, dtype), _mel(frames, options.device, dtype)
    comparison, floor = Comparison(f"BigVGAN {size}", mel), {}
    models = _layer_by_layer(comparison, stock, mel, options)
    models["fused Snake"](mel)  # so that a back end that fails to build has been disabled before we ask about it
    if problem := runtime.why_no_kernel(mel.device, dtype):
        comparison.left_out["channels-last"] = problem
    else:
        stages, floor["convolutions"] = _traced_stages(models["fused Snake"], mel)
        models |= stages
    models["workbench"] = _accelerated(stock, graphs=True)
    _check(comparison, models, stock, mel)
    calls = {name: functools.partial(model, mel) for name, model in models.items()}
    warm_up_fully(options.device, calls["workbench"])
    comparison.time({**calls, **floor}, options.seconds)
    comparison.fields["arithmetic"] = compute_floor(count_flops(calls["eager"]), options.device)
    return comparison


@_without_tf32_if_tiny
@torch.no_grad()
def _new_lengths(options: Options, size: str, warm_up: int, lengths: range, dtype: torch.dtype) -> Comparison:
    """Time each of `lengths` once, with the contenders taking turns. They warm up only on a length of `warm_up`."""
    stock, mel = vocoder(size).to(options.device, dtype), _mel(lengths[-1], options.device, dtype)
    comparison = Comparison(f"BigVGAN {size}, a new length on every call, up to", mel)
    models = _layer_by_layer(comparison, stock, mel[..., :warm_up], options)
    models["workbench"] = _accelerated(stock, graphs=True)
    _check(comparison, models, stock, mel[..., :warm_up])
    for frames, name in zip(random.Random(0).sample(lengths, len(lengths)), itertools.cycle(models)):
        comparison.time_calls(name, functools.partial(models[name], mel[..., :frames].contiguous()))
    return comparison


def compare_vocoders(
    size: str = "tiny",
    frames: int = 256,
    dtype: torch.dtype = torch.float32,
    *,
    device: torch.device | str | None = None,
    nvidia: bool = False,
    seconds: float = 1,
) -> Case:
    """Check and time `vocoder(size)` as it is, after each step of `accelerate`, and with its convolutions alone."""
    if frames < 1:
        raise ValueError(f"frames must be positive, got {frames}")
    return _step_by_step(Options(runtime.resolve_device(device), seconds, nvidia=nvidia), size, frames, dtype).record()


SUITE = Suite(
    quick=[(_step_by_step, "tiny", 8, torch.float32), (_new_lengths, "tiny", 2, range(3, 7), torch.float32)],
    cpu=[(_step_by_step, "base", 256, torch.float32)],
    cuda=[
        (_step_by_step, "v2", 2048, torch.float32),
        (_step_by_step, "v2", 256, torch.float32),
        (_step_by_step, "v2", 2048, torch.bfloat16),
        (_step_by_step, "v2", 256, torch.bfloat16),
        (_new_lengths, "v2", 100, range(128, 512), torch.bfloat16),
    ],
)
