"""Defines `profile`, which shows where a model's time goes, and how far each layer is from its floor."""

import contextlib
import copy
import functools
import itertools
import json
import os
import statistics
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity

from ... import runtime
from ...graph.generators import draws_taken_back
from ...graph.module_state import clone_module, restored
from ...graph.program import observer
from ...graph.training.replays import RECURRING
from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import map_tensors, profiler_range, tensors_in
from ...runtime import NO_GPU, finds_no_gpu
from ..report import machine_name
from ..roofline import bandwidth_floor, compute_floor, counting
from ..timing import wall_times
from .coverage import Coverage, ancestors
from .function import Function
from .layers import Marker, WorkCounter, around_methods, around_modules
from .result import Profile, Row
from .steps import needs_gradients, steps_taken_back
from .trace import BACKWARD, CALL, CallTimes, has_gpu_events, read_calls

Prepare = Callable[..., Callable[[], object]]  # returns one call, with its own copy of the arguments
_SECONDS = 1.5  # the time budget for the calls with the profiler, and again for the calls without it
# Parameters are backed up to this limit, the smallest first. Few calls modify one, and a full copy may not fit.
_SAVED_PARAMETER_BYTES = 1 << 30


class _CopyAnyTensor(TorchFunctionMode):
    """Lets `copy.deepcopy` copy a non-leaf tensor, such as one in a KV cache that has an autograd history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(args[0].detach(), {}) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], model: nn.Module) -> tuple[Any, Any]:
    """Copy the arguments for one call, which may write to a tensor or grow a KV cache. The model is not copied."""
    copies: dict[int, Any] = {id(part): part for part in (*model.modules(), *model.parameters())}

    def copy_of(value: Any) -> Any:
        try:
            with _CopyAnyTensor():
                return copy.deepcopy(value, copies)
        except Exception as error:
            runtime.warn_once(f"profile's calls share an argument, as it cannot be copied: {runtime.describe(error)}")
            return map_tensors(Tensor.clone, value)

    return list(map(copy_of, args)), {key: copy_of(value) for key, value in kwargs.items()}


def _saved_parameters(model: nn.Module) -> list[Tensor]:
    """Return the parameters whose values are put back after the calls."""
    plain = sorted((each for each in model.parameters() if type(each) is nn.Parameter), key=Tensor.numel)
    totals = itertools.accumulate(each.numel() * each.itemsize for each in plain)
    return [each for each, total in zip(plain, totals, strict=True) if total <= _SAVED_PARAMETER_BYTES]


def _layer_names(model: nn.Module, activations: set[str]) -> dict[nn.Module, str]:
    """Map each module to the layer that it is counted under. An activation or a parametrized module is one layer."""
    names = {}
    for name, module in model.named_modules():
        outer = [parent for parent in ancestors(name) if parent in activations]
        names[module] = outer[-1] if outer else f".{name}".partition(".parametrizations")[0][1:]
    return names


@contextlib.contextmanager
def _marking(modules: Mapping[nn.Module, str], marker: Marker, coverage: Coverage) -> Iterator[None]:
    # Wrapping the methods of a module in a traced graph would fail the graph's guards.
    untraced = {module: name for module, name in modules.items() if not coverage.runs_in_a_graph(name)}
    token = observer.set(marker)
    try:
        with around_modules(modules, marker.layer), around_methods(untraced, marker.layer):
            yield
    finally:
        observer.reset(token)


def _trace(prepare: Prepare, marker: Marker, device: torch.device, calls: int) -> list[CallTimes]:
    """Run `calls` calls under PyTorch's profiler, and return the times of each."""
    on_gpu = device.type == "cuda" and ProfilerActivity.CUDA in torch.profiler.supported_activities()
    wait = torch.get_device_module(device).synchronize

    def record(activities: list[ProfilerActivity]) -> list[Any]:
        quiet = {"KINETO_LOG_LEVEL": os.environ.get("KINETO_LOG_LEVEL", "6")}  # or it logs its own start and stop
        with mock.patch.dict(os.environ, quiet), torch.profiler.profile(activities=activities) as profiler:
            for _ in range(calls):
                marker.node_bytes.clear()
                call = prepare()
                wait()
                with profiler_range(CALL):
                    call()
                    wait()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            return json.loads(path.read_bytes())["traceEvents"]

    if on_gpu and has_gpu_events(events := record([ProfilerActivity.CPU, ProfilerActivity.CUDA])):
        return read_calls(events, on_gpu=True)
    if device.type == "cpu":
        return read_calls(record([ProfilerActivity.CPU]), on_gpu=False)
    runtime.warn_once(f"the profiler sees no kernels on {device}, so profile waits after each layer, which adds time")
    marker.wait = wait
    found = read_calls(record([ProfilerActivity.CPU]), on_gpu=False)
    for times in found:  # the time spent waiting for the device counts as kernel time
        for name in times.idle:
            times.busy[name], times.idle[name] = times.busy[name] + times.idle[name], 0
    return found


