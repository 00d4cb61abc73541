"""The cases of `workbench bench training` that time a whole adversarial step."""

import contextlib
import functools
import gc
import importlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.generators import PrivateDraws
from ...graph.ir import map_leaves, tensors_in
from ...graph.training.replays import RECURRING
from ...models import accelerate
from .. import adversarial, bigvgan
from ..adversarial import Step
from ..codecs import randomise
from ..report import relative_error
from ..runner import Comparison, Options, first_calls, single_time
from ..timing import wall_times

_WARM_UP = RECURRING + 2  # steps, after which both passes of every model have been captured
_CHECKED_SAMPLES = 8192  # of two clips. At full size, float64 would run out of memory


def _generator(name: str) -> tuple[nn.Module, int, Callable[[Tensor], Tensor]]:
    """Return a generator, its samples for each frame, and a function that makes its input for a batch of audio."""
    if name.startswith("BigVGAN"):
        return (
            bigvgan.vocoder(name.split()[1]),
            256,
            lambda audio: torch.randn(len(audio), bigvgan.MELS, audio.shape[2] // 256),
        )
    package: Any = importlib.import_module("transformers")
    if name == "DAC":
        model = package.DacModel(package.DacConfig())
        return nn.Sequential(model.encoder, model.decoder), 512, lambda audio: audio
    config = package.SpeechT5HifiGanConfig(upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4])
    return package.SpeechT5HifiGan(config), 256, lambda audio: torch.randn(len(audio), audio.shape[2] // 256, 80)


class _NoWork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], grads: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.grads = grads
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, results))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(Tensor.detach, ctx.grads)


def _stand_in(result: Any, parameters: list[Tensor], grads: list[Tensor], *inputs: Tensor) -> Any:
    """Stand in for a network that takes no time. It hands out a stored result, and stored gradients."""
    found = iter(_NoWork.apply(tensors_in(result), [*inputs, *grads], *inputs, *parameters))
    return map_leaves(lambda _: next(found), result)


class Setup:
    """Holds a case's models with random weights, and makes each contender's Step from copies of them."""

    def __init__(self, name: str, batch: int, frames: int, autocast: torch.dtype | None, device: torch.device) -> None:
        with PrivateDraws():
            generator, hop, make_input = _generator(name)
            judges = adversarial.discriminators(("period", "resolution"), 16 if "tiny" in name else 1)
            self.models = [each.to(device) for each in (adversarial.with_weight_norm(randomise(generator)), *judges)]
            audio = torch.randn(batch, 1, frames * hop) / 4
            self.batch, self.small_batch = (
                [each.to(device) for each in (make_input(part), part)]
                for part in (audio, audio[:2, :, :_CHECKED_SAMPLES].clone())
            )
        self.autocast, self.device = autocast, device

    def eager(self, small: bool = False, **adam: Any) -> Step:
        x, audio = self.small_batch if small else self.batch
        return Step(self.models, x, audio, self.autocast, **{"fused": True} | adam)

    def ours(self, small: bool = False, graphs: bool = True, **adam: Any) -> Step:
        for model in (step := self.eager(small, **adam)).models:
            accelerate(model, graphs=graphs)
        return step

    def compiled(self) -> Step:
        step = self.eager()
        torch.compiler.reset()  # or earlier cases would use up Dynamo's recompile limit, and it would run eagerly
        step.models = [torch.compile(model, dynamic=False) for model in step.models]
        return step

    def floor(self) -> Step:
        """Return the loop alone: the losses, the accumulation into `.grad` and the optimisers."""
        step = self.eager()
        with torch.no_grad(), step.casting():
            inputs = [(step.x,), *[(step.audio, step.audio)] * len(step.models[1:])]
            step.models = [
                functools.partial(
                    _stand_in, model(*given), [*model.parameters()], [*map(torch.zeros_like, model.parameters())]
                )
                for model, given in zip(step.models, inputs, strict=True)
            ]
        return step

    def graphed(self, step: Step, channels_last: bool = False) -> Callable[[], None]:
        """Return the replay of one CUDA graph of the whole step. PyTorch has no channels-last layout for 1-D layers."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        for layer in nn.ModuleList(step.models).modules():
            if channels_last and isinstance(layer, nn.Conv2d):  # weight norm would undo a weight's layout
                layer.register_forward_pre_hook(lambda _, args: args[0].to(memory_format=torch.channels_last))
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            for _ in range(2):
                step()
        with torch.cuda.graph(graph, stream=stream):
            step()
        return lambda kept=step: graph.replay()  # type: ignore[misc]

    def check(self, comparison: Comparison) -> None:
        """Compare the gradients of both updates with float64. Ours are taken once they come from CUDA graphs.

        A rounding can flip the sign in a leaky ReLU or an L1 loss, for either contender, and that outweighs all other
        errors. So of a few batches, the one with the least error is judged.
        """
        x, audio = self.small_batch
        steps = {"eager": self.eager(small=True), "workbench": self.ours(small=True)}
        wide, batches = Step([each.double() for each in self.eager().models], x.double(), audio.double(), None), []
        draws = torch.Generator(self.device).manual_seed(0)
        with torch.enable_grad():
            for _ in range(_WARM_UP if self.device.type == "cuda" else 0):
                steps["workbench"].gradients()
            for _ in range(3):
                wide.x.copy_(x.normal_(0, float(x.std()), generator=draws))
                wide.audio.copy_(audio if audio is x else audio.normal_(0, 0.25, generator=draws))
                found, exact = {name: step.gradients() for name, step in steps.items()}, wide.gradients()
                batches.append((sum(relative_error(each, exact) for each in found.values()), found, exact))
        comparison.check(*min(batches, key=lambda batch: batch[0])[1:], slack=1e-5)


def _held_bytes(device: torch.device) -> int:
    """Return the memory of the CUDA graphs' pools that PyTorch counts as free, though nothing else can use it."""
    gc.collect()
    torch.cuda.empty_cache()
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == (device.index or 0)]
    return sum(each["total_size"] - each["allocated_size"] for each in segments if any(each["segment_pool_id"]))


