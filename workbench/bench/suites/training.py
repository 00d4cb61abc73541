"""`workbench bench training`: the time and memory of a forward and a backward pass."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import runtime
from ...kernels import load_backend
from ...kernels._common.validation import Config
from ...kernels.snake import backward
from ...models import accelerate
from ..baselines import compiled, working_baselines
from ..bigvgan import MELS, Activation, vocoder
from ..kernel_benchmark import Contenders
from ..report import Case, WrongResult, new_case, relative_error
from ..timing import measure, peak_bytes
from .snake import SnakeBenchmark

Forward = Callable[[], Tensor]


def saved_bytes(forward: Forward, leave_out: Sequence[Tensor]) -> int:
    """What autograd keeps for the backward pass, counting each storage once."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        # kept alive, so that no address is reused
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    skipped = {tensor.untyped_storage().data_ptr() for tensor in leave_out}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in skipped)


class TrainingBenchmark(SnakeBenchmark):
    """The result is the gradients of x, α and β. The floor moves what both passes must: x and y, then x, dy and dx."""

    RECORDED, FLOOR = "training-h100", "floor"

    def make_inputs(self) -> None:
        super().make_inputs()
        self.stock, self.grad = self.eager(), self.randn(*self.shape)
        act: Any = getattr(self.stock, "act", self.stock)
        self.leaves = (self.x.detach().requires_grad_(), act.alpha, act.beta)

    def reference(self) -> Any:
        doubles = [leaf.detach().double().requires_grad_() for leaf in self.leaves]
        with torch.enable_grad():
            return torch.autograd.grad(self.function(*doubles, log_scale=True), doubles, self.grad.double())

    def baseline_forwards(self) -> dict[str, Forward]:
        x = self.leaves[0]
        return {"eager": lambda: self.stock(x), "checkpointed": lambda: checkpoint(self.stock, x, use_reentrant=False)}

    def forward(self, config: Config | None = None) -> Tensor:
        return self.function(*self.leaves, log_scale=True, config=config)

    def both_passes(self, forward: Forward) -> Any:
        """On this thread: waking autograd's own takes as long as our kernels, but a model pays that only once."""
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(forward(), self.leaves, self.grad)

    def run(self, config: Config | None = None) -> Any:
        return self.both_passes(lambda: self.forward(config))

    def floor(self) -> Tensor:
        return torch.add(self.x, self.grad, out=super().floor())

    def baselines(self) -> Contenders:
        return {name: functools.partial(self.both_passes, each) for name, each in self.baseline_forwards().items()}

    def default_config(self) -> dict[str, int]:
        return backward.default_config(self.alias_free)

    def make_launch(self, config: Config) -> Any:
        return load_backend(backward.__name__, "triton").make_launch(*[self.x] * 3, self.parameters(), True, config)

    def bytes_moved(self) -> int:
        return 5 * self.x.nbytes

    def error(self, y: Any) -> float:
        return max(map(relative_error, y, self.exact))

    def check(self, y: Any) -> float:
        for name, found, exact in zip(("x", "α", "β"), y, self.exact, strict=True):
            if not (error := relative_error(found, exact)) <= max(1e-4, torch.finfo(found.dtype).eps):
                raise WrongResult(f"the gradient of {name} is off by {error}, so it was not timed")
        return self.error(y)


def _activation_case(benchmark: TrainingBenchmark, seconds: float, with_compile: bool) -> Case:
    def make_compiled() -> Forward:
        forward = functools.partial(compiled(benchmark.stock), benchmark.leaves[0])
        benchmark.both_passes(forward)
        return forward

    compiled_forward, left_out = working_baselines({"torch.compile": make_compiled} if with_compile else {})
    forwards = benchmark.baseline_forwards() | compiled_forward
    case = benchmark.case({name: functools.partial(benchmark.both_passes, f) for name, f in forwards.items()}, seconds)
    forwards["workbench"] = benchmark.forward
    saved = {name: saved_bytes(forward, benchmark.leaves[1:]) for name, forward in forwards.items()}
    return case | {"left_out": left_out, "saved_bytes": saved}


def compare_training(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    kernel: str = "alias_free_snake",
    device: torch.device | str | None = None,
    seconds: float = 0.25,
) -> Case:
    """Time a forward and a backward pass: eager, checkpointed and ours, after checking each gradient of ours."""
    device = runtime.resolve_device(device)
    return _activation_case(TrainingBenchmark(kernel, shape, dtype, device), seconds, with_compile=False)


class _Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=False)


def _vocoder_case(size: str, batch: int, frames: int, device: torch.device) -> Case:
    """The floor is the model without activations. It computes another function, so its gradients are not checked."""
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

    def flat_gradients(model: nn.Module, mel: Tensor) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in both_passes(model, mel)])

    short_mel = mel[:1, :, :32]  # float64 would not fit otherwise
    exact = flat_gradients(stock.double(), short_mel.double())
    errors = {name: relative_error(flat_gradients(models[name], short_mel), exact) for name in list(models)[:-1]}
    if not errors["workbench"] <= 1.5 * errors["eager"] + 1e-5:
        raise WrongResult(f"the accelerated vocoder's gradients are further from float64 than the stock ones: {errors}")
    functions = {name: functools.partial(both_passes, model) for name, model in models.items()}
    saved = {name: saved_bytes(functools.partial(m, mel), list(m.parameters())) for name, m in models.items()}
    case = new_case(f"BigVGAN {size}", mel, measure(functions, device, seconds=1), errors, saved_bytes=saved)
    if mel.is_cuda:
        weights = {name: sum(parameter.nbytes for parameter in model.parameters()) for name, model in models.items()}
        case["peak_bytes"] = {name: weights[name] + peak_bytes(f, device) for name, f in functions.items()}
    return case


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    shape = (1, 8, 4096) if quick else (4, 96, 131072) if on_gpu else (1, 96, 65536)
    for dtype in (torch.float32, torch.bfloat16) if on_gpu and not quick else (torch.float32,):
        for kernel in ("alias_free_snake", "snake"):
            benchmark = TrainingBenchmark(kernel, shape, dtype, device)
            seconds = 0.25 if on_gpu or quick else 2
            case = _activation_case(benchmark, seconds, with_compile=dtype == torch.float32 and not quick)
            yield case | ({"sweep": list(benchmark.sweep())} if sweep else {})
    del benchmark
    yield _vocoder_case(*(("tiny", 1, 2) if quick else ("v2", 4, 256) if on_gpu else ("base", 2, 32)), device)