def _medians(samples: Iterable[Mapping[str, float]]) -> Any:
    """Return each name's median time, as a Counter, so that a layer with no kernels has 0.

    Stalls hit different layers in each call, so the medians add up to too little. They are scaled to the median total.
    """
    every = list(samples)
    names = dict.fromkeys(name for each in every for name in each)
    medians = {name: max(statistics.median(each.get(name, 0) for each in every), 0) for name in names}
    scale = max(statistics.median(sum(each.values()) for each in every), 0) / (sum(medians.values()) or 1)
    return Counter({name: scale * seconds for name, seconds in medians.items()})


def _count_work(model: nn.Module, prepare: Prepare, seen: Container[str], patched: bool) -> WorkCounter:
    """Count each layer's work on the stock model, as custom kernels hide it. A layer not in `seen` joins its parent."""
    stock, counter = clone_module(model) if patched else model, WorkCounter(seen)
    originals = {module: name for name, module in model.named_modules()}
    parts = dict(model.named_modules(remove_duplicate=False))  # a TorchScript module has no `get_submodule`
    names = {module: originals[parts[path]] for path, module in stock.named_modules()}
    call = prepare(stock)
    with (
        torch_internals.without_compilation(),
        around_modules(names, counter.module),
        around_methods(names, counter.module),
        counter.optimisers(),
        counting(counter.record),
    ):
        counter.count_written(call())
    return counter


