"""The training benchmarks: a forward and a backward pass, in time and in memory."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import runtime
from ...kernels import kernels
from ...kernels._common.validation import Config
from ...kernels.snake import backward
from ...models import accelerate
from ..baselines import compiled, working
from ..bigvgan import MELS, Activation, vocoder
from ..kernel_benchmark import KERNELS, Case, SnakeTrial, WrongResult, about, share
from ..timing import measure, peak_bytes

Forward = Callable[[], Tensor]


def saved_bytes(forward: Forward, leave_out: Sequence[Tensor]) -> int:
    """What autograd keeps for the backward pass, counting each storage once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so that no address recurs
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    skipped = {tensor.untyped_storage().data_ptr() for tensor in leave_out}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in skipped)


class TrainingTrial(SnakeTrial):
    """A result is the three gradients. The floor moves what both passes must: x and y, then x, dy and dx."""

    BENCHMARK = "training"
    stock: nn.Module

    def _prepare(self) -> Any:
        self._draw_parameters()
        self.stock = self.eager()
        self.grad = torch.randn(self.x.shape, generator=self._random, device=self.device).to(self.x)
        act: Any = getattr(self.stock, "act", self.stock)
        self.leaves = (self.x.detach().requires_grad_(), act.alpha, act.beta)
        doubles = [leaf.detach().double().requires_grad_() for leaf in self.leaves]
        with torch.enable_grad():
            return torch.autograd.grad(KERNELS[self.kernel](*doubles, log_scale=True), doubles, self.grad.double())

    def forwards(self) -> dict[str, Forward]:
        x = self.leaves[0]
        return {"eager": lambda: self.stock(x), "checkpointed": lambda: checkpoint(self.stock, x, use_reentrant=False)}

    def forward(self, config: Config | None = None) -> Tensor:
        return KERNELS[self.kernel](*self.leaves, log_scale=True, config=config)

    def both_passes(self, forward: Forward) -> Any:
        """On this thread: waking autograd's own takes as long as our kernels, and a model pays it once a step."""
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(forward(), self.leaves, self.grad)

    def run(self, config: Config | None = None) -> Any:
        return self.both_passes(lambda: self.forward(config))

    def floor(self) -> Tensor:
        return torch.add(self.x, self.grad, out=self.copy())

    def peers(self) -> dict[str, Callable[[], object]]:
        stock = {name: functools.partial(self.both_passes, forward) for name, forward in self.forwards().items()}
        return {**stock, "floor": self.floor}

    def defaults(self) -> dict[str, int]:
        return backward.default_hints(self.kernel == "alias_free_snake")

    def _plan(self, hints: Config) -> Any:
        return kernels(backward.__name__, "triton").plan(self.x, self.x, self.x, self.parameters(), True, hints)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "bytes": 5 * self.x.nbytes}

    def error(self, y: Any) -> float:
        return max(map(share, y, self.exact))

    def check(self, y: Any) -> float:
        for name, found, exact in zip(("x", "α", "β"), y, self.exact, strict=True):
            if not share(found, exact) <= max(1e-4, torch.finfo(found.dtype).eps):
                raise WrongResult(f"the gradient of {name} is off by {share(found, exact)}, so it was not timed")
        return self.error(y)


def _timed(trial: TrainingTrial, seconds: float, with_compiler: bool) -> Case:
    def by_the_compiler() -> Forward:
        forward = functools.partial(compiled(trial.stock), trial.leaves[0])
        trial.both_passes(forward)
        return forward

    peers, left_out = working({"torch.compile": by_the_compiler} if with_compiler else {})
    forwards = {**trial.forwards(), **peers, "workbench": trial.forward}
    functions = {name: functools.partial(trial.both_passes, forward) for name, forward in forwards.items()}
    errors = {name: (trial.check if name == "workbench" else trial.error)(f()) for name, f in functions.items()}
    timings = measure({**functions, "floor": trial.floor}, trial.device, seconds=seconds, launches=False)
    saved = {name: saved_bytes(forward, trial.leaves[1:]) for name, forward in forwards.items()}
    case = {**trial.describe(), "timings": timings, "errors": errors, "left_out": left_out, "saved_bytes": saved}
    if trial.x.is_cuda:
        case["peak_bytes"] = {name: peak_bytes(function, trial.device) for name, function in functions.items()}
    return case


def compare_training(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    kernel: str = "alias_free_snake",
    device: torch.device | str | None = None,
    seconds: float = 0.25,
) -> Case:
    """Time a forward and a backward pass: eager, checkpointed and ours, after checking each gradient of ours."""
    device = runtime.default_device() if device is None else torch.device(device)
    return _timed(TrainingTrial(kernel, shape, dtype, device), seconds, with_compiler=False)


class _Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=False)


def _generator(size: str, batch: int, frames: int, device: torch.device) -> Case:
    """The floor has no activations, so its gradients are of another function."""
    stock, random = vocoder(size).to(device).train(), torch.Generator().manual_seed(0)
    mel, grad = (torch.randn(batch, *s, generator=random).to(device) for s in ((MELS, frames), (1, 256 * frames)))
    models = {name: copy.deepcopy(stock) for name in ("eager", "checkpointed", "workbench", "no activations")}
    for name, module in stock.named_modules():
        if isinstance(module, Activation):
            models["checkpointed"].set_submodule(name, _Checkpointed(models["checkpointed"].get_submodule(name)))
            models["no activations"].set_submodule(name, nn.Identity())
    accelerate(models["workbench"])

    def both_passes(model: nn.Module, mel: Tensor = mel) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            y = model(mel)
            return torch.autograd.grad(y, list(model.parameters()), grad[: len(y), :, : y.shape[2]].to(y))

    def joined(model: nn.Module, mel: Tensor) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in both_passes(model, mel)])

    few = mel[:1, :, :32]  # float64 would not fit otherwise
    exact = joined(stock.double(), few.double())
    errors = {name: share(joined(model, few), exact) for name, model in list(models.items())[:-1]}
    if not errors["workbench"] <= 1.5 * errors["eager"] + 1e-5:
        raise WrongResult(f"the accelerated vocoder's gradients are further from float64 than the stock ones: {errors}")
    functions = {name: functools.partial(both_passes, model) for name, model in models.items()}
    saved = {name: saved_bytes(functools.partial(m, mel), list(m.parameters())) for name, m in models.items()}
    timings = measure(functions, device, seconds=1)
    case = {**about(f"BigVGAN {size}", mel), "timings": timings, "errors": errors, "left_out": {}, "saved_bytes": saved}
    if mel.is_cuda:
        weights = {name: sum(parameter.nbytes for parameter in model.parameters()) for name, model in models.items()}
        case["peak_bytes"] = {name: weights[name] + peak_bytes(f, device) for name, f in functions.items()}
    return case


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    """The cases of `workbench bench training`, one at a time."""
    on_gpu = device.type == "cuda"
    shape = (1, 8, 4096) if quick else (4, 96, 131072) if on_gpu else (1, 96, 65536)
    for dtype in (torch.float32, torch.bfloat16) if on_gpu and not quick else (torch.float32,):
        for kernel in ("alias_free_snake", "snake"):
            trial = TrainingTrial(kernel, shape, dtype, device)
            case = _timed(trial, 0.25 if on_gpu or quick else 2, with_compiler=dtype == torch.float32 and not quick)
            yield case | ({"sweep": list(trial.sweep())} if sweep else {})
    del trial
    yield _generator(*(("tiny", 1, 2) if quick else ("v2", 4, 256) if on_gpu else ("base", 2, 32)), device)
