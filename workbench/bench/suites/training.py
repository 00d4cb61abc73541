"""`workbench bench training`: the time and memory of Snake's two passes, and of whole training steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ... import runtime
from ...kernels._common.validation import Config
from ...kernels.snake import backward
from ..baselines import compiled
from ..check import Function
from ..check.result import InputCheck
from ..report import Case
from ..roofline import Flops
from ..runner import Comparison, Options, Row, Suite
from .snake import VARIANT, SnakeBenchmark, of_x
from .steps import compare_steps, first_step

Forward = Callable[[], Tensor]


def saved_bytes(forward: Forward, leave_out: Sequence[Tensor]) -> int:
    """Return the bytes that autograd keeps for the backward pass, counting each storage once."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        # kept alive, so that no address is reused
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    skipped = {tensor.untyped_storage().data_ptr() for tensor in leave_out}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in skipped)


def _both_passes(forward: Function, x: Tensor, alpha: Tensor, beta: Tensor, grad: Tensor) -> dict[str, Tensor]:
    """Run `forward` and its backward pass, and return the gradients of x, α and β.

    The backward pass runs on this thread. Waking autograd's own thread takes as long as our kernels do, and a model
    pays for that only once a step.
    """
    leaves = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, alpha, beta)]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        return dict(zip(("dx", "dα", "dβ"), torch.autograd.grad(forward(*leaves), leaves, grad), strict=True))


class TrainingBenchmark(SnakeBenchmark):
    """Checks and times both passes of a Snake. Its result is the gradients of x, α and β.

    The floor moves the bytes that both passes must: x and y in the forward pass, and x, dy and dx in the backward pass.
    """

    RECORDED, FLOOR = "training-h100", "floor"
    TOLERANCE = staticmethod(lambda exact: 1e-4 * float(exact.square().mean().sqrt()))

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.device.type == "cuda":
            self.default = {}  # each pass has its own default config there

    def tuning_key(self) -> str:
        return ""  # a config that suits both passes would slow the forward pass down

    def make_inputs(self) -> tuple[Tensor, ...]:
        args, self.stock = super().make_inputs(), self.eager()
        act: Any = getattr(self.stock, "act", self.stock)
        self.stock_parameters = (act.alpha, act.beta)
        return (*args, self.randn(*self.shape))

    def run(self, *args: Any, **config: int) -> Any:
        return _both_passes(functools.partial(super().run, **config), *args)

    def specification(self, *args: Any) -> Any:
        return _both_passes(super().specification, *args)

    def baseline_forwards(self) -> dict[str, Function]:
        return {"eager": self.stock, "checkpointed": lambda x: checkpoint(self.stock, x, use_reentrant=False)}

    def with_backward(self, forward: Function) -> Function:
        """Return both passes of a `forward(x)` that uses the stock module's parameters."""
        return lambda x, alpha, beta, grad: _both_passes(of_x(forward), x, *self.stock_parameters, grad)

    def _baselines(self) -> dict[str, Function]:
        return {name: self.with_backward(forward) for name, forward in self.baseline_forwards().items()}

    def _floor(self, label: str) -> Function:
        y = torch.empty_like(self.x)
        return lambda x, alpha, beta, grad: torch.add(x, grad, out=y.copy_(x))

    def default_config(self) -> dict[str, int]:
        return backward.default_config(self.geometry)

    def make_launch(self, config: Config) -> Any:
        return backward.KERNEL.module("triton").make_launch(*[self.x] * 3, self.parameters(), VARIANT, config)

    def bytes_moved(self) -> int:
        return 5 * self.x.nbytes

    def flops(self) -> Flops:
        """Return three times the forward FLOPs, as the backward pass recomputes the forward pass and adds as many."""
        return Flops(3 * super().flops().total)

    def _error(self, found: InputCheck) -> float:
        return float(f"{found.relative_error:.2g}")


def _activation(
    options: Options, kernel: str, shape: Sequence[int], dtype: torch.dtype, with_compile: bool = False
) -> Comparison:
    benchmark = TrainingBenchmark(kernel, shape, dtype, options.device)
    comparison = Comparison(kernel, benchmark.x)
    x, parameters = benchmark.x.detach().requires_grad_(), benchmark.stock_parameters

    def make_compiled() -> Function:
        benchmark.with_backward(forward := compiled(benchmark.stock))(*benchmark.args)
        return forward

    forwards = benchmark.baseline_forwards()
    forwards |= comparison.build_peers({"torch.compile": make_compiled} if with_compile else {}, x)
    baselines = {name: benchmark.with_backward(forward) for name, forward in forwards.items()}
    benchmark.check_and_time(comparison, baselines, options)
    forwards["workbench"] = lambda x: benchmark.function(x, *parameters, log_scale=True)
    saved = {name: saved_bytes(functools.partial(forward, x), parameters) for name, forward in forwards.items()}
    comparison.fields["saved_bytes"] = saved
    return comparison


def compare_training(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    kernel: str = "alias_free_snake",
    device: torch.device | str | None = None,
    seconds: float = 0.25,
) -> Case:
    """Time a forward and a backward pass: eager, checkpointed and ours, after checking each gradient of ours."""
    return _activation(Options(runtime.resolve_device(device), seconds), kernel, shape, dtype).record()


def _both_snakes(shape: tuple[int, ...], dtype: torch.dtype, *, with_compile: bool) -> list[Row]:
    return [(_activation, kernel, shape, dtype, with_compile) for kernel in ("alias_free_snake", "snake")]


SUITE = Suite(
    quick=[*_both_snakes((1, 8, 4096), torch.float32, with_compile=False), (compare_steps, "BigVGAN tiny", 1, 8)],
    cpu=[*_both_snakes((1, 96, 65536), torch.float32, with_compile=True), (compare_steps, "HiFi-GAN", 2, 32)],
    cuda=[
        *_both_snakes((4, 96, 131072), torch.float32, with_compile=True),
        *_both_snakes((4, 96, 131072), torch.bfloat16, with_compile=False),
        *[
            (compare_steps, *case, dtype)
            for case in (("HiFi-GAN", 16, 32), ("DAC", 12, 33))
            for dtype in (None, torch.bfloat16)
        ],
        (compare_steps, "BigVGAN v2", 4, 256),
        (first_step, "HiFi-GAN", 16, 32),
    ],
    seconds={"cpu": 2, "cuda": 0.25},
)