def owner_and_method(model: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[nn.Module, str]:
    """Return a module, and the name of its method that does what calling `model` does."""
    if not callable(model):
        raise TypeError(f"model must be a torch.nn.Module, a method of one or a function, got {type(model).__name__}")
    if isinstance(owner := getattr(model, "__self__", None), nn.Module):
        return owner, model.__name__
    return model if isinstance(model, nn.Module) else Function(model, inputs, keywords), "__call__"


def profile(model: Any, *inputs: Any, **keywords: Any) -> Profile:
    """Profile `model(*inputs, **keywords)` without gradients. `model` is a module, a method of one, or a function.

    A function may be a whole training step. It then has gradients, and each layer has a row for its backward pass.
    The result prints as tables, and shows a picture too in a notebook. The model and its inputs are left as they
    were, and so are the random number generators, unless another thread draws from them meanwhile.
    """
    module, method = owner_and_method(model, inputs, keywords)
    if isinstance(module, Function):
        title = runtime.name_of(model)
    else:
        title = f"{_kind(module)}.{method}".removesuffix(".__call__")
    try:
        return _profile(module, method, title, inputs, keywords)
    except RuntimeError as error:
        if finds_no_gpu(error):
            raise RuntimeError(f"the model cannot be profiled, as it launches a Triton kernel. {NO_GPU}") from None
        raise


def _kind(module: nn.Module) -> str:
    """Return the name of a module's class, or of the class that a TorchScript module was made from."""
    return getattr(module, "original_name", type(module).__name__).removeprefix("Parametrized")


def _profile(module: nn.Module, method: str, title: str, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Profile:
    tensors = [*tensors_in((inputs, keywords)), *module.parameters(), *module.buffers()]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    if device.type == "meta" or any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("the model or an input has no data yet: it is on the meta device, or is a lazy module")

    def prepare(target: Any = module) -> Callable[[], object]:
        args, kwargs = copy_arguments(inputs, keywords, module)
        return functools.partial(target if method == "__call__" else getattr(target, method), *args, **kwargs)

    def time_calls(count: int) -> list[float]:
        return [wall_times(prepare(), device, 1)[0] for _ in range(count)]

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        restored(module.modules(), [*module.buffers(), *_saved_parameters(module)]),
        steps_taken_back(module.parameters(), module._variables())
        if isinstance(module, Function)
        else contextlib.nullcontext(),
        warnings.catch_warnings(),
        torch.autograd.set_multithreading_enabled(False),  # so that the backward pass is in this thread's trace
        draws_taken_back(device, lambda: prepare()()),
    ):
        torch.set_grad_enabled(isinstance(module, Function) and needs_gradients(prepare()))
        warnings.filterwarnings("ignore", "(?s).*(global hooks on modules|clears events at the end)")
        coverage = Coverage(module, device, method, lambda clone: prepare(clone)())
        parts, layers = dict(module.named_modules()), _layer_names(module, coverage.activations)
        modules = {part: name for part, name in layers.items() if part is parts[name]}
        marker = Marker(modules, {path: layers[part] for path, part in module.named_modules()})
        # The first call compiles. On a GPU, a step's next few are captured.
        second = time_calls(
            2 + (RECURRING + 1) * (torch.is_grad_enabled() and coverage.accelerated and device.type == "cuda")
        )[-1]
        calls = min(max(round(_SECONDS / second), 1 if second > 10 else 3), 9)
        # A CPU's speed drifts, so plain and profiled calls alternate. On a GPU, profiling slows all later launches.
        walls, traced = [second], list[CallTimes]()
        for count in [1] * calls if device.type == "cpu" else [calls]:
            walls += time_calls(count)
            with _marking(modules, marker, coverage):
                if not traced and second < _SECONDS:  # a compiled model may compile again with the hooks
                    prepare()()
                traced += _trace(prepare, marker, device, count)
        work = _count_work(module, prepare, marker.seen, coverage.accelerated or bool(coverage.replaced))

    busy, idle = _medians(times.busy for times in traced), _medians(times.idle for times in traced)
    # The profiler widens the gaps between kernels, so scale the gaps down to fit the time of an unprofiled call.
    seconds = statistics.median(walls)
    shrink = min(max(seconds - busy.total(), 0) / (idle.total() or 1), 1)
    rows = []
    for name in dict.fromkeys([*marker.seen, *idle]):
        layer = name.removesuffix(BACKWARD)
        flops, nbytes, overhead = work.flops[name], marker.node_bytes.get(name, work.nbytes[name]), shrink * idle[name]
        floor = max(bandwidth_floor(nbytes, device)["median"], compute_floor(flops, device))
        kind = _kind(parts[layer]) + name.removeprefix(layer) if layer in parts else name
        times, note = (work.calls[layer] or 1, busy[name] + overhead, overhead), coverage.note(layer, marker.declined)
        rows.append(Row(name, kind, *times, flops.total, nbytes, floor, *note))
    by_kernel = +_medians(times.kernels for times in traced)  # `+` drops what only a stall put in one call
    kernels = {name: (traced[-1].launches[name], time) for name, time in by_kernel.most_common()}
    return Profile(title, machine_name(device), seconds, rows, kernels, coverage.accelerated)
