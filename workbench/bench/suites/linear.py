"""Times `linear`'s two routes against the number of rows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ...kernels._common.validation import Config
from ...kernels.linear import HINTS, linear
from ...models._common.cuda_graphs import Replay, recorder_for
from ..kernel_benchmark import WrongResult, type_name
from ..timing import Timing, measure, scaled

SHAPES = ((1280, 1280), (5120, 1280), (1280, 5120), (51866, 1280))  # outputs and inputs, in large-v3's decoder
ROWS = (1, 2, 3, 4, 8, 16, 64)
_BEYOND_THE_CACHE = 256 << 20


@functools.cache
def _a_byte(device: torch.device) -> Timing:
    source = torch.randint(
        256, (_BEYOND_THE_CACHE * (4 if device.type == "cuda" else 1),), dtype=torch.uint8, device=device
    )
    target = torch.empty_like(source)
    return scaled(measure({"": lambda: target.copy_(source)}, device, launches=False)[""], 1 / (2 * source.nbytes))


def floor(moved: int, device: torch.device) -> Timing:
    """The time to move so many bytes, at the rate of a large copy's reads and writes together."""
    return scaled(_a_byte(device), moved)


class Product:
    """Copies of one weight take turns, so that none is found in the cache, as in a real decode step."""

    def __init__(self, outputs: int, inputs: int, device: torch.device) -> None:
        self.device, self.dtype = device, torch.float16 if device.type == "cuda" else torch.float32
        seeded = torch.Generator(device).manual_seed(0)
        shapes = (outputs, inputs), (outputs,), (max(ROWS), inputs)
        weight, self.bias, self.x = (torch.randn(s, generator=seeded, device=device, dtype=self.dtype) for s in shapes)
        weight /= inputs**0.5
        self.weights = [weight.clone() for _ in range(min(max(_BEYOND_THE_CACHE // weight.nbytes, 2), 80))]
        self.exact = self.x.double() @ weight.double().T + self.bias
        self._recorder = recorder_for(device)

    def _calls(self, rows: int, config: Config | None) -> Callable[[], object]:
        """From a CUDA graph, or Python's time would hide the kernel's."""
        x, replay = self.x[:rows], Replay(self._recorder)

        def one(weight: Tensor) -> Tensor:
            if config is None:
                return torch.nn.functional.linear(x, weight, self.bias)
            return linear(x, weight, self.bias, backend="triton", config=config)

        error = (one(self.weights[0]) - self.exact[:rows]).abs()
        if config is not None and not (error <= 1e-5 + self.exact[:rows].abs() * torch.finfo(self.dtype).eps / 2).all():
            raise WrongResult(f"linear is off by {error.max():.2g} from float64, so it was not timed")
        return lambda: replay(lambda: [one(weight) for weight in self.weights])

    def time(self, rows: int, configs: dict[str, Config | None], seconds: float) -> dict[str, Timing]:
        """None stands for the library."""
        functions = {name: self._calls(rows, config) for name, config in configs.items()}
        timings = measure(functions, self.device, seconds=seconds, launches=False)
        return {name: scaled(timing, 1 / len(self.weights)) for name, timing in timings.items()}

    def curve(self, config: Config | None) -> list[float]:
        """The median time for each of ROWS."""
        return [self.time(rows, {"": config}, 0.005)[""]["median"] for rows in ROWS]


def crossover(library: Sequence[float], ours: Sequence[float]) -> int:
    """The most rows up to which our kernel is the faster, or 0.

    >>> crossover([5, 5, 5, 5, 5, 5, 5], [3, 4, 6, 4, 9, 9, 9])
    2
    """
    ahead = list(itertools.takewhile(lambda point: point[2] < point[1], zip(ROWS, library, ours, strict=True)))
    return ahead[-1][0] if ahead else 0


def case(outputs: int, inputs: int, device: torch.device, *, sweep: bool) -> dict[str, Any]:
    """One row beside the library and the floor, and curves over ROWS. It needs a GPU with Triton."""
    runtime.choose("triton", device, torch.float16)
    product = Product(outputs, inputs, device)
    timings = product.time(1, {"library": None, "workbench": {}}, 0.1)
    every = [dict(zip(HINTS, values, strict=True)) for values in itertools.product(*HINTS.values())]
    return {
        "name": "linear",
        "shape": [1, outputs, inputs],
        "dtype": type_name(product.dtype),
        "backend": "triton",
        "timings": timings | {"floor": floor(product.weights[0].nbytes, device)},
        "errors": {},
        "left_out": {},
        "rows": ROWS,
        "library": product.curve(None),
        "curves": [{"config": config, "medians": product.curve(config)} for config in [{}, *(every if sweep else ())]],
    }
