"""`workbench bench vocoder`: a whole vocoder, from the stock model through each optimisation to bare convolutions."""

import copy
import functools
import random
from collections.abc import Callable, Iterator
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
from ..baselines import NvidiaActivation, working_baselines
from ..bigvgan import MELS, Activation, vocoder
from ..report import Case, WrongResult, new_case, relative_error
from ..roofline import compute_floor, count_flops
from ..timing import measure, summary, wall_times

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


def _first_contenders(stock: nn.Module, mel: Tensor, nvidia: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The models that run layer by layer, and why any is left out."""
    makers = {"NVIDIA": lambda: functools.partial(_with_nvidia_kernel(stock), mel)} if nvidia and mel.is_cuda else {}
    calls, left_out = working_baselines(makers)
    baselines = {name: call.func for name, call in calls.items()}
    return {"eager": stock, **baselines, "fused Snake": _accelerated(stock, graphs=False)}, left_out


def _convolutions_alone(graph: Graph, mel: Tensor, backend: str) -> Callable[[], object]:
    """The floor: our convolutions with no epilogue and with prepared weights, in a CUDA graph on a GPU."""
    signal = functools.cache(lambda shape: empty_channels_last(shape, mel).normal_())
    calls = []
    for conv in filter(
        None, (functions.convolution(meta(node).operation, node.args, node.kwargs, mel.device) for node in graph.calls)
    ):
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


def _mel(frames: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(1, MELS, frames, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)


def _errors(models: dict[str, Model], stock: nn.Module, mel: Tensor) -> dict[str, float]:
    exact = copy.deepcopy(stock).double()(mel.double())
    errors = {name: relative_error(model(mel), exact) for name, model in models.items()}
    if not all(error <= 1.5 * errors["eager"] + 1e-6 for name, error in errors.items() if name != "NVIDIA"):
        raise WrongResult(f"the accelerated vocoder is further from float64 than the stock one: {errors}")
    return errors


@torch.no_grad()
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
    device = runtime.resolve_device(device)
    if frames < 1:
        raise ValueError(f"frames must be positive, got {frames}")
    stock, mel = vocoder(size).to(device, dtype), _mel(frames, device, dtype)
    models, left_out = _first_contenders(stock, mel, nvidia)
    models["fused Snake"](mel)  # so that a back end that fails to build has been disabled before we ask about it
    floor = {}
    if problem := runtime.why_no_kernel(mel.device, dtype):
        left_out["channels-last"] = problem
    else:
        graph = trace(models["fused Snake"], "__call__", (mel,), {}, mel.device, activation_of=activation_of)
        backend = runtime.select_backend(None, mel.device, dtype)
        for name, epilogues in [("channels-last", False), ("adds folded", True)][: 1 + mel.is_cuda]:
            engine = Engine(
                optimise(graph, mel.device, backend, {}, epilogues=epilogues), mel.device, cuda_graphs=False
            )
            models[name] = functools.partial(lambda engine, x: engine([x]), engine)
        floor["convolutions"] = _convolutions_alone(graph, mel, backend)
    models["workbench"] = _accelerated(stock, graphs=True)
    errors = _errors(models, stock, mel)
    functions = {name: functools.partial(model, mel) for name, model in models.items()}
    timings = measure({**functions, **floor}, device, seconds=seconds)
    arithmetic = compute_floor(count_flops(functions["eager"]), device)
    return new_case(f"BigVGAN {size}", mel, timings, errors, left_out=left_out, arithmetic=arithmetic)


@torch.no_grad()
def _new_lengths(size: str, dtype: torch.dtype, device: torch.device, nvidia: bool) -> Case:
    """Each length from 128 to 511 frames is used once, by one contender. The only warm-up is on 100 frames."""
    stock, mel = vocoder(size).to(device, dtype), _mel(511, device, dtype)
    models, left_out = _first_contenders(stock, mel[..., :100], nvidia)
    models["workbench"] = _accelerated(stock, graphs=True)
    errors = _errors(models, stock, mel[..., :100])
    times: dict[str, list[float]] = {name: [] for name in models}
    for turn, frames in enumerate(random.Random(0).sample(range(128, 512), 384)):
        name = list(models)[turn % len(models)]
        times[name] += wall_times(functools.partial(models[name], mel[..., :frames].contiguous()), device, 1)
    timings = {name: summary(samples) for name, samples in times.items()}
    return new_case(f"BigVGAN {size}, a new length on every call, up to", mel, timings, errors, left_out=left_out)


def suite(device: torch.device, *, sweep: bool, quick: bool, nvidia: bool = False) -> Iterator[Case]:
    if quick or device.type != "cuda":
        yield compare_vocoders(*(("tiny", 8) if quick else ("base", 256)), device=device, seconds=0.1 if quick else 1)
        return
    for dtype in (torch.float32, torch.bfloat16):
        for frames in (2048, 256):
            yield compare_vocoders("v2", frames, dtype, device=device, nvidia=nvidia)
    yield _new_lengths("v2", torch.bfloat16, device, nvidia)