def compare_steps(
    options: Options, name: str, batch: int, frames: int, autocast: torch.dtype | None = None
) -> Comparison:
    """Time a step. A GPU holds one contender at a time, so there they are not interleaved."""
    setup, device = Setup(name, batch, frames, autocast, options.device), options.device
    comparison = Comparison(
        f"{name}, a whole step" + f", {str(autocast)[6:]} autocast" * bool(autocast), setup.batch[1]
    )
    makers: dict[str, Callable[[], Any]] = {"eager": setup.eager, "workbench": setup.ours}
    if name != "HiFi-GAN":  # it has no Snake
        makers["workbench, graphs=False"] = lambda: setup.ours(graphs=False)
    if options.on_gpu and not options.quick and not name.startswith("BigVGAN"):
        makers["one CUDA graph"] = lambda: setup.graphed(setup.eager(capturable=True))
        makers["one CUDA graph, channels-last"] = lambda: setup.graphed(setup.eager(capturable=True), True)
        makers["torch.compile"] = setup.compiled
        makers["workbench, in one CUDA graph"] = lambda: setup.graphed(setup.ours(capturable=True))
    if options.on_gpu:
        makers["floor"] = setup.floor
    setup.check(comparison)
    if not options.on_gpu:
        comparison.time({key: make() for key, make in makers.items()}, options.seconds)
        return comparison
    peaks = comparison.fields["peak_bytes"] = {}
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True
        for key, make in makers.items():
            before = _held_bytes(device) + torch.cuda.memory_allocated(device)
            if step := make() if key == "workbench" else comparison.build_peers({key: make}).get(key):
                wall_times(step, device, _WARM_UP if key == "workbench" else 1)
                held = _held_bytes(device)
                torch.cuda.reset_peak_memory_stats(device)
                comparison.time_calls(key, step, 3 if options.quick else 9, warm_up=2)
                peaks[key] = torch.cuda.max_memory_allocated(device) + held - before
            del step
    return comparison


def time_first_step(name: str, batch: int, frames: int, device: str) -> float:
    torch.backends.cudnn.benchmark = True
    setup, began = Setup(name, batch, frames, None, torch.device(device)), time.perf_counter()
    setup.ours()()
    torch.get_device_module(setup.device).synchronize()
    return time.perf_counter() - began


def first_step(options: Options, name: str, batch: int, frames: int) -> Comparison:
    times = first_calls(time_first_step, name, batch, frames, str(options.device))
    return single_time(options, name, "accelerate and the first step, with empty caches", times)
